//! Entry names, wildcards and directories.

use std::fs;

use crate::support::*;

#[test]
fn two_sources_for_one_name_are_refused_and_a_repeat_is_harmless() {
    let (node, origin) = (Node::start(), Origin::start());
    node.sh("mkdir a b; echo 1 > a/x.jar; echo 2 > b/x.jar").ok();
    node.sh("sidefs run --files a/x.jar --libjars b/x.jar -- true").exits(125).says(&["a/x.jar", "b/x.jar"]);
    node.sh("sidefs run --files a/x.jar#d,b/x.jar#d/e -- true").exits(125).says(&["a/x.jar", "b/x.jar"]);
    assert_eq!(node.sh("sidefs run -files a/x.jar,./a/x.jar -libjars a/x.jar -- ls").ok(), "x.jar");
    let url = origin.put("f", "12345");
    assert_eq!(node.sh(&format!("sidefs run --files {url}#one --files {url}#two -- cat one two")).ok(), "1234512345");
    assert_eq!(origin.bytes_sent(), 5);
}

#[test]
fn bad_names_and_lists_are_refused_with_their_cause() {
    let node = Node::start();
    node.sh("echo x > f; mkfifo pipe").ok();
    let cases = [
        ("f#/etc/x", "absolute"),
        ("f#a/../../x", "`..`"),
        ("f#", "no name"),
        ("f,,f", "empty item"),
        ("pipe", "neither a regular file"),
        ("gopher://127.0.0.1/f", "scheme `gopher`"),
        ("file://f", "does not end in a file name"),
        ("http://127.0.0.1:x/f", "not a valid URI"),
        ("\u{1b}[2Jf", "\\u{1b}[2Jf"),
    ];
    for (list, cause) in cases {
        node.sidefs(["run", "--files", list, "--", "true"]).exits(125).says(&[cause]);
    }
    node.sh("sidefs container create ../x").fails(&["not a valid container id"]);
    assert!(node.containers().is_empty());
}

#[test]
fn names_as_people_type_them_work() {
    let (node, origin) = (Node::start(), Origin::start());
    node.write("my data 100%.txt", "a");
    node.write("c#.txt", "c");
    origin.put("b b.txt", "b");
    let list = format!("~/my data 100%.txt, {}?x=1 ,c#.txt#deep/er/c", origin.url("b%20b.txt"));
    assert_eq!(
        node.sidefs(["run", "--files", &list, "--", "cat", "my data 100%.txt", "b b.txt", "deep/er/c"]).ok(),
        "abc"
    );
    assert!(node.containers().is_empty());
}

#[test]
fn a_wildcard_links_each_match_and_takes_no_name() {
    let node = Node::start();
    node.sh("mkdir -p dir/sub; echo 1 > dir/a.txt; echo 2 > dir/b.jar; echo 3 > dir/sub/c").ok();
    assert_eq!(node.sh("sidefs run --files 'dir/*' -- sh -c 'ls; cat sub/c'").ok(), "a.txt\nb.jar\nsub\n3");
    assert_eq!(node.sh("sidefs run --files 'dir/*.txt' -- ls").ok(), "a.txt");
    assert_eq!(node.sh("sidefs run --libjars 'dir/*' -- ls").ok(), "b.jar");
    node.sh("sidefs run --files 'dir/*.txt#t' -- true").exits(125).says(&["wildcard", "`t`"]);
    node.sh("sidefs run --files 'dir/*.csv' -- true").exits(125).says(&["nothing matches"]);
}

#[test]
fn a_directory_is_one_resource_pinned_by_its_listing() {
    let node = Node::start();
    node.write("d/sub/big", random_bytes(3 << 20, 1));
    let build = "echo out > outside; cd d; mkdir empty; : > zero; for i in $(seq 200); do echo $i > sub/f$i; done
        ln -s sub/f1 inner; ln -s ../outside outer; tar cf packed.tar zero; touch $'odd \\xe9#?%'";
    node.sh(build).ok();
    let first = node.create("one --files d");
    assert_eq!(node.entry(&first, "d")["fetched_bytes"], 0);
    node.sh("diff -r d mnt/containers/one/d/; test $(readlink mnt/containers/one/d/inner) = sub/f1").ok();

    node.write("d/sub/f7", "changed");
    let second = node.create("--files d --fetch demand");
    assert_eq!(fs::read(first.join("d/sub/f7")).unwrap(), b"7\n");
    node.write("d/sub/f7", "changed again");
    assert_eq!(errno(fs::read(second.join("d/sub/f7"))), libc::ESTALE);
}

#[test]
fn links_in_a_shipped_directory_lead_where_they_did() {
    let node = Node::start();
    let build = "mkdir -p project ext/lib; echo real > ext/conf; echo wrong > project/conf
        ln -s ../conf ext/lib/c; ln -s ../ext/lib project/lib; ln -s lib/../conf project/through";
    assert_eq!(
        node.sh(&format!("{build}; sidefs run --files project -- cat project/lib/c project/through")).ok(),
        "real\nreal"
    );
}

#[test]
fn a_changed_file_in_a_shipped_directory_fails_alone_and_by_name() {
    let node = Node::start();
    node.sh("mkdir d; for name in a b c; do echo $name > d/$name; done").ok();
    let run = |task: &str| node.sh(&format!("sidefs run --files d -- sh -c \"echo more >> $PWD/d/b; {task}\""));
    assert_eq!(run("cat d/c d/a").ok(), "c\na");
    run("cat d/b").exits(1).says(&["d/b`: the source changed"]);
}
