//! `hdfs:` and `webhdfs:` on a cluster with simple authentication.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::hadoop_cluster::{Hadoop, Via, class_path};
use crate::s3_mock::{Mock, Reply};
use crate::support::*;

const MIB: usize = 1 << 20;
const SCHEMES: [&str; 2] = ["hdfs", "webhdfs"];

/// Runs `test` for each scheme, with a new node and a directory on the cluster of its own.
fn on_both(name: &str, test: impl Fn(Via, &Node, &str)) {
    let Some(hadoop) = Hadoop::shared() else { return };
    for scheme in SCHEMES {
        println!("over {scheme}");
        test(hadoop.via(scheme), &hadoop.node(""), &format!("/{name}-{scheme}"));
    }
}

pub fn read_at(path: &Path, offset: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 1000];
    File::open(path)?.read_exact_at(&mut bytes, offset as u64).map(|()| bytes)
}

/// What the node says went wrong with the entry `file`.
pub fn recorded_error(node: &Node, file: &Path) -> String {
    node.entry(file.parent().unwrap(), file.file_name().unwrap().to_str().unwrap())["error"].to_string()
}

/// Makes `conf`, which has the cluster's settings and these.
pub fn add_site_file(node: &Node, settings: &[(&str, &str)]) {
    let property =
        |(name, value): &(&str, &str)| format!("<property><name>{name}</name><value>{value}</value></property>");
    let site: String = settings.iter().map(property).collect();
    node.sh("cp -R $HADOOP_CONF_DIR conf").ok();
    node.write("conf/hdfs-site.xml", format!("<configuration>{site}</configuration>"));
}

/// What Hadoop's own client reads at `uris` with the settings in `conf`. That must be one line.
pub fn hadoops_cat(node: &Node, uris: &str) -> String {
    let cat = format!(
        "{}/target/test-servers/hadoop/java -XX:TieredStopAtLevel=1 -cp \"conf:{}\" org.apache.hadoop.fs.FsShell \
         -conf conf/hdfs-site.xml -cat {uris}",
        env!("CARGO_MANIFEST_DIR"),
        class_path().unwrap().trim()
    );
    // Hadoop logs to the same stream.
    node.sh(&cat).ok().lines().last().unwrap().to_owned()
}

#[test]
fn ranges_cross_blocks_and_fetch_only_what_is_read() {
    on_both("ranges", |via, node, root| {
        let (path, empty, content) = (format!("{root}/f"), format!("{root}/empty"), random_bytes(9 * MIB + 7, 1));
        via.put(&path, &content);
        via.put(&empty, "");
        let workdir = node.create(&format!("--files {},{} --fetch demand", via.url(&path), via.url(&empty)));
        assert_eq!(read_at(&workdir.join("f"), 5 * MIB - 500).unwrap(), content[5 * MIB - 500..][..1000]);
        let entry = node.entry(&workdir, "f");
        assert!(entry["fetched_bytes"].as_u64().unwrap() < 2 * MIB as u64, "{entry}");
        assert!(via.run(&["stat", &path]).ends_with(&format!(" {}", entry["mtime_ms"])), "{entry}");
        assert!(fs::read(workdir.join("f")).unwrap() == content);
        assert_eq!(fs::read(workdir.join("empty")).unwrap(), b"");
    });
}

#[test]
fn a_uri_may_name_one_name_node_or_none() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let node = hadoop.node("");
    hadoop.put("/naming/f", "found");
    let address = |kind: &str, id: &str| hadoop.run(&["setting", &format!("dfs.namenode.{kind}-address.mini.{id}")]);
    let cat = |place: &str| node.sh(&format!("sidefs run --files {place}/naming/f -- cat f"));
    assert_eq!(cat("hdfs://").ok(), "found");
    for (scheme, kind) in [("hdfs", "rpc"), ("webhdfs", "http")] {
        assert_eq!(cat(&format!("{scheme}://{}", address(kind, "nn1"))).env_remove("HADOOP_CONF_DIR").ok(), "found");
        cat(&format!("{scheme}://{}", address(kind, "nn0"))).fails(&["standby", &address(kind, "nn0")]);
    }
}

