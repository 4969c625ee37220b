//! Real HDFS and S3 servers on unshaped loopback, sharing the processors with their clients.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::hadoop_cluster::{Hadoop, class_path};
use crate::measure::*;
use crate::s3_server::S3Server;
use crate::support::{Node, Run, Sandbox};
use crate::{Inputs, JOB};

/// Times `work` with an empty cache and an empty directory `work`.
fn cold(node: &Node, work: impl FnOnce()) -> Sample {
    node.sh("sidefs cache clean; rm -rf work; mkdir work").ok();
    settle();
    timed(work)
}

fn cold_script(node: &Node, script: &str) -> Sample {
    cold(node, || drop(node.sh(script).ok()))
}

pub fn hdfs(inputs: &Inputs) {
    let cluster = Hadoop::for_benchmark().unwrap();
    let (node, hdfs) = (cluster.node(""), cluster.via("hdfs"));
    node.allow(std::time::Duration::from_secs(3600));
    for name in ["big", "env.tgz"] {
        cluster.run(&["put", &format!("/{name}"), inputs.directory.join(name).to_str().unwrap()]);
    }
    let (source, work) = (concat!(env!("CARGO_MANIFEST_DIR"), "/benches/targets/HadoopPeer.java"), node.path("work"));
    let java = format!("exec java -cp \"$HADOOP_CONF_DIR:{}\" '{source}'", class_path().unwrap().trim());
    let mut jvm = node.sh(&java).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // Hadoop logs to the same stream.
    let lines = BufReader::new(jvm.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut answers = lines.filter(|line| ["with", "without", "done"].contains(&line.as_str()));
    let native = answers.next().unwrap();
    let peer = RefCell::new((jvm.stdin.take().unwrap(), answers));
    let ask = |command: &str, name: &str| {
        let (input, answers) = &mut *peer.borrow_mut();
        writeln!(input, "{command} {} {}/0", hdfs.url(name), work.display()).unwrap();
        assert_eq!(answers.next().unwrap(), "done");
    };

    let contenders: [&dyn Fn() -> Sample; 3] = [
        &|| cold_script(&node, &format!("sidefs run --files {} -- dd if=big of=/dev/null bs=1M", hdfs.url("big"))),
        &|| cold(&node, || ask("copy", "big")),
        &|| cold_script(&node, &format!("sidefs prefetch --files {}", hdfs.url("big"))),
    ];
    medians(2, contenders);
    let [read_through, client, ours] = medians(rounds(), contenders);
    print_peer(&format!("Cold 1 GiB from HDFS: Hadoop's client in a warm JVM, {native} its native library"), client);
    print_ratio("sidefs, into the cache", ours, client, Target::Faster(1.5));
    print_ratio("sidefs, read through by a task", read_through, client, Target::Faster(1.5));

    let localize = || {
        ask("localize", "env.tgz");
        node.sh(&format!("cd work; ln -s 0/env.tgz venv; {JOB}")).ok();
    };
    let archive = inputs.directory.join("env.tgz");
    let [download, unpack, ours] = medians(
        rounds().div_ceil(2),
        [
            &|| cold(&node, localize),
            &|| {
                cold_script(
                    &node,
                    &format!("cd work; mkdir venv; gzip -dc {} | tar -xC venv; {JOB}", archive.display()),
                )
            },
            &|| cold_script(&node, &format!("sidefs run --archives {}#venv -- {JOB}", hdfs.url("env.tgz"))),
        ],
    );
    print_peer(&format!("Cold ENV from HDFS to JOB done: `FSDownload`, {native} its native library"), download);
    print_ratio("sidefs", ours, download, Target::Faster(2.5));
    print_peer("Only the `gzip` and `tar` that `FSDownload` runs, on a local copy, and JOB", unpack);
    drop(peer);
    jvm.wait().unwrap();
}

pub fn s3(inputs: &Inputs) {
    let (server, mut sandbox) = (S3Server::get().unwrap(), Sandbox::new());
    sandbox.environment.extend(server.env().into_iter().map(|(name, value)| (name.to_owned(), value)));
    let (node, bucket) = (Node::start_in(sandbox, ""), server.private());
    // With its keys given outright, rclone has no reason to look for a metadata service.
    let rclone = format!(
        "AWS_EC2_METADATA_DISABLED=true RCLONE_S3_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID RCLONE_S3_SECRET_ACCESS_KEY=$AWS_SECRET_ACCESS_KEY \
         rclone -q --s3-provider Minio --s3-endpoint {} --multi-thread-streams 8 --multi-thread-cutoff 64M --ignore-checksum copyto",
        server.endpoint
    );
    node.sh(&format!("{rclone} {}/big :s3:{}/big", inputs.directory.display(), bucket.name)).ok();
    let [read_through, peer, ours] = medians(
        rounds(),
        [
            &|| {
                cold_script(&node, &format!("sidefs run --files {} -- dd if=big of=/dev/null bs=1M", bucket.url("big")))
            },
            &|| cold_script(&node, &format!("{rclone} :s3:{}/big work/big", bucket.name)),
            &|| cold_script(&node, &format!("sidefs prefetch --files {}", bucket.url("big"))),
        ],
    );
    print_peer("Cold 1 GiB from S3: `rclone copyto`, 8 streams, no checksum", peer);
    print_ratio("sidefs, into the cache", ours, peer, Target::Faster(1.0));
    print_ratio("sidefs, read through by a task", read_through, peer, Target::Faster(1.0));
}
