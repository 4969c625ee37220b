//! A Python environment on a cold node, in each of its formats.

use std::time::Duration;

use crate::measure::*;
use crate::support::Node;
use crate::{Inputs, JOB, chart, cold};

const INTERPRETER: &str = "venv/bin/python -c 'import json'";
/// Reads nothing of what `JOB` does.
const OTHER_JOB: &str = "sh -ec 'venv/bin/protoc --version; cksum venv/include/arrow/*.h'";
const EVERY_BYTE: &str = "sh -c 'find venv/ -type f -exec cat {} + > /dev/null'";

struct Bench<'a> {
    inputs: &'a Inputs,
    node: Node,
}

impl<'a> Bench<'a> {
    fn new(inputs: &'a Inputs) -> Self {
        let node = Node::start();
        node.allow(Duration::from_secs(3600));
        Self { inputs, node }
    }

    fn script(&self, script: String) -> impl Fn() -> Sample {
        move || cold::run(self.inputs, &self.node, &script)
    }

    fn pipe(&self, inflater: &str, task: &str) -> impl Fn() -> Sample {
        self.script(format!("curl -sf {} | {inflater} -dc | tar -xC venv; {task}", self.inputs.store.url("env.tgz")))
    }

    fn ours(&self, archive: &str, task: &str) -> impl Fn() -> Sample {
        self.script(format!("sidefs run --archives {}#venv -- {task}", self.inputs.store.url(archive)))
    }
}

pub fn job(inputs: &Inputs) {
    let bench = Bench::new(inputs);
    let ours = |archive| bench.ours(archive, JOB);
    let [pipe, tgz, zip, indexed, profiled, profiled_zip] = medians(
        rounds(),
        [
            &bench.pipe("igzip", JOB),
            &ours("env.tgz"),
            &ours("env.zip"),
            &ours("env.tgz.sidefs"),
            &ours("job-env.tgz.sidefs"),
            &ours("job-env.zip.sidefs"),
        ],
    );
    let zip_url = inputs.store.url("env.zip");
    let mounted = format!("curl -sfO {zip_url}; fuse-zip -r env.zip venv; trap 'fusermount3 -uz venv' EXIT; {JOB}");
    let [gzip, fuse_zip] = medians(rounds().div_ceil(2), [&bench.pipe("gzip", JOB), &bench.script(mounted)]);
    chart::draw("cold-env.svg", "From an empty cache to a finished import of numpy and pandas", || {
        print_peer("Cold ENV to JOB done: `curl`, `igzip` and `tar` in a pipe", pipe);
        print_ratio("sidefs, tgz", tgz, pipe, Target::Faster(2.0));
        print_ratio("sidefs, zip", zip, pipe, Target::Faster(2.2));
        print_ratio("sidefs, indexed tgz", indexed, pipe, Target::Faster(2.0));
        print_ratio("sidefs, profiled tgz", profiled, pipe, Target::Faster(3.0));
        print_ratio("sidefs, profiled zip", profiled_zip, pipe, Target::Faster(3.0));
        print_peer("`curl`, `gzip` and `tar` in a pipe, as YARN unpacks", gzip);
        print_peer("`curl`, then `fuse-zip`", fuse_zip);
    });
    print_memory(&bench.node, 300.0);
    let other = |archive| bench.ours(archive, OTHER_JOB);
    let [without, with] = medians(2 * rounds(), [&other("env.tgz.sidefs"), &other("job-env.tgz.sidefs")]);
    print_peer("Cold ENV to another task done: sidefs, indexed tgz", without);
    print_ratio("sidefs, with JOB's profile", with, without, Target::Within(1.05));
}

pub fn interpreter(inputs: &Inputs) {
    let bench = Bench::new(inputs);
    let [pipe] = medians(rounds(), [&bench.pipe("igzip", INTERPRETER)]);
    let formats =
        [("zip", "", "zip", 4.0), ("indexed tgz", "", "tgz.sidefs", 4.0), ("profiled tgz", "json-", "tgz.sidefs", 8.0)];
    print_peer("Cold ENV to `import json` done: `curl`, `igzip` and `tar` in a pipe", pipe);
    for (format, prefix, suffix, target) in formats {
        let [env, tenfold] = ["env", "env10"].map(|name| format!("{prefix}{name}.{suffix}"));
        let [env, tenfold] = medians(rounds(), [&bench.ours(&env, INTERPRETER), &bench.ours(&tenfold, INTERPRETER)]);
        print_ratio(&format!("sidefs, {format}"), env, pipe, Target::Faster(target));
        print_ratio("The same from an archive ten times the size, against that", tenfold, env, Target::Within(1.5));
    }
}

pub fn every_byte(inputs: &Inputs) {
    let bench = Bench::new(inputs);
    let ours = |archive| bench.ours(archive, EVERY_BYTE);
    let [pipe, tgz, zip, indexed] = medians(
        rounds(),
        [&bench.pipe("igzip", EVERY_BYTE), &ours("env.tgz"), &ours("env.zip"), &ours("env.tgz.sidefs")],
    );
    print_peer("Cold ENV to every byte read: `curl`, `igzip` and `tar` in a pipe", pipe);
    for (format, sample) in [("tgz", tgz), ("zip", zip), ("indexed tgz", indexed)] {
        print_ratio(&format!("sidefs, {format}"), sample, pipe, Target::Faster(1.2));
    }
}
