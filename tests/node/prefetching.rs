//! Prefetchers, and the fill that closes the window in which a task depends on its sources.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::support::*;

const MIB: usize = 1 << 20;
/// The size of a small file or member.
const SMALL: u64 = 1000;

/// The value of one series of the node's metrics, or zero if there is none.
fn metric(node: &Node, series: &str) -> u64 {
    let metrics = node.sh("sidefs metrics").ok();
    metrics.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap_or(0)
}

fn prefetched_and_used(node: &Node, prefetcher: &str, step: &str) -> (u64, u64) {
    let series = |name: &str| format!("sidefs_{name}_total{{prefetcher=\"{prefetcher}\",step=\"{step}\"}}");
    (metric(node, &series("prefetched_bytes")), metric(node, &series("prefetch_used_bytes")))
}

/// Runs `task` on a node that has only this prefetcher, and on one that has none. It is told which.
fn on_and_off(prefetcher: &str, task: impl Fn(&Node, &Origin, bool)) {
    task(&Node::with_config(&format!("prefetchers = ['{prefetcher}']")), &Origin::start(), true);
    let node = Node::with_config("prefetchers = []");
    task(&node, &Origin::start(), false);
    for step in ["fetch", "inflate", "memory"] {
        assert_eq!(prefetched_and_used(&node, prefetcher, step), (0, 0), "{step}");
    }
}

/// Makes `a.zip` of the members `000`, `001` and so on, each of [`SMALL`] bytes.
fn zip_members(node: &Node, count: u64) {
    (0..count).for_each(|number| drop(node.write(&format!("e/{number:03}"), random_text(SMALL as usize, number))));
    node.sh("cd e; zip -q ../a.zip *").ok();
}

#[test]
fn sequential_is_counted_and_can_be_switched_off() {
    let origin = Origin::start();
    let url = origin.put("f", random_bytes(24 * MIB, 1));
    let read = |config: &str| {
        let node = Node::with_config(config);
        let workdir = node.create(&format!("--fetch demand --files {url}"));
        let (_, bytes) =
            origin.traffic(|| drop(node.sh("dd if=f iflag=direct bs=1M count=8 | cksum").current_dir(&workdir).ok()));
        (prefetched_and_used(&node, "sequential", "fetch"), bytes)
    };
    let ((prefetched, used), _) = read("");
    assert!(used > MIB as u64 && used <= prefetched, "{used} of {prefetched}");
    let (counts, bytes) = read("prefetchers = []");
    assert!(counts == (0, 0) && bytes == 8 * MIB as u64, "{counts:?}, {bytes}");

    let sandbox = Sandbox::new();
    sandbox.write("config.toml", "prefetchers = ['sequental']");
    sandbox.sh("sidefs mount mnt --config config.toml").fails(&["sequental", "`sequential`"]);
}

#[test]
fn locality_is_counted_and_can_be_switched_off() {
    if !needs(&["zip"]) {
        return;
    }
    on_and_off("locality", |node, origin, is_on| {
        zip_members(node, 20);
        origin.copy(node, &["a.zip"]);
        let workdir = node.create(&format!("--fetch eager --archives {}#e", origin.url("a.zip")));
        let counts = || prefetched_and_used(node, "locality", "inflate");
        node.sh("cat e/010").current_dir(&workdir).ok();
        eventually("the neighbours are inflated", || !is_on || counts() == (19 * SMALL, 0));
        node.sh("cat e/003 e/015").current_dir(&workdir).ok();
        assert!(!is_on || counts() == (19 * SMALL, 2 * SMALL), "{:?}", counts());
    });
}

#[test]
fn a_profile_is_counted_and_can_be_switched_off() {
    if !needs(&["zip"]) {
        return;
    }
    on_and_off("profile", |node, origin, is_on| {
        zip_members(node, 20);
        node.sh("sidefs index a.zip --profile --name e -- cat e/017 e/003 e/011 e/008").ok();
        origin.copy(node, &["a.zip", "a.zip.sidefs"]);
        let workdir = node.create(&format!("--archives {}#e", origin.url("a.zip.sidefs")));
        let counts = || prefetched_and_used(node, "profile", "inflate");
        node.sh("cat e/017").current_dir(&workdir).ok();
        eventually("the rest of the profile is inflated", || !is_on || counts().0 >= 3 * SMALL);
        node.sh("cat e/003 e/011 e/000").current_dir(&workdir).ok();
        // Either the task or the prefetcher may have inflated the first member.
        let expected = [(3 * SMALL, 2 * SMALL), (4 * SMALL, 3 * SMALL)];
        assert!(!is_on || expected.contains(&counts()), "{:?}", counts());
    });
}

#[test]
fn entries_are_counted_and_can_be_switched_off() {
    on_and_off("entries", |node, origin, is_on| {
        let put = |number: u64| origin.put(&number.to_string(), random_bytes(SMALL as usize, number));
        let workdir = node.create(&format!("--files {}", (0..19).map(put).collect::<Vec<_>>().join(",")));
        let counts = || prefetched_and_used(node, "entries", "fetch");
        node.sh("cat 0 1 2").current_dir(&workdir).ok();
        eventually("the other files are fetched", || !is_on || counts() == (16 * SMALL, 0));
        node.sh("cat 7 18").current_dir(&workdir).ok();
        assert!(!is_on || counts() == (16 * SMALL, 2 * SMALL), "{:?}", counts());
        assert_eq!(origin.bytes_sent(), if is_on { 19 * SMALL } else { 5 * SMALL });
    });
}

