//! Web servers whose answers differ although their files do not, and those whose files do.

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::s3_mock::{Mock, Reply, Request};
use crate::support::*;

const SIZE: usize = 5 << 20;

/// Servers behind one address, which gives each connection to the next. Each has its own time and ETag for a file.
pub struct Replicas {
    pub origins: Vec<Origin>,
    pub url: String,
}

impl Replicas {
    pub fn start(count: usize, quirks: Quirks, content: &[u8]) -> Self {
        Self::choosing(count, quirks, content, 0..)
    }

    /// Gives each connection to the server that the next of `choices` names.
    fn choosing(
        count: usize,
        quirks: Quirks,
        content: &[u8],
        choices: impl Iterator<Item = usize> + Send + 'static,
    ) -> Self {
        let (listener, origins) = (TcpListener::bind("127.0.0.1:0").unwrap(), (0..count).map(|_| Origin::with(quirks)));
        let replicas = Self { origins: origins.collect(), url: format!("http://{}/f", listener.local_addr().unwrap()) };
        let address = |origin: &Origin| url::Url::parse(&origin.url("")).unwrap().authority().to_owned();
        let addresses: Vec<String> = replicas.origins.iter().map(address).collect();
        std::thread::spawn(move || {
            for (client, choice) in listener.incoming().flatten().zip(choices) {
                let Ok(server) = TcpStream::connect(&addresses[choice % count]) else { return };
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
                {
                    std::thread::spawn(move || {
                        let _ = std::io::copy(&mut from, &mut to);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        (0..count).for_each(|index| replicas.put(index, content));
        replicas
    }

    fn put(&self, index: usize, content: &[u8]) {
        self.put_as("f", index, content);
    }

    fn put_as(&self, name: &str, index: usize, content: &[u8]) {
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        self.origins[index].put(name, content);
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_600_000_000 + VERSIONS.fetch_add(1, SeqCst));
        File::open(self.origins[index].path(name)).unwrap().set_modified(time).unwrap();
    }
}

/// With these, each request reaches another replica.
pub fn closing() -> Quirks {
    Quirks { header: Some("Connection: close"), ..Quirks::default() }
}

fn text(seed: u64) -> String {
    hex::encode(random_bytes(SIZE / 2, seed))
}

fn long_ago(seconds: u64) -> String {
    httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(1_600_000_000 + seconds))
}

fn now() -> String {
    httpdate::fmt_http_date(SystemTime::now())
}

/// A server that is told how many requests came before.
fn counting(answer: impl Fn(&Request, u64) -> Reply + Send + 'static) -> (Mock, String) {
    let count = AtomicU64::new(0);
    let server = Mock::start(move |request| answer(request, count.fetch_add(1, SeqCst)));
    let url = format!("{}/f", server.endpoint);
    (server, url)
}

/// Reads the end of `f` first, so that it takes more than one range.
fn read(node: &Node, options: &str) -> Vec<u8> {
    let path = node.create(&format!("--fetch demand {options}")).join("f");
    File::open(&path).unwrap().read_exact_at(&mut [0], SIZE as u64 - 1).unwrap();
    fs::read(path).unwrap()
}

/// The option for a manifest that pins `url` as `f` by the digest of `content`, and by validators that nobody states.
fn by_digest(node: &Node, url: &str, content: impl AsRef<[u8]>) -> String {
    let sha256 = hex::encode(Sha256::digest(content));
    let resource = json!({"uri": url, "name": "f", "sha256": sha256, "etag": "elsewhere", "mtime_ms": 1});
    node.write("m.json", json!({"version": 1, "resources": [resource]}).to_string());
    "--manifest m.json".into()
}

fn assert_has_changed(node: &Node, options: &str) {
    assert_eq!(node.sh(&format!("sidefs run {options} -- cat f")).fails(&["the source changed"]).stdout, "");
}

#[test]
fn replicas_with_their_own_validators_are_read_by_digest() {
    let (node, content) = (Node::start(), random_bytes(SIZE, 1));
    let replicas = Replicas::start(3, closing(), &content);
    assert!(read(&node, &by_digest(&node, &replicas.url, &content)) == content);
    assert!(replicas.origins.iter().filter(|origin| origin.requests() > 0).count() > 1);
}

#[test]
fn a_digest_lets_no_other_bytes_through() {
    let (node, replicas) = (Node::start(), Replicas::start(2, closing(), b"new"));
    let run = format!("sidefs run {} -- cat f", by_digest(&node, &replicas.url, "old"));
    assert_eq!(node.sh(&run).fails(&[]).stdout, "");
}

#[test]
fn a_change_on_all_replicas_is_a_change() {
    let (node, replicas) = (Node::start(), Replicas::start(2, closing(), b"old"));
    let workdir = node.create(&format!("--files {}", replicas.url));
    node.sh(&format!("sidefs manifest --files {} > m.json", replicas.url)).ok();
    (0..2).for_each(|index| replicas.put(index, b"new"));
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::ESTALE);
    node.sh("sidefs run --manifest m.json -- true").exits(125).says(&["the source changed"]);
}

/// Reads a small file, a large one and two archives, which `put` serves and gives the URL of, and has them hashed.
fn assert_delivers(put: impl Fn(&str, &[u8]) -> String) {
    let (node, large) = (Node::start(), random_bytes(SIZE, 2));
    node.write("e/a", &large);
    node.write("e/b", "small");
    node.sh("cd e; tar cf ../a.tar a b; python3 -m zipfile -c ../a.zip a b").ok();
    assert!(read(&node, &format!("--files {}", put("f", &large))) == large);
    let [tar, zip] = ["a.tar", "a.zip"].map(|name| put(name, &fs::read(node.path(name)).unwrap()));
    let small = put("small", b"small");
    let task = "sh -c 'diff -r a.tar/ $0 && diff -r a.zip/ $0 && cat small' $PWD/e";
    assert_eq!(node.sh(&format!("sidefs run --files {small} --archives {tar},{zip} -- {task}")).ok(), "small");
    let manifest =
        node.sh(&format!("sidefs cache clean >&2; sidefs manifest --checksum --files {small} | tee m.json")).ok();
    assert!(manifest.contains(&hex::encode(Sha256::digest("small"))), "{manifest}");
    assert_eq!(node.sh("sidefs run --manifest m.json -- cat small").ok(), "small");
}

fn assert_origin_delivers(quirks: Quirks) {
    if needs(&["python3"]) {
        let origin = Origin::with(quirks);
        assert_delivers(|name, content| origin.put(name, content));
    }
}

fn at_random(seed: u64) -> impl Iterator<Item = usize> + Send {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || random.usize(..))
}

#[test]
fn replicas_with_their_own_validators_deliver() {
    if !needs(&["python3"]) {
        return;
    }
    let sticky = Quirks::default();
    for replicas in [
        Replicas::start(2, closing(), b""),
        Replicas::start(3, sticky, b""),
        Replicas::choosing(8, closing(), b"", at_random(1)),
        Replicas::choosing(5, Quirks { no_time: true, ..sticky }, b"", at_random(2)),
    ] {
        assert_delivers(|name, content| {
            (0..replicas.origins.len()).for_each(|index| replicas.put_as(name, index, content));
            format!("{}{name}", replicas.url.trim_end_matches('f'))
        });
    }
}

#[test]
fn replicas_that_differ_give_the_bytes_of_the_one_that_a_manifest_pins() {
    let (node, replicas) = (Node::start(), Replicas::start(3, closing(), b""));
    let contents = [0, 1, 2].map(|seed| random_bytes(SIZE, seed));
    (0..3).for_each(|index| replicas.put(index, &contents[index]));
    for (origin, content) in replicas.origins.iter().zip(&contents) {
        let manifest = node.sh(&format!("sidefs manifest --files {}", origin.url("f"))).ok();
        node.write("m.json", manifest.replace(&origin.url("f"), &replicas.url));
        assert!(read(&node, "--manifest m.json") == *content);
    }
}

#[test]
fn replicas_and_digests_can_be_public() {
    let (node, replicas) = (Node::start(), Replicas::start(3, closing(), b"rows"));
    let noisy = Origin::with(Quirks { made_up_etag: true, ..Quirks::default() });
    let url = noisy.put("f", "rows");
    // With a URL in the cache, both the requester and the node ask about it.
    node.create(&format!("--files {}#r,{url}", replicas.url));
    for options in [format!("--files {}", replicas.url), by_digest(&node, &url, "rows")] {
        let workdir = node.create(&format!("--visibility public {options}"));
        assert_eq!(fs::read(workdir.join("f")).unwrap(), b"rows");
        assert_eq!(node.entry(&workdir, "f")["visibility"], "public");
    }
}

#[test]
fn no_twin_vouches_for_a_replica_that_is_overwritten_in_mid_response() {
    let (node, chosen) = (Node::start(), Arc::new(Mutex::new(Vec::new())));
    let choices = chosen.clone();
    let replicas =
        Replicas::choosing(2, closing(), b"", std::iter::repeat_with(move || choices.lock().pop().unwrap_or(0)));
    // Origins that have had as many versions give them the same validators.
    replicas.origins.iter().for_each(|origin| drop(origin.put("g", [b'A'; 1000])));
    let path = replicas.origins[0].path("g");
    let workdir = node.create(&format!("--files {}g", replicas.url.trim_end_matches('f')));
    replicas.origins[0].intercept(move |request| {
        let (path, chosen) = (path.clone(), chosen.clone());
        let overwrite = move || {
            fs::write(path, [b'B'; 1000]).unwrap();
            // The overwritten one is asked once more, and from then on its twin.
            *chosen.lock() = [vec![1; 100], vec![0]].concat();
        };
        request.is_get.then(|| Trouble::Halfway(Box::new(overwrite)))
    });
    assert!(fs::read(workdir.join("g")).unwrap() == [b'A'; 1000]);
    assert!(replicas.origins[0].bytes_sent() >= 1000);
}

#[test]
fn a_time_that_is_always_the_present_is_not_compared() {
    if !needs(&["python3"]) {
        return;
    }
    let origin = Origin::with(Quirks { clock: true, no_etag: true, ..Quirks::default() });
    let fetched = Mutex::new(HashSet::new());
    // Within the second of its pin, a file would show no other time.
    origin.intercept(move |request| {
        if request.is_get && fetched.lock().insert(request.target.clone()) {
            std::thread::sleep(Duration::from_secs(1));
        }
        None
    });
    assert_delivers(|name, content| origin.put(name, content));
}

#[test]
fn made_up_etags_are_not_compared() {
    assert_origin_delivers(Quirks { made_up_etag: true, ..Quirks::default() });
    assert_origin_delivers(Quirks { made_up_etag: true, no_time: true, ..Quirks::default() });
}

#[test]
fn a_server_that_makes_up_both_validators_delivers() {
    assert_origin_delivers(Quirks { made_up_etag: true, clock: true, ..Quirks::default() });
}

#[test]
fn a_file_of_no_stated_length_is_delivered_through_noise() {
    let quirks = Quirks { made_up_etag: true, clock: true, no_length: true, ignores_ranges: true, ..Quirks::default() };
    let origin = Origin::with(quirks);
    let run = format!("sidefs run --files {} -- cat f", origin.put("f", "rows"));
    assert_eq!(Node::start().sh(&run).ok(), "rows");
}

#[test]
fn a_steady_etag_stands_in_for_a_time_that_is_the_present() {
    let (node, origin) = (Node::start(), Origin::with(Quirks { clock: true, ..Quirks::default() }));
    let content = random_bytes(SIZE, 4);
    node.sh(&format!("sidefs manifest --files {} > m.json", origin.put("f", &content))).ok();
    std::thread::sleep(Duration::from_secs(1));
    let old = node.create("--manifest m.json");
    std::thread::sleep(Duration::from_secs(1));
    assert!(fs::read(old.join("f")).unwrap() == content);
    assert_eq!(origin.bytes_sent(), SIZE as u64);
    let unread = node.create(&format!("--files {}", origin.put("g", "old")));
    origin.put("g", "new");
    assert_eq!(errno(fs::read(unread.join("g"))), libc::ESTALE);
}

#[test]
fn a_copy_that_only_its_content_has_proved_is_neither_reused_nor_fetched_again() {
    let (node, origin) =
        (Node::start(), Origin::with(Quirks { made_up_etag: true, no_time: true, ..Quirks::default() }));
    let options = format!("--files {}", origin.put("f", "old"));
    let first = node.create(&options);
    assert_eq!(fs::read(first.join("f")).unwrap(), b"old");
    origin.put("f", "new");
    node.cache_files("raw").iter().for_each(|path| fs::remove_file(path).unwrap());
    node.sh("sidefs reload").ok();
    assert_eq!(errno(fs::read(first.join("f"))), libc::ESTALE);
    assert_eq!(fs::read(node.create(&options).join("f")).unwrap(), b"new");
    node.sh(&format!("sidefs manifest {options} > m.json")).ok();
    node.sh("sidefs run --manifest m.json -- true").exits(125).says(&["ever new validators", "--checksum"]);
}

/// A store that answers HEAD from its own files, and redirects GET to the storage.
fn store_before(storage: &Origin) -> Origin {
    let (store, base) = (Origin::start(), storage.url(""));
    store.put("versions apart", "");
    store.intercept(move |request| request.is_get.then(|| Trouble::Redirect(base.clone() + &request.target[1..])));
    store
}

#[test]
fn a_store_that_redirects_only_get_delivers() {
    if !needs(&["python3"]) {
        return;
    }
    for header in [None, Some("x-amz-request-id: 1")] {
        let storage = Origin::with(Quirks { header, ..Quirks::default() });
        let store = store_before(&storage);
        assert_delivers(|name, content| (storage.put(name, content), store.put(name, content)).1);
    }
}

#[test]
fn a_store_does_not_vouch_for_what_a_cache_got_before_the_pinned_time() {
    let (node, store) = (Node::start(), Origin::start());
    // The query is the age of the cached copy.
    let (_storage, copy) = counting(|request, _| {
        Reply::ok("rows").with("ETag", "\"other\"").with("Age", request.target.split_once('?').unwrap().1)
    });
    store.intercept(move |request| {
        request.is_get.then(|| Trouble::Redirect(format!("{copy}?{}", &request.target[1..])))
    });
    let [fresh, stale] = ["60", "7200"].map(|age| {
        let url = store.put(age, "rows");
        File::open(store.path(age)).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
        format!("--files {url}#f")
    });
    assert_eq!(node.sh(&format!("sidefs run {fresh} -- cat f")).ok(), "rows");
    assert_has_changed(&node, &stale);
}

#[test]
fn a_store_gives_neither_its_next_version_nor_a_blend_from_its_storage() {
    let (node, storage) = (Node::start(), Origin::start());
    let store = store_before(&storage);
    let put = |name, content| (storage.put(name, content), store.put(name, content)).1;
    let workdir = node.create(&format!("--files {},{}", put("f", [b'A'; 1000]), put("g", [b'A'; 1000])));
    put("f", [b'B'; 1000]);
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::ESTALE);
    // The store does not learn of this one.
    let (path, writes) = (storage.path("g"), Arc::new(AtomicUsize::new(0)));
    storage.intercept(move |_| {
        let (path, byte) = (path.clone(), writes.fetch_add(1, SeqCst) as u8);
        let overwrite = move || File::options().write(true).open(path).unwrap().write_all_at(&[byte; 1000], 0).unwrap();
        Some(Trouble::Halfway(Box::new(overwrite)))
    });
    assert_eq!(errno(fs::read(workdir.join("g"))), libc::ESTALE);
}

#[test]
fn validators_that_never_repeat_are_a_change_if_the_bytes_or_an_old_time_move_too() {
    let (_server, url) = counting(|request, count| {
        let (reply, etag) = (Reply::ok(&format!("{count:04}")), format!("\"{count}\""));
        match request.target.split_once('?').unwrap().1 {
            "etag" => reply.with("ETag", &etag),
            "still" => reply.with("ETag", &etag).with("Last-Modified", &long_ago(0)),
            "both" => Reply::ok("torn").with("ETag", &etag).with("Last-Modified", &long_ago(count)),
            "time" => Reply::ok("torn").with("ETag", "\"1\"").with("Last-Modified", &long_ago(count)),
            _ => reply.with("Last-Modified", &now()).with("ETag", &format!("W/{etag}")),
        }
    });
    let node = Node::start();
    for manner in ["etag", "still", "both", "time", "now"] {
        assert_has_changed(&node, &format!("--files {url}?{manner}"));
    }
}

#[test]
fn a_file_that_nginx_shows_rewritten_in_place_has_changed() {
    let (_server, url) = counting(|_, count| {
        // Its ETag is made of the time and the size. The file is pinned in one second and read in a later one.
        std::thread::sleep(Duration::from_millis(if count < 4 { 1000 } else { 0 }));
        let time = now();
        let etag = format!("W/\"{}\"", time.replace(' ', ""));
        Reply::ok("torn").with("Last-Modified", &time).with("Date", &time).with("ETag", &etag)
    });
    assert_has_changed(&Node::start(), &format!("--files {url}"));
}

/// Apache states the present for a file whose time is in the future.
#[test]
fn a_weak_etag_shows_a_change_beside_a_time_that_is_the_present() {
    let is_replaced = Arc::new(AtomicBool::new(false));
    let shown = is_replaced.clone();
    let (_server, url) = counting(move |_, _| {
        let (content, time) = (if shown.load(SeqCst) { "new" } else { "old" }, now());
        Reply::ok(content).with("Last-Modified", &time).with("Date", &time).with("ETag", &format!("W/\"{content}\""))
    });
    let node = Node::start();
    let [read, unread] = ["", "?other"].map(|query| node.create(&format!("--files {url}{query}")).join("f"));
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(fs::read(read).unwrap(), b"old");
    is_replaced.store(true, SeqCst);
    assert_eq!(errno(fs::read(unread)), libc::ESTALE);
}

#[test]
fn no_twin_vouches_for_an_earlier_range_once_a_later_one_has_met_another_version() {
    let (pinned, torn) = (text(8), text(9));
    let (served, gets, started) = (pinned.clone(), AtomicUsize::new(0), std::time::Instant::now());
    // Every HEAD reaches the twin. Of the first two GETs, one is overwritten in mid-response and one after that.
    let (_server, url) = counting(move |request, _| {
        let (content, etag) = match (request.method == "GET").then(|| gets.fetch_add(1, SeqCst)) {
            Some(0) => (&torn, "\"1\""),
            Some(1) => (&torn, "\"2\""),
            // The twin is slow to vouch, so that it cannot do so before the other version has been seen.
            None if gets.load(SeqCst) > 0 && started.elapsed().as_secs() < 15 => return Reply::ok("").status(502),
            _ => (&served, "\"1\""),
        };
        Reply::range_of(content, request).with("ETag", etag)
    });
    let node = Node::with_config("retry_for = '1min'");
    assert!(node.sh(&format!("sidefs run --fetch eager --files {url} -- cat f")).ok() == pinned);
}

#[test]
fn what_only_a_store_vouches_for_is_not_joined_to_bytes_that_were_served() {
    let (node, storage, stale) = (Node::start(), Origin::start(), Origin::start());
    let (store, content) = (Origin::start(), random_bytes(SIZE, 10));
    // Origins that have had as many versions give them the same validators.
    let (url, mut targets) = (store.put("f", &content), vec![storage.put("f", &content)]);
    stale.put("versions apart", "");
    targets.push(stale.put("f", random_bytes(SIZE, 11)));
    let chosen = Arc::new(AtomicUsize::new(0));
    let choice = chosen.clone();
    store.intercept(move |request| request.is_get.then(|| Trouble::Redirect(targets[choice.load(SeqCst)].clone())));
    let path = node.create(&format!("--fetch demand --files {url}")).join("f");
    File::open(&path).unwrap().read_exact_at(&mut [0], SIZE as u64 - 1).unwrap();
    chosen.store(1, SeqCst);
    node.sh("sidefs reload").ok();
    assert_eq!(errno(fs::read(path)), libc::ESTALE);
}

#[test]
fn many_mirrors_that_have_all_moved_on_do_not_pass_for_a_pin() {
    let has_moved = Arc::new(AtomicBool::new(false));
    let shown = has_moved.clone();
    let (_server, url) = counting(move |_, count| match shown.load(SeqCst) {
        false => Reply::object("old"),
        true => Reply::ok("new").with("ETag", &format!("\"m{count}\"")).with("Last-Modified", &long_ago(count)),
    });
    let node = Node::start();
    node.sh(&format!("sidefs manifest --files {url} > m.json")).ok();
    let workdir = node.create("--manifest m.json");
    has_moved.store(true, SeqCst);
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::ESTALE);
}

