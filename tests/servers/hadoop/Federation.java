import java.io.File;
import java.io.IOException;
import java.time.Duration;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.ha.HAServiceProtocol.HAServiceState;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.server.federation.resolver.NamenodeStatusReport;
import org.apache.hadoop.hdfs.server.federation.router.Router;
import org.apache.hadoop.hdfs.server.federation.store.MountTableStore;
import org.apache.hadoop.hdfs.server.federation.store.driver.impl.StateStoreFileImpl;
import org.apache.hadoop.hdfs.server.federation.store.protocol.AddMountTableEntryRequest;
import org.apache.hadoop.hdfs.server.federation.store.records.MountTable;
import org.apache.hadoop.hdfs.server.namenode.NameNode;

/** A real router on loopback, in front of one name node. */
final class Federation {
  private static final String PREFIX = "dfs.federation.router.";

  private Federation() {}

  /**
   * Starts a router on which {@code source} leads to {@code target}. It has no default name service, so no other path
   * leads anywhere. Returns its RPC and HTTP ports.
   */
  static String startRouter(File store, String service, NameNode node, String source, String target)
      throws IOException {
    Configuration conf = new HdfsConfiguration();
    for (String server : new String[] {"rpc", "http"}) {
      conf.set(PREFIX + server + "-address", "127.0.0.1:0");
      conf.set(PREFIX + server + "-bind-host", "127.0.0.1");
    }
    for (String part : new String[] {"admin", "heartbeat", "namenode.heartbeat", "safemode", "default.nameservice"}) {
      conf.setBoolean(PREFIX + part + ".enable", false);
    }
    conf.set(PREFIX + "store.driver.class", StateStoreFileImpl.class.getName());
    conf.set(PREFIX + "store.driver.file.directory", store.getPath());
    // The name node is reported only once.
    conf.setLong(PREFIX + "store.membership.expiration", Duration.ofDays(1).toMillis());
    Router router = new Router();
    router.init(conf);
    router.start();
    router.getStateStore().loadDriver();

    String rpc = "127.0.0.1:" + node.getNameNodeAddress().getPort();
    String http = "127.0.0.1:" + node.getHttpAddress().getPort();
    NamenodeStatusReport report = new NamenodeStatusReport(service, "active", rpc, rpc, rpc, "http", http);
    report.setNamespaceInfo(node.getRpcServer().versionRequest());
    report.setHAServiceState(HAServiceState.ACTIVE);
    router.getNamenodeResolver().registerNamenode(report);
    MountTable entry = MountTable.newInstance(source, Map.of(service, target));
    router.getStateStore().getRegisteredRecordStore(MountTableStore.class)
        .addMountTableEntry(AddMountTableEntryRequest.newInstance(entry));
    router.getStateStore().refreshCaches(true);
    return router.getRpcServerAddress().getPort() + " " + router.getHttpServerAddress().getPort();
  }
}
