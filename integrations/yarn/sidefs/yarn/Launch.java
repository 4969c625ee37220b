package sidefs.yarn;

import java.io.UnsupportedEncodingException;
import java.net.URLEncoder;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;

/**
 * Puts {@code sidefs yarn launch} in front of a container's command.
 *
 * <p>YARN pastes variables and commands into a script, inside double quotes and unescaped. So all that comes from the
 * job is form-encoded, which leaves nothing that Bash or YARN expands there.
 */
final class Launch {
  private static final String VARIABLE_PREFIX = "SIDEFS_YARN_ENTRY_";

  private Launch() {}

  static String entry(String name, LocalResource resource, String uri) {
    return nameField(name) + "uri=" + encode(uri) + "&type=" + resource.getType()
        + "&visibility=" + resource.getVisibility() + "&mtime=" + resource.getTimestamp();
  }

  /** The entries that {@link #wrap} gave to a launch, apart from those with the given names. */
  static List<String> entries(ContainerLaunchContext launch, Collection<String> except) {
    return launch.getEnvironment().entrySet().stream()
        .filter(variable -> variable.getKey().startsWith(VARIABLE_PREFIX))
        .map(variable -> variable.getValue())
        .filter(entry -> except.stream().map(Launch::nameField).noneMatch(entry::startsWith))
        .collect(Collectors.toList());
  }

  static void wrap(
      ContainerLaunchContext launch, Container container, List<String> sidefs, Collection<String> entries) {
    ContainerId id = container.getContainerId();
    List<String> words = new ArrayList<>(sidefs);
    Collections.addAll(words, "yarn", "launch", "--id=" + id,
        "--app=" + id.getApplicationAttemptId().getApplicationId(), "--job-user=" + encode(container.getUser()));
    String settings = System.getenv("HADOOP_CONF_DIR");
    if (settings != null) {
      words.add("--hadoop-conf=" + settings);
    }
    String wrapper = words.stream().map(Launch::quote).collect(Collectors.joining(" "));
    // YARN writes `exec /bin/bash -c "COMMANDS"`. This closes that quote and opens another, so that the job's own
    // words are read exactly as before: exec /bin/bash -c "exec \"\$@\"" sidefs WRAPPER -- /bin/bash -c " COMMANDS"
    List<String> commands = new ArrayList<>(launch.getCommands());
    commands.add(0, "exec \\\"\\$@\\\"\" sidefs " + wrapper + " -- /bin/bash -c \"");
    int index = 0;
    for (String entry : entries) {
      launch.getEnvironment().put(VARIABLE_PREFIX + index++, entry);
    }
    launch.setCommands(commands);
  }

  private static String nameField(String name) {
    return "name=" + encode(name) + "&";
  }

  private static String encode(String text) {
    try {
      return URLEncoder.encode(text, "UTF-8");
    } catch (UnsupportedEncodingException error) {
      throw new IllegalStateException("Every JVM has UTF-8", error);
    }
  }

  private static String quote(String word) {
    return "'" + word.replace("'", "'\\''") + "'";
  }
}
