//! What the inodes under `files/` and `archives/` are: their attributes, children and bytes.
//!
//! Every answer is worked out from the inode number and the cache, so there is no table of inodes to keep or to hand
//! over to the next server.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{Errno, FileAttr, FileType, INodeNo};
use parking_lot::Mutex;

use super::Area;
use super::layout::{Inode, id_directory_inode, member_inode, namespace_inode};
use super::listings::{ALLOWANCE, ListingAccount};
use crate::archive::{Body, Child, Node, Time, Tree};
use crate::cache::{Cache, Directory, Resource, directory_inode};
use crate::error::Fault;

pub const BLOCK_BYTES: u32 = 4096;

pub struct View {
    pub area: Area,
    pub mount: PathBuf,
    pub cache: Arc<Cache>,
    pub shared: bool,
    pub owner: (u32, u32),
    pub started: SystemTime,
    /// For each large archive that has been listed, by its serial number.
    pub listings: Mutex<HashMap<u64, ListingAccount>>,
}

/// Why a request is answered with an error.
pub enum Denial {
    /// The error is the true answer, as for a name that is not there.
    Answer(Errno),
    /// The answer could not be found out.
    Failure(Fault),
}

impl From<Errno> for Denial {
    fn from(errno: Errno) -> Self {
        Self::Answer(errno)
    }
}

impl From<Fault> for Denial {
    fn from(fault: Fault) -> Self {
        Self::Failure(fault)
    }
}

/// What a name leads to.
pub struct Found {
    pub attr: FileAttr,
    /// Its bytes would be served although their checksum has not passed yet.
    pub unchecked: bool,
    /// How long the kernel may keep the name, if not for as long as its attributes.
    pub name_lifetime: Option<Duration>,
}

impl From<FileAttr> for Found {
    fn from(attr: FileAttr) -> Self {
        Self { attr, unchecked: false, name_lifetime: None }
    }
}

pub struct Listed {
    pub name: Vec<u8>,
    /// Where the listing goes on after this one.
    pub next: u64,
    pub found: Found,
    /// The kernel is not given its attributes; see [`super::listings`].
    pub is_bare: bool,
}

impl Listed {
    /// The child at `position` of its directory.
    fn at(position: u64, name: impl Into<Vec<u8>>, found: Found) -> Self {
        Self { name: name.into(), next: position + 3, found, is_bare: false }
    }
}

impl View {
    pub fn resource(&self, serial: u64) -> Result<Arc<Resource>, Errno> {
        self.cache.by_serial(serial).filter(|resource| Area::of(&resource.record) == self.area).ok_or(Errno::ESTALE)
    }

    /// The resource whose id names the directory `inode`, if it is such a directory.
    pub fn resource_named_by(&self, inode: INodeNo) -> Option<Arc<Resource>> {
        let Inode::IdDirectory { serial } = Inode::of(inode) else { return None };
        self.cache.by_serial(serial)
    }

    fn namespace(&self, inode: INodeNo) -> Result<Directory, Errno> {
        self.cache.with_directories(|directories| directories.get(inode.0).cloned()).ok_or(Errno::ENOENT)
    }

    /// The link count of one tells `find` and `du` that the number of subdirectories is unknown.
    fn directory(&self, ino: INodeNo, perm: u16, (uid, gid): (u32, u32), time: SystemTime) -> FileAttr {
        let (atime, mtime, ctime, crtime, kind) = (time, time, time, time, FileType::Directory);
        let (size, blocks, nlink, rdev, blksize, flags) = (0, 0, 1, 0, BLOCK_BYTES, 0);
        FileAttr { ino, size, blocks, atime, mtime, ctime, crtime, kind, perm, nlink, uid, gid, rdev, blksize, flags }
    }

    fn namespace_attr(&self, inode: INodeNo, directory: &Directory) -> FileAttr {
        let perm = match directory.owner {
            Some(_) => 0o700,
            // Users may enter, but not list, because the names tell who uses the node.
            None if self.shared && inode != INodeNo::ROOT => 0o711,
            None => 0o755,
        };
        self.directory(inode, perm, (directory.owner.unwrap_or(self.owner.0), self.owner.1), self.started)
    }

    fn id_directory_attr(&self, resource: &Resource) -> FileAttr {
        let record = &resource.record;
        let (perm, owner) = record.namespace.owner().map_or((0o755, self.owner), |uid| (0o700, (uid, record.gid)));
        let mtime = Time::from(record.version.mtime.unwrap_or(record.created)).system();
        self.directory(id_directory_inode(record.serial), perm, owner, mtime.unwrap_or(self.started))
    }

