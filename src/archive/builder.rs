//! Turns members, in archive order, into the tree that extracting them would leave.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::tree::Link;
use super::{Body, Data, MAX_UNPACKED_BYTES, Node, Time, Tree, refused_member};
use crate::error::{Cause, Result};

const MAX_NAME_BYTES: usize = 255;
pub(super) const MAX_PATH_BYTES: usize = 4095;
const MAX_SYMLINK_HOPS: usize = 40;
const MAX_TEXT_BYTES: usize = 1 << 29;

pub enum Member<'a> {
    Directory,
    File {
        size: u64,
        data: Data,
    },
    Symlink(&'a [u8]),
    /// A zip keeps a symlink's target as the member's content.
    ZippedSymlink {
        size: u64,
        data: Data,
    },
    HardLink(&'a [u8]),
    Fifo,
}

pub struct Builder {
    pub(super) tree: Tree,
    /// By directory and name, which is also the order of the finished table.
    links: BTreeMap<(u32, Vec<u8>), u32>,
    /// Members mostly follow their siblings, so the last parent is remembered.
    last_parent: Option<(Vec<u8>, u32)>,
}

impl Default for Builder {
    fn default() -> Self {
        let tree = Tree { nodes: vec![directory(Tree::ROOT, None)], ..Tree::default() };
        Self { tree, links: BTreeMap::new(), last_parent: None }
    }
}

fn directory(parent: u32, mtime: Option<Time>) -> Node {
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
                    self.tree.nodes[Tree::ROOT as usize].mtime = mtime;
                    Ok(())
                }
                _ => Err(refused_member(path, "has no name")),
            };
        };
        let key = (parent, name.to_vec());
        let existing = self.links.get(&key).copied();
        if let Some(existing) = existing.filter(|node| self.is_directory(*node)) {
            if matches!(member, Member::Directory) {
                self.tree.nodes[existing as usize].mtime = mtime;
                return Ok(());
            }
            if self.links.range((existing, Vec::new())..).next().is_some_and(|((owner, _), _)| *owner == existing) {
                return Err(refused_member(path, "would replace a directory that is not empty"));
            }
        }
        let leaf = |size, body| Node { mtime, size, link_count: 0, body };
        let node = match member {
            Member::Directory => self.push(directory(parent, mtime))?,
            Member::File { size, .. } if size > MAX_UNPACKED_BYTES => {
                return Err(refused_member(path, "is larger than the limit of 1 TiB"));
            }
            Member::File { size, data } => self.push(leaf(size, Body::File(data)))?,
            Member::Symlink(target) => {
                check_target(path, target.len() as u64)?;
                let data = Data::Text(self.intern(target)?);
                self.push(leaf(target.len() as u64, Body::Symlink(data)))?
            }
            Member::ZippedSymlink { size, data } => {
                check_target(path, size)?;
                self.push(leaf(size, Body::Symlink(data)))?
            }
            Member::HardLink(target) => self.linked(path, target)?,
            Member::Fifo => self.push(leaf(0, Body::Fifo))?,
        };
        if existing.is_some() {
            self.last_parent = None;
        }
        self.links.insert(key, node);
        self.check_count()
    }

    fn linked(&mut self, path: &[u8], target: &[u8]) -> Result<u32> {
        let shown = String::from_utf8_lossy(target);
        let place = self.locate(target).map_err(|_| refused_member(path, format!("links to `{shown}`, outside")))?;
        let node = place.and_then(|(parent, name)| self.links.get(&(parent, name.to_vec())).copied());
        node.filter(|node| !self.is_directory(*node))
            .ok_or_else(|| refused_member(path, format!("is a hard link to `{shown}`, which is no earlier file")))
    }

    /// The directory that holds `path`, made if need be, and the name in it. `None` is the root itself.
    fn locate<'a>(&mut self, path: &'a [u8]) -> Result<Option<(u32, &'a [u8])>> {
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
        if let Some((_, parent)) = self.last_parent.as_ref().filter(|(last, _)| last == prefix) {
            return Ok(Some((*parent, name)));
        }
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
                current = match self.tree.nodes[current as usize].body {
                    Body::Directory { parent, .. } if current != Tree::ROOT => parent,
                    _ => return Err(escapes()),
                };
                continue;
            }
            let key = (current, part);
            let Some(&child) = self.links.get(&key) else {
                current = self.push(directory(current, None))?;
                self.links.insert(key, current);
                continue;
            };
            match &self.tree.nodes[child as usize].body {
                Body::Directory { .. } => current = child,
                Body::Symlink(Data::Text(target)) if hops < MAX_SYMLINK_HOPS => {
                    let target = self.tree.text(target);
                    if target.starts_with(b"/") {
                        return Err(escapes());
                    }
                    parts(target).rev().for_each(|part| remaining.push_front(part.to_vec()));
                    hops += 1;
                }
                Body::Symlink(_) => return Err(refused_member(path, "lies behind a symlink that cannot be followed")),
                _ => return Err(refused_member(path, "lies under a member that is not a directory")),
            }
        }
        Ok(current)
    }

    fn is_directory(&self, node: u32) -> bool {
        matches!(self.tree.nodes[node as usize].body, Body::Directory { .. })
    }

    fn check_count(&self) -> Result<()> {
        if self.tree.nodes.len().max(self.links.len()) >= Tree::MAX_NODES {
            return Err(super::too_many_members());
        }
        Ok(())
    }

    fn push(&mut self, node: Node) -> Result<u32> {
        self.check_count()?;
        self.tree.nodes.push(node);
        Ok(self.tree.nodes.len() as u32 - 1)
    }

    pub(super) fn intern(&mut self, text: &[u8]) -> Result<Range<u32>> {
        let start = self.tree.text.len();
        if start + text.len() > MAX_TEXT_BYTES {
            return Err(Cause::Damaged.fault("the archive's names take more than 512 MiB"));
        }
        self.tree.text.extend_from_slice(text);
        Ok(start as u32..self.tree.text.len() as u32)
    }

    pub fn finish(mut self) -> Result<Tree> {
        for ((parent, name), node) in std::mem::take(&mut self.links) {
            let (name, position) = (self.intern(&name)?, self.tree.links.len() as u32);
            self.tree.links.push(Link { name, node });
            let counted = if self.is_directory(node) { parent } else { node };
            self.tree.nodes[counted as usize].link_count += 1;
            if let Body::Directory { children, .. } = &mut self.tree.nodes[parent as usize].body {
                *children = if children.end == 0 { position } else { children.start }..position + 1;
            }
        }
        Ok(self.tree)
    }
}

fn check_target(path: &[u8], length: u64) -> Result<()> {
    if length == 0 || length > MAX_PATH_BYTES as u64 {
        return Err(refused_member(path, "is a symlink whose target is empty or too long"));
    }
    Ok(())
}
