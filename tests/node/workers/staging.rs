//! A worker that has its user's settings cannot write to the cache's disk.

use std::os::unix::fs::MetadataExt;

use super::*;

const EXCESS_BYTES: usize = 4 << 20;

fn cached_bytes(node: &Node) -> u64 {
    node.cache_files("").iter().flat_map(|path| path.metadata()).map(|file| file.blocks() * 512).sum()
}

#[test]
fn a_fetch_cannot_write_past_its_range_then_or_later() {
    let Some(scene) = Scene::new("") else { return };
    let kept = Arc::new(Mutex::new(Vec::new()));
    let keeping = kept.clone();
    let _mock = scene.mock("Fetch", move |job| {
        job.files[0].write_all_at(&vec![1; EXCESS_BYTES], 0).unwrap();
        keeping.lock().push(job.files[0].try_clone().unwrap());
        play_along(job);
    });
    let run = "sidefs run --files f -- cat f";
    assert_eq!(scene.node.sh_as(LIAR, run).ok().as_bytes(), MADE_UP);
    kept.lock()[0].write_all_at(&vec![2; EXCESS_BYTES], 0).unwrap();
    assert!(cached_bytes(&scene.node) < 1 << 20);
    assert!(std::fs::read(&scene.node.cache_files(".raw")[0]).unwrap().starts_with(MADE_UP));
}

#[test]
fn a_download_cannot_write_what_it_has_no_room_for() {
    let Some(scene) = Scene::new("") else { return };
    let _mock = Mock::start(&scene.node, LIAR, |job| match job.kind.as_str() {
        "Probe" => job.succeed(probed(version(Value::Null), Value::Null)),
        _ => {
            job.report(json!({"Ask": {"Reserve": 1}}));
            job.files[0].write_all_at(&vec![1; EXCESS_BYTES], 0).unwrap();
            job.succeed(json!({"Filled": piece(0, EXCESS_BYTES as u64)}));
        }
    });
    scene.node.sh_as(LIAR, "sidefs run --files f -- true").exits(125).says(&[MISFIT]);
    assert!(cached_bytes(&scene.node) < 1 << 20);
}

#[test]
fn an_honest_workers_bytes_arrive_whole() {
    let Some(scene) = Scene::new("") else { return };
    let (node, content) = (&scene.node, random_bytes(9_000_001, 1));
    node.write("d/large", &content);
    node.write("d/small", "small");
    node.sh("touch -d '-1 hour' d/* d").ok();
    let unsized_origin = Origin::with(Quirks { no_length: true, ..Quirks::default() });
    let sources = format!("{}#a,{}#b,../d", scene.origin.put("a", &content), unsized_origin.put("b", &content));
    let compare = "sh -c 'cmp a $0/large && cmp b $0/large && diff -r d/ $0'";
    let run = format!("sidefs run --visibility private --files {sources} -- {compare} {}", node.path("d").display());
    node.sh_as(LIAR, &run).ok();
    node.sh("sidefs cache verify").ok();
}

#[test]
fn a_fetch_cannot_stage_bytes_outside_its_range() {
    let Some(scene) = Scene::new("") else { return };
    for start in [0, MADE_UP.len()] {
        let _mock = scene.mock("Fetch", move |job| {
            job.files[0].write_all_at(&vec![1; EXCESS_BYTES], 0).unwrap();
            job.report(json!({"Staged": {"start": start, "end": EXCESS_BYTES}}));
            play_along(job);
        });
        scene.node.sh_as(LIAR, "sidefs run --files f -- cat f").fails(&[MISFIT]);
        assert!(cached_bytes(&scene.node) < 1 << 20);
    }
}

/// A directory's file is reported only once it is confirmed, and a large one on a tmpfs comes in a single request.
#[test]
fn a_large_file_that_awaits_its_proof_takes_little_memory() {
    const FILE_BYTES: u64 = 64 << 20;
    let Some(scene) = Scene::new("") else { return };
    let (node, server, directory) = (&scene.node, scene.server, tempfile::tempdir_in("/dev/shm").unwrap());
    let path = directory.path().display();
    std::fs::write(directory.path().join("large"), random_bytes(FILE_BYTES as usize, 1)).unwrap();
    node.sh(&format!("chmod 700 {path}; chown -R {} {path}", LIAR.0)).ok();
    let mut run = node.sh_as(LIAR, &format!("sidefs run --files {path}#d -- cmp d/large {path}/large"));
    let reading = std::thread::spawn(move || run.ok());

    let is_staging = |path: &PathBuf| path.read_link().is_ok_and(|it| it.to_string_lossy().contains("sidefs-staging"));
    let (mut staging, mut most_bytes) = (None, 0);
    while !reading.is_finished() {
        let descriptors = std::fs::read_dir(format!("/proc/{server}/fd")).unwrap().flatten().map(|entry| entry.path());
        for file in descriptors.filter(is_staging).flat_map(File::open) {
            // The descriptor's number may have passed to another file meanwhile.
            if is_staging(&format!("/proc/self/fd/{}", file.as_raw_fd()).into()) {
                most_bytes = most_bytes.max(file.metadata().unwrap().blocks() * 512);
                staging = Some(file);
            }
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    reading.join().unwrap();
    assert_eq!(staging.unwrap().metadata().unwrap().len(), FILE_BYTES);
    assert!(most_bytes <= 8 << 20, "{most_bytes}");
}
