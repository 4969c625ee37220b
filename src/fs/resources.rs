//! The FUSE operations of `files/` and `archives/`. The answers come from [`View`].
//!
//! Nothing in a resource ever changes, so the kernel may keep names, attributes and content for good. Archives answer
//! `open` and `opendir` with ENOSYS, after which the kernel serves warm work without asking at all.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig, LockOwner, OpenAccMode, OpenFlags,
    ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs,
    ReplyXattr, Request,
};
use tokio::runtime::Handle;

use super::layout::Inode;
use super::outcomes::{Call, is_one_page};
use super::view::{BLOCK_BYTES, Denial, Found, Listed, View};
use super::waiting::answer;
use super::{Area, Opens, Outcomes, attributes, session, unchecked};
use crate::archive::Tree;
use crate::cache::Cache;
use crate::container::{Action, Attempt, Reader};
use crate::error::Fault;

const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Namespaces come and go without the kernel being told.
const NAMESPACE_LIFETIME: Duration = Duration::from_secs(5);
/// The least that one entry takes in a reply to `readdir`, and to `readdirplus`.
const ENTRY_BYTES: usize = 32;
const ENTRY_PLUS_BYTES: usize = 160;
/// Bounds the time for which one listing keeps a thread, however large the reader's buffer is.
const MAX_LISTED: usize = 1024;

pub struct Resources {
    view: Arc<View>,
    runtime: Handle,
    outcomes: Arc<Outcomes>,
    /// Only `files/` has this, because `archives/` never sees an open.
    opens: Option<Arc<Opens>>,
    options: Options,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub shared: bool,
    pub passthrough: bool,
    pub can_skip_opendir: bool,
    /// Servers keep dying, perhaps of a request that each inherits from the last.
    pub refuse_resent: bool,
}

impl Resources {
    pub fn new(
        area: Area,
        mount: PathBuf,
        cache: Arc<Cache>,
        outcomes: Arc<Outcomes>,
        opens: Option<Opens>,
        options: Options,
    ) -> Self {
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let view = Arc::new(View {
            area,
            mount,
            cache,
            shared: options.shared,
            owner,
            started: SystemTime::now(),
            listings: Default::default(),
        });
        Self { view, runtime: Handle::current(), outcomes, opens: opens.map(Arc::new), options }
    }

    /// Does `work`, books its outcome with the reader's container, and then gives it to `reply`.
    fn serve<T: Send + 'static>(
        &self,
        request: &Request,
        call: Call,
        work: impl Future<Output = Result<T, Denial>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let (outcomes, area, thread) = (self.outcomes.clone(), self.view.area, call.reader.thread);
        let is_refused = self.options.refuse_resent && request.request_id().0 & session::RESENT != 0;
        let work = async move {
            let refusal = || Fault::other("the server kept crashing while it served this").hint("See the node's log");
            let result = if is_refused { Err(refusal().into()) } else { work.await };
            outcomes.settle(area, call, result).await
        };
        answer(&self.runtime, thread, work, reply);
    }

    fn send_bytes(&self, request: &Request, inode: INodeNo, range: Range<u64>, may_be_ahead: bool, reply: ReplyData) {
        let (view, call) =
            (self.view.clone(), Call { may_be_ahead, ..call(request, inode, Action::Read(range.clone())) });
        if self.outcomes.declines(&call) {
            return reply.error(Errno::EIO);
        }
        let outcomes = self.outcomes.clone();
        let work = async move {
            let bytes = view.read(inode, range).await?;
            unchecked::pass_gate(&view.cache, &outcomes, inode).await?;
            Ok(bytes)
        };
        self.serve(request, call, work, |result| match result {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        });
    }
}

fn call(request: &Request, inode: INodeNo, action: Action) -> Call {
    let reader = Reader { thread: request.pid() as i32, uid: request.uid() };
    Call { reader, attempt: Attempt { inode: inode.0, action }, may_be_ahead: false }
}

/// How long the kernel may keep attributes.
fn lifetime(found: &Found) -> &'static Duration {
    match found.attr.ino {
        _ if found.unchecked => &Duration::ZERO,
        inode if inode.0 != 0 && Inode::of(inode) == Inode::Namespace => &NAMESPACE_LIFETIME,
        _ => &FOREVER,
    }
}

/// A name that the kernel may not remember is looked up by each process that uses it, and so shows who does.
fn name_lifetime(outcomes: &Outcomes, parent: INodeNo, name: &[u8], found: &Found) -> Duration {
    if outcomes.awaits_lookup(parent, name) {
        return Duration::ZERO;
    }
    found.name_lifetime.unwrap_or(FOREVER).min(*lifetime(found))
}

/// Notes that the kernel has been given `inode`, if it is a resource's own directory.
fn count_reference(view: &View, inode: INodeNo) {
    if let Some(resource) = view.resource_named_by(inode) {
        resource.kernel_references.add();
    }
}

/// Has the kernel forget the listings of `directories`. There may be thousands, so it is done on another thread.
fn forget_listings(outcomes: Arc<Outcomes>, directories: Vec<INodeNo>) {
    if !directories.is_empty() {
        tokio::task::spawn_blocking(move || {
            directories.into_iter().for_each(|directory| (outcomes.drop_pages)(Area::Archives, directory, 0..0));
        });
    }
}

