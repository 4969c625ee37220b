//! Local paths and `file:` URIs, as the requester sees them.
//!
//! Two things set a file system apart from a server. Any call may block for ever, so each runs on one of the
//! [`threads`] of its [`place`]. And a file can change while its times stay the same, which [`trust`] deals with.

mod acl;
mod place;
mod reader;
mod threads;
mod trust;
mod walk;
mod write;

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::fs::{FileType, Mode, OFlags};
use tokio::task::spawn_blocking;
use url::Url;

pub use self::acl::has_acl;
use self::place::Lookup;
pub use self::place::has_node_layout;
use self::reader::Reader;
use self::threads::{Thread, Work};
use super::{Body, Children, Probe, Purpose, Settings, Source};
use crate::error::{Cause, Fault, Result};
use crate::resource::{Version, encode_name};
use crate::sys::by_descriptor;

#[derive(Clone)]
pub struct Local {
    path: PathBuf,
    root: Option<Arc<OwnedFd>>,
    settings: Arc<Settings>,
}

impl Local {
    pub fn new(url: &Url, root: Option<Arc<OwnedFd>>, settings: Arc<Settings>) -> Result<Self> {
        let path = url.to_file_path().map_err(|()| {
            Fault::other("a `file:` URI cannot name a host").hint("Write three slashes, as in `file:///data/a.txt`")
        })?;
        Ok(Self { path, root, settings })
    }

    fn lookup(&self, path: &Path) -> Result<Lookup> {
        Lookup::start(self.root.as_deref(), path, self.settings.anonymous)
    }

    /// Runs `call` on a thread of the place where the source lies.
    async fn run<T: Send + 'static>(
        &self,
        work: Work,
        call: impl FnOnce(&Self, &mut Thread) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut lookup = self.lookup(&self.path)?;
        while !lookup.is_done() {
            lookup = threads::run(lookup.place()?, Work::Short, |_| Ok(lookup.advance())).await?;
        }
        let source = self.clone();
        threads::run(lookup.place()?, work, move |thread| call(&source, thread)).await
    }

    /// Moves a call that is under way to the place where `path` lies.
    fn go_to(&self, path: &Path, thread: &mut Thread) -> Result<()> {
        let mut lookup = self.lookup(path)?;
        while !lookup.is_done() {
            thread.move_to(&lookup.place()?)?;
            lookup = lookup.advance();
        }
        thread.move_to(&lookup.place()?)
    }

    fn open(&self, path: &Path, flags: OFlags) -> Result<(File, Metadata)> {
        let flags = flags | OFlags::CLOEXEC;
        let opened = rustix::io::retry_on_intr(|| match &self.root {
            Some(root) => crate::kernel::open_in_root(root, path, flags),
            None => rustix::fs::open(path, flags, Mode::empty()),
        });
        let file = File::from(opened.map_err(|errno| self.fault(path, errno.into()))?);
        let metadata = file.metadata()?;
        Ok((file, metadata))
    }

    /// Looks before it opens, since opening a device or a pipe has effects.
    fn open_to_read(&self, path: &Path) -> Result<(File, Metadata)> {
        let (_, metadata) = self.open(path, OFlags::PATH)?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(Fault::other(format!("`{}` is neither a regular file nor a directory", path.display())));
        }
        let (file, metadata) = self.open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        if self.settings.policy.allowed_prefixes.is_some() {
            // A symlink is a redirect too.
            let real = Url::from_file_path(real_path(&file)?).map_err(|()| Fault::other("the source has no path"))?;
            self.settings.policy.check(&real)?;
        }
        Ok((file, metadata))
    }

    fn fault(&self, path: &Path, error: io::Error) -> Fault {
        let subject = if path == self.path { "the source".to_owned() } else { format!("`{}`", path.display()) };
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::StaleNetworkFileHandle => {
                Cause::Missing.fault(format!("{subject} does not exist"))
            }
            io::ErrorKind::PermissionDenied => Cause::Refused.fault(format!("permission denied on {subject}")),
            // What `open_in_root` says when a rename races with it.
            io::ErrorKind::WouldBlock => Cause::Transient.fault(format!("{subject} is busy")),
            _ => Fault::other(format!("cannot read {subject}: {error}")),
        }
    }
}

