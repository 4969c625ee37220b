//! `sidefs run`: the task's streams, status, signals and output.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn streams_and_exit_statuses_are_passed_on() {
    let node = Node::start();
    let outcome = node.sh("echo in | sidefs run -- sh -c 'cat; echo err >&2; exit 7'").exits(7);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("in\n", "err\n"));
    node.sh("sidefs run -- sh -c 'kill -9 $$' || exit $?").exits(137);
    node.sh("sidefs run -- no-such-program").exits(127).says(&["no-such-program"]);
    node.sh("sidefs run -- /etc/passwd").exits(126);
    node.sh("sidefs run --no-such-option -- true").exits(125);
    node.sh("touch job.sh; sidefs run -- ./job.sh").exits(127).says(&["--files ./job.sh"]);
    assert_eq!(node.sh("sidefs run -files job.sh echo -files --keep").ok(), "-files --keep");
    assert!(node.containers().is_empty());
}

#[test]
fn signals_reach_the_task() {
    let node = Node::start();
    let task = "trap 'echo done > out; exit 3' TERM; echo ready; while :; do sleep 0.05; done";
    let mut run = node
        .sidefs(["run", "--output", "o", "--", "sh", "-c", task])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    BufReader::new(run.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    signal(run.id().into(), Signal::TERM);
    assert_eq!(run.wait().unwrap().code(), Some(3));
    assert_eq!(fs::read(node.path("o/out")).unwrap(), b"done\n");
}

#[test]
fn run_delivers_and_then_dies_of_the_tasks_signal_without_a_core_dump() {
    let node = Node::start();
    for number in [libc::SIGSEGV, libc::SIGQUIT, libc::SIGPIPE, libc::SIGKILL, libc::SIGRTMIN() + 1] {
        let task = format!("ulimit -c 0; touch {number}; kill -{number} $$");
        let script =
            format!("ulimit -c $(ulimit -Hc); exec env --default-signal sidefs run --output o -- sh -c '{task}'");
        let status = node.sh(&script).stderr(Stdio::null()).status().unwrap();
        assert_eq!((status.signal(), status.core_dumped()), (Some(number), false));
        assert!(node.path(&format!("o/{number}")).exists() && node.containers().is_empty());
    }
    assert_eq!(node.sidefs(["run", "--", "sh", "-c", "exit 130"]).status().unwrap().code(), Some(130));
}

#[test]
fn ctrl_c_stops_a_shells_loop_of_runs() {
    if !needs(&["script"]) {
        return;
    }
    let node = Node::start();
    node.write("loop", "for i in 1 2; do sidefs run --output o -- sh -c \"touch $i; echo ready; exec sleep 20\"; done");
    let mut terminal = node.sh("script -qec 'exec env --default-signal bash loop' /dev/null");
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keys, mut screen) = (terminal.stdin.take().unwrap(), BufReader::new(terminal.stdout.take().unwrap()));
    screen.read_line(&mut String::new()).unwrap();
    keys.write_all(b"\x03").unwrap();
    assert_eq!(terminal.wait().unwrap().code(), Some(130));
    assert_eq!(node.sh("ls o").ok(), "1");
    assert!(node.containers().is_empty());
}

#[test]
fn a_script_imports_the_module_shipped_beside_it() {
    if !needs(&["python3"]) {
        return;
    }
    let node = Node::start();
    node.write(
        "mapper.py",
        "import helper, os\nprint(helper.VALUE, os.environ['PYTHONPATH'] == '/first:' + os.getcwd())",
    );
    node.write("helper.py", "VALUE = 5");
    let outcome = node.sh("PYTHONPATH=/first sidefs run --files mapper.py,helper.py -- python3 mapper.py").exits(0);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("5 True\n", ""));
}

