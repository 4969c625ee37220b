//! One path on one cluster, and the connections and open files that paths share.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use url::Url;

use super::{Chunks, FileSystem, Kind, Setup, Status, inode_path, walk, write};
use crate::error::{Cause, Fault, Result};
use crate::resource::hadoop::mount_target;
use crate::resource::{Version, decode_path, encode_name};
use crate::source::{Body, Children, Probe, Purpose, Settings, Source};

/// Every range opens its source anew, and must not pay for parsing the site files.
const SETTINGS_LIFE: Duration = Duration::from_secs(1);
/// Blocks move and their access tokens expire.
const OPENED_LIFE: Duration = Duration::from_secs(30);
/// How long a cluster that has failed on an inode path is not asked for another.
const NO_INODES_LIFE: Duration = Duration::from_secs(30);
const MAX_OPENED: usize = 256;

type Properties = Arc<BTreeMap<String, String>>;

pub struct Clusters<F: FileSystem> {
    properties: Mutex<Option<(Instant, Properties)>>,
    connected: Mutex<HashMap<String, Arc<Cluster<F>>>>,
}

struct Cluster<F: FileSystem> {
    setup: Setup,
    system: F,
    opened: Mutex<HashMap<String, Arc<Opening<F>>>>,
    /// When it last failed on an inode path while it answered for names.
    failed_on_inode: Mutex<Option<Instant>>,
}

/// Ranges that start together wait for one look-up.
struct Opening<F: FileSystem> {
    version: Version,
    since: Instant,
    file: OnceCell<F::Opened>,
}

struct File<F: FileSystem> {
    cluster: Arc<Cluster<F>>,
    path: String,
    /// A mount table led here, so `path` need not be the one in the URI.
    is_mounted: bool,
}

impl<F: FileSystem> Default for Clusters<F> {
    fn default() -> Self {
        Self { properties: Mutex::default(), connected: Mutex::default() }
    }
}

impl<F: FileSystem> Clusters<F> {
    /// `connect` must contact nothing yet.
    pub fn open_with(
        &self,
        url: &Url,
        settings: &Settings,
        connect: impl FnOnce(&Setup) -> Result<F>,
    ) -> Result<Arc<dyn Source>> {
        let properties = self.properties(settings)?;
        let mounted = mount_target(url, &properties)?;
        mounted.iter().try_for_each(|target| settings.policy.check(target))?;
        let url = mounted.as_ref().unwrap_or(url);
        let (path, setup) = (path_of(url)?, Setup::new(url, properties, settings)?);
        let key = format!("{}://{}", url.scheme(), url.authority());
        let mut connected = self.connected.lock();
        let cluster = match connected.get(&key).filter(|cluster| cluster.setup == setup) {
            Some(cluster) => cluster.clone(),
            None => {
                let system = connect(&setup.in_order_of_asking())?;
                let cluster =
                    Arc::new(Cluster { system, setup, opened: Mutex::default(), failed_on_inode: Mutex::default() });
                connected.insert(key, cluster.clone());
                cluster
            }
        };
        Ok(Arc::new(File { cluster, path, is_mounted: mounted.is_some() }))
    }

    fn properties(&self, settings: &Settings) -> Result<Properties> {
        let mut cached = self.properties.lock();
        match &*cached {
            Some((since, properties)) if since.elapsed() < SETTINGS_LIFE => Ok(properties.clone()),
            _ => Ok(cached.insert((Instant::now(), Arc::new(settings.hadoop()?))).1.clone()),
        }
    }
}

fn path_of(url: &Url) -> Result<String> {
    if url.query().is_some() || !url.username().is_empty() || url.password().is_some() {
        return Err(Fault::other(format!("a `{}:` URI takes no query and no user", url.scheme()))
            .hint("Write a `?` in a name as `%3F`, and name the user in `HADOOP_USER_NAME`"));
    }
    let decoded = String::from_utf8(decode_path(url.path())).map_err(|_| Fault::other("the path is not UTF-8"))?;
    let names: Vec<&str> = decoded.split('/').filter(|name| !name.is_empty()).collect();
    if names.iter().any(|name| matches!(*name, "." | "..")) {
        return Err(Fault::other("the path has an encoded `.` or `..` in it"));
    }
    Ok(format!("/{}", names.join("/")))
}

impl<F: FileSystem> Cluster<F> {
    fn opening(&self, path: &str, version: &Version) -> Arc<Opening<F>> {
        let mut opened = self.opened.lock();
        let fresh = |opening: &&Arc<Opening<F>>| opening.version == *version && opening.since.elapsed() < OPENED_LIFE;
        if let Some(opening) = opened.get(path).filter(fresh) {
            return opening.clone();
        }
        if opened.len() >= MAX_OPENED {
            opened.clear();
        }
        let opening = Arc::new(Opening { version: version.clone(), since: Instant::now(), file: OnceCell::new() });
        opened.insert(path.to_owned(), opening.clone());
        opening
    }

