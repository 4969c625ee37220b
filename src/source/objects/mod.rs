//! What object stores have in common: reads, probes, listings, uploads and the renewal of credentials. Each vendor
//! adds a [`Vendor`] for its URIs and a [`Service`] for its settings and protocol.
//!
//! As for HTTP, the version of each response is compared, since not every store honours conditional headers.

mod bucket;
mod connection;
mod issuer;
pub mod listing;
mod login;
mod probe;
mod rejection;
mod service;
mod token;
pub mod upload;
pub mod version;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, GetResult, RetryConfig};
use parking_lot::Mutex;
use url::Url;

use self::bucket::Bucket;
pub use self::connection::{Connection, Request};
pub use self::issuer::Issuer;
pub use self::login::{Lease, Login, Logins, Secret};
pub use self::rejection::{is_region, library_fault};
pub use self::service::{Context, Service, Store, Vendor, parse_endpoint, refuse_ciphertext, variable};
pub use self::token::read_token;
use super::http::Clients;
use super::{Body, Children, Probe, Purpose, Settings, Source};
use crate::error::{Cause, Fault, Result, printable};
use crate::resource::{Version, Visibility, decode_path};

const MAX_REMEMBERED_BUCKETS: usize = 1024;
/// The address that the library is given. A [`Service`] puts the real one in its place.
pub const NOWHERE: &str = "https://bucket.invalid";

pub struct Buckets {
    context: Arc<Context>,
    /// By vendor and name.
    known: Mutex<HashMap<(&'static str, String), Arc<Bucket>>>,
}

impl Buckets {
    pub fn new(settings: Arc<Settings>, clients: Arc<Clients>) -> Self {
        Self { context: Arc::new(Context { settings, clients, logins: Logins::default() }), known: Mutex::default() }
    }

    pub fn open(&self, vendor: &'static Vendor, url: &Url) -> Result<Arc<dyn Source>> {
        let name = (vendor.bucket_of)(url)?;
        let key = String::from_utf8(decode_path(url.path().strip_prefix('/').unwrap_or_default()));
        let (key, named_id) = (key.map_err(|_| Fault::other("a key must be UTF-8"))?, named_id(vendor, url)?);
        let mut known = self.known.lock();
        if known.len() >= MAX_REMEMBERED_BUCKETS {
            known.clear();
        }
        let new = || Arc::new(Bucket::new(vendor, &name, self.context.clone()));
        let bucket = known.entry((vendor.name, name.clone())).or_insert_with(new).clone();
        Ok(Arc::new(Object { bucket, key, named_id }))
    }
}

/// The version that the URL's query names. No other query is allowed.
fn named_id(vendor: &Vendor, url: &Url) -> Result<Option<String>> {
    let Some(query) = url.query() else { return Ok(None) };
    let Vendor { name, version_parameter, .. } = vendor;
    match query.split_once('=') {
        // A `+` in an id is itself, as in a key.
        Some((key, id)) if key.eq_ignore_ascii_case(version_parameter) && !id.is_empty() && !id.contains('&') => {
            Ok(Some(String::from_utf8_lossy(&decode_path(id)).into_owned()))
        }
        _ => Err(Fault::other(format!("{name} URIs can have no query but `{version_parameter}=ID`"))
            .hint("Write a `?` in a key as `%3F`")),
    }
}

/// An object, or the objects under a prefix.
struct Object {
    bucket: Arc<Bucket>,
    key: String,
    /// The id of the version that the URL names.
    named_id: Option<String>,
}

impl Object {
    /// With the settings as they are now, for whatever makes a new resource.
    async fn connect(&self) -> Result<Connection> {
        Ok(Connection::new(self.bucket.clone(), self.bucket.current_service().await?))
    }

    async fn reconnect(&self) -> Result<Connection> {
        Ok(Connection::new(self.bucket.clone(), self.bucket.recent_service().await?).for_known_resource())
    }

    /// For what can only be done to a key as it is now.
    async fn connect_unversioned(&self) -> Result<Connection> {
        match self.named_id {
            Some(_) => Err(Fault::other("a URI that names a version can be neither listed nor written to")),
            None => self.connect().await,
        }
    }

