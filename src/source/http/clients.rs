//! The pools of connections behind every protocol that runs over HTTP.

use std::collections::HashMap;
use std::error::Error;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, header};
use url::{Origin, Url};

use crate::error::{Cause, Fault, Result};

/// It allows for three lost packets at the start of a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that an idle connection is kept.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// Each keeps its buffers, which the memory budget no longer counts.
const MAX_IDLE_CONNECTIONS: usize = 64;
/// How long connections to an origin are not kept, once it has left a request waiting.
const CLOSING_PERIOD: Duration = Duration::from_secs(600);

/// Loading the trust store takes longer than a small fetch, so plain HTTP has a client without it.
pub struct Clients {
    plain: OnceLock<Result<Client>>,
    secure: OnceLock<Result<Client>>,
    ignore_proxies: bool,
    timeout: Duration,
    /// When each origin last left a request waiting.
    stalls: Mutex<HashMap<Origin, Instant>>,
}

impl Clients {
    /// `timeout` is how long a source may stay silent.
    pub fn new(timeout: Duration) -> Self {
        Self {
            plain: OnceLock::new(),
            secure: OnceLock::new(),
            ignore_proxies: false,
            timeout,
            stalls: Mutex::default(),
        }
    }

    /// Clients that ignore the proxy variables, for requests that carry credentials within a cluster or a machine.
    pub fn direct(timeout: Duration) -> Self {
        Self { ignore_proxies: true, ..Self::new(timeout) }
    }

    /// The settings that all clients share.
    ///
    /// A request that timed out must be made again on a live connection. With HTTP/1 it has closed its own, and those
    /// that lay idle beside it, which the same firewall may have forgotten, have expired by then. HTTP/2 would keep the
    /// dead connection, and would also put all of a file's ranges on one.
    pub fn builder(&self) -> ClientBuilder {
        let builder = Client::builder()
            .user_agent(concat!("sidefs/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(self.timeout.min(IDLE_TIMEOUT))
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .http1_only()
            .http1_title_case_headers();
        if self.ignore_proxies { builder.no_proxy() } else { builder }
    }

    /// Sends `request`, which is for `url`.
    ///
    /// A server that serves one connection at a time leaves the others waiting for as long as ours stays open. So once
    /// an origin has been silent for half of the timeout, each request to it closes its connection.
    pub async fn send(&self, url: &Url, mut request: RequestBuilder) -> Result<Response> {
        let is_recent = |time: &Instant| time.elapsed() < CLOSING_PERIOD;
        if self.stalls.lock().get(&url.origin()).is_some_and(is_recent) {
            request = request.header(header::CONNECTION, "close");
        }
        let mut answer = std::pin::pin!(request.send());
        if let Ok(answer) = tokio::time::timeout(self.timeout / 2, &mut answer).await {
            return answer.map_err(transport_fault);
        }
        self.stalls.lock().retain(|_, time| is_recent(time));
        self.stalls.lock().insert(url.origin(), Instant::now());
        answer.await.map_err(transport_fault)
    }

    pub fn for_url(&self, url: &Url) -> Result<Client> {
        let build = |secure: bool| {
            let secure_proxy = std::env::vars_os().any(|(_, value)| value.as_encoded_bytes().starts_with(b"https:"));
            let builder = if secure || secure_proxy { self.builder() } else { self.builder().tls_certs_only([]) };
            builder.build().map_err(transport_fault)
        };
        let secure = url.scheme() == "https";
        if secure { &self.secure } else { &self.plain }.get_or_init(|| build(secure)).clone()
    }
}

pub fn transport_fault(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let detail = causes.last().map(ToString::to_string).unwrap_or_default();
    if detail.to_lowercase().contains("certificate") {
        return Fault::other(format!("TLS failed: {detail}"))
            .hint("Add the server's CA to the system trust store, or name it in `SSL_CERT_FILE`");
    }
    if error.is_connect() {
        return Cause::Transient.fault(format!("cannot connect: {detail}")).unreachable();
    }
    let cause = if error.is_builder() { Cause::Other } else { Cause::Transient };
    cause.fault(format!("the transfer failed: {detail}"))
}
