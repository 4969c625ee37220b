//! Mount helpers, systemd units and `doctor`.

mod packages;

use std::collections::BTreeSet;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const CONFIG: &str = include_str!("../../mount-helpers/config.toml");

/// This thread's own copy of the system, which nothing outside sees and which ends with the test.
struct Machine(Sandbox);

impl Machine {
    fn new() -> Option<Self> {
        if !needs_root() || !needs(&["findmnt", "flock", "python3"]) {
            return None;
        }
        private_mounts_with_fuse();
        let sandbox = Sandbox::new();
        // An upgrade reloads every node that it can see, so those of other tests must go from view.
        let script = "for other in $(findmnt -nl -t fuse.sidefs -o TARGET); do umount -icl $other || true; done
            test -z \"$(findmnt -t fuse.sidefs)\"
            mount -t tmpfs -o mode=755 tmpfs /run
            mkdir layers; mount -t tmpfs tmpfs layers
            for top in usr etc var sbin; do
                test ! -L /$top || continue
                layer=$PWD/layers/$top; mkdir -p $layer/{upper,work}
                mount -t overlay -o lowerdir=/$top,upperdir=$layer/upper,workdir=$layer/work overlay /$top
            done
            umount -l layers; rm -rf /etc/sidefs /var/cache/sidefs; : > /etc/fstab";
        sandbox.sh(script).ok();
        Some(Self(sandbox))
    }

    /// With the binary and the helpers in place, and a line in fstab.
    fn with_helpers() -> Option<Self> {
        let machine = Self::new()?;
        let script = format!(
            "install bin/sidefs /usr/bin; install {REPOSITORY}/mount-helpers/*.sidefs /sbin
            echo \"side /run/sidefs sidefs cache_dir=$PWD/cache,target_size=500M,nofail,X-mount.mkdir 0 0\" > /etc/fstab"
        );
        machine.sh(&script).ok();
        Some(machine)
    }

    /// Only what is installed is on the `PATH`.
    fn sh(&self, script: &str) -> Command {
        let mut command = self.0.sh(script);
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin");
        command
    }

    fn status(&self, key: &str) -> i64 {
        self.sh("timeout 20 sidefs status --json --mount /run/sidefs").json()[key].as_i64().unwrap()
    }

    fn mount_count(&self) -> usize {
        self.sh("cat /proc/self/mounts").ok().matches(" /run/sidefs").count()
    }

    fn end_supervisor(&self, how: Signal) {
        let processes = [self.status("supervisor_pid"), self.status("pid")];
        signal(processes[0], how);
        eventually("the node ends", || {
            processes.iter().all(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count) <= 1)
        });
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.mount_count(), 0);
        assert_eq!(self.sh("ls -A /run/sidefs; grep -s sidefs /run/mount/utab || true").ok(), "");
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.0.sh("timeout 60 sidefs unmount --force /run/sidefs").run();
    }
}

#[test]
fn mount_fstab_and_umount_work_and_do_not_stack() {
    let Some(machine) = Machine::with_helpers() else { return };
    machine.sh("mount -a; mount -a").ok();
    machine.sh("mount /run/sidefs").exits(32).says(&["already running"]);
    assert_eq!((machine.mount_count(), machine.status("target_bytes")), (4, 500_000_000));
    machine.sh("sidefs container create c; umount /run/sidefs").fails(&["1 container"]);
    machine.sh("sidefs container remove c; umount /run/sidefs").ok();
    machine.assert_nothing_is_left();

    machine.sh("mount -t sidefs none /run/sidefs; sidefs container create c; umount -f /run/sidefs").ok();
    machine.assert_nothing_is_left();
    machine.sh("mount -a; sidefs unmount /run/sidefs").ok();
    machine.assert_nothing_is_left();
    machine.sh("env -i /bin/mount -a; env -i /bin/umount -l /run/sidefs").ok();
    machine.assert_nothing_is_left();

    machine.sh("sidefs mount /run/sidefs; mount -a").fails(&["already running"]);
    assert_eq!(machine.mount_count(), 3);
}

