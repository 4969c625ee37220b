//! Many nodes and tasks against one origin, with and without a caching proxy.
//!
//! With `--nocapture` the runs print the figures of `docs/sizing.md`.

mod proxy;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::support::*;
use proxy::Proxy;

const NODES: u64 = 8;
const SLOTS: u64 = 5;
const TASKS: u64 = 400;
const RESOURCES: [&str; 3] = ["table", "tools.tgz", "data.zip"];
/// Several of the proxy's slices, and of a node's ranges.
const CONTENT_BYTES: usize = 16 << 20;

/// What the origin served.
struct Traffic {
    heads: u64,
    gets: u64,
    bytes: u64,
}

struct Cluster {
    nodes: Vec<Node>,
    origin: Origin,
    gets: Arc<AtomicU64>,
    /// Holds what the resources were made from.
    originals: Sandbox,
}

impl Cluster {
    fn around(origin: Origin) -> Self {
        let (originals, gets) = (Sandbox::new(), Arc::new(AtomicU64::new(0)));
        for (seed, name) in (0..).zip(["table", "tools/member", "data/member"]) {
            originals.write(name, random_bytes(CONTENT_BYTES, seed));
        }
        originals.sh("tar -cC tools . | gzip -1 > tools.tgz; cd data; zip -q1 ../data.zip member").ok();
        for name in RESOURCES {
            origin.put(name, std::fs::read(originals.path(name)).unwrap());
        }
        let counter = gets.clone();
        origin.intercept(move |request| {
            counter.fetch_add(request.is_get.into(), SeqCst);
            None
        });
        Self { nodes: (0..NODES).map(|_| Node::start()).collect(), origin, gets, originals }
    }

    fn size(&self) -> u64 {
        RESOURCES.iter().map(|name| self.origin.path(name).metadata().unwrap().len()).sum()
    }

    /// Runs a job on all nodes at once. Each task checks its own part of each resource; a node's tasks cover them all.
    fn run(&self, title: &str, resources: &str) -> Traffic {
        let totals = || (self.origin.requests(), self.gets.load(SeqCst), self.origin.bytes_sent());
        let (before, tasks) = (totals(), TASKS / NODES);
        let (part, originals) = ((CONTENT_BYTES as u64).div_ceil(tasks), self.originals.path(""));
        let task = format!(
            "for name in table tools/member data/member; do cmp -i $(($0 * {part})) -n {part} $name {}$name; done; echo ok",
            originals.display()
        );
        let job = format!("seq 0 {} | xargs -n 1 -P {SLOTS} sidefs run {resources} -- sh -ec '{task}'", tasks - 1);
        std::thread::scope(|scope| {
            for node in &self.nodes {
                scope.spawn(|| assert_eq!(node.sh(&job).ok().lines().count() as u64, tasks));
            }
        });
        let after = totals();
        let (gets, bytes) = (after.1 - before.1, after.2 - before.2);
        let (heads, copies) = (after.0 - before.0 - gets, bytes as f64 / self.size() as f64);
        println!("{title}: {heads} HEAD, {gets} GET, {bytes} bytes, {copies:.3} copies");
        Traffic { heads, gets, bytes }
    }

    /// Pins the resources, as a job's submitter does, and returns the option that names the manifest.
    fn submit(&self, root: &str) -> String {
        let manifest = self.nodes[0].sh(&format!("sidefs manifest {}", by_url(root))).ok();
        self.originals.write("job.json", manifest);
        format!("--manifest {}", self.originals.path("job.json").display())
    }
}

fn by_url(root: &str) -> String {
    format!("--files {root}table --archives {root}tools.tgz#tools,{root}data.zip#data")
}

#[test]
fn the_origin_sends_one_copy_to_each_node_and_nothing_the_next_day() {
    if !needs(&["zip"]) {
        return;
    }
    let cluster = Cluster::around(Origin::start());
    let root = cluster.origin.url("");
    let pinned = cluster.submit(&root);
    let first = cluster.run("First day", &pinned);
    assert_eq!(first.bytes, NODES * cluster.size());
    assert!(first.heads + first.gets < TASKS * RESOURCES.len() as u64, "requests must follow nodes, not tasks");

    cluster.nodes.iter().for_each(Node::restart);
    let next = cluster.run("Next day", &pinned);
    assert_eq!((next.heads, next.gets, next.bytes), (0, 0, 0));
    let unpinned = cluster.run("Next day, by URL", &by_url(&root));
    assert_eq!((unpinned.gets, unpinned.bytes), (0, 0));
    assert!(unpinned.heads <= TASKS * RESOURCES.len() as u64);
}

