//! Promise 5: a source that is down, silent or overloaded for a while is waited for.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::support::*;

fn patient_node() -> Node {
    Node::with_config("retry_for = '2min'")
}

#[test]
fn a_read_outlasts_more_failures_than_a_race_would() {
    let (node, origin, requests) = (patient_node(), Origin::start(), AtomicU32::new(0));
    let workdir = node.create(&format!("--files {}", origin.put("f", "back")));
    origin.intercept(move |_| (requests.fetch_add(1, SeqCst) < 8).then_some(Trouble::Status(502)));
    assert_eq!(fs::read(workdir.join("f")).unwrap(), b"back");
}

#[test]
fn a_silent_request_is_made_again() {
    let (node, origin) = (Node::with_config("timeout = '2s'\nretry_for = '2min'"), Origin::start());
    // As under Slurm, so that a busy machine cannot time the first contact out.
    let create = format!("SLURM_JOB_ID=1 sidefs container create --files {}", origin.put("f", "heard"));
    let (workdir, requests) = (std::path::PathBuf::from(node.sh(&create).ok()), AtomicU32::new(0));
    origin.intercept(move |_| (requests.fetch_add(1, SeqCst) == 0).then_some(Trouble::Stall));
    assert_eq!(fs::read(workdir.join("f")).unwrap(), b"heard");
}

#[test]
fn a_wait_beyond_the_budget_fails_at_once_and_says_so() {
    let (node, origin) = (patient_node(), Origin::start());
    let workdir = node.create(&format!("--fetch demand --files {}", origin.put("f", "x")));
    origin.intercept(|_| Some(Trouble::Throttle(3600)));
    assert_eq!(origin.traffic(|| assert_eq!(errno(fs::read(workdir.join("f"))), libc::EIO)).0, 1);
    let error = node.entry(&workdir, "f")["error"].to_string();
    assert!(error.contains("left alone for 1h, beyond `retry_for` (2m)"), "{error}");
}

#[test]
fn a_redirects_target_that_asks_for_a_pause_gets_no_request_during_it() {
    let (node, front, back) = (patient_node(), Origin::start(), Origin::start());
    let target = back.put("f", "x");
    front.intercept(move |_| Some(Trouble::Redirect(target.clone())));
    let workdir = node.create(&format!("--fetch demand --files {}", front.url("f")));
    let (banned, offences) = (OnceLock::new(), std::sync::Arc::new(AtomicU32::new(0)));
    let counter = offences.clone();
    back.intercept(move |_| {
        let is_first = banned.set(Instant::now()).is_ok();
        counter.fetch_add(u32::from(!is_first && banned.get().unwrap().elapsed().as_secs() < 2), SeqCst);
        is_first.then_some(Trouble::Throttle(2))
    });
    assert_eq!((fs::read(workdir.join("f")).unwrap(), offences.load(SeqCst)), (b"x".to_vec(), 0));
}

#[test]
fn creating_waits_for_an_origin_that_cannot_be_reached_only_with_a_reason() {
    // A socket that is bound and does not listen refuses connections, and keeps other tests off its port.
    let closed = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
    rustix::net::bind(&closed, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let closed = TcpListener::from(closed);
    let run = format!("timeout 100 sidefs run --files http://{}/f -- cat f", closed.local_addr().unwrap());
    let node = Node::with_config("retry_for = '1h'");
    node.sh(&run).exits(125).says(&["cannot connect"]);

    let scheduled =
        node.sh(&run).env("SLURM_JOB_ID", "7").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // Time for a command that does not wait to fail.
    std::thread::sleep(Duration::from_secs(2));
    rustix::net::listen(&closed, 16).unwrap();
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("f"), "up").unwrap();
    let _origin = Origin::listening(closed, directory.path(), Quirks::default());
    assert_eq!(scheduled.wait_with_output().unwrap().stdout, b"up");
}

#[test]
fn creating_waits_for_an_origin_that_has_answered_before() {
    let (node, origin) = (Node::with_config("timeout = '2s'\nretry_for = '2min'"), Origin::start());
    let create = format!("sidefs container create --visibility private --files {}", origin.put("f", "x"));
    let be_silent_once = || {
        let requests = AtomicU32::new(0);
        origin.intercept(move |_| {
            (requests.fetch_add(1, SeqCst) == 0).then(|| std::thread::sleep(Duration::from_secs(60)));
            None
        });
    };
    be_silent_once();
    node.sh(&create).fails(&["silent for 2s"]);
    eventually("the origin answers", || node.sh(&create).run().code == 0);
    be_silent_once();
    node.sh(&create).ok();
}

#[test]
fn a_person_is_told_what_is_waited_for_and_can_interrupt() {
    if !needs(&["script"]) {
        return;
    }
    let (node, origin) = (Node::with_config("retry_for = '1h'"), Origin::start());
    origin.intercept(|_| Some(Trouble::Throttle(600)));
    let script = format!("TERM=xterm script -qefc 'sidefs run --files {} -- true' screen", origin.url("f"));
    let mut terminal = node.sh(&script).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let told = format!("Waiting for {}: the server failed (HTTP 429", origin.url("").trim_end_matches('/'));
    eventually("it says so", || fs::read_to_string(node.path("screen")).is_ok_and(|screen| screen.contains(&told)));
    terminal.stdin.as_mut().unwrap().write_all(b"\x03").unwrap();
    eventually("it ends", || terminal.try_wait().unwrap().is_some());
    assert_eq!((origin.requests(), node.containers().len()), (1, 0));
}

