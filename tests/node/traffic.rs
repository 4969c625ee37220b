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
    assert_eq!(origin.traffic(|| cat("f? f? f10")), (2 * 11, 11_000));
    // A task that has opened this many is taken to want them all.
    let rest = origin.traffic(|| {
        cat("f11");
        eventually("the others are fetched", || node.resources().iter().all(|it| it["state"] == "complete"));
        cat("f*");
    });
    assert_eq!(rest, (2 * 39, 39_000));
}
