//! A real S3 server on loopback, which the tests of one process share. It needs nothing else of the test harness.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequest;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use reqwest::header::HeaderMap;

pub const ACCESS_KEY: &str = "sidefs-test";
pub const SECRET_KEY: &str = "sidefs-test-secret";
/// The one key that the server has for SSE-KMS.
pub const KMS_KEY: &str = "sidefs-test-key";
pub const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Its input closes when the test process ends, however that happens.
const GUARD: &str = r#"
    trap '' INT HUP TERM PIPE
    "$@" >log 2>&1 &
    read -r _
    kill -KILL $!
    wait
    rm -rf "$0"
"#;

const PUBLIC_POLICY: &str = r#"{"Version": "2012-10-17", "Statement": [
    {"Effect": "Allow", "Principal": "*", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::public"},
    {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::public/*"}]}"#;

type Headers<'a> = &'a [(&'static str, &'a str)];

pub struct S3Server {
    /// `http://127.0.0.1:PORT`.
    pub endpoint: String,
    runtime: tokio::runtime::Runtime,
    client: reqwest::Client,
    _guard: Child,
}

#[derive(Clone, Copy)]
pub struct Bucket {
    server: &'static S3Server,
    pub name: &'static str,
}

/// A server's program. Nothing if it is not installed, which is a failure under `SIDEFS_TEST_ALL=1`.
pub fn installed(name: &str, installer: &str) -> Option<PathBuf> {
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/test-servers").join(name);
    if program.exists() {
        return Some(program);
    }
    let reason = format!("`{name}` is not installed: run `{installer}`");
    assert!(std::env::var_os("SIDEFS_TEST_ALL").is_none_or(|all| all != "1"), "{reason}");
    // The test runner would swallow `eprintln!`.
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).expect("stderr is open");
    None
}

pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).expect("a free port")
}

/// A command that runs a server until this process ends, and the new directory in which it runs and writes its `log`.
pub fn guarded(program: &Path) -> (Command, PathBuf) {
    let directory = tempfile::Builder::new().prefix("sidefs-store-").tempdir().expect("a temporary directory").keep();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", GUARD]).args([&directory, program]).current_dir(&directory);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &directory);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    (command, directory)
}

impl S3Server {
    pub fn get() -> Option<&'static Self> {
        static SERVER: OnceLock<S3Server> = OnceLock::new();
        Self::program().map(|program| SERVER.get_or_init(|| Self::start(&program)))
    }

    /// A further server, for a test that has a network of its own.
    pub fn own() -> Option<&'static Self> {
        Self::program().map(|program| &*Box::leak(Box::new(Self::start(&program))))
    }

    fn program() -> Option<PathBuf> {
        installed("s3/bin/minio", "scripts/install-s3")
    }

    fn start(program: &Path) -> Self {
        let (address, (mut command, directory)) = (free_address().to_string(), guarded(program));
        let guard = command
            .args(["server", "--quiet", "--address", &address, "--certs-dir", "certs"])
            .arg(directory.join("data"))
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")))
            .env("MINIO_KMS_SECRET_KEY", format!("{KMS_KEY}:{}=", "A".repeat(43)))
            .spawn()
            .expect("the shell starts");
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(300)).build();
        let (runtime, client) = (runtime.expect("a runtime"), client.expect("a client"));
        let server = Self { endpoint: format!("http://{address}"), runtime, client, _guard: guard };
        let deadline = Instant::now() + Duration::from_secs(60);
        while let Err(error) = server.try_request(Method::PUT, "private", &[], b"") {
            let log = || std::fs::read_to_string(directory.join("log")).unwrap_or_default();
            assert!(Instant::now() < deadline, "the S3 server did not start: {error}\n{}", log());
            std::thread::sleep(Duration::from_millis(50));
        }
        // It takes requests while it still loads its buckets' settings, which could replace a policy that is set now.
        let answers = |path: &str| {
            let answer = server
                .runtime
                .block_on(async { server.client.get(format!("{}/{path}", server.endpoint)).send().await });
            assert!(Instant::now() < deadline, "the S3 server does not answer `{path}`: {answer:?}");
            answer.is_ok_and(|answer| answer.status().is_success())
        };
        while !answers("minio/health/cluster") {
            std::thread::sleep(Duration::from_millis(50));
        }
        server.request(Method::PUT, "public", b"");
        while !answers("public?list-type=2") {
            server.request(Method::PUT, "public?policy=", PUBLIC_POLICY.as_bytes());
        }
        server
    }

    /// Anyone may list and read it.
    pub fn public(&'static self) -> Bucket {
        Bucket { server: self, name: "public" }
    }

    pub fn private(&'static self) -> Bucket {
        Bucket { server: self, name: "private" }
    }

    /// A further private bucket.
    pub fn create_bucket(&'static self, name: &'static str) -> Bucket {
        self.request(Method::PUT, name, b"");
        Bucket { server: self, name }
    }

    /// For a node, or a client without keys.
    pub fn node_env(&self) -> Vec<(&'static str, String)> {
        vec![("AWS_ENDPOINT_URL", self.endpoint.clone())]
    }

    /// For a client that may read and write every bucket.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let keys = [("AWS_ACCESS_KEY_ID", ACCESS_KEY.to_owned()), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY.to_owned())];
        self.node_env().into_iter().chain(keys).collect()
    }

    /// A signed request that must succeed. `target` is the encoded `bucket/key?query`.
    pub fn request(&self, method: Method, target: &str, body: &[u8]) -> Vec<u8> {
        self.request_with(method, target, &[], body).1
    }

    /// As [`Self::request`], with headers in both directions.
    pub fn request_with(&self, method: Method, target: &str, headers: Headers, body: &[u8]) -> (HeaderMap, Vec<u8>) {
        let answer = self.try_request(method, target, headers, body);
        answer.unwrap_or_else(|error| panic!("S3 request for `{target}`: {error}"))
    }

    fn try_request(
        &self,
        method: Method,
        target: &str,
        headers: Headers,
        body: &[u8],
    ) -> Result<(HeaderMap, Vec<u8>), Box<dyn std::error::Error>> {
        let (url, body) = (format!("{}/{target}", self.endpoint), bytes::Bytes::copy_from_slice(body));
        let mut signed = HttpRequest::new(body.clone().into());
        (*signed.method_mut(), *signed.uri_mut()) = (method.clone(), url.parse()?);
        for (name, value) in headers {
            signed.headers_mut().insert(*name, value.parse()?);
        }
        let credential = AwsCredential { key_id: ACCESS_KEY.into(), secret_key: SECRET_KEY.into(), token: None };
        AwsAuthorizer::new(&credential, "s3", "us-east-1").try_authorize(&mut signed, None)?;
        let request = self.client.request(method, url).headers(signed.headers().clone());
        self.runtime.block_on(async {
            let response = request.header("content-length", body.len()).body(body).send().await?;
            let (status, headers, body) = (response.status(), response.headers().clone(), response.bytes().await?);
            if status.is_success() { Ok((headers, body.into())) } else { Err(String::from_utf8_lossy(&body).into()) }
        })
    }
}

/// Each `path` is a key as it is, not encoded. Tests share the buckets, so each should use a prefix of its own.
impl Bucket {
    pub fn url(&self, path: &str) -> String {
        format!("s3://{}", self.target(path))
    }

    /// Replaces what was there.
    pub fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        self.server.request(Method::PUT, &self.target(path), bytes.as_ref());
    }

    pub fn get(&self, path: &str) -> Vec<u8> {
        self.server.request(Method::GET, &self.target(path), b"")
    }

    pub fn delete(&self, path: &str) {
        self.server.request(Method::DELETE, &self.target(path), b"");
    }

    fn target(&self, path: &str) -> String {
        format!("{}/{}", self.name, utf8_percent_encode(path, ESCAPED))
    }
}
