//! A worker is its user's code, and can harm only that user.

mod messages;
mod mock;
mod staging;

use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};

use self::mock::{Job, Mock};
use crate::support::*;

const LIAR: User = User::ALICE;
const NEIGHBOUR: User = User::BOB;
const MISFIT: &str = "does not fit its job";
/// What the mock says that every source holds.
const MADE_UP: &[u8] = b"forgery";

struct Scene {
    node: Node,
    origin: Origin,
    server: i64,
    rounds: Cell<u32>,
}

impl Scene {
    fn new(config: &str) -> Option<Self> {
        let node = needs_root().then(|| Node::with_config(config))?;
        node.sh("echo true > member; tar czf t.tgz member").ok();
        Some(Self { server: node.server_pid(), node, origin: Origin::start(), rounds: 0.into() })
    }

    /// A worker that tells `lie` about the jobs of one kind, and is plausible about the others.
    fn mock(&self, kind: &'static str, lie: impl Fn(&Job) + Send + 'static) -> Mock {
        Mock::start(&self.node, LIAR, move |job| if job.kind == kind { lie(&job) } else { play_along(&job) })
    }

    /// The liar's `script` must fail with `words`, and nothing else may come of it.
    #[track_caller]
    fn refuses(&self, script: &str, words: &str, kind: &'static str, lie: impl Fn(&Job) + Send + 'static) -> Outcome {
        let _mock = self.mock(kind, lie);
        let outcome = self.node.sh_as(LIAR, script).fails(&[words]);
        self.assert_unharmed();
        self.node.sh_as(LIAR, "sidefs cache clean").ok();
        outcome
    }

