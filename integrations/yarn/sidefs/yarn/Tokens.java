package sidefs.yarn;

import java.net.URI;
import java.util.Collection;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;

/** What sidefs can read with a container's delegation tokens. YARN's localizer has other credentials besides. */
final class Tokens {
  private static final int NAME_NODE_PORT = 8020;

  private final Collection<? extends Token<?>> tokens;
  private final boolean zonesAreExcluded;

  Tokens(Credentials credentials, boolean zonesAreExcluded) {
    tokens = credentials.getAllTokens();
    this.zonesAreExcluded = zonesAreExcluded;
  }

  boolean canRead(URI source, LocalResourceVisibility visibility) {
    if (!UserGroupInformation.isSecurityEnabled() || !String.valueOf(source.getScheme()).endsWith("hdfs")) {
      return true;
    }
    // sidefs cannot show the KMS a token, and only the name node knows which files are in an encryption zone.
    // MapReduce never declares those PUBLIC.
    boolean mayBeEncrypted = !zonesAreExcluded && visibility != LocalResourceVisibility.PUBLIC
        && tokens.stream().anyMatch(token -> token.getKind().toString().equals("kms-dt"));
    return !mayBeEncrypted && tokens.stream().anyMatch(token -> isFor(source, token.getService().toString()));
  }

  /** A lone name node's token has its IP address. Only the port is compared, since this must not wait for DNS. */
  private static boolean isFor(URI source, String service) {
    if (service.startsWith("ha-")) {
      return service.endsWith("hdfs:" + source.getHost());
    }
    return service.endsWith(":" + (source.getPort() < 0 ? NAME_NODE_PORT : source.getPort()));
  }
}
