//! Promise 10: `run` exits 0 only if no read of its own task failed for good.

use std::fs;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::support::*;

const ALICE: Option<User> = Some(User::ALICE);
const BOB: Option<User> = Some(User::BOB);

/// Refusals are not retried, so they fail a read at once.
fn refuse(origin: &Origin) {
    origin.intercept(|_| Some(Trouble::Status(403)));
}

/// A file `f`, a tgz `t` and a zip `z`, none of which is fetched in the background. The archives have `a` and `b`.
fn three_kinds(node: &Node, origin: &Origin) -> String {
    node.write("a", random_bytes(8 << 20, 1));
    node.write("b", "b");
    node.sh("tar cf - b a | gzip -1 > t.tgz; zip -q0 z.zip a b").ok();
    origin.copy(node, &["a", "t.tgz", "z.zip"]);
    let [f, t, z] = ["a", "t.tgz", "z.zip"].map(|name| origin.url(name));
    format!("--fetch demand --files {f}#f --archives {t}#t,{z}#z")
}

/// Each way to fail: what works beforehand, what then fails, and something else that works afterwards.
const READS: [(&str, &str, &str); 7] = [
    ("true", "cat f", "cat t/b"),
    ("true", "cat t/a", "cat t/b"),
    ("true", "ls t/", "cat t/b"),
    ("head -c 1 f", "tail -c 1 f", "head -c 1 f"),
    ("head -c 1 f", "dd if=f bs=4096 skip=2000 count=1", "dd if=f bs=4096 skip=1980 count=20"),
    ("exec 7< f", "python3 -c 'import os; os.pread(7, 1, 8_000_000)'", "head -c 1 f"),
    ("ls z/", "dd if=z/a bs=4096 skip=1000 count=1", "cat z/b"),
];

#[test]
fn a_failure_belongs_to_the_task_that_got_it_and_only_its_own_success_at_that_read_clears_it() {
    if !needs_root() || !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    let options = three_kinds(&node, &origin);
    for (before, read, other) in READS {
        let [mut failed, mut retried, mut bystander, mut neighbour] =
            [ALICE, ALICE, ALICE, BOB].map(|user| Task::start(&node, user, &options));
        assert!(failed.does(before) && retried.does(before), "{before}");
        refuse(&origin);
        assert!(!failed.does(read) && !retried.does(read), "{read}");
        origin.behave();
        assert!(failed.does(other) && neighbour.does(before) && neighbour.does(read), "{read}");
        // The neighbour has filled the kernel's caches, which are told to forget that a moment later.
        for _ in 0..5 {
            assert!(retried.does(&format!("sleep 0.05; {read}")) && bystander.does("true"), "{read}");
        }
        failed.fails(&["Failed to fetch", "403"]);
        [retried, bystander, neighbour].into_iter().for_each(Task::succeeds_silently);
        node.sh("sidefs cache clean").ok();
    }
}

#[test]
fn a_stranger_or_a_background_fetch_that_fails_changes_nothing_for_a_task() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    let mut task = Task::start(&node, None, &format!("--id held {}", three_kinds(&node, &origin)));
    assert!(task.does("head -c 1 f"));
    refuse(&origin);
    node.sh("find mnt/archives").fails(&["ermission denied"]);
    node.sh("cat mnt/containers/held/f").fails(&["ermission denied"]);
    // The kernel reads ahead of this into what cannot be fetched, but the task never gets there.
    let cached = node.sh("{ cat mnt/containers/held/f || true; } | wc -c").ok();
    assert!(task.does(&format!("dd if=f iflag=nocache count=0; dd if=f bs=4096 count=$(({cached} / 4096))")));
    task.succeeds_silently();
}

