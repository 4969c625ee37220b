//! What `hdfs:` and `webhdfs:` share: one source over the operations that both protocols have.

mod exception;
mod file;
mod names;
mod setup;
mod walk;
mod write;

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

pub use self::exception::{exception_fault, no_credentials, rejects_token};
pub use self::file::Clusters;
pub use self::names::Failover;
pub use self::setup::Setup;
use crate::error::Result;
use crate::resource::Version;

pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// One protocol's connection to one cluster. Paths are absolute and not encoded.
#[async_trait]
pub trait FileSystem: Send + Sync + 'static {
    /// Whatever lets ranges of a file be read without looking it up again.
    type Opened: Send + Sync;

    async fn status(&self, path: &str) -> Result<Status>;

    /// The entries of a directory that sort after the name `after`.
    async fn list(&self, path: &str, after: &str) -> Result<Page>;

    async fn check_readable(&self, path: &str) -> Result<()>;

    /// Fails if the key of a file in an encryption zone cannot be had. There is nothing to check where the server
    /// decrypts.
    async fn check_decryptable(&self, _path: &str) -> Result<()> {
        Ok(())
    }

    /// What the name node knows of the blocks of a file whose status gave `length`.
    async fn blocks(&self, path: &str, length: u64) -> Result<Blocks>;

    async fn open(&self, path: &str) -> Result<Self::Opened>;

    /// `range` is not empty.
    async fn read(&self, file: &Self::Opened, range: Range<u64>) -> Result<Chunks>;

    /// The user's Hadoop umask applies to `mode`, here and in `create`.
    async fn make_directories(&self, path: &str, mode: u32) -> Result<()>;

    /// Replaces `path`, if it is there. The content is on the DataNodes' disks when this returns.
    async fn create(&self, path: &str, mode: u32, content: Chunks) -> Result<()>;

    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()>;

    async fn delete(&self, path: &str) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
}

pub struct Status {
    /// Only in a listing.
    pub name: String,
    pub kind: Kind,
    pub length: u64,
    pub mtime_ms: i64,
    pub mode: u32,
    /// The inode's number, which is never used again. Some gateways leave it out.
    pub file_id: Option<u64>,
    pub has_acl: bool,
    pub encrypted: bool,
    /// Only in a listing, and only where the protocol can send them with it.
    pub blocks: Option<Blocks>,
}

#[derive(Clone, Copy)]
pub struct Blocks {
    pub length: u64,
    /// A writer has the file open. The name node's length then leaves out what was flushed to the last block.
    pub being_written: bool,
}

pub struct Page {
    pub entries: Vec<Status>,
    pub more: bool,
}

impl Status {
    fn version(&self) -> Version {
        Version {
            size: Some(self.length),
            mtime: jiff::Timestamp::from_millisecond(self.mtime_ms).ok(),
            whole_seconds: false,
            etag: None,
            stamp: self.file_id.map(|id| format!("{FILE_ID}{id}")),
            ..Version::default()
        }
    }
}

const FILE_ID: &str = "file id ";

/// The path that leads to this version's inode, whatever has been renamed since.
fn inode_path(version: &Version) -> Option<String> {
    Some(format!("/.reserved/.inodes/{}", version.stamp.as_ref()?.strip_prefix(FILE_ID)?))
}

fn join(directory: &str, name: &str) -> String {
    format!("{}/{name}", directory.trim_end_matches('/'))
}

/// The directories above `path`, nearest first.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::path::Path::new(path).ancestors().skip(1).filter_map(|ancestor| ancestor.to_str())
}