#[test]
fn directories_keep_odd_names_over_many_pages() {
    on_both("listing", |via, node, root| {
        let odd = ["a b", "a+b", "50%25", "x=1&y", "what?", "semi;colon", "hash#", "世界", "in/deep/er", "in/{x}"];
        let names: Vec<String> = odd.map(String::from).into_iter().chain((0..3).map(|n| format!("{n}.jar"))).collect();
        for name in &names {
            via.put(&format!("{root}/{name}"), name);
        }
        via.run(&["mkdir", &format!("{root}/hollow")]);
        // A snapshot is read by its path, where a live file is read by its inode.
        via.run(&["snapshot", root, "s"]);
        for directory in [root.to_owned(), format!("{root}/.snapshot/s")] {
            let workdir = node.create(&format!("--files {}#d", via.url(&directory)));
            for name in &names {
                assert_eq!(fs::read_to_string(workdir.join("d").join(name)).expect(name), *name);
            }
            assert_eq!(fs::read_dir(workdir.join("d")).unwrap().count(), 13);
            assert_eq!(fs::read_dir(workdir.join("d/hollow")).unwrap().count(), 0);
        }
        let jars = node.sh(&format!("sidefs run --libjars '{}/*' -- sh -c 'cat *.jar'", via.url(root))).ok();
        assert_eq!(jars, "0.jar1.jar2.jar");
    });
}

#[test]
fn only_what_everyone_could_read_is_public() {
    on_both("visibility", |via, node, root| {
        let at = |name: &str| format!("{root}/{name}");
        for name in ["open/f", "mode/f", "group/f", "closed/in/f", "acl/f", "gate/f", "passage/f"] {
            via.put(&at(name), name);
        }
        for (name, mode) in [("mode/f", "640"), ("group/f", "604"), ("closed", "750"), ("passage", "711")] {
            via.run(&["chmod", &at(name), mode]);
        }
        via.run(&["setfacl", &at("acl/f"), "user:eve:---"]);
        via.run(&["setfacl", &at("gate"), "user:eve:---"]);
        via.make_zone(&at("zone"));
        via.write("create", &at("zone/f"), "plain");

        let visibility = |name: &str| {
            let workdir = node.create(&format!("--files {}#it", via.url(&at(name))));
            node.entry(&workdir, "it")["visibility"].clone()
        };
        for name in ["open/f", "open", "passage/f"] {
            assert_eq!(visibility(name), "public", "{name}");
        }
        for (name, why) in [
            ("mode/f", "mode/f` has mode 0640"),
            ("mode", "mode/f` has mode 0640"),
            ("group/f", "0604"),
            ("closed/in/f", "closed` has mode 0750"),
            ("passage", "0711"),
            ("acl/f", "acl/f` has an ACL"),
            ("acl", "acl/f` has an ACL"),
            ("gate/f", "gate` has an ACL"),
            ("zone/f", "encryption zone"),
        ] {
            assert_eq!(visibility(name), "private", "{name}");
            node.sidefs(["container", "create", "--visibility", "public", "--files", &via.url(&at(name))])
                .fails(&[why]);
        }
    });
}

#[test]
fn a_source_is_read_as_the_user_who_asked() {
    on_both("users", |via, node, root| {
        let path = format!("{root}/f");
        via.put(&path, "hers");
        via.make_private(&path);
        via.run(&["chown", &path, User::ALICE.0]);
        let cat = format!("sidefs run --files {} -- cat f", via.url(&path));
        assert_eq!(node.sh(&cat).env("HADOOP_USER_NAME", User::ALICE.0).ok(), "hers");
        node.sh(&cat).env("HADOOP_USER_NAME", "eve").fails(&["refused", "user=eve"]);
        for missing in [format!("{root}/absent"), format!("{path}/below")] {
            node.sidefs(["container", "create", "--files", &via.url(&missing)]).fails(&["does not exist"]);
        }
        if needs_root() {
            assert_eq!(node.sh_as(User::ALICE, &cat).ok(), "hers");
            node.sh_as(User::BOB, &cat).fails(&["refused", "user=bin"]);
        }
    });
}