#[test]
fn a_mount_that_fails_or_is_faked_leaves_nothing() {
    let Some(machine) = Machine::with_helpers() else { return };
    machine.sh("mount -t sidefs -o config=/etc/absent.toml none /run/sidefs").exits(32).says(&["absent.toml"]);
    machine.sh("mount -t sidefs -o cachedir=/x none /run/sidefs").exits(1).says(&["`cachedir=/x`", "cache_dir"]);
    machine.sh("mount --fake /run/sidefs").ok();
    machine.assert_nothing_is_left();
}

#[test]
fn ordinary_mount_options_are_accepted_unless_a_node_would_break_their_promise() {
    let Some(machine) = Machine::with_helpers() else { return };
    for options in ["noatime,nodiratime,lazytime,async,nouser", "relatime,nosuid,nodev,allow_other,default_permissions"]
    {
        let script = format!(
            "echo \"side /run/sidefs sidefs cache_dir=$PWD/cache,{options},X-mount.mkdir 0 0\" > /etc/fstab
            mount -a; timeout 20 sidefs run -- echo served; umount /run/sidefs"
        );
        assert_eq!(machine.sh(&script).ok(), "served");
    }
    for option in ["ro", "noexec", "sync"] {
        machine.sh(&format!("mount -t sidefs -o {option} none /run/sidefs")).exits(1).says(&[&format!("`{option}`")]);
    }
    machine.assert_nothing_is_left();
}

#[test]
fn systemd_orders_the_node_before_slurmd() {
    if !needs(&["systemd-analyze", "/usr/sbin/slurmd"]) {
        return;
    }
    let Some(machine) = Machine::with_helpers() else { return };
    // At this level it prints each unit as it has loaded it.
    let script = format!(
        "cp {REPOSITORY}/mount-helpers/systemd/system/sidefs.service /etc/systemd/system
        SYSTEMD_LOG_LEVEL=debug systemd-analyze verify --man=no sidefs.service slurmd.service"
    );
    let units = machine.sh(&script).run().stdout;
    let (_, slurmd) = units.split_once("-> Unit slurmd.service:").expect("systemd should show the unit");
    assert!(slurmd.contains("After: sidefs.service"), "{slurmd}");
}

#[test]
fn what_a_dead_node_left_is_unmounted_or_repaired() {
    let Some(machine) = Machine::with_helpers() else { return };
    for how in [Signal::KILL, Signal::TERM] {
        for removal in ["umount /run/sidefs", "sidefs unmount /run/sidefs"] {
            machine.sh("mount -a").ok();
            machine.end_supervisor(how);
            machine.sh(&format!("timeout 20 {removal}")).ok();
            machine.assert_nothing_is_left();
        }
    }
    for start in ["sidefs mount /run/sidefs", "true"] {
        machine.sh(start).ok();
        machine.end_supervisor(Signal::KILL);
        assert_eq!(machine.sh("timeout 20 mount /run/sidefs; timeout 20 sidefs run -- echo back").ok(), "back");
        assert_eq!(machine.mount_count(), 4);
    }
}

#[test]
fn a_foreground_node_tells_systemd_once_it_serves() {
    let sandbox = Sandbox::new();
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let mut command = sandbox.sidefs(["mount", "mnt", "--cache-dir", "cache", "--foreground"]);
    let mut node = command.env("NOTIFY_SOCKET", sandbox.path("notify")).stderr(Stdio::null()).spawn().unwrap();
    let mut message = [0; 64];
    let received = systemd.recv(&mut message);
    let task = sandbox.sh("timeout 20 sidefs run --mount mnt -- echo served").run();
    signal(node.id().into(), Signal::TERM);
    assert!(node.wait().unwrap().success());
    assert_eq!(&message[..received.unwrap()], b"READY=1\n");
    assert_eq!(task.stdout, "served\n");
}

