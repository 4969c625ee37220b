//! What the released build stored: a cache directory, kept outputs, a manifest and indexes.
//!
//! `tests/formats/make-released` wrote them, and says what each is.

use std::ops::Deref;

use nix::sched::{CloneFlags, unshare};
use serde_json::Value;

use crate::support::*;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/released-0.1.0.tar.xz");
const PORTS: &str = "/proc/sys/net/ipv4/ip_local_port_range";
const TREES: [&str; 3] = ["a.tgz", "a.zip", "indexed.tgz.sidefs"];

/// A node of this build on the released build's cache directory, with the sources where they were then.
struct Upgraded {
    node: Node,
    origin: Origin,
}

impl Deref for Upgraded {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Upgraded {
    fn start() -> Option<Self> {
        if !needs_root() || !needs(&["ip", "xz"]) {
            return None;
        }
        // The records name a port and a directory, so this thread needs a network and mounts of its own.
        private_mounts_with_fuse();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let sandbox = Sandbox::new();
        sandbox.sh(&format!("tar -xf '{STORED}'; mount -o loop,ro disk.img /mnt; ip link set lo up")).ok();
        // An origin takes any free port, so it is left only one.
        let usual_ports = std::fs::read(PORTS).unwrap();
        std::fs::write(PORTS, "8000 8000").unwrap();
        let origin = Origin::serving(&sandbox.path("origin"), Quirks::default());
        std::fs::write(PORTS, usual_ports).unwrap();
        Some(Self { node: Node::start_in(sandbox, ""), origin })
    }

    /// What the released build listed in its cache.
    fn cached_then(&self) -> Vec<Value> {
        serde_json::from_slice(&std::fs::read(self.path("cached.json")).unwrap()).unwrap()
    }

    /// The options that declare every kind of resource, from `whole` or `partial`.
    fn options(&self, state: &str) -> String {
        let url = |name| self.origin.url(&format!("{state}/{name}"));
        format!("--files {},file:///mnt/{state}#directory --archives {}", url("file"), TREES.map(url).join(","))
    }

    /// Compares every byte, name and link of the file and of `trees` with what they were made from.
    #[track_caller]
    fn reads_everything(&self, options: &str, trees: &[&str]) {
        let task = "cmp file $HOME/tree/large; for tree; do diff -r --no-dereference $tree/ $HOME/tree; done";
        self.sh(&format!("sidefs run {options} -- sh -ec '{task}' sh {}", trees.join(" "))).ok();
    }

