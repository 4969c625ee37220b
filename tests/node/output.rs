//! Delivery of a task's output to a directory: what arrives, and that nothing is lost when it is cut short.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::*;

/// Prints all that matters of the current directory's tree.
const DESCRIBE: &str = r"{ find . -mindepth 1 -printf '%p %y %m %l\n'; find . -type f -printf '%p %n %T@\n' -exec cksum {} +; } | LC_ALL=C sort";

/// A directory that everyone can write, on the cache's file system or on another.
struct Output(PathBuf);

impl Output {
    fn under(parent: &str) -> Self {
        let path = tempfile::Builder::new().prefix("sidefs-output-").tempdir_in(parent).unwrap().keep();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o1777)).unwrap();
        Self(path)
    }

    fn elsewhere() -> Self {
        Self::under("/dev/shm")
    }

    /// The first is reached by renames and the second by copies.
    fn both() -> [Self; 2] {
        [Self::under("/tmp"), Self::elsewhere()]
    }
}

impl std::fmt::Display for Output {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.display().fmt(formatter)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        shell(r#"rm -rf "$0" 2> /dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }"#).arg(&self.0).run();
    }
}

/// A script run by a user whom permissions stop.
fn unprivileged(node: &Node, script: &str) -> Command {
    if is_root() { node.sh_as(User::ALICE, script) } else { node.sh(script) }
}

fn has_partial(directory: &Path) -> bool {
    let mut names = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.any(|name| name.to_string_lossy().starts_with(".sidefs-partial-"))
}

#[test]
fn names_links_modes_and_holes_arrive_as_the_task_left_them() {
    let node = Node::start();
    let task = node.path("task");
    node.write(
        "task",
        r#"echo 1 > "$(printf 'a\nb\377')"; echo 2 > ./-rf; echo 3 > $(printf 'x%.0s' {1..255}); echo 4 > __pycache__
        mkdir d empty ro closed; echo 5 > one; ln one d/two; ln -s $PWD/one d/inside; ln -s $PWD top; ln -s /etc outside
        mkfifo -m 640 fifo; echo 6 > ro/f; echo 7 > closed/f; echo 8 > secret; chmod 0 closed secret; chmod 555 ro
        truncate -s 5G sparse; echo 9 >> sparse; truncate -s 6G sparse; touch -d @5 one ro; chmod 555 ."#,
    );
    for out in Output::both() {
        let script = format!(
            "sidefs run --output {out}/o -- bash -e {}; cd {out}/o
            stat -c %a closed secret ro fifo; stat -c %Y one ro; readlink d/inside top outside; chmod 700 closed secret
            cat a?b* ./-rf x* __pycache__ d/inside ro/f closed/f secret; dd if=sparse bs=2 skip=2560M count=1 status=none
            test one -ef d/two -a -p fifo -a -d empty -a $(stat -c %b sparse) -lt 10000; stat -c %s sparse; ls -Ab | wc -l",
            task.display()
        );
        let shown = unprivileged(&node, &script).env("LC_ALL", "C").ok().replace('\n', " ");
        assert_eq!(shown, "0 0 555 640 5 5 ../one . /etc 1 2 3 4 5 6 7 8 9 6442450944 14");
        assert!(node.containers().is_empty());
    }
}

#[test]
fn a_node_without_root_delivers_from_a_working_directory_that_the_task_closed() {
    if !needs_root() || !needs(&["fusermount3"]) {
        return;
    }
    private_mounts_with_fuse();
    let node = Node::start_in(Sandbox::owned_by(User::ALICE), "");
    assert_eq!(node.sh("sidefs run --output o -- sh -c 'echo 1 > f; chmod 0 .'; cat o/f").ok(), "1");
    assert!(node.containers().is_empty());
}

