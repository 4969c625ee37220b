//! When sidefs or the NodeManager is away.

use std::cell::RefCell;
use std::process::Child;

use rustix::process::Signal;

use super::cluster::{Cluster, JOB_USER};
use super::master::Resource;
use super::on_cluster;
use super::task::Task;
use crate::support::{Run, signal};

const DOWN: &str = "sidefs is down, so YARN localizes";

/// Between `fail` and `mend` YARN must serve a container, and afterwards sidefs again.
#[track_caller]
fn falls_back(cluster: &Cluster, fail: impl FnOnce(), mend: impl FnOnce()) {
    let file = Resource::file("f", &cluster.put("/outage/f", "text"));
    let (task, application) = (Task::new(cluster, "cat f; readlink f", &[file]), cluster.master.submit(JOB_USER));
    cluster.wait_for_log(DOWN, fail);
    let during = task.run(&application);
    cluster.wait_for_log("sidefs is ready", mend);
    let after = task.run(&application);
    assert!(during.starts_with("text/") && during.contains("/local/filecache/"), "{during}");
    assert!(after.starts_with("text/") && after.contains("/mnt/files/public/"), "{after}");
}

#[test]
fn yarn_localizes_while_sidefs_is_down() {
    on_cluster(|cluster| {
        let node = &cluster.node;
        let supervisor = || node.status()["supervisor_pid"].as_i64().unwrap();
        falls_back(cluster, || drop(node.sh("sidefs unmount mnt").ok()), || node.mount());
        // Its mounts stay, dead.
        falls_back(cluster, || signal(supervisor(), Signal::KILL), || node.mount());
        for pid in [supervisor(), node.server_pid()] {
            falls_back(cluster, || signal(pid, Signal::STOP), || signal(pid, Signal::CONT));
        }
        let last = node.create("");
        let drain = RefCell::new(None::<Child>);
        let mend = || {
            node.remove(&last);
            assert!(drain.take().unwrap().wait().unwrap().success());
            node.mount();
        };
        falls_back(cluster, || drop(drain.replace(node.sh("sidefs unmount mnt --drain").spawn().ok())), mend);
    });
}

#[test]
fn containers_keep_their_resources_through_a_restart_of_the_node_manager() {
    on_cluster(|cluster| {
        let own = Resource { visibility: "APPLICATION", ..Resource::file("own", &cluster.put("/restart/own", "own")) };
        let served = [own, Resource::file("f", &cluster.put("/restart/served.txt", "served"))];
        let application = cluster.master.submit(JOB_USER);
        let [lasting, brief] = [(); 2].map(|()| Task::new(cluster, "pause; cat own f", &served));
        let containers = [&lasting, &brief].map(|task| task.run_until_paused(&application));

        cluster.kill_node_manager();
        brief.resume();
        cluster.wait_until("the brief one is released", || cluster.node.containers().len() == 1);
        cluster.wait_for_log(&format!("{} transitioned from SCHEDULED to RUNNING", containers[0].id), || {
            cluster.start_node_manager();
        });
        lasting.resume();
        containers.iter().for_each(|container| container.exits(0, &[]));
        assert_eq!([lasting.output(), brief.output()], ["ownserved"; 2]);
        assert!(!cluster.localized_by_yarn().contains("served.txt"));
        cluster.master.finish_all();
        cluster.wait_until("the application's resource is deleted", || cluster.node.resources().len() == 1);
    });
}

#[test]
fn a_listener_that_cannot_start_leaves_the_node_manager_working() {
    on_cluster(|cluster| {
        let restart_with = |interval: &str| {
            cluster.kill_node_manager();
            let edit = format!("sed -i -E 's|(check-interval</name><value>)[^<]*|\\1{interval}|' conf/yarn-site.xml");
            cluster.node.sh(&edit).ok();
            cluster.start_node_manager();
        };
        cluster.wait_for_log("The sidefs listener cannot start", || restart_with("often"));
        let file = Resource::file("f", &cluster.put("/unstarted/f", "text"));
        let output = Task::new(cluster, "cat f; readlink f", &[file]).run(&cluster.master.submit(JOB_USER));
        cluster.master.finish_all();
        restart_with("1s");
        assert!(output.starts_with("text/") && output.contains("/local/filecache/"), "{output}");
    });
}

#[test]
fn yarn_localizes_what_is_under_a_mount_table() {
    on_cluster(|cluster| {
        let restart_after = |edit: &str| {
            cluster.kill_node_manager();
            cluster.node.sh(edit).ok();
            cluster.start_node_manager();
        };
        let table = [
            ("fs.hdfs.impl", "org.apache.hadoop.hdfs.ViewDistributedFileSystem"),
            ("fs.viewfs.mounttable.mini.linkFallback", "hdfs://mini/"),
        ];
        let table =
            table.map(|(name, value)| format!("<property><name>{name}</name><value>{value}</value></property>"));
        restart_after(&format!("sed -i.plain 's|</configuration>|{}&|' conf/yarn-site.xml", table.concat()));
        let mounted = Resource::file("f", &cluster.put("/mounted/f", "text"));
        let address = cluster.hdfs.run(&["setting", "dfs.namenode.rpc-address.mini.nn1"]);
        let plain = Resource::file("g", &format!("hdfs://{address}/mounted/f"));
        let output =
            Task::new(cluster, "cat f g; readlink f g", &[mounted, plain]).run(&cluster.master.submit(JOB_USER));
        cluster.master.finish_all();
        restart_after("mv conf/yarn-site.xml.plain conf/yarn-site.xml");
        let (f, g) = output.split_once('\n').unwrap();
        assert!(f.starts_with("texttext/") && f.contains("/local/filecache/") && g.contains("/mnt/files/"), "{output}");
    });
}
