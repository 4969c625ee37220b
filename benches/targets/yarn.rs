//! A real NodeManager, from a container's start request to its first line of Python.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/integrations/yarn/cluster.rs"]
mod cluster;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/integrations/yarn/master.rs"]
mod master;

use std::cell::Cell;

use self::cluster::{Cluster, JOB_USER};
use self::master::{Launch, Resource};
use crate::measure::*;
use crate::settings::{measures_defaults, rounds};
use crate::{Inputs, hadoop_cluster};

pub fn first_line(inputs: &Inputs) {
    if !measures_defaults() {
        return print_row("YARN", None, "skipped: its cluster runs only the built sidefs, with its own config", None);
    }
    let cluster = Cluster::start(hadoop_cluster::Hadoop::for_benchmark);
    let _inside = cluster.enter();
    // Without its native library Hadoop starts `chmod` for each file, and that is all that a timing would show.
    // Hadoop logs these words once it has set that library up.
    cluster.kill_node_manager();
    cluster.wait_for_log("Initialized cache for IDs", || cluster.start_node_manager_on_java_8());
    let environment = [Resource::archive("venv", &cluster.upload(&inputs.directory.join("env.tgz"), "/env.tgz"))];
    let (application, stamp) = (cluster.master.submit(JOB_USER), cluster.node_manager_path("first-line"));
    let python = format!("venv/bin/python -c 'import time; print(time.time())' > {}", stamp.display());
    let ours = Launch::new(&python, &environment);
    let theirs = ours.clone().without_sidefs();

    let warm = |launch: &Launch| {
        settle();
        let container = application.start(launch);
        container.exits(0, &[]);
        let reached: f64 = std::fs::read_to_string(&stamp).unwrap().trim().parse().unwrap();
        Sample { seconds: reached - container.requested_ms as f64 / 1000.0, traffic: None }
    };
    let version = Cell::new(0u32);
    let new_version = || {
        // Neither cache has a source with another time.
        version.set(version.get() + 1);
        cluster.hdfs.run(&["touch", "/env.tgz", &format!("{}000", version.get())]);
    };
    let cold = |launch: &Launch| {
        new_version();
        warm(launch)
    };
    let [cold_ours, cold_yarn] = medians(rounds().div_ceil(2), [&|| cold(&ours), &|| cold(&theirs)]);
    // The latest version is one that only YARN has met.
    warm(&ours);
    let [warm_yarn, warm_ours] = medians(3 * rounds(), [&|| warm(&theirs), &|| warm(&ours)]);

    print_peer(
        "Cold ENV, from a container's start request to Python's first line: YARN 3.4, with its native library",
        cold_yarn,
    );
    print_ratio("sidefs", cold_ours, cold_yarn, Target::Faster(2.5));
    print_peer("Warm: YARN, whose launch script lists ENV with `find -L`", warm_yarn);
    print_ratio("sidefs", warm_ours, warm_yarn, Target::Within(1.0));
}
