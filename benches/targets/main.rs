//! sidefs beside its peers, in turn, on a shaped loopback link. Run it through `scripts/bench`, which makes the inputs.
//!
//! Arguments choose sections by name; `ROUNDS` sets how many runs each median is taken of. `wide` stands for all the
//! sections of that module, whose peers are stopped after `PEER_LIMIT` seconds.
#![allow(clippy::unwrap_used)]

mod chart;
mod cold;
mod environment;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/hadoop_cluster.rs"]
mod hadoop_cluster;
mod kills;
mod measure;
mod node;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/sources/s3_server.rs"]
mod s3_server;
mod sources;
#[path = "../../tests/support/mod.rs"]
mod support;
mod warm;
mod wide;
mod yarn;

use std::path::PathBuf;

use support::{Link, Origin, Quirks};

const JOB: &str = "venv/bin/python -c 'import numpy, pandas'";
const BIG_BYTES: u64 = 1 << 30;

pub struct Inputs {
    /// Holds what `scripts/build-bench-inputs` makes.
    directory: PathBuf,
    store: Origin,
}

type Section = fn(&Inputs);

fn main() {
    let directory = PathBuf::from(std::env::var_os("SIDEFS_BENCH_INPUTS").expect("run this through `scripts/bench`"));
    let store = Origin::serving(&directory, Quirks { link: Some(Link::STORE), ..Quirks::default() });
    let inputs = Inputs { directory, store };
    let sections: [(&str, Section); 15] = [
        ("cold-env", environment::job),
        ("cold-start", environment::interpreter),
        ("cold-all", environment::every_byte),
        ("cold-file", cold::whole_file),
        ("cold-seek", cold::seek),
        ("crowd", cold::crowd),
        ("warm-env", warm::environment),
        ("warm-file", warm::whole_file),
        ("start", node::start),
        ("scratch", node::scratch),
        ("evict", node::evict),
        ("kills", kills::pauses),
        ("hdfs", sources::hdfs),
        ("s3", sources::s3),
        ("yarn", yarn::first_line),
    ];
    let sections = [sections.as_slice(), wide::SECTIONS].concat();
    let mut wanted: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if wanted.extract_if(.., |name| name == "wide").count() > 0 {
        wanted.extend(wide::SECTIONS.iter().map(|(name, _)| (*name).to_owned()));
    }
    let names: Vec<&str> = sections.iter().map(|(name, _)| *name).collect();
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the sections are {names:?}");
    measure::print_header();
    for (_, section) in sections.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name)) {
        section(&inputs);
    }
}
