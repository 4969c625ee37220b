import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.DataOutputStream;
import java.io.File;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.lang.reflect.Constructor;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.URI;
import java.nio.file.Files;
import java.security.PrivilegedExceptionAction;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.crypto.key.KeyProvider;
import org.apache.hadoop.crypto.key.KeyProviderFactory;
import org.apache.hadoop.crypto.key.kms.server.KMSConfiguration;
import org.apache.hadoop.crypto.key.kms.server.KMSWebServer;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileUtil;
import org.apache.hadoop.fs.Options;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.AclEntry;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.DistributedFileSystem;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.hdfs.security.token.delegation.DelegationTokenIdentifier;
import org.apache.hadoop.hdfs.server.datanode.DataNode;
import org.apache.hadoop.hdfs.server.namenode.NameNode;
import org.apache.hadoop.hdfs.server.namenode.NameNodeAdapter;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.log4j.BasicConfigurator;
import org.apache.log4j.ConsoleAppender;
import org.apache.log4j.Level;
import org.apache.log4j.Logger;
import org.apache.log4j.SimpleLayout;

/**
 * A real HDFS on loopback: the name service "mini", with two name nodes, two DataNodes and a KMS.
 *
 * <p>Usage: {@code Cluster simple|secure DIRECTORY [NAME=VALUE]...}. It writes the clients' settings to
 * DIRECTORY/conf and prints "ok". Then it answers each line of tab-separated words on stdin with a line that starts
 * with "ok" or "error". When stdin closes it deletes DIRECTORY and exits.
 */
public final class Cluster {
  private static final String SERVICE = "mini";
  private static final String REALM = Kdc.REALM;
  private static final String KEY = "zones";
  private static final String STRIPES = "RS-3-2-1024k";
  private static final String PASSWORD = "only-for-tests";

  private final File home;
  private final Map<String, String> clientSettings = new TreeMap<>();
  private final Map<String, OutputStream> unclosed = new TreeMap<>();
  private final Configuration conf = new Configuration();
  private MiniDFSCluster cluster;
  private Kdc kdc;
  private KMSWebServer kms;
  private int active;

  private Cluster(File home) {
    this.home = home;
  }