#[test]
fn a_change_in_mid_fetch_never_gives_mixed_bytes() {
    on_both("changes", |via, node, root| {
        let (old, new) = (random_bytes(4 * MIB, 2), random_bytes(4 * MIB, 3));
        for change in ["replace", "append", "delete"] {
            let path = format!("{root}/{change}");
            via.put(&path, &old);
            via.run(&["touch", &path, "1700000000123"]);
            let file = node.create(&format!("--files {}#f --fetch demand", via.url(&path))).join("f");
            assert_eq!(read_at(&file, 0).unwrap(), old[..1000]);
            match change {
                // With the same size and time, so that only the file id tells.
                "replace" => {
                    via.put(&path, &new);
                    via.run(&["touch", &path, "1700000000123"]);
                }
                "append" => via.write("append", &path, "more"),
                _ => via.delete(&path),
            }
            assert_eq!(errno(read_at(&file, 3 * MIB)), libc::ESTALE, "{change}");
            let why = recorded_error(node, &file);
            assert!(why.contains(if change == "delete" { "does not exist" } else { "changed" }), "{why}");
        }
    });
}

#[test]
fn a_file_that_stood_in_for_a_while_leaves_no_bytes_behind() {
    on_both("rollback", |via, node, root| {
        let (path, aside, old) = (format!("{root}/f"), format!("{root}/aside"), random_bytes(4 * MIB, 6));
        via.put(&path, &old);
        let create = || node.create(&format!("--files {} --fetch demand", via.url(&path))).join("f");
        let file = create();
        assert_eq!(read_at(&file, 0).unwrap(), old[..1000]);
        via.run(&["rename", &path, &aside]);
        via.put(&path, random_bytes(4 * MIB, 7));
        assert_eq!(errno(read_at(&file, 3 * MIB)), libc::ESTALE);
        via.run(&["rename", &aside, &path]);
        assert!(fs::read(create()).unwrap() == old);
    });
}

#[test]
fn a_file_that_is_still_being_written_is_refused_by_name() {
    on_both("unclosed", |via, node, root| {
        let path = format!("{root}/in/log");
        let cat = |source: &str, name: &str| node.sh(&format!("sidefs run --files {} -- cat {name}", via.url(source)));
        // First as a new file, and then as one whose earlier version is in the cache.
        for content in ["line", "lineline"] {
            via.write("flush", &path, "line");
            for source in [&path, root] {
                cat(source, "").exits(125).says(&[&path, "still being written"]);
            }
            via.run(&["close", &path]);
            assert_eq!(cat(&path, "log").ok(), content);
            assert_eq!(cat(root, &format!(".{path}")).ok(), content);
        }
    });
}

#[test]
fn behind_a_gateway_a_file_that_is_longer_than_stated_is_refused() {
    let status = r#"{"FileStatus": {"type": "FILE", "length": 4, "modificationTime": 1, "permission": "600"}}"#;
    let gateway = Mock::start(move |request| match request.target.split_once("?op=") {
        Some((_, query)) if query.starts_with("GETFILESTATUS") => Reply::ok(status),
        Some((path, query)) if query.starts_with("OPEN") => {
            let content = if path.ends_with("/open") { "line and more" } else { "line" };
            Reply::ok(&content[if query.contains("offset=3") { 3 } else { 0 }..])
        }
        _ => Reply::error(400, "", ""),
    });
    let (node, root) = (Node::start(), gateway.endpoint.replace("http:", "webhdfs:"));
    assert_eq!(node.sh(&format!("sidefs run --files {root}/closed -- cat closed")).ok(), "line");
    node.sh(&format!("sidefs run --files {root}/open -- true")).exits(125).says(&["still being written"]);
}

#[test]
fn webhdfs_ignores_the_proxy_variables() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let (node, proxy) = (hadoop.node(""), Origin::start());
    hadoop.put("/proxy/f", "direct");
    let mut run = node.sh("sidefs run --visibility private --files webhdfs://mini/proxy/f -- cat f");
    run.envs(["http_proxy", "all_proxy"].map(|name| (name, proxy.url(""))));
    assert_eq!((run.ok(), proxy.requests()), ("direct".to_owned(), 0));
}