    /// The same server fetches and unpacks for the neighbour, and has never needed much memory.
    #[track_caller]
    fn assert_unharmed(&self) {
        let name = format!("{}.tgz", self.rounds.replace(self.rounds.get() + 1));
        let url = self.origin.put(&name, std::fs::read(self.node.path("t.tgz")).unwrap());
        let read = format!("timeout 60 sidefs run --archives {url}#t -- cat t/member");
        assert_eq!(self.node.sh_as(NEIGHBOUR, &read).ok(), "true");
        let peak_kib = shell(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", self.server)).ok();
        assert!(peak_kib.parse::<u64>().unwrap() < 150 << 10, "{peak_kib} KiB");
    }
}

fn descriptors_of(pid: i64) -> Vec<PathBuf> {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().flat_map(|entry| entry.path().read_link()).collect()
}

fn version(size: impl Into<Value>) -> Value {
    json!({"size": size.into(), "mtime": "2020-01-01T00:00:00Z", "whole_seconds": false})
}

fn probed(version: Value, listing: Value) -> Value {
    json!({"Probed": [{"version": version, "validated": true, "ranges": true, "listing": listing}, ""]})
}

fn piece(start: u64, end: u64) -> Value {
    json!({"range": {"start": start, "end": end}, "crc32": 0})
}

fn play_along(job: &Job) {
    match job.kind.as_str() {
        "Probe" => job.succeed(probed(version(MADE_UP.len()), Value::Null)),
        "Fetch" => {
            job.files[0].write_all_at(MADE_UP, 0).unwrap();
            job.report(json!({"Wrote": piece(0, MADE_UP.len() as u64)}));
            job.succeed(json!("Done"));
        }
        "Unpack" => hand_in(job, &table(IN_PACK, 0, "m", 1, Some(0..7))),
        _ => job.succeed(json!("Done")),
    }
}

/// Where a member's bytes are: in the source's own, or in the pack.
const IN_SOURCE: u8 = 1;
const IN_PACK: u8 = 2;

/// A member table with a root and a file of four bytes at `offset`. The root's one `name` leads to the node `target`,
/// and `span` is the part of the source that inflates to the pack.
fn table(storage: u8, offset: u64, name: &str, target: u32, span: Option<std::ops::Range<u64>>) -> Vec<u8> {
    let words = |numbers: &[u32]| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
    let longs = |numbers: &[u64]| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
    let node = |kind, storage, size, place, link| {
        [vec![kind, storage, 0], words(&[0, 0, 0, 1]), longs(&[size, place]), words(&[link])].concat()
    };
    let counts = [0, 0, 2, 1, name.len() as u32, 0, span.is_some().into()];
    let header = [b"table 4\n".to_vec(), words(&counts), longs(&[4]), vec![0; 14]].concat();
    let link = [words(&[0, target, 0]), vec![name.len() as u8], name.into()].concat();
    let span = span.map(|raw| [longs(&[raw.start, raw.end, 0, 4]), vec![0, 0, 0, 0, 1], longs(&[4, 0])].concat());
    let page =
        [header, node(1, 0, 0, 1 << 32, u32::MAX), node(2, storage, 4, offset, 0), link, span.unwrap_or_default()]
            .concat();
    [&page[..], &crc32fast::hash(&page).to_le_bytes()].concat()
}

fn hand_in(job: &Job, table: &[u8]) {
    job.files[2].write_all_at(table, 0).unwrap();
    job.succeed(json!({"Filled": piece(0, table.len() as u64)}));
}

#[test]
fn a_public_record_is_made_only_from_the_nodes_own_probe() {
    let Some(scene) = Scene::new("") else { return };
    let node = &scene.node;
    node.write("d/real", "true");
    let run = format!("sidefs run --files file://{} -- sh -c 'ls d/; cat d/*; readlink d'", node.path("d").display());
    node.sh(&format!("touch -d '-1 hour' d/real d; {run}")).ok();
    let stored = |extension| serde_json::from_slice::<Value>(&std::fs::read(&node.cache_files(extension)[0]).unwrap());
    let (version, mut listing) = (stored(".json").unwrap()["version"].clone(), stored(".list").unwrap());
    let planted = json!({"path": "planted", "kind": {"symlink": "real"}, "version": listing[0]["version"]});
    listing.as_array_mut().unwrap().push(planted);

    // The second time the version is known to be public, but its copy cannot be used.
    for loss in ["sidefs cache clean", "sidefs unmount mnt; rm cache/v1/resources/*.list"] {
        if node.sh(&format!("{loss}; sidefs status")).run().code != 0 {
            node.mount();
        }
        let outcome = probed(version.clone(), listing.clone());
        let _mock = scene.mock("Probe", move |job| job.succeed(outcome.clone()));
        for user in [LIAR, NEIGHBOUR] {
            let seen = node.sh_as(user, &run).ok();
            assert!(seen.starts_with("real\ntrue/") && seen.contains("/public/"), "{seen}");
        }
    }
}

#[test]
fn made_up_bytes_and_digests_reach_only_the_liar() {
    let Some(scene) = Scene::new("") else { return };
    let (node, url) = (&scene.node, scene.origin.put("f", "genuine"));
    node.sh(&format!("sidefs manifest --checksum --files {url} > m.json")).ok();
    let digest = node.sh("cat m.json").json()["resources"][0]["sha256"].clone();
    let own = json!({"uri": url, "sha256": digest, "visibility": "private"});
    node.write("own.json", json!({"version": 1, "resources": [own]}).to_string());
    let given = Arc::new(Mutex::new(Vec::new()));
    let noted = given.clone();
    let mock = Mock::start(node, LIAR, move |job| {
        let path = |file: &File| std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
        noted.lock().extend(job.files.iter().map(path).filter(|path| !path.to_string_lossy().starts_with("/memfd:")));
        if job.kind == "Digest" { job.succeed(json!({"Digest": digest})) } else { play_along(&job) }
    });
    let run = "sidefs run --manifest ../own.json -- cat f";
    assert_eq!(node.sh_as(LIAR, run).ok().as_bytes(), MADE_UP);
    assert_eq!(node.sh_as(NEIGHBOUR, run).ok(), "genuine");
    for user in [NEIGHBOUR, LIAR] {
        assert_eq!(node.sh_as(user, "sidefs run --manifest ../m.json -- cat f").ok(), "genuine");
    }

    // It was given files of its user's own resource, and has nothing else of the node's, such as the log.
    let own = node.sh_as(LIAR, "sidefs cache list --json").json();
    let own = own.as_array().unwrap().iter().find(|resource| resource["visibility"] == "private").unwrap();
    let given = given.lock();
    assert!(!given.is_empty() && given.iter().all(|path| path.file_stem().unwrap() == own["id"].as_str().unwrap()));
    let held = descriptors_of(mock.source.pid);
    assert!(
        held.iter().all(|path| path.is_relative() || path.as_os_str() == "/dev/null" || path.ends_with("statm")),
        "{held:?}"
    );
}

#[test]
fn lies_about_a_source_fail_only_the_liars_request() {
    let Some(scene) = Scene::new("") else { return };
    let run = "sidefs run --files f -- cat f";
    let file = |size: u64| json!({"path": "a", "kind": "file", "version": version(size)});
    let long = "x".repeat(1 << 20);
    let probes = [
        (json!("NoRanges"), MISFIT),
        (probed(version(u64::MAX), Value::Null), "1 TiB"),
        (probed(json!({"size": 1, "whole_seconds": false, "etag": long}), Value::Null), "16 KiB"),
        (probed(version(1), json!([file(2)])), MISFIT),
        (probed(version(1), json!([file(u64::MAX), file(2)])), MISFIT),
    ];
    for (outcome, words) in probes {
        scene.refuses(run, words, "Probe", move |job| job.succeed(outcome.clone()));
    }
    let ranting = format!("\u{1b}[2J\nsidefs: forged {long}");
    let said = scene.refuses(run, "forged", "Probe", move |job| job.fail(&ranting)).stderr;
    assert!(said.len() < 10_000 && !said.contains('\u{1b}') && !said.contains("\nsidefs: forged"));

    let children = |job: &Job| job.succeed(json!({"Children": {"version": version(0), "names": ["../x"]}}));
    scene.refuses("sidefs run --files '*' -- true", MISFIT, "Children", children);
    scene.refuses("sidefs manifest --checksum --files f", MISFIT, "Checksum", |job| {
        job.succeed(json!({"Digest": "\n"}))
    });
    scene.refuses("sidefs run --archives f.sidefs -- true", MISFIT, "IndexHeader", |job| {
        let header = json!({
            "archive_path": [102], "archive_size": 7, "table_bytes": u64::MAX, "table_digest": vec![0; 32], "windows_bytes": 0,
        });
        job.succeed(json!({"IndexHeader": header}));
    });
}

#[test]
fn lies_about_a_transfer_fail_only_the_liars_reads() {
    let Some(scene) = Scene::new("max_bandwidth = '10MB'") else { return };
    let events = [
        json!({"Wrote": piece(0, u64::MAX)}),
        json!({"Wrote": piece(5, 2)}),
        json!({"Wrote": piece(0, 1)}),
        json!({"Ask": {"Reserve": 1 << 20}}),
        json!({"Ask": {"Pace": u64::MAX}}),
    ];
    for event in events {
        scene.refuses("sidefs run --files f -- cat f", MISFIT, "Fetch", move |job| {
            job.flood(event.clone(), 5);
            job.succeed(json!("Done"));
        });
    }
    let _mock = Mock::start(&scene.node, LIAR, |job| match job.kind.as_str() {
        "Probe" => job.succeed(probed(version(Value::Null), Value::Null)),
        _ => job.succeed(json!({"Filled": piece(0, u64::MAX)})),
    });
    scene.node.sh_as(LIAR, "sidefs run --files f -- true").exits(125).says(&["1 TiB"]);
    scene.assert_unharmed();
}

#[test]
fn a_made_up_member_table_fails_only_the_liars_reads() {
    let Some(scene) = Scene::new("") else { return };
    let run = "sidefs run --archives f -- cat f/m";
    {
        let _mock = scene.mock("Unpack", |job| hand_in(job, &table(IN_SOURCE, 0, "m", 1, None)));
        assert_eq!(scene.node.sh_as(LIAR, &format!("{run}; sidefs cache clean > /dev/null")).ok(), "forg");
    }
    let unsound = [
        // A directory in itself, a name that is none, an offset that overflows, and a span that ends out of bounds.
        table(IN_SOURCE, 0, "m", 0, None),
        table(IN_SOURCE, 0, "m/", 1, None),
        table(IN_SOURCE, u64::MAX - 2, "m", 1, None),
        table(IN_PACK, 0, "m", 1, Some(0..u64::MAX)),
    ];
    for table in unsound {
        scene.refuses(run, "not a sound tree", "Unpack", move |job| hand_in(job, &table));
    }
    scene.refuses(run, MISFIT, "Unpack", |job| {
        job.files[2].set_len(1 << 36).unwrap();
        job.succeed(json!({"Filled": piece(0, 1 << 36)}));
    });
    scene.refuses(run, MISFIT, "Extract", |job| job.succeed(json!({"Extracted": []})));
}

#[test]
fn floods_of_questions_cost_the_server_no_memory() {
    let Some(scene) = Scene::new("") else { return };
    let everything = json!({"start": 0, "end": u64::MAX});
    for question in [
        json!({"Need": everything}),
        json!({"Expect": everything}),
        json!({"NeedFrom": u64::MAX}),
        json!({"Memory": u64::MAX}),
    ] {
        scene.refuses("sidefs run --archives f -- ls f/", "gave up", "Unpack", move |job| {
            job.flood(json!({"Ask": question}), 20);
            job.fail("gave up");
        });
    }
    scene.refuses("sidefs run --archives f -- ls f/", MISFIT, "Unpack", |job| {
        job.report(json!({"Ask": {"Reserve": u64::MAX}}));
        job.fail("gave up");
    });
}

#[test]
fn a_worker_that_sends_no_messages_is_replaced() {
    let Some(scene) = Scene::new("") else { return };
    let lies: [fn(&Job); 3] = [
        |job| assert!(job.send(&u32::MAX.to_le_bytes())),
        |job| assert!(job.send(b"\x03\0\0\0{{{")),
        |job| job.succeed(json!({"Children": {"version": version(0), "names": vec![""; 500_001]}})),
    ];
    for lie in lies {
        let mock = scene.mock("Children", lie);
        assert_eq!(scene.node.sh_as(LIAR, "sidefs run --files '*' -- ls").ok(), "f");
        eventually("the server hangs up", || mock.source.was_dismissed());
        scene.assert_unharmed();
        drop(mock);
        // One that was started ahead of its first job may appear late.
        eventually("the workers are gone", || {
            let workers = children(scene.server);
            let kill = |pid: &i64| drop(shell(&format!("kill -KILL {pid}")).run());
            workers.iter().for_each(kill);
            workers.is_empty()
        });
    }
}

#[test]
fn a_worker_that_never_answers_ties_up_only_its_users_share() {
    let Some(scene) = Scene::new("max_connections = 4\nmax_bandwidth = '1MB'") else { return };
    let (marker, fetches) = (scene.node.path("t.tgz"), Arc::new(AtomicUsize::new(0)));
    let (file, counted) = (File::open(&marker).unwrap(), fetches.clone());
    let _mock = scene.mock("Fetch", move |job| {
        // It books a quarter of an hour of the node's bandwidth, and at last stops in mid-message.
        job.report(json!({"Ask": {"Pace": 1 << 30}}));
        if counted.fetch_add(1, Ordering::Relaxed) == 2 {
            job.send_descriptors(&file);
        }
    });
    let urls: Vec<String> = (0..40).map(|number| scene.origin.url(&format!("f{number}"))).collect();
    let options = format!("--visibility private --files {}", urls.join(","));
    let workdir = scene.node.sh_as(LIAR, &format!("sidefs container create {options}")).ok();
    let mut readers: Vec<_> = (0..8)
        .map(|number| std::process::Command::new("cat").arg(format!("{workdir}/f{number}")).spawn().unwrap())
        .collect();
    eventually("the liar's share is used up", || fetches.load(Ordering::Relaxed) == 3);
    scene.assert_unharmed();
    assert_eq!(fetches.load(Ordering::Relaxed), 3);
    // The server may still be syncing the neighbour's file, whereas what it kept for the liar would stay open.
    let is_kept = |path: &PathBuf| path.extension() == Some("raw".as_ref());
    eventually("the server holds only the files of the three jobs", || {
        let held = descriptors_of(scene.server);
        !held.contains(&marker) && held.into_iter().filter(is_kept).count() <= 3
    });
    readers.iter_mut().for_each(|reader| drop((reader.kill(), reader.wait())));
}