#[test]
fn siblings_are_counted_and_can_be_switched_off() {
    if !needs(&["zip"]) {
        return;
    }
    on_and_off("siblings", |node, origin, is_on| {
        zip_members(node, 20);
        origin.copy(node, &["a.zip"]);
        let workdir = node.create(&format!("--archives {}#e", origin.url("a.zip")));
        let made_ready = || ["inflate", "memory"].map(|step| prefetched_and_used(node, "siblings", step).0);
        node.sh("cat e/003 e/011").current_dir(&workdir).ok();
        eventually("the other members are in memory", || !is_on || made_ready() == [18 * SMALL; 2]);
    });
}

#[test]
fn a_scan_is_counted_and_can_be_switched_off() {
    if !needs(&["zip"]) {
        return;
    }
    on_and_off("scan", |node, origin, is_on| {
        zip_members(node, 300);
        origin.copy(node, &["a.zip"]);
        let workdir = node.create(&format!("--archives {}#e", origin.url("a.zip")));
        let made_ready = || ["inflate", "memory"].map(|step| prefetched_and_used(node, "scan", step).0);
        node.sh("cat e/{000..255}").current_dir(&workdir).ok();
        eventually("the other members are in memory", || !is_on || made_ready() == [44 * SMALL; 2]);
        node.sh(&format!("diff -r e/ {}", node.path("e").display())).current_dir(&workdir).ok();
    });
}

#[test]
fn a_task_that_searches_its_class_path_finds_each_jars_directory_there() {
    if !needs(&["zip"]) {
        return;
    }
    on_and_off("class_path", |node, origin, is_on| {
        node.write("jar/large", random_bytes(3 * MIB, 1));
        node.write("jar/META-INF/MANIFEST.MF", "Manifest-Version: 1.0\n");
        node.sh("cd jar; touch $(seq -f a-class-with-a-long-name-%g 1500); zip -0q ../a.jar large a-*").ok();
        node.sh("cd jar; zip -q ../a.jar META-INF/*").ok();
        let jar = std::fs::read(node.path("a.jar")).unwrap();
        let urls: Vec<String> = (0..20).map(|number| origin.put(&format!("{number}.jar"), &jar)).collect();
        let workdir = node.create(&format!("--files {}", urls.join(",")));
        node.sh("tail -c 1 0.jar 1.jar").current_dir(&workdir).ok();

        let fetched = || node.entry(&workdir, "19.jar")["fetched_bytes"].as_u64().unwrap() as usize;
        if !is_on {
            return assert_eq!(fetched(), 0);
        }
        let directory = jar.windows(4).rposition(|bytes| bytes == b"PK\x03\x04").unwrap();
        assert!(jar.len() - directory > 100_000);
        let least = jar.len() - directory + 64 * 1024;
        eventually("the last jar's directory and manifest are fetched", || fetched() > least);
        assert!(fetched() < MIB / 2, "a jar that was not opened is not filled");
        let (_, used_before) = prefetched_and_used(node, "class_path", "fetch");
        node.sh("cksum 19.jar").current_dir(&workdir).ok();
        let (prefetched, used) = prefetched_and_used(node, "class_path", "fetch");
        assert!(used - used_before > least as u64 && used < prefetched, "{used} of {prefetched}");
    });
}

#[test]
fn the_fill_resumes_for_a_task_that_reads_only_what_the_kernel_has() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    node.write("e/lib/small", "small");
    node.write("e/data/large", random_bytes(4 * MIB, 1));
    node.sh("cd e; zip -qr ../a.zip .; cd ..; tar czf a.tgz -C e .; sidefs index a.tgz").ok();
    origin.copy(&node, &["a.zip", "a.tgz", "a.tgz.sidefs"]);
    for name in ["a.zip", "a.tgz.sidefs"] {
        let entry = format!("--archives {}#e", origin.url(name));
        node.sh(&format!("sidefs run --fetch demand {entry} -- cat e/lib/small")).ok();
        let workdir = node.create(&entry);
        let (_, bytes) = origin.traffic(|| drop(node.sh("ls -l; stat -L e; sleep 0.1").current_dir(&workdir).ok()));
        assert!(bytes == 0 && node.entry(&workdir, "e")["state"] == "partial");
        assert_eq!(node.sh("cat e/lib/small").current_dir(&workdir).ok(), "small");
        eventually("the rest follows", || node.entry(&workdir, "e")["state"] == "complete");
    }
}

#[test]
fn failed_work_for_a_resource_that_nobody_holds_comes_to_an_end() {
    let (node, origin, is_down) = (Node::start(), Origin::start(), Arc::new(AtomicBool::new(false)));
    let (url, down) = (origin.put("f", random_bytes(32 * MIB, 1)), is_down.clone());
    origin.intercept(move |request| {
        let start: usize =
            request.headers.get("range")?.trim_start_matches("bytes=").split('-').next()?.parse().ok()?;
        down.fetch_or(start >= 8 * MIB, SeqCst);
        (start >= 8 * MIB).then_some(Trouble::Status(500))
    });
    let workdir = node.create(&format!("--files {url}"));
    node.sh("head -c 1M f | cksum").current_dir(&workdir).ok();
    eventually("the fill fails", || is_down.load(SeqCst));
    node.remove(&workdir);
    eventually("the requests stop", || node.status()["fetches_in_flight"] == 0);
    assert_eq!(origin.traffic(|| std::thread::sleep(std::time::Duration::from_millis(300))), (0, 0));
}
