//! Turns members, in archive order, into the tree that extracting them would leave.
//!
//! As with `tar`, a later member replaces an earlier one of its name, missing directories are implied, and a path
//! follows the symlinks that came before it. A member that would land outside the root is refused.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::table::Link;
use super::{Body, Data, Extent, MAX_UNPACKED_BYTES, Node, Store, Table, Time, Tree, refused_member};
use crate::error::Result;

const MAX_NAME_BYTES: usize = 255;
pub(super) const MAX_PATH_BYTES: usize = 4095;
const MAX_SYMLINK_HOPS: usize = 40;
/// A device's name leads to this number, which no node has, until [`Builder::finish`] drops the name.
const DEVICE: u32 = u32::MAX;

pub enum Member<'a> {
    Directory,
    File {
        size: u64,
        data: Data,
    },
    Sparse {
        size: u64,
        store: Store,
        extents: Box<[Extent]>,
    },
    Symlink(&'a [u8]),
    /// A zip keeps a symlink's target as the member's content.
    ZippedSymlink {
        size: u64,
        data: Data,
    },
    HardLink(&'a [u8]),
    Fifo,
    /// A device is left out of the tree, but it still replaces an earlier member, and takes its hard links with it.
    Device,
}

pub struct Builder {
    pub(super) table: Table,
    /// The names in archive order. Until they are sorted at the end, a directory's `children` only count them.
    links: Vec<Link>,
    /// Positions in `links`, by directory and name.
    positions: HashTable<Position>,
    hasher: DefaultHashBuilder,
    /// Members mostly follow their siblings, so the last parent is remembered.
    last_parent: Option<(Vec<u8>, u32)>,
}

/// The hash is kept, since finding a name in the lists costs two misses of the processor's cache.
struct Position {
    at: u32,
    hash: u32,
}

/// The table takes its slot from the low bits of a hash, and its tag from the high ones.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Default for Builder {
    fn default() -> Self {
        let table = Table { nodes: vec![directory(Tree::ROOT, None)], ..Table::default() };
        Self {
            table,
            links: Vec::new(),
            positions: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            last_parent: None,
        }
    }
}

pub(super) fn directory(parent: u32, mtime: Option<Time>) -> Node {
    Node { mtime, size: 0, link_count: 2, body: Body::Directory { parent, children: 0..0 } }
}

fn parts(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !part.is_empty() && *part != b".")
}

impl Builder {
    pub fn add(&mut self, path: &[u8], mtime: Option<Time>, member: Member<'_>) -> Result<()> {
        let Some((parent, name)) = self.locate(path)? else {
            return match member {
                Member::Directory => {
                    self.table.nodes[Tree::ROOT as usize].mtime = mtime;
                    Ok(())
                }
                _ => Err(refused_member(path, "has no name")),
            };
        };
        let position = self.position(parent, name);
        if let Some(existing) = position.map(|at| self.links[at].node).filter(|node| self.is_directory(*node)) {
            if matches!(member, Member::Directory) {
                self.table.nodes[existing as usize].mtime = mtime;
                return Ok(());
            }
            if matches!(&self.table.nodes[existing as usize].body, Body::Directory { children, .. } if children.end > 0)
            {
                return Err(refused_member(path, "would replace a directory that is not empty"));
            }
        }
        let leaf = |size, body| Node { mtime, size, link_count: 0, body };
        let node = match member {
            Member::Directory => self.push(directory(parent, mtime))?,
            Member::File { size, .. } | Member::Sparse { size, .. } if size > MAX_UNPACKED_BYTES => {
                return Err(refused_member(path, "is larger than the limit of 1 TiB"));
            }
            Member::File { size, data } => self.push(leaf(size, Body::File(data)))?,
            Member::Sparse { size, store, extents } => {
                let data = Data::Sparse(store, self.table.add_extents(&extents)?);
                self.push(leaf(size, Body::File(data)))?
            }
            Member::Symlink(target) => {
                check_target(path, target.len() as u64)?;
                let data = Data::Text(self.table.intern(target)?);
                self.push(leaf(target.len() as u64, Body::Symlink(data)))?
            }
            Member::ZippedSymlink { size, data } => {
                check_target(path, size)?;
                self.push(leaf(size, Body::Symlink(data)))?
            }
            Member::HardLink(target) => self.linked(path, target)?,
            Member::Fifo => self.push(leaf(0, Body::Fifo))?,
            Member::Device => DEVICE,
        };
        match position {
            Some(at) => (self.links[at].node, self.last_parent) = (node, None),
            None => self.link(parent, name, node)?,
        }
        self.check_count()
    }

    /// Makes room for all the members at once, so that nothing is copied as the lists grow.
    pub(super) fn expect(&mut self, members: usize) {
        debug_assert!(self.links.is_empty());
        self.positions = HashTable::with_capacity(members);
        self.links.reserve(members);
        self.table.nodes.reserve(members);
        self.table.spans.reserve(members);
    }

    fn position(&self, parent: u32, name: &[u8]) -> Option<usize> {
        let hash = self.hash(parent, name);
        let is_it = |link: &Link| link.directory == parent && self.table.text(&link.name) == name;
        let found = self.positions.find(widen(hash), |it| it.hash == hash && is_it(&self.links[it.at as usize]));
        found.map(|it| it.at as usize)
    }

    fn hash(&self, parent: u32, name: &[u8]) -> u32 {
        self.hasher.hash_one((parent, name)) as u32
    }

    fn child(&self, parent: u32, name: &[u8]) -> Option<u32> {
        self.position(parent, name).map(|at| self.links[at].node)
    }

