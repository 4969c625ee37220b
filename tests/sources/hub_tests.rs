//! `hf:`, against a mock for what the real hub cannot be made to do, and against the real one with transformers.
//! Each test of tokens has loopback as its whole network.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::hub_mock::{Access, Hub, PYTHON, TOKEN, sha256};
use crate::support::*;

const MIB: usize = 1 << 20;
const REAL_MODEL: &str = "hf://sentence-transformers/all-MiniLM-L6-v2";

fn weights(seed: u64) -> Vec<u8> {
    random_bytes(6 * MIB, seed)
}

/// A hub whose `main` has a model in three formats, and a node that uses it.
fn model() -> (Hub, Node) {
    let hub = Hub::start();
    let [bin, safetensors, onnx] = [1, 2, 3].map(weights);
    let small: [(&str, &[u8]); 3] = [("config.json", b"one"), ("empty", b""), ("onnx/a b+c#.json", b"odd")];
    let large: [(&str, &[u8]); 3] =
        [("model.bin", &bin), ("model.safetensors", &safetensors), ("onnx/model.onnx", &onnx)];
    hub.commit("main", &[small, large].concat());
    let node = Node::start_in(hub.sandbox(), "");
    (hub, node)
}

fn read_a_byte(path: &Path, offset: usize) -> std::io::Result<()> {
    File::open(path)?.read_exact_at(&mut [0], offset as u64)
}

#[test]
fn a_repository_is_a_lazy_directory_of_which_only_the_opened_format_is_fetched() {
    let (hub, node) = model();
    let workdir = node.create("--files hf://o/m");
    let listed = node.sh("cd m; find * -type f -printf '%p %s,' | tr , '\\n' | sort").current_dir(&workdir).ok();
    assert_eq!(listed.lines().count(), 6, "{listed}");
    assert!(listed.contains("onnx/model.onnx 6291456") && hub.store.requests() == 0, "{listed}");
    assert_eq!(node.sh("cat m/config.json m/empty m/onnx/*.json").current_dir(&workdir).ok(), "oneodd");

    read_a_byte(&workdir.join("m/model.safetensors"), 3 * MIB).unwrap();
    eventually("the rest of that file follows", || hub.store.bytes_sent() >= 6 * MIB as u64);
    assert!(fs::read(workdir.join("m/model.safetensors")).unwrap() == weights(2));
    assert_eq!(hub.store.bytes_sent(), 6 * MIB as u64);
    assert_eq!(node.entry(&workdir, "m")["visibility"], "public");
}

#[test]
fn reading_ahead_stops_at_the_end_of_the_opened_file() {
    // On a fast link the fill would have the whole file before the reader comes to its end.
    let link = Link { first_byte: Duration::ZERO, per_connection: 2e6, total: 4e6 };
    let hub = Hub::with(Quirks { link: Some(link), ..Quirks::default() });
    hub.commit("main", &[("a", &weights(1)), ("b", &weights(2))]);
    let node = Node::start_in(hub.sandbox(), "");
    let workdir = node.create("--files hf://o/m");
    node.sh("dd if=m/a iflag=direct bs=128K skip=44 | cksum; cksum m/a").current_dir(workdir).ok();
    assert_eq!(hub.store.bytes_sent(), 6 * MIB as u64);
}

#[test]
fn a_revision_is_pinned_to_its_commit() {
    let (hub, node) = model();
    let (directory, file) = (node.create("--files hf://o/m"), node.create("--files hf://o/m/model.bin"));
    let first = node.sh("sidefs manifest --files hf://o/m | tee m.json").json()["resources"][0]["etag"].clone();
    let first = first.as_str().unwrap();
    hub.commit("main", &[("config.json", b"two")]);
    hub.commit("refs/pr/1", &[("config.json", b"proposed")]);
    hub.commit("a/b", &[("config.json", b"slashed")]);

    assert_eq!(fs::read(directory.join("m/config.json")).unwrap(), b"one");
    assert!(fs::read(file.join("model.bin")).unwrap() == weights(1));
    let run = |revision: &str| node.sh(&format!("sidefs run --files hf://o/m{revision} -- cat m/config.json"));
    let found = ["", "@main", &format!("@{first}"), "@refs/pr/1", "@a%2Fb"].map(|revision| run(revision).ok());
    assert_eq!(found, ["two", "two", "one", "proposed", "slashed"]);
    run("@absent").fails(&["the revision does not exist"]);
    node.sh("sidefs run --manifest m.json -- true").fails(&["the source changed", first]);
}

