//! One cache directory: its layout, lock, free space and health.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::fs::StatVfs;

use super::background::Background;
use super::health::Trials;
use super::seat::{self, Seat};
use super::serials::Lease;
use crate::config::Config;
use crate::error::{Cause, During, Fault, Result};
use crate::store::range_lock::open_to_lock;
use crate::store::{DiskThreads, Epoch, Peers, SparseFile};
use crate::text;

/// The version of everything under a cache directory.
pub(super) const FORMAT: &str = "v1";
const DEFAULT_FLOOR: u64 = 1 << 30;
const INODE_FLOOR: u64 = 16384;

/// An amount of a disk. As room, it is negative below the floor.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub bytes: i128,
    pub inodes: i128,
}

impl Room {
    pub const fn of_bytes(bytes: u64) -> Self {
        Self { bytes: bytes as i128, inodes: 0 }
    }

    /// A file that exists may grow while inodes are short.
    pub fn holds(self, wanted: Self) -> bool {
        self.bytes >= wanted.bytes && self.inodes.max(0) >= wanted.inodes
    }

    pub fn merge(self, other: Self, merge: impl Fn(i128, i128) -> i128) -> Self {
        Self { bytes: merge(self.bytes, other.bytes), inodes: merge(self.inodes, other.inodes) }
    }
}

impl std::ops::AddAssign for Room {
    fn add_assign(&mut self, other: Self) {
        *self = self.merge(other, i128::saturating_add);
    }
}

impl std::ops::SubAssign for Room {
    fn sub_assign(&mut self, other: Self) {
        *self = self.merge(other, i128::saturating_sub);
    }
}

pub(super) struct Inodes {
    pub free: u64,
    pub total: u64,
}

pub struct Disk {
    /// Unique in this process.
    pub(super) number: u64,
    pub directory: PathBuf,
    root: PathBuf,
    /// Where this node keeps what it does not share: its containers, their history and its log.
    home: PathBuf,
    /// These two are absent if this node has the directory to itself.
    pub(super) seat: Option<Arc<Seat>>,
    pub(super) peers: Option<Arc<Peers>>,
    pub(super) epoch: Epoch,
    device: u64,
    pub floor: u64,
    pub(super) reserved: AtomicU64,
    failed: AtomicBool,
    trials: Trials,
    pub(super) lease: Lease,
    pub(super) threads: Arc<DiskThreads>,
    background: Arc<Background>,
    /// What was above the floor at the latest look, before reservations.
    last_room: Mutex<Room>,
}

impl Disk {
    /// Makes the layout and takes the directory for one node alone, or returns `None` if another node uses it.
    pub fn lock(directory: &Path) -> Result<Option<File>> {
        // The time tells one holder of the lock from the next; see `epoch_of`.
        let lock = lock_with(directory, File::try_lock)?;
        lock.iter().try_for_each(|lock| lock.set_modified(SystemTime::now())).during(|| cannot_use(directory))?;
        Ok(lock)
    }

    /// As [`Self::lock`], for a node that shares the directory with others, each of which has a [`Seat`].
    pub(super) fn lock_shared(directory: &Path) -> Result<Option<File>> {
        lock_with(directory, File::try_lock_shared)
    }

    /// For a node that has the directory to itself.
    pub fn open(directory: &Path, config: &Config) -> Result<Self> {
        Self::open_with(directory, config, None)
    }

    pub fn open_with(directory: &Path, config: &Config, seat: Option<Seat>) -> Result<Self> {
        let root = directory.join(FORMAT);
        let epoch = seat.as_ref().map_or_else(|| current_epoch(&root), Seat::epoch)?;
        let home = seat::home_of(&root, seat.as_ref().map_or(0, |seat| seat.number));
        let threads = DiskThreads::of(epoch, &root);
        let peers =
            Peers { locks: root.join("locks"), turns: root.join("turns"), own: home.clone(), threads: threads.clone() };
        let space = rustix::fs::statvfs(&root)?;
        let floor = config.min_free.map_or(DEFAULT_FLOOR.min(space.f_blocks * space.f_frsize / 20), |floor| floor.0);
        let device = root.metadata()?.dev();
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let disk = Self {
            number: NUMBERS.fetch_add(1, Ordering::Relaxed),
            lease: Lease::new(root.join("serials")),
            threads,
            peers: seat.is_some().then(|| peers.into()),
            seat: seat.map(Arc::new),
            home,
            background: Arc::default(),
            last_room: Mutex::default(),
            directory: directory.to_owned(),
            root,
            epoch,
            device,
            floor,
            reserved: 0.into(),
            failed: false.into(),
            trials: Trials::default(),
        };
        disk.refresh_space();
        Ok(disk)
    }

