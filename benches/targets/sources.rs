//! Real HDFS and S3 servers on unshaped loopback, sharing the processors with their clients.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use crate::cold::read_through;
use crate::cold_node::ColdNode;
use crate::hadoop_cluster::Hadoop;
use crate::measure::*;
use crate::relay::Relay;
use crate::s3_server::S3Server;
use crate::settings::rounds;
use crate::support::{Run, Sandbox, shell};
use crate::{Inputs, JOB};

/// Hadoop's own client, in a JVM that stays up. `HadoopPeer.java` has its commands.
struct HadoopPeer {
    jvm: Child,
    output: BufReader<ChildStdout>,
}

impl HadoopPeer {
    fn start(sandbox: &Sandbox) -> Self {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/targets/HadoopPeer.java");
        // This is the Hadoop that the native library fits.
        let hadoop = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/yarn/java8");
        let java = format!(
            "exec java -Djava.library.path='{hadoop}/native' -cp \"$HADOOP_CONF_DIR:{hadoop}/jars/*\" '{source}'"
        );
        let mut jvm =
            sandbox.sh(&java).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut peer = Self { output: BufReader::new(jvm.stdout.take().unwrap()), jvm };
        assert_eq!(peer.answer(), "done");
        peer
    }

    /// Has it `copy` or `localize` the URL as `work/0` in the sandbox.
    fn ask(&mut self, command: &str, url: &str, sandbox: &Sandbox) {
        writeln!(self.jvm.stdin.as_mut().unwrap(), "{command} {url} {}", sandbox.path("work/0").display()).unwrap();
        assert_eq!(self.answer(), "done");
    }

    /// Hadoop logs to the same stream, so other lines are skipped.
    fn answer(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines.find(|line| ["no native library", "done"].contains(&line.as_str())).unwrap()
    }
}

impl Drop for HadoopPeer {
    fn drop(&mut self) {
        let _ = (self.jvm.kill(), self.jvm.wait());
    }
}

/// A cluster that holds the input `name`, a node and a peer that can reach it, and the file's URL.
fn hdfs_with(inputs: &Inputs, name: &str) -> (Hadoop, ColdNode, RefCell<HadoopPeer>, String) {
    let (cluster, mut sandbox) = (Hadoop::for_benchmark().unwrap(), Sandbox::new());
    cluster.run(&["put", &format!("/{name}"), inputs.directory.join(name).to_str().unwrap()]);
    sandbox.environment.extend(cluster.env());
    // The Kerberos ticket of whoever runs the benchmark must not be used.
    sandbox.environment.push(("KRB5CCNAME".into(), sandbox.path("no-ticket").display().to_string()));
    let (peer, url) = (HadoopPeer::start(&sandbox), cluster.via("hdfs").url(name));
    (cluster, ColdNode::start_in(sandbox), peer.into(), url)
}

pub fn hdfs_file(inputs: &Inputs) {
    let (_cluster, cold, peer, url) = hdfs_with(inputs, "big");
    let copy = || {
        cold.renew();
        timed(|| peer.borrow_mut().ask("copy", &url, &cold.node))
    };
    // The JVMs of the client and the data node compile their hot code meanwhile.
    medians(2, [&copy]);
    let prefetch = format!("sidefs prefetch --files {url}");
    let [by_task, client, ours] =
        medians(rounds(), [&|| cold.time(&read_through(&url)), &copy, &|| cold.time(&prefetch)]);
    print_peer("Cold 1 GiB from HDFS: Hadoop 3.4's client in a warm JVM, with its native library", client);
    print_ratio("sidefs, into the cache", ours, client, Target::Faster(1.5));
    print_ratio("sidefs, read through by a task", by_task, client, Target::Faster(1.5));
}