#[test]
fn a_mirror_that_ignores_the_commit_gives_no_other_bytes() {
    let (hub, node) = model();
    let workdir = node.create("--files hf://o/m");
    hub.commit("main", &[("config.json", b"two"), ("model.bin", &weights(9))]);
    hub.state().ignores_commits = true;
    for name in ["m/config.json", "m/model.bin"] {
        assert_eq!(errno(read_a_byte(&workdir.join(name), 0)), libc::ESTALE, "{name}");
    }
}

#[test]
fn paths_wildcards_filters_archives_and_datasets_work() {
    let (hub, node) = model();
    let run = |options: &str, task: &str| node.sh(&format!("sidefs run {options} -- sh -c '{task}'"));
    assert_eq!(run("--files hf://o/m@main/onnx", "cat onnx/*.json").ok(), "odd");
    assert_eq!(run("--files 'hf://o/m/model.*'", "echo *").ok(), "model.bin model.safetensors");
    assert_eq!(run("--files hf://o/m --include '*.json' --exclude onnx", "ls m/").ok(), "config.json");
    run("--files hf://o/m/absent", "true").fails(&["does not exist"]);
    run("--files hf://gpt2#m", "true").fails(&["names no repository"]);
    run("--output hf://o/m/out", "true").fails(&["hf upload"]);
    let summed = node.sh("sidefs manifest --checksum --files hf://o/m/model.bin").json();
    assert_eq!(summed["resources"][0]["sha256"], sha256(&weights(1)));

    node.write("d/big", weights(4));
    node.sh("tar czf a.tgz d; sidefs index a.tgz").ok();
    let [archive, index] = ["a.tgz", "a.tgz.sidefs"].map(|name| fs::read(node.path(name)).unwrap());
    hub.commit("main", &[("a.tgz", &archive), ("a.tgz.sidefs", &index)]);
    hub.state().asked.clear();
    for name in ["a.tgz", "a.tgz.sidefs"] {
        run(&format!("--archives hf://datasets/o/d/{name}#e"), "cmp e/d/big $HOME/d/big").ok();
    }
    run("--files hf://datasets/o/d", "test -f d/a.tgz").ok();
    let is_of_dataset = |target: &String| target.trim_start_matches("/api").starts_with("/datasets/o/d/");
    assert!(hub.state().asked.iter().all(is_of_dataset));
}

#[test]
fn the_token_is_found_as_huggingface_hub_finds_it_and_goes_only_to_the_hub() {
    if !private_network() {
        return;
    }
    let (hub, node) = model();
    hub.state().access = Access::Private;
    let run = |variables: &str| {
        node.sh(&format!(
            "sidefs cache clean; {variables} sidefs run --files hf://o/m -- cksum m/config.json m/model.bin"
        ))
    };
    run("").fails(&["refused access without a token", "HF_TOKEN"]);
    for path in ["home/token", "xdg/huggingface/token", "elsewhere"] {
        node.write(path, format!("{TOKEN}\n"));
    }
    node.write(".cache/huggingface/token", "hf_wrong");
    run("").fails(&["with the token from", ".cache/huggingface/token"]);
    for variables in [
        &format!("HF_TOKEN={TOKEN} HUGGING_FACE_HUB_TOKEN=hf_wrong"),
        &format!("HF_TOKEN= HUGGING_FACE_HUB_TOKEN={TOKEN}"),
        "HF_HOME='~/home' XDG_CACHE_HOME=absent",
        "XDG_CACHE_HOME=xdg",
        "HF_TOKEN_PATH=elsewhere HF_HOME=absent",
    ] {
        run(variables).ok();
    }
    let refusal = run("HF_TOKEN=hf_wrong HF_HOME=home").fails(&["with the token from `HF_TOKEN`"]);
    run("HF_HOME=home HF_HUB_DISABLE_IMPLICIT_TOKEN=1").fails(&["without a token"]);

    assert!(hub.store.requests() > 0 && !hub.state().store_saw_a_token);
    node.sh(&format!("HF_TOKEN={TOKEN} sidefs container create --files hf://o/m")).ok();
    let shown = node.sh("sidefs ls --json; sidefs cache list --json; sidefs metrics; cat cache/v1/node.log").ok();
    assert!(!shown.contains(TOKEN) && !refusal.stderr.contains("hf_wrong"));
}

