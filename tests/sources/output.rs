//! `--output URI`: uploads to real stores, which are read back through a node.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::Method;
use rustix::process::Signal;

use crate::emulators::Emulator;
use crate::hadoop_cluster::Hadoop;
use crate::s3_mock::{Mock, Reply};
use crate::s3_server::S3Server;
use crate::support::*;

/// A node whose clients have keys for the store at `endpoint`.
fn s3_node(server: &S3Server, endpoint: &str) -> Node {
    let mut sandbox = Sandbox::new();
    sandbox.environment.extend(server.env().into_iter().map(|(name, value)| (name.to_owned(), value)));
    sandbox.environment.push(("AWS_ENDPOINT_URL".into(), endpoint.into()));
    Node::start_in(sandbox, "")
}

/// Runs `test` for each store, with a new node and the URL of a directory that does not exist yet.
fn on_each(name: &str, test: impl Fn(&Node, &str)) {
    if let Some(server) = S3Server::get() {
        println!("over s3");
        test(&s3_node(server, &server.endpoint), &server.private().url(&format!("output/{name}")));
    }
    for server in Emulator::google().into_iter().chain(Emulator::azure()) {
        let url = server.url("private", &format!("output/{name}"));
        println!("at {url}");
        test(&server.node(""), &url);
    }
    let Some(hadoop) = Hadoop::shared() else { return };
    for scheme in ["hdfs", "webhdfs"] {
        println!("over {scheme}");
        test(&hadoop.node(""), &hadoop.via(scheme).url(&format!("output-{scheme}/{name}")));
    }
}

/// What `script` prints in the store's directory.
fn inside(node: &Node, url: &str, script: &str) -> String {
    node.sidefs(["run", "--files", &format!("{url}#d"), "--", "sh", "-ec", &format!("cd d/; {script}")]).ok()
}

const FILES: &str = "find . -type f | LC_ALL=C sort | xargs";

#[test]
fn a_tree_is_uploaded_and_what_a_store_cannot_hold_is_pointed_out() {
    on_each("tree", |node, url| {
        node.write("big", random_bytes(9 << 20, 1));
        node.write(
            "task",
            "mkdir -p a/b void; cp $HOME/big a/b/big; : > nothing; echo odd > 'a/%20?#+=&ä'; ln nothing a/same
            ln -s $PWD/a/b/big a/link; mkfifo pipe",
        );
        node.sh(&format!("sidefs run --output {url} -- sh -e $PWD/task")).exits(0).says(&[
            &format!("to `{url}`"),
            "symlink `a/link`",
            "empty directory `void`",
            "`pipe` holds no data",
        ]);
        assert_eq!(
            inside(node, url, &format!("cmp a/b/big $HOME/big; {FILES}; cat a/%* a/link.symlink")),
            "./a/%20?#+=&ä ./a/b/big ./a/link.symlink ./a/same ./nothing ./void/.empty\nodd\nb/big"
        );
        assert!(node.containers().is_empty());
        assert_eq!(node.sh("ls | grep -c : || true").ok(), "0");
    });
}

#[test]
fn nothing_is_replaced_and_a_failed_upload_can_be_finished() {
    on_each("clash", |node, url| {
        node.sh(&format!("sidefs run --output {url} -- sh -c 'mkdir d; echo old > d/f'")).ok();
        node.sh(&format!("sidefs run --id c --output {url} -- sh -c 'mkdir d; echo 1 > d/a; echo new > d/f'"))
            .exits(125)
            .says(&[&format!("`{url}/d/f` already exists"), "sidefs container remove c --output"]);
        let collect = format!("sidefs container remove c --output {url}");
        node.sh(&collect).fails(&["d/f` already exists"]);
        node.sh(&format!("cd mnt/containers/c/d; cat a; mv f g; cd /; {collect}")).ok();
        assert_eq!(inside(node, url, &format!("{FILES}; cat d/*")), "./d/a ./d/f ./d/g\n1\nold\nnew");
    });
}

#[test]
fn a_file_and_a_directory_never_share_a_name() {
    on_each("kinds", |node, url| {
        node.sh(&format!("sidefs run --output {url} -- sh -c 'mkdir d; echo old > d/f; : > z'")).ok();
        for (place, task) in [("", "echo new > d"), ("", "mkdir z; echo new > z/f"), ("/z", "echo new > f")] {
            node.sh(&format!("sidefs run --output {url}{place} -- sh -c '{task}'")).exits(125);
        }
        assert_eq!(inside(node, url, &format!("{FILES}; cat d/f")), "./d/f ./z\nold");
    });
}

#[test]
fn a_rebind_uploads_unless_a_name_is_taken() {
    on_each("rebind", |node, url| {
        let rebind = format!("echo $0 > mnt/containers/c/f; sidefs container rebind c --output {url}");
        node.create("c");
        node.sh(&rebind).arg("one").ok();
        node.sh(&rebind).arg("two").fails(&["already exists"]);
        node.sh(&format!("sidefs container remove c --output {url}/second/")).ok();
        assert_eq!(inside(node, url, "cat f second/f"), "one\ntwo");
        node.sh(&format!("sidefs run --output {url}/f -- echo ran >&2")).exits(125).says(&["is not a directory"]);
    });
}