#[test]
fn a_thousand_entries_are_declared_on_a_server_that_takes_one_request_at_a_time() {
    let link = Link { first_byte: Duration::from_millis(1), ..Link::STORE };
    let origin = Origin::with(Quirks { max_requests: Some(1), link: Some(link), ..Quirks::default() });
    let node = patient_node();
    let urls: Vec<String> = (0..1000).map(|number| origin.put(&format!("f{number}"), "x")).collect();
    node.create(&format!("--files {}", urls.join(",")));
    assert_eq!(node.resources().iter().filter(|resource| resource["visibility"] == "public").count(), 1000);
    assert!(origin.requests() < 2000, "{} requests", origin.requests());
}

#[test]
fn large_files_and_a_zip_are_read_from_a_server_that_takes_one_request_at_a_time() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (patient_node(), Origin::with(Quirks { max_requests: Some(1), ..Quirks::default() }));
    (0..3).for_each(|number| drop(node.write(&format!("e/{number}"), random_bytes(6 << 20, number))));
    node.sh("zip -0qr a.zip e").ok();
    origin.copy(&node, &["a.zip", "e/0", "e/1"]);
    let [zip, first, second] = ["a.zip", "e/0", "e/1"].map(|name| origin.url(name));
    let task = "sh -ec 'cmp 0 $0/e/0 & cmp 1 $0/e/1; wait $!; diff -r a.zip/e $0/e' $PWD";
    node.sh(&format!("sidefs run --files {first},{second} --archives {zip} -- {task}")).ok();
}

#[test]
fn a_server_that_leaves_all_connections_but_one_waiting_is_read() {
    if !needs(&["python3"]) {
        return;
    }
    let node = Node::with_config("timeout = '3s'");
    (0..20).for_each(|number| drop(node.write(&format!("www/{number}"), random_bytes(100_000, number))));
    node.write(
        "server.py",
        "import http.server as h
h.SimpleHTTPRequestHandler.protocol_version = 'HTTP/1.1'
h.HTTPServer.request_queue_size = 128
server = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)
print(server.server_port, flush=True)
server.serve_forever()",
    );
    let script = "cd www; touch -d 2001-01-01 *; mkfifo ../port; python3 ../server.py > ../port 2> ../log &
        trap \"kill $!\" EXIT; read port < ../port
        sidefs run --files $(seq -s, -f http://127.0.0.1:$port/%g 0 19) -- sh -c 'cat * | cksum' > ../sum
        cat * | cksum | cmp - ../sum; grep -c -e HEAD -e GET ../log";
    // Without a remedy, each timeout lets only a few of the requests through, and all the others are made again.
    assert!(node.sh(script).ok().parse::<u32>().unwrap() <= 120);
}

#[test]
fn a_read_that_no_container_has_credentials_for_fails_at_once() {
    let (node, origin) = (patient_node(), Origin::start());
    let url = origin.put("f", random_bytes(40 << 20, 1));
    let task = "sh -c 'head -c 1 f > /dev/null; realpath f'";
    let path = node.sh(&format!("sidefs run --fetch demand --visibility private --files {url} -- {task}")).ok();
    node.sh(&format!("timeout 60 tail -c 1 {path}")).exits(1).says(&["Input/output error"]);
}

/// Serves the file `f` over HTTP, S3 and WebHDFS on one connection, for as long as its client keeps that open. The others
/// get 503. HTTP needs a login. It logs each answer's status.
const ONE_CONNECTION: &str = r#"
import http.server as h, json, threading
slot, content = threading.Semaphore(1), open('f', 'rb').read()
class Handler(h.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def handle(self):
        self.has_slot = slot.acquire(False)
        try: super().handle()
        finally: self.has_slot and slot.release()
    def do_GET(self):
        status, body, headers = 200, content, {'ETag': '"1"', 'Last-Modified': 'Mon, 01 Jan 2001 00:00:00 GMT'}
        if not self.has_slot: status, body, headers = 503, b'', {'Connection': 'close'}
        elif self.path == '/f' and 'Authorization' not in self.headers: status, body = 401, b''
        elif 'GETFILESTATUS' in self.path:
            body = json.dumps({'FileStatus': {'type': 'FILE', 'length': len(content), 'modificationTime': 1000,
                'permission': '600', 'pathSuffix': '', 'owner': 'o', 'group': 'g', 'fileId': 1}}).encode()
        elif 'BLOCK' in self.path: body = b'{"LocatedBlocks": {"fileLength": 7, "isUnderConstruction": false}}'
        self.send_response(status)
        for header in {**headers, 'Content-Length': len(body)}.items(): self.send_header(*header)
        self.end_headers()
        if self.command == 'GET': self.wfile.write(body)
    do_HEAD = do_GET
server = h.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"#;

#[test]
fn workers_hand_each_other_the_one_connection_that_a_server_allows() {
    if !needs_root() || !needs(&["python3"]) {
        return;
    }
    for url in ["http://127.0.0.1:$port/f", "s3://bucket/f", "webhdfs://127.0.0.1:$port/f"] {
        // An idle connection would stay for longer than the others are willing to wait.
        let node = Node::with_config("timeout = '5min'\nretry_for = '40s'");
        node.write("f", "content");
        node.write("server.py", ONE_CONNECTION);
        // Each value of `TZ` gets a worker of its own.
        let script = format!(
            "mkfifo port; python3 server.py > port 2> log & trap \"kill $!\" EXIT; read port < port
            echo machine 127.0.0.1 login a password b > .netrc
            export AWS_EC2_METADATA_DISABLED=true AWS_ENDPOINT_URL=http://127.0.0.1:$port
            export AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b
            for zone in A0 B0; do TZ=$zone sidefs run --files {url} -- cmp f $HOME/f || exit; done
            grep -c '\" 503 ' log"
        );
        let refusals: u32 = node.sh(&script).ok().parse().unwrap();
        assert!((1..100).contains(&refusals), "{refusals} refusals for {url}");
    }
}
