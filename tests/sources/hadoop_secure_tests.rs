//! `hdfs:` and `swebhdfs:` on a cluster with Kerberos, delegation tokens and encrypted transfers.

use std::fs;

use crate::hadoop_cluster::{Hadoop, Via};
use crate::hadoop_tests::recorded_error;
use crate::support::*;

/// Runs `test` for each scheme, with a new node and the URL of a file that only alice may read.
fn on_both(name: &str, test: impl Fn(Via, &Node, &str, &[u8])) {
    let Some(hadoop) = Hadoop::secure() else { return };
    let (path, content) = (format!("/{name}"), random_bytes(1_200_000, 5));
    hadoop.put(&path, &content);
    hadoop.make_private(&path);
    hadoop.run(&["chown", &path, "alice"]);
    for via in ["hdfs", "swebhdfs"].map(|scheme| hadoop.via(scheme)) {
        println!("over {}", via.scheme);
        test(via, &hadoop.node(""), &via.url(&path), &content);
    }
}

#[test]
fn a_kerberos_ticket_is_used_once_it_is_there() {
    on_both("ticket", |via, node, url, content| {
        let create = |url: &str| node.sh(&format!("KRB5CCNAME=$PWD/ticket sidefs container create --files {url}#f"));
        create(url).fails(&["missing or expired", "kinit"]);
        via.credentials("kinit", &node.path("ticket"));
        assert!(fs::read(create(url).ok() + "/f").unwrap() == content);

        // Without credentials the node cannot prove even this public.
        via.put("/open", "to all");
        let workdir = std::path::PathBuf::from(create(&via.url("/open")).ok());
        assert_eq!(node.entry(&workdir, "f")["visibility"], "private");
        assert_eq!(fs::read_to_string(workdir.join("f")).unwrap(), "to all");
    });
}

#[test]
fn a_ticket_or_token_in_a_jobs_own_tmp_is_found() {
    if !needs_root() {
        return;
    }
    on_both("own-mounts", |via, node, url, content| {
        node.write("expected", content);
        for (kind, variable) in [("kinit", "KRB5CCNAME=FILE:"), ("issue-token", "HADOOP_TOKEN_FILE_LOCATION=")] {
            via.credentials(kind, &node.path(kind));
            let job = format!(
                "mount -t tmpfs tmpfs tmp; mv {kind} tmp; {variable}$PWD/tmp/{kind} sidefs run --files {url}#f -- cmp f $PWD/expected"
            );
            node.sh(&format!("mkdir -p tmp; unshare -m sh -ec '{job}'; sidefs cache clean")).ok();

            via.credentials(kind, &node.path(kind));
            let job = format!("mount -t tmpfs tmpfs tmp; {variable}$PWD/tmp/{kind} sidefs run --files {url}#f -- true");
            node.sh(&format!("mv {kind} tmp; unshare -m sh -ec '{job}'")).exits(125);
        }
        // The node's own settings, which replace the job's, do not know the cluster's realm.
        via.credentials("kinit", &node.path("ticket"));
        let job = format!(
            "mount -t tmpfs tmpfs tmp; cp $KRB5_CONFIG tmp/conf
             KRB5_CONFIG=$PWD/tmp/conf KRB5CCNAME=$PWD/ticket sidefs run --files {url}#f -- true"
        );
        node.sh(&format!("unshare -m sh -ec '{job}'")).exits(125);
    });
}

#[test]
fn a_dead_token_is_refused_and_its_successor_is_picked_up() {
    on_both("token", |via, node, url, content| {
        let tokens = node.path("tokens");
        via.credentials("issue-token", &tokens);
        let create = format!("HADOOP_TOKEN_FILE_LOCATION=tokens sidefs container create --files {url}#f");
        let file = node.sh(&create).ok() + "/f";

        // A connection outlives its token, so the dead one is another.
        via.credentials("issue-token", &tokens);
        via.credentials("cancel-token", &tokens);
        assert_eq!(errno(fs::read(&file)), libc::EACCES);
        let why = recorded_error(node, file.as_ref());
        assert!(why.contains("token has expired or was cancelled"), "{why}");

        via.credentials("issue-token", &tokens);
        eventually("the new token is used", || fs::read(&file).is_ok_and(|bytes| bytes == content));
        let log = fs::read_to_string(node.path("cache/v1/node.log")).unwrap();
        assert!(!log.contains("delegation=") && !why.contains("delegation="), "{log}");
    });
}

#[test]
fn settings_that_do_not_fit_the_cluster_are_named() {
    let Some(hadoop) = Hadoop::secure() else { return };
    let node = hadoop.node("");
    let create = |url: &str| node.sidefs(["container", "create", "--files", url]);
    let address = hadoop.run(&["setting", "dfs.namenode.rpc-address.mini.nn1"]);
    create(&format!("hdfs://{address}/f")).env_remove("HADOOP_CONF_DIR").fails(&["Kerberos", "HADOOP_CONF_DIR"]);
    create("swebhdfs://mini/f").env_remove("SSL_CERT_FILE").fails(&["TLS failed"]);
    node.write("tokens", "not tokens");
    create("hdfs://mini/f").env("HADOOP_TOKEN_FILE_LOCATION", "tokens").fails(&["cannot read the token file"]);
}

#[test]
fn the_name_nodes_principal_is_judged_by_the_pattern_alone() {
    let Some(hadoop) = Hadoop::secure() else { return };
    let node = hadoop.node("");
    hadoop.put("/principal", "text");
    hadoop.credentials("kinit", &node.path("ticket"));
    let cat = |setting: &str| {
        let options = format!("-D dfs.namenode.kerberos.{setting} --files hdfs://mini/principal");
        node.sh(&format!("KRB5CCNAME=$PWD/ticket sidefs run {options} -- cat principal"))
    };
    assert_eq!(cat("principal=nn/_HOST@HOME.TEST").ok(), "text");
    cat("principal.pattern='nn/*'").exits(125).says(&["does not match"]);
}

#[test]
fn the_kms_takes_a_ticket_and_a_token_alone_is_refused_at_the_start() {
    let Some(hadoop) = Hadoop::secure() else { return };
    let node = hadoop.node("");
    hadoop.make_zone("/zone");
    hadoop.write("create", "/zone/f", "text");
    hadoop.credentials("issue-token", &node.path("tokens"));
    hadoop.credentials("kinit", &node.path("ticket"));
    let run =
        |variable: &str, task: &str| node.sh(&format!("{variable} sidefs run --files hdfs://mini/zone/f -- {task}"));
    run("HADOOP_TOKEN_FILE_LOCATION=tokens", "true").exits(125).says(&["encryption zone", "Kerberos ticket"]);
    assert_eq!(run("KRB5CCNAME=$PWD/ticket", "cat f").ok(), "text");
}
