//! Web servers whose answers differ although their files do not, and those whose files do.

use std::fs::{self, File};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use crate::s3_mock::{Mock, Reply, Request};
use crate::support::*;

const SIZE: usize = 5 << 20;

/// Servers behind one address, which gives each connection to the next. Each has its own time and ETag for a file.
struct Replicas {
    origins: Vec<Origin>,
    url: String,
}

impl Replicas {
    fn start(count: usize, quirks: Quirks, content: &[u8]) -> Self {
        let (listener, origins) = (TcpListener::bind("127.0.0.1:0").unwrap(), (0..count).map(|_| Origin::with(quirks)));
        let replicas = Self { origins: origins.collect(), url: format!("http://{}/f", listener.local_addr().unwrap()) };
        let address = |origin: &Origin| url::Url::parse(&origin.url("")).unwrap().authority().to_owned();
        let addresses: Vec<String> = replicas.origins.iter().map(address).collect();
        std::thread::spawn(move || {
            for (client, address) in listener.incoming().flatten().zip(addresses.iter().cycle()) {
                let Ok(server) = TcpStream::connect(address) else { return };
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
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        self.origins[index].put("f", content);
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_600_000_000 + VERSIONS.fetch_add(1, SeqCst));
        File::open(self.origins[index].path("f")).unwrap().set_modified(time).unwrap();
    }
}

/// With these, each request reaches another replica.
fn closing() -> Quirks {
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

#[test]
fn replicas_with_their_own_validators_are_read_with_and_without_a_pin() {
    let (node, content) = (Node::start(), random_bytes(SIZE, 1));
    let replicas = Replicas::start(3, Quirks::default(), &content);
    assert!(read(&node, &format!("--files {}", replicas.url)) == content);
    for options in ["", "--checksum"] {
        // A private copy is probed over another connection than the manifest was.
        let node = Node::start();
        node.sh(&format!("sidefs manifest {options} --files {} > m.json", replicas.url)).ok();
        assert!(read(&node, "--manifest m.json --visibility private") == content, "{options}");
    }
}

#[test]
fn replicas_that_really_differ_are_never_blended() {
    let (node, replicas) = (Node::start(), Replicas::start(2, closing(), &vec![b'A'; SIZE]));
    replicas.put(1, &vec![b'B'; SIZE]);
    let seen = read(&node, &format!("--files {}", replicas.url));
    assert!(seen.len() == SIZE && seen.iter().all(|byte| *byte == seen[0]));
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

#[test]
fn validators_that_never_repeat_give_one_whole_response() {
    let contents = [text(1), text(2)];
    let served = contents.clone();
    let (_server, url) = counting(move |request, count| {
        let reply = Reply::range_of(&served[count as usize % 2], request);
        reply.with("ETag", &format!("\"{count}\"")).with("Last-Modified", &long_ago(count))
    });
    let node = Node::start();
    let seen = read(&node, &format!("--files {url}"));
    assert!(contents.iter().any(|content| content.as_bytes() == seen));
    if needs_root() {
        let run = format!("sidefs run --visibility private --files {url} -- cat f");
        assert!(contents.contains(&node.sh_as(User::ALICE, &run).ok()));
    }
}

#[test]
fn a_digest_overrules_validators() {
    let content = text(3);
    let served = content.clone();
    let (server, url) = counting(move |request, count| {
        Reply::range_of(&served, request).with("ETag", &format!("\"{count}\"")).with("Last-Modified", &long_ago(count))
    });
    let node = Node::start();
    node.sh(&format!("sidefs manifest --checksum --files {url} > m.json")).ok();
    let before = server.seen().len();
    assert!(read(&node, "--manifest m.json") == content.as_bytes());
    assert!(server.seen()[before..].iter().all(|request| request.header("connection").is_empty()), "it asked again");
}

#[test]
fn a_file_that_is_rewritten_all_the_time_has_changed() {
    let (_server, url) =
        counting(|_, count| Reply::ok("torn").with("ETag", &format!("\"{count}\"")).with("Last-Modified", &now()));
    let node = Node::start();
    assert_eq!(errno(fs::read(node.create(&format!("--files {url}")).join("f"))), libc::ESTALE);
}

#[test]
fn an_equal_strong_etag_overrules_the_time() {
    let (server, url) =
        counting(|_, count| Reply::ok("rows").with("ETag", "\"1\"").with("Last-Modified", &long_ago(count)));
    let run = format!("sidefs manifest --files {url} > m.json; sidefs run --manifest m.json -- cat f");
    let node = Node::start();
    assert_eq!(node.sh(&format!("{run}; sidefs run --files {url} -- cat f")).ok(), "rowsrows");
    assert_eq!(node.resources().len(), 1);
    assert!(server.seen().iter().all(|request| request.header("connection").is_empty()), "it asked again");
}

#[test]
fn a_time_that_is_always_now_is_not_compared() {
    let (_server, url) =
        counting(|_, count| Reply::ok("rows").with("Last-Modified", &now()).with("ETag", &format!("W/\"{count}\"")));
    let (_plain, plain_url) = counting(|_, _| Reply::ok("rows").with("Last-Modified", &now()));
    let (node, files) = (Node::start(), format!("--files {url},{plain_url}#g"));
    node.sh(&format!("sidefs manifest {files} > m.json")).ok();
    for options in [&*files, "--manifest m.json"] {
        assert_eq!(node.sh(&format!("sidefs run {options} -- sh -c 'sleep 1.1; cat f g'")).ok(), "rowsrows");
    }
}

#[test]
fn a_recent_time_that_stands_still_is_compared() {
    let (node, origin) = (Node::start(), Origin::with(Quirks { no_etag: true, ..Quirks::default() }));
    // Times in the future stay recent, however slow the machine is.
    let put = |content: &str, seconds| {
        let url = origin.put("f", content);
        File::open(origin.path("f")).unwrap().set_modified(SystemTime::now() + Duration::from_secs(seconds)).unwrap();
        url
    };
    let workdir = node.create(&format!("--files {}", put("old", 600)));
    put("new", 700);
    assert_eq!(errno(fs::read(workdir.join("f"))), libc::ESTALE);
}

#[test]
fn a_store_that_answers_head_itself_and_redirects_get_is_read() {
    let (node, storage, content) = (Node::start(), Origin::start(), text(4));
    let (stored, described) = (storage.put("blob", &content), content.clone());
    let (_server, url) = counting(move |request, _| match &*request.method {
        "HEAD" => Reply::object(&described).with("Accept-Ranges", "bytes"),
        _ => Reply::ok("").status(302).with("Location", &stored),
    });
    assert!(read(&node, &format!("--files {url}")) == content.as_bytes());
}

#[test]
fn what_a_stale_cache_or_a_compressing_proxy_sends_is_not_the_pinned_file() {
    let (_server, url) = counting(|request, _| match (&*request.method, &*request.target) {
        ("HEAD", _) => Reply::object("new"),
        (_, "/f") => Reply::ok("old").with("Last-Modified", &long_ago(0)).with("Age", "60"),
        _ => Reply::object("3\r\nzip\r\n0\r\n\r\n").with("Content-Encoding", "gzip").chunked(),
    });
    let node = Node::start();
    for (query, cause) in [("", "older version"), ("?compressed", "encoding")] {
        let outcome = node.sh(&format!("sidefs run --files {url}{query} -- cat f")).fails(&[cause]);
        assert!(outcome.stdout.is_empty() && !outcome.stderr.contains("changed"), "{outcome:?}");
    }
}

#[test]
fn a_head_from_a_stale_cache_does_not_hide_a_change() {
    let (_server, url) = counting(|request, _| match &*request.method {
        "HEAD" => Reply::ok("old").with("Last-Modified", &long_ago(0)).with("Age", "60"),
        _ => Reply::object("new"),
    });
    let node = Node::start();
    assert_eq!(errno(fs::read(node.create(&format!("--files {url}")).join("f"))), libc::ESTALE);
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
