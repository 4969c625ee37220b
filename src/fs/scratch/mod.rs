//! `containers/`: ordinary directories on the cache's disks, in which entries are real symlinks.
//!
//! The kernel checks permissions and keeps locks. This runs in the supervisor, since a rename cannot be replayed
//! after a crash as a read can. A request passes through these parts:
//!
//! 1. `adapter` finds the [`Workdir`] that owns the request's inode, and `executor` picks a thread that may block.
//! 2. `workdir` and `files` make the system calls. `nodes` tells them which real file an inode stands for.
//! 3. `quota` admits blocks and inodes, and `share` admits descriptors and memory. `refusal` reports what they refuse.
//! 4. `reply` sends the answer.
//!
//! Two threads work in the background. One in `passthrough` limits the writes that never come here, and the `watchdog`
//! keeps a disk that hangs from blocking the renames of the whole mount.
//!
//! This file has what all containers share, and the mount's root. None of its locks is held across a system call.

mod adapter;
mod calls;
mod census;
mod executor;
mod files;
mod helper;
mod listing;
mod misses;
mod nodes;
mod passthrough;
mod question;
mod quota;
mod reclaim;
mod refusal;
mod reply;
mod rights;
mod share;
mod volume;
mod watchdog;
mod workdir;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, SystemTime};

use fuser::{FileAttr, FileHandle, Generation, INodeNo, Notifier};
use parking_lot::{Mutex, RwLock};
use rustix::fs::{Mode, OFlags, StatVfs};
use rustix::io::Errno;
use rustix::process::Resource;

use self::executor::Executor;
use self::listing::Listing;
use self::passthrough::Passthrough;
use self::quota::Quota;
use self::refusal::Log;
use self::share::{Kind, Pool, Sharing};
use self::volume::Volume;
use self::workdir::Workdir;
use super::{Area, session};
use crate::cache::{Disk, Room};
use crate::error::{Fault, Result};
pub use adapter::Adapter;
pub use helper::run_helper;
pub use misses::missed_names;
pub use refusal::Refusal;

/// An eighth of the limit on descriptors, within these bounds, is a reserve that no task can take.
const RESERVE: (u64, u64) = (256, 4096);
/// There may be one thread for so many reserved descriptors. A request briefly uses up to four, and the node the rest.
const RESERVE_FOR_THREAD: u64 = 6;
/// This is longer than the kernel keeps a name without being told to drop it.
const INVALIDATION_TIMEOUT: Duration = Duration::from_secs(2);

/// What working directories ask of the process that keeps the cache and the containers.
pub trait Server: Send + Sync {
    /// Evicts idle resources from a disk until so many bytes fit.
    fn make_room(&self, disk: &Disk, bytes: u64);
    /// Has a container's tasks killed if nothing else can fail them. Returns whether it has such tasks.
    fn stop_tasks(&self, container: &OsStr, fault: Fault) -> Result<bool>;
    /// Stores that a container's working directory does not hold all that its task wrote.
    fn note_loss(&self, container: &OsStr, fault: Fault) -> Result<()>;
}

pub struct Setup {
    pub mount: PathBuf,
    pub disks: Vec<Disk>,
    /// Whether the node serves several users.
    pub shared: bool,
    pub passthrough: bool,
    pub memory: u64,
    pub server: Arc<dyn Server>,
}

pub struct Scratch {
    mount: PathBuf,
    volumes: Vec<Arc<Volume>>,
    executor: Arc<Executor>,
    sharing: Sharing,
    descriptors: Arc<Pool>,
    memory: Arc<Pool>,
    /// Each user has one quota on each disk.
    quotas: Mutex<HashMap<(u32, usize), Arc<Quota>>>,
    /// A container is here from its first lookup to its removal.
    workdirs: Mutex<HashMap<OsString, Arc<Workdir>>>,
    /// The working directory that owns each inode that the kernel knows.
    routes: RwLock<BTreeMap<INodeNo, Arc<Workdir>>>,
    listings: Mutex<HashMap<FileHandle, Listing>>,
    /// The users whose idle files the kernel is being asked to forget.
    reclaiming: Mutex<HashSet<u32>>,
    last_inode: AtomicU64,
    last_handle: AtomicU64,
    passthrough: Option<Passthrough>,
    notifier: OnceLock<Notifier>,
    server: Arc<dyn Server>,
    log: Log,
    root: FileAttr,
}