    fn link(&mut self, parent: u32, name: &[u8], node: u32) -> Result<()> {
        let position = Position { at: self.links.len() as u32, hash: self.hash(parent, name) };
        let Self { table, links, positions, .. } = self;
        links.push(Link { directory: parent, name: table.intern(name)?, node });
        if let Body::Directory { children, .. } = &mut table.nodes[parent as usize].body {
            children.end += 1;
        }
        positions.insert_unique(widen(position.hash), position, |it| widen(it.hash));
        Ok(())
    }

    fn linked(&mut self, path: &[u8], target: &[u8]) -> Result<u32> {
        let shown = String::from_utf8_lossy(target);
        let place = self.locate(target).map_err(|_| refused_member(path, format!("links to `{shown}`, outside")))?;
        let node = place.and_then(|(parent, name)| self.child(parent, name));
        node.filter(|node| !self.is_directory(*node))
            .ok_or_else(|| refused_member(path, format!("is a hard link to `{shown}`, which is no earlier file")))
    }

    /// The directory that holds `path`, made if need be, and the name in it. `None` is the root itself.
    fn locate<'a>(&mut self, path: &'a [u8]) -> Result<Option<(u32, &'a [u8])>> {
        let (parent, name) = path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1));
        if let Some((_, node)) = self.last_parent.as_ref().filter(|(last, _)| last == parent)
            && is_legal_name(name)
            && path.len() <= MAX_PATH_BYTES
        {
            return Ok(Some((*node, name)));
        }
        if parts(path).any(|part| part == b"..") {
            return Err(refused_member(path, "would leave the archive's root"));
        }
        if path.len() > MAX_PATH_BYTES {
            return Err(refused_member(&path[..64], format!("starts a path longer than {MAX_PATH_BYTES} bytes")));
        }
        if parts(path).any(|part| part.len() > MAX_NAME_BYTES) || path.contains(&0) {
            return Err(refused_member(path, "has a name that Linux does not allow"));
        }
        let Some(name) = parts(path).next_back() else { return Ok(None) };
        let prefix = &path[..name.as_ptr() as usize - path.as_ptr() as usize];
        let parent = self.make_directories(path, prefix)?;
        self.last_parent = Some((prefix.to_vec(), parent));
        Ok(Some((parent, name)))
    }

    /// Follows symlinks that earlier members made, as long as they stay inside the root.
    fn make_directories(&mut self, path: &[u8], prefix: &[u8]) -> Result<u32> {
        let escapes = || refused_member(path, "would leave the archive's root through a symlink");
        let mut remaining: VecDeque<Vec<u8>> = parts(prefix).map(<[u8]>::to_vec).collect();
        let (mut current, mut hops) = (Tree::ROOT, 0);
        while let Some(part) = remaining.pop_front() {
            if part == b".." {
                current = match self.table.nodes[current as usize].body {
                    Body::Directory { parent, .. } if current != Tree::ROOT => parent,
                    _ => return Err(escapes()),
                };
                continue;
            }
            let Some(child) = self.child(current, &part) else {
                let child = self.push(directory(current, None))?;
                self.link(current, &part, child)?;
                current = child;
                continue;
            };
            match self.table.node(child).map(|node| &node.body) {
                Some(Body::Directory { .. }) => current = child,
                Some(Body::Symlink(Data::Text(target))) if hops < MAX_SYMLINK_HOPS => {
                    let target = self.table.text(target);
                    if target.starts_with(b"/") {
                        return Err(escapes());
                    }
                    parts(target).rev().for_each(|part| remaining.push_front(part.to_vec()));
                    hops += 1;
                }
                Some(Body::Symlink(_)) => {
                    return Err(refused_member(path, "lies behind a symlink that cannot be followed"));
                }
                _ => return Err(refused_member(path, "lies under a member that is not a directory")),
            }
        }
        Ok(current)
    }

    fn is_directory(&self, node: u32) -> bool {
        self.table.node(node).is_some_and(Node::is_directory)
    }

    fn check_count(&self) -> Result<()> {
        if self.table.nodes.len().max(self.links.len()) >= Tree::MAX_NODES {
            return Err(super::too_many_members());
        }
        Ok(())
    }

    fn push(&mut self, node: Node) -> Result<u32> {
        self.check_count()?;
        self.table.nodes.push(node);
        Ok(self.table.nodes.len() as u32 - 1)
    }

    pub fn finish(self) -> Table {
        let (Self { mut table, mut links, positions, .. }, mut end) = (self, 0);
        drop(positions);
        for Link { directory: parent, .. } in links.extract_if(.., |link| link.node == DEVICE) {
            if let Body::Directory { children, .. } = &mut table.nodes[parent as usize].body {
                children.end -= 1;
            }
        }
        for node in &mut table.nodes {
            if let Body::Directory { children, .. } = &mut node.body {
                (*children, end) = (end..end, end + children.end);
            }
        }
        let mut placed = vec![Link::default(); links.len()];
        for link in links {
            let parent = link.directory;
            table.count_link(parent, link.node);
            if let Body::Directory { children, .. } = &mut table.nodes[parent as usize].body {
                placed[children.end as usize] = link;
                children.end += 1;
            }
        }
        for node in &table.nodes {
            if let Body::Directory { children, .. } = &node.body {
                let siblings = &mut placed[children.start as usize..children.end as usize];
                siblings.sort_unstable_by(|left, right| table.text(&left.name).cmp(table.text(&right.name)));
            }
        }
        Table { links: placed, ..table }
    }
}

pub(super) fn is_legal_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME_BYTES
        && !name.iter().any(|byte| b"/\0".contains(byte))
}

pub(super) fn check_target(path: &[u8], length: u64) -> Result<()> {
    if length == 0 || length > MAX_PATH_BYTES as u64 {
        return Err(refused_member(path, "is a symlink whose target is empty or too long"));
    }
    Ok(())
}