#[test]
fn the_commented_config_is_valid_and_names_every_key() {
    let settings: Vec<&str> = CONFIG
        .lines()
        .filter_map(|line| line.strip_prefix("# Example: ").or(line.strip_prefix('#')))
        .filter(|line| line.starts_with(|first: char| first.is_ascii_lowercase()))
        .collect();
    let sandbox = Sandbox::new();
    // A cache that cannot be made stops the mount just after the config is accepted.
    sandbox.write("all.toml", settings.join("\n"));
    sandbox.sh("sidefs mount mnt --config all.toml --cache-dir all.toml/x").fails(&["Cannot use the cache directory"]);

    let refusal = sandbox.sh("echo 'unknown = 1' > bad.toml; sidefs mount mnt --config bad.toml").exits(1).stderr;
    let known: BTreeSet<&str> =
        refusal.split_once("expected one of").unwrap().1.split('`').skip(1).step_by(2).collect();
    assert_eq!(settings.iter().map(|line| line.split_once(" = ").unwrap().0).collect::<BTreeSet<_>>(), known);
}

/// What `doctor` prints, after checking its exit status.
#[track_caller]
fn doctor(command: &mut Command, code: i32, words: &[&str]) {
    let report = command.exits(code).stdout;
    assert!(words.iter().all(|word| report.contains(word)), "{words:?} in:\n{report}");
    assert_eq!(report.lines().any(|line| line.starts_with("ERROR")), code != 0, "{report}");
}

#[test]
fn doctor_tells_a_healthy_node_from_a_stuck_or_absent_one() {
    let node = Node::start();
    let check = || node.sh("timeout 30 sidefs doctor");
    doctor(&mut check(), 0, &["kernel", "resend", "passthrough", "read-ahead", "above the free-space floor"]);
    for (process, words) in [("pid", "The node at"), ("supervisor_pid", "containers` did not answer")] {
        let pid = node.status()[process].as_i64().unwrap();
        signal(pid, Signal::STOP);
        let outcome = check().run();
        signal(pid, Signal::CONT);
        assert!(outcome.code == 1 && outcome.stdout.contains(words), "{outcome:#?}");
    }
    node.sh("sidefs unmount mnt").ok();
    doctor(&mut check(), 1, &["No node is running", "hint: Start it"]);
}

#[test]
fn doctor_fails_only_when_no_disk_is_left() {
    doctor(&mut Node::with_config("min_free = '1000TB'").sidefs(["doctor"]), 1, &["below the free-space", "min_free"]);

    let node = Node::with_config("cache_dirs = ['cache', 'second']\nclean_interval = '50ms'");
    for (failed, disk, code) in [(1, "second", 0), (2, "cache", 1)] {
        std::fs::rename(node.path(&format!("{disk}/v1/resources")), node.path(&format!("{disk}/gone"))).unwrap();
        eventually("the disk fails", || node.status()["failed_cache_dirs"].as_array().unwrap().len() == failed);
        doctor(&mut node.sidefs(["doctor"]), code, &[&format!("{disk}` has failed")]);
    }
}

#[test]
fn without_a_node_doctor_tries_a_personal_one() {
    if !needs(&["fusermount3"]) {
        return;
    }
    let Some(machine) = Machine::new() else { return };
    let check = |script: &str| machine.0.sh_as(User::BOB, script);
    let leaves_nothing = "timeout 30 sidefs doctor; test -z \"$(findmnt -t fuse.sidefs)\"";
    doctor(&mut check(leaves_nothing), 0, &["is setuid root", "mount the node as root"]);
    doctor(&mut check("SIDEFS_CACHE_DIR=/etc/cache sidefs doctor"), 1, &["Cannot make the cache directory"]);
    machine.sh("chmod u-s $(command -v fusermount3)").ok();
    doctor(&mut check("sidefs doctor"), 1, &["is not setuid root"]);
    machine.sh("chmod 600 /dev/fuse").ok();
    doctor(&mut check("sidefs doctor"), 1, &["chmod 666 /dev/fuse"]);
}
