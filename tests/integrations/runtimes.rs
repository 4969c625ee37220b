//! Containers started by a runtime from what `container mounts` prints, with the commands of the guide.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const GUIDE: &str = include_str!("../../integrations/containers/README.md");
const ALICE: User = User::ALICE;
/// An image that borrows the host's programs, from `/usr`.
const MAKE_ROOT: &str = "mkdir -p root/{usr,etc}; for top in bin lib lib64; do ln -s usr/$top root/$top; done";

/// A node on a machine of its own, where what runtimes keep in `/run` and `/var` ends with the test.
fn start_node(programs: &[&str]) -> Option<Node> {
    if !needs_root() || !needs(programs) {
        return None;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    shell("for state in /run /var/lib /var/cache /dev/shm; do mount -t tmpfs -o mode=755 tmpfs $state; done").ok();
    let node = Node::start_in(sandbox, "");
    node.sh(MAKE_ROOT).ok();
    Some(node)
}

/// Makes Alice's container `task`, with a resource of each kind, and Bob's `other`. Returns their working directories.
fn create_containers(node: &Node, origin: &Origin) -> (PathBuf, PathBuf) {
    let (data, late) = (origin.put("data", "public"), origin.put("late", "late"));
    node.sh("mkdir tree; echo member > tree/m; tar czf tree.tgz -C tree m").ok();
    let archive = origin.put("tree.tgz", std::fs::read(node.path("tree.tgz")).unwrap());
    let create = format!(
        r#"mkdir folder; echo inner > folder/f; echo private > "it's \$(odd) \"x\""
        sidefs container create task --files {data},{data}#again,{late},folder#sub/folder,"$(echo it*)#odd name" \
            --archives {archive}#tree"#
    );
    let other = format!("sidefs container create other --files {data},{}", origin.put("foreign", "not hers"));
    (node.sh_as(ALICE, &create).ok().into(), node.sh_as(User::BOB, &other).ok().into())
}

fn podman_script() -> String {
    let (uid, gid) = ALICE.ids();
    let podman = "podman --runtime runc --storage-driver vfs --cgroup-manager cgroupfs --events-backend none \
        run --interactive --network none --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 --volume /usr:/usr:ro";
    example(GUIDE, "mounts=$(")
        .replace("podman run", podman)
        .replace("$(id -u):$(id -g)", &format!("{uid}:{gid}"))
        .replace("IMAGE venv/bin/python mapper.py", "--rootfs \"$PWD/root\" sh")
}

/// A shell in a running container.
struct Inside {
    runtime: Child,
    output: BufReader<ChildStdout>,
}

impl Inside {
    fn start(node: &Node, script: &str) -> Self {
        let mut runtime = node.sh(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut inside = Self { output: BufReader::new(runtime.stdout.take().unwrap()), runtime };
        assert_eq!(inside.ask("id -u"), ALICE.ids().0.to_string());
        inside
    }

    fn runc(node: &Node) -> Self {
        let (uid, gid) = ALICE.ids();
        let base = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root", "readonly": true},
            "process": {"args": ["sh"], "env": ["PATH=/usr/bin"], "user": {"uid": uid, "gid": gid}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/usr", "type": "bind", "source": "/usr", "options": ["bind", "ro"]},
            ],
            "linux": {"namespaces": [{"type": "mount"}, {"type": "pid"}, {"type": "network"}]},
        });
        node.write("base.json", base.to_string());
        // The name is also that of a control group, which all tests share.
        let run = format!("runc run sidefs-test-{}", fastrand::u64(..));
        Self::start(node, &example(GUIDE, "sidefs container mounts task --json").replace("runc run task", &run))
    }

    fn podman(node: &Node) -> Self {
        Self::start(node, &podman_script())
    }

    /// What a command prints, on either stream.
    #[track_caller]
    fn ask(&mut self, command: &str) -> String {
        writeln!(self.runtime.stdin.as_ref().unwrap(), "({command}) 2>&1; printf '\\0'").unwrap();
        let mut answer = Vec::new();
        self.output.read_until(0, &mut answer).unwrap();
        assert_eq!(answer.pop(), Some(0), "the container has ended");
        String::from_utf8(answer).unwrap().trim_end().to_owned()
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        // This closes the shell's input first.
        let _ = self.runtime.wait();
    }
}

