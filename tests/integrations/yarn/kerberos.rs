//! HDFS, its KMS and YARN, all under Kerberos. One test has all the cases, since the cluster is slow to start.

use super::cluster::{Cluster, JOB_USER};
use super::hadoop_cluster::Hadoop;
use super::is_wanted;
use super::master::{Application, Resource};
use super::task::Task;
use crate::support::Run;

const HDFS: &str = "HDFS_DELEGATION_TOKEN";
const KMS: &str = "kms-dt";

#[test]
fn sidefs_serves_what_a_containers_tokens_can_read_and_yarn_the_rest() {
    if !is_wanted() {
        return;
    }
    let cluster = &Cluster::start(Hadoop::own_secure);
    let _inside = cluster.enter();
    cluster.hdfs.make_zone("/zone");
    let private = |path: &str| {
        cluster.hdfs.write("create", path, "text");
        cluster.hdfs.make_private(path);
        cluster.hdfs.run(&["chown", path, JOB_USER]);
        Resource { visibility: "PRIVATE", ..Resource::file("f", &cluster.hdfs.via("hdfs").url(path)) }
    };
    let (secret, encrypted) = (private("/secret"), private("/zone/f"));
    let public = Resource::file("f", &cluster.put("/public", "text"));
    let launch = |resource: &Resource, tokens| {
        let mut task = Task::new(cluster, "cat f; readlink f", std::slice::from_ref(resource));
        task.launch = task.launch.with_tokens(tokens);
        task
    };
    let served_by = |application: &Application, resource: &Resource, tokens| {
        let output = launch(resource, tokens).run(application);
        assert!(output.starts_with("text/"), "{output}");
        if output.contains("/mnt/files/users/mail~alice/") { "sidefs" } else { "YARN" }
    };

    let application = cluster.master.submit_with_tokens(JOB_USER, &[HDFS]);
    assert_eq!(served_by(&application, &secret, &[HDFS]), "sidefs");
    let address = cluster.hdfs.run(&["setting", "dfs.namenode.rpc-address.mini.nn1"]);
    let by_address = Resource { uri: format!("hdfs://{address}/secret"), ..secret.clone() };
    assert_eq!(served_by(&application, &by_address, &[HDFS]), "sidefs");
    // Only the NodeManager's own ticket can read these. The second has a token for another host on the same port.
    assert_eq!(served_by(&application, &public, &[]), "YARN");
    let public_by_address = Resource { uri: format!("hdfs://{address}/public"), ..public.clone() };
    assert_eq!(served_by(&application, &public_by_address, &["HDFS_DELEGATION_TOKEN@127.0.0.2"]), "YARN");
    // Only YARN can show a token to the KMS.
    assert_eq!(served_by(&application, &encrypted, &[HDFS, KMS]), "YARN");
    // Spark goes by the modes alone, and so declares such a file PUBLIC.
    cluster.hdfs.write("create", "/zone/open", "text");
    let open = Resource::file("f", &cluster.hdfs.via("hdfs").url("/zone/open"));
    assert_eq!(served_by(&application, &open, &[HDFS, KMS]), "YARN");

    // The ResourceManager gets this one's tokens, as it does when a long job's own have reached their end.
    let renewed = cluster.master.submit(JOB_USER);
    // It announces new tokens before it has stored them, so a NodeManager may get them only with the next ones.
    let _next = cluster.master.submit(JOB_USER);
    assert_eq!(served_by(&renewed, &secret, &[HDFS]), "YARN");

    cluster.master.finish_all();
    cluster.kill_node_manager();
    cluster.node.sh("sed -i '/zones-are-excluded/s/false/true/' conf/yarn-site.xml").ok();
    cluster.start_node_manager();
    let application = cluster.master.submit_with_tokens(JOB_USER, &[HDFS]);
    assert_eq!(served_by(&application, &secret, &[HDFS, KMS]), "sidefs");
    let unlisted = launch(&encrypted, &[HDFS, KMS]);
    application.start(&unlisted.launch).exits(125, &["/zone/f", "encryption zone", "Kerberos ticket"]);
    assert_eq!(unlisted.output(), "");
    // A token has its name node's IP address, which the listener knows for the hosts in the site files.
    let by_name = Resource { uri: by_address.uri.replace("127.0.0.1", "localhost"), ..secret.clone() };
    assert_eq!(served_by(&application, &by_name, &[HDFS]), "sidefs");
}
