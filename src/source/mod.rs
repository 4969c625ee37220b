//! Where bytes come from: one trait, and a file for each protocol. Only workers run this code.

mod hadoop;
mod hdfs;
mod http;
mod local;
mod s3;
mod settings;
mod webhdfs;

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use url::Url;

pub use self::settings::{Policy, Settings};
use crate::error::{Fault, Result};
use crate::resource::Version;

pub const MAX_LISTED: usize = 500_000;
const MAX_REMEMBERED_URLS: usize = 4096;

/// What a source says of itself, without sending content.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    pub version: Version,
    /// A change would show in `version`. If not, the source is fetched in one stream and never reused.
    pub validated: bool,
    pub ranges: bool,
    /// Everything under a directory, parents first.
    pub listing: Option<Vec<Listed>>,
    /// Why not everyone could read it.
    pub private_because: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    /// Relative to the directory, and percent-encoded.
    pub path: String,
    pub kind: ListedKind,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ListedKind {
    File,
    Directory,
    /// With its target, percent-encoded.
    Symlink(String),
}

/// Lets a manifest pin all that is under a directory. It leaves out stamps, which mean nothing on another node.
fn listing_etag(listing: &[Listed]) -> Result<String> {
    let portable = |Listed { path, kind, version }: &Listed| {
        (path.clone(), kind.clone(), Version { stamp: None, ..version.clone() })
    };
    crate::text::fingerprint(&listing.iter().map(portable).collect::<Vec<_>>())
}

/// A directory's own version, and the percent-encoded names directly in it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Children {
    pub version: Version,
    pub names: Vec<String>,
}

pub struct Body {
    /// Where the stream starts: zero if the source ignored the range.
    pub start: u64,
    /// The source is sending everything, whatever was asked.
    pub whole: bool,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

#[async_trait]
pub trait Source: Send + Sync {
    async fn probe(&self) -> Result<Probe>;

    /// Starts reading `range`, or everything, unless the source is visibly not `version` any more.
    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body>;

    /// Proves that the source is still `version`, and so that everything read from it until now was.
    async fn confirm(&self, version: &Version) -> Result<()>;

    async fn children(&self) -> Result<Children> {
        Err(Fault::other("this kind of source cannot be listed"))
    }

    /// Where the settings say that the URL leads, if the URL alone does not tell: an S3 endpoint, or the name nodes
    /// of a name service. It is part of a resource's identity, and is found without contacting anything.
    async fn location(&self) -> Result<String> {
        Ok(String::new())
    }

    /// Makes this source a copy of the local file, whole or not at all, readable only by its owner where the store
    /// has owners. Missing directories are made, also private.
    async fn upload(&self, _local: &std::path::Path) -> Result<()> {
        Err(Fault::other("files cannot be staged on this kind of source"))
    }
}

/// Opens sources, sharing connections and what was learned about each server.
pub struct Sources {
    settings: Arc<Settings>,
    buckets: s3::Buckets,
    clusters: hdfs::Clusters,
    web_clusters: webhdfs::Clusters,
    clients: Arc<http::Clients>,
    web: Mutex<HashMap<Url, Arc<http::Http>>>,
}

impl Sources {
    pub fn new(settings: Settings) -> Self {
        let (buckets, clusters, web_clusters, clients, web) = Default::default();
        Self { settings: Arc::new(settings), buckets, clusters, web_clusters, clients, web }
    }

    /// `root` is the requester's root directory, where that is not the node's.
    pub fn open(&self, url: &Url, root: Option<Arc<OwnedFd>>) -> Result<Arc<dyn Source>> {
        self.settings.policy.check(url)?;
        match url.scheme() {
            "file" => Ok(Arc::new(local::Local::new(url, root, self.settings.clone())?)),
            "http" | "https" => {
                let mut web = self.web.lock();
                if web.len() >= MAX_REMEMBERED_URLS {
                    web.clear();
                }
                let new = || Arc::new(http::Http::new(url.clone(), self.clients.clone(), self.settings.clone()));
                Ok(web.entry(url.clone()).or_insert_with(new).clone())
            }
            "s3" | "s3a" | "s3n" => self.buckets.open(url, &self.settings),
            "hdfs" => self.clusters.open(url, &self.settings),
            "webhdfs" | "swebhdfs" => self.web_clusters.open(url, &self.settings, &self.clients),
            scheme => Err(Fault::other(format!("the scheme `{scheme}` is not supported"))
                .hint("Use a local path, or one of `file`, `http(s)`, `hdfs`, `(s)webhdfs`, `s3`, `s3a` and `s3n`")),
        }
    }
}
