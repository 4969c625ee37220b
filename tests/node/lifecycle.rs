//! References, applications and rebinding.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn an_applications_resources_go_when_it_has_finished_and_its_last_container_has() {
    let (node, origin) = (Node::start(), Origin::start());
    let options = format!("--files {} --visibility application", origin.put("f", "abc"));
    node.sh(&format!("sidefs run {options} -- cat f")).ok();
    assert!(node.resources().is_empty());

    node.sh(&format!("for app in a a b; do sidefs run --app $app {options} -- cat f; done")).ok();
    assert_eq!((node.resources().len(), origin.bytes_sent()), (2, 9));
    let (holder, bystander) = (node.create(&format!("--app a {options}")), node.create("--app a"));
    assert!(fs::read_link(holder.join("f")).unwrap().to_str().unwrap().contains("/files/apps/"));
    node.sh("sidefs app finish a; sidefs app finish b; sidefs app finish unknown").ok();
    node.remove(&holder);
    assert_eq!(node.resources().len(), 1);
    node.remove(&bystander);
    assert!(node.resources().is_empty() && node.cache_files("").is_empty());
}

#[test]
fn a_killed_run_holds_its_resources_until_its_task_exits_and_keeps_its_output() {
    let node = Node::with_config("target_size = 0");
    node.write("f", "x");
    for (id, task) in [("quiet", "echo; read _; cat f"), ("writer", "echo; read _; cat f; echo result > out")] {
        let mut run = node.sidefs(["run", "--id", id, "--files", "f", "--", "sh", "-c", task]);
        let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, mut output) = (run.stdin.take().unwrap(), run.stdout.take().unwrap());
        output.read_exact(&mut [0]).unwrap();
        signal(run.id().into(), Signal::KILL);
        run.wait().unwrap();
        signal(node.server_pid(), Signal::KILL);
        node.sh("sleep 0.2; sidefs cache clean").ok();
        assert_eq!(node.resources()[0]["references"], 1);
        drop(input);
        assert_eq!(std::io::read_to_string(output).unwrap(), "x");
        eventually("the resource is released", || node.resources().is_empty());
    }
    assert_eq!(node.containers().len(), 1);
    assert!(node.sh("sidefs container list").ok().contains("output not moved"));
    assert_eq!(node.sh("sidefs container remove writer --output o; cat o/out").ok(), "result");
}

#[test]
fn the_debug_delay_keeps_a_finished_container_for_a_while() {
    let node = Node::with_config("debug_delay = '3s'\ntarget_size = 0");
    assert_eq!(node.sh("echo x > f; sidefs run --id c --files f -- true; cat mnt/containers/c/f").ok(), "x");
    assert_eq!(node.containers()[0]["state"], "finished");
    eventually("it goes", || node.containers().is_empty() && node.resources().is_empty());
}

#[test]
fn after_a_rebind_nothing_old_shows_but_open_files_stay_readable() {
    let node = Node::with_config("target_size = 0");
    node.write("v1/big", random_bytes(1 << 20, 1));
    node.sh("mkdir v2; echo 1 > v1/f; echo 2 > v2/f; tar czf 1.tgz -C v1 .; tar czf 2.tgz -C v2 .").ok();
    let workdir = node.create("c --files v1/f,v1/f#old,v1/f#d/deep --archives 1.tgz#e");
    let held = File::open(&workdir).unwrap();
    let inside = |script: &str| {
        node.sh(&format!("cd /proc/{}/fd/{}; {script}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&held)))
            .ok()
    };
    assert_eq!(
        inside("cat f old e/f d/deep; ! cat new; mkdir sub; echo kept > sub/scratch; ls -lR > /dev/null"),
        "1\n1\n1\n1"
    );
    let (member, scratch) =
        (File::open(workdir.join("e/big")).unwrap(), File::open(workdir.join("sub/scratch")).unwrap());

    let rebind = "sidefs container rebind c --files v2/f,v2/f#new --archives 2.tgz#e";
    node.sh(rebind).fails(&["`sub`", "--discard"]);
    node.sh(&format!("{rebind} --discard --files absent")).fails(&["absent"]);
    node.sh(&format!("mkdir -p taken/sub/scratch; {rebind} --output taken")).fails(&["already exists"]);
    assert_eq!(inside("cat f sub/scratch"), "1\nkept");

    node.sh(&format!("{rebind} --output out; test -f out/sub/scratch")).ok();
    assert_eq!(
        inside("cat f new e/f; ls -A; for name in old d d/deep sub sub/scratch e/big; do test ! -e $name; done"),
        "2\n2\n2\ne\nf\nnew"
    );
    node.sh("sidefs cache clean").ok();
    let mut bytes = Vec::new();
    (&member).read_to_end(&mut bytes).unwrap();
    assert!(bytes == random_bytes(1 << 20, 1));
    assert_eq!(std::io::read_to_string(scratch).unwrap(), "kept\n");
    drop(member);
    eventually("the old archive goes", || node.resources().len() == 2);
    assert_eq!(node.containers().len(), 1);
}

#[test]
fn one_jvm_serves_two_jobs_whose_jars_have_the_same_name() {
    if !needs(&["java", "javac", "jar"]) {
        return;
    }
    let node = Node::start();
    for job in ["one", "two"] {
        let source = format!(
            "public class Job {{ public String toString() {{ return \"{job}\"; }} public static void main(String[] a) {{ System.out.println(new Job()); }} }}"
        );
        node.write(&format!("{job}/Job.java"), source);
        node.write(&format!("{job}/side"), job);
    }
    let worker = r#"import java.net.*; import java.nio.file.*; import java.util.*;
        public class Worker { public static void main(String[] a) throws Exception {
            for (Scanner in = new Scanner(System.in); in.hasNextLine(); ) {
                List<URL> urls = new ArrayList<>();
                for (String path : in.nextLine().split(":")) urls.add(Path.of(path).toUri().toURL());
                Class<?> job = new URLClassLoader(urls.toArray(new URL[0])).loadClass("Job");
                System.out.println(job.getConstructor().newInstance() + " " + Files.readString(Path.of("side")));
        } } }"#;
    node.write("Worker.java", worker);
    node.sh("javac Worker.java; for job in one two; do (cd $job; javac Job.java; jar cf job.jar Job.class); done").ok();
    assert_eq!(node.sh("sidefs run --libjars one/job.jar -- java Job").ok(), "one");

    node.create("c --libjars one/job.jar --files one/side");
    let mut jvm = node
        .sh("cd mnt/containers/c; exec java -cp $HOME Worker")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut answers) = (jvm.stdin.take().unwrap(), BufReader::new(jvm.stdout.take().unwrap()).lines());
    let mut serve = || {
        writeln!(input, "{}", node.sh("eval \"$(sidefs container env c)\"; echo $CLASSPATH").ok()).unwrap();
        answers.next().unwrap().unwrap()
    };
    assert_eq!(serve(), "one one");
    node.sh("sidefs container rebind c --libjars two/job.jar --files two/side").ok();
    assert_eq!(serve(), "two two");
    drop(input);
    assert!(jvm.wait().unwrap().success());
}