#[test]
fn a_failure_is_charged_wherever_in_the_task_it_happens() {
    let (node, origin) = (Node::start(), Origin::start());
    let options = format!("--discard --fetch demand --files {}", origin.put("f", random_bytes(8 << 20, 1)));
    let python = "python3 -c 'import mmap, os, threading; file = open(\"f\", \"rb\", buffering=0)";
    let readers = [
        "(cd /; setsid sh -c 'sleep 0.2; tail -c 1 $0/f; touch $0/done' $OLDPWD &); until [ -e done ]; do sleep 0.05; done",
        &format!("{python}; thread = threading.Thread(target=file.read); thread.start(); thread.join()'"),
        &format!("{python}; mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[-1]'"),
        "dd if=f iflag=direct bs=1M skip=7",
        "cp f copy",
    ];
    for (reader, keep) in readers.into_iter().map(|it| (it, false)).chain([("tail -c 1 f", true)]) {
        let mut task =
            Task::start(&node, None, &options.replace("--discard", if keep { "--keep" } else { "--discard" }));
        assert!(task.does("head -c 1 f"));
        refuse(&origin);
        task.does(reader);
        origin.behave();
        task.fails(&["Failed to fetch `f`", "403"]);
    }

    // The inner task's failure is its own, and reaches the outer one only as an exit status.
    let mut outer = Task::start(&node, None, &options);
    let (source, inner) = (origin.path("f"), format!("sidefs run {options} -- sh -c 'rm $0; cat f; true'"));
    assert!(outer.does(&format!("{inner} {}; [ $? = 125 ]", source.display())));
    outer.succeeds_silently();
}

#[test]
fn stop_on_error_kills_the_task_before_it_sees_the_error() {
    let (node, origin) = (Node::start(), Origin::start());
    let options = format!("--stop-on-error --output out --files {},{}", origin.put("f", "x"), origin.put("g", "x"));
    let [mut careless, mut fine] = [(); 2].map(|()| Task::start(&node, None, &options));
    assert!(careless.does("cat g; touch before") && fine.does("cat g"));
    // The guards have to find the next server.
    signal(node.server_pid(), Signal::KILL);
    refuse(&origin);
    assert!(!careless.does("(cat f; touch after); touch after"));
    careless.fails(&["Failed to fetch `f`", "403"]);
    assert_eq!(node.sh("ls out").ok(), "before");
    fine.succeeds_silently();

    // The logger is a child of `run`, but no part of its task.
    let logged = format!("exec 2> >(cat >&2); exec sidefs run --stop-on-error --files {} -- cat f", origin.url("f"));
    origin.intercept(|request| request.is_get.then_some(Trouble::Status(403)));
    node.sh(&logged).exits(125).says(&["Failed to fetch `f`"]);
}

