//! What the inodes under `files/` and `archives/` are: their attributes, children and bytes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use fuser::{Errno, FileAttr, FileType, INodeNo};

use super::layout::{Inode, Upper, holder_inode, member_inode, namespace_inode, upper_directories};
use super::{Area, errno};
use crate::archive::{Body, Node, Time, Tree};
use crate::cache::{Cache, Resource};

/// More than fit in one reply of the usual size.
const LISTING_BATCH: usize = 1024;
pub const BLOCK_BYTES: u32 = 4096;

pub struct View {
    pub area: Area,
    pub mount: PathBuf,
    pub cache: Arc<Cache>,
    pub shared: bool,
    pub owner: (u32, u32),
    pub started: SystemTime,
}

pub struct Listed {
    pub name: Vec<u8>,
    /// Where the listing goes on after this one.
    pub next: u64,
    pub attr: FileAttr,
}

impl View {
    pub fn resource(&self, serial: u64) -> Result<Arc<Resource>, Errno> {
        self.cache.by_serial(serial).filter(|resource| Area::of(&resource.record) == self.area).ok_or(Errno::ESTALE)
    }

    pub fn count_references(&self, inode: INodeNo, change: i64) {
        if let Some(resource) = Inode::of(inode).serial().and_then(|serial| self.cache.by_serial(serial)) {
            resource.kernel_references.fetch_add(change, Ordering::Relaxed);
        }
    }

    /// One link tells `find` and `du` that the number of subdirectories is unknown.
    fn directory(&self, ino: INodeNo, perm: u16, (uid, gid): (u32, u32), time: SystemTime) -> FileAttr {
        let (atime, mtime, ctime, crtime, kind) = (time, time, time, time, FileType::Directory);
        let (size, blocks, nlink, rdev, blksize, flags) = (0, 0, 1, 0, BLOCK_BYTES, 0);
        FileAttr { ino, size, blocks, atime, mtime, ctime, crtime, kind, perm, nlink, uid, gid, rdev, blksize, flags }
    }

    fn upper_attr(&self, inode: INodeNo, upper: &Upper) -> FileAttr {
        let perm = match upper.owner {
            Some(_) => 0o700,
            // Who uses what is not for others to list.
            None if self.shared && inode != INodeNo::ROOT => 0o711,
            None => 0o755,
        };
        self.directory(inode, perm, (upper.owner.unwrap_or(self.owner.0), self.owner.1), self.started)
    }

    fn holder_attr(&self, resource: &Resource) -> FileAttr {
        let record = &resource.record;
        let (perm, owner) = record.namespace.owner().map_or((0o755, self.owner), |uid| (0o700, (uid, record.gid)));
        let mtime = Time::from(record.version.mtime.unwrap_or(record.created)).system();
        self.directory(holder_inode(record.serial), perm, owner, mtime.unwrap_or(self.started))
    }

    /// Needs no fetch, even for an archive.
    fn root_attr(&self, resource: &Resource) -> FileAttr {
        let attr = FileAttr { ino: member_inode(resource.record.serial, Tree::ROOT), ..self.holder_attr(resource) };
        if resource.record.is_tree() { attr } else { leaf(attr, FileType::RegularFile, resource.record.size) }
    }

    fn member_attr(&self, resource: &Resource, index: u32, node: &Node) -> FileAttr {
        let root = self.root_attr(resource);
        if index == Tree::ROOT {
            return root;
        }
        let mtime = node.mtime.and_then(Time::system).unwrap_or(root.mtime);
        let ino = member_inode(resource.record.serial, index);
        let attr = FileAttr { ino, atime: mtime, mtime, ctime: mtime, nlink: node.link_count, ..root };
        match node.body {
            Body::Directory { .. } => attr,
            Body::File(_) => leaf(attr, FileType::RegularFile, node.size),
            Body::Symlink(_) => FileAttr { perm: 0o777, ..leaf(attr, FileType::Symlink, node.size) },
            Body::Fifo => leaf(attr, FileType::NamedPipe, 0),
        }
    }

    async fn tree(resource: &Resource) -> Result<Arc<Tree>, Errno> {
        resource.tree().await.map_err(|fault| errno(&fault))
    }

    pub async fn attr(&self, inode: INodeNo) -> Result<FileAttr, Errno> {
        match Inode::of(inode) {
            Inode::Upper => {
                let directories = upper_directories(self.cache.namespaces());
                directories.get(&inode).map(|upper| self.upper_attr(inode, upper)).ok_or(Errno::ENOENT)
            }
            Inode::Holder { serial } => Ok(self.holder_attr(&*self.resource(serial)?)),
            Inode::Member { serial, node: Tree::ROOT } => Ok(self.root_attr(&*self.resource(serial)?)),
            Inode::Member { serial, node } => {
                let resource = self.resource(serial)?;
                let tree = Self::tree(&resource).await?;
                Ok(self.member_attr(&resource, node, tree.node(node).ok_or(Errno::ESTALE)?))
            }
        }
    }

