//! The listener in `integrations/yarn`, and the wrappers in its guide, on a real cluster.

mod cluster;
mod containers;
#[allow(dead_code, reason = "shared with the tests of sources")]
#[path = "../../sources/hadoop_cluster.rs"]
mod hadoop_cluster;
mod jobs;
mod kerberos;
mod master;
mod outages;
mod task;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::cluster::{Cluster, JOB_USER};
use self::master::Resource;
use self::task::Task;
use crate::support::{Run, Sandbox, needs, needs_root, skip};

/// False, after saying so, if the test must be skipped.
fn is_wanted() -> bool {
    let wanted = std::env::var_os("SIDEFS_TEST_ALL").is_some_and(|all| all == "1");
    if !wanted {
        skip("it is slow; run `scripts/install-yarn`, then set `SIDEFS_TEST_ALL=1`");
    }
    wanted && needs_root()
}

/// Runs `test` alone on a cluster with an empty cache. Tests that wait for their turn keep the cluster up.
fn on_cluster(test: impl FnOnce(&Cluster)) {
    static SHARED: Mutex<Weak<Mutex<Cluster>>> = Mutex::new(Weak::new());
    if !is_wanted() {
        return;
    }
    let cluster = {
        let mut shared = SHARED.lock();
        let cluster =
            shared.upgrade().unwrap_or_else(|| Arc::new(Mutex::new(Cluster::start(hadoop_cluster::Hadoop::own))));
        *shared = Arc::downgrade(&cluster);
        cluster
    };
    let cluster = cluster.lock();
    let _inside = cluster.enter();
    cluster.reset();
    test(&cluster);
}

#[test]
fn the_listener_builds_for_java_8_without_a_warning() {
    let Some(class_path) = hadoop_cluster::class_path().filter(|_| needs(&["javac", "jar", "od"])) else { return };
    // A class's eighth byte is its version, which is 52 for Java 8.
    let script = format!(
        "'{}/integrations/yarn/build-jar' listener.jar '{}' 2>&1; jar --extract --file listener.jar
        for class in sidefs/yarn/*.class; do od -An -tu1 -j7 -N1 $class; done | sort -u",
        env!("CARGO_MANIFEST_DIR"),
        class_path.trim()
    );
    assert_eq!(Sandbox::new().sh(&script).ok().trim(), "52");
}

#[test]
fn a_node_manager_on_java_8_runs_the_listener() {
    on_cluster(|cluster| {
        cluster.kill_node_manager();
        cluster.wait_for_log("openjdk version \"1.8.", || cluster.start_node_manager_on_java_8());
        let own = Resource { visibility: "APPLICATION", ..Resource::file("f", &cluster.put("/java-8/a b", "text")) };
        let output = Task::new(cluster, "cat f; readlink f", &[own]).run(&cluster.master.submit(JOB_USER));
        cluster.master.finish_all();
        cluster.wait_until("the application's resource is deleted", || cluster.node.resources().is_empty());
        cluster.kill_node_manager();
        cluster.start_node_manager();
        assert!(output.starts_with("text/") && output.contains("/mnt/files/apps/"), "{output}");
    });
}
