package sidefs.yarn;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.io.DataInputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.util.Daemon;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.application.Application;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.application.ApplicationState;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The sidefs node. A thread of its own asks whether it is ready, and tells it of applications that have finished. */
final class Node {
  private static final Logger LOG = LoggerFactory.getLogger(Node.class);
  private static final long PATIENCE_SECONDS = 10;

  private final Context context;
  private final List<String> command;
  private final long intervalMillis;
  private final Set<ApplicationId> unfinished = ConcurrentHashMap.newKeySet();
  private volatile boolean ready;
  private String lastReport = "";

  Node(Context context) {
    Configuration conf = context.getConf();
    this.context = context;
    command = Arrays.asList(conf.getTrimmed("sidefs.yarn.program", "/usr/bin/sidefs"),
        "--mount=" + conf.getTrimmed("sidefs.yarn.mount", "/run/sidefs"));
    intervalMillis = conf.getTimeDuration("sidefs.yarn.check-interval", 2000, MILLISECONDS);
    if (intervalMillis <= 0) {
      throw new IllegalArgumentException("sidefs.yarn.check-interval must be at least 1ms");
    }
  }

  /** The first check is made at once, so that the first containers are served too. */
  void watch() {
    check();
    Executors.newSingleThreadScheduledExecutor(Daemon::new)
        .scheduleWithFixedDelay(this::check, intervalMillis, intervalMillis, MILLISECONDS);
  }

  List<String> command() {
    return command;
  }

  boolean isReady() {
    return ready;
  }

  /** Finishes the application once the NodeManager has. YARN has no listener for that. */
  void finishLater(ApplicationId application) {
    unfinished.add(application);
  }

  /** An exception would end the checks for good, and leave the last answer standing. */
  private void check() {
    try {
      checkOnce();
    } catch (Throwable error) {
      ready = false;
      LOG.warn("Cannot check sidefs, so YARN localizes", error);
    }
  }

  private void checkOnce() {
    Optional<String> failure = run("yarn", "ready");
    ready = !failure.isPresent();
    String report = failure.map(why -> "sidefs is down, so YARN localizes: " + why).orElse("sidefs is ready");
    if (!report.equals(lastReport)) {
      lastReport = report;
      LOG.info(report);
    }
    // With those recovered after a restart, whose containers may all have ended.
    context.getApplications().keySet().stream().filter(this::isRunning).forEach(unfinished::add);
    for (ApplicationId application : unfinished) {
      if (ready && !isRunning(application)) {
        Optional<String> refusal = run("app", "finish", application.toString());
        refusal.ifPresent(why -> LOG.warn("Cannot finish {} in sidefs: {}", application, why));
        // If the node has just gone down, try again when it is back.
        ready = !refusal.isPresent() || !run("yarn", "ready").isPresent();
        if (ready) {
          unfinished.remove(application);
        }
      }
    }
  }

  /** The NodeManager remembers a finished application for as long as it keeps its logs. */
  private boolean isRunning(ApplicationId id) {
    Application application = context.getApplications().get(id);
    return application != null && application.getApplicationState() != ApplicationState.FINISHED;
  }

  /** Returns why it failed, if it did. */
  private Optional<String> run(String... arguments) {
    List<String> words = new ArrayList<>(command);
    Collections.addAll(words, arguments);
    try {
      Process process = new ProcessBuilder(words).redirectErrorStream(true).start();
      try (DataInputStream output = new DataInputStream(process.getInputStream())) {
        if (!process.waitFor(PATIENCE_SECONDS, SECONDS)) {
          return Optional.of("no answer within " + PATIENCE_SECONDS + " s");
        }
        byte[] said = new byte[output.available()];
        output.readFully(said);
        return process.exitValue() == 0 ? Optional.empty() : Optional.of(new String(said, UTF_8).trim());
      } finally {
        process.destroyForcibly();
      }
    } catch (IOException | InterruptedException | RuntimeException error) {
      return Optional.of(error.toString());
    }
  }
}