pub fn hdfs_environment(inputs: &Inputs) {
    let (_cluster, cold, peer, url) = hdfs_with(inputs, "env.tgz");
    let localize = || {
        cold.renew();
        timed(|| {
            peer.borrow_mut().ask("localize", &url, &cold.node);
            cold.node.sh(&format!("cd work; ln -s 0/env.tgz venv; {JOB}")).ok();
        })
    };
    let shipped = format!("sidefs run --archives {url}#venv -- {JOB}");
    let [download, ours] = medians(rounds().div_ceil(2), [&localize, &|| cold.time(&shipped)]);
    print_peer("Cold ENV from HDFS to JOB done: Hadoop 3.4's `FSDownload`, with its native library", download);
    print_ratio("sidefs", ours, download, Target::Faster(2.5));
}

/// With its keys given outright, rclone has no reason to look for a metadata service.
const RCLONE_S3: &str = "RCLONE_S3_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID RCLONE_S3_SECRET_ACCESS_KEY=$AWS_SECRET_ACCESS_KEY \
    rclone -q --s3-provider Minio --s3-endpoint $AWS_ENDPOINT_URL --ignore-checksum";

/// A node whose users have the server's keys, and reach it at `endpoint`.
fn s3_node(server: &S3Server, endpoint: &str) -> ColdNode {
    let (mut sandbox, mut variables) = (Sandbox::new(), server.env());
    variables.extend([("AWS_ENDPOINT_URL", endpoint.to_owned()), ("AWS_EC2_METADATA_DISABLED", "true".to_owned())]);
    sandbox.environment.extend(variables.into_iter().map(|(name, value)| (name.to_owned(), value)));
    ColdNode::start_in(sandbox)
}

pub fn s3_file(inputs: &Inputs) {
    let server = S3Server::get().unwrap();
    let (cold, bucket) = (s3_node(server, &server.endpoint), server.private());
    let rclone = format!("{RCLONE_S3} --multi-thread-streams 8 --multi-thread-cutoff 64M copyto");
    cold.node.sh(&format!("{rclone} {}/big :s3:{}/big", inputs.directory.display(), bucket.name)).ok();
    let [by_task, peer, ours] = medians(
        rounds(),
        [
            &|| cold.time(&read_through(&bucket.url("big"))),
            &|| cold.time(&format!("{rclone} :s3:{}/big big", bucket.name)),
            &|| cold.time(&format!("sidefs prefetch --files {}", bucket.url("big"))),
        ],
    );
    print_peer("Cold 1 GiB from S3: `rclone copyto`, 8 streams, no checksum", peer);
    print_ratio("sidefs, into the cache", ours, peer, Target::Faster(1.0));
    print_ratio("sidefs, read through by a task", by_task, peer, Target::Faster(1.0));
}

pub fn s3_prefix(inputs: &Inputs) {
    let (server, tree) = (S3Server::get().unwrap(), inputs.directory.join("trees/entries"));
    let (cold, bucket) = (s3_node(server, &server.endpoint), server.private());
    // The server's times spare rclone a request for each object's own.
    let rclone = format!("{RCLONE_S3} --checkers 32 --transfers 32 --use-server-modtime copy");
    cold.node.sh(&format!("{rclone} {} :s3:{}/entries", tree.display(), bucket.name)).ok();
    let sum = shell("cat * | cksum").current_dir(&tree).ok();
    let task = format!("sh -c 'test \"$(cat entries/* | cksum)\" = \"{sum}\"'");
    let copied = format!("{rclone} :s3:{}/entries entries; {task}", bucket.name);
    let shipped = format!("sidefs run --files {} -- {task}", bucket.url("entries"));
    let [peer, ours] = medians(rounds(), [&|| cold.time(&copied), &|| cold.time(&shipped)]);

    let relay = Relay::to(&server.endpoint);
    let relayed = s3_node(server, &relay.endpoint);
    let [theirs, our_requests] = [&copied, &shipped].map(|script| relay.requests(|| _ = relayed.time(script)));
    print_peer(&format!("Cold 1,000 files of 1 KiB under an S3 prefix: `rclone copy`, in {theirs} requests"), peer);
    print_ratio("sidefs", ours, peer, Target::Faster(1.0));
    print_requests_each(our_requests, inputs.names_in("entries").len(), 1.0);
}
