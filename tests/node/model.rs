//! The node against a simple model of containers, references, eviction and restarts; and against a source that fails
//! its Nth call.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::process::Signal;

use crate::support::*;

const FILE_BYTES: usize = 64 << 10;
/// The target size holds this many files.
const CAPACITY: usize = 3;

/// A source and its version.
type Key = (usize, u64);

#[derive(Default)]
struct Model {
    versions: [u64; 6],
    containers: BTreeMap<String, Key>,
    /// Cached resources; the idle ones among them are in order of release.
    cached: Vec<Key>,
    fetches: u64,
}

impl Model {
    fn references(&self, key: &Key) -> usize {
        self.containers.values().filter(|held| *held == key).count()
    }

    fn create(&mut self, id: &str, source: usize) {
        let key = (source, self.versions[source]);
        if !self.cached.contains(&key) {
            self.cached.push(key);
            self.fetches += 1;
        }
        self.containers.insert(id.to_owned(), key);
        self.evict_down_to(CAPACITY);
    }

    fn remove(&mut self, id: &str) {
        let key = self.containers.remove(id).unwrap();
        self.cached.retain(|other| *other != key);
        self.cached.push(key);
        self.evict_down_to(CAPACITY);
    }

    fn evict_down_to(&mut self, count: usize) {
        while let Some(oldest) =
            self.cached.iter().position(|key| self.references(key) == 0).filter(|_| self.cached.len() > count)
        {
            self.cached.remove(oldest);
        }
    }
}

fn content((source, version): Key) -> Vec<u8> {
    random_bytes(FILE_BYTES, source as u64 * 1000 + version)
}

#[test]
fn random_histories_match_the_model() {
    for seed in 0..3 {
        let node = Node::with_config(&format!("target_size = {}", CAPACITY * FILE_BYTES + FILE_BYTES / 2));
        let (origin, mut model, mut random) = (Origin::start(), Model::default(), fastrand::Rng::with_seed(seed));
        (0..6).for_each(|source| drop(origin.put(&format!("s{source}"), content((source, 0)))));
        for step in 0..60 {
            let (source, some_container) = (random.usize(..6), random.choice(model.containers.keys()).cloned());
            match (random.u8(..20), some_container) {
                (0..8, Some(id)) => {
                    node.sidefs(["container", "remove", &id]).ok();
                    model.remove(&id);
                }
                (8 | 9, _) => {
                    model.versions[source] += 1;
                    origin.put(&format!("s{source}"), content((source, model.versions[source])));
                }
                (10, _) => signal(node.server_pid(), Signal::KILL),
                (11, _) => drop(node.sh("sidefs reload").ok()),
                (12, _) => {
                    signal(node.status()["supervisor_pid"].as_i64().unwrap(), Signal::TERM);
                    eventually("the node stops", || !node.path("mnt/.lock").exists());
                    node.mount();
                }
                (13, _) => {
                    node.sh("sidefs cache clean").ok();
                    model.evict_down_to(0);
                }
                _ => {
                    node.create(&format!("c{step} --fetch eager --files {}#f", origin.url(&format!("s{source}"))));
                    model.create(&format!("c{step}"), source);
                }
            }
            let describe = |it: &serde_json::Value| {
                (it["uri"].as_str().unwrap().to_owned(), it["references"].as_u64().unwrap() as usize)
            };
            let mut actual: Vec<_> = node.resources().iter().map(describe).collect();
            let mut expected: Vec<_> =
                model.cached.iter().map(|key| (origin.url(&format!("s{}", key.0)), model.references(key))).collect();
            actual.sort();
            expected.sort();
            assert_eq!(
                (actual, origin.bytes_sent()),
                (expected, model.fetches * FILE_BYTES as u64),
                "seed {seed}, step {step}"
            );
            for (id, key) in &model.containers {
                assert!(
                    fs::read(node.path(&format!("mnt/containers/{id}/f"))).unwrap() == content(*key),
                    "seed {seed}, step {step}"
                );
            }
        }
    }
}

#[test]
fn whichever_call_to_the_source_fails_the_bytes_are_right() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin, data) = (Node::start(), Origin::start(), random_bytes(1_300_000, 1));
    node.write("data", &data);
    node.sh(&format!("cp data {0}; tar czf {0}/t.tgz data; zip {0}/z.zip data", origin.path("").display())).ok();
    let troubles: [fn() -> Trouble; 3] = [|| Trouble::Status(503), || Trouble::CutAfter(1000), || Trouble::Status(403)];
    for (option, name, path) in
        [("files", "data", "e"), ("archives", "t.tgz", "e/data"), ("archives", "z.zip", "e/data")]
    {
        for trouble in troubles {
            for nth in 0.. {
                let (calls, before) = (AtomicU64::new(0), origin.requests());
                origin.intercept(move |_| (calls.fetch_add(1, SeqCst) == nth).then(trouble));
                let create =
                    format!("sidefs container create c --visibility private --{option} {}#e", origin.url(name));
                let read = || fs::read(node.path("mnt/containers/c").join(path));
                node.sh(&create).ok();
                // A refusal is not retried, but it is not remembered either.
                let bytes = read().or_else(|error| {
                    assert!(
                        matches!(trouble(), Trouble::Status(403)) && error.raw_os_error() == Some(libc::EACCES),
                        "{name}, call {nth}: {error}"
                    );
                    read()
                });
                assert!(bytes.unwrap() == data, "{name}, call {nth}");
                node.sh("sidefs container remove c; sidefs cache clean").ok();
                if origin.requests() - before <= nth {
                    assert!(nth >= 3);
                    break;
                }
            }
        }
    }
}
