package sidefs.yarn;

import java.net.URI;
import java.net.URISyntaxException;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.regex.Pattern;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;

/** Which resources sidefs serves. The others stay with YARN. */
final class Selection {
  /** MapReduce and Spark read these as they start, so there is nothing to gain. */
  private static final Pattern FRAMEWORKS_OWN =
      Pattern.compile("job\\.(xml|jar)|jobSubmitDir/.*|__spark_.*|__app__\\.jar");
  /** Absolute, or with an empty, "." or ".." part. */
  private static final Pattern REFUSED_NAME = Pattern.compile("(^|/)\\.{0,2}(/|\\z)");
  private static final Pattern OVERLOAD = Pattern.compile("\\.View(DistributedFileSystem|FileSystemOverloadScheme)\\b");
  /** Entries travel in the environment, and Linux limits both each variable and their sum. */
  private static final int MAX_ENTRY_BYTES = 16 << 10;
  private static final int MAX_TOTAL_BYTES = 512 << 10;

  private final List<String> sources;
  private final List<String> excluded;
  private final Tokens tokens;
  /** The schemes whose hosts may name mount tables. */
  private final Set<String> overloaded = new HashSet<>();
  private final Set<String> mountSettings;
  private final String defaultRuntime;
  private final boolean sandboxed;

  Selection(Configuration conf) {
    sources =
        Arrays.asList(conf.getTrimmedStrings("sidefs.yarn.sources", "hdfs://", "webhdfs://", "swebhdfs://", "file:/"));
    excluded = Arrays.asList(conf.getTrimmedStrings("sidefs.yarn.excluded-sources"));
    Configuration site = new Configuration(conf);
    site.addResource("hdfs-site.xml");
    tokens = new Tokens(site);
    site.getValByRegex("^fs\\.\\w+\\.impl$").forEach((name, implementation) -> {
      if (OVERLOAD.matcher(implementation).find()) {
        overloaded.add(name.split("\\.")[1]);
      }
    });
    mountSettings = site.getPropsWithPrefix("fs.viewfs.mounttable.").keySet();
    defaultRuntime = conf.getTrimmed("yarn.nodemanager.runtime.linux.type", "");
    sandboxed = !conf.getTrimmed("yarn.nodemanager.runtime.linux.sandbox-mode", "disabled").equals("disabled");
  }

  /** The encoded entries, by link name. The same request always gives the same answer. */
  Map<String, String> entries(ContainerLaunchContext launch, Credentials credentials) {
    Map<String, String> entries = new TreeMap<>();
    if (!canWrap(launch)) {
      return entries;
    }
    int room = MAX_TOTAL_BYTES;
    for (Map.Entry<String, LocalResource> named : new TreeMap<>(launch.getLocalResources()).entrySet()) {
      String uri = uri(named.getValue());
      if (isServed(named.getKey(), named.getValue(), uri) && !isMounted(URI.create(uri))
          && tokens.canRead(URI.create(uri), credentials)) {
        String entry = Launch.entry(named.getKey(), named.getValue(), uri);
        if (entry.length() <= Math.min(MAX_ENTRY_BYTES, room)) {
          entries.put(named.getKey(), entry);
          room -= entry.length();
        }
      }
    }
    return entries;
  }

  /** An image has neither the program nor its mounts, and Java's sandbox allows only a plain Java command. */
  private boolean canWrap(ContainerLaunchContext launch) {
    Map<String, String> environment = launch.getEnvironment();
    String runtime = environment.getOrDefault("YARN_CONTAINER_RUNTIME_TYPE", defaultRuntime);
    return (runtime.isEmpty() || runtime.equals("default")) && !sandboxed
        && !"off".equals(environment.get("SIDEFS_YARN"));
  }

  private boolean isServed(String name, LocalResource resource, String uri) {
    return sources.stream().anyMatch(uri::startsWith) && excluded.stream().noneMatch(uri::startsWith)
        && !FRAMEWORKS_OWN.matcher(name).matches() && !REFUSED_NAME.matcher(name).find()
        // A pattern is in Java's dialect, and the uploader reads YARN's own copy.
        && resource.getType() != LocalResourceType.PATTERN && !resource.getShouldBeUploadedToSharedCache();
  }

  /** A mount table may lead to a file system that sidefs cannot read, or for which the container has no token. */
  private boolean isMounted(URI source) {
    return overloaded.contains(source.getScheme()) && mountSettings.stream().anyMatch(name -> name.equals("path")
        || name.startsWith(source.getHost() + ".link") || name.startsWith(source.getAuthority() + ".link"));
  }

  /** Empty if it is malformed, which YARN then reports. */
  private static String uri(LocalResource resource) {
    try {
      return resource.getResource().toPath().toUri().toString();
    } catch (URISyntaxException error) {
      return "";
    }
  }
}