#[test]
fn only_what_a_stranger_could_read_is_public() {
    if !private_network() {
        return;
    }
    for (access, reason) in [
        (Access::Open, None),
        (Access::Gated, Some("gated")),
        (Access::Private, Some("")),
        (Access::GuardedFiles, Some("without a token")),
    ] {
        let hub = Hub::start();
        hub.commit("main", &[("model.bin", &weights(1))]);
        hub.state().access = access;
        // The node's own token must make nothing public.
        let mut sandbox = hub.sandbox();
        sandbox.environment.push(("HF_TOKEN".into(), TOKEN.into()));
        let node = Node::start_in(sandbox, "");
        let run = |options: &str| format!("sidefs run {options} -- sh -c 'cksum $(find -L . -type f)'");
        for uri in ["hf://o/m", "hf://o/m/model.bin"] {
            node.sh(&run(&format!("--files {uri}"))).ok();
            if let Some(reason) = reason {
                node.sh(&run(&format!("--visibility public --files {uri}"))).fails(&["cannot be public", reason]);
                node.sh(&format!("HF_TOKEN= {}", run(&format!("--files {uri}")))).fails(&["without a token"]);
            }
            node.sh_as(User::ALICE, &run(&format!("--files {uri}"))).ok();
        }
        let expected = if reason.is_some() { "private" } else { "public" };
        assert!(node.resources().iter().all(|resource| resource["visibility"] == expected), "{reason:?}");
    }
}

#[test]
fn a_gated_repository_is_refused_before_the_task_starts() {
    if !private_network() {
        return;
    }
    let (hub, node) = model();
    hub.state().access = Access::Gated;
    node.sh("sidefs container create --files hf://o/m").fails(&["gated", "without a token", "Accept its terms"]);
}

#[test]
fn a_signed_url_serves_many_ranges_and_is_renewed_when_it_expires() {
    let (hub, node) = model();
    let path = node.create("--fetch demand --files hf://o/m").join("m/model.bin");
    let resolved = || hub.state().asked.iter().filter(|target| target.ends_with("model.bin")).count();
    let before = resolved();
    [5, 3, 1].iter().for_each(|offset| read_a_byte(&path, offset * MIB).unwrap());
    assert!(resolved() - before < hub.store.requests() as usize, "{}", resolved());
    hub.state().signature += 1;
    assert!(fs::read(path).unwrap() == weights(1));
}

#[test]
fn a_rate_limit_is_waited_out() {
    let (hub, node) = model();
    let throttled = |work: &dyn Fn()| {
        let started = Instant::now();
        hub.state().throttled = 1;
        work();
        assert!(started.elapsed() >= Duration::from_secs(2) && hub.state().throttled == 0);
    };
    throttled(&|| drop(node.create("--files hf://o/m")));
    let path = node.create("--files hf://o/m").join("m/config.json");
    throttled(&|| assert_eq!(fs::read(&path).unwrap(), b"one"));
}

#[test]
fn nobody_reads_all_of_a_large_file_that_fails_its_sha256() {
    let (hub, node) = model();
    let (hash, mut wrong) = (sha256(&weights(2)), weights(2));
    wrong[0] ^= 1;
    for (uri, path) in [("hf://o/m", "m/model.safetensors"), ("hf://o/m/model.safetensors", "model.safetensors")] {
        hub.store.put(&hash, &wrong);
        let run = |options: &str, task: &str| node.sh(&format!("sidefs run {options} --files {uri} -- {task}"));
        run("", &format!("sh -c 'cksum {path}; true'")).exits(125).says(&["expected sha256", &hash]);
        run("--fetch eager", "true").exits(125).says(&["expected sha256"]);

        // This task reads the wrong byte, and is still running when the fill finds out.
        let has_failed = "sidefs ls --json | grep -q \"expected sha256\"";
        let wait =
            format!("timeout 60 sh -c 'head -c 1 {path} | cksum; until {has_failed}; do sleep 0.1; done; sleep 1'");
        run("", &wait).exits(125).says(&["expected sha256"]);

        // The kernel must not have kept that byte for the next task.
        hub.store.put(&hash, weights(2));
        assert!(run("", &format!("sha256sum {path}")).ok().starts_with(&hash));
    }
}

/// A hub whose `model.safetensors` arrives with a wrong first byte.
fn model_with_a_wrong_file() -> (Hub, Node) {
    let ((hub, node), mut wrong) = (model(), weights(2));
    wrong[0] ^= 1;
    hub.store.put(&sha256(&weights(2)), &wrong);
    (hub, node)
}