#[test]
fn no_proxy_sees_the_keys_of_an_encryption_zone() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let (node, proxy) = (hadoop.node(""), Origin::start());
    hadoop.make_zone("/proxied-zone");
    hadoop.write("create", "/proxied-zone/f", "direct");
    let run = |arguments: &str| {
        let mut run = node.sh(&format!("sidefs run {arguments}"));
        run.envs(["http_proxy", "all_proxy"].map(|name| (name, proxy.url(""))))
            .envs([("no_proxy", ""), ("NO_PROXY", "")]);
        run
    };
    assert_eq!(run("--files hdfs://mini/proxied-zone/f -- cat f").ok(), "direct");
    run("--output hdfs://mini/proxied-zone/out -- true").exits(125).says(&["encryption zone", "`http_proxy`"]);
    assert_eq!(proxy.requests(), 0);
}

#[test]
fn a_kms_that_the_settings_name_must_be_under_the_allowed_prefixes() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let (real, other) = (hadoop.run(&["kms"]), Origin::start());
    hadoop.make_zone("/allowed/zone");
    hadoop.write("create", "/allowed/zone/f", "secret");
    hadoop.put("/allowed/f", "plain");
    let run = |node: &Node, kms: &str, path: &str| {
        let ignore = "-D dfs.client.ignore.namenode.default.kms.uri=true";
        let options =
            if kms.is_empty() { kms } else { &format!("{ignore} -D 'hadoop.security.key.provider.path={kms}'") };
        node.sh(&format!("sidefs run {options} --files hdfs://mini/allowed/{path} -- cat f"))
    };
    let node =
        hadoop.node(&format!("allowed_prefixes = ['hdfs://mini/', '{}']", real.replace("kms://http@", "http://")));
    assert_eq!(run(&node, &real, "zone/f").ok(), "secret");

    let (node, other_kms) =
        (hadoop.node("allowed_prefixes = ['hdfs://mini/']"), other.url("kms").replace("http://", "kms://http@"));
    run(&node, &other_kms, "zone/f").exits(125).says(&["encryption zone", "KMS", "`allowed_prefixes`"]);
    assert_eq!(run(&node, &other_kms, "f").ok(), "plain");
    // The name node's own choice needs no entry.
    assert_eq!((run(&node, "", "zone/f").ok(), other.requests()), ("secret".to_owned(), 0));
}

#[test]
fn a_snapshot_keeps_its_version() {
    on_both("snapshot", |via, node, root| {
        via.put(&format!("{root}/f"), "old");
        via.run(&["snapshot", root, "s"]);
        let workdir = node.create(&format!("--files {}", via.url(&format!("{root}/.snapshot/s/f"))));
        via.put(&format!("{root}/f"), "new");
        assert_eq!(fs::read_to_string(workdir.join("f")).unwrap(), "old");
    });
}

#[test]
fn reads_and_new_tasks_wait_for_a_name_node_to_restart() {
    let Some(hadoop) = Hadoop::own() else { return };
    let (node, content) = (hadoop.node("retry_for = '4min'"), random_bytes(3 * MIB, 5));
    hadoop.put("old", &content);
    hadoop.put("new", "new");
    let create = |scheme| node.create(&format!("--files {} --fetch demand", hadoop.via(scheme).url("old"))).join("old");
    let files = SCHEMES.map(create);
    for file in &files {
        assert_eq!(read_at(file, 0).unwrap(), content[..1000]);
    }
    hadoop.run(&["stop-name-node"]);
    std::thread::scope(|scope| {
        for (scheme, file) in SCHEMES.iter().zip(&files) {
            let mut task = node.sh(&format!("sidefs run --files {} -- cat new", hadoop.via(scheme).url("new")));
            scope.spawn(move || assert_eq!(task.ok(), "new"));
            scope.spawn(|| assert!(fs::read(&*file).unwrap() == content));
        }
        // One name node refuses connections and the other is a standby, for longer than a few quick tries last.
        std::thread::sleep(std::time::Duration::from_secs(7));
        hadoop.run(&["start-name-node"]);
    });
}

