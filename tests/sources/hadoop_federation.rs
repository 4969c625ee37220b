//! What joins several name services into one tree: routers, and mount tables on `hdfs:`.

use std::fs;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::hadoop_cluster::Hadoop;
use crate::hadoop_tests::{add_site_file, hadoops_cat, read_at, recorded_error};
use crate::s3_mock::{Mock, Reply};
use crate::support::*;

const MIB: usize = 1 << 20;

#[test]
fn a_router_is_read_and_written_by_path_and_a_change_behind_it_is_noticed() {
    let Some(hadoop) = Hadoop::own() else { return };
    let ports = hadoop.run(&["start-router", "/routed", "/real"]);
    let (node, old) = (hadoop.node(""), random_bytes(4 * MIB, 1));
    for (scheme, port) in ["hdfs", "webhdfs"].into_iter().zip(ports.split(' ')) {
        let (real, routed) = (format!("/real/{scheme}"), format!("{scheme}://127.0.0.1:{port}/routed/{scheme}"));
        hadoop.put(&format!("{real}/d/f"), &old);
        node.sh(&format!("sidefs run --files {routed}/d --output {routed}/out -- cp d/f copy")).ok();
        assert!(hadoop.get(&format!("{real}/out/copy")) == old, "{scheme}");

        // The replacement has the same size and time, so that only the file id tells.
        let put = |content: &[u8]| {
            hadoop.put(&format!("{real}/f"), content);
            hadoop.run(&["touch", &format!("{real}/f"), "1700000000123"]);
        };
        put(&old);
        let file = node.create(&format!("--files {routed}/f --fetch demand")).join("f");
        assert_eq!(read_at(&file, 0).unwrap(), old[..1000]);
        put(&random_bytes(4 * MIB, 2));
        assert_eq!(errno(read_at(&file, 3 * MIB)), libc::ESTALE, "{scheme}");
        assert!(recorded_error(&node, &file).contains("changed"));
    }
}

