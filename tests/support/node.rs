//! The real binary, run in a temporary directory, with or without a mounted node.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use super::{Run, children, shell, signal};

/// A node still running after this long is killed, which turns a hung test into a failed one.
const PATIENCE: Duration = Duration::from_secs(300);

/// Keeps every command and node from asking a cloud's metadata service, as a personal node does by default. A test may
/// take one of these away only with loopback as its whole network, and a mock as that service.
const NO_METADATA: [(&str, &str); 3] =
    [("AWS_EC2_METADATA_DISABLED", "true"), ("NO_GCE_CHECK", "true"), ("AZURE_TOKEN_CREDENTIALS", "dev")];

/// The binary under test: the one that Cargo built, unless `scripts/release-check` names a packaged one.
fn binary() -> PathBuf {
    std::env::var_os("SIDEFS_TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_sidefs").into(), PathBuf::from)
}

/// Real users that every Linux system has.
#[derive(Clone, Copy)]
pub struct User(pub &'static str);

impl User {
    pub const ALICE: Self = Self("daemon");
    pub const BOB: Self = Self("bin");
    pub const SCHEDULER: Self = Self("mail");

    pub fn ids(self) -> (u32, u32) {
        let user = nix::unistd::User::from_name(self.0).unwrap().unwrap();
        (user.uid.as_raw(), user.gid.as_raw())
    }
}

/// A directory that everyone can enter, with `sidefs` on the `PATH` and no settings from outside.
pub struct Sandbox {
    directory: tempfile::TempDir,
    pub environment: Vec<(String, String)>,
    owner: Option<User>,
}

impl Sandbox {
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("sidefs-test-").tempdir_in("/tmp").unwrap();
        std::fs::set_permissions(directory.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
        let sandbox = Self { directory, environment: Vec::new(), owner: None };
        std::fs::create_dir(sandbox.path("bin")).unwrap();
        // Other users may not be able to reach the build directory. Copying in this process would race with forks.
        let (built, reachable) = (binary(), sandbox.path("bin/sidefs"));
        if std::fs::hard_link(&built, &reachable).is_err() {
            Command::new("cp").arg(built).arg(reachable).ok();
        }
        sandbox
    }

    /// Its commands run as `owner`, so a node started in it is rootless. That takes [`private_mounts_with_fuse`].
    pub fn owned_by(owner: User) -> Self {
        let (sandbox, (uid, gid)) = (Self { owner: Some(owner), ..Self::new() }, owner.ids());
        std::os::unix::fs::chown(sandbox.path(""), Some(uid), Some(gid)).unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes a file that everyone can read, and returns its `file:` URI.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        url::Url::from_file_path(path).unwrap().into()
    }

    fn prepare(&self, mut command: Command) -> Command {
        let path = format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap());
        command
            .env_clear()
            .env("PATH", path)
            .env("HOME", self.directory.path())
            .env("TZ", "UTC")
            .env("LANG", "C.UTF-8")
            .envs(NO_METADATA);
        // This is how an older kernel is imitated.
        command.envs(std::env::var_os("LD_PRELOAD").map(|library| ("LD_PRELOAD", library)));
        command.envs(self.environment.iter().cloned()).current_dir(self.directory.path());
        if let Some((uid, gid)) = self.owner.map(User::ids) {
            command.uid(uid).gid(gid);
        }
        command
    }

    pub fn sidefs<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Command {
        let mut command = self.prepare(Command::new(self.path("bin/sidefs")));
        command.args(arguments);
        command
    }

    /// A Bash script that stops at its first failure.
    pub fn sh(&self, script: &str) -> Command {
        self.prepare(shell(script))
    }

    /// As [`Self::sh`], in the user's own home directory.
    pub fn sh_as(&self, user: User, script: &str) -> Command {
        let ((uid, gid), home) = (user.ids(), self.path(&format!("home-{}", user.0)));
        std::fs::create_dir_all(&home).unwrap();
        std::os::unix::fs::chown(&home, Some(uid), Some(gid)).unwrap();
        let mut command = self.sh(script);
        command.uid(uid).gid(gid).env("HOME", &home).current_dir(&home);
        command
    }
}

/// A mounted node, unmounted when dropped. Commands run through it find it by `SIDEFS_MOUNT`.
pub struct Node {
    sandbox: Sandbox,
    supervisor: Arc<AtomicI64>,
    watchdog: mpsc::Sender<Duration>,
}

impl std::ops::Deref for Node {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Node {
    pub fn start() -> Self {
        Self::with_config("")
    }

    pub fn with_config(toml: &str) -> Self {
        Self::start_in(Sandbox::new(), toml)
    }

