//! The member table. A worker writes it and the server reads it, so every index is checked on use.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::error::{Fault, Result};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tree {
    /// The root is the first.
    pub(super) nodes: Vec<Node>,
    /// Each directory's children are adjacent and sorted by name.
    pub(super) links: Vec<Link>,
    /// Names and short link targets.
    pub(super) text: Vec<u8>,
    /// In the order of the central directory.
    pub zipped: Vec<Zipped>,
    pub pack_size: u64,
    /// The CRC of a pack that holds everything, so that the source's own bytes can go.
    pub whole_pack_crc: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Link {
    pub name: Range<u32>,
    pub node: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    /// Absent for a directory that the archive only implies.
    pub mtime: Option<Time>,
    pub size: u64,
    pub link_count: u32,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body {
    Directory { parent: u32, children: Range<u32> },
    File(Data),
    Symlink(Data),
    Fifo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Store {
    /// The source's own bytes.
    Raw,
    Pack,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Data {
    Text(Range<u32>),
    Flat(Store, u64),
    /// Sorted; the gaps read as zeros.
    Sparse(Store, Box<[Extent]>),
    /// An index into [`Tree::zipped`].
    Zipped(u32),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub file_offset: u64,
    pub store_offset: u64,
    pub length: u64,
}

/// All that is needed to inflate and check one zip member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Zipped {
    /// From its local header to the next.
    pub raw: Range<u64>,
    pub pack: Range<u64>,
    pub compressed_size: u64,
    pub method: u16,
    pub crc32: u32,
    pub(super) path: Range<u32>,
}

impl Time {
    pub fn from_seconds(seconds: i64) -> Self {
        Self { seconds, nanoseconds: 0 }
    }

    pub fn system(self) -> Option<SystemTime> {
        let whole = Duration::from_secs(self.seconds.unsigned_abs());
        let epoch = SystemTime::UNIX_EPOCH;
        let time = if self.seconds < 0 { epoch.checked_sub(whole) } else { epoch.checked_add(whole) };
        time?.checked_add(Duration::from_nanos(self.nanoseconds.into()))
    }
}

impl From<jiff::Timestamp> for Time {
    fn from(time: jiff::Timestamp) -> Self {
        let nanoseconds = time.as_nanosecond();
        Self {
            seconds: nanoseconds.div_euclid(1_000_000_000) as i64,
            nanoseconds: nanoseconds.rem_euclid(1_000_000_000) as u32,
        }
    }
}

impl Tree {
    pub const ROOT: u32 = 0;
    pub const MAX_NODES: usize = 1 << 21;

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(Fault::other)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let tree: Self = postcard::from_bytes(bytes).map_err(|_| Fault::other("the member table is unreadable"))?;
        // Node numbers become part of inode numbers, where a larger one would name another resource.
        if tree.nodes.len() > Self::MAX_NODES {
            return Err(Fault::other("the member table is too large"));
        }
        Ok(tree)
    }

    pub fn node(&self, index: u32) -> Option<&Node> {
        self.nodes.get(index as usize)
    }

    pub fn text(&self, range: &Range<u32>) -> &[u8] {
        self.text.get(range.start as usize..range.end as usize).unwrap_or_default()
    }

    pub fn path_of(&self, member: &Zipped) -> String {
        String::from_utf8_lossy(self.text(&member.path)).into_owned()
    }

    fn links_of(&self, directory: u32) -> &[Link] {
        let links = match self.node(directory).map(|node| &node.body) {
            Some(Body::Directory { children, .. }) => self.links.get(children.start as usize..children.end as usize),
            _ => None,
        };
        links.unwrap_or_default()
    }

    pub fn lookup(&self, directory: u32, name: &[u8]) -> Option<(u32, &Node)> {
        let links = self.links_of(directory);
        let link = &links[links.binary_search_by(|link| self.text(&link.name).cmp(name)).ok()?];
        Some((link.node, self.node(link.node)?))
    }

    /// The children of `directory` after the first `skip`.
    pub fn children(&self, directory: u32, skip: usize) -> impl Iterator<Item = (&[u8], u32, &Node)> {
        let links = self.links_of(directory).get(skip..).unwrap_or_default();
        links.iter().map_while(|link| Some((self.text(&link.name), link.node, self.node(link.node)?)))
    }
}