#[test]
fn a_place_that_cannot_be_written_is_refused_before_the_task_starts() {
    let refused = |node: &Node, setting: &str, url: &str, cause: &str| {
        let outcome = node.sh(&format!("{setting} sidefs run --output {url} -- echo ran")).exits(125);
        assert_eq!(outcome.says(&[&format!("Cannot write to `{url}`"), cause]).stdout, "");
    };
    if let Some(server) = S3Server::get() {
        let node = s3_node(server, &server.endpoint);
        refused(&node, "", "s3://no-such-bucket/o", "the bucket does not exist");
        refused(&node, "AWS_SECRET_ACCESS_KEY=wrong", "s3://private/o", "refused access");
        refused(&node, "unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY;", "s3://public/o", "unsigned request");
    }
    let Some(hadoop) = Hadoop::shared() else { return };
    let node = hadoop.node("");
    hadoop.put("/output-closed/only", "x");
    for url in ["hdfs", "webhdfs"].map(|scheme| hadoop.via(scheme).url("output-closed")) {
        refused(&node, "HADOOP_USER_NAME=stranger", &format!("{url}/a/b"), "denied");
        node.sh(&format!("sidefs run --output {url}/a/b -- true")).ok();
        assert_eq!(inside(&node, &url, "ls -A"), "only");
    }
}

#[test]
fn a_secure_cluster_takes_output_with_a_ticket() {
    let Some(hadoop) = Hadoop::secure() else { return };
    hadoop.run(&["mkdir", "/output"]);
    hadoop.run(&["chown", "/output", "alice"]);
    for scheme in ["hdfs", "swebhdfs"] {
        let (node, url) = (hadoop.node(""), hadoop.via(scheme).url(&format!("output/{scheme}")));
        let run = format!("sidefs run --output {url} -- sh -c 'echo result > f'");
        node.sh(&run).exits(125).says(&["Cannot write to", "kinit"]);
        hadoop.credentials("kinit", &node.path("no-ticket"));
        node.sh(&run).ok();
        assert_eq!(inside(&node, &url, "cat f"), "result");
        assert!(hadoop.run(&["stat", &format!("/output/{scheme}/f")]).starts_with("644 alice"));
    }
}

#[test]
fn a_signal_stops_an_upload_and_leaves_no_part_of_it() {
    if !needs(&["strace"]) {
        return;
    }
    on_each("signal", |node, url| {
        node.sh("head -c 9M /dev/zero > $(sidefs container create c)/big").ok();
        // Each read of the file takes long, so that the signal comes in the middle of the upload.
        let interrupt = |sent: Signal| {
            let slowed = format!(
                "exec strace -Dfqq -o trace-$0 -P $PWD/cache/v1/scratch/c/big -e trace=pread64 \
                -e inject=pread64:delay_enter=1s sidefs container remove c --output {url}"
            );
            let remove = node.sh(&slowed).arg(sent.as_raw().to_string()).stderr(Stdio::piped()).spawn().unwrap();
            let trace = node.path(&format!("trace-{}", sent.as_raw()));
            eventually("it reads", || std::fs::read_to_string(&trace).is_ok_and(|it| it.contains("pread64")));
            signal(remove.id().into(), sent);
            let outcome = remove.wait_with_output().unwrap();
            assert_eq!(outcome.status.signal(), Some(sent.as_raw()), "{outcome:?}");
            String::from_utf8(outcome.stderr).unwrap()
        };
        assert!(interrupt(Signal::TERM).contains("sidefs container remove c --output"));
        if let Some(server) = url.starts_with("s3").then(S3Server::get).flatten() {
            let unfinished = server.request(Method::GET, "private?prefix=output%2Fsignal%2Fbig&uploads=", b"");
            assert!(!String::from_utf8_lossy(&unfinished).contains("<Upload>"));
        } else if !url.contains("hdfs") {
            node.sh(&format!("sidefs run --files {url} -- true")).fails(&["does not exist"]);
        } else {
            assert_eq!(inside(node, url, "ls -A"), "");
        }
        interrupt(Signal::KILL);
        node.sh(&format!("sidefs container remove c --output {url}")).ok();
        assert_eq!(inside(node, url, "ls -A; wc -c < big"), "big\n9437184");
    });
}

#[test]
fn an_upload_whose_answer_was_lost_counts_once_its_bytes_are_seen() {
    let Some(server) = S3Server::get() else { return };
    let is_stored = AtomicBool::new(false);
    let store = Mock::start(move |request| match &*request.method {
        "POST" => Reply::ok("<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"),
        "PUT" => {
            is_stored.store(true, Ordering::Relaxed);
            Reply::error(503, "SlowDown", "")
        }
        _ if is_stored.load(Ordering::Relaxed) && request.target.ends_with("/o/f") => Reply::object("result\n"),
        _ => Reply::error(404, "NoSuchKey", ""),
    });
    let node = s3_node(server, &store.endpoint);
    node.sh("sidefs run --output s3://bucket/o -- sh -c 'echo result > f'").ok();
    let puts: Vec<_> = store.seen().into_iter().filter(|request| request.method == "PUT").collect();
    assert_eq!(puts.iter().map(|put| put.header("if-none-match")).collect::<Vec<_>>(), ["*"]);
    assert!(node.containers().is_empty());
}

#[test]
fn files_are_uploaded_at_the_same_time() {
    let (Some(server), true) = (S3Server::get(), needs(&["strace"])) else { return };
    let node = s3_node(server, &server.endpoint);
    // A read that is held up shows as unfinished only if another starts meanwhile.
    node.sh("cd $(sidefs container create c); echo 1 | tee a b; cd -; real=$PWD/cache/v1/scratch/c
        strace -fqq -o trace -P $real/a -P $real/b -e trace=pread64 -e inject=pread64:delay_enter=3s \
        sidefs container remove c --output s3://private/output/together; grep unfinished trace")
        .ok();
}