#[test]
fn reads_outlive_a_name_node_and_a_datanode() {
    let Some(hadoop) = Hadoop::own() else { return };
    let (node, content) = (hadoop.node(""), random_bytes(6 * MIB, 4));
    let create = |name: &str| {
        hadoop.put(name, &content);
        SCHEMES
            .map(|scheme| node.create(&format!("--files {}#f --fetch demand", hadoop.via(scheme).url(name))).join("f"))
    };
    let (first, second, last) = (create("first"), create("second"), create("last"));
    for file in &first {
        assert_eq!(read_at(file, 0).unwrap(), content[..1000]);
    }
    hadoop.run(&["failover"]);
    for file in &first {
        assert!(fs::read(file).unwrap() == content, "{file:?}");
    }
    let one = hadoop.run(&["stop-datanode"]);
    for file in &second {
        assert!(fs::read(file).unwrap() == content, "{file:?}");
    }
    let other = hadoop.run(&["stop-datanode"]);
    let why = last.map(|file| {
        assert_eq!(errno(read_at(&file, 0)), libc::EIO);
        recorded_error(&node, &file)
    });
    let [one, other] = [&one, &other].map(|ports| ports.split_once(' ').unwrap());
    assert!(why[0].contains(&format!(":{}", one.0)) && why[0].contains(&format!(":{}", other.0)), "{}", why[0]);
    // WebHDFS excludes DataNodes by host, and these two share one.
    assert!(why[1].contains(&format!(":{}", one.1)) || why[1].contains(&format!(":{}", other.1)), "{}", why[1]);
}

#[test]
fn an_encryption_zone_is_read_and_written_through_the_kms() {
    on_both("zone", |via, node, root| {
        let (path, content) = (format!("{root}/f"), random_bytes(3 * MIB + 7, 8));
        via.make_zone(root);
        via.write("create", &path, &content);
        assert!(via.get(&format!("/.reserved/raw{path}")) != content);
        let file = node.create(&format!("--files {} --fetch demand", via.url(&path))).join("f");
        assert_eq!(read_at(&file, 2 * MIB - 500).unwrap(), content[2 * MIB - 500..][..1000]);
        assert!(fs::read(&file).unwrap() == content);

        node.sh(&format!("sidefs run --output {}/out -- cp {} f", via.url(root), file.display())).ok();
        assert!(via.get(&format!("{root}/out/f")) == content);
    });
}

#[test]
fn a_key_that_cannot_be_had_stops_a_task_before_it_starts() {
    let Some(hadoop) = Hadoop::own() else { return };
    let node = hadoop.node("retry_for = '1s'");
    hadoop.make_zone("/above/zone");
    hadoop.write("create", "/above/zone/f", "text");
    hadoop.put("/plain", "text");
    let run = |path: &str| node.sh(&format!("sidefs run --files hdfs://mini{path} -- true"));
    for path in ["/above/zone/f", "/above"] {
        run(path).env("HADOOP_USER_NAME", "eve").exits(125).says(&["encryption zone", "KMS refused", "eve"]);
    }
    hadoop.run(&["stop-kms"]);
    run("/above/zone/f").exits(125).says(&["encryption zone", "KMS failed"]);
    // A key store of a kind that only Java can open is of no concern to other files.
    let other_store = "-D hadoop.security.key.provider.path=jceks://file/keys.jks";
    assert_eq!(node.sh(&format!("sidefs run {other_store} --files hdfs://mini/plain -- cat plain")).ok(), "text");
}