#[test]
fn a_swallowed_fetch_error_fails_the_run_unless_it_was_made_good() {
    let (node, origin) = (Node::start(), Origin::start());
    let (url, path) = (origin.put("f", "x"), origin.path("f").display().to_string());
    let run = |task: &str| {
        node.sidefs([
            "run",
            "--files",
            &url,
            "--",
            "sh",
            "-c",
            &format!("mv {path} {path}.gone; {task}; mv {path}.gone {path}"),
        ])
    };
    run("true").ok();
    run("cat f || true").exits(125).says(&["Failed to fetch `f`", &url, "404"]);
    run("cat f; sidefs reload").exits(125).says(&["Failed to fetch `f`"]);
    run("cat f; exit 9").exits(9).says(&["404"]);
    fs::rename(format!("{path}.gone"), &path).unwrap();
    assert_eq!(run(&format!("cat f; cp -p {path}.gone {path}; cat f; rm {path}")).ok(), "x");
}

#[test]
fn output_is_moved_out_and_never_overwrites() {
    let node = Node::start();
    node.write("f", "x");
    node.sh("sidefs run --id quiet --files f#a/f -- true; test ! -e sidefs-quiet").ok();
    let task = "sh -c 'mkdir -p d/e __pycache__; echo 1 > d/e/one; echo 2 > a/two; echo 3 > .three'";
    let outcome = node.sh(&format!("sidefs run --id t --files f#a/f -- {task}")).exits(0).says(&["sidefs-t"]);
    assert_eq!(outcome.stderr.lines().count(), 1);
    assert_eq!(node.sh("cd sidefs-t; find . ! -type d | LC_ALL=C sort; ls").ok(), "./.three\n./a/two\n./d/e/one\na\nd");

    node.sh("sidefs run --output sidefs-t -- sh -c 'mkdir d; echo 4 > d/four'; test -e sidefs-t/d/four -a -e sidefs-t/d/e/one").ok();
    node.sh("sidefs run --id clash --output sidefs-t -- sh -c 'echo new > .three'")
        .exits(125)
        .says(&[".three", "already exists"]);
    node.sh("sidefs cache clean").ok();
    node.restart();
    assert_eq!(node.containers()[0]["leftovers"], serde_json::json!([".three"]));
    node.sh("sidefs container remove clash").fails(&[".three", "--output", "--discard"]);
    assert_eq!(
        node.sh("sidefs container remove clash --output other; cat other/.three sidefs-t/.three").ok(),
        "new\n3"
    );
    node.sh("sidefs run --id gone --discard -- touch x; test ! -e sidefs-gone").ok();
    assert!(node.containers().is_empty());
}

#[test]
fn output_reaches_another_file_system_whole() {
    let (node, elsewhere) = (Node::start(), tempfile::tempdir_in("/dev/shm").unwrap());
    let task = "mkdir d; echo 1 > d/f; ln -s f d/link; chmod 640 d/f; touch -d @5 d/f";
    node.sidefs(["run", "--output"]).arg(elsewhere.path()).args(["--", "sh", "-c", task]).ok();
    assert_eq!(
        node.sh(&format!("cd {}; cat d/link; stat -c '%a %Y' d/f", elsewhere.path().display())).ok(),
        "1\n640 5"
    );
    assert!(node.containers().is_empty());
}

#[test]
fn a_kept_container_stays_for_inspection() {
    let node = Node::start();
    node.sh("echo x > f; sidefs run --id k --keep --files f -- cp f copy").exits(0).says(&["mnt/containers/k"]);
    assert_eq!(node.sh("cat mnt/containers/k/{f,copy}").ok(), "x\nx");
    node.sh("sidefs run --id k -- true").exits(125).says(&["already exists"]);
    assert_eq!(node.resources()[0]["references"], 1);
}