    /// Makes the next try ask the name node again, which may know other replicas or a new version.
    fn forget(&self, path: &str) {
        self.opened.lock().remove(path);
    }
}

impl<F: FileSystem> File<F> {
    /// HDFS has no conditional read, and `confirm` alone would miss a file that was renamed away and back while
    /// another was read in its place. Opening the inode closes that gap.
    async fn open(&self, version: &Version) -> Result<F::Opened> {
        let system = &self.cluster.system;
        if let Some(inode) = self.inode_of(version).await? {
            return system.open(&inode).await;
        }
        // Without an inode, the name is checked on both sides of the look-up that finds the blocks.
        self.confirm(version).await?;
        let opened = system.open(&self.path).await?;
        self.confirm(version).await.map(|()| opened)
    }

    /// The inode path that leads to `version`, if the cluster has one.
    async fn inode_of(&self, version: &Version) -> Result<Option<String>> {
        let Cluster { system, failed_on_inode, .. } = &*self.cluster;
        let has_none = failed_on_inode.lock().is_some_and(|time| time.elapsed() < NO_INODES_LIFE);
        // A snapshot shares its inode with the live file.
        let Some(inode) = inode_path(version).filter(|_| !has_none && !self.path.contains("/.snapshot/")) else {
            return Ok(None);
        };
        let may_pass = |found: &Result<Status>| found.as_ref().is_err_and(|fault| fault.cause == Cause::Transient);
        let mut found = system.status(&inode).await;
        // Some routers refuse such a path with a plain `IOException`, which looks like a passing fault. It is none if
        // it comes again just after the name has been answered. A server that asks for a pause gets it.
        if may_pass(&found) {
            if let Err(fault @ Fault { retry_after: Some(_), .. }) = found {
                return Err(fault);
            }
            self.confirm(version).await?;
            found = system.status(&inode).await;
            if may_pass(&found) {
                *failed_on_inode.lock() = Some(Instant::now());
            }
        }
        Ok(found.is_ok_and(|status| status.version() == *version).then_some(inode))
    }

    async fn start(&self, version: &Version, range: Range<u64>) -> Result<Chunks> {
        let opening = self.cluster.opening(&self.path, version);
        let file = opening.file.get_or_try_init(|| self.open(version)).await?;
        if range.is_empty() { Ok(stream::empty().boxed()) } else { self.cluster.system.read(file, range).await }
    }
}

#[async_trait]
impl<F: FileSystem> Source for File<F> {
    async fn probe(&self) -> Result<Probe> {
        walk::probe(&self.cluster.system, &self.path).await
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        // Never past the pinned size, so that what was appended is not even seen.
        let size = version.size.unwrap_or_default();
        let Range { start, end } = range.unwrap_or(0..size);
        match self.start(version, start..end.min(size)).await {
            Ok(chunks) => {
                let (cluster, path) = (self.cluster.clone(), self.path.clone());
                Ok(Body {
                    start,
                    whole: false,
                    // A DataNode also serves a block that was truncated and appended to since the file was opened.
                    is_atomic: false,
                    is_contested: false,
                    chunks: chunks.inspect_err(move |_| cluster.forget(&path)).boxed(),
                })
            }
            Err(fault) => {
                self.cluster.forget(&self.path);
                // An inode that is gone may have been replaced, and then the user should see both versions.
                if fault.cause == Cause::Missing {
                    self.confirm(version).await?;
                }
                Err(fault)
            }
        }
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        let status = self.cluster.system.status(&self.path).await?;
        let actual = if status.kind == Kind::Directory { self.probe().await?.version } else { status.version() };
        version.check_proven(&actual)
    }

    async fn children(&self) -> Result<Children> {
        let version = self.cluster.system.status(&self.path).await?.version();
        let entries = walk::entries(&self.cluster.system, &self.path).await?;
        Ok(Children { version, names: entries.iter().map(|entry| encode_name(entry.name.as_bytes())).collect() })
    }

    async fn location(&self) -> Result<String> {
        let mut addresses = self.cluster.setup.nodes.addresses.clone();
        addresses.sort();
        Ok(addresses.join(",") + if self.is_mounted { &self.path } else { "" })
    }

    async fn write(&self, local: &std::path::Path, purpose: Purpose) -> Result<()> {
        write::copy(&self.cluster.system, local, &self.path, purpose).await
    }

    async fn check_writable(&self) -> Result<()> {
        write::check_writable(&self.cluster.system, &self.path).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_decoded_and_cannot_climb() {
        let path = |url| path_of(&Url::parse(url).unwrap());
        assert_eq!(path("hdfs://a//b%20c/50%25/").unwrap(), "/b c/50%");
        assert_eq!(path("hdfs://a").unwrap(), "/");
        assert!(path("hdfs://a/open/..%2Fclosed").is_err());
        assert!(path("webhdfs://a/b?delegation=secret").is_err());
    }
}
