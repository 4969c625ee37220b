//! A real HDFS on loopback, run by `tests/servers/hadoop/Cluster.java`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;

use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::support::{Node, Sandbox, skip};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// The name service `mini`: two name nodes, the first a standby, and two DataNodes. Blocks are 1 MiB, and a page of a
/// listing has five entries. It ends, and deletes its files, when this is dropped or the test program exits.
pub struct Hadoop {
    home: PathBuf,
    java: Mutex<(Child, BufReader<ChildStdout>)>,
}

/// A cluster as seen through one scheme. Paths are not encoded, and need no leading slash.
#[derive(Clone, Copy)]
pub struct Via<'a> {
    hadoop: &'a Hadoop,
    pub scheme: &'static str,
}

/// `None`, after saying so, if the test must be skipped.
pub fn class_path() -> Option<String> {
    let path = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/hadoop/classpath"));
    path.inspect_err(|_| skip("it needs Hadoop; `scripts/install-hadoop` installs it")).ok()
}

impl Hadoop {
    /// One cluster with simple authentication for all tests, each of which keeps to its own paths.
    pub fn shared() -> Option<&'static Self> {
        static SHARED: OnceLock<Hadoop> = OnceLock::new();
        class_path().map(|class_path| SHARED.get_or_init(|| Self::start("simple", &class_path)))
    }

    /// As [`Self::shared`], with Kerberos, tokens, encrypted transfers and HTTPS.
    pub fn secure() -> Option<&'static Self> {
        static SECURE: OnceLock<Hadoop> = OnceLock::new();
        class_path().map(|class_path| SECURE.get_or_init(|| Self::start("secure", &class_path)))
    }

    /// A cluster for one test to break.
    pub fn own() -> Option<Self> {
        class_path().map(|class_path| Self::start("simple", &class_path))
    }

    /// As [`Self::secure`], for one user alone.
    #[allow(dead_code, reason = "only the tests of YARN use it")]
    pub fn own_secure() -> Option<Self> {
        class_path().map(|class_path| Self::start("secure", &class_path))
    }

    /// With Hadoop's usual block size, and a JVM that optimises.
    #[allow(dead_code, reason = "only the benchmark uses it")]
    pub fn for_benchmark() -> Option<Self> {
        let settings = ["dfs.blocksize=128m", "dfs.ls.limit=1000"];
        class_path().map(|class_path| Self::start_with("simple", &class_path, &["-Xmx1g"], &settings))
    }

    fn start(mode: &str, class_path: &str) -> Self {
        Self::start_with(mode, class_path, &["-Xmx384m", "-XX:TieredStopAtLevel=1"], &[])
    }

    fn start_with(mode: &str, class_path: &str, jvm_options: &[&str], settings: &[&str]) -> Self {
        let home = tempfile::Builder::new().prefix("sidefs-hadoop-").tempdir_in("/tmp").unwrap().keep();
        // The node's own user reads the settings too.
        fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(home.join("conf")).unwrap();
        let mut child = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/hadoop/java"))
            .args(jvm_options)
            .args(["-XX:+UseSerialGC", "-XX:-UsePerfData"])
            .arg(format!("-Djava.io.tmpdir={}", home.display()))
            .arg(concat!("-Dkerberos.programs=", env!("CARGO_MANIFEST_DIR"), "/target/test-servers/hadoop/kerberos"))
            .args(["-cp", &format!("{}/conf:{}", home.display(), class_path.trim()), "Cluster", mode])
            .arg(&home)
            .args(settings)
            .env("LC_ALL", "C.UTF-8")
            .env_remove("HADOOP_TOKEN_FILE_LOCATION")
            .env_remove("HADOOP_USER_NAME")
            .current_dir(&home)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(home.join("cluster.log")).unwrap())
            .spawn()
            .unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap());
        answer(&mut answers, "start");
        Self { home, java: Mutex::new((child, answers)) }
    }

    pub fn via(&self, scheme: &'static str) -> Via<'_> {
        Via { hadoop: self, scheme }
    }

    /// For clients and for the node. It holds no credentials.
    pub fn env(&self) -> Vec<(String, String)> {
        let variables =
            [("HADOOP_CONF_DIR", "conf"), ("KRB5_CONFIG", "conf/krb5.conf"), ("SSL_CERT_FILE", "conf/certificate.pem")];
        let paths = variables.into_iter().map(|(name, path)| (name.to_owned(), self.home.join(path)));
        paths.filter(|(_, path)| path.exists()).map(|(name, path)| (name, path.display().to_string())).collect()
    }

    pub fn node(&self, config: &str) -> Node {
        let mut sandbox = Sandbox::new();
        sandbox.environment.extend(self.env());
        // Never the ticket of whoever runs the tests.
        sandbox.environment.push(("KRB5CCNAME".into(), sandbox.path("no-ticket").display().to_string()));
        Node::start_in(sandbox, config)
    }

    /// Runs one of the commands of `Cluster.java`, as the superuser.
    #[track_caller]
    pub fn run(&self, words: &[&str]) -> String {
        let (child, answers) = &mut *self.java.lock();
        writeln!(child.stdin.as_mut().unwrap(), "{}", words.join("\t")).unwrap();
        answer(answers, &words.join(" "))
    }

    /// Runs `put`, `create`, `append`, or `flush`, which leaves the file open until `close`.
    #[track_caller]
    pub fn write(&self, command: &str, path: &str, bytes: impl AsRef<[u8]>) {
        let local = tempfile::NamedTempFile::new_in(&self.home).unwrap();
        fs::write(&local, bytes).unwrap();
        self.run(&[command, &absolute(path), local.path().to_str().unwrap()]);
    }

    /// Replaces the file at once by one that everyone can read.
    #[track_caller]
    pub fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        self.write("put", path, bytes);
    }

    pub fn delete(&self, path: &str) {
        self.run(&["delete", &absolute(path)]);
    }

    /// The file as Hadoop's own client reads it.
    pub fn get(&self, path: &str) -> Vec<u8> {
        let local = tempfile::NamedTempFile::new_in(&self.home).unwrap();
        self.run(&["get", &absolute(path), local.path().to_str().unwrap()]);
        fs::read(&local).unwrap()
    }

    /// Makes an encryption zone, in which files must be written with `create`.
    pub fn make_zone(&self, path: &str) {
        self.run(&["mkdir", &absolute(path)]);
        self.run(&["encrypt", &absolute(path)]);
    }

    /// Leaves it readable only by its owner, the user who runs the tests.
    pub fn make_private(&self, path: &str) {
        self.run(&["chmod", &absolute(path), "700"]);
    }

    /// Runs `kinit`, `issue-token` or `cancel-token` for alice, or `yarn-keytab`.
    pub fn credentials(&self, command: &str, file: &Path) {
        self.run(&[command, file.to_str().unwrap()]);
    }
}

impl Drop for Hadoop {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        self.java.get_mut().0.wait().unwrap();
    }
}

impl Via<'_> {
    pub fn url(&self, path: &str) -> String {
        format!("{}://mini{}", self.scheme, utf8_percent_encode(&absolute(path), ESCAPED))
    }
}

impl std::ops::Deref for Via<'_> {
    type Target = Hadoop;

    fn deref(&self) -> &Hadoop {
        self.hadoop
    }
}

fn absolute(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/'))
}

#[track_caller]
fn answer(answers: &mut impl BufRead, command: &str) -> String {
    let mut line = String::new();
    answers.read_line(&mut line).unwrap();
    let Some(answer) = line.strip_prefix("ok") else { panic!("Hadoop failed to {command}: {line}") };
    answer.trim().to_owned()
}
