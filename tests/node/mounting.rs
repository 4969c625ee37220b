//! Starting and stopping nodes, with and without root.

use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

/// Stops the personal node that `script` would use, whatever happens in between.
pub fn with_personal_node(script: &str) -> String {
    let node = "sidefs status --json | sed -n 's/.*\"mount\": \"\\(.*\\)\".*/\\1/p'";
    format!("node() {{ {node}; }}; trap 'sidefs unmount --force $(node)' EXIT\n{script}")
}

#[test]
fn unmount_waits_for_containers_or_is_forced() {
    let node = Node::start();
    node.create("c");
    node.sh("sidefs unmount mnt").fails(&["1 container", "--drain", "--force"]);
    node.create("d");
    let mut draining = node.sidefs(["unmount", "mnt", "--drain"]).spawn().unwrap();
    eventually("new containers are refused", || node.sh("sidefs run -- true").run().stderr.contains("being unmounted"));
    assert!(node.sh("sidefs doctor").exits(1).stdout.contains("being unmounted"));
    node.sh("sidefs container remove c; sidefs container remove d").ok();
    assert!(draining.wait().unwrap().success());
    assert_eq!(node.sh("ls -A mnt; ! grep $PWD /proc/mounts").ok(), "");
    node.sh("sidefs run -- true").exits(125).says(&["No node is running"]);
}

#[test]
fn no_worker_outlives_the_unmount() {
    let (node, origin) = (Node::start(), Origin::start());
    let url = origin.put("f", "content");
    origin.intercept(|request| request.is_get.then_some(Trouble::Stall));
    node.create(&format!("--fetch background --files {url}"));
    let workers = children(node.server_pid());
    // A stopped one would never notice that its server has gone.
    workers.iter().for_each(|worker| signal(*worker, rustix::process::Signal::STOP));
    node.sh("sidefs unmount mnt --force").ok();
    let left: Vec<_> = workers.iter().filter(|pid| std::path::Path::new(&format!("/proc/{pid}")).exists()).collect();
    left.iter().for_each(|worker| signal(**worker, rustix::process::Signal::KILL));
    assert!(!workers.is_empty() && left.is_empty(), "{left:?}");
}

#[test]
fn a_mount_that_cannot_work_says_why() {
    let node = Node::start();
    node.sh("sidefs mount mnt --cache-dir other").fails(&["already running"]);
    node.sh("sidefs mount second --cache-dir cache").fails(&["locked by another node"]);
    node.sh("sidefs mount second --cache-dir config.toml/x").fails(&["config.toml/x"]);
    node.sh("sidefs mount second --target-size lots").fails(&["lots"]);
    node.sh("echo 'target = 1' > bad.toml; sidefs mount second --config bad.toml").fails(&["line 1", "`target`"]);
    node.sh("echo \"service_users = ['no-one']\" > bad.toml; sidefs mount second --cache-dir other --config bad.toml")
        .fails(&["no-one"]);
    node.sh("mkdir -p second/files/mine; sidefs mount second --cache-dir other").fails(&["not empty"]);
    node.sh("test -d second/files/mine; ! grep $PWD/second /proc/mounts").ok();
}

#[test]
fn a_foreground_node_ends_cleanly_on_a_signal() {
    let sandbox = Sandbox::new();
    let deep = "d".repeat(150);
    let arguments = ["mount", &deep, "--cache-dir", "cache", "--target-size", "500M", "--foreground"];
    let mut node = sandbox.sidefs(arguments).stderr(Stdio::null()).spawn().unwrap();
    let status = || sandbox.sidefs(["status", "--json", "--mount", &deep]).run();
    eventually("the node starts", || status().code == 0);
    let shown = status().stdout;
    signal(node.id().into(), Signal::TERM);
    assert!(node.wait().unwrap().success());
    assert!(shown.contains("\"target_bytes\": 500000000"), "{shown}");
    sandbox.sh("! grep $PWD /proc/mounts").ok();
}