/// The router in the tests' Hadoop has an exception of its own for this, so a mock stands in for those that have none.
#[test]
fn an_inode_path_that_fails_with_a_plain_exception_gives_way_to_the_name() {
    let [replaced, passing] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (is_replaced, fails_once) = (replaced.clone(), passing.clone());
    let router = Mock::start(move |request| {
        let (path, query) = request.target.split_once("?op=").unwrap();
        let is_inode = path.contains("/.reserved/.inodes/");
        let id =
            if path.ends_with("/passing") || path.ends_with("/9") { 9 } else { 7 + u8::from(is_replaced.load(SeqCst)) };
        if is_inode && (id != 9 || fails_once.swap(false, SeqCst)) {
            let body = r#"{"RemoteException": {"exception": "IOException", "javaClassName": "java.io.IOException", "message": "no"}}"#;
            Reply::ok(body).status(403)
        } else if query.starts_with("GETFILESTATUS") {
            let fields = r#""type": "FILE", "length": 4, "modificationTime": 1, "permission": "600""#;
            Reply::ok(&format!(r#"{{"FileStatus": {{{fields}, "fileId": {id}}}}}"#))
        } else if query.starts_with("OPEN") {
            Reply::ok(&(if is_inode { "node" } else { "name" })[if query.contains("offset=3") { 3 } else { 0 }..])
        } else {
            Reply::error(400, "", "")
        }
    });
    let (node, root) = (Node::start(), router.endpoint.replace("http:", "webhdfs:"));
    let create = |name: &str| node.create(&format!("--files {root}/{name} --fetch demand")).join(name);
    passing.store(true, SeqCst);
    assert_eq!(fs::read_to_string(create("passing")).unwrap(), "node");
    assert!(!passing.load(SeqCst));
    assert_eq!(fs::read_to_string(create("refused")).unwrap(), "name");
    let file = create("replaced");
    replaced.store(true, SeqCst);
    assert_eq!(errno(fs::read(file)), libc::ESTALE);
}

#[test]
fn clients_start_at_any_of_a_services_servers_unless_told_to_keep_the_order() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let (node, second) = (hadoop.node(""), TcpListener::bind("127.0.0.1:0").unwrap());
    hadoop.put("/order/f", "text");
    let first = hadoop.run(&["setting", "dfs.namenode.rpc-address.mini.nn1"]);
    let service = format!(
        "-D dfs.ha.namenodes.pair=a,b -D dfs.namenode.rpc-address.pair.a={first} -D dfs.namenode.rpc-address.pair.b={}",
        second.local_addr().unwrap()
    );
    let (asked, clients) = (Arc::new(AtomicUsize::new(0)), AtomicUsize::new(0));
    let counted = asked.clone();
    std::thread::spawn(move || second.incoming().for_each(|_connection| _ = counted.fetch_add(1, SeqCst)));
    // Says whether a new client has asked the second server, which hangs up.
    let asks_second = |settings: &str| {
        let (before, client) = (asked.load(SeqCst), clients.fetch_add(1, SeqCst));
        let options = format!("{service} {settings} -D dfs.client.name={client} --visibility private");
        let mut run = node.sh(&format!("sidefs run {options} --files hdfs://pair/order/f -- cat f"));
        assert_eq!(run.env_remove("HADOOP_CONF_DIR").ok(), "text");
        asked.load(SeqCst) > before
    };
    let key = "-D dfs.client.failover.random.order";
    for random in [String::new(), format!("{key}=false {key}.pair=true")] {
        assert!([true, false].iter().all(|wanted| (0..40).any(|_| asks_second(&random) == *wanted)), "{random}");
    }
    assert!(!(0..10).any(|_| asks_second(&format!("{key}=false"))));
}

#[test]
fn a_mount_table_on_hdfs_leads_where_it_leads_hadoops_client() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let node = hadoop.node("allowed_prefixes = ['hdfs://mini/over', 'hdfs://table/']");
    for name in ["a/f", "b/f", "c/f", "plain"] {
        hadoop.put(&format!("/over/{name}"), name);
        hadoop.run(&["touch", &format!("/over/{name}"), "1700000000123"]);
    }
    let settings = [
        ("fs.hdfs.impl", "org.apache.hadoop.hdfs.ViewDistributedFileSystem"),
        (
            "dfs.client.failover.proxy.provider.mini",
            "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider",
        ),
        ("fs.viewfs.mounttable.mini.link./over/a", "hdfs://mini/over/b"),
        ("fs.viewfs.mounttable.mini.link./over/b", "hdfs://mini/over/c"),
        ("fs.viewfs.mounttable.mini.linkFallback", "hdfs://mini/"),
    ];
    add_site_file(&node, &settings);
    let sh = |script: &str| node.sh(&format!("export HADOOP_CONF_DIR=$PWD/conf; {script}"));
    assert_eq!(node.sh("sidefs run --files hdfs://mini/over/a/f -- cat f").ok(), "a/f");

    let uris = "hdfs://mini/over/a/f hdfs:///over/b/f hdfs://mini/over/plain";
    let ours = sh(&format!("for uri in {uris}; do sidefs run --files $uri -- sh -c 'cat *'; done")).ok();
    assert_eq!((&*ours, &*hadoops_cat(&node, uris)), ("b/fc/fplain", "b/fc/fplain"));
    // A link's target is not looked up again, even after a trip through a manifest.
    assert_eq!(
        sh("sidefs manifest --files hdfs://mini/over/a > m.json; sidefs run --manifest m.json -- cat a/f").ok(),
        "b/f"
    );
    sh("sidefs run --output hdfs://mini/over/b/out -- sh -c 'echo result > f'").ok();
    assert_eq!(hadoop.get("/over/c/out/f"), b"result\n");

    let link = "hdfs://table/d/f -D fs.viewfs.mounttable.table.link./d";
    assert_eq!(sh(&format!("sidefs run --files {link}=hdfs://mini/over/c -- cat f")).ok(), "c/f");
    for (arguments, why) in [
        ("hdfs://mini/over", "is mounted inside it"),
        (&format!("{link}=hdfs://mini/elsewhere"), "`allowed_prefixes`"),
        (&format!("{link}=file:///absent"), "leads away from `hdfs:`"),
        ("hdfs://mini/over/plain -D fs.viewfs.mounttable.path=hdfs://mini/tables", "does not load"),
    ] {
        sh(&format!("sidefs run --files {arguments} -- true")).exits(125).says(&[why]);
    }
}