    pub async fn lookup(&self, parent: INodeNo, name: &[u8]) -> Result<FileAttr, Errno> {
        match Inode::of(parent) {
            Inode::Upper => {
                let resource = std::str::from_utf8(name).ok().and_then(|id| self.cache.by_id(id));
                let here = |resource: &Arc<Resource>| {
                    Area::of(&resource.record) == self.area && namespace_inode(&resource.record.namespace) == parent
                };
                if let Some(resource) = resource.filter(here) {
                    return Ok(self.holder_attr(&resource));
                }
                let directories = upper_directories(self.cache.namespaces());
                let found =
                    directories.iter().find(|(_, upper)| upper.parent == parent && upper.name.as_bytes() == name);
                found.map(|(inode, upper)| self.upper_attr(*inode, upper)).ok_or(Errno::ENOENT)
            }
            Inode::Holder { serial } => {
                let resource = self.resource(serial)?;
                (resource.record.name().as_bytes() == name).then(|| self.root_attr(&resource)).ok_or(Errno::ENOENT)
            }
            Inode::Member { serial, node } => {
                let resource = self.resource(serial)?;
                Ok(match Self::tree(&resource).await?.lookup(node, name) {
                    Some((index, child)) => self.member_attr(&resource, index, child),
                    // Inode zero is an absence that the kernel remembers.
                    None => FileAttr { ino: INodeNo(0), ..self.root_attr(&resource) },
                })
            }
        }
    }

    /// A batch of a listing. Positions 1 and 2 follow `.` and `..`.
    pub async fn list(&self, inode: INodeNo, offset: u64) -> Result<Vec<Listed>, Errno> {
        let (own, first) = (self.attr(inode).await?, offset.saturating_sub(2));
        let listed = |name: &[u8], position: u64, attr| Listed { name: name.to_vec(), next: position + 3, attr };
        let (parent, children): (INodeNo, Vec<Listed>) = match Inode::of(inode) {
            Inode::Upper => {
                let directories = upper_directories(self.cache.namespaces());
                let upper = directories.get(&inode).ok_or(Errno::ENOENT)?;
                let children = if let Some(namespace) = &upper.namespace {
                    let here = |resource: &Resource| Area::of(&resource.record) == self.area;
                    let resources = self.cache.resources_in(namespace, first, LISTING_BATCH, here).into_iter();
                    resources
                        .map(|it| listed(it.record.id.as_bytes(), it.record.serial, self.holder_attr(&it)))
                        .collect()
                } else {
                    let children =
                        directories.iter().filter(|(child, upper)| upper.parent == inode && **child != inode);
                    let rest = (0..).zip(children).skip(first as usize);
                    rest.map(|(at, (child, upper))| listed(upper.name.as_bytes(), at, self.upper_attr(*child, upper)))
                        .collect()
                };
                (upper.parent, children)
            }
            Inode::Holder { serial } => {
                let resource = self.resource(serial)?;
                let only =
                    (first == 0).then(|| listed(resource.record.name().as_bytes(), 0, self.root_attr(&resource)));
                (namespace_inode(&resource.record.namespace), only.into_iter().collect())
            }
            Inode::Member { serial, node } => {
                let resource = self.resource(serial)?;
                let tree = Self::tree(&resource).await?;
                let parent = match tree.node(node).map(|node| &node.body) {
                    Some(Body::Directory { .. }) if node == Tree::ROOT => holder_inode(serial),
                    Some(Body::Directory { parent, .. }) if tree.node(*parent).is_some() => {
                        member_inode(serial, *parent)
                    }
                    _ => return Err(Errno::ENOTDIR),
                };
                let rest = (first..).zip(tree.children(node, first as usize)).take(LISTING_BATCH / 4);
                (
                    parent,
                    rest.map(|(at, (name, index, child))| listed(name, at, self.member_attr(&resource, index, child)))
                        .collect(),
                )
            }
        };
        let dot = |name: &str, next, ino| Listed { name: name.into(), next, attr: FileAttr { ino, ..own } };
        Ok([dot(".", 1, inode), dot("..", 2, parent)]
            .into_iter()
            .skip(offset.min(2) as usize)
            .chain(children)
            .collect())
    }

    pub async fn read(&self, inode: INodeNo, range: std::ops::Range<u64>) -> Result<Vec<u8>, Errno> {
        let Inode::Member { serial, node } = Inode::of(inode) else { return Err(Errno::EISDIR) };
        let resource = self.resource(serial)?;
        let bytes = if resource.record.is_tree() {
            if range.start == 0 {
                resource.warm_around(node, &self.mount);
            }
            resource.read_member(node, range).await
        } else {
            resource.read(range).await
        };
        bytes.map_err(|fault| errno(&fault))
    }
}

/// Every file may be read and run by those who may enter its directory, and written by nobody.
fn leaf(directory: FileAttr, kind: FileType, size: u64) -> FileAttr {
    FileAttr { kind, size, blocks: size.div_ceil(512), perm: directory.perm & 0o555, ..directory }
}