#[test]
fn a_user_without_root_or_set_up_gets_a_node_of_their_own() {
    if !needs_root() || !needs(&["fusermount3"]) {
        return;
    }
    private_mounts_with_fuse();
    let (sandbox, origin) = (Sandbox::new(), Origin::start());
    let url = origin.put("big", random_bytes(5 << 20, 1));
    let script = format!(
        "mkdir d; printf '#!/bin/sh\\necho ran' > d/run; chmod 555 d; tar czf e.tgz d
        for i in 1 2 3 4; do sidefs run --files {url} -- cmp big {big} & runs+=($!); done; for run in ${{runs[@]}}; do wait $run; done
        sidefs run --output out --archives e.tgz -- sh -c 'e.tgz/d/run > result; mkdir -m 500 locked' | cat
        sidefs run --discard -- sh -c 'mkdir -p a/b; chmod 0 a'
        cat out/result; sidefs cache clean; ls .cache/sidefs/*/v1/{{resources,scratch}} | grep -c .",
        big = sandbox.write("big", random_bytes(5 << 20, 1)).trim_start_matches("file://"),
    );
    assert_eq!(sandbox.sh_as(User::ALICE, &with_personal_node(&script)).ok(), "ran\n2");
    assert_eq!(origin.bytes_sent(), 5 << 20);
}

#[test]
fn a_personal_node_leaves_when_idle_and_each_scheduler_job_has_its_own() {
    let sandbox = Sandbox::new();
    sandbox.write("config.toml", "idle_exit = '1s'");
    let script = "export SIDEFS_CONFIG=config.toml SIDEFS_CACHE_DIR=cache
        first=$(SLURM_JOB_ID=1 sidefs container create c); second=$(SLURM_JOB_ID=2 sidefs container create c)
        test $first != $second
        SLURM_JOB_ID=1 sidefs container remove c
        timeout 20 sh -c \"while test -e ${first%/*/*}; do sleep 0.1; done\"
        test -d $second; SLURM_JOB_ID=2 sidefs unmount --force ${second%/*/*}
        sidefs run -- echo back";
    assert_eq!(sandbox.sh(&with_personal_node(script)).ok(), "back");
}

#[test]
fn a_closed_fuse_device_is_explained() {
    if !needs_root() {
        return;
    }
    private_mounts_with_fuse();
    shell("chmod 600 /dev/fuse").ok();
    Sandbox::new().sh_as(User::BOB, "sidefs mount mnt").fails(&["may not open `/dev/fuse`", "hint:"]);
}

/// No policy is loaded here, so its refusal is injected, and `/sys` is made to say that it is in force.
#[test]
fn a_mount_that_a_security_module_refuses_does_not_blame_the_package() {
    if !needs_root() || !needs(&["strace", "fusermount3"]) {
        return;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    sandbox.write("refusing", "#!/bin/sh\necho 'fusermount3: mount failed: Permission denied' >&2; exit 1");
    sandbox.sh("chmod 755 refusing; mount -t tmpfs tmpfs /sys/module; mount -t tmpfs tmpfs /sys/fs").ok();
    let mount = "timeout 60 sidefs mount mnt --cache-dir cache --foreground";
    let as_user = |helper: &str| sandbox.sh_as(User::BOB, &format!("FUSERMOUNT_PATH={helper} {mount}"));
    let refused = |by_user: &[&str], by_root: &[&str]| {
        assert!(!as_user("$PWD/../refusing").fails(by_user).stderr.contains("fuse3"));
        sandbox.sh(&format!("strace -f -o /dev/null -e inject=mount:error=EACCES {mount}")).fails(by_root);
    };
    refused(&["AppArmor or SELinux"], &["AppArmor or SELinux"]);
    sandbox.write("/sys/module/apparmor/parameters/enabled", "Y\n");
    refused(&["AppArmor has", "`/tmp`", "/etc/apparmor.d/local/fusermount3"], &["apparmor=unconfined"]);
    sandbox.write("/sys/fs/selinux/enforce", "1");
    refused(&["SELinux has", "ausearch"], &["SELinux has"]);
    as_user("$PWD/absent").fails(&["the package `fuse3`"]);
    assert!(!as_user("false").fails(&["sidefs doctor"]).stderr.contains("fuse3"));
}

#[test]
fn output_left_by_a_job_whose_node_is_gone_is_listed_by_the_next() {
    let script = "export SIDEFS_CACHE_DIR=cache
        first=$(SLURM_JOB_ID=1 sidefs container create); second=$(SLURM_JOB_ID=2 sidefs container create killed)
        echo result > $second/out; sidefs unmount --force ${first%/*/*}; sidefs unmount --force ${second%/*/*}
        sidefs container remove killed --output o; cat o/out";
    assert_eq!(Sandbox::new().sh(&with_personal_node(script)).ok(), "result");
}

/// A machine with a `/var/tmp` of its own, where Alice's home is on FUSE. Like NFS, that is no local disk.
struct ClusterMachine(Node);

impl ClusterMachine {
    fn new() -> Option<Self> {
        if !needs_root() || !needs(&["fusermount3"]) {
            return None;
        }
        private_mounts_with_fuse();
        let node = Node::start();
        node.sh("mkdir -m 1777 var-tmp; mount --bind var-tmp /var/tmp").ok();
        node.sh_as(User::ALICE, "sidefs container create home").ok();
        Some(Self(node))
    }

    fn sh(&self, script: &str) -> std::process::Command {
        let mut command = self.0.sh_as(User::ALICE, &with_personal_node(script));
        command.env_remove("SIDEFS_MOUNT").env("HOME", self.0.path("mnt/containers/home"));
        command
    }
}

const PRINT_CACHE: &str = "sidefs status --json | grep -A 1 '\"cache_dirs\"' | grep -o '/[^\"]*'";

#[test]
fn a_personal_cache_is_on_a_local_disk_when_the_home_directory_is_not_or_is_closed() {
    let Some(machine) = ClusterMachine::new() else { return };
    let own = format!("/var/tmp/sidefs-{}", User::ALICE.ids().0);
    let script = format!("sidefs run -- true; {PRINT_CACHE}; stat -c %a {own}; ls -A ~");
    assert_eq!(machine.sh(&script).ok(), format!("{own}/cache\n700"));
    // YARN gives every container this home.
    assert_eq!(machine.sh(PRINT_CACHE).env("HOME", "/home/").ok(), format!("{own}/cache"));
}

#[test]
fn a_name_that_another_user_has_taken_neither_stops_a_personal_node_nor_gets_its_files() {
    let Some(machine) = ClusterMachine::new() else { return };
    let (origin, usual) = (Origin::start(), format!("/var/tmp/sidefs-{}", User::ALICE.ids().0));
    let script = format!("sidefs run --files {} -- cat f; {PRINT_CACHE}", origin.put("f", "12345"));
    let as_bob = |script: &str| machine.0.sh_as(User::BOB, script).ok();
    as_bob(&format!("mkdir -m 777 {usual} {usual}.0; ln -s {usual} {usual}.00"));
    let first = machine.sh(&script).ok();
    assert!(first.starts_with(&format!("12345{usual}.")), "{first}");
    as_bob(&format!("rmdir {usual} {usual}.0"));
    assert_eq!((machine.sh(&script).ok(), origin.bytes_sent()), (first, 5));
}

#[test]
fn a_cache_that_is_in_a_shared_home_already_is_used_until_it_is_deleted() {
    let Some(machine) = ClusterMachine::new() else { return };
    let (origin, old) = (Origin::start(), "~/.cache/sidefs/$(uname -n)");
    let files = format!("--files {}", origin.put("f", "12345"));
    // A container without entries leaves nothing else in a cache.
    let only_output = format!("mkdir -p {old}/v1/scratch/kept; {PRINT_CACHE}; rm -r {old}");
    assert!(machine.sh(&only_output).ok().contains("/.cache/sidefs/"));
    let earlier = format!("export SIDEFS_CACHE_DIR={old}; cd $(sidefs container create c {files}); cp f out; cd");
    machine.sh(&earlier).ok();
    let later = format!("sidefs container remove c --output o; cat o/out; sidefs run {files} -- cat f");
    assert_eq!(machine.sh(&later).exits(0).says(&["not on a local disk", "hint:"]).stdout, "1234512345");
    assert_eq!(origin.bytes_sent(), 5);
    assert!(machine.sh(&format!("rm -r {old}; {PRINT_CACHE}")).ok().starts_with("/var/tmp/"));
}

#[test]
fn credential_files_are_found_among_the_requesters_own_mounts() {
    if !needs_root() {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    origin.intercept(|request| {
        // user:secret
        let known = request.headers.get("authorization").is_some_and(|value| value == "Basic dXNlcjpzZWNyZXQ=");
        (!known).then_some(Trouble::Status(401))
    });
    node.write("private/.netrc", "machine 127.0.0.1 login user password the-nodes");
    let (uid, gid) = User::ALICE.ids();
    let job = |variable: &str, password: &str, name: &str| {
        node.sh(&format!(
            "unshare -m sh -ec 'mount -t tmpfs tmpfs private
            echo machine 127.0.0.1 login user password {password} > private/.netrc
            {variable} setpriv --reuid {uid} --regid {gid} --clear-groups sidefs run --files {} -- cat {name}'",
            origin.put(name, name)
        ))
    };
    assert_eq!(job("NETRC=private/.netrc", "secret", "named").ok(), "named");
    assert_eq!(job("HOME=$PWD/private", "secret", "usual").ok(), "usual");
    // The same variables in another job lead to that job's file.
    job("HOME=$PWD/private", "wrong", "refused").fails(&["401"]);

    // A Slurm task that has mounted only the file keeps it through a reload.
    node.write("own", "machine 127.0.0.1 login user password secret");
    let task = format!(
        "mount --bind own private/.netrc; export HOME=$PWD/private
        SIDEFS_MANIFEST=$(sidefs manifest --files {}) sidefs slurm task-prolog --job 7 --task $$ > exports
        sidefs reload > /dev/null; . ./exports; cat $SIDEFS_WORKDIR/bound",
        origin.put("bound", "bound")
    );
    node.write("task", task);
    assert_eq!(node.sh("unshare -m sh -e task").ok(), "bound");
}
