//! `files/` and `archives/`.
//!
//! Nothing in a resource ever changes, so the kernel may keep names, attributes and content for good. Archives answer
//! `open` and `opendir` with ENOSYS, after which the kernel serves warm work without asking at all.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig, LockOwner,
    OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyStatfs, ReplyXattr, Request,
};
use tokio::runtime::Handle;

use super::layout::{Inode, Upper, holder_inode, member_inode, namespace_inode, upper_directories};
use super::waiting::answer;
use super::{Area, Opens, attributes, errno, session};
use crate::archive::{Body, Node, Time, Tree};
use crate::cache::{Cache, Resource};

const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Namespaces come and go without the kernel being told.
const UPPER_LIFETIME: Duration = Duration::from_secs(5);
/// More than fit in one reply of the usual size.
const LISTING_BATCH: usize = 1024;
const BLOCK_BYTES: u32 = 4096;

pub struct Resources {
    view: Arc<View>,
    runtime: Handle,
    /// Present for `files/`.
    opens: Option<Arc<Opens>>,
    passthrough: bool,
}

struct View {
    area: Area,
    mount: PathBuf,
    cache: Arc<Cache>,
    shared: bool,
    owner: (u32, u32),
    started: SystemTime,
}

struct Listed {
    name: Vec<u8>,
    /// Where the listing goes on after this one.
    next: u64,
    attr: FileAttr,
}

impl Resources {
    pub fn new(
        area: Area,
        mount: PathBuf,
        cache: Arc<Cache>,
        shared: bool,
        opens: Option<Opens>,
        passthrough: bool,
    ) -> Self {
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let view = Arc::new(View { area, mount, cache, shared, owner, started: SystemTime::now() });
        Self { view, runtime: Handle::current(), opens: opens.map(Arc::new), passthrough }
    }
}

fn lifetime(attr: &FileAttr) -> &'static Duration {
    if attr.ino.0 != 0 && Inode::of(attr.ino) == Inode::Upper { &UPPER_LIFETIME } else { &FOREVER }
}

impl View {
    fn resource(&self, serial: u64) -> Result<Arc<Resource>, Errno> {
        self.cache.by_serial(serial).filter(|resource| Area::of(&resource.record) == self.area).ok_or(Errno::ESTALE)
    }

    fn count_references(&self, inode: INodeNo, change: i64) {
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

    async fn attr(&self, inode: INodeNo) -> Result<FileAttr, Errno> {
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

    async fn lookup(&self, parent: INodeNo, name: &[u8]) -> Result<FileAttr, Errno> {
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
    async fn list(&self, inode: INodeNo, offset: u64) -> Result<Vec<Listed>, Errno> {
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

    async fn read(&self, inode: INodeNo, range: std::ops::Range<u64>) -> Result<Vec<u8>, Errno> {
        let Inode::Member { serial, node } = Inode::of(inode) else { return Err(Errno::EISDIR) };
        let resource = self.resource(serial)?;
        let bytes = if resource.record.is_tree() {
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

impl Resources {
    fn send_bytes(&self, request: &Request, inode: INodeNo, range: std::ops::Range<u64>, reply: ReplyData) {
        let view = self.view.clone();
        answer(&self.runtime, request.pid(), async move { view.read(inode, range).await }, |result| match result {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        });
    }
}

impl Filesystem for Resources {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        session::negotiate(self.view.area, config);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (view, name) = (self.view.clone(), name.as_bytes().to_vec());
        let work = async move { view.lookup(parent, &name).await.inspect(|attr| view.count_references(attr.ino, 1)) };
        answer(&self.runtime, request.pid(), work, |result| match result {
            Ok(attr) => reply.entry(lifetime(&attr), &attr, Generation(0)),
            Err(errno) => reply.error(errno),
        });
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.view.count_references(inode, -(lookups as i64));
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let view = self.view.clone();
        answer(&self.runtime, request.pid(), async move { view.attr(inode).await }, |result| match result {
            Ok(attr) => reply.attr(lifetime(&attr), &attr),
            Err(errno) => reply.error(errno),
        });
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        self.send_bytes(request, inode, 0..libc::PATH_MAX as u64, reply);
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(opens) = self.opens.clone() else { return reply.error(Errno::ENOSYS) };
        if flags.acc_mode() != OpenAccMode::O_RDONLY {
            return reply.error(Errno::EROFS);
        }
        let (view, passthrough) = (self.view.clone(), self.passthrough);
        let work = async move {
            let resource = view.resource(Inode::of(inode).serial().ok_or(Errno::EISDIR)?)?;
            Ok((resource.open().await.map_err(|fault| errno(&fault))?, resource))
        };
        answer(&self.runtime, request.pid(), work, move |result| match result {
            Ok((whole, resource)) => {
                if opens.reply(inode, whole.filter(|_| passthrough), reply) {
                    resource.forget_read_failures();
                }
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.send_bytes(request, inode, offset..offset.saturating_add(size.into()), reply);
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        reply.ok();
        self.opens.iter().for_each(|opens| opens.release(inode));
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.view.area {
            Area::Archives => reply.error(Errno::ENOSYS),
            _ => reply.opened(FileHandle(0), FopenFlags::empty()),
        }
    }

    fn readdir(&self, request: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let view = self.view.clone();
        answer(&self.runtime, request.pid(), async move { view.list(inode, offset).await }, |result| match result {
            Ok(listing) => {
                let _ = listing
                    .iter()
                    .find(|it| reply.add(it.attr.ino, it.next, it.attr.kind, OsStr::from_bytes(&it.name)));
                reply.ok();
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let (view, counter) = (self.view.clone(), self.view.clone());
        answer(
            &self.runtime,
            request.pid(),
            async move { view.list(inode, offset).await },
            move |result| match result {
                Ok(listing) => {
                    for Listed { name, next, attr } in &listing {
                        if reply.add(*next, OsStr::from_bytes(name), lifetime(attr), attr, Generation(0)) {
                            break;
                        } else if *next > 2 {
                            counter.count_references(attr.ino, 1);
                        }
                    }
                    reply.ok();
                }
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn getxattr(&self, request: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let resource = Inode::of(inode).serial().ok_or(attributes::UNSUPPORTED).and_then(|it| self.view.resource(it));
        attributes::send(
            resource.and_then(|resource| attributes::get(&resource, &self.view.mount, request.uid(), name)),
            room,
            reply,
        );
    }

    /// Members list none, so that `ls -l` stops asking and copies of them carry none.
    fn listxattr(&self, request: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        let resource = match Inode::of(inode) {
            Inode::Member { serial, node: Tree::ROOT } => self.view.resource(serial),
            _ => Err(attributes::UNSUPPORTED),
        };
        attributes::send(
            resource.map(|resource| attributes::list(&resource, &self.view.mount, request.uid())),
            room,
            reply,
        );
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let cache = &self.view.cache;
        let blocks = |bytes: u64| bytes / u64::from(BLOCK_BYTES);
        let (total, used) = (blocks(cache.config.target_size.0.max(cache.bytes())), blocks(cache.bytes()));
        let free = total.saturating_sub(used);
        reply.statfs(total, free, free, cache.count() as u64, 0, BLOCK_BYTES, 255, BLOCK_BYTES);
    }
}
