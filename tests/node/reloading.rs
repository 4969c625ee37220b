//! Promise 9: reloads, crashes and power loss.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustix::process::Signal;

use crate::support::*;

fn binary_of(node: &Node) -> String {
    fs::read_link(format!("/proc/{}/exe", node.server_pid())).unwrap().display().to_string()
}

#[test]
fn a_reload_takes_the_new_binary_and_config_under_open_files_and_a_fetch_in_flight() {
    let slow = Link { per_connection: 2e6, total: 8e6, ..Link::STORE };
    let (node, origin) = (Node::start(), Origin::with(Quirks { link: Some(slow), ..Quirks::default() }));
    let content = random_bytes(12 << 20, 1);
    let workdir = node.create(&format!("--files {},{}", origin.put("big", &content), origin.put("small", "small")));
    let (held, mut scratch) = (File::open(workdir.join("small")).unwrap(), File::create(workdir.join("out")).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(fs::read(workdir.join("big")).unwrap() == content));
        eventually("the fetch is under way", || {
            node.resources().iter().any(|resource| resource["fetched_bytes"].as_u64().unwrap() > 8 << 20)
        });
        node.sh("cp bin/sidefs new; mv new bin/sidefs; echo \"target_size = '7GB'\" >> config.toml").ok();
        assert!(binary_of(&node).ends_with("(deleted)"));
        node.sh("sidefs reload").exits(0).says(&["bin/sidefs"]);
    });
    node.sh("cp bin/sidefs hotfix; sidefs reload --binary hotfix; sidefs reload").ok();
    assert_eq!(binary_of(&node), node.path("bin/sidefs").to_str().unwrap());
    assert_eq!(node.status()["target_bytes"], 7_000_000_000u64);
    scratch.write_all(b"after").unwrap();
    assert_eq!(
        std::io::read_to_string(held).unwrap() + &fs::read_to_string(workdir.join("out")).unwrap(),
        "smallafter"
    );
    // Only what was on the wire is sent twice, which is at most what had not arrived.
    assert!(origin.bytes_sent() < (12 + 4) << 20, "{}", origin.bytes_sent());
}

#[test]
fn requests_that_the_server_had_read_are_answered_after_kills_and_reloads() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::with_config("timeout = '1h'\nretry_for = '1h'"), Origin::start());
    let content = random_bytes(2 << 20, 4);
    node.write("d/data", &content);
    node.sh(&format!("tar czf {0}/t.tgz d; zip -r {0}/z.zip d", origin.path("").display())).ok();
    let file = origin.put("data", &content);
    let options = format!("--fetch demand --files {file} --archives {},{}", origin.url("t.tgz"), origin.url("z.zip"));
    let mut task = Task::start(&node, None, &options);
    let asked = Arc::new(Mutex::new(HashSet::new()));
    let noted = asked.clone();
    origin.intercept(move |request| {
        request.is_get.then(|| noted.lock().unwrap().insert(request.target.clone())).map(|_| Trouble::Stall)
    });
    // A read, a lookup and a listing. Each is the only reason to fetch its source.
    let script = format!(
        "cmp data {0} & a=$!; cmp t.tgz/d/data {0} & b=$!; test \"$(ls z.zip/)\" = d && wait $a && wait $b",
        origin.path("data").display()
    );
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| task.does(&script));
        for end in ["kill -9 $SERVER", "sidefs reload", "kill -9 $SERVER", "kill -ABRT $SERVER"] {
            eventually("the server has all three requests", || asked.lock().unwrap().len() == 3);
            let server = node.server_pid();
            asked.lock().unwrap().clear();
            node.sh(end).env("SERVER", server.to_string()).ok();
            eventually("another server runs", || node.server_pid() != server);
        }
        origin.intercept(|_| None);
        node.sh("sidefs reload").ok();
        assert!(reader.join().unwrap());
    });
    task.succeeds_silently();
}

#[test]
fn a_bad_binary_or_config_leaves_the_old_server_running() {
    let node = Node::start();
    let (pid, good) = (node.server_pid(), fs::read_to_string(node.path("config.toml")).unwrap());
    node.sh("sidefs reload --binary /bin/true").fails(&["not a sidefs"]);
    node.sh("head -c 100 bin/sidefs > cut; chmod +x cut; sidefs reload --binary cut").fails(&["cut"]);
    node.sh("sidefs reload --binary absent").fails(&["absent"]);
    for (line, cause) in
        [("tagret_size = 1", "tagret_size"), ("service_users = ['no-one']", "no-one"), ("min_free = 5", "min_free")]
    {
        node.write("config.toml", format!("{good}\n{line}"));
        node.sh("sidefs reload").fails(&[cause]);
    }
    assert_eq!(node.server_pid(), pid);
    if needs_root() {
        node.sh_as(User::ALICE, "sidefs reload").fails(&["owner"]);
    }
}