  public static void main(String[] arguments) throws IOException {
    PrintStream answers = new PrintStream(System.out, true, UTF_8);
    System.setOut(System.err);
    BasicConfigurator.resetConfiguration();
    BasicConfigurator.configure(new ConsoleAppender(new SimpleLayout(), ConsoleAppender.SYSTEM_ERR));
    Logger.getRootLogger().setLevel(Level.WARN);
    Cluster self = new Cluster(new File(arguments[1]));
    try {
      self.start(arguments[0].equals("secure"), List.of(arguments).subList(2, arguments.length));
      answers.println("ok");
      BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, UTF_8));
      for (String line = commands.readLine(); line != null; line = commands.readLine()) {
        try {
          answers.println("ok " + self.run(line.split("\t")));
        } catch (Exception error) {
          answers.println("error " + error.toString().replace('\n', ' '));
        }
      }
    } catch (Exception | LinkageError error) {
      error.printStackTrace();
      answers.println("error " + error.toString().replace('\n', ' '));
    } finally {
      FileUtil.fullyDelete(self.home);
      // An orderly shutdown takes seconds and saves nothing.
      Runtime.getRuntime().halt(0);
    }
  }

  private void start(boolean secure, List<String> overrides) throws Exception {
    Files.createDirectories(file("conf").toPath());
    conf.set("hadoop.tmp.dir", file("tmp").getPath());
    conf.set("dfs.namenode.acls.enabled", "true");
    // Small blocks and pages, so that small tests cross their edges.
    conf.set("dfs.blocksize", "1m");
    conf.set("dfs.ls.limit", "5");
    conf.set("dfs.heartbeat.interval", "1");
    conf.set("dfs.namenode.redundancy.considerLoad", "false");
    if (secure) {
      startKerberos();
      enableTls();
    }
    startKms(secure);
    overrides.stream().map(setting -> setting.split("=", 2)).forEach(pair -> conf.set(pair[0], pair[1]));
    MiniDFSNNTopology topology = new MiniDFSNNTopology().addNameservice(new MiniDFSNNTopology.NSConf(SERVICE)
        .addNN(new MiniDFSNNTopology.NNConf("nn0").setIpcPort(freePort()))
        .addNN(new MiniDFSNNTopology.NNConf("nn1").setIpcPort(freePort())));
    // The DataNodes' WebHDFS is itself a client of the name service.
    share("dfs.client.failover.proxy.provider." + SERVICE,
        "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider");
    cluster = new MiniDFSCluster.Builder(conf, file("data")).nnTopology(topology).numDataNodes(2).build();
    // The second, so that every client has to get past a standby.
    active = 1;
    cluster.transitionToActive(active);
    cluster.waitActive();
    writeClientSettings(secure);
  }

  private void startKerberos() throws Exception {
    kdc = new Kdc(file("kdc").toPath(), file("conf/krb5.conf").toPath(), freePort());
    File keytab = kdc.add("hdfs/localhost", "HTTP/localhost", "yarn/localhost", "alice").toFile();
    System.setProperty("java.security.krb5.conf", file("conf/krb5.conf").getPath());

    share("hadoop.security.authentication", "kerberos");
    share("hadoop.rpc.protection", "privacy");
    share("dfs.data.transfer.protection", "privacy");
    share("dfs.encrypt.data.transfer.cipher.suites", "AES/CTR/NoPadding");
    for (String role : List.of("namenode", "datanode")) {
      share("dfs." + role + ".kerberos.principal", "hdfs/localhost@" + REALM);
      conf.set("dfs." + role + ".keytab.file", keytab.getPath());
    }
    conf.set("dfs.block.access.token.enable", "true");
    conf.set("dfs.web.authentication.kerberos.principal", "HTTP/localhost@" + REALM);
    conf.set("dfs.web.authentication.kerberos.keytab", keytab.getPath());
    conf.set("hadoop.http.authentication.type", "kerberos");
    conf.set("hadoop.http.authentication.kerberos.principal", "HTTP/localhost@" + REALM);
    conf.set("hadoop.http.authentication.kerberos.keytab", keytab.getPath());
    Files.writeString(file("kdc/cookie-secret").toPath(), PASSWORD);
    conf.set("hadoop.http.authentication.signature.secret.file", file("kdc/cookie-secret").getPath());
    // So that the ResourceManager and the tests' master can act for a job's user.
    share("hadoop.proxyuser.yarn.hosts", "*");
    share("hadoop.proxyuser.yarn.users", "*");
    UserGroupInformation.setConfiguration(conf);
  }

  /** It has one key, which everyone but eve may use. */
  private void startKms(boolean secure) throws Exception {
    String store = "jceks://file" + file("keys.jks");
    KeyProvider keys = KeyProviderFactory.get(URI.create(store), conf);
    keys.createKey(KEY, new KeyProvider.Options(conf));
    keys.flush();
    Map<String, String> settings = new TreeMap<>(clientSettings);
    settings.putAll(Map.of("hadoop.kms.key.provider.uri", store,
        "hadoop.kms.http.host", "127.0.0.1", "hadoop.kms.http.port", "0",
        "hadoop.kms.proxyuser.yarn.hosts", "*", "hadoop.kms.proxyuser.yarn.users", "*"));
    // By default all of a user's servers unpack their pages into one directory, and two that start at once clash.
    settings.put("hadoop.http.temp.dir", file("kms/pages").getPath());
    if (secure) {
      settings.putAll(Map.of("hadoop.kms.authentication.type", "kerberos",
          "hadoop.kms.authentication.kerberos.principal", "HTTP/localhost",
          "hadoop.kms.authentication.kerberos.keytab", conf.get("dfs.namenode.keytab.file")));
    }
    Files.createDirectories(file("kms").toPath());
    writeXml("kms/kms-site.xml", settings);
    writeXml("kms/core-site.xml", Map.of());
    writeXml("kms/kms-acls.xml", Map.of("default.key.acl.READ", "*", "default.key.acl.GENERATE_EEK", "*",
        "default.key.acl.DECRYPT_EEK", "*", "hadoop.kms.blacklist.DECRYPT_EEK", "eve"));
    System.setProperty("kms.config.dir", file("kms").getPath());
    DefaultMetricsSystem.setMiniClusterMode(true);
    // Its only public way in is `main`, which never returns.
    Constructor<KMSWebServer> server =
        KMSWebServer.class.getDeclaredConstructor(Configuration.class, Configuration.class);
    server.setAccessible(true);
    kms = server.newInstance(KMSConfiguration.getKMSConf(), new Configuration(false));
    kms.start();
    // Clients learn this from the name node.
    conf.set("hadoop.security.key.provider.path", "kms://http@localhost:" + kms.getKMSUrl().getPort() + "/kms");
  }

  private void enableTls() throws Exception {
    String store = file("tls.p12").getPath();
    keytool(store, "-genkeypair", "-keyalg", "EC", "-dname", "CN=localhost", "-ext", "san=dns:localhost,ip:127.0.0.1");
    keytool(store, "-exportcert", "-rfc", "-file", file("conf/certificate.pem").getPath());
    Map<String, String> tls = new TreeMap<>();
    for (String kind : List.of("keystore", "truststore")) {
      tls.put("ssl.server." + kind + ".location", store);
      tls.put("ssl.server." + kind + ".password", PASSWORD);
    }
    // Hadoop looks for it on the class path, which has DIRECTORY/conf.
    writeXml("conf/ssl-server.xml", tls);
    conf.set("dfs.http.policy", "HTTPS_ONLY");
    conf.set("dfs.datanode.https.address", "127.0.0.1:0");
    for (String node : List.of("nn0", "nn1")) {
      conf.set("dfs.namenode.https-address." + SERVICE + "." + node, "localhost:" + freePort());
    }
  }

  private static void keytool(String store, String... arguments) throws Exception {
    List<String> command = new ArrayList<>(List.of(System.getProperty("java.home") + "/bin/keytool"));
    command.addAll(List.of(arguments));
    command.addAll(List.of("-keystore", store, "-storepass", PASSWORD));
    execute(new ProcessBuilder(command));
  }

  static void execute(ProcessBuilder command) throws Exception {
    Process process = command.redirectErrorStream(true).start();
    String output = new String(process.getInputStream().readAllBytes(), UTF_8);
    if (process.waitFor() != 0) {
      throw new IOException(output);
    }
  }

  private void writeClientSettings(boolean secure) throws IOException {
    clientSettings.put("fs.defaultFS", "hdfs://" + SERVICE);
    clientSettings.put("dfs.nameservices", SERVICE);
    clientSettings.put("dfs.ha.namenodes." + SERVICE, "nn0,nn1");
    clientSettings.put("dfs.client.failover.random.order", "false");
    for (int index = 0; index < 2; index++) {
      NameNode node = cluster.getNameNode(index);
      String suffix = "-address." + SERVICE + ".nn" + index;
      clientSettings.put("dfs.namenode.rpc" + suffix, "127.0.0.1:" + node.getNameNodeAddress().getPort());
      if (secure) {
        clientSettings.put("dfs.namenode.https" + suffix, "localhost:" + node.getHttpsAddress().getPort());
      } else {
        clientSettings.put("dfs.namenode.http" + suffix, "127.0.0.1:" + node.getHttpAddress().getPort());
      }
    }
    writeXml("conf/core-site.xml", clientSettings);
  }

  private String run(String[] words) throws Exception {
    DistributedFileSystem fs = cluster.getFileSystem(active);
    switch (words[0]) {
      case "put" -> {
        Path temporary = new Path("/.incoming");
        copy(words[2], fs.create(temporary));
        fs.mkdirs(new Path(words[1]).getParent());
        fs.rename(temporary, new Path(words[1]), Options.Rename.OVERWRITE);
      }
      case "create" -> copy(words[2], fs.create(new Path(words[1])));
      case "append" -> copy(words[2], fs.append(new Path(words[1])));
      case "flush" -> {
        Path path = new Path(words[1]);
        FSDataOutputStream stream = fs.exists(path) ? fs.append(path) : fs.create(path);
        Files.copy(new File(words[2]).toPath(), stream);
        stream.hflush();
        unclosed.put(words[1], stream);
      }
      case "close" -> unclosed.remove(words[1]).close();
      case "mkdir" -> fs.mkdirs(new Path(words[1]));
      case "delete" -> fs.delete(new Path(words[1]), true);
      case "rename" -> fs.rename(new Path(words[1]), new Path(words[2]), Options.Rename.OVERWRITE);
      case "chmod" -> fs.setPermission(new Path(words[1]), new FsPermission(Short.parseShort(words[2], 8)));
      case "chown" -> fs.setOwner(new Path(words[1]), words[2], null);
      case "setfacl" -> fs.modifyAclEntries(new Path(words[1]), AclEntry.parseAclSpec(words[2], true));
      case "touch" -> fs.setTimes(new Path(words[1]), Long.parseLong(words[2]), -1);
      case "snapshot" -> {
        fs.allowSnapshot(new Path(words[1]));
        fs.createSnapshot(new Path(words[1]), words[2]);
      }
      case "encrypt" -> fs.createEncryptionZone(new Path(words[1]), KEY);
      case "start-router" -> {
        // Its web server wants pages on the class path, and its jar has none.
        Files.createDirectories(file("conf/webapps/router").toPath());
        return Federation.startRouter(file("router"), SERVICE, cluster.getNameNode(active), words[1], words[2]);
      }
      case "kms" -> {
        return conf.get("hadoop.security.key.provider.path");
      }
      case "stop-kms" -> kms.stop();
      // Three cells of data and two of parity need five DataNodes.
      case "erasure-code" -> {
        cluster.startDataNodes(conf, 5 - cluster.getDataNodes().size(), true, null, null);
        cluster.waitActive();
        fs.enableErasureCodingPolicy(STRIPES);
        fs.setErasureCodingPolicy(new Path(words[1]), STRIPES);
      }
      case "is-striped" -> {
        return Boolean.toString(fs.getFileStatus(new Path(words[1])).isErasureCoded());
      }
      case "get" -> fs.copyToLocalFile(false, new Path(words[1]), new Path(words[2]), true);
      case "stat" -> {
        FileStatus status = fs.getFileStatus(new Path(words[1]));
        return "%o %s %d".formatted(status.getPermission().toShort(), status.getOwner(), status.getModificationTime());
      }
      case "count" -> {
        return Integer.toString(fs.listStatus(new Path(words[1])).length);
      }
      case "setting" -> {
        return clientSettings.get(words[1]);
      }
      case "failover" -> {
        cluster.shutdownNameNode(active);
        active = 1 - active;
        cluster.transitionToActive(active);
      }
      // The cluster cannot restart a name node that it has shut down itself, since it forgets its address.
      case "stop-name-node" -> cluster.getNameNode(active).stop();
      case "start-name-node" -> {
        cluster.restartNameNode(active, false);
        cluster.transitionToActive(active);
      }
      case "stop-datanode" -> {
        DataNode node = cluster.getDataNodes().get(0);
        String ports = node.getXferPort() + " " + node.getInfoPort();
        cluster.stopDataNode(0);
        return ports;
      }
      case "kinit" -> kdc.kinit("alice", new File(words[1]).toPath());
      case "yarn-keytab" -> kdc.export("yarn/localhost", new File(words[1]).toPath());
      case "issue-token" -> issueToken(new File(words[1]));
      case "cancel-token" -> {
        for (Token<?> token : Credentials.readTokenStorageFile(new File(words[1]), conf).getAllTokens()) {
          Token<DelegationTokenIdentifier> typed =
              new Token<>(token.getIdentifier(), token.getPassword(), token.getKind(), token.getService());
          NameNodeAdapter.getDtSecretManager(cluster.getNamesystem(active)).cancelToken(typed, "alice");
        }
      }
      default -> throw new IllegalArgumentException("no such command: " + words[0]);
    }
    return "";
  }

  /** Writes a token file for alice, as YARN gives one to a container. */
  private void issueToken(File target) throws Exception {
    UserGroupInformation alice = UserGroupInformation.createRemoteUser("alice");
    alice.setAuthenticationMethod(UserGroupInformation.AuthenticationMethod.KERBEROS);
    PrivilegedExceptionAction<Token<?>> issue =
        () -> cluster.getNameNodeRpc(active).getDelegationToken(new Text("yarn"));
    Token<?> token = alice.doAs(issue);
    token.setService(new Text("ha-hdfs:" + SERVICE));
    Credentials credentials = new Credentials();
    credentials.addToken(token.getService(), token);
    try (DataOutputStream stream = new DataOutputStream(Files.newOutputStream(target.toPath()))) {
      credentials.writeTokenStorageToStream(stream);
    }
  }

  private static void copy(String local, OutputStream target) throws IOException {
    try (target) {
      Files.copy(new File(local).toPath(), target);
    }
  }

  private void share(String name, String value) {
    conf.set(name, value);
    clientSettings.put(name, value);
  }

  private void writeXml(String name, Map<String, String> settings) throws IOException {
    Configuration site = new Configuration(false);
    settings.forEach(site::set);
    try (OutputStream stream = Files.newOutputStream(file(name).toPath())) {
      site.writeXml(stream);
    }
  }

  private File file(String name) {
    return new File(home, name);
  }

  private static int freePort() throws IOException {
    try (ServerSocket socket = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
      return socket.getLocalPort();
    }
  }
}
