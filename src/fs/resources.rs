//! `files/` and `archives/`.
//!
//! Nothing in a resource ever changes, so the kernel may keep names, attributes and content for good. Archives answer
//! `open` and `opendir` with ENOSYS, after which the kernel serves warm work without asking at all.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FileAttr, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig, LockOwner, OpenAccMode,
    OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyStatfs, ReplyXattr, Request,
};
use tokio::runtime::Handle;

use super::layout::Inode;
use super::view::{BLOCK_BYTES, Listed, View};
use super::waiting::answer;
use super::{Area, Opens, attributes, errno, session};
use crate::archive::Tree;
use crate::cache::Cache;

const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Namespaces come and go without the kernel being told.
const UPPER_LIFETIME: Duration = Duration::from_secs(5);

pub struct Resources {
    view: Arc<View>,
    runtime: Handle,
    /// Present for `files/`.
    opens: Option<Arc<Opens>>,
    passthrough: bool,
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
                if opens.reply(inode, whole.filter(|_| passthrough), reply, |fault| resource.note_refused_open(&fault))
                {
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
