//! One suite over every source, so that each proves the same promises.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::emulators::Emulator;
use crate::hadoop_cluster::Hadoop;
use crate::s3_server::S3Server;
use crate::support::*;

/// Replaces a file, or deletes it.
type Write = Box<dyn Fn(&str, Option<&[u8]>)>;

/// A node, and a place that everyone can read. Each test has its own.
struct Store {
    node: Node,
    base: String,
    write: Write,
    /// It can be listed and written to.
    has_directories: bool,
}

impl Store {
    fn url(&self, name: &str) -> String {
        format!("{}/{name}", self.base)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        (self.write)(name, Some(content.as_ref()));
        self.url(name)
    }
}

fn file(_: &str) -> Option<Store> {
    let node = Node::start();
    let root = node.path("store");
    let base = format!("file://{}", root.display());
    let write = move |name: &str, content: Option<&[u8]>| {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        content
            .map_or_else(|| fs::remove_file(root.join(name)), |content| fs::write(root.join(name), content))
            .unwrap();
    };
    Some(Store { node, base, write: Box::new(write), has_directories: true })
}

fn http(_: &str) -> Option<Store> {
    let origin = Origin::start();
    let base = origin.url("store");
    let write = move |name: &str, content: Option<&[u8]>| match content {
        Some(content) => drop(origin.put(&format!("store/{name}"), content)),
        None => fs::remove_file(origin.path(&format!("store/{name}"))).unwrap(),
    };
    Some(Store { node: Node::start(), base, write: Box::new(write), has_directories: false })
}

fn s3(test: &str) -> Option<Store> {
    let (server, mut sandbox, prefix) = (S3Server::get()?, Sandbox::new(), format!("conformance/{test}"));
    sandbox.environment.extend(server.env().into_iter().map(|(name, value)| (name.to_owned(), value)));
    let base = server.public().url(&prefix);
    let write = move |name: &str, content: Option<&[u8]>| match content {
        Some(content) => server.public().put(&format!("{prefix}/{name}"), content),
        None => server.public().delete(&format!("{prefix}/{name}")),
    };
    Some(Store { node: Node::start_in(sandbox, ""), base, write: Box::new(write), has_directories: true })
}

fn emulated(server: &'static Emulator, test: &str) -> Store {
    let prefix = format!("conformance/{test}");
    let base = server.url("public", &prefix);
    let write = move |name: &str, content: Option<&[u8]>| match content {
        Some(content) => drop(server.put("public", &format!("{prefix}/{name}"), content)),
        None => server.delete("public", &format!("{prefix}/{name}")),
    };
    Store { node: server.node(""), base, write: Box::new(write), has_directories: true }
}

fn gs(test: &str) -> Option<Store> {
    Some(emulated(Emulator::google()?, test))
}

fn abfss(test: &str) -> Option<Store> {
    Some(emulated(Emulator::azure()?, test))
}

fn hadoop(scheme: &'static str, test: &str) -> Option<Store> {
    let (cluster, prefix) = (Hadoop::shared()?.via(scheme), format!("conformance/{scheme}/{test}"));
    let base = cluster.url(&prefix);
    let write = move |name: &str, content: Option<&[u8]>| match content {
        Some(content) => cluster.put(&format!("{prefix}/{name}"), content),
        None => cluster.delete(&format!("{prefix}/{name}")),
    };
    Some(Store { node: cluster.node(""), base, write: Box::new(write), has_directories: true })
}

fn hdfs(test: &str) -> Option<Store> {
    hadoop("hdfs", test)
}

fn webhdfs(test: &str) -> Option<Store> {
    hadoop("webhdfs", test)
}

macro_rules! conformance {
    ($($source:ident),* => $tests:tt) => { $(conformance!(@one $source $tests);)* };
    (@one $source:ident [$($test:ident),*]) => {
        mod $source {
            $(#[test]
            fn $test() {
                super::$source(stringify!($test)).iter().for_each(super::$test);
            })*
        }
    };
}

conformance!(file, http, s3, gs, abfss, hdfs, webhdfs => [
    lazy_ranges, one_version, one_copy_and_visibility, archives, manifests, directories, staging
]);

