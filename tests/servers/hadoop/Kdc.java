import java.io.BufferedReader;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** MIT's KDC on loopback, from the programs that scripts/install-hadoop unpacks. It ends with the JVM's main thread. */
final class Kdc {
  static final String REALM = "SIDEFS.TEST";
  private static final Path PROGRAMS = Path.of(System.getProperty("kerberos.programs"));

  private final Path home;
  private final Path clientSettings;

  /** Keeps its database in {@code home}, and writes the clients' krb5.conf to {@code clientSettings}. */
  Kdc(Path home, Path clientSettings, int port) throws Exception {
    this.home = Files.createDirectories(home);
    this.clientSettings = clientSettings;
    Files.writeString(clientSettings, """
        [libdefaults]
        default_realm = %1$s
        udp_preference_limit = 1
        dns_lookup_kdc = false
        dns_lookup_realm = false
        dns_canonicalize_hostname = false
        rdns = false
        [realms]
        %1$s = {
          kdc = 127.0.0.1:%2$d
        }
        """.formatted(REALM, port));
    Files.writeString(home.resolve("kdc.conf"), """
        [realms]
        %1$s = {
          kdc_listen = 127.0.0.1:%2$d
          kdc_tcp_listen = 127.0.0.1:%2$d
          database_name = %3$s/database
          key_stash_file = %3$s/stash
        }
        [dbmodules]
        db_module_dir = %4$s/kdb
        [logging]
        default = FILE:%3$s/log
        """.formatted(REALM, port, home, PROGRAMS));
    run("sbin/kdb5_util", "create", "-s", "-P", "only-for-tests");
    ProcessBuilder server = command("sbin/krb5kdc", "-n");
    server.command().addAll(0, List.of("setpriv", "--pdeathsig", "KILL"));
    BufferedReader output = server.start().inputReader();
    // It says so once it listens.
    String line = output.readLine();
    if (line == null || !line.endsWith("starting...")) {
      throw new IOException("The KDC did not start: " + line + Files.readString(home.resolve("log")));
    }
  }

  /** Makes the principals, and returns a keytab that has them all. */
  Path add(String... principals) throws Exception {
    for (String principal : principals) {
      run("sbin/kadmin.local", "add_principal", "-randkey", principal);
      export(principal, keytab());
    }
    return keytab();
  }

  void export(String principal, Path keytab) throws Exception {
    run("sbin/kadmin.local", "ktadd", "-norandkey", "-k", keytab.toString(), principal);
  }

  void kinit(String principal, Path cache) throws Exception {
    run("bin/kinit", "-k", "-t", keytab().toString(), "-c", cache.toString(), principal);
  }

  private Path keytab() {
    return home.resolve("keytab");
  }

  private ProcessBuilder command(String program, String... arguments) {
    List<String> words = new ArrayList<>(List.of(arguments));
    words.addFirst(PROGRAMS.resolve("usr").resolve(program).toString());
    ProcessBuilder command = new ProcessBuilder(words).redirectErrorStream(true);
    command.environment().put("KRB5_CONFIG", clientSettings.toString());
    command.environment().put("KRB5_KDC_PROFILE", home.resolve("kdc.conf").toString());
    return command;
  }

  private void run(String program, String... arguments) throws Exception {
    Cluster.execute(command(program, arguments));
  }
}
