//! Restarts, crashes and cache files that change behind the node's back.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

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
fn no_call_fails_when_the_server_is_killed_in_a_stream_of_requests() {
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(100_000, 8));
    // A file that is never whole is not passed through, so each of these calls reaches the server.
    let url = origin.put("f", [&content[..], &vec![0; 32 << 20]].concat());
    let (path, done) = (node.create(&format!("--fetch demand --files {url}")).join("f"), AtomicBool::new(false));
    let rounds = [const { AtomicUsize::new(0) }; 4];
    std::thread::scope(|scope| {
        let (path, content, done) = (&path, &content, &done);
        let readers = rounds.each_ref().map(|rounds| {
            scope.spawn(move || {
                let mut bytes = vec![0; content.len()];
                while !done.load(SeqCst) {
                    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
                    file.read_exact_at(&mut bytes, 0).unwrap();
                    assert!(bytes == *content);
                    rustix::fs::fstatfs(&file).unwrap();
                    rounds.fetch_add(1, SeqCst);
                }
            })
        });
        for _ in 0..20 {
            let server = node.server_pid();
            rounds.iter().for_each(|it| it.store(0, SeqCst));
            eventually("every reader goes on", || {
                readers.iter().zip(&rounds).all(|(reader, rounds)| reader.is_finished() || rounds.load(SeqCst) > 1)
            });
            signal(server, Signal::KILL);
            eventually("another server runs", || node.server_pid() != server);
        }
        done.store(true, SeqCst);
    });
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

fn metric(node: &Node, name: &str) -> u64 {
    node.sh(&format!("sidefs metrics | sed -n 's/^sidefs_{name} //p'")).ok().parse().unwrap()
}

#[test]
fn the_scrub_finds_a_flipped_bit_fails_those_who_may_have_read_it_and_fetches_it_again() {
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(300_000, 7));
    eventually("the first server has stored its schedule", || node.path("cache/v1/scrub").exists());
    node.write("data", &content);
    node.sh(&format!("tar czf {} data", origin.path("t.tgz").display())).ok();
    let cases = [
        (format!("--files {}", origin.put("data", &content)), "data", ".raw"),
        (format!("--archives {}", origin.url("t.tgz")), "t.tgz/data", ".pack"),
    ];
    let mut bystander = Task::start(&node, None, &format!("--fetch eager --files {}", origin.put("other", "x")));
    let compare = |name: &str| format!("cmp {name} {}", node.path("data").display());
    let readers = cases.each_ref().map(|(option, name, extension)| {
        let mut reader = Task::start(&node, None, &format!("--fetch eager {option}"));
        let mut large = node.cache_files(extension).into_iter().filter(|it| it.metadata().unwrap().len() > 1000);
        let path = large.next().unwrap();
        let flipped = fs::read(&path).unwrap()[200_000] ^ 1;
        File::options().write(true).open(path).unwrap().write_all_at(&[flipped], 200_000).unwrap();
        // The file stays open, so the kernel keeps the wrong pages unless it is told to drop them.
        assert!(reader.does(&format!("exec 7< {name}")) && !reader.does(&compare(name)));
        reader
    });
    // The deadline of a pass is in the cache directory, and the next server finds it long past.
    node.write("cache/v1/scrub", r#"{"began": "2020-01-01T00:00:00Z"}"#);
    let sent = origin.bytes_sent();
    node.sh("sidefs reload").ok();
    eventually("both are found", || metric(&node, "rotten_resources_total") == 2);
    eventually("both are fetched again", || origin.bytes_sent() >= sent + 600_000);
    assert!(metric(&node, "scrubbed_bytes_total") >= 600_000);
    for (option, name, _) in &cases {
        let mut later = Task::start(&node, None, option);
        assert!(later.does(&compare(name)));
        later.succeeds_silently();
    }
    readers.into_iter().for_each(|reader| reader.fails(&["found damaged on the disk"]));
    assert!(bystander.does("cat other"));
    bystander.succeeds_silently();
}