    /// Gets `version`, by its id if it has been replaced or deleted. That is not tried first, because it takes a right
    /// that many readers lack, and only some buckets keep old versions.
    async fn get(&self, connection: &Connection, version: &Version, options: GetOptions) -> Result<GetResult> {
        let get = async |id: Option<String>| {
            let answer = connection.get(&self.key, GetOptions { version: id, ..options.clone() }).await?;
            version::check(version, &connection.location(), &answer.meta).map(|()| answer)
        };
        match (get(self.named_id.clone()).await, version::id(version).filter(|_| self.named_id.is_none())) {
            // S3 refuses to say that a key is missing to those who may not list its bucket.
            (Err(fault), Some(id)) if matches!(fault.cause, Cause::Changed | Cause::Missing | Cause::Refused) => {
                get(Some(id.to_owned())).await.map_err(|by_id| if by_id.may_be_retried() { by_id } else { fault })
            }
            (outcome, _) => outcome,
        }
    }
}

#[async_trait]
impl Source for Object {
    async fn probe(&self) -> Result<Probe> {
        self.probe_for(Some(Visibility::Private)).await
    }

    async fn probe_for(&self, visibility: Option<Visibility>) -> Result<Probe> {
        probe::probe(&self.connect().await?, &self.key, self.named_id.as_deref(), visibility).await
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let (start, whole) = (range.as_ref().map_or(0, |range| range.start), range.is_none());
        if range.as_ref().is_some_and(Range::is_empty) {
            return self.confirm(version).await.map(|()| Body {
                start,
                whole,
                is_atomic: false,
                is_contested: false,
                chunks: stream::empty().boxed(),
            });
        }
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        match self.get(&self.reconnect().await?, version, options).await {
            Ok(answer) => {
                // An object is replaced whole, so the ETag or version id that was just compared covers every byte.
                let is_atomic = version::names_the_content(version);
                let chunks = answer.into_stream().map_err(library_fault).boxed();
                Ok(Body { start, whole, is_atomic, is_contested: false, chunks })
            }
            // The range may be past the end. This finds the version to show.
            Err(fault) if fault.cause == Cause::Changed => self.confirm(version).await.and(Err(fault)),
            Err(fault) => Err(fault),
        }
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        let connection = self.reconnect().await?;
        if version::is_of_prefix(version) {
            return version.check_proven(&listing::tree(&connection, &as_prefix(&self.key)).await?.0);
        }
        self.get(&connection, version, GetOptions { head: true, ..GetOptions::default() }).await.map(drop)
    }

    async fn children(&self) -> Result<Children> {
        listing::children(&self.connect_unversioned().await?, &as_prefix(&self.key)).await
    }

    async fn location(&self) -> Result<String> {
        Ok(self.connect().await?.location())
    }

    async fn write(&self, local: &std::path::Path, purpose: Purpose) -> Result<()> {
        upload::upload(&self.connect_unversioned().await?, &self.key, local, purpose).await
    }

    async fn check_writable(&self) -> Result<()> {
        upload::check_writable(&self.connect_unversioned().await?, &self.key).await
    }
}

/// Whether `name` can stand for a bucket in a host name or a path.
pub fn is_bucket_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

/// The bucket in a URL such as `s3://bucket/key`. `endpoint_variable` is where a server is named instead.
pub fn bucket_in_host(url: &Url, endpoint_variable: &str) -> Result<String> {
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Fault::other("the URI cannot hold credentials").hint("Keep them where the store's own tools do"));
    }
    if url.port().is_some() {
        return Err(Fault::other("the URI must name a bucket, not a server")
            .hint(format!("Name the server in `{endpoint_variable}`")));
    }
    url.host_str().filter(|name| is_bucket_name(name)).map(str::to_owned).ok_or_else(|| {
        Fault::other("the URI does not start with the name of a bucket")
            .hint(format!("Write it as `{}://bucket/key`", url.scheme()))
    })
}

fn as_prefix(key: &str) -> String {
    if key.is_empty() || key.ends_with('/') { key.to_owned() } else { format!("{key}/") }
}

/// The library drops a first or last slash, which would name another object.
fn object_path(key: &str) -> Result<Path> {
    Path::parse(key).ok().filter(|path| !key.is_empty() && path.as_ref() == key).ok_or_else(|| {
        let key = printable(key);
        Fault::other(format!(
            "the key `{key}` is not supported: it has an empty, `.` or `..` part, or a control character"
        ))
    })
}

/// The caller retries, with its own back-off.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}
