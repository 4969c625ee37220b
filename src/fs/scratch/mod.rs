//! `containers/`: ordinary directories on the cache's disks, in which entries are real symlinks.
//!
//! The kernel checks permissions and keeps locks. This runs in the supervisor, since a rename cannot be replayed
//! after a crash as a read can.

mod adapter;
mod misses;
mod nodes;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use fuser::{BackingId, FileAttr, FileHandle, FileType, INodeNo, Notifier, Owner, SetAttr, TimeOrNow};
use parking_lot::{Mutex, RwLock};
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use self::nodes::{Nodes, open_child};
use crate::cache::Disk;
use crate::sys::by_descriptor;
pub use adapter::Adapter;
pub use misses::missed_names;

/// Passed-through writes cannot be checked against the free-space floor, so that takes this much room to spare.
const PASSTHROUGH_HEADROOM: i128 = 4 << 30;

/// Asks for idle resources to be evicted from a disk until so many bytes fit.
pub type MakeRoom = Box<dyn Fn(&Disk, u64) + Send + Sync>;

pub struct Scratch {
    disks: Vec<Disk>,
    roots: Vec<OwnedFd>,
    nodes: RwLock<Nodes>,
    files: RwLock<HashMap<FileHandle, Arc<File>>>,
    listings: Mutex<HashMap<FileHandle, Vec<Listed>>>,
    last_handle: AtomicU64,
    passthrough: bool,
    make_room: MakeRoom,
    started: SystemTime,
}

struct Listed {
    inode: INodeNo,
    kind: FileType,
    name: OsString,
}

/// Leaves out what only concerns the FUSE file: the kernel has applied the rest itself.
fn real_flags(flags: fuser::OpenFlags) -> OFlags {
    OFlags::from_bits_retain(flags.0 as u32) & (OFlags::RWMODE | OFlags::TRUNC | OFlags::EXCL) | OFlags::CLOEXEC
}

impl Scratch {
    pub fn new(disks: Vec<Disk>, passthrough: bool, make_room: MakeRoom) -> io::Result<Self> {
        let roots = disks.iter().map(|disk| Ok(fs_err::File::open(disk.scratch())?.into_file().into()));
        let (nodes, files, listings, last_handle) = Default::default();
        let (roots, started) = (roots.collect::<io::Result<_>>()?, SystemTime::now());
        Ok(Self { disks, roots, nodes, files, listings, last_handle, passthrough, make_room, started })
    }

    /// Makes the kernel forget what was in a container, and with `keep_root` false the container itself.
    pub fn invalidate(&self, notifier: &Notifier, container: &OsStr, keep_root: bool) {
        let Some((root, names)) = self.nodes.write().evict_tenant(container, keep_root) else { return };
        // These fail only when the kernel has nothing to forget.
        for name in names {
            let _ = notifier.inval_entry(root, &name);
        }
        let _ = notifier.inval_inode(root, 0, 0);
        if !keep_root {
            let _ = notifier.inval_entry(INodeNo::ROOT, container);
        }
    }

    fn file(&self, inode: INodeNo) -> io::Result<Arc<File>> {
        if inode == INodeNo::ROOT {
            return Err(Errno::ACCESS.into());
        }
        self.nodes.read().open(&self.roots, inode)
    }

    fn handle(&self, handle: FileHandle) -> io::Result<Arc<File>> {
        self.files.read().get(&handle).cloned().ok_or_else(|| Errno::BADF.into())
    }

