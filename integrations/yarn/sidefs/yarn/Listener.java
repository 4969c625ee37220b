package sidefs.yarn;

import java.io.IOException;
import java.io.Serializable;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.server.nodemanager.ContainerStateTransitionListener;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerEvent;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerEventType;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerImpl;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerReInitEvent;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ContainerState;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Takes resources out of a container's request just before YARN reads it, and has sidefs serve them instead.
 *
 * <p>The callbacks run on the NodeManager's event thread, so they never wait for sidefs. Whatever they threw would
 * end the NodeManager, so they catch everything, also the errors of a Hadoop that lacks a class or a method.
 */
public final class Listener implements ContainerStateTransitionListener {
  private static final Logger LOG = LoggerFactory.getLogger(Listener.class);
  /** Marks a served container in the NodeManager's state store, which otherwise keeps only the original request. */
  private static final String MARK = "sidefs";

  private Context context;
  private Selection selection;
  /** Null if the listener could not start, and then it does nothing. */
  private Node node;

  @Override
  public void init(Context context) {
    this.context = context;
    try {
      selection = new Selection(context.getConf());
      Node started = new Node(context);
      started.watch();
      node = started;
    } catch (Throwable error) {
      LOG.error("The sidefs listener cannot start, so YARN localizes everything", error);
    }
  }

  @Override
  public void preTransition(ContainerImpl container, ContainerState state, ContainerEvent event) {
    if (node == null) {
      return;
    }
    try {
      if (state == ContainerState.NEW && event.getType() == ContainerEventType.INIT_CONTAINER) {
        start(container);
      } else if (state == ContainerState.RUNNING && event instanceof ContainerReInitEvent) {
        upgrade(container, ((ContainerReInitEvent) event).getReInitLaunchContext());
      }
    } catch (Throwable error) {
      LOG.warn("Leaving the resources of {} to YARN", container.getContainerId(), error);
    }
  }

  /** Nothing is released here: sidefs sees a container's process end, also while the NodeManager is down. */
  @Override
  public void postTransition(
      ContainerImpl container, ContainerState before, ContainerState after, ContainerEvent event) {}

  private void start(ContainerImpl container) throws IOException {
    ApplicationId application = container.getContainerId().getApplicationAttemptId().getApplicationId();
    // When a long job's tokens reach their end, the ResourceManager gets new ones, which only YARN's localizer sees.
    boolean hasNewerTokens = context.getSystemCredentialsForApps().containsKey(application);
    // After a restart, whoever served a running container must go on holding its files.
    boolean served = container.isRecovering()
        ? !container.getResourceMappings().getAssignedResources(MARK).isEmpty()
        : node.isReady() && !hasNewerTokens;
    ContainerLaunchContext launch = container.getLaunchContext();
    Map<String, String> entries =
        served ? selection.entries(launch, container.getCredentials()) : Collections.emptyMap();
    if (!entries.isEmpty()) {
      List<Serializable> mark = new ArrayList<>(Collections.singleton(MARK));
      context.getNMStateStore().storeAssignedResources(container, MARK, mark);
      node.finishLater(application);
      Launch.wrap(launch, container, node.command(), entries.values());
      launch.getLocalResources().keySet().removeAll(entries.keySet());
      LOG.info("sidefs serves {} resources of {}", entries.size(), container.getContainerId());
    }
  }

  /** YARN adds the old resources to those of a container's new command. It localizes the new ones itself. */
  private void upgrade(ContainerImpl container, ContainerLaunchContext next) {
    if (next != null) {
      List<String> kept = Launch.entries(container.getLaunchContext(), next.getLocalResources().keySet());
      if (!kept.isEmpty()) {
        Launch.wrap(next, container, node.command(), kept);
      }
    }
  }
}