#[test]
fn no_other_mirror_vouches_for_one_that_is_overwritten_in_mid_response() {
    let (node, redirector, chosen) = (Node::start(), Origin::start(), Arc::new(AtomicUsize::new(0)));
    let mirrors = [(); 2].map(|()| Origin::with(Quirks { no_etag: true, ..Quirks::default() }));
    let (targets, choice) = (mirrors.each_ref().map(|mirror| mirror.put("f", [b'A'; 1000])), chosen.clone());
    redirector.intercept(move |_| Some(Trouble::Redirect(targets[choice.load(SeqCst)].clone())));
    let path = mirrors[0].path("f");
    mirrors[0].intercept(move |request| {
        let (path, chosen) = (path.clone(), chosen.clone());
        let overwrite = move || {
            fs::write(path, [b'B'; 1000]).unwrap();
            chosen.store(1, SeqCst);
        };
        request.is_get.then(|| Trouble::Halfway(Box::new(overwrite)))
    });
    assert_has_changed(&node, &format!("--files {}", redirector.url("f")));
}

#[test]
fn no_cached_head_vouches_for_bytes_once_a_newer_version_has_answered() {
    let (has_sent, has_told) = (AtomicBool::new(false), AtomicBool::new(false));
    let (_server, url) = counting(move |request, _| {
        let is_get = request.method == "GET";
        match has_sent.fetch_or(is_get, SeqCst) && (is_get || !has_told.swap(true, SeqCst)) {
            true => Reply::ok("next").with("Last-Modified", &long_ago(1)),
            false => Reply::ok("torn").with("Last-Modified", &long_ago(0)).with("Age", "60"),
        }
    });
    assert_has_changed(&Node::start(), &format!("--files {url}"));
}

