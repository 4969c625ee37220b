//! Where bytes come from: one trait, and a file for each protocol. Workers read with it, and commands write.
//!
//! A source makes one try and reports a [`Fault`] that says whether another is worth it. Its callers own all timeouts
//! and retries, so that those never multiply.

mod azure;
mod gcs;
mod hadoop;
mod hdfs;
mod http;
mod hub;
mod local;
mod objects;
mod oci;
mod original;
mod programs;
mod proxies;
mod s3;
mod schemes;
mod selection;
mod settings;
pub mod uploading;
mod variables;
mod webhdfs;

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use url::Url;

pub use self::http::{OriginId, as_batch};
pub use self::local::{has_acl, has_node_layout};
pub use self::proxies::proxy_variables;
use self::schemes::Protocol;
pub use self::settings::{Policy, Settings};
use self::variables::VARIABLES;
pub use self::variables::{Variable, VariableKind};
use crate::error::{Cause, Fault, Result, printable};
use crate::resource::{Pin, Version, Visibility};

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
    #[serde(deserialize_with = "crate::bounded::optional::<MAX_LISTED, _, _>")]
    pub listing: Option<Vec<Listed>>,
    /// Why not everyone could read it.
    pub private_because: Option<String>,
    /// Everyone who may connect to the URL's own host gets this answer, whatever logins they have.
    #[serde(default)]
    pub is_same_for_all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    /// Relative to the directory, and percent-encoded.
    pub path: String,
    pub kind: ListedKind,
    pub version: Version,
}

impl Listed {
    /// Its size, if it is a file.
    pub fn file_size(&self) -> Option<u64> {
        (self.kind == ListedKind::File).then(|| self.version.size.unwrap_or(0))
    }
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
    #[serde(deserialize_with = "crate::bounded::at_most::<MAX_LISTED, _, _, _>")]
    pub names: Vec<String>,
}

pub struct Body {
    /// Where the stream starts: zero if the source ignored the range.
    pub start: u64,
    /// The source is sending everything, whatever was asked.
    pub whole: bool,
    /// The bytes cannot be of another version than the response named, so the source need not be asked again.
    pub is_atomic: bool,
    /// Another version answered before this one did.
    pub is_contested: bool,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

#[async_trait]
pub trait Source: Send + Sync {
    async fn probe(&self) -> Result<Probe>;

    /// As [`Self::probe`], for a declaration with this visibility. Requests that only show a source to be public are
    /// left out if it is to be private.
    async fn probe_for(&self, _visibility: Option<Visibility>) -> Result<Probe> {
        self.probe().await
    }

    /// As [`Self::probe_for`]. A source with replicas prefers one that has the pinned version.
    async fn probe_pinned(&self, visibility: Option<Visibility>, _pin: &Pin) -> Result<Probe> {
        self.probe_for(visibility).await
    }

    /// Opens a connection to the source's host and closes it, which shows that this user may reach it.
    async fn reach(&self) -> Result<()> {
        Err(Fault::other("this kind of source has no host of its own"))
    }

    /// Starts reading `range`, or everything, unless the source is visibly not `version` any more.
    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body>;

    /// As [`Self::read`], for bytes that a digest will prove. They may come from a replica with other validators.
    async fn read_any_replica(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        self.read(version, range).await
    }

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

    /// Makes this source a copy of the local file: whole or not at all, and durable when it returns. Missing
    /// directories are made. Callers use [`Self::upload`] or [`Self::create`].
    async fn write(&self, _local: &Path, purpose: Purpose) -> Result<()> {
        Err(read_only(purpose))
    }

    /// Writes a [`Purpose::Staging`] copy of the local file.
    async fn upload(&self, local: &Path) -> Result<()> {
        self.write(local, Purpose::Staging).await
    }

    /// Writes a [`Purpose::Output`] copy of the local file, or fails with [`already_exists`].
    async fn create(&self, local: &Path) -> Result<()> {
        self.write(local, Purpose::Output).await
    }

    /// Fails unless files could be created under this directory, which need not exist yet. Leaves nothing behind.
    async fn check_writable(&self) -> Result<()> {
        Err(read_only(Purpose::Output))
    }
}

/// Why a file is written, which decides who may read it and what happens to a file of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It replaces what is there. Where the store has owners, it and its new directories are private.
    Staging,
    /// It never replaces anything, and has the permissions that the user's other new files get.
    Output,
}