#[test]
fn a_wrong_file_fails_only_the_tasks_that_opened_it() {
    let (_hub, node) = model_with_a_wrong_file();
    let neighbour = "sidefs run --files hf://o/m -- cksum m/model.safetensors > $HOME/said 2>&1";
    let task = format!("cksum m/model.bin > sum; ! {neighbour} && cksum m/model.bin | cmp - sum && cat m/config.json");
    assert_eq!(node.sh(&format!("sidefs run --files hf://o/m -- sh -c '{task}'")).ok(), "one");
    assert!(node.sh("cat said").ok().contains("expected sha256"));
}

#[test]
fn a_verdict_waits_for_the_sha256_of_a_file_that_was_read_in_part() {
    let link = Link { first_byte: Duration::ZERO, per_connection: 2e6, total: 4e6 };
    let (hub, mut wrong) = (Hub::with(Quirks { link: Some(link), ..Quirks::default() }), weights(1));
    hub.commit("main", &[("a", &weights(1))]);
    wrong[0] ^= 1;
    hub.store.put(&sha256(&weights(1)), wrong);
    let node = Node::start_in(hub.sandbox(), "");
    for (uri, path) in [("hf://o/m", "m/a"), ("hf://o/m/a", "a")] {
        let run = format!("sidefs run --files {uri} -- dd if={path} of=/dev/null count=1");
        node.sh(&run).exits(125).says(&["expected sha256"]);
    }
}

/// Runs `task` on demand, in one of two nodes on a cache. `$other` has the second find `model.safetensors` wrong.
fn run_beside_another_node(task: &str) -> Outcome {
    let (hub, _) = model_with_a_wrong_file();
    let mut sandbox = hub.sandbox();
    sandbox.write("config.toml", "cache_dirs = ['cache']");
    let config = sandbox.path("config.toml").display().to_string();
    sandbox.environment.push(("SIDEFS_CONFIG".into(), config));
    let other = "env -C $HOME -u SIDEFS_MOUNT SLURM_JOB_ID=2 sidefs run --files hf://o/m -- cksum m/model.safetensors";
    let task = task.replace("$other", &format!("! {other} > /dev/null 2>&1"));
    let reader =
        sandbox.sh(&format!("SLURM_JOB_ID=1 sidefs run --fetch demand --files hf://o/m -- sh -c '{task}'")).run();
    for job in 1..3 {
        let status = sandbox.sh(&format!("SLURM_JOB_ID={job} sidefs status --json")).json();
        sandbox.sh(&format!("timeout 60 sidefs unmount --force {}", status["mount"])).ok();
    }
    reader
}

#[test]
fn another_node_on_the_cache_fails_its_reader_of_a_wrong_file_and_blames_the_source() {
    let reader = run_beside_another_node("head -c 1 m/model.safetensors > /dev/null; $other");
    assert_eq!(reader.code, 125);
    reader.says(&["failed its own SHA-256"]);
}

#[test]
fn a_file_that_another_node_has_found_wrong_is_not_served() {
    // Making a container has the first node take the report before the read.
    let news = "sidefs run --files hf://o/m/config.json -- true";
    let task = format!("cat m/config.json; $other; {news}; ! head -c 1 m/model.safetensors");
    let reader = run_beside_another_node(&task);
    assert_eq!((reader.code, reader.stdout.as_str()), (125, "one"));
    reader.says(&["failed its own SHA-256"]);
}

#[test]
fn a_suspended_job_does_not_fail_another_that_has_read_a_part_of_its_file() {
    if !needs(&["python3"]) {
        return;
    }
    // A lock on the cache file without a sign of life is what a suspended job leaves.
    let program = "import fcntl, glob, os, subprocess; \
        raw = open(glob.glob(os.path.expanduser(\"~/cache/v1/resources/*.raw\"))[0], \"r+\"); \
        fcntl.lockf(raw, fcntl.LOCK_EX, 1, 6 << 20); \
        subprocess.check_call([\"sha256sum\", \"m/model.bin\"]); \
        print(os.fstat(raw.fileno()).st_nlink)";
    let reader = run_beside_another_node(&format!("head -c 1 m/model.bin > /dev/null; python3 -c \"$0\"' '{program}"));
    assert_eq!((reader.code, reader.stdout), (0, format!("{}  m/model.bin\n0\n", sha256(&weights(1)))));
}

