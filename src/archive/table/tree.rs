//! Reading a stored member table.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::{ExtentRecord, Header, LinkRecord, NO_LINK, NodeRecord, ReadRecord, Section, SpanRecord};
use super::pages::{Pages, SMALL_FILE_BYTES, Waiting, invalid};
use super::{Body, Data, Extent, Node, Profile, Store, Table};
use crate::archive::builder::{MAX_PATH_BYTES, is_legal_name};
use crate::archive::{Digests, Span};
use crate::error::Result;

/// A block is hashed in one piece. This is the size that the largest archive has.
const MAX_DIGEST_BLOCK_BYTES: u64 = 16 << 20;

/// A stored member table. Its methods may wait for the disk unless they are called through [`Self::query`].
pub struct Tree {
    pub pack_size: u64,
    /// The CRC of a pack that holds everything, so that the source's own bytes can go.
    pub whole_pack_crc: Option<u32>,
    /// The digests of the source's own bytes, if it has an index.
    pub digests: Option<Arc<Digests>>,
    pub profile: Arc<Profile>,
    /// Whether it was converted from an old table that shows a tar's extended header as a member.
    pub(in crate::archive) has_stray_extension: bool,
    contents: Arc<Contents>,
    waiting: Waiting,
    /// Set when a read failed only because it was not allowed to wait.
    would_have_waited: AtomicBool,
}

struct Contents {
    header: Header,
    offsets: [u64; 8],
    pages: Pages,
    damaged: AtomicBool,
}

/// An entry of a directory.
#[derive(Debug, PartialEq, Eq)]
pub struct Child {
    pub name: Vec<u8>,
    pub index: u32,
    pub node: Node,
}

impl Tree {
    pub const ROOT: u32 = 0;
    pub const MAX_NODES: usize = 1 << 21;
    pub const MAX_PROFILE_READS: usize = 1 << 18;
    /// The limit on the size of a stored table. One at all the other limits at once is a little smaller.
    pub const MAX_BYTES: u64 = 1 << 30;

    /// Opens what [`Table::write`] wrote. Anything else gives [`io::ErrorKind::InvalidData`].
    pub fn open(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let tree = Self::new(Pages::open(file, length)?)?;
        if tree.contents.header.file_bytes() == length { Ok(tree) } else { Err(invalid("has the wrong size")) }
    }

    /// Keeps `table` in memory, for the callers that have no file to store it in.
    pub fn of(table: &Table) -> io::Result<Self> {
        let mut payload = Vec::with_capacity(table.file_bytes() as usize);
        table.encode(&mut payload)?;
        Self::new(Pages::Memory(payload))
    }

    /// As [`Self::of`], but a large table goes to a nameless file in `scratch`, and so takes no heap.
    pub fn spilled_to(table: &Table, scratch: &Path) -> io::Result<Self> {
        let store = || tempfile::tempfile_in(scratch).and_then(|file| table.write(&file).map(|_| file)).ok();
        // A full disk must not keep what is cached from being read.
        (table.file_bytes() > SMALL_FILE_BYTES).then(store).flatten().map_or_else(|| Self::of(table), Self::open)
    }

    pub(super) fn new(pages: Pages) -> io::Result<Self> {
        let mut header = Header::new_zeroed();
        pages.read(0, header.as_mut_bytes(), Waiting::Allowed)?;
        let mut tree = Self {
            pack_size: header.pack_size.get(),
            whole_pack_crc: header.whole_pack_crc(),
            digests: None,
            profile: Arc::default(),
            has_stray_extension: false,
            contents: Arc::new(Contents { header, offsets: header.offsets(), pages, damaged: false.into() }),
            waiting: Waiting::Allowed,
            would_have_waited: false.into(),
        };
        tree.require(header.is_sound())?;
        tree.require(tree.read_node(Self::ROOT)?.0.is_directory())?;
        if let Some(size) = header.digested_size() {
            let mut digests = Digests::new(size, vec![Default::default(); header.count(Section::Digests) as usize]);
            tree.read(Section::Digests, 0, digests.blocks.as_flattened_mut())?;
            tree.require(digests.block_bytes() <= MAX_DIGEST_BLOCK_BYTES)?;
            tree.digests = Some(Arc::new(digests));
        }
        let read = |number| tree.sound(tree.record::<ReadRecord>(Section::Profile, number)?.decode());
        tree.profile = Arc::new((0..header.count(Section::Profile)).map(read).collect::<io::Result<_>>()?);
        Ok(tree)
    }