impl Purpose {
    /// Before the umask.
    fn file_mode(self) -> u32 {
        self.directory_mode() & 0o666
    }

    /// Before the umask.
    fn directory_mode(self) -> u32 {
        match self {
            Self::Staging => 0o700,
            Self::Output => 0o777,
        }
    }
}

/// What [`Source::create`] fails with if the name is taken. Callers may compare a fault with it.
pub fn already_exists() -> Fault {
    Fault::other("it already exists")
}

/// What [`Source::read`] and [`Source::confirm`] fail with if the pinned version still stands, but validators cannot
/// show that a response is of it. Callers may compare a fault with it.
pub fn unproven() -> Fault {
    Cause::Changed.fault("the server gives the file other validators than the pinned ones")
}

/// As [`unproven`], where validators do not even show that the pinned version stands.
pub fn noise() -> Fault {
    Cause::Changed.fault("the server gives the file ever new validators")
}

pub fn is_doubt(fault: &Fault) -> bool {
    *fault == unproven() || *fault == noise()
}

fn not_a_directory(path: &str) -> Fault {
    Fault::other(format!("`{}` is not a directory", printable(path)))
}

fn read_only(purpose: Purpose) -> Fault {
    let verb = if purpose == Purpose::Staging { "staged on" } else { "written to" };
    Fault::other(format!("files cannot be {verb} a web server or a registry"))
        .hint(Protocol::hint(Protocol::is_writable))
}

/// Whether this user's settings name a program that issues the credentials for sources with this scheme.
pub fn names_credential_program(scheme: &str) -> bool {
    match Protocol::of(scheme) {
        Some(Protocol::S3) => s3::names_a_program(),
        Some(Protocol::Azure) => azure::names_a_program(),
        Some(Protocol::Registry) => oci::names_a_program(),
        _ => false,
    }
}

/// Opens sources, sharing connections and what was learned about each server.
pub struct Sources {
    settings: Arc<Settings>,
    buckets: objects::Buckets,
    clusters: hdfs::Clusters,
    web_clusters: webhdfs::Clusters,
    hub_targets: hub::Targets,
    pub clients: Arc<http::Clients>,
    repositories: oci::Repositories,
    web: Mutex<HashMap<Url, Arc<http::Http>>>,
}

impl Sources {
    pub fn new(settings: Settings) -> Self {
        let clients = Arc::new(http::Clients::new(settings.timeout, &settings.policy));
        let settings = Arc::new(settings);
        Self {
            buckets: objects::Buckets::new(settings.clone(), clients.clone()),
            clusters: Default::default(),
            web_clusters: Default::default(),
            hub_targets: Default::default(),
            clients,
            repositories: Default::default(),
            web: Mutex::default(),
            settings,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// `root` is the requester's root directory, where that is not the node's.
    pub fn open(&self, url: &Url, root: Option<Arc<OwnedFd>>) -> Result<Arc<dyn Source>> {
        self.settings.policy.check(url)?;
        let scheme = url.scheme();
        let unknown = || Fault::other(format!("the scheme `{scheme}` is not supported")).hint(Protocol::hint(|_| true));
        match Protocol::of(scheme).ok_or_else(unknown)? {
            Protocol::Local => Ok(Arc::new(local::Local::new(url, root, self.settings.clone())?)),
            Protocol::Web => {
                let mut web = self.web.lock();
                if web.len() >= MAX_REMEMBERED_URLS {
                    web.clear();
                }
                let new = || Arc::new(http::Http::new(url.clone(), self.clients.clone(), self.settings.clone()));
                Ok(web.entry(url.clone()).or_insert_with(new).clone())
            }
            Protocol::S3 => self.buckets.open(&s3::VENDOR, url),
            Protocol::Google => self.buckets.open(&gcs::VENDOR, url),
            Protocol::Azure => self.buckets.open(&azure::VENDOR, url),
            Protocol::Hub => {
                Ok(Arc::new(hub::Hub::new(url, self.hub_targets.clone(), self.clients.clone(), self.settings.clone())?))
            }
            Protocol::Registry => self.repositories.open(url, &self.settings, &self.clients),
            Protocol::Hdfs => self.clusters.open(url, &self.settings),
            Protocol::WebHdfs => self.web_clusters.open(url, &self.settings, &self.clients),
        }
    }
}
