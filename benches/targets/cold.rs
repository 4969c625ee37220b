//! An empty cache on a running node.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::measure::*;
use crate::support::{Link, Node, Run};
use crate::{BIG_BYTES, Inputs, JOB};

/// Times `script` in an empty directory, with an empty cache.
pub fn run(inputs: &Inputs, node: &Node, script: &str) -> Sample {
    node.sh("sidefs cache clean; rm -rf work; mkdir -p work/venv").ok();
    settle();
    counted(&inputs.store, || drop(node.sh(&format!("cd work; {script}")).ok()))
}

pub fn environment(inputs: &Inputs) {
    let (node, tgz, zip) = (Node::start(), inputs.store.url("env.tgz"), inputs.store.url("env.zip"));
    let cold = |script: String| run(inputs, &node, &script);
    let [pipe, ours_tgz, ours_zip] = medians(
        rounds(),
        [
            &|| cold(format!("curl -sf {tgz} | igzip -dc | tar -xC venv; {JOB}")),
            &|| cold(format!("sidefs run --archives {tgz}#venv -- {JOB}")),
            &|| cold(format!("sidefs run --archives {zip}#venv -- {JOB}")),
        ],
    );
    let [gzip, fuse_zip] = medians(
        rounds().div_ceil(2),
        [&|| cold(format!("curl -sf {tgz} | gzip -dc | tar -xC venv; {JOB}")), &|| {
            cold(format!("curl -sfO {zip}; fuse-zip -r env.zip venv; trap 'fusermount3 -uz venv' EXIT; {JOB}"))
        }],
    );
    print_peer("Cold ENV to JOB done: `curl`, `igzip` and `tar` in a pipe", pipe);
    print_ratio("sidefs, tgz", ours_tgz, pipe, Target::Faster(1.3));
    print_ratio("sidefs, zip", ours_zip, pipe, Target::Faster(1.7));
    print_peer("`curl`, `gzip` and `tar` in a pipe, as YARN unpacks", gzip);
    print_peer("`curl`, then `fuse-zip`", fuse_zip);
    print_memory(&node, 300.0);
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
    let read_somewhere = || {
        let (workdir, offset) =
            (node.create(&format!("--files {}", inputs.store.url("big"))), random.borrow_mut().u64(..BIG_BYTES - 4096));
        let (mut expected, mut actual) = ([0; 4096], [0; 4096]);
        source.read_exact_at(&mut expected, offset).unwrap();
        let sample = counted(&inputs.store, || {
            File::open(workdir.join("big")).unwrap().read_exact_at(&mut actual, offset).unwrap()
        });
        assert!(expected == actual);
        node.remove(&workdir);
        node.sh("sleep 0.3; sidefs cache clean").ok();
        sample
    };
    let [ours] = medians(3 * rounds(), [&read_somewhere]);
    let trips = ours.seconds / Link::STORE.first_byte.as_secs_f64();
    print_row(
        "**Cold 1 GiB file: open, and read 4 KiB anywhere**",
        Some(ours),
        &format!("{trips:.1} round trips"),
        Some(("4", trips <= 4.0)),
    );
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
