import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.net.URI;
import java.nio.ByteBuffer;
import java.security.PrivilegedExceptionAction;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.Callable;
import java.util.stream.Stream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.SecurityUtil;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.ContainerStatus;
import org.apache.hadoop.yarn.api.records.FinalApplicationStatus;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.NodeState;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.URL;
import org.apache.hadoop.yarn.api.records.YarnApplicationAttemptState;
import org.apache.hadoop.yarn.client.api.AMRMClient;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.client.api.NMClient;
import org.apache.hadoop.yarn.client.api.NMTokenCache;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/**
 * An application master outside the cluster, which starts whatever containers a test describes.
 *
 * <p>It answers each line of JSON on stdin with one on stdout, which has either "ok" or "error".
 */
public final class Master {
  private static final Resource SIZE = Resource.newInstance(512, 1);
  private static final long PATIENCE_MILLIS = 600_000;

  private final YarnConfiguration conf = new YarnConfiguration();
  private final Map<String, Application> applications = new HashMap<>();
  private final Map<String, Container> containers = new HashMap<>();

  public static void main(String[] arguments) throws Exception {
    PrintStream answers = new PrintStream(System.out, true, UTF_8);
    System.setOut(System.err);
    ObjectMapper json = new ObjectMapper();
    Master self = new Master();
    SecurityUtil.login(self.conf, YarnConfiguration.RM_KEYTAB, YarnConfiguration.RM_PRINCIPAL);
    BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = requests.readLine(); line != null; line = requests.readLine()) {
      try {
        answers.println(json.writeValueAsString(Map.of("ok", self.answer(json.readTree(line)))));
      } catch (Exception error) {
        error.printStackTrace();
        answers.println(json.writeValueAsString(Map.of("error", error.toString())));
      }
    }
    Runtime.getRuntime().halt(0);
  }

  private Object answer(JsonNode request) throws Exception {
    Application application = applications.get(request.path("app").asText());
    Container container = containers.get(request.path("container").asText());
    switch (request.get("do").asText()) {
      case "submit" -> {
        Application made = new Application(request);
        applications.put(made.id.toString(), made);
        return made.id.toString();
      }
      case "start" -> {
        return application.start(launch(request, application));
      }
      case "upgrade" -> application.nodes.reInitializeContainer(container.getId(), launch(request, application), true);
      case "stop" -> application.nodes.stopContainer(container.getId(), container.getNodeId());
      case "wait" -> {
        ContainerStatus status = until(() -> application.statusOf(container.getId().toString()));
        return Map.of("code", status.getExitStatus(), "diagnostics", status.getDiagnostics());
      }
      case "finish" -> application.scheduler.unregisterApplicationMaster(FinalApplicationStatus.SUCCEEDED, "", "");
      case "output" -> {
        return output(new Path(request.get("path").asText()));
      }
      default -> throw new IllegalArgumentException("no such request: " + request);
    }
    return "";
  }

  /** Pins each resource at its present time, as a job's submission does, unless the request has another. */
  private ContainerLaunchContext launch(JsonNode request, Application application) throws Exception {
    Map<String, LocalResource> resources = new HashMap<>();
    for (JsonNode resource : request.get("resources")) {
      Path path = new Path(new URI(resource.get("uri").asText()));
      long mtime = resource.hasNonNull("mtime")
          ? resource.get("mtime").asLong()
          : path.getFileSystem(conf).getFileStatus(path).getModificationTime();
      resources.put(resource.get("name").asText(), LocalResource.newInstance(URL.fromPath(path),
          LocalResourceType.valueOf(resource.get("type").asText()),
          LocalResourceVisibility.valueOf(resource.get("visibility").asText()), -1, mtime));
    }
    Map<String, String> environment = new HashMap<>();
    request.get("environment").properties().forEach(it -> environment.put(it.getKey(), it.getValue().asText()));
    return ContainerLaunchContext.newInstance(resources, environment, List.of(request.get("command").asText()), null,
        tokens(request, application.user), null);
  }

  /**
   * New delegation tokens, of the kinds that the request lists, for its first resource or the default file system.
   * KIND@HOST labels one as another host's.
   */
  private ByteBuffer tokens(JsonNode request, UserGroupInformation user) throws Exception {
    Credentials chosen = new Credentials();
    URI source = new URI(request.at("/resources/0/uri").asText("/"));
    PrivilegedExceptionAction<Token<?>[]> issue = () -> FileSystem.get(source, conf).addDelegationTokens("yarn", null);
    for (JsonNode kind : request.path("tokens")) {
      String[] parts = kind.asText().split("@");
      Token<?> token = Stream.of(user.doAs(issue))
          .filter(it -> it.getKind().toString().equals(parts[0])).findAny().orElseThrow();
      if (parts.length > 1) {
        token.setService(new Text(parts[1] + ":" + source.getPort()));
      }
      chosen.addToken(token.getService(), token);
    }
    DataOutputBuffer bytes = new DataOutputBuffer();
    chosen.writeTokenStorageToStream(bytes);
    return ByteBuffer.wrap(bytes.getData(), 0, bytes.getLength());
  }

  /** All parts of a job's output, in order. */
  private String output(Path directory) throws Exception {
    FileSystem fs = directory.getFileSystem(conf);
    Map<Path, String> parts = new TreeMap<>();
    for (FileStatus part : fs.globStatus(new Path(directory, "part-*"))) {
      try (InputStream stream = fs.open(part.getPath())) {
        parts.put(part.getPath(), new String(stream.readAllBytes(), UTF_8));
      }
    }
    return String.join("", parts.values());
  }

  private static <T> T until(Callable<T> attempt) throws Exception {
    for (long deadline = System.currentTimeMillis() + PATIENCE_MILLIS; System.currentTimeMillis() < deadline; ) {
      T result = attempt.call();
      if (result != null) {
        return result;
      }
      Thread.sleep(50);
    }
    throw new IllegalStateException("it never happened");
  }

  private final class Application {
    final AMRMClient<ContainerRequest> scheduler = AMRMClient.createAMRMClient();
    final NMClient nodes = NMClient.createNMClient();
    final Map<String, ContainerStatus> completed = new HashMap<>();
    final UserGroupInformation user;
    final ApplicationId id;

    Application(JsonNode request) throws Exception {
      String name = request.get("user").asText();
      // The ResourceManager gives a master's token only to a caller whose name has no realm, which takes a proxy.
      user = UserGroupInformation.isSecurityEnabled()
          ? UserGroupInformation.createProxyUser(name, UserGroupInformation.getLoginUser())
          : UserGroupInformation.createRemoteUser(name);
      ByteBuffer delegation = tokens(request, user);
      id = user.doAs((PrivilegedExceptionAction<ApplicationId>) () -> register(delegation));
    }

    private ApplicationId register(ByteBuffer delegation) throws Exception {
      try (YarnClient client = YarnClient.createYarnClient()) {
        client.init(conf);
        client.start();
        until(() -> client.getNodeReports(NodeState.RUNNING).isEmpty() ? null : "");
        ApplicationSubmissionContext submission = client.createApplication().getApplicationSubmissionContext();
        submission.setUnmanagedAM(true);
        submission.setAMContainerSpec(ContainerLaunchContext.newInstance(null, null, null, null, delegation, null));
        ApplicationId submitted = client.submitApplication(submission);
        until(() -> client.getApplicationAttempts(submitted).stream()
            .filter(it -> it.getYarnApplicationAttemptState() == YarnApplicationAttemptState.LAUNCHED)
            .findAny().orElse(null));
        Token<?> token = until(() -> client.getAMRMToken(submitted));
        user.addToken(new Text("master"), token);
        NMTokenCache tokens = new NMTokenCache();
        scheduler.setNMTokenCache(tokens);
        nodes.setNMTokenCache(tokens);
        for (var service : List.of(scheduler, nodes)) {
          service.init(conf);
          service.start();
        }
        scheduler.registerApplicationMaster("localhost", 0, "");
        return submitted;
      }
    }

    /** Returns the container's id, and when its start was requested. */
    Map<String, Object> start(ContainerLaunchContext launch) throws Exception {
      ContainerRequest request = new ContainerRequest(SIZE, null, null, Priority.newInstance(containers.size()));
      scheduler.addContainerRequest(request);
      Container container = until(() -> heartbeat().getAllocatedContainers().stream().findAny().orElse(null));
      scheduler.removeContainerRequest(request);
      containers.put(container.getId().toString(), container);
      long requested = System.currentTimeMillis();
      nodes.startContainer(container, launch);
      return Map.of("id", container.getId().toString(), "requested_ms", requested);
    }

    ContainerStatus statusOf(String container) throws Exception {
      heartbeat();
      return completed.get(container);
    }

    private AllocateResponse heartbeat() throws Exception {
      AllocateResponse response = scheduler.allocate(0);
      response.getCompletedContainersStatuses().forEach(it -> completed.put(it.getContainerId().toString(), it));
      return response;
    }
  }
}
