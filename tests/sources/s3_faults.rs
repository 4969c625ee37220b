//! S3, against mocks that give the answers that a real server cannot be made to.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::s3_mock::{Mock, Reply};
use crate::support::{Node, Run, Sandbox, errno, needs};

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "hidden")];
const CAT: &str = "sidefs run --files s3://bucket/f -- cat f";

fn start(store: &Mock) -> Node {
    start_with(store, "")
}

fn start_with(store: &Mock, config: &str) -> Node {
    let mut sandbox = Sandbox::new();
    sandbox.environment.push(("AWS_ENDPOINT_URL".into(), store.endpoint.clone()));
    Node::start_in(sandbox, config)
}

fn denied() -> Reply {
    Reply::error(403, "AccessDenied", "")
}

#[test]
fn throttling_is_retried_and_never_remembered() {
    let failures = Arc::new(AtomicUsize::new(3));
    let left = failures.clone();
    let store = Mock::start(move |_| match left.load(Ordering::SeqCst) {
        0 => Reply::object("data"),
        _ => {
            left.fetch_sub(1, Ordering::SeqCst);
            Reply::error(503, "SlowDown", "")
        }
    });
    let node = start(&store);
    let work = node.create("--files s3://bucket/f");
    failures.store(usize::MAX, Ordering::SeqCst);
    assert_eq!(errno(fs::read(work.join("f"))), libc::EIO);
    assert!(node.entry(&work, "f")["error"].to_string().contains("SlowDown"));
    failures.store(3, Ordering::SeqCst);
    assert_eq!(fs::read(work.join("f")).unwrap(), b"data");
}

#[test]
fn a_buckets_region_is_learned_once_from_a_header_or_a_body() {
    let elsewhere: [fn() -> Reply; 2] = [
        || Reply::error(301, "PermanentRedirect", "").with("x-amz-bucket-region", "eu-west-3"),
        || Reply::error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-3</Region>"),
    ];
    for (reply, cost) in elsewhere.into_iter().zip([1, 2]) {
        let store = Mock::start(move |request| match request.header("authorization") {
            "" => denied(),
            signature if signature.contains("/eu-west-3/s3/") => Reply::object("data"),
            _ => reply(),
        });
        assert_eq!(start(&store).sh(CAT).envs(KEYS).ok(), "data");
        let wasted = store.seen().into_iter().filter(|request| request.header("authorization").contains("us-east-1"));
        assert_eq!(wasted.count(), cost);
    }
}

/// Takes the token `new`, and `old` until the flag is set.
fn expiring_store() -> (Mock, Arc<AtomicBool>) {
    let expired = Arc::new(AtomicBool::new(false));
    let flag = expired.clone();
    let store = Mock::start(move |request| match request.header("x-amz-security-token") {
        "" => denied(),
        "old-hidden" if flag.load(Ordering::SeqCst) => {
            Reply::error(400, "ExpiredToken", "<Message>old-hidden</Message><Token-0>old-hidden</Token-0>")
        }
        _ => Reply::object("data"),
    });
    (store, expired)
}

#[test]
fn expired_credentials_say_so_and_renewed_ones_are_picked_up() {
    let (store, expired) = expiring_store();
    let node = start(&store);
    let renew = |token: &str| {
        let keys = "[default]\naws_access_key_id = id\naws_secret_access_key = hidden";
        node.write(".aws/credentials", format!("{keys}\naws_session_token = {token}\n"))
    };
    renew("old-hidden");
    let work = node.create("--files s3://bucket/f");
    expired.store(true, Ordering::SeqCst);
    let creating = node.sh(CAT).fails(&["have expired"]).stderr;
    assert_eq!(errno(fs::read(work.join("f"))), libc::EACCES);
    let why = node.entry(&work, "f")["error"].to_string();
    assert!(why.contains("have expired"), "{why}");
    let log = fs::read_to_string(node.path("cache/v1/node.log")).unwrap();
    assert!([creating, why, log].iter().all(|text| !text.contains("hidden")));
    renew("new");
    assert_eq!(fs::read(work.join("f")).unwrap(), b"data");
}

#[test]
fn another_container_with_good_credentials_finishes_the_fetch() {
    let (store, expired) = expiring_store();
    let node = start(&store);
    let create = |token| {
        node.sh("sidefs container create --files s3://bucket/f").envs(KEYS).env("AWS_SESSION_TOKEN", token).ok()
    };
    let first = format!("{}/f", create("old-hidden"));
    expired.store(true, Ordering::SeqCst);
    assert_eq!(errno(fs::read(&first)), libc::EACCES);
    create("new");
    assert_eq!(fs::read(&first).unwrap(), b"data");
}

#[test]
fn a_requester_pays_only_when_they_say_so() {
    let store = Mock::start(|request| match request.header("authorization").contains("x-amz-request-payer") {
        true if request.header("x-amz-request-payer") == "requester" => Reply::object("data"),
        _ => denied(),
    });
    let node = start(&store);
    node.sh(CAT).envs(KEYS).fails(&["refused access with the credentials in the environment"]);
    assert_eq!(node.sh(CAT).envs(KEYS).env("AWS_REQUEST_PAYER", "requester").ok(), "data");
    assert_eq!(node.sh(&CAT.replace("run", "run -D fs.s3a.requester.pays.enabled=true")).envs(KEYS).ok(), "data");
}