#[test]
fn link_into_touches_only_its_own_links() {
    let node = Node::start();
    node.sh("mkdir job; echo own > job/mapper; echo side > side; echo mine > job/taken").ok();
    let run =
        "cd job; sidefs run --link-into . --files mapper,../side#x/y -- sh -c 'cat mapper x/y; echo out > result'; ls";
    assert_eq!(node.sh(run).ok(), "own\nside\nmapper\nresult\ntaken");
    node.sh("sidefs run --link-into job --files side#taken -- touch ran")
        .exits(125)
        .says(&["job/taken", "already exists"]);
    assert_eq!(node.sh("cat job/taken; test ! -e job/ran").ok(), "mine");

    node.create("c --link-into job --files side");
    node.sh("sidefs run --link-into job --files side -- true").exits(125).says(&["job/side"]);
    node.sh("cp -P job/side dead; sidefs container remove c; test ! -L job/side; mv dead job/side").ok();
    assert_eq!(node.sh("sidefs run --link-into job --files side -- cat side; test ! -L job/side").ok(), "side");
}

#[test]
fn an_option_after_the_command_is_pointed_out_when_the_task_fails() {
    let node = Node::start();
    node.sh("sidefs run -- sh -c 'exit 1' --files f").exits(1).says(&["`--files` came after the command"]);
    assert_eq!(node.sh("sidefs run -- true --files f").exits(0).stderr, "");
}

#[test]
fn the_example_joins_ratings_with_movies() {
    if !needs(&["python3"]) {
        return;
    }
    let node = Node::start();
    let output = node.sh(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/movie-join/run")).ok();
    assert_eq!(output.lines().next(), Some("1\tMetropolis (1927)\t5\tloved it"));
    assert_eq!(output.lines().count(), 8);
}

#[test]
fn a_copy_to_another_file_system_waits_for_a_process_that_outlived_the_task() {
    let (node, elsewhere) = (Node::start(), tempfile::tempdir_in("/dev/shm").unwrap());
    let task = "exec 3> log; (sleep 0.5; echo late >&3) & echo early >&3";
    node.sidefs(["run", "--output"]).arg(elsewhere.path()).args(["--", "sh", "-c", task]).ok();
    assert_eq!(fs::read_to_string(elsewhere.path().join("log")).unwrap(), "early\nlate\n");
}

#[test]
fn a_signal_ends_a_run_whose_program_is_still_being_fetched() {
    let (node, origin) = (Node::with_config("timeout = '1h'"), Origin::start());
    origin.intercept(|request| request.is_get.then_some(Trouble::Stall));
    let mut run =
        node.sidefs(["run", "--archives", &origin.put("e.tgz", "x"), "--", "e.tgz/bin/python"]).spawn().unwrap();
    eventually("the fetch starts", || origin.requests() > 1);
    signal(run.id().into(), Signal::TERM);
    assert_eq!(run.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn output_that_a_process_makes_after_the_task_is_awaited_or_fails_the_run() {
    let node = Node::start();
    let run = |output: &str, task: &str| {
        node.sh(&format!("touch f; sidefs run --files f --output {output} -- sh -c '{task}'"))
    };
    run("late", "(sleep 0.5; echo computed > result) &").ok();
    assert_eq!(fs::read_to_string(node.path("late/result")).unwrap(), "computed\n");

    // What looks like a daemon is not waited for, but it is mentioned.
    node.sh("sidefs run -- sh -c 'cd /; sleep 20 > /dev/null 2>&1 &'").exits(0).says(&["left processes running"]);

    let outcome = run("cut", "exec > result 2> /dev/null; sleep 60 & echo $!").exits(125);
    signal(fs::read_to_string(node.path("cut/result")).unwrap().trim().parse().unwrap(), Signal::KILL);
    outcome.says(&["still writing `result`"]);
    // This one has its file open only for moments.
    let task = "(for i in $(seq 80); do echo $i >> result; sleep 0.1; done) > /dev/null 2>&1 &";
    run("appended", task).exits(125).says(&["still writing `result`"]);
}

#[test]
fn site_files_that_hang_do_not_hold_up_a_job_that_has_no_use_for_them() {
    let node = Node::start();
    let script = "echo x > f; mkfifo core-site.xml; HADOOP_CONF_DIR=$PWD timeout 60 sidefs run --files f -- cat f";
    assert_eq!(node.sh(script).ok(), "x");
}