fn lazy_ranges(store: &Store) {
    let content = random_bytes(9 << 20, 1);
    let workdir =
        store.node.create(&format!("--fetch demand --files {},{}", store.put("f", &content), store.put("empty", "")));
    let fetched = || store.node.entry(&workdir, "f")["fetched_bytes"].as_u64().unwrap();
    assert_eq!((workdir.join("f").metadata().unwrap().len(), fetched()), (content.len() as u64, 0));
    let (file, mut bytes) = (File::open(workdir.join("f")).unwrap(), [0; 5000]);
    for offset in [content.len() - 5000, (3 << 20) - 2500] {
        file.read_exact_at(&mut bytes, offset as u64).unwrap();
        assert!(bytes == content[offset..][..5000]);
    }
    assert!(fetched() < 1 << 20, "{}", fetched());
    assert!(fs::read(workdir.join("f")).unwrap() == content && fs::read(workdir.join("empty")).unwrap().is_empty());
}

fn one_version(store: &Store) {
    let (node, size) = (&store.node, 4 << 20);
    node.sh(&format!("sidefs container create --files {}", store.url("absent"))).fails(&["absent"]);
    let workdir =
        node.create(&format!("--fetch demand --files {},{}", store.put("f", vec![b'A'; size]), store.put("gone", "x")));
    let (old, mut byte) = (File::open(workdir.join("f")).unwrap(), [0]);
    old.read_exact_at(&mut byte, 0).unwrap();
    let new = node.create(&format!("--files {}", store.put("f", vec![b'B'; size])));
    assert!(fs::read(new.join("f")).unwrap() == vec![b'B'; size]);
    assert_eq!(errno(old.read_exact_at(&mut byte, 3 << 20)), libc::ESTALE);
    assert!(node.entry(&workdir, "f")["error"].as_str().unwrap().contains("changed"));
    (store.write)("gone", None);
    assert_eq!(errno(File::open(workdir.join("gone"))), libc::ESTALE);
}

fn one_copy_and_visibility(store: &Store) {
    let url = store.put("f", "shared");
    let run = |options: &str| format!("sidefs run {options} --files {url} -- cat f");
    assert_eq!(store.node.sh(&run("--visibility public")).ok(), "shared");
    if needs_root() {
        assert_eq!(store.node.sh_as(User::ALICE, &run("")).ok(), "shared");
    }
    assert_eq!(store.node.sh(&run("--visibility private")).ok(), "shared");
    let visibilities: Vec<_> = store.node.resources().iter().map(|resource| resource["visibility"].clone()).collect();
    assert_eq!(visibilities, ["public", "private"]);
}

fn archives(store: &Store) {
    if !needs(&["zip"]) {
        return;
    }
    store.node.write("d/big", random_bytes(3 << 20, 2));
    store.node.sh("echo small > d/small; tar czf a.tgz d; zip -r a.zip d").ok();
    for name in ["a.tgz", "a.zip"] {
        let url = store.put(name, fs::read(store.node.path(name)).unwrap());
        store.node.sh(&format!("sidefs run --archives {url}#e -- diff -r e/d $PWD/d")).ok();
    }
}

fn manifests(store: &Store) {
    let (node, url) = (&store.node, store.put("f", "one"));
    let pinned = node.sh(&format!("sidefs manifest --files {url} | tee m.json")).json();
    node.sh(&format!("sidefs manifest --checksum --files {url} | grep $(printf one | sha256sum | cut -c-64)")).ok();
    let mtime = pinned["resources"][0]["mtime_ms"].as_i64().unwrap();
    let hadoop = |mtime: i64| {
        format!("sidefs run -D mapred.cache.files={url} -D mapred.cache.files.timestamps={mtime} -- cat f")
    };
    assert_eq!(node.sh(&hadoop(mtime)).ok(), "one");
    node.sh(&hadoop(mtime - 1000)).exits(125).says(&["changed", &mtime.to_string()]);

    store.put("f", "other");
    assert_eq!(node.sh("sidefs run --manifest m.json -- cat f").ok(), "one");
    node.sh("sidefs cache clean; sidefs run --manifest m.json -- cat f").exits(125).says(&["size 3", "size 5"]);
}