#[test]
fn an_object_that_the_store_would_unpack_is_read_as_it_is_stored() {
    let store = Mock::start(|request| match request.header("accept-encoding") {
        "gzip" => Reply::object("packed").with("Content-Encoding", "gzip"),
        _ => Reply::object("unpacked").with("x-goog-stored-content-encoding", "gzip"),
    });
    assert_eq!(start(&store).sh(CAT).envs(KEYS).ok(), "packed");
    assert!(store.seen().iter().all(|request| !request.header("authorization").contains("accept-encoding")));
}

#[test]
fn what_would_be_ignored_is_refused_by_name() {
    let store = Mock::start(|_| denied());
    let node = start(&store);
    for (setting, name) in [
        ("proxy.host=proxy", "`fs.s3a.proxy.host` is not supported"),
        ("bucket.bucket.accesspoint.arn=arn", "`fs.s3a.accesspoint.arn` is not supported"),
        ("delegation.token.binding=a.B", "`fs.s3a.delegation.token.binding` is not supported"),
        ("aws.credentials.provider=com.corp.Vault", "the credential provider `Vault` is not supported"),
    ] {
        node.sh(&CAT.replace("run", &format!("run -D fs.s3a.{setting}"))).fails(&[name]);
    }
    node.sh(&CAT.replace("bucket", "b--use1-az4--x-s3")).fails(&["S3 Express"]);
}

#[test]
fn the_same_uri_at_another_endpoint_is_another_resource() {
    let (one, two) = (Mock::start(|_| Reply::object("one")), Mock::start(|_| Reply::object("two")));
    let node = start(&one);
    assert_eq!(node.sh(CAT).ok(), "one");
    assert_eq!(node.sh(CAT).env("AWS_ENDPOINT_URL_S3", &two.endpoint).ok(), "two");
}

#[test]
fn a_private_certificate_authority_is_trusted_only_through_the_bundle() {
    if !needs(&["openssl", "python3"]) {
        return;
    }
    let node = start(&Mock::start(|_| denied()));
    node.write(
        "tls.py",
        r#"
import http.server, os, ssl, subprocess, sys, threading
class Store(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.wfile.write(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 4\r\nConnection: close\r\n\r\n')
    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"data")
server = http.server.HTTPServer(("127.0.0.1", 0), Store)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, "AWS_ENDPOINT_URL": f"127.0.0.1:{server.server_port}"}))
"#,
    );
    node.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
             -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE")
        .ok();
    let command = format!("python3 tls.py {CAT}");
    node.sh(&command).fails(&["TLS failed", "AWS_CA_BUNDLE"]);
    assert_eq!(node.sh(&command).env("AWS_CA_BUNDLE", node.path("cert.pem")).ok(), "data");
}

#[test]
fn nothing_unsigned_is_sent_for_what_is_stated_to_be_private() {
    let store = Mock::start(|_| Reply::object("data"));
    let node = start(&store);
    for options in ["--visibility private", "--visibility application --app a"] {
        assert_eq!(node.sh(&CAT.replace("run", &format!("run {options}"))).envs(KEYS).ok(), "data");
    }
    assert!(store.seen().iter().all(|request| !request.header("authorization").is_empty()), "{:?}", store.seen());
}

#[test]
fn declaring_a_large_directory_costs_no_request_for_each_object() {
    let object = |number| format!("<Contents><Key>d/{number}</Key><Size>4</Size><ETag>\"1\"</ETag></Contents>");
    let listing = format!("<ListBucketResult>{}</ListBucketResult>", (0..500).map(object).collect::<String>());
    let store =
        Mock::start(
            move |request| {
                if request.target.contains("list-type") { Reply::ok(&listing) } else { Reply::object("data") }
            },
        );
    let node = start(&store);
    for (keys, options, visibility, most) in
        [(&[][..], "", "public", 2), (&KEYS, "", "private", 1), (&KEYS, "--visibility public", "public", 19)]
    {
        let before = store.seen().len();
        let create = format!("sidefs container create {options} --files s3://bucket/d/#d");
        let work = node.sh(&create).envs(keys.iter().copied()).ok();
        assert_eq!(node.entry(work.as_ref(), "d")["visibility"], visibility);
        assert!(store.seen().len() - before <= most, "{:?}", store.seen());
    }
}

#[test]
fn an_upload_to_a_store_that_never_answers_times_out() {
    let store = Mock::start(|request| match &*request.method {
        "POST" => Reply::ok("<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"),
        "PUT" => loop {
            std::thread::park();
        },
        _ => Reply::error(404, "NoSuchKey", ""),
    });
    let node = start_with(&store, "timeout = '1s'\nretry_for = '0s'");
    let mut run = node.sh("timeout 100 sidefs run --output s3://bucket/o -- sh -c 'echo result > f'");
    run.envs(KEYS).exits(125).says(&["silent for 3s"]);
    let mut stage = node.sh("timeout 100 sidefs manifest --files config.toml --stage s3://bucket/staged");
    stage.envs(KEYS).fails(&["silent for 3s"]);
}