#[test]
fn a_digest_overrules_validators_that_never_repeat() {
    let (node, content) = (Node::start(), text(3));
    let served = content.clone();
    let (_server, url) = counting(move |request, count| {
        Reply::range_of(&served, request).with("ETag", &format!("\"{count}\"")).with("Last-Modified", &now())
    });
    assert!(read(&node, &by_digest(&node, &url, &content)) == content.as_bytes());
}

#[test]
fn a_copy_that_its_digest_has_proved_does_not_pass_for_an_etag() {
    let (_server, url) = counting(|request, _| match &*request.method {
        "HEAD" => Reply::ok("new").with("ETag", "\"2\""),
        _ => Reply::ok("old").with("ETag", "\"1\""),
    });
    let node = Node::start();
    assert_eq!(node.sh(&format!("sidefs run {} -- cat f", by_digest(&node, &url, "old"))).ok(), "old");
    node.sh(&format!("sidefs manifest --files {url} > m.json")).ok();
    assert_has_changed(&node, "--manifest m.json");
}

#[test]
fn a_recent_time_that_stands_still_is_compared() {
    let (node, origin) = (Node::start(), Origin::with(Quirks { no_etag: true, ..Quirks::default() }));
    let put = |content: &str, age| {
        let url = origin.put("f", content);
        File::open(origin.path("f")).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        url
    };
    let workdir = node.create(&format!("--files {}", put("old", 1)));
    put("new", 0);
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::ESTALE);
}