#[test]
fn a_wrong_file_is_not_served_after_a_reload() {
    let (_hub, node) = model_with_a_wrong_file();
    for (uri, path) in [("hf://o/m", "m/model.safetensors"), ("hf://o/m/model.safetensors", "model.safetensors")] {
        let mut holder = Task::start(&node, None, &format!("--fetch demand --files {uri}"));
        node.sh(&format!("sidefs run --files {uri} -- cksum {path}")).fails(&["expected sha256"]);
        node.sh("sidefs reload").ok();
        assert!(!holder.does(&format!("head -c 1 {path}")));
        holder.fails(&["failed its own SHA-256"]);
    }
}

fn flipped(content: &[u8], offset: usize) -> Vec<u8> {
    let mut wrong = content.to_vec();
    wrong[offset] ^= 1;
    wrong
}

#[test]
fn a_file_that_was_read_in_part_is_checked_as_it_was_read_although_another_is_wrong() {
    let (hub, node) = model_with_a_wrong_file();
    let (hash, workdir) = (sha256(&weights(1)), node.create("--fetch demand --files hf://o/m"));
    // Only this first answer is wrong, so a second copy would pass.
    hub.store.put(&hash, flipped(&weights(1), 0));
    read_a_byte(&workdir.join("m/model.bin"), 0).unwrap();
    hub.store.put(&hash, weights(1));
    let mut reader = Task::start(&node, None, "--fetch demand --files hf://o/m");
    assert!(reader.does("head -c 1 m/model.bin"));
    node.sh("sidefs run --fetch demand --files hf://o/m -- cksum m/model.safetensors").fails(&["expected sha256"]);
    assert!(!reader.does("cat m/model.bin"));
    reader.fails(&["expected sha256", &hash]);

    // The first container still holds the wrong copy, and not even a new server gives that to another.
    hub.store.put(&sha256(&weights(2)), weights(2));
    node.sh("sidefs reload; sidefs run --files hf://o/m -- cksum m/model.bin m/model.safetensors").ok();
}

/// A hub with the archive `a` that `pack` makes of `first` and `second`. It arrives with the byte at `offset` wrong.
fn wrong_archive(pack: &str, offset: usize) -> (Hub, Node, Vec<u8>) {
    let link = Link { first_byte: Duration::ZERO, per_connection: 4e6, total: 8e6 };
    let hub = Hub::with(Quirks { link: Some(link), ..Quirks::default() });
    let node = Node::start_in(hub.sandbox(), "");
    node.write("first", "one");
    node.write("second", weights(1));
    node.sh(pack).ok();
    let archive = fs::read(node.path("a")).unwrap();
    hub.commit("main", &[("a", &archive)]);
    hub.store.put(&sha256(&archive), flipped(&archive, offset));
    (hub, node, archive)
}

#[test]
fn no_task_gets_a_byte_of_a_wrong_tar() {
    // The wrong byte is in `first`, or in the time in gzip's header, which its CRC leaves out. Stray
    // bytes follow the end marker, so unpacking needs only the start.
    for (pack, offset) in [("tar cf a first; cat second >> a", 512), ("tar czf a first; cat second >> a", 4)] {
        let (hub, node, archive) = wrong_archive(pack, offset);
        let run = |options: &str| node.sh(&format!("sidefs run {options} --archives hf://o/m/a -- cat a/first"));
        let idle = Task::start(&node, None, "--archives hf://o/m/a");
        for options in ["--fetch demand", "", "--stop-on-error"] {
            assert_eq!(run(options).fails(&["expected sha256"]).stdout, "");
        }
        hub.store.put(&sha256(&archive), &archive);
        assert_eq!(run("").ok(), "one");
        idle.succeeds_silently();
    }
}

#[test]
fn a_tar_whose_cache_file_was_lost_is_checked_again() {
    let (hub, node, archive) = wrong_archive("tar cf a first second", 512);
    hub.store.put(&sha256(&archive), &archive);
    let mut task = Task::start(&node, None, "--archives hf://o/m/a");
    assert!(task.does("ls a/"));
    hub.store.put(&sha256(&archive), flipped(&archive, 512));
    node.sh("rm cache/v1/resources/*.raw").ok();
    assert!(!task.does("cat a/first"));
    task.fails(&["expected sha256"]);
}