#[test]
fn erasure_coded_files_are_read_written_and_rebuilt_from_parity() {
    let Some(hadoop) = Hadoop::own() else { return };
    // Two whole groups of three blocks, and one that ends inside its second cell.
    let content = random_bytes(7 * MIB + 7, 9);
    hadoop.run(&["mkdir", "/striped"]);
    hadoop.run(&["erasure-code", "/striped"]);
    hadoop.write("create", "/striped/f", &content);
    hadoop.write("create", "/striped/small", "small");
    let read = |url: &str| {
        let node = hadoop.node("");
        let directory = node.create(&format!("--files {url}#d --fetch demand")).join("d");
        assert_eq!(read_at(&directory.join("f"), 3 * MIB - 500).unwrap(), content[3 * MIB - 500..][..1000]);
        assert!(fs::read(directory.join("f")).unwrap() == content, "{url}");
        assert_eq!(fs::read(directory.join("small")).unwrap(), b"small");
    };
    let node = hadoop.node("");
    node.write("content", &content);
    for scheme in SCHEMES {
        read(&hadoop.via(scheme).url("striped"));
        node.sh(&format!("sidefs run --output {scheme}://mini/striped/{scheme} -- cp $PWD/content f")).ok();
        assert_eq!(hadoop.run(&["is-striped", &format!("/striped/{scheme}/f")]), "true");
        assert!(hadoop.get(&format!("/striped/{scheme}/f")) == content, "{scheme}");
    }
    for _ in 0..2 {
        hadoop.run(&["stop-datanode"]);
        read("hdfs://mini/striped");
    }
    let file = node.create("--files hdfs://mini/striped/hdfs/f --fetch demand").join("f");
    hadoop.run(&["stop-datanode"]);
    assert_eq!(errno(fs::read(file)), libc::EIO);
}

#[test]
fn viewfs_leads_where_it_leads_hadoops_client() {
    let Some(hadoop) = Hadoop::shared() else { return };
    let node = hadoop.node("");
    for name in ["data/a b", "data/f", "data/inner/f", "nested/f", "rest/other/f", "rest/database", "one"] {
        hadoop.put(&format!("/view/{name}"), name);
    }
    let settings = [
        ("fs.defaultFS", "viewfs://Main"),
        ("fs.viewfs.mounttable.Main.link./data", "hdfs://mini/view/data"),
        ("fs.viewfs.mounttable.Main.link./data/inner", "hdfs://mini/view/nested/"),
        ("fs.viewfs.mounttable.Main.link./deep/alias", "hdfs://mini/view/one"),
        ("fs.viewfs.mounttable.Main.linkFallback", "hdfs://mini/view/rest"),
        ("fs.viewfs.mounttable.whole.linkMergeSlash", "hdfs://mini/view"),
    ];
    add_site_file(&node, &settings);
    let sh = |script: &str| node.sh(&format!("export HADOOP_CONF_DIR=$PWD/conf; {script}"));

    let uris = "viewfs://Main/data/f viewfs:///data/inner/f viewfs://Main/other/f viewfs://Main/database \
                viewfs://Main/deep/alias viewfs://whole/one";
    let ours = sh(&format!("for uri in {uris}; do sidefs run --files $uri -- sh -c 'cat *'; done")).ok();
    assert_eq!(ours, "data/fnested/frest/other/frest/databaseoneone");
    assert_eq!(ours, hadoops_cat(&node, uris));
    assert_eq!(sh("sidefs run --files viewfs:///data/a%20b -- cat 'a b'").ok(), "data/a b");

    // The link has the name that the job knows, and a path without a scheme is on the default file system.
    assert_eq!(sh("sidefs run -D mapreduce.job.cache.files=/deep/alias -- cat alias").ok(), "one");
    sh("sidefs run --output viewfs:///data/out -- sh -c 'echo result > f'").ok();
    assert_eq!(hadoop.get("/view/data/out/f"), b"result\n");
    for (arguments, why) in [
        ("viewfs:///deep", "`/deep/alias` is mounted inside it"),
        ("'viewfs:///deep/*'", "`/deep/alias` is mounted inside it"),
        ("viewfs://absent/f", "no link"),
        ("viewfs:///data/f -D fs.viewfs.mounttable.Main.linkRegex.^/d=hdfs://mini/d", "linkRegex"),
    ] {
        sh(&format!("sidefs run --files {arguments} -- true")).exits(125).says(&[why]);
    }
}