#[test]
fn a_redirect_to_one_version_is_not_taken_for_the_next_of_the_same_size() {
    for answers_head in [false, true] {
        let (node, storage, latest) = (Node::start(), Origin::start(), Arc::new(AtomicUsize::new(0)));
        let (contents, current) = (["one", "two"], latest.clone());
        let targets = contents.map(|content| storage.put(content, content));
        let (_server, url) = counting(move |request, _| match current.load(SeqCst) {
            index if answers_head && request.method == "HEAD" => Reply::ok("any").with("ETag", &format!("\"{index}\"")),
            index => Reply::ok("").status(302).with("Location", &targets[index]),
        });
        for (index, content) in contents.into_iter().enumerate() {
            latest.store(index, SeqCst);
            assert_eq!(node.sh(&format!("sidefs run {} -- cat f", by_digest(&node, &url, content))).ok(), content);
        }
        if answers_head {
            assert_eq!(node.sh(&format!("sidefs run --files {url} -- cat f")).ok(), "two");
        }
    }
}

#[test]
fn what_a_stale_cache_or_a_compressing_proxy_sends_is_not_the_pinned_file() {
    let (_server, url) = counting(|request, _| match (&*request.method, &*request.target) {
        ("HEAD", _) => Reply::object("new"),
        (_, "/f") => Reply::ok("old").with("Last-Modified", &long_ago(0)).with("Age", "60"),
        _ => Reply::object("3\r\nzip\r\n0\r\n\r\n").with("Content-Encoding", "gzip").chunked(),
    });
    let node = Node::start();
    for (query, cause) in [("", "the source changed"), ("?compressed", "encoding")] {
        assert_eq!(node.sh(&format!("sidefs run --files {url}{query} -- cat f")).fails(&[cause]).stdout, "");
    }
}