fn real_path(file: impl AsFd) -> io::Result<PathBuf> {
    std::fs::read_link(by_descriptor(file))
}

/// Sorted by name. Some file systems call every type unknown.
fn entries_of(directory: &File) -> Result<Vec<(OsString, FileType)>> {
    let mut entries = Vec::new();
    for entry in rustix::fs::Dir::read_from(directory)? {
        let entry = entry?;
        entries.push((OsStr::from_bytes(entry.file_name().to_bytes()).to_owned(), entry.file_type()));
    }
    entries.retain(|(name, _)| name != "." && name != "..");
    entries.sort_by(|(left, _), (right, _)| left.cmp(right));
    Ok(entries)
}

fn version_of(metadata: &Metadata) -> Version {
    Version {
        size: Some(metadata.len()),
        mtime: jiff::Timestamp::new(metadata.mtime(), metadata.mtime_nsec() as i32).ok(),
        whole_seconds: false,
        etag: None,
        stamp: Some(format!("inode {}, ctime {}.{:09}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec())),
        ..Version::default()
    }
}

#[async_trait]
impl Source for Local {
    async fn probe(&self) -> Result<Probe> {
        let if_short = move |source: &Self, thread: &mut Thread| {
            let (file, metadata) = source.open_to_read(&source.path)?;
            let is_long = metadata.is_dir() || trust::is_in_memory(&file);
            (!is_long).then(|| walk::probe(source, thread, &file, &metadata)).transpose()
        };
        let long = move |source: &Self, thread: &mut Thread| {
            let (file, metadata) = source.open_to_read(&source.path)?;
            walk::probe(source, thread, &file, &metadata)
        };
        let (probe, settled) = match self.run(Work::Short, if_short).await? {
            Some(probed) => probed,
            None => self.run(Work::Long, long).await?,
        };
        if let Some(settled) = settled {
            tokio::time::sleep_until(settled.into()).await;
        }
        Ok(probe)
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let version = trust::without_additions(version);
        let start = move |source: &Self, thread: &mut Thread| {
            let (file, metadata) = source.open_to_read(&source.path)?;
            version.check_proven(&version_of(&metadata))?;
            let range = range.unwrap_or(0..metadata.len());
            Ok(Body {
                start: range.start,
                whole: false,
                is_atomic: false,
                is_contested: false,
                chunks: Reader::start(file, thread.place(), range)?,
            })
        };
        self.run(Work::Short, start).await
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        if trust::is_hashed(version) {
            let pinned = version.clone();
            let compare = move |source: &Self, thread: &mut Thread| {
                let (file, metadata) = source.open_to_read(&source.path)?;
                let mut found = version_of(&metadata);
                trust::add_digest(&mut found, &file, thread)?;
                pinned.check_proven(&found)
            };
            let is_short = version.size <= Some(trust::QUICKLY_HASHED_BYTES);
            return self.run(if is_short { Work::Short } else { Work::Long }, compare).await;
        }
        self.read(version, Some(0..0)).await.map(drop)
    }

    async fn write(&self, local: &Path, purpose: Purpose) -> Result<()> {
        let (local, target) = (local.to_owned(), self.path.clone());
        spawn_blocking(move || write::copy(&local, &target, purpose)).await?
    }

    async fn check_writable(&self) -> Result<()> {
        let directory = self.path.clone();
        spawn_blocking(move || write::check_writable(&directory)).await?
    }

    async fn children(&self) -> Result<Children> {
        let list = |source: &Self, _: &mut Thread| {
            let (directory, metadata) = source.open(&source.path, OFlags::RDONLY | OFlags::DIRECTORY)?;
            let names = entries_of(&directory)?.iter().map(|(name, _)| encode_name(name.as_bytes())).collect();
            Ok(Children { version: version_of(&metadata), names })
        };
        self.run(Work::Long, list).await
    }
}
