//! `s3:`, `s3a:` and `s3n:`, which all mean the same.
//!
//! As for HTTP, the version of each response is compared, since not every store honours conditional headers.

mod bucket;
mod connection;
mod credentials;
mod encryption;
mod endpoint;
mod listing;
mod options;
mod probe;
mod profile;
mod rejection;
mod upload;
mod version;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use url::Url;

use self::bucket::Bucket;
use self::connection::Connection;
use self::rejection::library_fault;
use super::http::Clients;
use super::{Body, Children, Probe, Purpose, Settings, Source};
use crate::error::{Cause, Fault, Result, printable};
use crate::resource::{Version, Visibility, decode_path};

const MAX_REMEMBERED_BUCKETS: usize = 1024;

pub struct Buckets {
    clients: Arc<Clients>,
    known: Mutex<HashMap<String, Arc<Bucket>>>,
}

impl Buckets {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self { clients, known: Mutex::default() }
    }

    pub fn open(&self, url: &Url, settings: &Arc<Settings>) -> Result<Arc<dyn Source>> {
        let (name, key) = split(url)?;
        let mut known = self.known.lock();
        if known.len() >= MAX_REMEMBERED_BUCKETS {
            known.clear();
        }
        let new = || Arc::new(Bucket::new(name, settings.clone(), self.clients.clone()));
        Ok(Arc::new(Object { bucket: known.entry(name.to_owned()).or_insert_with(new).clone(), key }))
    }
}

/// An object, or the objects under a prefix.
struct Object {
    bucket: Arc<Bucket>,
    key: String,
}

impl Object {
    /// With the settings as they are now, for whatever makes a new resource.
    async fn connect(&self) -> Result<Connection> {
        Ok(Connection::new(self.bucket.clone(), self.bucket.current_options().await?))
    }

    async fn reconnect(&self) -> Result<Connection> {
        Ok(Connection::new(self.bucket.clone(), self.bucket.recent_options().await?))
    }
}

#[async_trait]
impl Source for Object {
    async fn probe(&self) -> Result<Probe> {
        self.probe_for(Some(Visibility::Private)).await
    }

    async fn probe_for(&self, visibility: Option<Visibility>) -> Result<Probe> {
        probe::probe(&self.connect().await?, &self.key, visibility).await
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let (start, whole) = (range.as_ref().map_or(0, |range| range.start), range.is_none());
        if range.as_ref().is_some_and(Range::is_empty) {
            return self.confirm(version).await.map(|()| Body {
                start,
                whole,
                is_atomic: false,
                chunks: stream::empty().boxed(),
            });
        }
        let connection = self.reconnect().await?;
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        match connection.store()?.get_opts(&object_path(&self.key)?, options).await.map_err(library_fault) {
            Ok(answer) => {
                version::check(version, &connection.location(), &answer.meta)?;
                encryption::check_plain(&answer.attributes)?;
                // An object is replaced whole, so the ETag or version id that was just compared covers every byte.
                let is_atomic = version::names_the_content(version);
                Ok(Body { start, whole, is_atomic, chunks: answer.into_stream().map_err(library_fault).boxed() })
            }
            // The range is past the end. This finds the version to show.
            Err(fault) if fault.cause == Cause::Changed => self.confirm(version).await.and(Err(fault)),
            Err(fault) => Err(fault),
        }
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        let connection = self.reconnect().await?;
        if version::is_of_prefix(version) {
            return version.check_proven(&listing::tree(&connection, &as_prefix(&self.key)).await?.0);
        }
        version::check(version, &connection.location(), &probe::head(&connection, &self.key).await?.meta)
    }

    async fn children(&self) -> Result<Children> {
        listing::children(&self.connect().await?, &as_prefix(&self.key)).await
    }

    async fn location(&self) -> Result<String> {
        Ok(self.connect().await?.location())
    }

    async fn write(&self, local: &std::path::Path, purpose: Purpose) -> Result<()> {
        upload::upload(&self.connect().await?, &self.key, local, purpose).await
    }

    async fn check_writable(&self) -> Result<()> {
        upload::check_writable(&self.connect().await?, &self.key).await
    }
}

/// The bucket and the key.
fn split(url: &Url) -> Result<(&str, String)> {
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Fault::other("an S3 URI cannot hold credentials").hint("Put them in `~/.aws/credentials`"));
    }
    if url.query().is_some() {
        return Err(Fault::other("an S3 URI cannot have a query").hint("Write a `?` in a key as `%3F`"));
    }
    if url.port().is_some() {
        return Err(
            Fault::other("an S3 URI names a bucket, not a server").hint("Name the server in `AWS_ENDPOINT_URL`")
        );
    }
    let is_name = |name: &&str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    let bucket = url.host_str().filter(is_name).ok_or_else(|| {
        Fault::other("the URI does not start with the name of a bucket").hint("Write it as `s3://bucket/key`")
    })?;
    let key = String::from_utf8(decode_path(url.path().strip_prefix('/').unwrap_or_default()));
    Ok((bucket, key.map_err(|_| Fault::other("an S3 key must be UTF-8"))?))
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
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

#[cfg(test)]
mod tests;