#[test]
fn no_task_passes_on_the_names_of_a_zip_that_fails_its_sha256() {
    if !needs(&["zip"]) {
        return;
    }
    let (hub, node, archive) = wrong_archive("zip -q a.zip first second; mv a.zip a", 0);
    // No CRC covers the central directory, in which `second` becomes `recond`.
    let name = archive.windows(6).rposition(|bytes| bytes == b"second").unwrap();
    hub.store.put(&sha256(&archive), flipped(&archive, name));
    let run = |options: &str| node.sh(&format!("sidefs run {options} --archives hf://o/m/a -- ls a/"));
    for options in ["", "--stop-on-error"] {
        assert_eq!(run(options).fails(&["expected sha256"]).stdout, "");
    }

    // On demand the names are shown unchecked, and the kernel then has them for the next task too.
    let (sent, mut early) = (hub.store.bytes_sent(), Task::start(&node, None, "--fetch demand --archives hf://o/m/a"));
    assert!(early.does("ls a/ | grep recond"));
    assert!(hub.store.bytes_sent() - sent < 3 * MIB as u64);
    assert_eq!(run("").fails(&["expected sha256"]).stdout, "");
    early.fails(&["expected sha256"]);

    hub.store.put(&sha256(&archive), &archive);
    assert_eq!(run("").ok(), "first\nsecond");
}

#[test]
fn a_task_fails_if_what_it_read_is_lost_before_its_check() {
    let (hub, node) = model();
    let hash = sha256(&weights(1));
    for (uri, path) in [("hf://o/m", "m/model.bin"), ("hf://o/m/model.bin", "model.bin")] {
        for next in ["true", "sidefs reload", &format!("tail -c 1 {path}")] {
            node.sh("sidefs cache clean").ok();
            hub.store.put(&hash, flipped(&weights(1), 0));
            let mut reader = Task::start(&node, None, &format!("--fetch demand --files {uri}"));
            assert!(reader.does(&format!("head -c 1 {path}")));
            hub.store.put(&hash, weights(1));
            node.sh("rm cache/v1/resources/*.raw").ok();
            reader.does(next);
            let mut later = Task::start(&node, None, &format!("--files {uri}"));
            assert!(later.does(&format!("sha256sum {path} | grep {hash}")), "{next}");
            later.succeeds_silently();
            reader.fails(&["lost before its SHA-256 was checked"]);
        }
    }
}

#[test]
fn a_task_fails_if_what_it_read_was_on_a_disk_that_fails_before_its_check() {
    let (hub, _) = model();
    let node = Node::start_in(hub.sandbox(), "cache_dirs = ['cache', 'second']\nclean_interval = '50ms'");
    let mut reader = Task::start(&node, None, "--fetch demand --files hf://o/m");
    assert!(reader.does("head -c 1 m/model.bin"));
    node.sh("disk=$(dirname */v1/resources/*.raw); mv $disk $disk.gone").ok();
    eventually("it has been moved", || node.sh("ls */v1/resources/*.json").run().code == 0);
    reader.fails(&["lost before its SHA-256 was checked"]);
}

#[test]
fn losing_the_cache_file_fails_only_the_reader_of_a_file_that_had_not_passed() {
    let (_hub, node) = model();
    let [mut whole, mut part] = [(); 2].map(|()| Task::start(&node, None, "--fetch demand --files hf://o/m"));
    assert!(whole.does("cat m/model.bin") && part.does("tail -c 1 m/onnx/model.onnx"));
    node.sh("rm cache/v1/resources/*.raw").ok();
    part.fails(&["lost before its SHA-256 was checked"]);
    assert!(whole.does("cat m/model.bin m/config.json"));
    whole.succeeds_silently();
}

#[test]
fn a_guarded_task_that_cannot_be_traced_fetches_nothing_by_stat_and_gets_no_unchecked_byte() {
    if !needs_root() {
        return;
    }
    private_mounts_with_fuse();
    let (hub, mut sandbox) = (Hub::start(), Sandbox::owned_by(User::ALICE));
    let files = [("a", 1), ("b", 2), ("c", 3), ("sound", 4)].map(|(name, seed)| (name, weights(seed)));
    hub.commit("main", &files.each_ref().map(|(name, content)| (*name, &**content)));
    files[..3].iter().for_each(|(_, content)| drop(hub.store.put(&sha256(content), flipped(content, 0))));
    sandbox.environment.push(("HF_ENDPOINT".into(), hub.origin.url("")));
    // Nobody but root may trace a program that its user cannot read, which is how Yama treats all.
    shell("install -m 711 /usr/bin/stat /usr/bin/head .").current_dir(sandbox.path("bin")).ok();
    let node = Node::start_in(sandbox, "");
    let guarded = |task: &str| node.sh(&format!("sidefs run --stop-on-error --files hf://o/m -- sh -c '{task}'"));
    assert_eq!(guarded("stat -c %s m/sound").ok(), (6 * MIB).to_string());
    assert_eq!(hub.store.requests(), 0);
    guarded("head -c 1 m/sound > /dev/null").ok();

    // The wrong byte comes from the source, from a read before the open, or from one after it and a reload.
    let neighbour = |name| format!("sidefs run --fetch demand --files hf://o/m -- head -c 1 m/{name} > /dev/null");
    let after_open = format!("stat m/c > /dev/null; sidefs reload > /dev/null; {} && echo served", neighbour("c"));
    for task in ["head -c 1 m/a".to_owned(), format!("{}; head -c 1 m/b", neighbour("b")), after_open] {
        assert_eq!(guarded(&task).fails(&["expected sha256"]).stdout, "", "{task}");
    }
}

