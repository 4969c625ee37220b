//! One container's working directory: its names and attributes.
//!
//! Paths are resolved without following symlinks, and the result is checked against the inode that the kernel was told
//! of. The locks here are this container's alone, so a call that hangs under one holds up no other.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use fuser::{FileAttr, FileHandle, INodeNo, Owner, SetAttr, TimeOrNow};
use parking_lot::{Mutex, RwLock};
use rustix::fs::{AtFlags, CWD, Gid, RenameFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::calls::Calls;
use super::misses::Misses;
use super::nodes::{Descriptor, NAME_BYTES, NODE_BYTES, Node, Nodes, Tenancy, Walk};
use super::quota::{Quota, Usage};
use super::refusal::Refusal;
use super::share::Claim;
use super::{Scratch, attr_of, open_child, rights};
use crate::cache::Room;
use crate::error::Fault;
use crate::sys::by_descriptor;

/// A walk of more segments than this leaves anchors behind, so that work in a deep tree is not quadratic.
const SEGMENTS_BETWEEN_ANCHORS: usize = 4;
pub const ONE_INODE: Room = Room { bytes: 0, inodes: 1 };

pub struct Workdir {
    pub name: OsString,
    pub root: INodeNo,
    pub gid: u32,
    pub quota: Arc<Quota>,
    pub scratch: Arc<Scratch>,
    pub nodes: Mutex<Nodes>,
    pub misses: Mutex<Misses>,
    pub refusal: Mutex<Option<Refusal>>,
    /// Root has changed the directory's owner, who then differs from the user whose quota pays for it.
    pub handed_over: AtomicBool,
    pub calls: Arc<Calls>,
    usage: Arc<Usage>,
    tenancy: AtomicU64,
    removed: AtomicBool,
    /// This is held for writing while a name moves or goes, and for reading while names are followed.
    order: RwLock<()>,
}

/// A node's real file.
pub struct Resolved {
    descriptor: Arc<Descriptor>,
    tenancy: Tenancy,
    pub usage: Arc<Usage>,
    /// What the file was when it was found by its path. A pinned file needs no such check.
    checked: Option<Metadata>,
}

impl Resolved {
    pub fn file(&self) -> &File {
        &self.descriptor.file
    }
}

impl Workdir {
    pub fn new(scratch: &Arc<Scratch>, quota: Arc<Quota>, name: &OsStr, metadata: &Metadata) -> Arc<Self> {
        let root = scratch.new_inode();
        Arc::new(Self {
            name: name.to_owned(),
            root,
            gid: metadata.gid(),
            nodes: Mutex::new(Nodes::new(root, scratch.memory.open_claim(quota.uid))),
            usage: Usage::enter(&quota, metadata, false),
            quota,
            scratch: scratch.clone(),
            misses: Mutex::default(),
            refusal: Mutex::default(),
            handed_over: AtomicBool::default(),
            calls: Arc::default(),
            tenancy: AtomicU64::default(),
            removed: AtomicBool::default(),
            order: RwLock::default(),
        })
    }

    pub fn tenancy(&self) -> Tenancy {
        self.tenancy.load(Ordering::Acquire)
    }

    /// Cuts off everything that the kernel knows inside, and unless `keep_root` the directory itself. Returns the
    /// names that the kernel may still take to be absent.
    pub fn evict_tenant(&self, keep_root: bool) -> HashSet<OsString> {
        self.removed.fetch_or(!keep_root, Ordering::Release);
        self.tenancy.fetch_add(1, Ordering::Release);
        self.refusal.lock().take();
        self.quota.invalidate();
        std::mem::take(&mut *self.misses.lock()).remembered
    }

    /// Keeps the cause of an errno for `run` and the log.
    pub fn note(&self, refusal: Refusal) {
        self.scratch.log.add(self.quota.uid, self.name.to_string_lossy().into_owned(), refusal.clone());
        let mut latest = self.refusal.lock();
        if !latest.as_ref().is_some_and(|latest| latest.lost) {
            *latest = Some(refusal);
        }
    }

    pub fn loss(&self) -> Option<Fault> {
        self.refusal.lock().as_ref().filter(|latest| latest.lost).map(|latest| latest.fault.clone())
    }

    pub fn resolve(&self, inode: INodeNo) -> io::Result<Resolved> {
        // The directory's own name does not move, and others may look at it while the task is stuck.
        let _order = (inode != self.root).then(|| self.order.read());
        self.resolve_in_order(inode)
    }

    /// The caller holds `order`.
    fn resolve_in_order(&self, inode: INodeNo) -> io::Result<Resolved> {
        let (tenancy, disk) = (self.tenancy(), &self.quota.volume.root);
        let brief = |file| Arc::new(Descriptor { file, _claim: None });
        if inode == self.root {
            if self.removed.load(Ordering::Acquire) {
                return Err(Errno::NOENT.into());
            }
            let descriptor = brief(open_child(disk, &self.name)?);
            return Ok(Resolved { descriptor, tenancy, usage: self.usage.clone(), checked: None });
        }
        let Walk { start: mut here, segments, real_inode, usage } =
            self.nodes.lock().walk_to(inode, &self.name, tenancy)?;
        for (number, (path, end)) in (1..).zip(&segments) {
            let file = follow(here.as_ref().map_or(disk, |here| &here.file), path)?;
            let is_anchor = number % SEGMENTS_BETWEEN_ANCHORS == 0 && number < segments.len();
            here = Some(match is_anchor.then(|| self.claim_descriptor().ok()).flatten() {
                None => brief(file),
                claim => {
                    let anchor = Arc::new(Descriptor { file, _claim: claim });
                    self.nodes.lock().anchor(*end, anchor.clone());
                    anchor
                }
            });
        }
        let descriptor = here.ok_or(Errno::NOENT)?;
        let checked = (!segments.is_empty()).then(|| descriptor.file.metadata()).transpose()?;
        if checked.as_ref().is_some_and(|metadata| metadata.ino() != real_inode) {
            return Err(Errno::STALE.into());
        }
        Ok(Resolved { descriptor, tenancy, usage, checked })
    }

    /// Resolves a directory whose names are about to change, and keeps it open, since more changes tend to follow.
    fn resolve_parent(&self, inode: INodeNo) -> io::Result<Resolved> {
        let mut directory = self.resolve(inode)?;
        if directory.checked.is_some()
            && let Some(descriptor) = Arc::get_mut(&mut directory.descriptor)
            && let Ok(claim) = self.claim_descriptor()
        {
            descriptor._claim = Some(claim);
            let previous = self.nodes.lock().pin_current_directory(inode, &directory.descriptor);
            drop(previous);
        }
        Ok(directory)
    }

    pub fn claim_descriptor(&self) -> Result<Claim, Refusal> {
        self.scratch.descriptors.claim(self.quota.uid, 1)
    }

    /// Fails if the user has no memory left for one more node.
    fn check_memory(&self) -> Result<(), Refusal> {
        if self.scratch.memory.is_under_pressure(self.quota.uid) {
            self.scratch.reclaim_memory(self.quota.uid);
            self.scratch.memory.check(self.quota.uid, NODE_BYTES + NAME_BYTES)?;
        }
        Ok(())
    }

    /// The attributes that a program sees, which never have the mark of a metered file.
    pub fn attr(&self, inode: INodeNo) -> io::Result<FileAttr> {
        let Resolved { descriptor, usage, checked, .. } = self.resolve(inode)?;
        let metadata = checked.map_or_else(|| descriptor.file.metadata(), Ok)?;
        usage.observe(&metadata);
        usage.meter.keep_mark(&self.scratch, inode);
        attr_of(inode, &metadata)
    }

    pub fn lookup(self: &Arc<Self>, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let attr = self.find(parent, name)?;
        // A write that the kernel passes through to a frozen disk keeps its file locked, and the watchdog cannot end
        // it. So a rename of that file has to wait here, where the watchdog can.
        let is_being_written = self.nodes.lock().get(attr.ino).is_ok_and(|node| node.usage.meter.has_unchecked_opens());
        if is_being_written {
            self.quota.volume.disk.await_thaw();
        }
        Ok(attr)
    }

    fn find(self: &Arc<Self>, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let _order = self.order.read();
        let directory = self.resolve_in_order(parent)?;
        let child = open_child(directory.file(), name);
        let is_miss = parent == self.root && child.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        if is_miss && self.misses.lock().add(name) {
            // Inode zero is an absence that the kernel remembers.
            return Ok(FileAttr { ino: INodeNo(0), ..self.scratch.root });
        }
        let metadata = child?.metadata()?;
        if let Err(refusal) = self.check_memory() {
            self.nodes.lock().known(directory.tenancy, metadata.ino()).ok_or(refusal)?;
        }
        self.remember(&directory, Some((parent, name)), &metadata, false)
    }

    /// Notes that the kernel is about to be told of a file, which has no `place` if it has no name yet.
    fn remember(
        self: &Arc<Self>,
        directory: &Resolved,
        place: Option<(INodeNo, &OsStr)>,
        metadata: &Metadata,
        new: bool,
    ) -> io::Result<FileAttr> {
        let mut nodes = self.nodes.lock();
        // After a rebind, this makes the kernel ask again.
        if !new && directory.tenancy != self.tenancy() {
            return Err(Errno::STALE.into());
        }
        let inode = nodes.known(directory.tenancy, metadata.ino()).unwrap_or_else(|| {
            let inode = self.scratch.new_inode();
            nodes.add(inode, directory.tenancy, metadata, Usage::enter(&self.quota, metadata, new));
            self.scratch.routes.write().insert(inode, self.clone());
            inode
        });
        let node = nodes.get(inode)?;
        node.lookups += 1;
        let attr = describe(inode, metadata, &node.usage);
        if let Some((parent, name)) = place {
            nodes.add_name(inode, parent, name);
            // Making a file starts with a lookup that fails.
            if parent == self.root {
                self.misses.lock().remove(name);
            }
        }
        if metadata.nlink() == 1 || metadata.is_dir() {
            let parents = nodes.remove_names(inode, place);
            self.unroute(&nodes.sweep(parents));
        }
        attr
    }

    fn unroute(&self, gone: &[(INodeNo, Node)]) {
        for (inode, _) in gone {
            self.scratch.routes.write().remove(inode);
        }
    }

    pub fn forget(&self, inode: INodeNo, lookups: u64) {
        let mut nodes = self.nodes.lock();
        let Ok(node) = nodes.get(inode) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        let gone = nodes.sweep(vec![inode]);
        drop(nodes);
        self.unroute(&gone);
        let _freeing = self.quota.freeing.read();
        drop(gone);
    }

    /// Runs `make` in `parent` as `owner`. It returns the new file, which is called `name` if it has one. The caller
    /// has had the quota admit its inode.
    pub fn create(
        self: &Arc<Self>,
        parent: INodeNo,
        name: Option<&OsStr>,
        owner: Owner,
        make: impl FnOnce(&File) -> io::Result<File>,
    ) -> io::Result<(FileAttr, File)> {
        self.check_memory()?;
        let directory = self.resolve_parent(parent)?;
        let file = rights::as_user(owner.uid, owner.gid, || make(directory.file()))?;
        Ok((self.remember(&directory, name.map(|name| (parent, name)), &file.metadata()?, true)?, file))
    }

    /// Makes what is not opened at once, such as a directory or a symlink.
    pub fn make(
        self: &Arc<Self>,
        parent: INodeNo,
        name: &OsStr,
        owner: Owner,
        make: impl FnOnce(&File) -> rustix::io::Result<()>,
    ) -> io::Result<FileAttr> {
        let made =
            |directory: &File| make(directory).map_err(io::Error::from).and_then(|()| open_child(directory, name));
        self.quota.admit(ONE_INODE)?;
        self.create(parent, Some(name), owner, made).map(|(attr, _)| attr)
    }

    /// Fails unless both nodes belong to this tenant of this working directory.
    fn require_own(&self, inodes: [INodeNo; 2]) -> io::Result<()> {
        let nodes = self.nodes.lock();
        let is_own = |inode: &INodeNo| *inode == self.root || nodes.tenancy_of(*inode) == Some(self.tenancy());
        if inodes.iter().all(is_own) { Ok(()) } else { Err(Errno::XDEV.into()) }
    }

    pub fn link(self: &Arc<Self>, inode: INodeNo, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let directory = self.resolve(parent)?;
        self.require_own([inode, parent])?;
        self.check_memory()?;
        // A name takes room in its directory, and on a tmpfs an inode.
        self.quota.admit(ONE_INODE)?;
        let linked = self.resolve(inode)?;
        rustix::fs::linkat(CWD, by_descriptor(linked.file()), directory.file(), name, AtFlags::SYMLINK_FOLLOW)?;
        self.remember(&directory, Some((parent, name)), &linked.file().metadata()?, false)
    }

    pub fn remove(&self, parent: INodeNo, name: &OsStr, flags: AtFlags) -> io::Result<()> {
        let directory = self.resolve_parent(parent)?;
        let file = open_child(directory.file(), name)?;
        let _order = self.order.write();
        rustix::fs::unlinkat(directory.file(), name, flags)?;
        self.moved(directory.tenancy, file, (parent, name), None)
    }

    pub fn rename(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr), flags: RenameFlags) -> io::Result<()> {
        if from.0 != to.0 {
            self.quota.volume.await_changes(&self.scratch.executor)?;
        }
        let source = self.resolve(from.0)?;
        self.require_own([from.0, to.0])?;
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL.into());
        }
        let target = self.resolve(to.0)?;
        let (moving, replaced) = (open_child(source.file(), from.1)?, open_child(target.file(), to.1).ok());
        let _order = self.order.write();
        rustix::fs::renameat_with(source.file(), from.1, target.file(), to.1, flags)?;
        if let Some(replaced) = replaced {
            self.moved(source.tenancy, replaced, to, flags.contains(RenameFlags::EXCHANGE).then_some(from))?;
        }
        self.moved(source.tenancy, moving, from, Some(to))
    }

    /// Records that `file` has lost a name, and gained `new` if it was renamed.
    fn moved(
        &self,
        tenancy: Tenancy,
        file: File,
        old: (INodeNo, &OsStr),
        new: Option<(INodeNo, &OsStr)>,
    ) -> io::Result<()> {
        let metadata = file.metadata()?;
        let mut nodes = self.nodes.lock();
        let Some(inode) = nodes.known(tenancy, metadata.ino()) else { return Ok(()) };
        nodes.get(inode)?.usage.observe(&metadata);
        if let Some((parent, name)) = new {
            nodes.add_name(inode, parent, name);
        }
        nodes.remove_name(inode, old.0, old.1);
        // The kernel forgets such a node at once, unless a process is still using it.
        if nodes.is_unreachable(inode) {
            match self.claim_descriptor() {
                Ok(claim) => nodes.pin(inode, &Arc::new(Descriptor { file, _claim: Some(claim) })),
                Err(_) if metadata.nlink() == 0 => nodes.disown(inode),
                Err(_) => {}
            }
        }
        drop(nodes);
        Ok(())
    }

    pub fn change(&self, inode: INodeNo, changes: &SetAttr, handle: Option<FileHandle>) -> io::Result<FileAttr> {
        let resolved = self.resolve(inode)?;
        let (file, path) = (resolved.file(), by_descriptor(resolved.file()));
        let mode = resolved.usage.meter.filter(changes, file, &self.quota)?;
        if changes.uid.is_some() || changes.gid.is_some() {
            self.handed_over.fetch_or(inode == self.root, Ordering::Relaxed);
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            rustix::fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(size) = changes.size {
            match handle {
                Some(handle) => self.handle(handle)?.file().set_len(size)?,
                None => File::options().write(true).open(&path)?.set_len(size)?,
            }
        }
        if let Some(mode) = mode {
            rustix::fs::chmod(&path, mode)?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let times = Timestamps { last_access: timespec(changes.atime), last_modification: timespec(changes.mtime) };
            rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        describe(inode, &file.metadata()?, &resolved.usage)
    }
}

/// The attributes for an answer that only the kernel sees, with the mark of a metered file.
///
/// Every look at a file also brings its usage up to date.
pub fn describe(inode: INodeNo, metadata: &Metadata, usage: &Usage) -> io::Result<FileAttr> {
    usage.observe(metadata);
    attr_of(inode, metadata).map(|attr| usage.meter.mark(attr))
}

fn follow(start: impl AsFd, path: &Path) -> io::Result<File> {
    Ok(crate::kernel::pin_beneath(start, path)?.into())
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let since_epoch = |time: SystemTime| match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => Timespec::try_from(after).unwrap_or_default(),
        Err(before) => -Timespec::try_from(before.duration()).unwrap_or_default(),
    };
    match time {
        Some(TimeOrNow::SpecificTime(time)) => since_epoch(time),
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW },
        None => Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
    }
}