fn directories(store: &Store) {
    let node = &store.node;
    for (name, content) in [("d/a.jar", "1"), ("d/empty", ""), ("d/sub/b c", "2")] {
        store.put(name, content);
    }
    if !store.has_directories {
        node.sh(&format!("sidefs run --files {} -- true", store.url("d"))).exits(125).says(&["404"]);
        return;
    }
    let run =
        format!("sidefs run --files {0} --libjars '{0}/*' -- sh -c 'ls; cat a.jar d/empty d/sub/*'", store.url("d"));
    assert_eq!(node.sh(&run).ok(), "a.jar\nd\n12");
    let workdir = node.create(&format!("--visibility private --files {}", store.url("d")));
    store.put("d/sub/b c", "changed");
    assert_eq!(errno(fs::read(workdir.join("d/sub/b c"))), libc::ESTALE);
    assert_eq!(node.sh(&run).ok(), "a.jar\nd\n1changed");

    let pinned = "sidefs run --manifest m.json -- cat 'd/sub/b c'";
    assert_eq!(node.sh(&format!("sidefs manifest --files {} > m.json; {pinned}", store.url("d"))).ok(), "changed");
    store.put("d/sub/b c", "CHANGED");
    node.sh(pinned).exits(125).says(&["the source changed"]);
}

fn staging(store: &Store) {
    let (node, staging) = (&store.node, store.url("staging"));
    store.put("makes-the-parent", "");
    node.write("job.jar", random_bytes(9 << 20, 3));
    node.write("conf/sub/a b.txt", "setting");
    let submit = format!("sidefs manifest --libjars job.jar --files conf --stage {staging} | tee m.json");
    if !store.has_directories {
        node.sh(&submit).fails(&["cannot be staged"]);
        return;
    }
    let first = node.sh(&submit).exits(0);
    let digest = &node.sh("sha256sum job.jar").ok()[..64];
    assert!(first.stderr.is_empty() && first.stdout.contains(&format!("{staging}/{digest}/job.jar")), "{first:?}");
    // A second upload would change the copy's time, which the manifest records.
    assert_eq!(node.sh(&format!("sleep 1.1; touch job.jar; {submit}")).exits(0).stdout, first.stdout);

    node.sh("mv job.jar original.jar; echo edited > job.jar; rm -r conf").ok();
    let run = "sidefs run --manifest m.json -- sh -c 'cmp job.jar $HOME/original.jar && cat conf/sub/*; echo $CLASSPATH | grep -c job.jar'";
    assert_eq!(node.sh(run).ok(), "setting1");
    assert!(node.resources().iter().all(|resource| resource["visibility"] == "private"));
    if !["s3", "gs", "abfss"].iter().any(|scheme| staging.starts_with(scheme)) {
        node.sh(&format!("sidefs run --visibility public --files {staging}/{digest}/job.jar -- true"))
            .exits(125)
            .says(&["cannot be public"]);
    }
}

#[test]
fn paths_without_a_host_or_scheme_come_from_the_site_files() {
    let Some(store) = hdfs("default") else { return };
    let path = store.put("f", "found").replace("hdfs://mini", "");
    assert_eq!(
        store.node.sh(&format!("sidefs run --files hdfs://{path}#a -D mapred.cache.files={path}#b -- cat a b")).ok(),
        "foundfound"
    );
    assert_eq!(
        store.node.sh(&format!("sidefs manifest --files hdfs://{path}")).json()["resources"][0]["uri"],
        store.url("f")
    );
    store
        .node
        .sh(&format!("env -u HADOOP_CONF_DIR sidefs run --files hdfs://{path} -- true"))
        .exits(125)
        .says(&["HADOOP_CONF_DIR"]);
}

#[test]
fn a_pinned_copy_from_one_endpoint_is_no_hit_at_another() {
    let (Some(store), elsewhere) = (s3("endpoints"), Origin::start()) else { return };
    store
        .node
        .sh(&format!("sidefs manifest --files {} > m.json; sidefs prefetch --manifest m.json", store.put("f", "x")))
        .ok();
    store.node.sh(&format!("AWS_ENDPOINT_URL={} sidefs run --manifest m.json -- cat f", elsewhere.url(""))).exits(125);
    assert!(elsewhere.requests() > 0);
}