#[test]
fn a_manifest_does_not_pin_bytes_that_fail_the_stated_sha256() {
    let (_hub, node) = model_with_a_wrong_file();
    for uri in ["hf://o/m", "hf://o/m/model.safetensors"] {
        node.sh(&format!("sidefs manifest --checksum --files {uri}")).fails(&["expected sha256", "model.safetensors"]);
    }
}

#[test]
fn a_file_keeps_its_last_piece_when_its_neighbour_in_the_request_fails() {
    let hub = Hub::start();
    hub.commit("main", &[("a.lfs", b"there"), ("b.lfs", b"gone")]);
    fs::remove_file(hub.store.path(&sha256(b"gone"))).unwrap();
    let node = Node::start_in(hub.sandbox(), "");
    // A request covers several files only once the link has been measured.
    hub.commit("other", &[("a", &weights(1))]);
    node.sh("sidefs run --fetch eager --files hf://o/m@other -- true").ok();
    let workdir = node.create("--fetch background --files hf://o/m");
    eventually("the fill fails", || node.entry(&workdir, "m")["state"] == "failed");
    eventually("the first file is kept", || node.entry(&workdir, "m")["fetched_bytes"] == 5);
    fs::remove_file(hub.store.path(&sha256(b"there"))).unwrap();
    assert_eq!(fs::read(workdir.join("m/a.lfs")).unwrap(), b"there");
}

#[test]
fn a_way_that_has_left_the_hub_does_not_get_the_token_back() {
    if !private_network() {
        return;
    }
    let (hub, _) = model();
    hub.commit("main", &[("model.bin", &weights(1))]);
    // The hub leaves it to the store to describe the file, and the store names a place on the hub for it.
    hub.state().leaves_description_to_store = true;
    let (commit, hash, back) = (hub.commit("other", &[]), sha256(&weights(1)), hub.origin.url("chosen"));
    let about = format!("X-Repo-Commit: {commit}\r\nX-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {}", 6 * MIB);
    let answer = format!("HTTP/1.1 302 X\r\n{about}\r\nLocation: {back}\r\nContent-Length: 0\r\n\r\n");
    hub.store.intercept(move |_| Some(Trouble::Raw(answer.clone().into_bytes())));
    let node = Node::start_in(hub.sandbox(), "");
    let run = format!("HF_TOKEN={TOKEN} sidefs run --visibility private --files hf://o/m -- cksum m/model.bin");
    node.sh(&run).exits(125);
    let state = hub.state();
    assert!(state.asked.contains(&"/chosen".into()) && !state.asked_with_a_token.contains(&"/chosen".into()));
}

#[test]
fn allowed_prefixes_cover_the_endpoint_and_its_redirects() {
    let (hub, _) = model();
    let run = |prefixes: &[&str], uri: &str| {
        let node = Node::start_in(hub.sandbox(), &format!("allowed_prefixes = {prefixes:?}"));
        node.sh(&format!("sidefs run --files {uri} -- cksum m/model.bin")).run()
    };
    let (endpoint, store) = (hub.origin.url(""), hub.store_url());
    run(&["hf://o"], "hf://o/m").says(&["HF_ENDPOINT", "allowed_prefixes"]);
    run(&["hf://o/m", &endpoint, &store], "hf://o/other#m").says(&["allowed_prefixes"]);
    assert_eq!(hub.origin.requests(), 0);
    run(&["hf://o", &endpoint], "hf://o/m").says(&["allowed_prefixes"]);
    assert_eq!(hub.store.requests(), 0);
    assert_eq!(run(&["hf://o/m", &endpoint, &store], "hf://o/m@main").code, 0);
}

