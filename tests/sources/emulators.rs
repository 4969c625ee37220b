//! Azurite and fake-gcs-server on loopback, which the tests of one process share.

use std::path::Path;
use std::process::Child;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use object_store::azure::{AzureAccessKey, AzureAuthorizer, AzureCredential};
use object_store::client::HttpRequest;
use percent_encoding::utf8_percent_encode;
use reqwest::Method;
use reqwest::header::HeaderMap;

use crate::s3_server::{ESCAPED, free_address, guarded, installed};
use crate::support::{Node, Sandbox};

pub const ACCOUNT: &str = "sidefs";
/// `hidden-account-key` in Base64.
pub const ACCOUNT_KEY: &str = "aGlkZGVuLWFjY291bnQta2V5";
const INSTALLER: &str = "scripts/install-cloud-emulators";

type Headers<'a> = &'a [(&'static str, &'a str)];

#[derive(Clone, Copy, PartialEq)]
enum Vendor {
    Google,
    Azure,
}

/// It has the buckets `public` and `private`. Google's emulator lets anyone do anything in both.
pub struct Emulator {
    vendor: Vendor,
    pub endpoint: String,
    runtime: tokio::runtime::Runtime,
    client: reqwest::Client,
    _guard: Child,
}

impl Emulator {
    pub fn google() -> Option<&'static Self> {
        static SERVER: OnceLock<Emulator> = OnceLock::new();
        let program = installed("gcs/fake-gcs-server", INSTALLER)?;
        Some(SERVER.get_or_init(|| {
            let (address, (mut command, directory)) = (free_address(), guarded(&program));
            command.args(["-scheme", "http", "-backend", "memory", "-log-level", "error", "-host", "127.0.0.1"]);
            command.args(["-port", &address.port().to_string(), "-public-host", &address.to_string()]);
            let server = Self::new(Vendor::Google, format!("http://{address}"), command.spawn().unwrap());
            server.create_buckets(&directory)
        }))
    }

    pub fn azure() -> Option<&'static Self> {
        static SERVER: OnceLock<Emulator> = OnceLock::new();
        let node = installed("azure/node", INSTALLER)?;
        Some(SERVER.get_or_init(|| {
            let (address, (mut command, directory)) = (free_address(), guarded(&node));
            command.arg(node.with_file_name("node_modules/azurite/dist/src/blob/main.js"));
            command.args(["--disableTelemetry", "--inMemoryPersistence", "--silent", "--blobHost", "127.0.0.1"]);
            command.args(["--blobPort", &address.port().to_string()]);
            command.env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{ACCOUNT_KEY}"));
            let server = Self::new(Vendor::Azure, format!("http://{address}/{ACCOUNT}"), command.spawn().unwrap());
            server.create_buckets(&directory)
        }))
    }

    fn new(vendor: Vendor, endpoint: String, guard: Child) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
        Self { vendor, endpoint, runtime, client: client.build().unwrap(), _guard: guard }
    }

    fn create_buckets(self, directory: &Path) -> Self {
        let deadline = Instant::now() + Duration::from_secs(120);
        for (name, access) in [("private", &[][..]), ("public", &[("x-ms-blob-public-access", "container")])] {
            let settings = format!(r#"{{"name": "{name}"}}"#);
            while let Err(error) = match self.vendor {
                Vendor::Google => self.try_request(Method::POST, "storage/v1/b", &[], settings.as_bytes()),
                Vendor::Azure => self.try_request(Method::PUT, &format!("{name}?restype=container"), access, b""),
            } {
                let log = || std::fs::read_to_string(directory.join("log")).unwrap_or_default();
                assert!(Instant::now() < deadline, "the emulator did not start: {error}\n{}", log());
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        self
    }

    /// A node that, like its clients, may read and write every bucket.
    pub fn node(&self, config: &str) -> Node {
        Node::start_in(self.sandbox(), config)
    }

    pub fn sandbox(&self) -> Sandbox {
        let (mut sandbox, endpoint) = (Sandbox::new(), &self.endpoint);
        sandbox.environment.push(match self.vendor {
            Vendor::Google => ("STORAGE_EMULATOR_HOST".into(), endpoint.replace("http://", "")),
            Vendor::Azure => (
                "AZURE_STORAGE_CONNECTION_STRING".into(),
                format!("AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint};"),
            ),
        });
        sandbox
    }

    /// Here and below, `key` is not encoded.
    pub fn url(&self, bucket: &str, key: &str) -> String {
        let key = utf8_percent_encode(key, ESCAPED);
        match self.vendor {
            Vendor::Google => format!("gs://{bucket}/{key}"),
            Vendor::Azure => format!("abfss://{bucket}@{ACCOUNT}.dfs.core.windows.net/{key}"),
        }
    }

    /// Replaces what was there, and returns the URL.
    pub fn put(&self, bucket: &str, key: &str, content: impl AsRef<[u8]>) -> String {
        self.put_with(bucket, key, &[], content.as_ref())
    }

    pub fn put_with(&self, bucket: &str, key: &str, headers: Headers, content: &[u8]) -> String {
        let name = utf8_percent_encode(key, ESCAPED);
        let (method, target) = match self.vendor {
            Vendor::Google => (Method::POST, format!("upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}")),
            Vendor::Azure => (Method::PUT, format!("{bucket}/{name}")),
        };
        self.request(method, &target, &[headers, &[("x-ms-blob-type", "BlockBlob")]].concat(), content);
        self.url(bucket, key)
    }

    pub fn delete(&self, bucket: &str, key: &str) {
        self.request(Method::DELETE, &format!("{bucket}/{}", utf8_percent_encode(key, ESCAPED)), &[], b"");
    }

    /// A request with every right, which must succeed.
    pub fn request(&self, method: Method, target: &str, headers: Headers, body: &[u8]) -> HeaderMap {
        self.try_request(method, target, headers, body).unwrap_or_else(|error| panic!("`{target}`: {error}"))
    }

    fn try_request(
        &self,
        method: Method,
        target: &str,
        headers: Headers,
        body: &[u8],
    ) -> Result<HeaderMap, Box<dyn std::error::Error>> {
        let (url, mut signed) = (format!("{}/{target}", self.endpoint), HttpRequest::new(Vec::new().into()));
        (*signed.method_mut(), *signed.uri_mut()) = (method.clone(), url.parse()?);
        signed.headers_mut().insert("content-length", body.len().into());
        for (name, value) in headers {
            signed.headers_mut().insert(*name, value.parse()?);
        }
        if self.vendor == Vendor::Azure {
            let key = AzureCredential::AccessKey(AzureAccessKey::try_new(ACCOUNT_KEY)?);
            AzureAuthorizer::new(&key, ACCOUNT).try_authorize(&mut signed)?;
        }
        let request = self.client.request(method, url).headers(signed.headers().clone()).body(body.to_vec());
        self.runtime.block_on(async { Ok(request.send().await?.error_for_status()?.headers().clone()) })
    }
}