    /// From all sources, the directories among them.
    fn fetched_bytes(&self) -> u64 {
        let metrics = self.sidefs(["metrics"]).ok();
        let counts = metrics.lines().filter(|line| line.starts_with("sidefs_fetched_bytes_total"));
        counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

#[test]
fn every_resource_of_its_cache_is_listed_as_it_was() {
    let Some(node) = Upgraded::start() else { return };
    let describe = |resources: Vec<Value>| {
        let keys = ["id", "uri", "type", "visibility", "user", "size", "sha256", "state", "fetched_bytes"];
        let mut rows: Vec<_> = resources.iter().map(|resource| keys.map(|key| resource[key].to_string())).collect();
        rows.sort();
        rows
    };
    assert_eq!(node.cached_then().len(), 12);
    assert_eq!(describe(node.resources()), describe(node.cached_then()));
    node.sh("sidefs cache verify").ok();
    assert_eq!(describe(node.resources()), describe(node.cached_then()));
    assert_eq!(node.origin.requests(), 0);
}

#[test]
fn its_complete_resources_are_read_with_no_fetch() {
    let Some(node) = Upgraded::start() else { return };
    node.reads_everything(&node.options("whole"), &[&TREES[..], &["directory"]].concat());
    let private = format!("sidefs run --visibility private --files {} -- cat file", node.origin.url("whole/file"));
    node.sh_as(User::ALICE, &format!("{private} | cmp - ../tree/large")).ok();
    assert_eq!((node.origin.bytes_sent(), node.fetched_bytes()), (0, 0));
    assert_eq!(node.resources().len(), node.cached_then().len());
}

#[test]
fn its_partial_resources_fetch_only_what_they_lack() {
    let Some(node) = Upgraded::start() else { return };
    let options = node.options("partial");
    let task = "head -qc 6 file {directory,a.zip,indexed.tgz.sidefs}/dir/small";
    let read_before = node.sh(&format!("sidefs run --fetch demand {options} -- {task}")).ok();
    assert_eq!(read_before, "000000small\nsmall\nsmall");
    assert_eq!((node.origin.bytes_sent(), node.fetched_bytes()), (0, 0));

    node.reads_everything(&options, &[&TREES[..], &["directory"]].concat());
    node.sh(&format!("sidefs prefetch {options}")).ok();
    let lacking = |scheme: &str| -> u64 {
        let of_scheme = node.cached_then().into_iter().filter(|it| it["uri"].as_str().unwrap().starts_with(scheme));
        of_scheme.map(|it| it["size"].as_u64().unwrap() - it["fetched_bytes"].as_u64().unwrap()).sum()
    };
    assert_eq!(node.origin.bytes_sent(), lacking("http:"));
    assert_eq!(node.fetched_bytes(), lacking("http:") + lacking("file:"));
}

#[test]
fn its_manifest_finds_its_cache_and_also_works_on_an_empty_one() {
    let Some(node) = Upgraded::start() else { return };
    let job = || {
        node.reads_everything("--manifest job.json", &TREES);
        node.sh("sidefs run --manifest job.json -- cmp checked $HOME/tree/large").ok();
    };
    assert_eq!(node.origin.traffic(job), (0, 0));
    node.sh("sidefs cache clean").ok();
    assert_ne!(node.origin.traffic(job), (0, 0));
    node.origin.put("whole/a.zip", "another version");
    node.sh("sidefs cache clean; sidefs run --manifest job.json -- true").fails(&["a.zip", "the source changed"]);
}

#[test]
fn its_kept_outputs_are_collected_by_their_owner_alone() {
    let Some(node) = Upgraded::start() else { return };
    let containers = node.containers();
    assert_eq!(containers.len(), 2);
    for id in containers.iter().map(|container| container["id"].as_str().unwrap()) {
        let collect = format!("sidefs container remove {id} --output {id}");
        node.sh_as(User::BOB, &collect).fails(&[id]);
        let describe = "find * -printf '%p %y %m %u %l\n' | sort; cat latest";
        assert_eq!(
            node.sh_as(User::ALICE, &format!("{collect} > /dev/null; cd {id}; {describe}")).ok(),
            "latest l 777 daemon results/part\nresults d 755 daemon \nresults/part f 640 daemon \ndone"
        );
    }
    assert!(node.containers().is_empty());
    assert_eq!(node.origin.requests(), 0);
}

#[test]
fn a_spare_cache_that_it_left_is_merged_into_the_one_that_jobs_share() {
    let Some(node) = Upgraded::start() else { return };
    let script = format!(
        "sidefs unmount mnt; unset SIDEFS_MOUNT; export SIDEFS_CACHE_DIR=$PWD/own
        sidefs run --files file:///mnt/whole#other -- ls other/ > /dev/null; sidefs unmount $(node)
        mv cache own/spare-7
        sidefs run {} -- sh -ec 'cmp file $HOME/tree/large; for tree in {}; do diff -r --no-dereference $tree/ $HOME/tree; done'
        ls own; sidefs container list --json | grep -c '\"id\"'; sidefs cache list --json | grep -c '\"id\"'",
        node.options("whole"),
        TREES.join(" "),
    );
    assert_eq!(node.sh(&crate::mounting::with_personal_node(&script)).ok(), "v1\n2\n13");
    assert_eq!(node.origin.bytes_sent(), 0);
}