#[test]
fn behind_a_proxy_the_origin_sends_one_copy_in_all() {
    let origin = Origin::start();
    let Some(proxy) = Proxy::before(&origin).filter(|_| needs(&["zip"])) else { return };
    let cluster = Cluster::around(origin);
    let pinned = cluster.submit(&proxy.url(""));
    let first = cluster.run("First day, by proxy", &pinned);
    assert!((cluster.size()..cluster.size() * 11 / 10).contains(&first.bytes));
}

#[test]
fn behind_a_proxy_an_overwritten_source_gives_the_pinned_bytes_or_an_error() {
    let origin = Origin::start();
    let Some(proxy) = Proxy::before(&origin) else { return };
    let (node, old, new) = (Node::start(), random_bytes(CONTENT_BYTES, 1), random_bytes(CONTENT_BYTES, 2));
    // The proxy has either the first slice of the old version, or all of it.
    for (name, cached) in [("partly", 1), ("wholly", CONTENT_BYTES)] {
        origin.put(name, &old);
        let files = format!("--files {}#f", proxy.url(name));
        let other = Node::start();
        other.sh(&format!("sidefs run --fetch demand {files} -- head -c {cached} f > /dev/null")).ok();
        node.sh(&format!("sidefs manifest {files} > old.json")).ok();
        let file = File::open(node.create(&format!("--fetch demand {files}")).join("f")).unwrap();
        let read = |offset: usize| {
            let mut page = [0; 4096];
            file.read_exact_at(&mut page, offset as u64).map(|()| assert!(page == old[offset..][..4096]))
        };
        read(0).unwrap();

        origin.put(name, &new);
        for offset in [2 << 20, CONTENT_BYTES - 4096] {
            read(offset).unwrap_err();
        }
        read(0).unwrap();
        assert!(std::fs::read(node.create(&files).join("f")).unwrap() == new);
        Node::start()
            .sh(&format!("sidefs run --manifest {} -- true", node.path("old.json").display()))
            .fails(&["the source changed"]);
    }
}

#[test]
fn a_blend_that_reaches_the_proxy_reaches_no_reader() {
    let origin = Arc::new(Origin::start());
    let Some(proxy) = Proxy::before(&origin) else { return };
    let (node, new) = (Node::start(), random_bytes(1 << 20, 2));
    origin.put("f", random_bytes(1 << 20, 1));
    let files = format!("--files {}", proxy.url("f"));
    let (writer, content) = (Arc::downgrade(&origin), new.clone());
    origin.intercept(move |request| {
        let (writer, content) = (writer.upgrade()?, content.clone());
        request.is_get.then(|| Trouble::Halfway(Box::new(move || drop(writer.put("f", content)))))
    });
    assert_eq!(errno(std::fs::read(node.create(&files).join("f"))), libc::ESTALE);
    origin.behave();
    assert!(std::fs::read(node.create(&files).join("f")).unwrap() == new);
}

#[test]
fn the_proxy_keeps_nothing_whose_versions_it_cannot_tell_apart() {
    for quirks in [Quirks { no_etag: true, ..Quirks::default() }, Quirks { weak_etag: true, ..Quirks::default() }] {
        let origin = Origin::with(quirks);
        let Some(proxy) = Proxy::before(&origin) else { return };
        origin.put("f", "content");
        for _ in 0..2 {
            assert_eq!(Node::start().sh(&format!("sidefs run --files {} -- cat f", proxy.url("f"))).ok(), "content");
        }
        assert_eq!(origin.bytes_sent(), 2 * "content".len() as u64);
    }
}

#[test]
fn the_proxy_gives_nobody_a_response_to_anothers_credentials() {
    let origin = Origin::start();
    let Some(proxy) = Proxy::before(&origin).filter(|_| needs(&["curl"])) else { return };
    origin.put("f", "secret");
    // HEAD is open to all, so that only the rule about credentials keeps the content out of the cache.
    origin.intercept(|request| {
        let has = |name: &str, value: &str| request.headers.get(name).is_some_and(|actual| actual == value);
        let allowed = has("authorization", "Basic YWxpY2U6cHc=") // alice:pw
            || has("cookie", "user=alice")
            || request.target.ends_with("?signature=alice");
        (request.is_get && !allowed).then_some(Trouble::Status(403))
    });
    let (node, url) = (Node::start(), proxy.url("f"));
    let ways = [
        format!("sidefs run --files {} -- cat f", url.replace("//", "//USER:pw@")),
        format!("sidefs run --files '{url}?signature=USER' -- cat f"),
        format!("curl -fsS --cookie user=USER {url}"),
    ];
    for way in ways {
        assert_eq!(node.sh(&way.replace("USER", "alice")).ok(), "secret");
        node.sh(&way.replace("USER", "bob")).fails(&["403"]);
        node.sh(&format!("sidefs run --files {url} -- cat f")).fails(&["403"]);
    }
}