#[test]
fn a_users_own_endpoint_chooses_nobody_elses_bytes() {
    if !private_network() {
        return;
    }
    let ((_hub, node), other) = (model(), Hub::start());
    other.commit("main", &[("config.json", b"own")]);
    let run = "sidefs run --files hf://o/m -- cat m/config.json";
    assert_eq!(node.sh(&format!("HF_ENDPOINT={} {run}", other.origin.url(""))).ok(), "own");
    assert_eq!(node.sh(run).ok(), "one");
    assert_eq!(node.resources().iter().filter(|resource| resource["visibility"] == "public").count(), 1);
    let with_secret = other.origin.url("").replace("//", "//me:secret@");
    let refusal = node.sh(&format!("HF_ENDPOINT={with_secret} {run}")).fails(&["without user info"]);
    assert!(!refusal.stderr.contains("secret"));
}

/// Prints the start of a sentence's embedding, and whether safetensors maps the weights.
const EMBED: &str = r#"
import sys
from safetensors import safe_open
from transformers import AutoModel, AutoTokenizer

model, tokenizer = AutoModel.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
vector = model(**tokenizer("A cold start", return_tensors="pt")).last_hidden_state[0, 0, :4]
with safe_open(sys.argv[1] + "/model.safetensors", "pt") as weights, open("/proc/self/maps") as maps:
    print([round(value, 4) for value in vector.tolist()], "model.safetensors" in maps.read())
"#;

#[test]
fn transformers_loads_a_real_model_cold_in_several_processes_at_once() {
    if !Path::new(PYTHON).exists() {
        return skip("it needs transformers; `scripts/install-transformers` installs it");
    } else if !needs(&["curl"]) {
        return;
    }
    let mut sandbox = Sandbox::new();
    let is_for_the_network = |name: &str| name.starts_with("SSL_CERT_") || name.to_lowercase().ends_with("_proxy");
    sandbox.environment.extend(std::env::vars().filter(|(name, _)| is_for_the_network(name)));
    let node = Node::start_in(sandbox, "retry_for = '1min'");
    let config = REAL_MODEL.replace("hf://", "https://huggingface.co/") + "/resolve/main/config.json";
    if node.sh(&format!("curl -fsIL --max-time 20 {config}")).run().code != 0 {
        return say_skipped("it cannot get the model from huggingface.co");
    }
    node.write("embed.py", EMBED);
    let embed = format!("env HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 {PYTHON} $HOME/embed.py model");
    let workdir = node.create(&format!("--files {REAL_MODEL}#model"));
    let task = format!("sidefs run --files {REAL_MODEL}#model -- {embed}");
    let mut outputs: Vec<String> = std::thread::scope(|scope| {
        let tasks: Vec<_> = (0..3).map(|_| scope.spawn(|| node.sh(&task).ok())).collect();
        tasks.into_iter().map(|task| task.join().unwrap()).collect()
    });
    let size = workdir.join("model/model.safetensors").metadata().unwrap().len();
    let fetched = node.entry(&workdir, "model")["fetched_bytes"].as_u64().unwrap();
    assert!(fetched < size + 2 * MIB as u64, "{fetched}");

    // The model again, beside other formats that the real hub's mirrors may lack.
    let read = |name| (name, fs::read(workdir.join("model").join(name)).unwrap());
    let mut files =
        Vec::from(["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"].map(read));
    files.extend(["pytorch_model.bin", "tf_model.h5", "model.onnx", "rust_model.ot"].map(|name| (name, weights(1))));
    let hub = Hub::start();
    hub.commit("main", &files.iter().map(|(name, content)| (*name, &**content)).collect::<Vec<_>>());
    let at_mock = |script: &str| node.sh(script).env("HF_ENDPOINT", hub.origin.url("")).ok();
    outputs.push(at_mock(&format!("sidefs run --files hf://o/m#model -- {embed}")));
    assert_eq!(hub.store.bytes_sent(), size);

    // The hub's own client makes the local copy, which also shows that the mock speaks its protocol.
    let download = "import huggingface_hub; huggingface_hub.snapshot_download('o/m', local_dir='model')";
    let expected = at_mock(&format!("HF_HUB_DISABLE_TELEMETRY=1 {PYTHON} -c \"{download}\"; {embed}"));
    assert!(expected.ends_with("True") && outputs.iter().all(|output| *output == expected), "{expected} {outputs:?}");
}
