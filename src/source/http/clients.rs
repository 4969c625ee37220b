//! The pools of connections behind every protocol that runs over HTTP.
//!
//! A server that allows one connection refuses the next, or leaves it waiting, for as long as the first stays open. That
//! one may lie idle in another worker. So a process that is shut out of an origin says so, and those that have been to
//! that origin close their idle connections. That costs them a handshake each, so they do it only now and then.

use std::collections::HashMap;
use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::{Certificate, Client, RequestBuilder, Response, header};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use url::Url;

use super::Load;
use super::batch::send_among_others;
use super::guard::{self, Guard, Resolver};
use crate::error::{Cause, Fault, Result};
use crate::source::Policy;
use crate::user_files;

/// It allows for three lost packets at the start of a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that an idle connection is kept.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// How long connections to an origin are not kept, once it has left a request waiting.
const CLOSING_PERIOD: Duration = Duration::from_secs(600);
/// A process that an origin has not served for so long is shut out. Others make way for it at most this often.
const SHUT_OUT_AFTER: Duration = Duration::from_secs(1);
const MAX_REMEMBERED_ORIGINS: usize = 4096;
/// A connection's read buffer grows with the bodies that it carries, up to 408 KiB, and stays while it is idle.
/// `reqwest` has no setting for it. A shorter body than this leaves it small.
const LONG_BODY_BYTES: u64 = 128 << 10;

/// Stands for a scheme, host and port, in messages that reach other users' workers.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OriginId(u64);

/// Whether a client obeys the proxy variables.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Route {
    Usual,
    /// For requests that carry credentials within a cluster or a machine.
    Direct,
}

/// Whose certificates a client accepts. Loading the system's takes longer than a small fetch.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Trust {
    Nobody,
    System,
    Bundle(PathBuf),
}

/// All of one process's connections.
pub struct Clients {
    timeout: Duration,
    /// Absent if the node lends the machine's role anyway.
    guard: Option<Guard>,
    pools: Mutex<HashMap<(Route, Trust), Client>>,
    history: Mutex<History>,
    announce: OnceLock<Box<dyn Fn(OriginId) + Send + Sync>>,
}

#[derive(Default)]
struct History {
    origins: HashMap<OriginId, Visits>,
    made_way: Option<Instant>,
    /// Since idle connections were last closed.
    has_had_long_body: bool,
}

#[derive(Default)]
struct Visits {
    /// It has been asked since idle connections were last closed.
    may_be_connected: bool,
    served: Option<Instant>,
    stalled: Option<Instant>,
}

impl History {
    fn of(&mut self, origin: OriginId) -> &mut Visits {
        if self.origins.len() >= MAX_REMEMBERED_ORIGINS && !self.origins.contains_key(&origin) {
            self.origins.clear();
        }
        self.origins.entry(origin).or_default()
    }
}

fn is_within(time: Option<Instant>, period: Duration) -> bool {
    time.is_some_and(|time| time.elapsed() < period)
}

impl Clients {
    /// `timeout` is how long a source may stay silent.
    pub fn new(timeout: Duration, policy: &Policy) -> Self {
        let guard = (!policy.instance_credentials).then(Guard::new);
        Self { timeout, guard, pools: Mutex::default(), history: Mutex::default(), announce: OnceLock::new() }
    }

    /// `announce` is to have the node's other processes call [`Self::make_way`].
    pub fn when_shut_out(&self, announce: impl Fn(OriginId) + Send + Sync + 'static) {
        let _ = self.announce.set(Box::new(announce));
    }

    /// Another process is shut out of `origin`.
    pub fn make_way(&self, origin: OriginId) {
        let mut history = self.history.lock();
        if history.origins.get(&origin).is_some_and(|visits| visits.may_be_connected)
            && !is_within(history.made_way, SHUT_OUT_AFTER)
        {
            history.made_way = Some(Instant::now());
            drop(history);
            self.close_idle();
        }
    }

    /// Closes the idle connections if their buffers may be large.
    pub fn free_buffers(&self) {
        if self.history.lock().has_had_long_body {
            self.close_idle();
        }
    }

    /// Busy connections close when their responses end.
    fn close_idle(&self) {
        let (mut pools, mut history) = (self.pools.lock(), self.history.lock());
        pools.clear();
        history.has_had_long_body = false;
        history.origins.values_mut().for_each(|visits| visits.may_be_connected = false);
    }