impl Scratch {
    pub fn new(setup: Setup) -> io::Result<Arc<Self>> {
        let volumes = setup.disks.into_iter().enumerate().map(|(index, disk)| Volume::open(index, disk));
        let sharing = if setup.shared { Sharing::Shared } else { Sharing::Alone };
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let reserve = (limit / 8).clamp(RESERVE.0, RESERVE.1).min(limit / 2);
        let (uid, gid, now) = (rustix::process::geteuid(), rustix::process::getegid(), SystemTime::now());
        let like = attr_of(INodeNo::ROOT, &fs_err::metadata("/")?)?;
        let scratch = Arc::new(Self {
            mount: setup.mount,
            volumes: volumes.collect::<io::Result<_>>()?,
            executor: Executor::new(session::threads(Area::Containers), (reserve / RESERVE_FOR_THREAD) as usize),
            sharing,
            descriptors: Pool::new(Kind::Descriptors, limit - reserve, sharing),
            memory: Pool::new(Kind::Memory, setup.memory, sharing),
            quotas: Mutex::default(),
            workdirs: Mutex::default(),
            routes: RwLock::default(),
            listings: Mutex::default(),
            reclaiming: Mutex::default(),
            last_inode: watchdog::LAST_RESERVED_INODE.0.into(),
            last_handle: AtomicU64::default(),
            passthrough: setup.passthrough.then(Passthrough::default),
            notifier: OnceLock::new(),
            server: setup.server,
            log: Log::start()?,
            root: FileAttr {
                perm: 0o555,
                nlink: 1,
                uid: uid.as_raw(),
                gid: gid.as_raw(),
                mtime: now,
                ctime: now,
                ..like
            },
        });
        watchdog::start(scratch.clone())?;
        Ok(scratch)
    }

    /// Gives it the means to tell the kernel things, which exist only once it serves.
    pub fn connect(&self, notifier: Notifier) {
        let _ = self.notifier.set(notifier);
    }

    /// The containers whose working directories do not hold all that their tasks wrote, each with the cause.
    pub fn losses(&self) -> Vec<(String, Fault)> {
        let workdirs: Vec<Arc<Workdir>> = self.workdirs.lock().values().cloned().collect();
        workdirs.iter().filter_map(|it| Some((it.name.to_string_lossy().into_owned(), it.loss()?))).collect()
    }

    /// Makes the kernel forget what was in a container, and with `keep_root` false the container itself.
    pub fn invalidate(&self, notifier: &Notifier, container: &OsStr, keep_root: bool) {
        let mut workdirs = self.workdirs.lock();
        let workdir = if keep_root { workdirs.get(container).cloned() } else { workdirs.remove(container) };
        drop(workdirs);
        let Some(workdir) = workdir else {
            // It was never looked at, so whose it was is not known.
            return self.quotas.lock().values().for_each(|quota| quota.invalidate());
        };
        let absent = workdir.evict_tenant(keep_root);
        // These fail only when the kernel has nothing to forget.
        let _ = notifier.inval_inode(workdir.root, 0, 0);
        if !keep_root {
            self.routes.write().remove(&workdir.root);
            let _ = notifier.inval_entry(INodeNo::ROOT, container);
            return;
        }
        // Each of these waits for the directory's lock, which a stuck task may hold, and the server waits for us.
        let (notifier, (done, finished)) = (notifier.clone(), mpsc::channel::<()>());
        let _ = std::thread::Builder::new().name("invalidation".into()).spawn(move || {
            let names = workdir.nodes.lock().top_names();
            names.iter().chain(&absent).for_each(|name| drop(notifier.inval_entry(workdir.root, name)));
            drop(done);
        });
        let _ = finished.recv_timeout(INVALIDATION_TIMEOUT);
    }