impl Filesystem for Resources {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        session::negotiate(self.view.area, config);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let call = call(request, parent, Action::Lookup(name.as_bytes().to_vec()));
        let (view, outcomes, wanted) = (self.view.clone(), self.outcomes.clone(), name.as_bytes().to_vec());
        let work = async move { Ok((view.lookup(parent, &wanted).await?, wanted, view, outcomes)) };
        self.serve(request, call, work, move |result| match result {
            Ok((found, name, view, outcomes)) => {
                count_reference(&view, found.attr.ino);
                let name_lifetime = name_lifetime(&outcomes, parent, &name, &found);
                reply.entry_with_ttls(lifetime(&found), &name_lifetime, &found.attr, Generation(0));
                forget_listings(outcomes, view.note_lookup(&found.attr));
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        if let Some(resource) = self.view.resource_named_by(inode) {
            resource.kernel_references.forget(lookups);
        }
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let (view, outcomes, call) = (self.view.clone(), self.outcomes.clone(), call(request, inode, Action::Stat));
        let reader = call.reader;
        let work = async move {
            let found = view.attr(inode).await?;
            if found.unchecked {
                unchecked::note_stat(&view.cache, &outcomes, reader, inode).await?;
            }
            Ok(found)
        };
        self.serve(request, call, work, |result| match result {
            Ok(found) => reply.attr(lifetime(&found), &found.attr),
            Err(errno) => reply.error(errno),
        });
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        self.send_bytes(request, inode, 0..libc::PATH_MAX as u64, false, reply);
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(opens) = self.opens.clone() else { return reply.error(Errno::ENOSYS) };
        if flags.acc_mode() != OpenAccMode::O_RDONLY {
            return reply.error(Errno::EROFS);
        }
        let (view, outcomes, call) = (self.view.clone(), self.outcomes.clone(), call(request, inode, Action::Open));
        let (reader, passthrough) = (call.reader, self.options.passthrough);
        let work = async move {
            let resource = view.resource(Inode::of(inode).serial().ok_or(Errno::EISDIR)?)?;
            let whole = opens.prepare(inode, &resource, reader, &outcomes).await?;
            if whole.is_none() && resource.is_unchecked_file() {
                unchecked::note_open(&view.cache, &outcomes, reader, inode, false).await?;
            }
            Ok((whole, resource, opens, outcomes))
        };
        self.serve(request, call, work, move |result| match result {
            Ok((whole, resource, opens, outcomes)) => {
                let whole = whole.filter(|_| passthrough && !outcomes.awaits_read(inode, None));
                opens.reply(inode, &resource, whole, !outcomes.awaits_read(inode, reader.uid), reply);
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
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let range = offset..offset.saturating_add(size.into());
        let may_be_ahead = !is_one_page(&range) && flags.0 & libc::O_DIRECT == 0;
        self.send_bytes(request, inode, range, may_be_ahead, reply);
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
        let Some(opens) = self.opens.clone() else { return };
        let resource = Inode::of(inode).serial().and_then(|serial| self.view.resource(serial).ok());
        let damaged = resource.as_ref().and_then(|resource| resource.loan.current()).filter(|lent| lent.is_damaged());
        let Some((lent, resource)) = damaged.zip(resource.clone()) else {
            return opens.release(inode, resource.as_deref());
        };
        let containers = self.outcomes.containers.clone();
        self.runtime.spawn_blocking(move || {
            containers.recall_file(&resource, lent.last_opened);
            opens.release(inode, Some(&resource));
        });
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.view.area {
            Area::Archives if self.options.can_skip_opendir => reply.error(Errno::ENOSYS),
            Area::Archives => reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR),
            _ => reply.opened(FileHandle(0), FopenFlags::empty()),
        }
    }

    fn readdir(&self, request: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let (view, call) = (self.view.clone(), call(request, inode, Action::List));
        let count = (reply.remaining_capacity() / ENTRY_BYTES).min(MAX_LISTED);
        self.serve(request, call, async move { view.list(inode, offset, count).await }, |result| match result {
            Ok(listing) => {
                let _ = listing
                    .iter()
                    .find(|it| reply.add(it.found.attr.ino, it.next, it.found.attr.kind, OsStr::from_bytes(&it.name)));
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
        let (view, counter, outcomes) = (self.view.clone(), self.view.clone(), self.outcomes.clone());
        let count = (reply.remaining_capacity() / ENTRY_PLUS_BYTES).min(MAX_LISTED);
        let work = async move { view.list(inode, offset, count).await };
        self.serve(request, call(request, inode, Action::List), work, move |result| match result {
            Ok(listing) => {
                for Listed { name, next, found, is_bare } in &listing {
                    let is_full = if *is_bare {
                        reply.add_without_attr(found.attr.ino, *next, found.attr.kind, OsStr::from_bytes(name))
                    } else {
                        let lifetime = name_lifetime(&outcomes, inode, name, found);
                        reply.add(*next, OsStr::from_bytes(name), &lifetime, &found.attr, Generation(0))
                    };
                    if is_full {
                        break;
                    }
                    // The kernel takes no reference for `.` and `..`.
                    if *next > 2 {
                        count_reference(&counter, found.attr.ino);
                    }
                }
                reply.ok();
            }
            Err(errno) => reply.error(errno),
        });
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
    fn listxattr(&self, _: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        let resource = match Inode::of(inode) {
            Inode::Member { serial, node: Tree::ROOT } => self.view.resource(serial),
            _ => Err(attributes::UNSUPPORTED),
        };
        attributes::send(resource.map(|resource| attributes::list(&resource, &self.view.mount)), room, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let cache = &self.view.cache;
        let blocks = |bytes: u64| bytes / u64::from(BLOCK_BYTES);
        let (total, used) = (blocks(cache.config.target_size.0.max(cache.bytes())), blocks(cache.bytes()));
        let free = total.saturating_sub(used);
        reply.statfs(total, free, free, cache.count() as u64, 0, BLOCK_BYTES, 255, BLOCK_BYTES);
    }
}
