//! The requests and bytes that common work costs. Unlike times, these hold on a busy machine.

use crate::support::*;

const MIB: u64 = 1 << 20;
const MEMBERS: u64 = 600;

#[test]
fn cold_and_warm_work_stays_within_its_requests_and_bytes() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    for number in 0..MEMBERS {
        node.write(&format!("e/{}/{}", number / 20, number % 20), random_text(50_000, number));
    }
    node.sh("cd e; tar cf ../a.tar .; gzip -1 < ../a.tar > ../a.tgz; zip -1qr ../a.zip .; cd ..; for a in a.*; do sidefs index $a; done").ok();
    let formats = ["a.tar", "a.tgz", "a.zip", "a.tar.sidefs", "a.tgz.sidefs", "a.zip.sidefs"];
    origin.copy(&node, &formats);
    let size = |name: &str| node.path(name).metadata().unwrap().len();
    for name in formats {
        let archive = name.trim_end_matches(".sidefs");
        let (files, total) = if archive == name { (1, size(name)) } else { (2, size(name) + size(archive) + 4200) };
        let run = |options: &str, task: &str| {
            let script = format!("sidefs run {options} --archives {}#e -- {task}", origin.url(name));
            origin.traffic(|| drop(node.sh(&script).ok()))
        };
        let within = |what: &str, (requests, bytes): (u64, u64), most: (u64, u64)| {
            assert!(
                requests <= most.0 && bytes <= most.1,
                "{name}, {what}: {requests} requests and {bytes} bytes, over {most:?}"
            );
        };
        within("untouched", run("", "ls -l"), (3 * files, 4200 * (files - 1)));
        if !["a.tar", "a.tgz"].contains(&name) {
            within("one member", run("--fetch demand", "cmp e/17/3 $PWD/e/17/3"), (12, MIB));
        }
        node.sh("sidefs cache clean").ok();
        within("fetched whole", run("--fetch eager", "true"), (12 + 2 * total / MIB, total));
        within("warm", run("", "diff -r e/ $PWD/e"), (files, 0));
        node.sh("sidefs cache clean").ok();
        within("every member", run("", "diff -r e/ $PWD/e"), (30 + 4 * total / MIB, total));
    }
}

#[test]
fn a_small_file_costs_one_request_for_its_bytes_and_one_for_their_proof() {
    let (node, origin) = (Node::start(), Origin::start());
    let urls: Vec<String> =
        (0..50).map(|number| origin.put(&format!("f{number}"), random_bytes(1000, number))).collect();
    let mut workdir = Default::default();
    let (requests, bytes) = origin.traffic(|| workdir = node.create(&format!("--files {}", urls.join(","))));
    assert!(requests <= 2 * 50 && bytes == 0, "{requests} requests and {bytes} bytes");
    let cat = |files: &str| drop(node.sh(&format!("cat {files}; sleep 0.2")).current_dir(&workdir).ok());
    assert_eq!(origin.traffic(|| cat("f0 f1 f0")), (2 * 2, 2000));
    // A task that goes on opening them is taken to want them all.
    let rest = origin.traffic(|| {
        cat("f2 f3");
        eventually("the others are fetched", || node.resources().iter().all(|it| it["state"] == "complete"));
        cat("f*");
    });
    assert_eq!(rest, (2 * 48, 48_000));
}

/// Whether the kernel has the member's first page, so that reading it takes no trip to the server.
fn is_in_memory(member: &std::path::Path) -> bool {
    shell("fincore --noheadings --output PAGES \"$0\"").arg(member).ok().trim() != "0"
}

#[test]
fn members_that_a_task_is_likely_to_read_are_in_memory_first() {
    if !needs(&["zip", "fincore"]) || !needs_root() {
        return;
    }
    let node = Node::start();
    (0..1200).for_each(|number| {
        drop(node.write(&format!("e/{:02}/{:02}", number / 20, number % 20), format!("{number}\n")))
    });
    node.sh("cd e; zip -qr ../a.zip .; cp ../a.zip ../b.zip").ok();
    let [lazy, demand] = ["a.zip#e", "b.zip#e --fetch demand"].map(|it| node.create(&format!("--archives {it}")));
    let cat =
        |members: &str| [&lazy, &demand].map(|workdir| node.sh(&format!("cat {members}")).current_dir(workdir).ok());
    cat("e/30/03 e/30/04");
    eventually("the directory's other members are read", || is_in_memory(&lazy.join("e/30/19")));
    assert!(!is_in_memory(&lazy.join("e/59/19")));
    cat("e/[01]?/*");
    eventually("a scan brings all members", || is_in_memory(&lazy.join("e/59/19")));
    assert!(!is_in_memory(&demand.join("e/30/19")) && !is_in_memory(&demand.join("e/59/19")));
    let expected = node.sh("cat e/*/*").ok();
    assert_eq!(cat("e/*/*"), [expected.clone(), expected]);
}

#[test]
fn a_damaged_member_that_only_the_read_ahead_meets_does_not_fail_the_task() {
    if !needs(&["zip"]) {
        return;
    }
    let node = Node::start();
    node.sh("for n in 1 2 3 4; do echo member-$n > $n; done; zip -0q good.zip [1-4]; sed s/member-3/MEMBER-3/ good.zip > a.zip").ok();
    let run = |task: &str| node.sh(&format!("sidefs run --archives a.zip#e -- sh -c '{task}'"));
    assert_eq!(run("cat e/1 e/2; sleep 0.3; cat e/4").ok(), "member-1\nmember-2\nmember-4");
    run("cat e/3; true").exits(125).says(&["the member `3`", "expected CRC"]);
}

#[test]
fn an_object_stores_response_is_its_own_proof() {
    let origin = Origin::with(Quirks { header: Some("x-amz-request-id: 1"), ..Quirks::default() });
    let node = Node::start();
    let workdir = node.create(&format!("--files {}", origin.put("f", "whole")));
    assert_eq!(origin.traffic(|| assert_eq!(node.sh("cat f").current_dir(&workdir).ok(), "whole")), (1, 5));
}

#[test]
fn a_tarball_with_a_pattern_is_fetched_once() {
    let (node, origin) = (Node::start(), Origin::start());
    node.write("m", random_bytes(100_000, 1));
    node.sh("tar czf a.tgz m").ok();
    origin.copy(&node, &["a.tgz"]);
    let resource = serde_json::json!({"uri": origin.url("a.tgz"), "type": "pattern", "pattern": "m"});
    node.write("m.json", serde_json::json!({"version": 1, "resources": [resource]}).to_string());
    node.sh("sidefs run --manifest m.json -- sh -c 'ls a.tgz/m; sleep 0.2; cmp a.tgz/m $0/m; sleep 0.2' $PWD").ok();
    assert_eq!(origin.bytes_sent(), node.path("a.tgz").metadata().unwrap().len());
    assert_eq!(node.resources()[0]["state"], "complete");
}

#[test]
fn a_listing_counts_on_the_disk_and_in_memory_only_while_it_is_held() {
    let node = Node::start();
    node.sh("mkdir d; cd d; seq 5000 | xargs touch").ok();
    // All else that an idle node is charged for is whole MiB.
    let memory = || node.status()["memory_bytes"].as_u64().unwrap() % MIB;
    let workdir = node.create("--files d");
    let stored = node.cache_files("list")[0].metadata().unwrap().len();
    eventually("the listing is counted", || node.status()["cache_bytes"].as_u64().unwrap() >= stored);
    eventually("it takes a part of that in memory", || (1..stored / 4).contains(&memory()));
    node.remove(&workdir);
    eventually("its memory is freed", || memory() == 0);
}
