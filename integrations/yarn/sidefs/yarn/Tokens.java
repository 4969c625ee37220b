package sidefs.yarn;

import java.net.InetSocketAddress;
import java.net.URI;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;

/** What sidefs can read with a container's delegation tokens. YARN's localizer has other credentials besides. */
final class Tokens {
  private static final int NAME_NODE_PORT = 8020;

  private final boolean zonesAreExcluded;
  /** The IP addresses of known name nodes, by host. They are looked up once, since the event thread must not wait. */
  private final Map<String, String> addresses = new TreeMap<>(String.CASE_INSENSITIVE_ORDER);

  Tokens(Configuration conf) {
    zonesAreExcluded = conf.getBoolean("sidefs.yarn.zones-are-excluded", false);
    if (UserGroupInformation.isSecurityEnabled()) {
      for (String host : nameNodeHosts(conf)) {
        InetSocketAddress found = new InetSocketAddress(host, 0);
        if (!found.isUnresolved()) {
          addresses.put(host, found.getAddress().getHostAddress());
        }
      }
    }
  }

  boolean canRead(URI source, Credentials credentials) {
    if (!UserGroupInformation.isSecurityEnabled() || !String.valueOf(source.getScheme()).endsWith("hdfs")) {
      return true;
    }
    Collection<? extends Token<?>> tokens = credentials.getAllTokens();
    // sidefs cannot show the KMS a token, and only the name node knows which files are in an encryption zone.
    boolean mayBeEncrypted =
        !zonesAreExcluded && tokens.stream().anyMatch(token -> token.getKind().toString().equals("kms-dt"));
    return !mayBeEncrypted && tokens.stream().anyMatch(token -> isFor(source, token.getService().toString()));
  }

  /** A lone name node's token has its IP address, unless `hadoop.security.token.service.use_ip` is off. */
  private boolean isFor(URI source, String service) {
    String host = String.valueOf(source.getHost());
    String port = ":" + (source.getPort() < 0 ? NAME_NODE_PORT : source.getPort());
    return service.startsWith("ha-") && service.endsWith("hdfs:" + host) || service.equalsIgnoreCase(host + port)
        || service.equals(addresses.getOrDefault(host, host) + port);
  }

  /** The hosts of the default file system and of the name nodes in the site files. */
  private static List<String> nameNodeHosts(Configuration site) {
    List<String> places = new ArrayList<>(site.getValByRegex("^dfs\\.namenode\\.(rpc|https?)-address").values());
    places.add(site.get("fs.defaultFS", ""));
    places.replaceAll(place -> place.trim().replaceAll("^\\w+://|[:/].*", ""));
    // A name service's name is no host's.
    places.removeIf(host -> host.isEmpty() || site.get("dfs.ha.namenodes." + host) != null);
    return places;
  }
}
