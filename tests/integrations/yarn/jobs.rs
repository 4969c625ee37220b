//! Whole jobs, from their frameworks' own clients. All join the same orders with the same products.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use super::cluster::{Cluster, JOB_USER, NODE_MANAGER, QUICK_JVM};
use super::on_cluster;
use super::task::Task;
use crate::support::{Origin, Run, private_mounts_with_fuse, random_bytes, signal};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PRODUCTS: &str = "hdfs://mini/data/products-v1.tsv";
const ENVIRONMENT: &str = "hdfs://mini/data/env.tgz";
const JOINED: &str = "o1\tPEAR\no2\tAPPLE\no3\tPEAR\n";
const MAPREDUCE_WITHOUT: &str = "-Dyarn.app.mapreduce.am.env=SIDEFS_YARN=off -Dmapreduce.map.env=SIDEFS_YARN=off";

/// `SIDEFS_TEST_ENV` may name another packed Python to use, of the version in `.python-version`.
fn with_inputs(test: impl FnOnce(&Cluster)) {
    on_cluster(|cluster| {
        cluster.put("/data/products-v1.tsv", "1\tapple\n2\tpear\n");
        cluster.put("/data/orders.tsv", "o1\t2\no2\t1\no3\t2\n");
        cluster.upload(&Path::new(ROOT).join("tests/servers/yarn/jobs/mapper.py"), "/data/mapper.py");
        let environment = std::env::var_os("SIDEFS_TEST_ENV").map_or(cluster.node.path("lib/env.tgz"), Into::into);
        cluster.upload(&environment, "/data/env.tgz");
        test(cluster);
    });
}

/// A client's script, which has its job write to `$OUTPUT`.
struct Job<'a> {
    cluster: &'a Cluster,
    client: Command,
    output: String,
}

impl<'a> Job<'a> {
    fn new(cluster: &'a Cluster, script: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let output = format!("/user/{JOB_USER}/output-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut client = cluster.sh(script);
        client.env("OUTPUT", &output).env("HADOOP_USER_NAME", JOB_USER);
        Self { cluster, client, output }
    }

    fn mapreduce(cluster: &'a Cluster, jars: &str, class: &str, arguments: &str) -> Self {
        // There is no history server to wait for.
        let java = format!("timeout 600 java {QUICK_JVM} -Djava.io.tmpdir=$PWD -cp \"$CLASSPATH:$LIB/{jars}\"");
        Self::new(cluster, &format!("{java} {class} -Dmapreduce.jobhistory.address= {arguments}"))
    }

    fn java(cluster: &'a Cluster, options: &str) -> Self {
        let arguments = format!("{options} -libjars $LIB/library.jar {PRODUCTS} /data/orders.tsv $OUTPUT");
        Self::mapreduce(cluster, "join.jar", "Join", &arguments)
    }

    fn streaming(cluster: &'a Cluster, options: &str) -> Self {
        let arguments = format!("{options} -numReduceTasks 0 -input /data/orders.tsv -output $OUTPUT");
        Self::mapreduce(cluster, "jars/hadoop-streaming.jar", "org.apache.hadoop.streaming.HadoopStreaming", &arguments)
    }

    fn spark(cluster: &'a Cluster, options: &str) -> Self {
        let script = format!(
            "export SPARK_HOME=$LIB/spark/pyspark SPARK_LOCAL_DIRS=$PWD; unset CLASSPATH
             timeout 600 $SPARK_HOME/bin/spark-submit --master yarn --num-executors 1 \
                --driver-java-options '{QUICK_JVM} -Djava.io.tmpdir='$PWD -c spark.ui.enabled=false \
                -c 'spark.yarn.am.extraJavaOptions={QUICK_JVM}' -c 'spark.executor.extraJavaOptions={QUICK_JVM}' \
                -c spark.yarn.jars=local:$SPARK_HOME/jars/'*' -c spark.pyspark.driver.python=$LIB/env/bin/python \
                {options} '{ROOT}/tests/servers/yarn/jobs/spark.py' /data/orders.tsv $OUTPUT"
        );
        Self::new(cluster, &script)
    }

    /// Checks the job's output. Returns what the client printed, and how many bytes sidefs fetched meanwhile.
    #[track_caller]
    fn joins(mut self) -> (String, u64) {
        let before = fetched_bytes(self.cluster);
        let said = self.client.exits(0);
        assert_eq!(self.cluster.master.output(&self.output), JOINED, "{}", said.stderr);
        (said.stdout, fetched_bytes(self.cluster) - before)
    }
}

