//! An empty cache on a running node.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::measure::*;
use crate::support::{Link, Node, Run};
use crate::{BIG_BYTES, Inputs};

/// Times `script` in an empty directory, with an empty cache.
pub fn run(inputs: &Inputs, node: &Node, script: &str) -> Sample {
    // Transfers that outlive the last task must not be counted for this one.
    node.sh("sleep 0.2; sidefs cache clean; rm -rf work; mkdir -p work/venv").ok();
    settle();
    counted(&inputs.store, || drop(node.sh(&format!("cd work; {script}")).ok()))
}

pub fn whole_file(inputs: &Inputs) {
    let (node, root) = (Node::start(), inputs.store.url(""));
    let [rclone, ours] = medians(
        rounds(),
        [
            &|| {
                run(
                    inputs,
                    &node,
                    &format!(
                        "rclone -q copyto --multi-thread-streams 8 --multi-thread-cutoff 64M --http-url {root} :http:big big"
                    ),
                )
            },
            &|| run(inputs, &node, &format!("sidefs run --files {root}big -- dd if=big of=/dev/null bs=1M")),
        ],
    );
    print_peer("Cold 1 GiB file: `rclone copyto`, 8 streams", rclone);
    let share = BIG_BYTES as f64 / Link::STORE.total / ours.seconds;
    print_row(
        "**sidefs, read through**",
        Some(ours),
        &format!("{:.0}% of the link", share * 100.0),
        Some(("90%", share >= 0.9)),
    );
    print_memory(&node, 300.0);
}

pub fn seek(inputs: &Inputs) {
    let (node, random) = (Node::start(), RefCell::new(fastrand::Rng::with_seed(1)));
    let source = File::open(inputs.directory.join("big")).unwrap();
    let cases = [
        ("1 GiB file", "--files", "big#model", "model", 1, Some(4.0)),
        ("4 GiB member of an indexed tgz", "--archives", "model.tgz.sidefs#e", "e/model", 4, None),
        ("4 GiB member stored in a zip", "--archives", "model.zip#e", "e/model", 4, None),
    ];
    for (what, option, name, path, copies, target) in cases {
        let read_somewhere = || {
            let workdir = node.create(&format!("{option} {}", inputs.store.url(name)));
            let offset = random.borrow_mut().u64(..copies * BIG_BYTES / 4096) * 4096;
            let (mut expected, mut actual) = ([0; 4096], [0; 4096]);
            source.read_exact_at(&mut expected, offset % BIG_BYTES).unwrap();
            let read = || File::open(workdir.join(path)).unwrap().read_exact_at(&mut actual, offset).unwrap();
            let sample = counted(&inputs.store, read);
            assert!(expected == actual);
            node.remove(&workdir);
            node.sh("sleep 0.3; sidefs cache clean").ok();
            sample
        };
        let [ours] = medians(3 * rounds(), [&read_somewhere]);
        let trips = ours.seconds / Link::STORE.first_byte.as_secs_f64();
        let (work, shown) =
            (format!("**Cold {what}: open, and read 4 KiB anywhere**"), target.unwrap_or(0.0).to_string());
        print_row(&work, Some(ours), &format!("{trips:.1} round trips"), target.map(|most| (&*shown, trips <= most)));
    }
}

pub fn crowd(inputs: &Inputs) {
    let node = Node::start();
    let script = format!(
        "seq 32 | xargs -P 32 -I@ sidefs run --files {} -- dd if=env.zip of=/dev/null bs=1M",
        inputs.store.url("env.zip")
    );
    let [ours] = medians(rounds().div_ceil(2), [&|| run(inputs, &node, &script)]);
    let copies = ours.traffic.unwrap().1 as f64 / inputs.directory.join("env.zip").metadata().unwrap().len() as f64;
    print_row(
        "**32 containers read one cold file at once**",
        Some(ours),
        &format!("{copies:.2} copies"),
        Some(("1.05", copies <= 1.05)),
    );
    print_memory(&node, 300.0);
}
