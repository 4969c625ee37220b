//! Where bytes come from: one trait, and a file for each protocol. Only workers run this code.

mod http;
mod local;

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
}

/// Opens sources, sharing connections and what was learned about each server.
#[derive(Default)]
pub struct Sources {
    clients: Arc<http::Clients>,
    web: Mutex<HashMap<Url, Arc<http::Http>>>,
}

impl Sources {
    /// `root` is the requester's root directory, where that is not the node's.
    pub fn open(&self, url: &Url, root: Option<Arc<OwnedFd>>) -> Result<Arc<dyn Source>> {
        match url.scheme() {
            "file" => Ok(Arc::new(local::Local::new(url, root)?)),
            "http" | "https" => {
                let mut web = self.web.lock();
                if web.len() >= MAX_REMEMBERED_URLS {
                    web.clear();
                }
                let new = || Arc::new(http::Http::new(url.clone(), self.clients.clone()));
                Ok(web.entry(url.clone()).or_insert_with(new).clone())
            }
            scheme => Err(Fault::other(format!("the scheme `{scheme}` is not supported"))
                .hint("Use a local path, or a `file:`, `http:` or `https:` URI")),
        }
    }
}