fn fetched_bytes(cluster: &Cluster) -> u64 {
    let metrics = cluster.node.sidefs(["metrics"]).ok();
    let counts = metrics.lines().filter(|line| line.starts_with("sidefs_fetched_bytes_total"));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[track_caller]
fn assert_served(cluster: &Cluster, sources: &[&str]) {
    let resources = cluster.node.resources();
    for source in sources {
        let is_it = |it: &serde_json::Value| it["uri"].as_str().unwrap().contains(source) && it["state"] == "complete";
        assert!(resources.iter().any(is_it), "`{source}` is not in {resources:#?}");
    }
}

#[test]
fn a_java_join_opens_its_table_by_name_and_finds_its_libjars() {
    with_inputs(|cluster| {
        Job::java(cluster, "").joins();
        assert_served(cluster, &[PRODUCTS, "/libjars"]);
        // The client uploads a local jar anew for each job.
        let library = cluster.node.path("lib/library.jar").metadata().unwrap().len();
        assert_eq!(Job::java(cluster, "").joins().1, library);
        assert_eq!(Job::java(cluster, MAPREDUCE_WITHOUT).joins().1, 0);
    });
}

#[test]
fn a_source_overwritten_after_submission_fails_the_job_with_the_cause() {
    with_inputs(|cluster| {
        // Nothing can start before the source has been overwritten.
        cluster.kill_node_manager();
        let mut client = Job::java(cluster, "").client.stderr(Stdio::piped()).spawn().unwrap();
        let (mut log, mut rest) = (BufReader::new(client.stderr.take().unwrap()), String::new());
        let submitted = log.by_ref().lines().any(|line| line.unwrap().contains("Running job"));
        cluster.put("/data/products-v1.tsv", "1\tplum\n2\tfig\n");
        cluster.start_node_manager();
        log.read_to_string(&mut rest).unwrap();
        assert!(submitted && !client.wait().unwrap().success());
        assert!(rest.contains(&format!("Cannot use `{PRODUCTS}`: the source changed: expected [mtime ")), "{rest}");
    });
}

#[test]
fn a_mapper_that_swallows_an_io_error_commits_nothing() {
    with_inputs(|cluster| {
        // The archive is damaged, which is not found out until it is read.
        cluster.put("/data/damaged.tgz", "no archive");
        cluster.put("/data/careless.sh", "#!/bin/sh\ncat > /dev/null; cat table/products; echo complete");
        let options = "-Dmapreduce.map.maxattempts=1 -files hdfs://mini/data/careless.sh \
            -archives hdfs://mini/data/damaged.tgz#table -mapper 'sh careless.sh'";
        let mut job = Job::streaming(cluster, options);
        cluster.wait_for_log("Exit code: 125", || drop(job.client.fails(&["failedMaps:1"])));
        assert_eq!(cluster.master.output(&job.output), "");
    });
}

fn python_mapper(options: &str) -> String {
    format!(
        "{options} -files hdfs://mini/data/mapper.py,{PRODUCTS}#products.tsv -archives {ENVIRONMENT}#env \
         -mapper 'env/bin/python mapper.py'"
    )
}

#[test]
fn streaming_runs_python_from_an_archive() {
    with_inputs(|cluster| {
        assert!(Job::streaming(cluster, &python_mapper("")).joins().1 > 1 << 20);
        assert_served(cluster, &[PRODUCTS, ENVIRONMENT, "mapper.py"]);
        assert_eq!(Job::streaming(cluster, &python_mapper("")).joins().1, 0);
        cluster.reset();
        assert_eq!(Job::streaming(cluster, &python_mapper(MAPREDUCE_WITHOUT)).joins().1, 0);
    });
}

#[test]
fn spark_runs_python_from_an_archive() {
    with_inputs(|cluster| {
        let options = format!(
            "--files {PRODUCTS}#products.tsv --archives {ENVIRONMENT}#env -c spark.pyspark.python=env/bin/python"
        );
        let (python, _) = Job::spark(cluster, &options).joins();
        assert!(python.contains("/mnt/archives/public/"), "{python}");
        assert_served(cluster, &[PRODUCTS, ENVIRONMENT, "pyspark.zip"]);
        let off = "-c spark.executorEnv.SIDEFS_YARN=off -c spark.yarn.appMasterEnv.SIDEFS_YARN=off";
        let (python, fetched) = Job::spark(cluster, &format!("{options} {off}")).joins();
        assert!(python.contains("/local/filecache/") && fetched == 0, "{python}");
    });
}

#[test]
fn pig_streams_through_python_from_an_archive() {
    with_inputs(|cluster| {
        let pig = |options: &str| {
            let arguments = format!(
                "{options} -Dpig.temp.dir=/user/{JOB_USER}/pig -Dmapreduce.job.cache.archives={ENVIRONMENT}#env \
                 -p output=$OUTPUT '{ROOT}/tests/servers/yarn/jobs/join.pig'"
            );
            Job::mapreduce(cluster, "jars/*", "org.apache.pig.Main", &arguments)
        };
        pig("").joins();
        assert_served(cluster, &[PRODUCTS, ENVIRONMENT, "pig.jar"]);
        assert_eq!(pig(MAPREDUCE_WITHOUT).joins().1, 0);
    });
}

/// The jobs opt out of the listener and ship the program, which then starts a node of its own as the container's user.
#[test]
fn the_wrappers_need_no_administrator() {
    with_inputs(|cluster| {
        cluster.kill_node_manager();
        let with_fuse = || {
            private_mounts_with_fuse();
            cluster.node.sh("mkdir -m 1777 var-tmp; mount --bind var-tmp /var/tmp").ok();
            cluster.start_node_manager();
        };
        std::thread::scope(|scope| scope.spawn(with_fuse).join().unwrap());
        let program = cluster.upload(&cluster.node.path("bin/sidefs"), "/data/sidefs");
        let config = cluster.put("/data/sidefs.toml", "idle_exit = '1s'");
        // A container cannot write to the home directory that YARN gives it.
        let cache = cluster.node.path(&format!("var-tmp/sidefs-{}/cache", NODE_MANAGER.ids().0));
        let variables = |option: &str| format!("{option}SIDEFS_CONFIG=sidefs.toml {option}HADOOP_USER_NAME={JOB_USER}");
        let its_node_leaves = || {
            let mut unlocked = cluster.sh(&format!("flock -n {}/v1/lock true", cache.display()));
            cluster.wait_until("the task's node leaves", || unlocked.run().code == 0);
        };

        let mapper = format!(
            "./sidefs run --link-into . --files {PRODUCTS}#products.tsv --archives {ENVIRONMENT}#env \
             -- env/bin/python mapper.py"
        );
        let files = format!("-files {program},{config},hdfs://mini/data/mapper.py");
        let options = format!("{MAPREDUCE_WITHOUT} {files} {} -mapper '{mapper}'", variables("-cmdenv "));
        assert_eq!(Job::streaming(cluster, &options).joins().1, 0);
        its_node_leaves();

        let options = format!(
            "--files {program},{config},'{ROOT}/integrations/yarn/sidefs-python',{PRODUCTS}#products.tsv {} \
             -c spark.executorEnv.SIDEFS_YARN=off -c spark.executorEnv.SIDEFS_PYTHON_ARCHIVE={ENVIRONMENT} \
             -c spark.pyspark.python=./sidefs-python",
            variables("-c spark.executorEnv.")
        );
        let (python, _) = Job::spark(cluster, &options).joins();
        assert!(python.starts_with("/tmp/sidefs-") && python.contains("/archives/"), "{python}");
        its_node_leaves();
        containers_share_a_download_and_outlive_each_other(cluster);
        its_node_leaves();
        cluster.kill_node_manager();
        cluster.start_node_manager();
    });
}

/// The NodeManager's containers must be able to mount.
fn containers_share_a_download_and_outlive_each_other(cluster: &Cluster) {
    let (origin, content) = (Origin::start(), random_bytes(4 << 20, 1));
    let (url, expected) = (origin.put("data", &content), cluster.node.path("expected"));
    cluster.node.write("expected", &content);
    let script = format!(
        r#"PATH={}:$PATH; unset SIDEFS_MOUNT; echo 'idle_exit = "1s"' > sidefs.toml; export SIDEFS_CONFIG=$PWD/sidefs.toml
        export -f pause; sidefs run --files {url} -- bash -ec 'sidefs status --json; pause; cmp data {}'"#,
        cluster.node.path("bin").display(),
        expected.display()
    );
    let tasks = [(); 2].map(|()| Task::new(cluster, &script, &[]).without_sidefs());
    let application = cluster.master.submit(JOB_USER);
    let [first, second] = tasks.each_ref().map(|task| task.run_until_paused(&application));
    let halt = origin.halt_halfway("data");
    tasks[0].resume();
    cluster.wait_until("the first container fetches", || halt.files() > 0);
    tasks[1].resume();
    // Time for the second to wait for what the first is fetching.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let copies = cluster.node.sh("find var-tmp -name '*.raw' -size +4000k | wc -l").ok();
    assert_eq!(copies, "1");
    first.stop();
    // This executor kills a process group, where one with control groups would kill the node too.
    let node: serde_json::Value = serde_json::from_str(&tasks[0].output()).unwrap();
    ["supervisor_pid", "pid"].iter().for_each(|key| signal(node[key].as_i64().unwrap(), rustix::process::Signal::KILL));
    drop(halt);
    second.exits(0, &[]);
    let third = Task::new(cluster, &script, &[]).without_sidefs();
    third.resume();
    assert_eq!(origin.traffic(|| drop(third.run(&application))).1, 0);
}