    /// The client for `url`, which trusts only the CAs in `bundle` if there is one. It must be used for no other
    /// host, and follows no redirect, so every address is judged here.
    pub fn for_url(&self, url: &Url, route: Route, bundle: Option<&Path>) -> Result<Client> {
        static HAS_SECURE_PROXY: OnceLock<bool> = OnceLock::new();
        self.guard.iter().try_for_each(|guard| guard.check(url, route))?;
        let find_proxy = || std::env::vars_os().any(|(_, value)| value.as_encoded_bytes().starts_with(b"https:"));
        let trust = match (url.scheme(), bundle) {
            ("https", Some(bundle)) => Trust::Bundle(bundle.to_owned()),
            (scheme, _) if scheme == "https" || *HAS_SECURE_PROXY.get_or_init(find_proxy) => Trust::System,
            _ => Trust::Nobody,
        };
        let (mut pools, key) = (self.pools.lock(), (route, trust));
        if let Some(client) = pools.get(&key) {
            return Ok(client.clone());
        }
        let client = self.build(route, &key.1)?;
        pools.insert(key, client.clone());
        Ok(client)
    }

    /// A bare connection to the host of `url`.
    pub(super) async fn connect(&self, url: &Url) -> Result<TcpStream> {
        let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        Ok(match self.guard {
            Some(_) => TcpStream::connect(&*guard::resolve(host, port).await?).await?,
            None => TcpStream::connect(format!("{host}:{port}")).await?,
        })
    }

    /// A request that timed out must be made again on a live connection. With HTTP/1 it has closed its own, and those
    /// that lay idle beside it, which the same firewall may have forgotten, have expired by then. HTTP/2 would keep the
    /// dead connection, and would also put all of a file's ranges on one.
    fn build(&self, route: Route, trust: &Trust) -> Result<Client> {
        let builder = Client::builder()
            .user_agent(concat!("sidefs/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(self.timeout.min(IDLE_TIMEOUT))
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .http1_only()
            .http1_title_case_headers();
        let builder = if route == Route::Direct { builder.no_proxy() } else { builder };
        let builder = if self.guard.is_some() { builder.dns_resolver(Resolver) } else { builder };
        let builder = match trust {
            Trust::Nobody => builder.tls_certs_only([]),
            Trust::System => builder,
            Trust::Bundle(bundle) => builder.tls_certs_only(certificates_in(bundle)?),
        };
        builder.build().map_err(transport_fault)
    }

    /// Sends `request`, and makes room for it at a server that allows few connections.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        send_among_others(request, |request| self.send_once(request)).await
    }

    /// A server may leave all others waiting for as long as one of this process's own stays open. So once an origin
    /// has been silent for half of the timeout, each request to it closes its connection.
    async fn send_once(&self, request: RequestBuilder) -> Result<Response> {
        let (client, request) = request.build_split();
        let mut request = request.map_err(transport_fault)?;
        let origin = OriginId(BuildHasherDefault::<DefaultHasher>::new().hash_one(request.url().origin()));
        let stalled = {
            let mut history = self.history.lock();
            let visits = history.of(origin);
            visits.may_be_connected = true;
            visits.stalled
        };
        if is_within(stalled, CLOSING_PERIOD) {
            request.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
        }
        // An upload takes long without being left waiting.
        let (may_stall, started) = (request.body().is_none(), Instant::now());
        let mut answer = std::pin::pin!(client.execute(request));
        let answer = loop {
            if let Ok(answer) = tokio::time::timeout(SHUT_OUT_AFTER.min(self.timeout / 2), &mut answer).await {
                break answer;
            }
            self.note_unserved(origin);
            if may_stall && started.elapsed() >= self.timeout / 2 {
                self.history.lock().of(origin).stalled = Some(Instant::now());
            }
        };
        match &answer {
            Ok(response) if Load::of(response) == Load::Unknown => {
                let mut history = self.history.lock();
                history.has_had_long_body |= response.content_length().is_none_or(|bytes| bytes >= LONG_BODY_BYTES);
                history.of(origin).served = Some(Instant::now());
            }
            _ => self.note_unserved(origin),
        }
        answer.map_err(transport_fault)
    }

    fn note_unserved(&self, origin: OriginId) {
        let served = self.history.lock().of(origin).served;
        if let Some(announce) = self.announce.get().filter(|_| !is_within(served, SHUT_OUT_AFTER)) {
            announce(origin);
        }
    }
}

fn certificates_in(bundle: &Path) -> Result<Vec<Certificate>> {
    let certificates = Certificate::from_pem_bundle(user_files::read(bundle)?.as_bytes()).unwrap_or_default();
    if certificates.is_empty() {
        return Err(Fault::other(format!("the CA bundle `{}` has no PEM certificates", bundle.display())));
    }
    Ok(certificates)
}

pub fn transport_fault(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &(dyn Error + 'static)), |error| (*error).source());
    if let Some(fault) = causes.clone().find_map(|cause| cause.downcast_ref::<Fault>()).filter(|_| error.is_connect()) {
        return fault.clone();
    }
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