    /// Runs `question` without blocking the calling thread.
    ///
    /// It is tried here first, with reads that refuse to wait, because the pages are nearly always in memory. If one is
    /// not, it is run again on a thread that may block.
    pub async fn query<T: Send + 'static>(&self, question: impl Fn(&Self) -> Result<T> + Send + 'static) -> Result<T> {
        let impatient = self.with(Waiting::Refused);
        let answer = question(&impatient);
        if !impatient.would_have_waited.into_inner() {
            return answer;
        }
        let patient = self.with(Waiting::Allowed);
        tokio::task::spawn_blocking(move || question(&patient)).await?
    }

    fn with(&self, waiting: Waiting) -> Self {
        let (digests, profile, contents) = (self.digests.clone(), self.profile.clone(), self.contents.clone());
        Self { digests, profile, contents, waiting, would_have_waited: false.into(), ..*self }
    }

    /// Whether a read has found the file cut off, unreadable or unsound, so that the table must be made again.
    pub fn is_damaged(&self) -> bool {
        self.contents.damaged.load(Ordering::Relaxed)
    }

    pub fn node_count(&self) -> usize {
        self.contents.header.count(Section::Nodes) as usize
    }

    pub fn span_count(&self) -> u32 {
        self.contents.header.count(Section::Spans)
    }

    pub fn node(&self, index: u32) -> Result<Node> {
        Ok(self.read_node(index)?.0)
    }

    pub fn text(&self, range: &Range<u32>) -> Result<Vec<u8>> {
        self.require(range.end <= self.contents.header.count(Section::Text))?;
        let mut text = vec![0; range.len()];
        self.read(Section::Text, range.start.into(), &mut text)?;
        Ok(text)
    }

    pub fn span(&self, number: u32) -> Result<Span> {
        Ok(self.sound(self.record::<SpanRecord>(Section::Spans, number)?.decode(&self.contents.header))?)
    }

    #[cfg(test)]
    pub fn spans(&self, numbers: impl IntoIterator<Item = u32>) -> Result<Vec<Span>> {
        numbers.into_iter().map(|number| self.span(number)).collect()
    }

    /// The numbers of the spans that make up `range` of the pack.
    pub fn spans_in(&self, range: &Range<u64>) -> Result<Range<u32>> {
        let first = partition_point(0..self.span_count(), |number| Ok(self.span(number)?.pack.end <= range.start))?;
        // No span is empty, so the range has no more spans than bytes, even if the table says that they overlap.
        let most = range.end.saturating_sub(range.start).min((self.span_count() - first).into()) as u32;
        let is_in = |number| Ok(self.span(number)?.pack.start < range.end);
        // Most ranges have a few spans, so the end is sought near the start, on pages that were just read.
        let mut reach = 1;
        while reach < most && is_in(first + reach)? {
            reach *= 2;
        }
        Ok(first..partition_point(first..first + reach.min(most), is_in)?)
    }

    /// Those of a sparse file's `extents` that hold some of its bytes in `range`.
    pub fn extents_in(&self, extents: &Range<u32>, range: &Range<u64>) -> Result<Vec<Extent>> {
        let extent = |number| -> Result<Extent> {
            Ok(self.sound(self.record::<ExtentRecord>(Section::Extents, number)?.decode())?)
        };
        let ends_before = |extent: Extent| extent.file_offset.saturating_add(extent.length) <= range.start;
        let first = partition_point(extents.clone(), |number| extent(number).map(ends_before))?;
        let starts_in_time = |extent: &Extent| extent.file_offset < range.end;
        (first..extents.end).map(extent).take_while(|it| it.as_ref().map_or(true, starts_in_time)).collect()
    }

    pub fn lookup(&self, directory: u32, name: &[u8]) -> Result<Option<(u32, Node)>> {
        let links = self.links_of(directory)?;
        let is_before = |position| Ok(*self.text(&self.link(position)?.name())? < *name);
        let position = partition_point(links.clone(), is_before)?;
        if position == links.end {
            return Ok(None);
        }
        let child = self.child(directory, position)?;
        Ok((child.name == name).then_some((child.index, child.node)))
    }

    /// The children of `directory` after the first `skip`, sorted by name.
    pub fn children(&self, directory: u32, skip: usize) -> impl Iterator<Item = Result<Child>> {
        let (links, failure) = match self.links_of(directory) {
            Ok(links) => (links, None),
            Err(fault) => (0..0, Some(Err(fault))),
        };
        failure.into_iter().chain(links.skip(skip).map(move |position| self.child(directory, position)))
    }

    /// Every name in the tree, in the order of `find`.
    pub fn walk(&self) -> impl Iterator<Item = Result<Child>> {
        // Each directory that is being listed, with the number of its children that have been.
        let mut open = vec![(Self::ROOT, 0)];
        let next = move || {
            loop {
                let (directory, listed) = open.pop()?;
                let Some(child) = self.children(directory, listed).next() else { continue };
                open.push((directory, listed + 1));
                match &child {
                    Ok(child) if child.node.is_directory() => open.push((child.index, 0)),
                    Ok(_) => {}
                    Err(_) => open.clear(),
                }
                return Some(child);
            }
        };
        // A table that is rewritten during the walk could otherwise keep it going for ever.
        std::iter::from_fn(next).take(self.contents.header.count(Section::Links) as usize)
    }

    /// The directory that holds a node and its position there, unless it is the root or a later member replaced it.
    pub fn place(&self, index: u32) -> Result<Option<(u32, u32)>> {
        let (_, position) = self.read_node(index)?;
        if position == NO_LINK {
            return Ok(None);
        }
        let directory = self.link(position)?.directory.get();
        let siblings = self.links_of(directory)?;
        self.require(siblings.contains(&position))?;
        Ok(Some((directory, position - siblings.start)))
    }

    /// A node's path from the root, if it has one that is short enough for the kernel.
    pub fn path(&self, mut index: u32) -> Result<Option<Vec<u8>>> {
        let (mut names, mut length) = (Vec::new(), 0);
        while index != Self::ROOT {
            let (_, position) = self.read_node(index)?;
            if position == NO_LINK {
                return Ok(None);
            }
            index = self.link(position)?.directory.get();
            let name = self.child(index, position)?.name;
            length += name.len() + usize::from(!names.is_empty());
            if length > MAX_PATH_BYTES {
                return Ok(None);
            }
            names.push(name);
        }
        names.reverse();
        Ok(Some(names.join(&b'/')))
    }

    /// The path of a member that has bytes in `span`, or an empty one. It searches the whole table, so it is only for
    /// messages.
    pub fn member_in(&self, span: &Span) -> String {
        let is_in = |node: &Node| match node.body {
            Body::File(Data::Flat(Store::Pack, at)) | Body::Symlink(Data::Flat(Store::Pack, at)) => {
                node.size > 0 && at < span.pack.end && span.pack.start < at + node.size
            }
            Body::File(Data::InPlace(number)) => self.span(number).is_ok_and(|it| it.pack == span.pack),
            _ => false,
        };
        let mut nodes = (0..self.node_count() as u32).map_while(|index| self.node(index).ok());
        let path = nodes.position(|node| is_in(&node)).and_then(|index| self.path(index as u32).ok()?);
        String::from_utf8_lossy(&path.unwrap_or_default()).into_owned()
    }

    /// The positions of the links in `directory`. Other nodes have none.
    fn links_of(&self, directory: u32) -> Result<Range<u32>> {
        Ok(if let Body::Directory { children, .. } = self.node(directory)?.body { children } else { 0..0 })
    }

    /// Reads the link at `position`, which `directory` lists.
    ///
    /// A link belongs to one directory, a directory to one link, and the root to none. So what can be reached from the
    /// root is a tree, whatever else the table holds.
    fn child(&self, directory: u32, position: u32) -> Result<Child> {
        let link = self.link(position)?;
        let (name, index) = (self.text(&link.name())?, link.node.get());
        let (node, own_link) = self.read_node(index)?;
        let is_in_its_place = match node.body {
            Body::Directory { parent, .. } => parent == directory && own_link == position && index != Self::ROOT,
            _ => true,
        };
        self.require(link.directory.get() == directory && is_in_its_place && is_legal_name(&name))?;
        Ok(Child { name, index, node })
    }

    fn link(&self, position: u32) -> io::Result<LinkRecord> {
        self.record(Section::Links, position)
    }

    /// Returns a node and the position of its first link.
    fn read_node(&self, index: u32) -> io::Result<(Node, u32)> {
        let record: NodeRecord = self.record(Section::Nodes, index)?;
        Ok((self.sound(record.decode(&self.contents.header))?, record.link.get()))
    }

    fn record<T: FromBytes + IntoBytes>(&self, section: Section, number: u32) -> io::Result<T> {
        self.require(number < self.contents.header.count(section))?;
        let mut record = T::new_zeroed();
        self.read(section, u64::from(number) * size_of::<T>() as u64, record.as_mut_bytes())?;
        Ok(record)
    }

    fn read(&self, section: Section, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let Contents { offsets, pages, damaged, .. } = &*self.contents;
        let result = pages.read(offsets[section as usize] + offset, buffer, self.waiting);
        if let Err(error) = &result {
            if error.kind() == io::ErrorKind::WouldBlock {
                self.would_have_waited.store(true, Ordering::Relaxed);
            } else if error.kind() != io::ErrorKind::OutOfMemory {
                damaged.store(true, Ordering::Relaxed);
            }
        }
        result
    }

    /// Takes `None` to mean that the table is damaged.
    fn sound<T>(&self, value: Option<T>) -> io::Result<T> {
        value.ok_or_else(|| {
            self.contents.damaged.store(true, Ordering::Relaxed);
            invalid("is not a sound tree")
        })
    }

    fn require(&self, condition: bool) -> io::Result<()> {
        self.sound(condition.then_some(()))
    }
}

/// The first of `numbers` that is not before what is sought, by binary search.
fn partition_point(mut numbers: Range<u32>, is_before: impl Fn(u32) -> Result<bool>) -> Result<u32> {
    while !numbers.is_empty() {
        let middle = numbers.start.midpoint(numbers.end);
        if is_before(middle)? {
            numbers.start = middle + 1;
        } else {
            numbers.end = middle;
        }
    }
    Ok(numbers.start)
}