    /// The attributes of the resource itself. They need no fetch, even for an archive.
    fn root_attr(&self, resource: &Resource) -> FileAttr {
        let attr =
            FileAttr { ino: member_inode(resource.record.serial, Tree::ROOT), ..self.id_directory_attr(resource) };
        if resource.record.is_tree() { attr } else { leaf(attr, FileType::RegularFile, resource.record.size) }
    }

    pub async fn attr(&self, inode: INodeNo) -> Result<Found, Denial> {
        match Inode::of(inode) {
            Inode::Namespace => Ok(self.namespace_attr(inode, &self.namespace(inode)?).into()),
            Inode::IdDirectory { serial } => Ok(self.id_directory_attr(&*self.resource(serial)?).into()),
            Inode::Member { serial, node: Tree::ROOT } => Ok(self.root_attr(&*self.resource(serial)?).into()),
            Inode::Member { serial, node } => {
                let resource = self.resource(serial)?;
                let root = self.root_attr(&resource);
                query(&resource, node, move |it, tree| member(it, tree, root, node, &tree.node(node)?)).await
            }
        }
    }

    pub async fn lookup(&self, parent: INodeNo, name: &[u8]) -> Result<Found, Denial> {
        match Inode::of(parent) {
            Inode::Namespace => {
                let resource = std::str::from_utf8(name).ok().and_then(|id| self.cache.by_id(id));
                let here = |resource: &Arc<Resource>| {
                    Area::of(&resource.record) == self.area && namespace_inode(&resource.record.namespace) == parent
                };
                if let Some(resource) = resource.filter(here) {
                    return Ok(self.id_directory_attr(&resource).into());
                }
                let inode = INodeNo(directory_inode(&self.namespace(parent)?.path.join(OsStr::from_bytes(name))));
                Ok(self.namespace_attr(inode, &self.namespace(inode)?).into())
            }
            Inode::IdDirectory { serial } => {
                let resource = self.resource(serial)?;
                let found = (resource.record.name().as_bytes() == name).then(|| self.root_attr(&resource));
                Ok(found.ok_or(Errno::ENOENT)?.into())
            }
            Inode::Member { serial, node } => {
                let resource = self.resource(serial)?;
                let (name, root) = (name.to_vec(), self.root_attr(&resource));
                let find = move |resource: &Resource, tree: &Tree| match tree.lookup(node, &name)? {
                    Some((index, child)) => member(resource, tree, root, index, &child),
                    // Inode zero is an absence that the kernel remembers.
                    None => Ok(FileAttr { ino: INodeNo(0), ..root }.into()),
                };
                let found = query(&resource, node, find).await?;
                Ok(Found { name_lifetime: resource.name_lifetime(node), ..found })
            }
        }
    }

    /// Returns up to `count` children of a directory from `offset` on, after `.` and `..`, which end at 1 and 2.
    pub async fn list(&self, inode: INodeNo, offset: u64, count: usize) -> Result<Vec<Listed>, Denial> {
        let (own, first) = (self.attr(inode).await?.attr, offset.saturating_sub(2));
        let (parent, mut children) = match Inode::of(inode) {
            Inode::Namespace => self.list_namespace(inode, first, count)?,
            Inode::IdDirectory { serial } => {
                let resource = self.resource(serial)?;
                let only =
                    (first == 0).then(|| Listed::at(0, resource.record.name(), self.root_attr(&resource).into()));
                (namespace_inode(&resource.record.namespace), only.into_iter().collect())
            }
            Inode::Member { serial, node } => self.list_members(&self.resource(serial)?, node, first, count).await?,
        };
        let dot = |name, next, ino| Listed { next, ..Listed::at(0, name, FileAttr { ino, ..own }.into()) };
        let dots = [dot(".", 1, inode), dot("..", 2, parent)];
        children.splice(..0, dots.into_iter().skip(offset.min(2) as usize));
        Ok(children)
    }

    /// Returns the directory's parent and its children. A child's position is a number that it keeps for good, so a
    /// listing skips nothing when others come or go in the middle of it.
    fn list_namespace(&self, inode: INodeNo, first: u64, count: usize) -> Result<(INodeNo, Vec<Listed>), Errno> {
        let directory = self.namespace(inode)?;
        let children = if let Some(namespace) = &directory.namespace {
            let here = |resource: &Resource| Area::of(&resource.record) == self.area;
            let resources = self.cache.resources_in(namespace, first, count, here).into_iter();
            resources
                .map(|it| Listed::at(it.record.serial, it.record.id.as_bytes(), self.id_directory_attr(&it).into()))
                .collect()
        } else {
            let list = |(child, directory): (u64, &Directory)| {
                let name = directory.path.file_name().unwrap_or_default();
                Listed::at(child, name.as_bytes(), self.namespace_attr(INodeNo(child), directory).into())
            };
            self.cache.with_directories(|all| all.children(inode.0, first).take(count).map(list).collect())
        };
        Ok((INodeNo(directory.parent), children))
    }