    fn new_handle(&self) -> FileHandle {
        FileHandle(self.last_handle.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn attr(&self, inode: INodeNo) -> io::Result<FileAttr> {
        if inode != INodeNo::ROOT {
            return attr_of(inode, &self.file(inode)?.metadata()?);
        }
        let attr = attr_of(inode, &fs_err::metadata("/")?)?;
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Ok(FileAttr { perm: 0o555, nlink: 1, uid, gid, mtime: self.started, ctime: self.started, ..attr })
    }

    fn lookup(&self, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let mut nodes = self.nodes.write();
        if parent == INodeNo::ROOT {
            // Names with a leading dot are directories that the server is building or deleting.
            let roots = self.roots.iter().enumerate().filter(|_| !name.as_bytes().starts_with(b"."));
            let mut found = roots.filter_map(|(disk, root)| Some((disk, open_child(root, name).ok()?)));
            let (disk, directory) = found.next().ok_or(Errno::NOENT)?;
            let metadata = directory.metadata()?;
            return attr_of(nodes.remember_container(disk, name)?, &metadata);
        }
        let child = open_child(nodes.open(&self.roots, parent)?, name);
        if child.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            nodes.missed(parent, name);
        }
        let metadata = child?.metadata()?;
        attr_of(nodes.remember(parent, name, &metadata)?, &metadata)
    }

    fn check_room(&self, inode: INodeNo, bytes: u64) -> io::Result<()> {
        let Some(disk) = self.nodes.read().disk_of(inode).map(|disk| &self.disks[disk]) else { return Ok(()) };
        if disk.headroom() < bytes.into() {
            (self.make_room)(disk, bytes);
            if disk.headroom() < bytes.into() {
                tracing::warn!(reason = disk.full(bytes).message, "a task's write was refused");
                return Err(Errno::NOSPC.into());
            }
        }
        Ok(())
    }

    /// Runs `make` in `parent`, such that what it creates belongs to `owner` from the start.
    fn create<T>(
        &self,
        parent: INodeNo,
        owner: Owner,
        make: impl FnOnce(&File) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        self.check_room(parent, 0)?;
        let directory = self.file(parent)?;
        if !rustix::process::geteuid().is_root() || (owner.uid, owner.gid) == (0, 0) {
            return Ok(make(&directory)?);
        }
        // All three affect only this thread. It keeps its capabilities, as the kernel has already checked the caller.
        rustix::thread::set_capabilities_secure_bits(rustix::thread::CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        let (gid, uid) = (nix::unistd::setfsgid(owner.gid.into()), nix::unistd::setfsuid(owner.uid.into()));
        let result = make(&directory);
        let _ = (nix::unistd::setfsuid(uid), nix::unistd::setfsgid(gid));
        Ok(result?)
    }

    fn link(&self, inode: INodeNo, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let (file, directory) = (self.file(inode)?, self.file(parent)?);
        if !self.nodes.read().same_container(inode, parent) {
            return Err(Errno::XDEV.into());
        }
        rustix::fs::linkat(CWD, by_descriptor(&file), directory, name, AtFlags::SYMLINK_FOLLOW)?;
        self.lookup(parent, name)
    }

    fn remove(&self, parent: INodeNo, name: &OsStr, flags: AtFlags) -> io::Result<()> {
        let directory = self.file(parent)?;
        let mut nodes = self.nodes.write();
        let file = open_child(&directory, name)?;
        rustix::fs::unlinkat(&directory, name, flags)?;
        nodes.moved(file, (parent, name), None)
    }

    fn rename(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr), flags: RenameFlags) -> io::Result<()> {
        let (source, target) = (self.file(from.0)?, self.file(to.0)?);
        let mut nodes = self.nodes.write();
        if !nodes.same_container(from.0, to.0) {
            return Err(Errno::XDEV.into());
        }
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL.into());
        }
        let (moving, replaced) = (open_child(&source, from.1)?, open_child(&target, to.1).ok());
        rustix::fs::renameat_with(&source, from.1, &target, to.1, flags)?;
        if let Some(replaced) = replaced {
            nodes.moved(replaced, to, flags.contains(RenameFlags::EXCHANGE).then_some(from))?;
        }
        nodes.moved(moving, from, Some(to))
    }

    fn change(&self, inode: INodeNo, changes: &SetAttr, handle: Option<FileHandle>) -> io::Result<FileAttr> {
        let file = self.file(inode)?;
        let path = by_descriptor(&file);
        if changes.uid.is_some() || changes.gid.is_some() {
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            rustix::fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(size) = changes.size {
            match handle {
                Some(handle) => self.handle(handle)?.set_len(size)?,
                None => File::options().write(true).open(&path)?.set_len(size)?,
            }
        }
        if let Some(mode) = changes.mode {
            rustix::fs::chmod(&path, Mode::from_raw_mode(mode.bits().into()))?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let times = Timestamps { last_access: timespec(changes.atime), last_modification: timespec(changes.mtime) };
            rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        attr_of(inode, &file.metadata()?)
    }

    /// Registers an open file. `back` makes a backing id, and is called only if passthrough may start now.
    fn register(
        &self,
        inode: INodeNo,
        file: Arc<File>,
        back: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> io::Result<(FileHandle, Option<Arc<BackingId>>)> {
        let mut nodes = self.nodes.write();
        let node = nodes.opened(inode, &file)?;
        if node.opens == 1 && self.passthrough && self.disks[node.disk].headroom() >= PASSTHROUGH_HEADROOM {
            node.backing = back(&file).ok().map(Arc::new);
        }
        let (handle, backing) = (self.new_handle(), node.backing.clone());
        drop(nodes);
        self.files.write().insert(handle, file);
        Ok((handle, backing))
    }

    fn list(&self, inode: INodeNo, caller: Option<u32>) -> io::Result<Vec<Listed>> {
        let dot = |name: &str, inode| Listed { inode, kind: FileType::Directory, name: name.into() };
        let mut listing = vec![dot(".", inode), dot("..", self.nodes.read().parent_of(inode))];
        let paths = match inode {
            INodeNo::ROOT => self.disks.iter().map(|disk| (None, disk.scratch())).collect(),
            _ => self.file(inode).map(|file| vec![(Some(file.clone()), by_descriptor(&file).into())])?,
        };
        for (_open, path) in paths {
            let entries = match std::fs::read_dir(path) {
                Err(_) if inode == INodeNo::ROOT => continue,
                entries => entries?,
            };
            for entry in entries {
                let entry = entry?;
                let name = entry.file_name();
                let own = || caller == Some(0) || entry.metadata().is_ok_and(|it| Some(it.uid()) == caller);
                if inode != INodeNo::ROOT || !name.as_bytes().starts_with(b".") && own() {
                    let real = std::os::unix::fs::DirEntryExt::ino(&entry);
                    let kind = FileType::from_std(entry.file_type()?).unwrap_or(FileType::RegularFile);
                    // Marked, so that the number of a file not yet looked up is no other file's.
                    let inode = self.nodes.read().known(inode, real).unwrap_or(INodeNo(real | 1 << 62));
                    listing.push(Listed { inode, kind, name });
                }
            }
        }
        Ok(listing)
    }
}

fn attr_of(inode: INodeNo, metadata: &Metadata) -> io::Result<FileAttr> {
    let attr = FileAttr::try_from(metadata).map_err(|_| Errno::IO)?;
    Ok(FileAttr { ino: inode, ..attr })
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
