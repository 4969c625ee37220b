//! HDFS, a ResourceManager and a NodeManager with the listener, beside a sidefs node that root has mounted.
//!
//! The NodeManager runs as an ordinary user, and so, with its default executor, do all containers. MapReduce and Spark
//! listen on every address whatever they are told, so the cluster has a network of its own with nothing but loopback.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;

use super::hadoop_cluster::Hadoop;
use super::master::Master;
use crate::support::{Node, Run, User, shell};

pub const NODE_MANAGER: User = User::SCHEDULER;
/// Who submits jobs. There is no such Unix user.
pub const JOB_USER: &str = "alice";
const SERVERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers");
const SETTINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/yarn/conf");
pub const QUICK_JVM: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData";
const JAVA: &str = "java --add-opens=java.base/java.lang=ALL-UNNAMED";
const JAVA_8: &str = "CLASSPATH=$HADOOP_CONF_DIR:$LIB/java8/jars/*
    $LIB/java8/jdk/bin/java -showversion -Djava.library.path=$LIB/java8/native";
/// Java does not read the variable itself.
const KERBEROS: &str = "${KRB5_CONFIG:+-Djava.security.krb5.conf=$KRB5_CONFIG}";
/// JVMs start slowly on a busy machine.
const PATIENCE: Duration = Duration::from_secs(180);

/// The fields are dropped in order: users before what they use.
pub struct Cluster {
    pub master: Master,
    node_manager: Mutex<Option<Daemon>>,
    _resource_manager: Daemon,
    pub node: Node,
    pub hdfs: Hadoop,
    network: Network,
}

/// A JVM that is killed when this is dropped, or the test program dies.
struct Daemon(Child);

impl Daemon {
    fn start(mut script: Command) -> Self {
        Self(script.stdin(Stdio::piped()).process_group(0).spawn().unwrap())
    }

    fn script(java: &str, class: &str, log: &str) -> String {
        format!(
            "{java} {QUICK_JVM} {KERBEROS} -Xmx512m -Djava.io.tmpdir=$PWD \
             -cp \"$CLASSPATH:$LIB/sidefs-yarn.jar\" org.apache.hadoop.yarn.server.{class} >> {log} 2>&1 < /dev/null &
             read -r || kill -KILL $!; wait 2> /dev/null"
        )
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        self.0.wait().unwrap();
    }
}

/// A thread's network and host name, which the processes that it starts inherit.
pub struct Network([File; 2]);

/// Takes the thread back to where it was.
pub struct Inside(Network);

impl Network {
    fn current() -> Self {
        Self(["net", "uts"].map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap()))
    }

    fn join(&self) {
        self.0.iter().for_each(|namespace| setns(namespace, CloneFlags::empty()).unwrap());
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.join();
    }
}

impl Cluster {
    pub fn start(hdfs: impl FnOnce() -> Option<Hadoop>) -> Self {
        assert!(Path::new(SERVERS).join("yarn/master.jar").exists(), "run `scripts/install-yarn` first");
        let _outside = Inside(Network::current());
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS).unwrap();
        rustix::system::sethostname(b"localhost").unwrap();
        shell("PATH=$PATH:/sbin ip link set lo up").ok();

