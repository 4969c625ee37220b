//! sidefs beside its peers, in turn, on a shaped loopback link. Run it through `scripts/bench`.
//!
//! Arguments choose sections by name, and `wide` stands for all the sections of that module. Each section builds the
//! inputs that it lacks. These variables change a run:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `ROUNDS` | How many runs each median is taken of; 5 by default |
//! | `SIDEFS_BENCH_BINARY` | A sidefs to measure instead of the one that was built |
//! | `SIDEFS_BENCH_CONFIG` | Lines to add to each node's config |
//! | `SIDEFS_BENCH_ONLY_TARGETS` | If set, the peers that no target names are left out |
//! | `SIDEFS_BENCH_INPUTS` | Where the inputs are kept |
//! | `PEER_LIMIT` | After how many seconds a peer in a `wide` section is stopped |
#![allow(clippy::unwrap_used)]

mod chart;
mod cold;
mod cold_node;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/emulators.rs"]
mod emulators;
mod environment;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/hadoop_cluster.rs"]
mod hadoop_cluster;
mod hub;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/hub_mock.rs"]
mod hub_mock;
mod inputs;
mod jobs;
mod kills;
mod links;
mod measure;
mod neighbours;
mod node;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/oci_registry.rs"]
mod oci_registry;
mod relay;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/s3_server.rs"]
mod s3_server;
mod settings;
mod sources;
mod spark;
mod stores;
#[path = "../../tests/support/mod.rs"]
mod support;
mod warm;
mod wide;
mod yarn;

use inputs::Inputs;

const JOB: &str = "venv/bin/python -c 'import numpy, pandas'";
const BIG_BYTES: u64 = 1 << 30;

/// Its name, the inputs that it needs, and the function that measures and prints its rows.
type Section = (&'static str, &'static str, fn(&Inputs));

const SECTIONS: &[Section] = &[
    ("cold-env", "env.{tgz,zip,tgz.sidefs} job-env.{tgz,zip}.sidefs", environment::job),
    ("cold-programs", "env.{tgz,zip} {sklearn,scipy,arrow}-env.{tgz,zip}.sidefs", environment::other_programs),
    ("cold-start", "env.{tgz,zip} {,json-}env.tgz.sidefs", environment::interpreter),
    ("cold-tenfold", "env{,10}.{tgz,zip} {,json-}env{,10}.tgz.sidefs", environment::tenfold),
    ("cold-all", "env.{tgz,zip,tgz.sidefs}", environment::every_byte),
    ("cold-file", "big", cold::whole_file),
    ("link-wide", "big env.zip", links::wide),
    ("link-near", "big env.zip", links::near),
    ("cold-seek", "big", cold::seek_in_file),
    ("cold-member", "big model.{tgz,zip,tgz.sidefs}", cold::seek_in_member),
    ("crowd", "env.zip", cold::crowd),
    ("spark", "trees/spark", spark::start),
    ("warm-env", "env.{tgz,zip}", warm::environment),
    ("warm-file", "big", warm::whole_file),
    ("warm-rootless", "env.{tgz,zip} big", warm::rootless),
    ("jobs", "env.{tgz,zip}", jobs::together),
    ("neighbours", "env.{tgz,zip} trees/{env,entries}", neighbours::cached_reads),
    ("start", "", node::start),
    ("scratch", "", node::scratch),
    ("scratch-loop", "", node::scratch_loop),
    ("evict", "env.tgz", node::evict),
    ("kills", "env.zip", kills::pauses),
    ("hdfs", "big", sources::hdfs_file),
    ("hdfs-env", "env.tgz", sources::hdfs_environment),
    ("s3", "big", sources::s3_file),
    ("s3-prefix", "trees/entries", sources::s3_prefix),
    ("gcs", "big", stores::google),
    ("azure", "big", stores::azure),
    ("registry", "big", stores::registry),
    ("hub-file", "big", stores::hub),
    ("hub", "trees/hub-model", hub::model),
    ("yarn", "env.tgz", yarn::first_line),
];

/// Lets `work` start rootless nodes. It gets a thread, so that later sections keep the machine's own mounts.
fn without_passthrough(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            support::private_mounts_with_fuse();
            work();
        });
    });
}

fn main() {
    let directory = std::env::var_os("SIDEFS_BENCH_INPUTS").expect("run this through `scripts/bench`");
    let inputs = Inputs::new(std::path::absolute(directory).unwrap());
    let mut sections = [SECTIONS, wide::SECTIONS].concat();
    let mut wanted: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if wanted.extract_if(.., |name| name == "wide").count() > 0 {
        wanted.extend(wide::SECTIONS.iter().map(|(name, ..)| (*name).to_owned()));
    }
    let names: Vec<&str> = sections.iter().map(|(name, ..)| *name).collect();
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the sections are {names:?}");
    sections.retain(|(name, ..)| wanted.is_empty() || wanted.iter().any(|it| it == name));
    sections.iter().for_each(|(_, needed, _)| inputs.require(needed));
    measure::print_header();
    sections.iter().for_each(|(.., run)| run(&inputs));
}