fn sees_its_own_lazily_and_outlives_the_server(node: &Node, start: fn(&Node) -> Inside) {
    let origin = Origin::start();
    let (workdir, other) = create_containers(node, &origin);
    let fetched = || node.resources().iter().map(|it| it["fetched_bytes"].as_u64().unwrap()).sum::<u64>();
    let (sent, mut inside) = (origin.bytes_sent(), start(node));
    assert_eq!(inside.ask("pwd; stat -Lc %s data"), format!("{}\n6", workdir.display()));
    assert_eq!((fetched(), origin.bytes_sent()), (0, sent));

    assert_eq!(inside.ask("cat 'odd name' sub/folder/f tree/m data again"), "private\ninner\nmember\npublicpublic");
    let visible = inside.ask("cd ../..; ls . containers; ls -d */public/* */users/*/* | wc -l");
    assert_eq!(visible, ".:\narchives\ncontainers\nfiles\n\ncontainers:\ntask\n5");
    for foreign in [other.join("foreign").read_link().unwrap(), other] {
        assert!(foreign.exists() && inside.ask(&format!("ls {}", foreign.display())).contains("No such file"));
    }
    assert!(inside.ask("touch tree/new").contains("Read-only file system"));
    assert!(inside.ask("grep containers/task /proc/mounts").contains(" rw,nosuid,nodev"));
    assert_eq!(inside.ask("echo one > result"), "");

    let crashed = node.server_pid();
    signal(crashed, Signal::KILL);
    assert_eq!(inside.ask("cat tree/m late; echo two >> result"), "member\nlate");
    assert_ne!(node.server_pid(), crashed);
    node.sh("sidefs reload").ok();
    // This makes the kernel forget `data`, which is bound here too.
    node.sh("sidefs container rebind other; sidefs cache clean").ok();
    assert_eq!(inside.ask("cat sub/folder/f data; echo three >> result"), "inner\npublic");

    drop(inside);
    assert_eq!(node.sh("sidefs container remove task --output out; cat out/result").ok(), "one\ntwo\nthree");
}

#[test]
fn runc_shows_a_container_only_its_own() {
    let Some(node) = start_node(&["runc", "jq"]) else { return };
    sees_its_own_lazily_and_outlives_the_server(&node, Inside::runc);
}

#[test]
fn podman_shows_a_container_only_its_own() {
    let Some(node) = start_node(&["runc", "podman"]) else { return };
    sees_its_own_lazily_and_outlives_the_server(&node, Inside::podman);
}

#[test]
fn podman_takes_a_node_directory_that_needs_quoting() {
    let Some(node) = start_node(&["runc", "podman"]) else { return };
    let mount = r#"export SIDEFS_MOUNT=$PWD/'a,ro '\''b'\'' "c" $(d) *='
        sidefs mount "$SIDEFS_MOUNT" --cache-dir second-cache
        trap 'timeout 60 sidefs unmount --force "$SIDEFS_MOUNT"' EXIT"#;
    let (source, user) = (node.write("data", "found"), ALICE.0);
    let create = format!("sidefs container create task --user {user} --files {source} > /dev/null");
    let mut inside = Inside::start(&node, &[mount, &create, &podman_script()].join("\n"));
    let answer = inside.ask(r#"touch new; cat "$SIDEFS_WORKDIR/data"; echo "$PYTHONPATH""#);
    assert_eq!(answer, format!("found{}", node.path(r#"a,ro 'b' "c" $(d) *=/containers/task"#).display()));
}

#[test]
fn a_rebind_reaches_only_containers_that_start_after_it() {
    let Some(node) = start_node(&["runc", "jq"]) else { return };
    let origin = Origin::start();
    create_containers(&node, &origin);
    let mut before = Inside::runc(&node);
    let (data, new) = (origin.url("data"), origin.put("new", "new"));
    node.sh_as(ALICE, &format!("sidefs container rebind task --files {data},{new}")).ok();
    assert_eq!(before.ask("ls; cat data"), "data\nnew\npublic");
    assert!(before.ask("cat new").contains("No such file"));
    assert_eq!(Inside::runc(&node).ask("cat data new"), "publicnew");
}

#[test]
fn a_container_that_is_absent_or_finished_has_no_mounts() {
    let node = Node::start();
    node.sh("sidefs container mounts absent").fails(&["no container `absent`"]);
    node.sh("sidefs run --id ended -- sh -c 'touch left; kill -KILL $PPID'").run();
    eventually("the container finishes", || node.containers()[0]["state"] == "finished");
    node.sh("sidefs container mounts ended").fails(&["has finished"]);
}