#[test]
fn output_that_is_kept_in_memory_is_said_not_to_survive_a_reboot() {
    for cache in Output::both() {
        let node = Node::with_config(&format!("cache_dirs = ['{cache}/cache']"));
        let is_in_memory = node.sh(&format!("stat -f -c %T {cache}")).ok() == "tmpfs";
        let clash = "sidefs run --output o -- sh -c \"echo 1 > f; mkdir -p $PWD/o; echo 2 > $PWD/o/f\"";
        let outcome = node.sh(clash).exits(125).says(&["already exists", "It is kept"]);
        assert_eq!(outcome.stderr.contains("will not survive a reboot"), is_in_memory, "{outcome:#?}");
    }
}

#[test]
fn runs_that_share_an_output_merge_their_directories() {
    let node = Node::start();
    for out in Output::both() {
        let task = format!(
            "mkdir -p parts/deep; head -c 2M /dev/zero > parts/deep/$0; touch {out}/ready-$0
            until [ -e {out}/go ]; do sleep 0.01; done"
        );
        let start = |number: u32| {
            let mut run = node.sidefs(["run", "--output", &format!("{out}/a/b"), "--", "sh", "-c", &task]);
            run.arg(number.to_string()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let runs: Vec<_> = (0..8).map(start).collect();
        eventually("all tasks are ready", || fs::read_dir(&out.0).unwrap().count() == 8);
        fs::write(out.0.join("go"), "").unwrap();
        for outcome in runs.into_iter().map(|run| run.wait_with_output().unwrap()) {
            assert!(outcome.status.success(), "{outcome:?}");
        }
        assert_eq!(
            node.sh(&format!("cd {out}/a/b/parts/deep; ls -A | xargs; cat * | wc -c")).ok(),
            "0 1 2 3 4 5 6 7\n16777216"
        );
    }
}

/// A task whose child keeps the delivery waiting, with the open file `d/held`, until `d/first` has been copied and the
/// child has run `then`.
fn with_late_child(out: &str, then: &str) -> String {
    format!(
        "sidefs run --id c --output {out} -- sh -c 'mkdir d; echo old > d/first; exec 3> d/held
        (timeout 60 sh -c \"until [ -e {out}/d/first ]; do sleep 0.01; done\"; {then}) > /dev/null 2>&1 &'"
    )
}

#[test]
fn what_a_child_makes_during_the_copy_is_delivered_too() {
    let (node, out) = (Node::start(), Output::elsewhere());
    node.sh(&with_late_child(&out.to_string(), "echo 1 > d/late; mkdir e; echo 2 > e/later; echo 3 >&3")).ok();
    assert_eq!(node.sh(&format!("cd {out}; cat d/first d/late e/later d/held")).ok(), "old\n1\n2\n3");
    assert!(node.containers().is_empty());
}

#[test]
fn what_a_child_changes_after_its_copy_is_kept() {
    let node = Node::start();
    for change in ["echo new > d/first", "echo new > d/next; touch -r d/first d/next; mv d/next d/first"] {
        let out = Output::elsewhere();
        node.sh(&with_late_child(&out.to_string(), change))
            .exits(125)
            .says(&["wrote `d/first` after it was copied", "sidefs container remove c --output"]);
        let collect = format!("sidefs container remove c --output {out}/again; cat {out}/d/first {out}/again/d/first");
        assert_eq!(node.sh(&collect).ok(), "old\nnew");
    }
}

#[test]
fn a_file_that_stays_open_for_writing_is_kept() {
    let (node, out) = (Node::start(), Output::elsewhere());
    let wait = format!("timeout 60 sh -c 'until [ -e {out}/go ]; do sleep 0.05; done'; echo late >&3");
    node.sh(&with_late_child(&out.to_string(), &wait.replace('\'', "\""))).exits(125).says(&["still writing `d/held`"]);
    let collect = format!("touch {out}/go; sidefs container remove c --output {out}; cat {out}/d/first {out}/d/held");
    assert_eq!(node.sh(&collect).ok(), "old\nlate");
}

#[test]
fn a_child_that_writes_from_another_directory_is_waited_for_even_if_it_keeps_old_times() {
    let node = Node::start();
    node.sh("touch -d 2001-01-01 old").ok();
    let run = |out: &Output, parts: &str| {
        let copy = format!("cp -p {} $SIDEFS_WORKDIR/part$i || exit", node.path("old").display());
        let child = format!("for i in $(seq {parts}); do sleep 0.3; {copy}; done");
        node.sh(&format!("sidefs run --output {out} -- sh -c 'cd /; ({child}) > /dev/null 2>&1 &'"))
    };
    let out = Output::elsewhere();
    run(&out, "2").ok();
    assert_eq!(node.sh(&format!("ls {out} | xargs")).ok(), "part1 part2");
    run(&Output::elsewhere(), "100").exits(125).says(&["still writing `part"]);
}

#[test]
fn a_signal_during_the_wait_for_an_idle_child_does_not_make_it_a_writer() {
    let (node, out) = (Node::start(), Output::elsewhere());
    let child = "while [ -e /proc/$$ ]; do sleep 0.01; done; sleep 0.2; kill $PPID; sleep 6";
    let run = format!("sidefs run --output {out} -- sh -c 'echo 1 > made; ({child}) > /dev/null 2>&1 &'");
    let said = node.sh(&format!("{run} || exit $?")).exits(143).stderr;
    assert!(said.contains("left processes running") && !said.contains("still writing"), "{said}");
}

#[test]
fn a_signal_stops_a_copy_and_leaves_no_partial_file_for_good() {
    if !needs(&["strace"]) {
        return;
    }
    let node = Node::start();
    // Each chunk of the copy takes long, so that the signal comes in the middle of it.
    let start = |out: &Output, before: &str| {
        let calls = "copy_file_range,sendfile,splice";
        let mut run = node.sh(&format!(
            "exec env --default-signal {before} strace -Dfqq -b execve -o /dev/null -e trace={calls} -e inject={calls}:delay_enter=300ms \
            sidefs run --id c --output {out} -- sh -c 'head -c 40M /dev/zero > big'"
        ));
        let run = run.stderr(Stdio::piped()).spawn().unwrap();
        eventually("the copy starts", || has_partial(&out.0));
        run
    };
    for sent in [Signal::TERM, Signal::INT, Signal::KILL] {
        let out = Output::elsewhere();
        let run = start(&out, "");
        signal(run.id().into(), sent);
        let outcome = run.wait_with_output().unwrap();
        assert_eq!(outcome.status.signal(), Some(sent.as_raw()), "{outcome:?}");
        assert!(!out.0.join("big").exists());
        if sent == Signal::KILL {
            assert!(has_partial(&out.0));
            node.sh(&format!("sidefs run --output {out} -- touch other; rm {out}/other")).ok();
        } else {
            assert!(String::from_utf8_lossy(&outcome.stderr).contains("sidefs container remove c --output"));
        }
        assert!(!has_partial(&out.0));
        assert_eq!(node.sh(&format!("sidefs container remove c --output {out}; wc -c < {out}/big")).ok(), "41943040");
    }
    // Neither a signal that is ignored nor another delivery to the same place disturbs a copy.
    let out = Output::elsewhere();
    let run = start(&out, "--ignore-signal=HUP");
    signal(run.id().into(), Signal::HUP);
    node.sh(&format!("sidefs run --output {out} -- touch other")).ok();
    assert!(run.wait_with_output().unwrap().status.success());
    assert_eq!(node.sh(&format!("ls -A {out}")).ok(), "big\nother");
}

/// Delivers a small tree, with a kill at each use of each of `calls` in turn, and then delivers again.
fn survives_kills(calls: &[&str], out: &Output) {
    if !needs(&["strace"]) {
        return;
    }
    let node = Node::start();
    let fill = "mkdir d; echo 1 > d/f; ln d/f g; ln -s d/f link; chmod 640 g; touch -d @5 g";
    let expected = node.sh(&format!("mkdir model; cd model; {fill}; {DESCRIBE}")).ok();
    for call in calls {
        for turn in 1.. {
            let script = format!(
                "(cd $(sidefs container create c); {fill})
                strace -fqq -o trace -e 'trace={call}' -e 'inject={call}:signal=KILL:when={turn}' \
                    sidefs container remove c --output {out}/o || sidefs container remove c --output {out}/o ||
                    test -z \"$(ls mnt/containers)\"
                (cd {out}/o; {DESCRIBE}); rm -r {out}/o; ls mnt/containers"
            );
            assert_eq!(node.sh(&script).ok(), expected, "at `{call}` number {turn}");
            let trace = fs::read_to_string(node.path("trace")).unwrap();
            if !trace.contains("killed by") {
                assert!(turn > 1, "`{call}` is never called");
                break;
            }
        }
    }
}

#[test]
fn a_copy_that_is_killed_at_any_step_can_be_finished() {
    let calls = ["/^mkdir", "flock", "fsync", "renameat2", "/^link", "/^symlink", "/^rename(at)?$", "/^unlink"];
    survives_kills(&calls, &Output::elsewhere());
}

#[test]
fn a_move_that_is_killed_at_any_step_can_be_finished() {
    survives_kills(&["/^mkdir", "fsync", "renameat2", "/^symlink", "/^unlink"], &Output::under("/tmp"));
}

#[test]
fn a_sync_that_fails_fails_the_run_and_deletes_nothing() {
    if !needs(&["strace"]) {
        return;
    }
    let (node, out) = (Node::start(), Output::elsewhere());
    // The file is synced first, and then its directory.
    for turn in [1, 2] {
        let run = format!(
            "strace -fqq -b execve -o /dev/null -e trace=fsync -e inject=fsync:error=EIO:when={turn} \
            sidefs run --id c --output {out}/{turn} -- sh -c 'echo result > f'"
        );
        node.sh(&run).exits(125).says(&["Input/output error", "sidefs container remove c --output"]);
        assert_eq!(node.sh("cat mnt/containers/c/f; sidefs container remove c --discard").ok(), "result");
    }
}

/// An ext4 file system in a file. Only this thread's children see it, so it goes with them.
struct Disk(PathBuf);

impl Disk {
    fn new(sandbox: &Sandbox, name: &str) -> Self {
        sandbox.sh(&format!("truncate -s 64M {name}.img; /sbin/mkfs.ext4 -q {name}.img; mkdir {name}")).ok();
        let disk = Self(sandbox.path(name));
        disk.sh("mount -o loop,commit=600,noauto_da_alloc $0.img $0");
        disk
    }

    fn sh(&self, script: &str) {
        shell(script).arg(&self.0).ok();
    }

    /// A command that drops all that has not reached the disk, and fails whatever comes after.
    fn power_cut(&self) -> String {
        format!("python3 {} {}", self.0.with_file_name("cut.py").display(), self.0.display())
    }

    fn reboot(&self) {
        self.sh(&format!("{} || true", self.power_cut()));
        eventually("the disk is free", || shell("umount $0").arg(&self.0).run().code == 0);
        self.sh("mount -o loop,commit=600,noauto_da_alloc $0.img $0");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        shell("umount -l $0").arg(&self.0).run();
    }
}

/// A node whose cache is on the first disk. The directory that holds both disks must outlive them.
fn node_with_disks() -> Option<(Node, [Disk; 2], Sandbox)> {
    if !needs_root() || !needs(&["/sbin/mkfs.ext4", "python3"]) {
        return None;
    }
    private_mounts_with_fuse();
    let home = Sandbox::new();
    // EXT4_IOC_SHUTDOWN, with EXT4_GOING_FLAGS_NOLOGFLUSH.
    home.write(
        "cut.py",
        "import fcntl, os, struct, sys\nfcntl.ioctl(os.open(sys.argv[1], 0), 0x8004587d, struct.pack('I', 2))",
    );
    let disks = ["first", "second"].map(|name| Disk::new(&home, name));
    let node = Node::with_config(&format!("cache_dirs = ['{}/cache']\nmin_free = '1MB'", disks[0].0.display()));
    disks[0].sh("sync -f $0");
    Some((node, disks, home))
}

#[test]
fn output_survives_a_power_cut_wherever_run_says_that_it_is() {
    let Some(all) = node_with_disks() else { return };
    let (node, disks, _) = &all;
    let (first, second) = (disks[0].0.display(), disks[1].0.display());
    node.sh("mkdir -p taken/d/f").ok();
    let cases = [
        (format!("--output {first}/a/b"), 0, format!("cd {first}/a/b")),
        (format!("--output {second}/a/b"), 0, format!("cd {second}/a/b")),
        ("--keep".to_owned(), 0, "sidefs container remove c --output kept; cd kept".to_owned()),
        ("--output taken".to_owned(), 125, "sidefs container remove c --output failed; cd failed".to_owned()),
    ];
    for (options, status, find) in cases {
        let run = format!(
            "status=0; sidefs run --id c {options} -- sh -c 'mkdir d; seq 100000 > d/f; ln -s d/f link' || status=$?
            {}; {}; exit $status",
            disks[0].power_cut(),
            disks[1].power_cut()
        );
        node.sh(&run).exits(status);
        node.sh("sidefs unmount mnt --force").ok();
        disks.iter().for_each(Disk::reboot);
        node.mount();
        node.sh(&format!("{find}; seq 100000 | cmp - link")).ok();
        // The container may be back, with files whose deletion had not reached the disk.
        node.sh(&format!("sidefs container remove c --discard || true; sync -f {first}")).ok();
    }
}

#[test]
fn a_destination_that_is_shut_down_in_the_middle_loses_nothing() {
    let Some(all) = node_with_disks() else { return };
    let (node, [_, disk], _) = &all;
    let out = format!("{}/o", disk.0.display());
    node.sh(&with_late_child(&out, &format!("{}; echo late >&3", disk.power_cut())))
        .exits(125)
        .says(&["It is kept in", "sidefs container remove c --output"]);
    disk.reboot();
    let collect = format!("sidefs container remove c --output {out}; cd {out}/d; ls -A; cat first held");
    assert_eq!(node.sh(&collect).ok(), "first\nheld\nold\nlate");
}

#[test]
fn a_destination_that_cannot_be_written_is_refused_before_the_task_starts() {
    let node = Node::start();
    unprivileged(&node, "touch file; ln -s nowhere dangling; mkdir -m 555 closed").ok();
    let cases = [
        ("file/o", "`file` is not a directory"),
        ("dangling", "No such file"),
        ("closed/a/b", "Permission denied"),
        ("/proc/o", "Cannot write to `/proc/o`"),
        ("ftp://127.0.0.1/o", "`ftp` is not supported"),
        ("http://127.0.0.1:1/o", "cannot be written to a web server"),
        ("file://host/o", "not a local path"),
        ("file:///tmp/a#b", "%23"),
    ];
    for (output, cause) in cases {
        let outcome =
            unprivileged(&node, &format!("sidefs run --output {output} -- echo ran")).exits(125).says(&[cause]);
        assert_eq!(outcome.stdout, "");
    }
    let script = "sidefs run --output unused -- true; sidefs run --output file://$PWD/a%20b -- touch f; ls -d unused *: a*/f || true";
    assert_eq!(unprivileged(&node, script).ok(), "a b/f");
}

#[test]
fn a_container_is_not_delivered_into_itself() {
    let node = Node::start();
    node.sh("sidefs run --id c --output mnt/containers -- true").exits(125);
    node.sh("cd $(sidefs container create c); echo 1 > f; sidefs container rebind c --output first; cat first/f").ok();
    node.restart();
    for output in ["mnt/containers/c", "mnt/containers/c/first/new", "cache/v1/scratch/c"] {
        node.sh(&format!("sidefs container remove c --output {output}")).fails(&["in the container itself"]);
    }
    assert_eq!(node.sh("sidefs container remove c --output o; cat o/first/f").ok(), "1");
}

#[test]
fn a_very_deep_directory_is_delivered_and_deleted_with_few_descriptors() {
    const DEPTH: usize = 15_000;
    let (node, out) = (Node::start(), Output::elsewhere());
    let server = node.server_pid();
    let deep_container = || {
        node.create("c");
        // Built from the bottom up, and not through the mount, which is only quicker.
        let real = node.path("cache/v1/scratch/c");
        let (top, next) = (real.join("d"), real.join("next"));
        node.write("cache/v1/scratch/c/d/f", "bottom");
        for _ in 1..DEPTH {
            fs::create_dir(&next).unwrap();
            fs::rename(&top, next.join("d")).unwrap();
            fs::rename(&next, &top).unwrap();
        }
    };
    node.sh(&format!("prlimit --pid {server} --nofile=512")).ok();
    deep_container();
    node.sh("sidefs container remove c --discard").ok();
    eventually("it is deleted", || node.sh("ls -A cache/v1/scratch").ok().is_empty());
    deep_container();
    node.sh(&format!("ulimit -n 128; sidefs container remove c --output {out}")).ok();
    let found = node.sh(&format!(r"find {out} -type f -printf '%d %s'")).ok();
    assert_eq!(found, format!("{} 6", DEPTH + 1));
    assert!(node.containers().is_empty());
    assert_eq!(node.server_pid(), server);
}

#[test]
fn root_delivers_another_users_output_as_theirs_and_follows_none_of_their_symlinks() {
    if !needs_root() {
        return;
    }
    let node = Node::start();
    for out in Output::both() {
        let make = format!(
            "cd $(sidefs container create c); mkdir d; touch d/f; chmod 4755 d/f; ln -s f d/link
            ln -s {0} {out}/trap; mkdir {out}/hers; ln -s {0} {out}/hers/d",
            node.path("roots").display()
        );
        node.sh_as(User::ALICE, &make).ok();
        node.sh(&format!("mkdir -p roots; ln -s {out} {out}/own")).ok();
        let remove = |output: &str| node.sh(&format!("sidefs container remove c --output {out}/{output}"));
        remove("trap").fails(&["`trap` is another user's symlink"]);
        remove("trap/new").fails(&["`trap` is another user's symlink"]);
        remove("hers").fails(&["hers/d` already exists"]);
        remove("own/o").ok();
        let shown = node.sh(&format!("rmdir roots; cd {out}/o; stat -c %U d d/link; stat -c '%U %a' d/f")).ok();
        assert_eq!(shown, "daemon\ndaemon\ndaemon 4755");
    }
}

#[test]
fn root_makes_and_removes_a_users_links_with_that_users_rights() {
    if !needs_root() {
        return;
    }
    let node = Node::start();
    node.sh("echo x > f; mkdir -p roots/a").ok();
    let swap = "mv job was; ln -s ../roots job";
    node.sh_as(User::ALICE, "mkdir job; sidefs container create c --link-into job --files ../f#a/f").ok();
    node.sh("sidefs container rebind c --files f#a/g").ok();
    assert_eq!(node.sh("cd home-daemon/job; ls a; stat -c %U a a/g").ok(), "g\ndaemon\ndaemon");
    node.sh_as(User::ALICE, swap).ok();
    node.sh("sidefs container rebind c --files f#new").fails(&["Permission denied"]);
    node.sh("sidefs container remove c").ok();
    assert_eq!(node.sh("find roots").ok(), "roots\nroots/a");

    // A directory that root named itself gets root's links, but the user cannot redirect it.
    node.sh("sidefs run --user daemon --link-into roots --files f#b/f -- cat b/f").ok();
    node.sh("sidefs run --user daemon --link-into home-daemon/job --files f -- true").exits(125).says(&["symlink"]);
    node.sh("sidefs container create c --user daemon --link-into home-daemon/was --files f#b/f").ok();
    node.sh_as(User::ALICE, "mv was old; ln -s ../roots was").ok();
    node.sh("sidefs container rebind c --files f#new").fails(&["symlink"]);
    assert_eq!(node.sh("sidefs container remove c; find roots").ok(), "roots\nroots/a");
}