    /// The sandbox's environment is the node's as well as its clients'.
    pub fn start_in(mut sandbox: Sandbox, toml: &str) -> Self {
        let cache = if toml.contains("cache_dirs") { "" } else { "cache_dirs = ['cache']\n" };
        // A test of a lasting failure would otherwise take minutes.
        let patience = if toml.contains("retry_for") { "" } else { "retry_for = '5s'\n" };
        sandbox.write("config.toml", format!("{cache}{patience}{toml}"));
        sandbox.environment.push(("SIDEFS_MOUNT".into(), sandbox.path("mnt").display().to_string()));
        let (supervisor, (watchdog, dropped)) = (Arc::new(AtomicI64::new(0)), mpsc::channel());
        let victim = supervisor.clone();
        std::thread::spawn(move || {
            let mut extra = Duration::ZERO;
            loop {
                match dropped.recv_timeout(PATIENCE + extra) {
                    Ok(asked) => extra = asked,
                    Err(mpsc::RecvTimeoutError::Timeout) => {
                        return signal(victim.load(Ordering::Relaxed), Signal::KILL);
                    }
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        let node = Self { sandbox, supervisor, watchdog };
        node.mount();
        node
    }

    /// For a test that is meant to take long.
    pub fn allow(&self, time: Duration) {
        self.watchdog.send(time).unwrap();
    }

    pub fn mount(&self) {
        self.sh("sidefs mount mnt --config config.toml").ok();
        self.supervisor.store(self.status()["supervisor_pid"].as_i64().unwrap(), Ordering::Relaxed);
    }

    pub fn restart(&self) {
        self.sh("sidefs unmount mnt --force").ok();
        self.mount();
    }

    pub fn status(&self) -> Value {
        self.sidefs(["status", "--json"]).json()
    }

    pub fn server_pid(&self) -> i64 {
        self.status()["pid"].as_i64().unwrap()
    }

    /// The sum of each process's own peak of resident memory, which is more than they ever had at once.
    pub fn peak_mib(&self) -> f64 {
        let (server, supervisor) = (self.server_pid(), self.supervisor.load(Ordering::Relaxed));
        let peak_kib =
            |pid| shell(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{pid}/status")).run().stdout.trim().parse::<f64>();
        // A worker may exit between being listed and being looked at.
        let workers: f64 = children(server).into_iter().filter_map(|pid| peak_kib(pid).ok()).sum();
        (peak_kib(server).unwrap() + peak_kib(supervisor).unwrap() + workers) / 1024.0
    }

    /// `sidefs container create`, with `options` read by a shell. Returns the working directory.
    #[track_caller]
    pub fn create(&self, options: &str) -> PathBuf {
        self.sh(&format!("sidefs container create {options}")).ok().into()
    }

    pub fn remove(&self, workdir: &Path) {
        self.sidefs(["container", "remove", "--discard"]).arg(workdir.file_name().unwrap()).ok();
    }

    /// What `ls --json` says of one entry.
    pub fn entry(&self, workdir: &Path, name: &str) -> Value {
        let entries = self.sidefs(["ls", "--json"]).arg(workdir.file_name().unwrap()).json();
        entries.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap().clone()
    }

    pub fn resources(&self) -> Vec<Value> {
        self.sidefs(["cache", "list", "--json"]).json().as_array().unwrap().clone()
    }

    pub fn containers(&self) -> Vec<Value> {
        self.sidefs(["container", "list", "--json"]).json().as_array().unwrap().clone()
    }

    /// The cache's content files that end in `extension`.
    pub fn cache_files(&self, extension: &str) -> Vec<PathBuf> {
        let files = std::fs::read_dir(self.path("cache/v1/resources")).unwrap().map(|entry| entry.unwrap().path());
        files.filter(|path| path.to_string_lossy().ends_with(extension)).collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let unmount = || self.sh("timeout 60 sidefs unmount mnt --force").stderr(Stdio::null()).run().code == 0;
        if !unmount() && self.path("mnt/.lock").exists() {
            // Its death aborts the connections, and a second try clears the dead mounts.
            signal(self.supervisor.load(Ordering::Relaxed), Signal::KILL);
            std::thread::sleep(Duration::from_millis(200));
            unmount();
        }
        if std::thread::panicking() {
            eprintln!("--- node log\n{}", self.sh("tail -n 20 cache/v1/node.log").run().stdout);
        }
    }
}

/// Leaves this thread, and what it starts, with no network but a loopback of its own. False if the test must be skipped.
pub fn private_network() -> bool {
    let is_possible = super::needs_root() && super::needs(&["ip"]);
    if is_possible {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        shell("ip link set lo up").ok();
    }
    is_possible
}

/// Gives this thread, and what it starts, its own mounts, among them a `/dev/fuse` that every user may open.
pub fn private_mounts_with_fuse() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    let script = "mount --make-rprivate /
        d=$(mktemp -d); mount -t tmpfs tmpfs $d; mknod -m 666 $d/fuse c 10 229
        mount --bind $d/fuse /dev/fuse; umount $d; rmdir $d";
    shell(script).ok();
}
