//! Restarts, crashes and cache files that change behind the node's back.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;

use crate::support::*;

/// A file, a tgz and a zip on `origin`, as options. Each holds `data` with this content.
fn three_kinds(node: &Node, origin: &Origin, content: &[u8]) -> String {
    node.write("data", content);
    node.sh(&format!("tar czf {0}/t.tgz data; zip {0}/z.zip data", origin.path("").display())).ok();
    format!("--files {} --archives {},{}", origin.put("data", content), origin.url("t.tgz"), origin.url("z.zip"))
}

fn assert_all_read(workdir: &std::path::Path, content: &[u8]) {
    for name in ["data", "t.tgz/data", "z.zip/data"] {
        assert!(fs::read(workdir.join(name)).unwrap() == content, "{name}");
    }
}

#[test]
fn the_cache_survives_a_restart_and_a_kill_of_the_whole_node() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(2 << 20, 1));
    let options = format!("{} --fetch eager", three_kinds(&node, &origin, &content));
    let workdir = node.create(&options);
    assert_all_read(&workdir, &content);
    let fetched = origin.bytes_sent();

    signal(node.status()["supervisor_pid"].as_i64().unwrap(), Signal::KILL);
    eventually("the node is gone", || node.sh("sidefs status").run().code != 0);
    node.mount();
    assert_all_read(&workdir, &content);
    node.restart();
    assert!(node.containers().is_empty());
    assert_all_read(&node.create(&options), &content);
    assert_eq!(origin.bytes_sent(), fetched);
}

#[test]
fn readers_do_not_notice_kills_of_the_server_or_its_workers() {
    if !needs(&["zip"]) {
        return;
    }
    let slow = Link { per_connection: 8e6, total: 30e6, ..Link::STORE };
    let (node, origin) = (Node::start(), Origin::with(Quirks { link: Some(slow), ..Quirks::default() }));
    let (content, done) = (random_bytes(12 << 20, 2), AtomicBool::new(false));
    let workdir =
        node.create(&format!("{} --files {}", three_kinds(&node, &origin, &content), origin.put("small", "small")));
    let held = File::open(workdir.join("small")).unwrap();
    std::thread::scope(|scope| {
        for name in ["data", "t.tgz/data", "z.zip/data"] {
            let (path, content, done) = (workdir.join(name), &content, &done);
            scope.spawn(move || {
                while !done.load(SeqCst) {
                    assert!(fs::read(&path).unwrap() == *content, "{path:?}");
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
            });
        }
        for round in 0..10 {
            std::thread::sleep(std::time::Duration::from_millis(120));
            let server = node.server_pid();
            let victims = if round % 2 == 0 { vec![server] } else { children(server) };
            victims.into_iter().for_each(|victim| signal(victim, Signal::KILL));
        }
        done.store(true, SeqCst);
    });
    assert_eq!(fs::read(workdir.join("small")).unwrap(), b"small");
    assert_eq!(std::io::read_to_string(held).unwrap(), "small");
    assert_eq!(node.cache_files(".json").len(), 4);
}

#[test]
fn cache_files_that_are_truncated_or_deleted_are_fetched_again() {
    if !needs(&["zip"]) {
        return;
    }
    for damage in ["truncate -s 1000", "rm"] {
        let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(2 << 20, 3));
        let workdir = node.create(&format!("{} --fetch eager", three_kinds(&node, &origin, &content)));
        node.sh(&format!("{damage} cache/v1/resources/*.{{raw,pack}}")).ok();
        assert_all_read(&workdir, &content);
    }
}

#[test]
fn a_partial_file_that_is_truncated_never_reads_as_zeros() {
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(32 << 20, 4));
    let file =
        File::open(node.create(&format!("--files {} --fetch demand", origin.put("f", &content))).join("f")).unwrap();
    node.sh("truncate -s 0 cache/v1/resources/*.raw").ok();
    for offset in [30 << 20, 0] {
        let mut bytes = [0; 4096];
        file.read_exact_at(&mut bytes, offset as u64).unwrap();
        assert!(bytes == content[offset..][..4096]);
    }
}

#[test]
fn verify_finds_flipped_bytes_and_drops_them() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(100_000, 5));
    let options = three_kinds(&node, &origin, &content);
    node.sh(&format!("sidefs prefetch {options}; sidefs cache verify")).exits(0).says(&["Verified 3"]);
    eventually("the tar's own bytes are dropped", || node.cache_files(".raw").len() == 2);
    for path in node.cache_files(".raw").into_iter().chain(node.cache_files(".pack")) {
        File::options().write(true).open(path).unwrap().write_all_at(b"flip", 5000).unwrap();
    }
    node.sh("sidefs cache verify").fails(&["3 of 3"]);
    assert_all_read(&node.create(&options), &content);
}

#[test]
fn a_damaged_copy_that_is_still_open_is_not_given_to_new_readers() {
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(500_000, 6));
    let url = origin.put("f", &content);
    let workdir = node.create(&format!("--fetch eager --files {url}"));
    let held = File::open(workdir.join("f")).unwrap();
    node.sh("truncate -s 1000 cache/v1/resources/*.raw; sidefs reload").ok();
    if node.status()["passthrough"] == true {
        assert_eq!(errno(fs::read(workdir.join("f"))), libc::EIO);
        node.sh(&format!("sidefs run --files {url} -- sh -c 'cat f || true'")).exits(125).says(&["still open"]);
    }
    drop(held);
    eventually("it heals", || fs::read(workdir.join("f")).inspect(|bytes| assert!(*bytes == content)).is_ok());
}