    fn route(&self, inode: INodeNo) -> io::Result<Arc<Workdir>> {
        let missing = if inode == INodeNo::ROOT { Errno::ACCESS } else { Errno::NOENT };
        self.routes.read().get(&inode).cloned().ok_or_else(|| missing.into())
    }

    fn new_inode(&self) -> INodeNo {
        INodeNo(self.last_inode.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn new_handle(&self) -> FileHandle {
        FileHandle(self.last_handle.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// The attributes of a directory that is on no disk: the mount's root, or one of the watchdog's.
    fn own_attr(&self, inode: INodeNo) -> Option<FileAttr> {
        if inode == INodeNo::ROOT {
            return Some(self.root);
        }
        (inode <= watchdog::LAST_RESERVED_INODE).then_some(FileAttr { ino: inode, perm: 0o700, ..self.root })
    }

    fn lookup_in_root(self: &Arc<Self>, name: &OsStr) -> io::Result<(FileAttr, Generation)> {
        if let Some(attr) = watchdog::probe_directory_named(name).and_then(|inode| self.own_attr(inode)) {
            return Ok((attr, Generation(0)));
        }
        // Such names on a disk are directories that the server is building or deleting.
        if name.as_bytes().starts_with(b".") {
            return self.passthrough.as_ref().ok_or(Errno::NOENT)?.answer(self, name);
        }
        let known = self.workdirs.lock().get(name).map(|workdir| workdir.quota.volume.index).unwrap_or(0);
        let mut failure = io::Error::from(Errno::NOENT);
        for volume in self.volumes[known..].iter().chain(&self.volumes[..known]) {
            let wanted = name.to_owned();
            match volume.with_timeout(&self.executor, move |volume| open_child(&volume.root, &wanted)?.metadata()) {
                Ok(metadata) => return Ok((attr_of(self.enter(volume, name, &metadata), &metadata)?, Generation(0))),
                // A disk that does not answer may have it.
                Err(error) if error.raw_os_error().is_none() => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// The inode of the working directory that was found on a disk.
    fn enter(self: &Arc<Self>, volume: &Arc<Volume>, name: &OsStr, metadata: &Metadata) -> INodeNo {
        let new_quota = || Quota::new(metadata.uid(), volume.clone(), self.sharing, self.server.clone());
        let quota = self.quotas.lock().entry((metadata.uid(), volume.index)).or_insert_with(new_quota).clone();
        let mut workdirs = self.workdirs.lock();
        if let Some(known) = workdirs.get(name)
            && known.quota.volume.index == volume.index
            && (known.quota.uid == quota.uid || known.handed_over.load(Ordering::Relaxed))
        {
            return known.root;
        }
        let workdir = Workdir::new(self, quota, name, metadata);
        self.routes.write().insert(workdir.root, workdir.clone());
        // An earlier container of this name may be left, if its removal was never announced.
        if let Some(old) = workdirs.insert(name.to_owned(), workdir.clone()) {
            old.evict_tenant(false);
            self.routes.write().remove(&old.root);
        }
        workdir.root
    }

    /// The disk under `inode`, or for the root the first that answers, and how much of it the user may still take.
    fn space(&self, inode: INodeNo) -> io::Result<(StatVfs, Room)> {
        let quota = self.route(inode).ok().map(|workdir| workdir.quota.clone());
        let is_meant = |volume: &&Arc<Volume>| quota.as_ref().is_none_or(|it| it.volume.index == volume.index);
        let mut answer = Err(Errno::IO.into());
        for volume in self.volumes.iter().filter(is_meant) {
            answer = volume.with_timeout(&self.executor, Volume::space).map(|space| {
                let own = quota.as_ref().filter(|quota| quota.is_trusted());
                let room = own.map_or_else(|| volume.disk.room(&space), |quota| quota.balance_in(&space).room);
                (space, room)
            });
            if answer.is_ok() {
                break;
            }
        }
        answer
    }
}

/// A descriptor for `name` itself, even if it is a symlink.
fn open_child(directory: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(rustix::fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn attr_of(inode: INodeNo, metadata: &Metadata) -> io::Result<FileAttr> {
    let attr = FileAttr::try_from(metadata).map_err(|_| Errno::IO)?;
    Ok(FileAttr { ino: inode, ..attr })
}