#[test]
fn a_head_from_a_stale_cache_does_not_hide_a_change() {
    let (_server, url) = counting(|request, _| match (&*request.method, &*request.target) {
        ("HEAD", "/f") => Reply::ok("old").with("Last-Modified", &long_ago(0)).with("Age", "60"),
        ("HEAD", _) => Reply::ok("old").with("ETag", "\"0\"").with("Age", "60"),
        (_, "/f") => Reply::object("new"),
        _ => Reply::object("new").without("Last-Modified"),
    });
    let node = Node::start();
    for query in ["", "?no-times"] {
        assert_has_changed(&node, &format!("--files {url}{query}"));
    }
}

#[test]
fn a_head_with_the_wrong_length_is_not_believed_twice() {
    let (_server, url) = counting(|request, _| Reply::object(if request.method == "HEAD" { "x" } else { "rows" }));
    let (node, run) = (Node::start(), format!("sidefs run --visibility private --files {url} -- cat f"));
    assert!(!node.sh(&run).fails(&["another length"]).stderr.contains("changed"));
    assert_eq!(node.sh(&run).ok(), "rows");
}

#[test]
fn a_fetch_stays_with_its_mirror_when_another_container_is_sent_elsewhere() {
    let (node, redirector, content) = (Node::start(), Origin::start(), random_bytes(SIZE, 5));
    let (mirrors, chosen) = (Replicas::start(2, Quirks::default(), &content), Arc::new(AtomicUsize::new(0)));
    let (targets, choice) = ([0, 1].map(|index| mirrors.origins[index].url("f")), chosen.clone());
    redirector.intercept(move |_| Some(Trouble::Redirect(targets[choice.load(SeqCst)].clone())));
    let options = format!("--fetch demand --files {}", redirector.url("f"));
    let first = node.create(&options);
    chosen.store(1, SeqCst);
    node.create(&options);
    assert!(fs::read(first.join("f")).unwrap() == content);
    assert_eq!(mirrors.origins[1].bytes_sent(), 0);
}