    /// Returns the parent and the children of a directory in an archive.
    async fn list_members(
        &self,
        resource: &Arc<Resource>,
        node: u32,
        first: u64,
        count: usize,
    ) -> Result<(INodeNo, Vec<Listed>), Denial> {
        let (serial, root) = (resource.record.serial, self.root_attr(resource));
        let name_lifetime = resource.name_lifetime(node);
        let read = move |resource: &Resource, tree: &Tree| {
            let children = tree.children(node, first as usize).take(count);
            // Entries are large, so the list is never moved. It has room for `.` and `..` too.
            let mut listing = Vec::with_capacity(children.size_hint().0 + 2);
            for (position, child) in (first..).zip(children) {
                let Child { name, index, node } = child?;
                let found = Found { name_lifetime, ..member(resource, tree, root, index, &node)? };
                listing.push(Listed::at(position, name, found));
            }
            Ok((tree.node(node)?, listing, tree.node_count()))
        };
        let (directory, mut children, members) = query(resource, node, read).await?;
        let Body::Directory { parent, children: all } = directory.body else { return Err(Errno::ENOTDIR.into()) };
        if members > ALLOWANCE && self.lists_bare(serial, node, all.len(), children.len()) {
            // Even `find` looks each directory up.
            children.iter_mut().for_each(|child| child.is_bare = child.found.attr.kind != FileType::Directory);
        }
        let parent = if node == Tree::ROOT { id_directory_inode(serial) } else { member_inode(serial, parent) };
        Ok((parent, children))
    }

    fn lists_bare(&self, serial: u64, directory: u32, size: usize, entries: usize) -> bool {
        let mut listings = self.listings.lock();
        if !listings.contains_key(&serial) {
            // Nothing tells the view of an eviction, so a new account is the occasion to drop the old ones.
            listings.retain(|serial, _| self.cache.by_serial(*serial).is_some());
        }
        listings.entry(serial).or_default().lists_bare(directory, size, entries)
    }

    /// Notes that a lookup found `attr`, and returns the directories whose listings the kernel should now forget.
    pub fn note_lookup(&self, attr: &FileAttr) -> Vec<INodeNo> {
        let serial = Inode::of(attr.ino).serial().filter(|_| attr.kind != FileType::Directory);
        let Some(serial) = serial else { return Vec::new() };
        let directories = self.listings.lock().get_mut(&serial).map(ListingAccount::note_lookup);
        directories.into_iter().flatten().map(|directory| member_inode(serial, directory)).collect()
    }

    pub async fn read(&self, inode: INodeNo, range: std::ops::Range<u64>) -> Result<Vec<u8>, Denial> {
        let Inode::Member { serial, node } = Inode::of(inode) else { return Err(Errno::EISDIR.into()) };
        let resource = self.resource(serial)?;
        let bytes = if resource.record.is_tree() {
            if range.start == 0 {
                if let Some(account) = self.listings.lock().get_mut(&serial) {
                    account.note_read();
                }
                resource.warm_around(node, &self.mount);
            }
            resource.read_member(node, range).await
        } else {
            resource.read(range).await
        };
        Ok(bytes?)
    }
}

/// A member has the owner and the permissions of its resource's `root`, and its time too if the archive gives none.
fn member_attr(resource: &Resource, root: FileAttr, index: u32, node: &Node) -> FileAttr {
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

fn member(resource: &Resource, tree: &Tree, root: FileAttr, index: u32, node: &Node) -> Result<Found, Fault> {
    Ok(Found { unchecked: resource.is_unchecked(tree, node)?, ..member_attr(resource, root, index, node).into() })
}

/// Asks the member table of `resource` about `node`. A table that turns out to be damaged is made again, once.
async fn query<T: Send + 'static>(
    resource: &Arc<Resource>,
    node: u32,
    question: impl Fn(&Resource, &Tree) -> Result<T, Fault> + Clone + Send + 'static,
) -> Result<T, Denial> {
    let mut is_last_try = false;
    loop {
        let tree = resource.tree().await?;
        if node as usize >= tree.node_count() {
            return Err(Errno::ESTALE.into());
        }
        let (resource, question) = (resource.clone(), question.clone());
        match tree.query(move |tree| question(&resource, tree)).await {
            Err(_) if tree.is_damaged() && !is_last_try => is_last_try = true,
            answer => return Ok(answer?),
        }
    }
}

/// Every file may be read and run by those who may enter its directory, and written by nobody.
fn leaf(directory: FileAttr, kind: FileType, size: u64) -> FileAttr {
    FileAttr { kind, size, blocks: size.div_ceil(512), perm: directory.perm & 0o555, ..directory }
}