#[test]
fn a_cache_file_that_is_deleted_or_damaged_while_open_never_gives_a_wrong_result() {
    let (node, origin, content) = (Node::start(), Origin::start(), random_bytes(500_000, 6));
    let options = format!("--fetch eager --files {}", origin.put("f", &content));
    let compare = format!("cmp f {}", origin.path("f").display());
    let is_passed_through = node.status()["passthrough"] == true;
    for (damage, then) in [("rm", "true"), ("truncate -s 1000", "true"), ("truncate -s 1000", "sidefs reload")] {
        for is_opened_again in [true, false] {
            let mut holder = Task::start(&node, None, &options);
            assert!(holder.does("exec 7< f"));
            node.sh(&format!("{damage} cache/v1/resources/*.raw; {then}")).ok();
            if is_opened_again {
                let mut later = Task::start(&node, None, &options);
                assert!(later.does(&compare), "{damage}");
                later.succeeds_silently();
            }
            let is_right = holder.does(&format!("cmp - {} <&7", origin.path("f").display()));
            if is_passed_through && damage != "rm" {
                holder.fails(&["its cached copy was changed", "while it was open"]);
            } else {
                assert!(is_right);
                holder.succeeds_silently();
            }
            node.sh("sidefs cache clean").ok();
        }
    }
}

#[test]
fn a_deleted_record_is_written_again_for_the_tasks_that_hold_it() {
    let (node, origin) = (Node::start(), Origin::start());
    let mut task = Task::start(&node, None, &format!("--files {}", origin.put("f", "x")));
    node.sh("rm cache/v1/resources/*; sidefs reload; rm cache/v1/resources/*").ok();
    eventually("the record is back", || node.cache_files(".json").iter().any(|it| it.metadata().unwrap().len() > 0));
    signal(node.server_pid(), Signal::KILL);
    assert!(task.does("cat f"));
    task.succeeds_silently();
}

#[test]
fn a_source_without_a_validator_is_never_fetched_twice_for_one_task() {
    let (node, origin) = (Node::start(), Origin::with(Quirks { no_validators: true, ..Quirks::default() }));
    let workdir = node.create(&format!("--files {}", origin.put("f", "first")));
    assert_eq!(fs::read(workdir.join("f")).unwrap(), b"first");
    origin.put("f", "other");
    node.sh("rm cache/v1/resources/*.raw; sidefs reload").ok();
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::ESTALE);
}

#[test]
fn a_log_that_cannot_be_read_is_an_error_and_costs_no_cached_byte() {
    let (node, origin) = (Node::start(), Origin::start());
    let workdir = node.create(&format!("--fetch eager --files {}", origin.put("f", "cached")));
    let log = node.cache_files(".log")[0].display().to_string();
    let sent = origin.bytes_sent();
    node.sh(&format!("mv {log} saved; mkdir {log}")).ok();
    for step in ["true", "sidefs reload"] {
        node.sh(&format!("{step}; sidefs cache verify")).fails(&["Cannot verify", "Is a directory"]);
    }
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::EIO);
    node.sh(&format!("rmdir {log}; mv saved {log}; sidefs cache verify")).ok();
    assert_eq!((fs::read(workdir.join("f")).unwrap(), origin.bytes_sent()), (b"cached".into(), sent));
}

#[test]
fn a_copy_of_an_entry_carries_nothing_that_leads_to_its_source() {
    let (node, origin) = (Node::start(), Origin::start());
    let script = "import os, shutil; shutil.copy2(\"f\", \"copy\"); print(*sorted(os.listxattr(\"f\")), os.getxattr(\"f\", \"user.sidefs.uri\"))";
    let url = origin.put("f", "x");
    let listed = node.sh(&format!("sidefs run --output out --files {url} -- python3 -c '{script}'")).ok();
    let names = ["etag", "fetched_bytes", "mtime_ms", "name", "size", "state", "type", "version", "visibility"];
    assert_eq!(listed, format!("{}b'{url}'", names.map(|name| format!("user.sidefs.{name} ")).concat()));
    let values = "python3 -c 'import os; print([os.getxattr(\"out/copy\", it) for it in os.listxattr(\"out/copy\")])'";
    assert!(!node.sh(values).ok().contains("127.0.0.1"));
}

#[test]
fn a_directory_whose_cached_listing_is_torn_or_gone_is_fetched_again() {
    let node = Node::start();
    node.write("d/f", "content");
    let run = "sidefs run --files d -- cat d/f";
    for damage in ["truncate -s 9", "rm"] {
        node.sh(&format!("sidefs cache clean; {run}; sidefs unmount mnt; {damage} cache/v1/resources/*.list")).ok();
        node.mount();
        assert_eq!(node.sh(run).ok(), "content");
    }
}