    pub fn resources(&self) -> PathBuf {
        self.root.join("resources")
    }

    pub(super) fn resource_file(&self, id: &str, extension: &str) -> PathBuf {
        self.root.join(format!("resources/{id}.{extension}"))
    }

    /// This waits for the disk.
    pub(super) fn load_content(&self, id: &str, extension: &str) -> Result<Arc<SparseFile>> {
        SparseFile::load(self.resource_file(id, extension), self.epoch, self.peers.clone())
    }

    pub fn containers(&self) -> PathBuf {
        self.home.join("containers")
    }

    pub fn scratch(&self) -> PathBuf {
        self.home.join("scratch")
    }

    pub fn history(&self) -> PathBuf {
        self.home.join("history")
    }

    pub fn log(&self) -> PathBuf {
        self.home.join("node.log")
    }

    pub(super) fn scrub_schedule(&self) -> PathBuf {
        self.root.join("scrub")
    }

    pub fn available(&self) -> u64 {
        rustix::fs::statvfs(&self.root).map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// What is above the floor. Root's reserved blocks do not count as free.
    pub fn room(&self, space: &StatVfs) -> Room {
        let mut room = self.room_before_reservations(space);
        room -= Room::of_bytes(self.reserved());
        room
    }

    fn room_before_reservations(&self, space: &StatVfs) -> Room {
        let available = i128::from(space.f_bavail) * i128::from(space.f_frsize);
        // A file system that makes inodes as it needs them reports none.
        let free_inodes = if space.f_files == 0 { u64::MAX } else { space.f_ffree };
        Room {
            bytes: available - i128::from(self.floor),
            inodes: i128::from(free_inodes) - i128::from(self.inode_floor(space)),
        }
    }

    fn inode_floor(&self, space: &StatVfs) -> u64 {
        if self.floor == 0 { 0 } else { INODE_FLOOR.min(space.f_files / 20) }
    }

    /// The bytes that may still be written; negative below the floor, and when no inode is left above it.
    pub fn headroom(&self) -> i128 {
        self.headroom_in(self.look_at_space())
    }

    /// As [`Self::headroom`], without ever blocking. Where asking would take a server, the latest answer is used.
    pub(super) fn recent_headroom(&self) -> i128 {
        if self.threads.is_local() { self.headroom() } else { self.headroom_in(*self.last_room.lock()) }
    }

    /// Renews the answer that [`Self::recent_headroom`] uses.
    pub fn refresh_space(&self) {
        if !self.threads.is_local() {
            self.look_at_space();
        }
    }

    fn look_at_space(&self) -> Room {
        let unknown = Room { bytes: -i128::from(self.floor), inodes: 1 };
        let room = rustix::fs::statvfs(&self.root).map_or(unknown, |space| self.room_before_reservations(&space));
        *self.last_room.lock() = room;
        room
    }

    fn headroom_in(&self, room: Room) -> i128 {
        let bytes = room.bytes - i128::from(self.reserved());
        if room.inodes > 0 { bytes } else { bytes.min(-1) }
    }

    /// Returns `None` for a file system that makes inodes as it needs them.
    pub(super) fn inodes(&self) -> Option<Inodes> {
        let space = rustix::fs::statvfs(&self.root).ok().filter(|space| space.f_files > 0)?;
        Some(Inodes { free: space.f_favail, total: space.f_files })
    }

    /// Queues a small job that nobody should wait for. One that hangs marks the disk as stalled.
    pub(super) fn in_background(self: &Arc<Self>, job: impl FnOnce(&Self) + Send + 'static) {
        let disk = self.clone();
        self.background.push(move || disk.trials.time(|| job(&disk)));
    }

    /// Waits for the jobs that have been queued so far, unless the disk stalls.
    pub(super) fn await_background(&self) {
        self.background.wait(|| self.is_stalled());
    }

    pub(super) fn reserved(&self) -> u64 {
        self.reserved.load(Ordering::Relaxed)
    }

    pub(super) fn shares_space_with(&self, other: &Self) -> bool {
        self.device == other.device
    }

    pub fn full(&self, needed: u64) -> Fault {
        if let Some(space) = rustix::fs::statvfs(&self.root).ok().filter(|space| self.room(space).inodes <= 0) {
            let (free, floor, place) = (space.f_ffree, self.inode_floor(&space), self.directory.display());
            return Cause::Full
                .fault(format!("no inodes left in `{place}`: {free} are free, and the floor is {floor}"))
                .hint("Remove containers, or delete other files from the disk");
        }
        let room = text::size(self.headroom().try_into().unwrap_or(0));
        let (needed, floor, place) = (text::size(needed), text::size(self.floor), self.directory.display());
        Cause::Full
            .fault(format!("no space left in `{place}`: {needed} more are needed, {room} may be used, and the free-space floor is {floor}"))
            .hint("Remove containers, free some of the disk, or lower `min_free` in the node's config")
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// Whether a trial write is overdue. Work that can be done elsewhere or later then keeps off the disk.
    pub fn is_stalled(&self) -> bool {
        self.trials.is_overdue()
    }

    /// A trial that is cheap enough to make often: removing what is not there waits for a thaw, and touches nothing.
    pub fn await_thaw(&self) {
        let _ = self.trials.time(|| std::fs::remove_file(self.root.join(".absent")));
    }

    /// Tries the disk. One that fails is not used again until the server restarts; being full is no failure.
    pub fn check(&self) -> bool {
        if !self.has_failed() {
            let probe = self.resources().join("probe");
            let passing = [libc::ENOSPC, libc::EDQUOT, libc::EMFILE, libc::ENFILE, libc::ENOMEM];
            let result = self.trials.time(|| File::create(&probe).map(|_| drop(std::fs::remove_file(&probe))));
            if let Some(error) = result.err().filter(|error| !passing.contains(&error.raw_os_error().unwrap_or(0))) {
                tracing::error!(directory = &*self.directory.to_string_lossy(), %error, "a cache directory has failed and is dropped");
                self.failed.store(true, Ordering::Relaxed);
            }
        }
        !self.has_failed()
    }
}

/// Makes the layout, and returns the lock file if `try_lock` has got it.
fn lock_with(directory: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<File>> {
    let attempt = || -> Result<Option<File>> {
        let root = directory.join(FORMAT);
        make_private(&root)?;
        let metadata = std::fs::symlink_metadata(&root)?;
        if !metadata.is_dir() || metadata.uid() != rustix::process::geteuid().as_raw() {
            return Err(Fault::other(format!("`{}` belongs to another user", root.display())));
        }
        rustix::fs::chmod(&root, rustix::fs::Mode::RWXU)?;
        make_private(&root.join("resources")).and_then(|()| make_home(&root))?;
        let lock = open_to_lock(&root.join("lock"))?;
        match try_lock(&lock) {
            Ok(()) => Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    };
    attempt().during(|| cannot_use(directory))
}

pub(super) fn cannot_use(directory: &Path) -> String {
    format!("Cannot use the cache directory `{}`", directory.display())
}

pub(super) fn make_home(home: &Path) -> std::io::Result<()> {
    ["containers", "scratch"].iter().try_for_each(|area| make_private(&home.join(area)))
}

fn make_private(directory: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

pub(super) fn current_epoch(root: &Path) -> Result<Epoch> {
    epoch_of(root, crate::kernel::mount_instance(root)?)
}

pub fn boot_id() -> Result<String> {
    Ok(fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// Where the kernel cannot tell one mount from the next, each holder of the lock starts an epoch. The lock's open file
/// keeps the file system mounted for as long as that lasts.
fn epoch_of(root: &Path, mount: Option<u64>) -> Result<Epoch> {
    let fingerprint = match mount {
        Some(mount) => text::fingerprint(&(boot_id()?, mount))?,
        None => text::fingerprint(&(boot_id()?, root, fs_err::metadata(root.join("lock"))?.modified()?))?,
    };
    u128::from_str_radix(&fingerprint, 16).map(Epoch).map_err(Fault::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unidentified_mount_has_a_new_epoch_for_each_holder_of_the_lock() {
        let directory = tempfile::tempdir().unwrap();
        let epochs = || [None, Some(7)].map(|mount| epoch_of(&directory.path().join(FORMAT), mount).unwrap());
        // A process that another test is just starting may have the last lock open for a moment.
        let lock = || std::iter::repeat_with(|| Disk::lock(directory.path()).unwrap()).flatten().next();
        let held = lock();
        let first = epochs();
        assert!(Disk::lock(directory.path()).unwrap().is_none() && epochs() == first);
        drop(held);
        let _held = lock();
        assert!(epochs()[0] != first[0] && epochs()[1] == first[1]);
    }
}