#[test]
fn a_server_that_keeps_crashing_ends_in_errors_not_in_a_hang() {
    let (node, origin) = (Node::with_config("timeout = '1h'"), Origin::start());
    let workdir = node.create(&format!("--files {}", origin.put("f", "x")));
    let supervisor = node.status()["supervisor_pid"].as_i64().unwrap();
    origin.intercept(|_| Some(Trouble::Stall));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read(workdir.join("f")));
        eventually("the node gives up", || {
            children(supervisor).into_iter().for_each(|server| signal(server, Signal::ABORT));
            !node.path("mnt/.lock").exists()
        });
        assert!(reader.join().unwrap().is_err());
    });
    node.sh("grep -q 'giving up' cache/v1/node.log; ! grep $PWD /proc/mounts").ok();
}

/// A node whose cache is on a loop device, in this thread's own mounts.
fn node_on_image(prepare: &str, config: &str) -> Node {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("{prepare}; mkdir cache; mount -o loop,commit=1 disk.img cache")).ok();
    Node::start_in(sandbox, config)
}

fn has_loop_devices() -> bool {
    let usable = needs_root() && needs(&["/sbin/mkfs.ext4", "zip"]);
    if usable && shell("/sbin/losetup --find").run().code != 0 {
        skip("it needs loop devices");
        return false;
    }
    usable
}

#[test]
fn after_a_power_loss_the_cache_is_whole_or_absent() {
    if !has_loop_devices() {
        return;
    }
    private_mounts_with_fuse();
    let slow = Link { per_connection: 4e6, total: 12e6, ..Link::STORE };
    let (origin, content) = (Origin::with(Quirks { link: Some(slow), ..Quirks::default() }), random_bytes(6 << 20, 2));
    // Writeback mode, in which metadata may reach the disk before the data that it describes.
    let format =
        "truncate -s 128M disk.img; /sbin/mkfs.ext4 -q disk.img; /sbin/tune2fs -o journal_data_writeback disk.img";
    let node = node_on_image(format, "min_free = 0");
    node.write("data", &content);
    node.sh(&format!("tar czf {0}/t.tgz data; zip {0}/z.zip data", origin.path("").display())).ok();
    let early = format!("--files {}", origin.put("early", &content));
    let late =
        format!("--files {} --archives {},{}", origin.put("data", &content), origin.url("t.tgz"), origin.url("z.zip"));
    node.sh(&format!("sidefs prefetch {early}")).ok();
    node.restart();
    node.create(&format!("task {late} --fetch background"));
    node.sh("echo result > mnt/containers/task/out; sync mnt/containers/task/out mnt/containers/task").ok();

    // Syncing the logs alone is the worst case: they claim bytes that the disk has never seen.
    let cut = |index: u32| {
        format!("sleep 0.5; sync cache/v1/resources/*.{{log,json}} || true; cp --sparse=always disk.img cut{index}.img")
    };
    (0..3).for_each(|index| drop(node.sh(&cut(index)).ok()));
    node.sh("sidefs unmount mnt --force; umount cache").ok();
    for index in 0..3 {
        let survivor =
            node_on_image(&format!("mv {} disk.img", node.path(&format!("cut{index}.img")).display()), "min_free = 0");
        let sent = origin.bytes_sent();
        assert!(fs::read(survivor.create(&early).join("early")).unwrap() == content);
        assert_eq!(origin.bytes_sent(), sent);
        let workdir = survivor.create(&late);
        for name in ["data", "t.tgz/data", "z.zip/data"] {
            assert!(fs::read(workdir.join(name)).unwrap() == content, "{name} after cut {index}");
        }
        assert_eq!(survivor.sh("sidefs container remove task --output o; cat o/out").ok(), "result");
        survivor.sh("sidefs unmount mnt --force; umount cache").ok();
    }
}

#[test]
fn a_disk_that_fills_under_a_fetch_gives_enospc_and_later_the_right_bytes() {
    if !has_loop_devices() {
        return;
    }
    private_mounts_with_fuse();
    let node = node_on_image("truncate -s 32M disk.img; /sbin/mkfs.ext4 -q -m 0 disk.img", "min_free = 0");
    let (origin, content) = (Origin::start(), random_bytes(8 << 20, 3));
    let workdir = node.create(&format!("--fetch demand --files {}", origin.put("f", &content)));
    let file = File::open(workdir.join("f")).unwrap();
    node.sh("cat /dev/zero > cache/filler || true").ok();
    assert_eq!(errno(file.read_exact_at(&mut vec![0; 4 << 20], 4 << 20)), libc::ENOSPC);
    node.sh("rm cache/filler; sync -f cache").ok();
    assert!(fs::read(workdir.join("f")).unwrap() == content);
    drop(file);
    node.sh("sidefs unmount mnt --force; umount cache").ok();
}