#[test]
fn a_signed_target_that_has_expired_is_asked_for_again() {
    let (node, front, back, content) = (Node::start(), Origin::start(), Origin::start(), random_bytes(SIZE, 6));
    let (target, has_expired) = (back.put("f", &content), Arc::new(AtomicBool::new(false)));
    let (signing, checking) = (has_expired.clone(), has_expired.clone());
    // A signature covers the method too.
    let query = |request: &crate::support::Request, is_new: bool| format!("?new={is_new}&get={}", request.is_get);
    front.intercept(move |request| Some(Trouble::Redirect(target.clone() + &query(request, signing.load(SeqCst)))));
    back.intercept(move |request| {
        (!request.target.ends_with(&query(request, checking.load(SeqCst)))).then_some(Trouble::Status(403))
    });
    let path = node.create(&format!("--fetch demand --files {}", front.url("f"))).join("f");
    File::open(&path).unwrap().read_exact_at(&mut [0], 0).unwrap();
    has_expired.store(true, SeqCst);
    assert!(fs::read(path).unwrap() == content);
}

#[test]
fn ranges_that_are_advertised_and_then_mishandled_cost_no_byte() {
    let content = text(7);
    let served = content.clone();
    let (_server, url) = counting(move |request, _| {
        let (asked, right) = (request.header("range"), Reply::range_of(&served, request));
        let reply = match request.target.split_once('?').unwrap().1 {
            _ if asked.is_empty() => right,
            "as-200" => right.status(200),
            "no-unit" => {
                let range = format!("{}/{SIZE}", &asked["bytes=".len()..]);
                right.without("Content-Range").with("Content-Range", &range)
            }
            "no-header" => right.without("Content-Range"),
            status => Reply::ok("").status(status.parse().unwrap()),
        };
        reply.with("ETag", "\"1\"")
    });
    let node = Node::start();
    for manner in ["as-200", "no-unit", "no-header", "416", "400", "501"] {
        assert!(read(&node, &format!("--files {url}?{manner}")) == content.as_bytes(), "{manner}");
    }
}