#[test]
fn a_verdict_outlives_crashes_reloads_and_steps_of_the_clock() {
    if !needs(&["faketime"]) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.write("offset", "+0");
    let library = shell("faketime -m -f +0 printenv LD_PRELOAD").ok();
    let offset = sandbox.path("offset").display().to_string();
    let faked = [
        ("LD_PRELOAD", library.as_str()),
        ("FAKETIME_TIMESTAMP_FILE", &offset),
        ("FAKETIME_NO_CACHE", "1"),
        ("DONT_FAKE_MONOTONIC", "1"),
        ("NO_FAKE_STAT", "1"),
    ];
    sandbox.environment.extend(faked.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let (node, origin) = (Node::start_in(sandbox, ""), Origin::start());
    let options = format!("--files {}", origin.put("f", "x"));
    let [mut failed, mut retried] = [(); 2].map(|()| Task::start(&node, None, &options));
    node.sh("echo -3600 > next; mv next offset").ok();
    refuse(&origin);
    assert!(!failed.does("cat f") && !retried.does("cat f"));
    origin.behave();
    signal(node.server_pid(), Signal::KILL);
    node.sh("sidefs reload").ok();
    assert!(retried.does("cat f"));
    signal(node.server_pid(), Signal::KILL);
    failed.fails(&["Failed to fetch `f`", "403"]);
    retried.succeeds_silently();
}

#[test]
fn a_reload_or_a_crash_as_run_ends_changes_no_verdict() {
    let node = Node::start();
    (0..20).for_each(|index| drop(node.write(&format!("src/{index}"), "x")));
    let run = |index: u32| {
        let options = format!("--visibility application --output out/{index} --files 'src/*',g{index}#g");
        let task =
            if index.is_multiple_of(2) { "cat 1 > r".to_owned() } else { format!("rm $HOME/g{index}; cat g; true") };
        node.sh(&format!("echo x > g{index}; touch -d '-1 min' g{index}; sidefs run {options} -- sh -c '{task}'"))
    };
    std::thread::scope(|scope| {
        let runs = scope.spawn(|| {
            for index in (0..30).step_by(2) {
                assert!(!run(index).exits(0).stderr.contains("error"));
                assert_eq!(fs::read(node.path(&format!("out/{index}/r"))).unwrap(), b"x");
                run(index + 1).exits(125).says(&["Failed to fetch `g`"]);
            }
        });
        for round in (0..200).take_while(|_| !runs.is_finished()) {
            match round % 2 {
                0 => drop(node.sh("sidefs reload").ok()),
                _ => signal(node.server_pid(), Signal::KILL),
            }
            std::thread::sleep(std::time::Duration::from_millis(150));
        }
    });
}

#[test]
fn a_task_that_loses_its_node_or_its_container_has_failed() {
    let (node, origin) = (Node::start(), Origin::start());
    let options = format!("--files {}", origin.put("f", "x"));
    let [while_down, mut after] = [(); 2].map(|()| Task::start(&node, None, &options));
    signal(node.status()["supervisor_pid"].as_i64().unwrap(), Signal::KILL);
    eventually("the node is gone", || node.sh("sidefs status").run().code != 0);
    assert!(!after.does("cat f"));
    while_down.fails(&["No node is running"]);
    node.mount();
    node.sh("sidefs reload").ok();
    after.fails(&["The node went down while the task ran"]);

    let [removed, replaced] =
        ["removed", "replaced"].map(|id| Task::start(&node, None, &format!("--id {id} --discard")));
    node.sh("sidefs container remove removed; sidefs container remove replaced").ok();
    let mut successor = Task::start(&node, None, &format!("--id replaced --output out {options}"));
    assert!(successor.does("cp f result"));
    [removed, replaced].into_iter().for_each(|task| task.fails(&["was removed or lost while its task ran"]));
    assert_eq!((successor.exit().code, node.sh("cat out/result").ok().as_str()), (0, "x"));
}

#[test]
fn one_process_that_reads_up_to_its_failure_again_has_not_made_it_good() {
    let (node, origin) = (Node::start(), Origin::start());
    let (url, source) = (origin.put("f", random_bytes(8 << 20, 1)), origin.path("f").display().to_string());
    let script = "import os, sys
def read(limit):
    with open('f', 'rb', buffering=0) as file:
        try:
            while file.tell() < limit: file.read(4096)
        except OSError: pass
        return file.tell()
read(1)
os.rename(sys.argv[1], sys.argv[1] + '.gone')
failed_at = read(8 << 20)
os.rename(sys.argv[1] + '.gone', sys.argv[1])
assert read(failed_at - 8192) == failed_at - 8192 and read(failed_at - 8192) < failed_at";
    node.sidefs(["run", "--fetch", "demand", "--files", &url, "--", "python3", "-c", script, &source])
        .exits(125)
        .says(&["404"]);
}

#[test]
fn a_retry_counts_however_often_a_neighbour_has_read_the_same_page() {
    let (node, origin) = (Node::start(), Origin::start());
    let options = format!("--fetch demand --files {}", origin.put("f", random_bytes(8 << 20, 1)));
    let [mut retried, mut neighbour] = [(); 2].map(|()| Task::start(&node, None, &options));
    let read = "python3 -c 'import os, sys, time; [(time.sleep(0.02), os.pread(7, 1, 8_000_000)) for _ in range(int(sys.argv[1]))]'";
    assert!(retried.does("exec 7< f") && neighbour.does("exec 7< f"));
    refuse(&origin);
    assert!(!retried.does(&format!("{read} 1")));
    origin.behave();
    assert!(neighbour.does(&format!("{read} 100")) && retried.does(&format!("{read} 25")));
    [retried, neighbour].into_iter().for_each(Task::succeeds_silently);
}

#[test]
fn the_reads_of_a_process_that_finishes_the_output_after_the_task_count() {
    let (node, origin) = (Node::start(), Origin::start());
    let options = format!("--files {},{}", origin.put("good", "12345"), origin.put("bad", "x"));
    origin.intercept(|request| (request.is_get && request.target == "/bad").then_some(Trouble::Status(403)));
    let run = |name: &str| {
        let task = format!("exec > {name}.count 2> /dev/null; (sleep 0.5; cat {name} | wc -c) &");
        node.sh(&format!("sidefs run --output out {options} -- sh -c '{task}'"))
    };
    run("good").ok();
    assert_eq!(node.sh("cat out/good.count").ok(), "5");
    run("bad").exits(125).says(&["Failed to fetch `bad`"]);
}

#[test]
fn a_failure_that_the_first_release_noted_outlives_the_reload_from_it() {
    let (node, origin) = (Node::start(), Origin::start());
    let [failed, fine] =
        ["failed", "fine"].map(|id| Task::start(&node, None, &format!("--files {}", origin.put(id, "x"))));
    for resource in node.resources() {
        let year = if resource["uri"] == origin.url("failed") { 9000 } else { 2000 };
        let fault = r#"{"cause":"other","message":"it was down","hint":null,"retry_after":null}"#;
        let noted = format!(r#"[{{"attempt":"Open","fault":{fault},"when":"{year}-01-01T00:00:00Z"}}]"#);
        node.write(&format!("cache/v1/resources/{}.failures", resource["id"].as_str().unwrap()), noted);
    }
    node.sh(r#"sed -i 's/,"maker":.*/}/' cache/v1/containers/*; sidefs reload"#).ok();
    failed.fails(&["Failed to fetch `failed`", "it was down"]);
    fine.succeeds_silently();
}

#[test]
fn a_fill_that_outlives_its_task_leaves_the_resource_partial_and_the_next_task_silent() {
    let slow = Link { per_connection: 4e6, total: 4e6, ..Link::STORE };
    let (node, origin) = (Node::start(), Origin::with(Quirks { link: Some(slow), ..Quirks::default() }));
    let options = format!("--visibility private --files {}", origin.put("f", random_bytes(64 << 20, 1)));
    for _ in 0..2 {
        let mut task = Task::start(&node, None, &options);
        assert!(task.does("head -c 1 f"));
        task.succeeds_silently();
        eventually("the fill has stopped", || node.status()["fetches_in_flight"] == 0);
        assert_eq!((&node.resources()[0]["state"], &node.resources()[0]["error"]), (&"partial".into(), &().into()));
    }
}

#[test]
fn a_stored_member_that_fails_its_crc_is_taken_back_from_every_task_that_read_of_it() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    node.write("big", random_bytes(40 << 20, 1));
    node.sh("echo small > small; zip -0q z.zip big small").ok();
    fs::File::options().write(true).open(node.path("z.zip")).unwrap().write_all_at(b"flip", 1000).unwrap();
    origin.copy(&node, &["z.zip"]);
    let options = format!("--fetch demand --archives {}#z", origin.url("z.zip"));
    let [mut first, mut cached, mut whole, mut other] = [(); 4].map(|()| Task::start(&node, None, &options));
    // The second of these is served by the kernel alone.
    assert!(first.does("exec 7< z/big; head -c 2000 z/big") && cached.does("head -c 2000 z/big"));
    assert!(other.does("stat z/big; cat z/small"));
    signal(node.server_pid(), Signal::KILL);
    assert!(!whole.does("cat z/big"));

    let damage = ["the member `big`", "expected CRC"];
    eventually("its pages are dropped", || !first.does("head -c 2000 z/big"));
    [first, cached, whole].into_iter().for_each(|task| task.fails(&damage));
    other.succeeds_silently();
    assert_eq!(node.resources()[0]["state"], "failed");
    for _ in 0..2 {
        let next =
            node.sh(&format!("sidefs run {options} -- sh -c 'head -c 2000 z/big; true'")).exits(125).says(&damage);
        assert_eq!(next.stdout, "");
        node.sh("sidefs reload").ok();
    }

    // A task that reads only the start is told too, although it ends long before the rest has come.
    node.sh("sidefs cache clean").ok();
    let link = Link { per_connection: 10e6, total: 20e6, ..Link::STORE };
    let slow = Origin::serving(&origin.path(""), Quirks { link: Some(link), ..Quirks::default() });
    let run = |task: &str| node.sh(&format!("sidefs run --archives {}#z -- {task}", slow.url("z.zip")));
    run("ls -l z/").ok();
    run("head -c 2000 z/big").exits(125).says(&damage);
    // Nor does giving the entry up help it.
    node.sh("sidefs cache clean").ok();
    let run = |options: &str| node.sh(&format!("sidefs run --archives {}#z {options}", slow.url("z.zip")));
    run("--id c -- sh -c 'head -c 2000 z/big; sidefs container rebind c'").exits(125).says(&damage);
    node.sh("sidefs cache clean").ok();
    run("--id c -- sh -c 'cd z; sidefs container rebind c; head -c 2000 big'").exits(125).says(&damage);
    // A guarded task could report success by itself, so it gets no byte.
    node.sh("sidefs cache clean").ok();
    let guarded = run("--stop-on-error -- head -c 2000 z/big").run();
    assert!(guarded.code != 0 && guarded.says(&damage).stdout.is_empty());

    // If the rest never comes, what it read is in doubt. A task that fetches on demand has brought the start.
    let mut first = Task::start(&node, None, &options);
    assert!(first.does("head -c 2000 z/big"));
    origin.intercept(|request| request.is_get.then_some(Trouble::Status(404)));
    let [mut reads, mut looks] = [(); 2].map(|()| Task::start(&node, None, &options.replace("demand", "lazy")));
    assert!(reads.does("head -c 2000 z/big") && looks.does("ls -l z/; test -r z/big"));
    // Neither a neighbour's fetch mode nor its reads put these two in doubt.
    first.succeeds_silently();
    looks.succeeds_silently();
    reads.fails(&["Cannot check the CRC", "z.zip"]);
}

#[test]
fn the_wait_for_a_sound_members_crc_holds_up_no_neighbour_and_outlasts_a_rebind() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    node.write("big", random_bytes(40 << 20, 1));
    node.sh("zip -0q z.zip big").ok();
    origin.copy(&node, &["z.zip"]);
    let options = |link: Link| {
        let slow = Origin::serving(&origin.path(""), Quirks { link: Some(link), ..Quirks::default() });
        (format!("--visibility private --archives {}#z", slow.url("z.zip")), slow)
    };
    let (rebound, _origin) = options(Link { per_connection: 10e6, total: 20e6, ..Link::STORE });
    node.sh(&format!("sidefs run {rebound} --id c -- sh -c 'head -c 9 z/big; sidefs container rebind c'")).ok();
    // The archive is held for the check, and no longer.
    let (held, _origin) = options(Link { per_connection: 10e6, total: 20e6, ..Link::STORE });
    let released = "until sidefs cache clean; sidefs cache list --json | grep -qx ..; do sleep 0.2; done";
    node.sh(&format!("sidefs run {held} --id c -- sh -c 'head -c 9 z/big; sidefs container rebind c; {released}'"))
        .ok();
    // The member is opened before the rebind, and first read after it.
    let (late, _origin) = options(Link { per_connection: 4e6, total: 8e6, ..Link::STORE });
    node.sh(&format!(
        "sidefs run {late} --id c -- sh -c '{{ sidefs container rebind c; head -c 9; }} < z/big; sleep 3'"
    ))
    .ok();

    // This link would take minutes for the member.
    let (endless, _origin) = options(Link { per_connection: 1e5, total: 4e5, ..Link::STORE });
    let guarded =
        "sidefs run --stop-on-error $OPTIONS -- sh -c 'test ! -e z/absent; echo $$ > $0; exec cat z/big' $PWD/pid";
    let script = format!(
        "OPTIONS='{endless}'; {guarded} > /dev/null 2>&1 &
        until [ -s pid ]; do sleep 0.05; done; sleep 0.5
        sidefs run $OPTIONS -- stat -c %s z/big; kill -KILL $(cat pid); wait"
    );
    assert_eq!(node.sh(&script).ok(), (40 << 20).to_string());
}
