//! Taking only what is wanted from a directory: `--fetch opened`, `--include` and `--exclude`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::support::*;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Makes the directory `d` of the files `000`, `001` and so on.
fn parts(node: &Node, count: u64, size: u64) {
    (0..count).for_each(|number| drop(node.write(&format!("d/{number:03}"), random_bytes(size as usize, number))));
}

fn fetched(node: &Node, workdir: &Path) -> u64 {
    node.entry(workdir, "d")["fetched_bytes"].as_u64().unwrap()
}

fn read_a_byte(path: &Path, offset: u64) {
    File::open(path).unwrap().read_exact_at(&mut [0], offset).unwrap();
}

/// Waits for exactly so many bytes, and gives whatever would fetch more a moment to show.
#[track_caller]
fn settles_at(node: &Node, workdir: &Path, bytes: u64) {
    eventually("the wanted bytes are fetched", || fetched(node, workdir) >= bytes);
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(fetched(node, workdir), bytes);
}

#[test]
fn by_default_only_the_opened_files_are_finished_and_they_outlive_their_source() {
    let node = Node::start();
    parts(&node, 5, 6 * MIB);
    let workdir = node.create("--files d");
    node.sh("ls -lR d/").current_dir(&workdir).ok();
    settles_at(&node, &workdir, 0);
    // Reading a file to its end must not run on into the next.
    assert!(fs::read(workdir.join("d/001")).unwrap() == random_bytes(6 * MIB as usize, 1));
    read_a_byte(&workdir.join("d/003"), 3 * MIB);
    settles_at(&node, &workdir, 12 * MIB);

    fs::remove_dir_all(node.path("d")).unwrap();
    assert!(fs::read(workdir.join("d/003")).unwrap() == random_bytes(6 * MIB as usize, 3));
    assert_eq!(errno(fs::read(workdir.join("d/004"))), libc::ESTALE);
}

#[test]
fn a_few_small_partitions_bring_no_others_and_many_bring_their_siblings() {
    let node = Node::start();
    parts(&node, 200, 16 * KIB);
    let workdir = node.create("--files d");
    node.sh("cat d/0{00..11} | cksum").current_dir(&workdir).ok();
    settles_at(&node, &workdir, 12 * 16 * KIB);
    node.sh("cat d/0{12..15} | cksum").current_dir(&workdir).ok();
    eventually("siblings are fetched", || fetched(&node, &workdir) > 100 * 16 * KIB);
}

#[test]
fn lazy_still_finishes_a_directory_and_is_the_default_for_a_small_one() {
    for (options, size, is_finished) in [("--fetch lazy", MIB, true), ("", KIB, true), ("--fetch opened", KIB, false)] {
        let node = Node::start();
        parts(&node, 3, size);
        // A manifest must keep a stated mode.
        node.sh(&format!("sidefs manifest --files d {options} > job.json")).ok();
        let workdir = node.create("--manifest job.json");
        read_a_byte(&workdir.join("d/001"), 0);
        settles_at(&node, &workdir, if is_finished { 3 * size } else { size });
    }
}

#[test]
fn opened_finishes_a_file_and_an_archive_as_lazy_does() {
    let node = Node::start();
    parts(&node, 3, 4 * MIB);
    node.sh("cd d; zip -q ../a.zip *").ok();
    let workdir = node.create("--fetch opened --files d/000 --archives a.zip");
    ["000", "a.zip/001"].iter().for_each(|name| read_a_byte(&workdir.join(name), 0));
    eventually("both are complete", || node.resources().iter().all(|it| it["state"] == "complete"));
}

#[test]
fn a_new_server_finishes_the_files_that_were_begun() {
    let node = Node::start();
    parts(&node, 3, 8 * MIB);
    // A holder that wants no fill leaves a file as a fill that was cut short would.
    let first = node.create("--fetch demand --files d");
    read_a_byte(&first.join("d/001"), 0);
    let workdir = node.create("--files d");
    assert!(fetched(&node, &workdir) < 8 * MIB);
    node.sh("sidefs reload").ok();
    settles_at(&node, &workdir, 8 * MIB);
}

/// A node with the directory `m`, and a way to list what a task sees of it with some options.
fn model() -> (Node, impl Fn(&Node, &str) -> String) {
    let node = Node::start();
    for name in ["config.json", "model.bin", "model.safetensors", "onnx/config.json", "onnx/model.onnx"] {
        node.write(&format!("m/{name}"), name);
    }
    let list =
        "sh -c 'cd m; for f in $(find * -type f | sort); do test $(cat $f) = $f || exit; done; echo $(find * | sort)'";
    (node, move |node: &Node, options: &str| node.sh(&format!("sidefs run {options} -- {list}")).ok())
}

#[test]
fn globs_choose_the_files_and_each_choice_is_its_own_resource() {
    let (node, seen) = model();
    assert_eq!(
        seen(&node, "--files m --include '*.json' --include '*.safetensors' --exclude onnx"),
        "config.json model.safetensors"
    );
    assert_eq!(seen(&node, "--files m --include '*.onnx' --fetch eager"), "onnx onnx/model.onnx");
    assert_eq!(seen(&node, "--files m").split(' ').count(), 6);
    assert_eq!(node.resources().len(), 3);

    // The same files are the same resource, whatever happens to the others.
    node.write("m/onnx/log", "new");
    assert_eq!(seen(&node, "--files m --include onnx/model.onnx"), "onnx onnx/model.onnx");
    assert_eq!(node.resources().len(), 3);
    assert_eq!(node.sh("sidefs run --files m/model.bin --exclude '*.bin' -- cat model.bin").ok(), "model.bin");
    node.sh("sidefs run --files m --include '[a' -- true").fails(&["--include", "`[a` is not a valid glob"]);
}