        let hdfs = hdfs().unwrap();
        let home = format!("/user/{JOB_USER}");
        hdfs.run(&["mkdir", &home]);
        hdfs.run(&["chown", &home, JOB_USER]);
        let node = hdfs.node("");
        node.allow(Duration::from_secs(7200));
        // The NodeManager's user may not be able to reach the build directory.
        node.sh(&format!(
            "share() {{ cp -al \"$@\" 2> /dev/null || cp -a --remove-destination \"$@\"; }}
             share '{SERVERS}/yarn' lib; mkdir lib/hadoop; share '{SERVERS}'/hadoop/jars/* lib/hadoop
             rm lib/hadoop/*-tests.jar; cp -R '{SETTINGS}' conf; cp \"$HADOOP_CONF_DIR/core-site.xml\" conf
             sed -i \"s|@ROOT@|$PWD|g\" conf/*; chmod -R a+rX conf"
        ))
        .ok();
        if hdfs.env().iter().any(|(name, _)| name == "KRB5_CONFIG") {
            hdfs.credentials("yarn-keytab", &node.path("conf/yarn.keytab"));
            node.sh(&format!("chown {} conf/yarn.keytab", NODE_MANAGER.0)).ok();
        }
        let master =
            format!("exec java {QUICK_JVM} {KERBEROS} -cp \"$CLASSPATH:$LIB/master.jar\" Master 2> master.log");
        let script = Daemon::script(JAVA, "resourcemanager.ResourceManager", "resourcemanager.log");
        let cluster = Self {
            master: Master::start(with_hadoop(&node, node.sh(&master))),
            node_manager: Mutex::default(),
            _resource_manager: Daemon::start(with_hadoop(&node, node.sh(&script))),
            node,
            hdfs,
            network: Network::current(),
        };
        cluster.start_node_manager();
        cluster
    }

    pub fn enter(&self) -> Inside {
        let outside = Inside(Network::current());
        self.network.join();
        outside
    }

    /// Waits for what ran before to end, and empties sidefs's cache.
    pub fn reset(&self) {
        self.master.finish_all();
        self.wait_until("all containers end", || self.node.containers().is_empty());
        self.node.sh("sidefs cache clean").ok();
    }

    pub fn start_node_manager(&self) {
        self.start_node_manager_with(JAVA);
    }

    /// It is of an older Hadoop, since the usual one needs Java 17. Only this one has Hadoop's native library.
    pub fn start_node_manager_on_java_8(&self) {
        self.start_node_manager_with(JAVA_8);
    }

    fn start_node_manager_with(&self, java: &str) {
        let script = Daemon::script(java, "nodemanager.NodeManager", "nodemanager.log");
        let command = with_hadoop(&self.node, self.node.sh_as(NODE_MANAGER, &script));
        self.wait_for_log("Registered with ResourceManager", || {
            *self.node_manager.lock() = Some(Daemon::start(command));
        });
    }

    /// Its containers live on.
    pub fn kill_node_manager(&self) {
        self.node_manager.lock().take();
    }

    /// Where the NodeManager has its log and its local directories, and containers may write.
    pub fn node_manager_path(&self, name: &str) -> PathBuf {
        self.node.path(&format!("home-{}/{name}", NODE_MANAGER.0))
    }

    /// Runs `cause`, then waits until the NodeManager has logged `words` once more.
    #[track_caller]
    pub fn wait_for_log(&self, words: &str, cause: impl FnOnce()) {
        let log = || fs::read_to_string(self.node_manager_path("nodemanager.log")).unwrap_or_default();
        let before = log().matches(words).count();
        cause();
        self.wait_until(words, || log().matches(words).count() > before);
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            assert!(Instant::now() < deadline, "this never happened: {what}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// A script with Hadoop on its `CLASSPATH`, the jobs' `java`, and what `scripts/install-yarn` made in `$LIB`.
    pub fn sh(&self, script: &str) -> Command {
        with_hadoop(&self.node, self.node.sh(&format!("PATH=$JAVA_HOME/bin:$PATH; {script}")))
    }

    /// The names of the files and archives that YARN itself has in its public and private caches.
    pub fn localized_by_yarn(&self) -> String {
        let script = "shopt -s nullglob; echo {.,usercache/*}/filecache/*/*";
        shell(script).current_dir(self.node_manager_path("local")).ok()
    }

    /// Copies a local file to HDFS, and returns its URI.
    pub fn upload(&self, local: &Path, path: &str) -> String {
        self.hdfs.run(&["put", path, local.to_str().unwrap()]);
        self.hdfs.via("hdfs").url(path)
    }

    /// Writes a file that everyone can read to HDFS, and returns its URI.
    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) -> String {
        self.hdfs.put(path, content);
        self.hdfs.via("hdfs").url(path)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Containers have their own sessions and outlive the NodeManager. Each has left its process id with it.
        let script = "for file in $(find local/nmPrivate -name '*.pid'); do
            [[ $(readlink /proc/$(cat $file)/cwd) == $PWD/* ]] && kill -KILL -- -$(cat $file) || true; done";
        self.kill_node_manager();
        shell(script).current_dir(self.node_manager_path("")).run();
        if std::thread::panicking() {
            let logs = "tail -n 10 *.log home-*/*.log $(find home-*/logs -size +0 -name 'std*' -o -name syslog)";
            eprintln!("{}", self.node.sh(logs).run().stdout);
        }
    }
}

/// The daemons run the `java` on the `PATH`. `JAVA_HOME`, which containers inherit, is the older one that jobs need;
/// `scripts/install-yarn` says why.
fn with_hadoop(node: &Node, mut command: Command) -> Command {
    let (conf, lib, java_home) = (node.path("conf"), node.path("lib"), node.path("lib/jdk"));
    command.env("CLASSPATH", format!("{}:{}/hadoop/*", conf.display(), lib.display()));
    command.env("HADOOP_CONF_DIR", conf).env("LIB", lib).env("JAVA_HOME", java_home);
    command
}