#[test]
fn a_manifest_pins_the_selected_files() {
    let (node, seen) = model();
    node.sh("sidefs manifest --files m --include '*.json' --exclude onnx > part.json
         sidefs manifest --files m --include '*.bin' --checksum > summed.json
         sidefs manifest --files m > whole.json
         sidefs manifest --files m --checksum > whole-summed.json")
        .ok();
    assert_eq!(node.sh("cat part.json").json()["resources"][0]["exclude"], serde_json::json!(["onnx"]));
    assert_eq!(seen(&node, "--manifest whole.json --include '*.bin'"), "model.bin");
    node.sh("sidefs run --manifest whole-summed.json --include '*.bin' -- true").fails(&["covers all of its files"]);

    node.write("m/model.safetensors", "another");
    assert_eq!(seen(&node, "--manifest part.json --include '*.bin'"), "config.json");
    assert_eq!(seen(&node, "--manifest summed.json"), "model.bin");
    node.sh("sidefs run --manifest whole.json --include '*.bin' -- true").fails(&["changed"]);
    node.write("m/config.json", "another");
    node.sh("sidefs run --manifest part.json -- true").fails(&["changed"]);
}

#[test]
fn excluded_files_are_not_staged() {
    let (node, seen) = model();
    node.sh("sidefs manifest --files m --exclude '*.bin' --exclude onnx --checksum --stage staged > job.json").ok();
    assert_eq!(node.sh("find staged -type f | wc -l").ok(), "2");
    assert_eq!(seen(&node, "--manifest job.json"), "config.json model.safetensors");
}

#[test]
fn a_manifest_states_the_chosen_mode_and_is_lazy_without_one() {
    let node = Node::start();
    parts(&node, 3, MIB);
    assert_eq!(node.sh("sidefs manifest --files d").json()["resources"][0]["fetch"], "opened");
    node.write("job.json", r#"{"version": 1, "resources": [{"uri": "d"}]}"#);
    let workdir = node.create("--manifest job.json");
    read_a_byte(&workdir.join("d/001"), 0);
    settles_at(&node, &workdir, 3 * MIB);
}

#[test]
fn a_task_that_gets_a_header_from_the_page_cache_has_the_file_finished() {
    let node = Node::start();
    parts(&node, 3, 8 * MIB);
    read_a_byte(&node.create("--fetch demand --files d").join("d/001"), 0);
    let workdir = node.create("--files d");
    read_a_byte(&workdir.join("d/001"), 0);
    settles_at(&node, &workdir, 8 * MIB);
}

#[test]
fn a_selected_symlink_brings_its_target_and_an_empty_selection_is_refused() {
    let node = Node::start();
    node.sh("mkdir -p d/lib d/v2; cd d; echo so > lib/x.so.1.2; echo json > v2/a.json; touch other v2/log
         ln -s x.so.1.2 lib/x.so.1; ln -s ../lib/x.so.1 lib/x.so; ln -s v2 current")
        .ok();
    let run = |options: &str, path: &str| {
        node.sh(&format!("sidefs run --files d {options} -- sh -c 'cd d; echo $(cat {path}; find * | LC_ALL=C sort)'"))
    };
    assert_eq!(run("--include '*.so'", "lib/x.so").ok(), "so lib lib/x.so lib/x.so.1 lib/x.so.1.2");
    assert_eq!(run("--include current --exclude log", "current/a.json").ok(), "json current v2 v2/a.json");
    run("--include 'current/*.json'", "current/a.json").fails(&["`--include current/*.json` selects nothing"]);
}

#[test]
fn a_size_pins_the_whole_directory_or_the_selected_part() {
    let node = Node::start();
    parts(&node, 3, 100);
    let run = |size: u64| {
        node.write("job.json", format!(r#"{{"version": 1, "resources": [{{"uri": "d", "size": {size}}}]}}"#));
        node.sh("sidefs run --manifest job.json --include 001 -- ls d/")
    };
    assert_eq!([300, 100].map(|size| run(size).ok()), ["001", "001"]);
    run(200).fails(&["changed"]);
}

#[test]
fn a_change_is_told_in_the_sizes_of_what_was_pinned() {
    let node = Node::start();
    parts(&node, 3, 100);
    node.sh("sidefs manifest --files d --include 001 > part.json; sidefs manifest --files d > whole.json").ok();
    let run = |manifest: &str| node.sh(&format!("sidefs run --manifest {manifest} --include 001 -- true"));
    node.write("d/001", [0; 100]);
    let found = |message: String| message.split_once("found").unwrap().1.to_owned();
    assert!(found(run("whole.json").fails(&["size 300"]).stderr).contains("size 300"));
    node.write("d/001", [0; 150]);
    run("part.json").fails(&["expected [size 100,", "found [size 150,"]);
    run("whole.json").fails(&["size 300", "size 350", "of which 150 bytes are selected"]);
}
