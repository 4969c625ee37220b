//! What one user has on one disk, and whether they may take more.
//!
//! The totals follow every change that passes through the mount. What the server deletes or delivers does not, so they
//! can be too high, and are put right by a census before they cause a refusal.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use fuser::FileHandle;
use parking_lot::{Mutex, RwLock};
use rustix::fs::StatVfs;

use super::files::Open;
use super::passthrough::Meter;
use super::refusal::Refusal;
use super::share::Sharing;
use super::volume::Volume;
use super::{Server, census};
use crate::cache::Room;
use crate::error::Cause;
use crate::text;

/// A census is trusted for this long, or for so many times as long as it took.
const CENSUS_LIFETIME: (Duration, u32) = (Duration::from_secs(10), 20);
const FREEING_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Quota {
    pub uid: u32,
    pub volume: Arc<Volume>,
    pub files: RwLock<HashMap<FileHandle, Arc<Open>>>,
    /// Whether a thread is following its passed-through files.
    pub watched: AtomicBool,
    /// This is held for reading while deleted files are closed, which is when the disk gets their blocks back.
    pub freeing: RwLock<()>,
    /// The kernel writes many of a mapping's pages at once. They take turns, or all would count on the same room.
    pub writing_back: Mutex<()>,
    sharing: Sharing,
    server: Arc<dyn Server>,
    totals: Mutex<Totals>,
    census_lock: Mutex<()>,
}

#[derive(Default)]
struct Totals {
    named: Room,
    /// Deleted files that are still in use, which no census finds.
    unnamed: Room,
    /// Until the first census, everything on the disk may be this user's.
    counted: bool,
    trusted_until: Option<Instant>,
}

impl Totals {
    fn column(&mut self, named: bool) -> &mut Room {
        if named { &mut self.named } else { &mut self.unnamed }
    }
}

/// What the user and the disk have at one moment.
pub struct Balance {
    /// What is above the floor, for all users.
    free: Room,
    /// What everything on the disk takes.
    used: Room,
    /// What this user takes.
    held: Room,
    /// What the user may still take.
    pub room: Room,
}

impl Quota {
    pub fn new(uid: u32, volume: Arc<Volume>, sharing: Sharing, server: Arc<dyn Server>) -> Arc<Self> {
        Arc::new(Self {
            uid,
            volume,
            files: RwLock::default(),
            watched: false.into(),
            freeing: RwLock::default(),
            writing_back: Mutex::default(),
            sharing,
            server,
            totals: Mutex::default(),
            census_lock: Mutex::default(),
        })
    }

    /// Calls for a new census, since the server has moved or deleted some of the user's files.
    pub fn invalidate(&self) {
        self.totals.lock().trusted_until = None;
    }

    /// Whether the last census is recent enough for the totals to cause a refusal.
    pub fn is_trusted(&self) -> bool {
        self.totals.lock().trusted_until.is_some_and(|until| Instant::now() < until)
    }

    pub fn balance(&self) -> io::Result<Balance> {
        Ok(self.balance_in(&self.volume.space()?))
    }

    pub fn balance_in(&self, space: &StatVfs) -> Balance {
        let used = Room {
            bytes: i128::from(space.f_blocks.saturating_sub(space.f_bfree)) * i128::from(space.f_frsize),
            inodes: space.f_files.saturating_sub(space.f_ffree).into(),
        };
        let (free, totals) = (self.volume.disk.room(space), self.totals.lock());
        let held = if totals.counted { totals.named.merge(totals.unnamed, |a, b| a.max(0) + b) } else { used };
        Balance { free, used, held, room: held.merge(free, |held, free| self.sharing.room(held, free)) }
    }

    /// Whether `wanted` fits as the disk is, with nothing evicted for it.
    pub fn has_room(&self, wanted: Room) -> bool {
        let fits = |balance: Balance| balance.room.holds(wanted);
        match self.balance() {
            Ok(balance) if balance.free.holds(wanted) => fits(balance) || self.recount().is_ok_and(fits),
            _ => false,
        }
    }

    /// Makes room for `wanted`, or refuses it.
    pub fn admit(&self, wanted: Room) -> io::Result<()> {
        if self.balance()?.room.holds(wanted) {
            return Ok(());
        }
        let mut now = self.recount()?;
        let needed = self.sharing.needed(now.held.bytes, wanted.bytes);
        // Nothing is evicted for what could never fit.
        if now.room.bytes < wanted.bytes && needed <= now.free.bytes + now.used.bytes {
            now = self.evict_until(needed)?;
        }
        // Eviction goes by bytes, so inodes are won by asking for one more than there are, for as long as that helps.
        while now.room.bytes >= wanted.bytes && !now.room.holds(wanted) {
            let before = now.free.inodes;
            now = self.evict_until(now.free.bytes + 1)?;
            if now.free.inodes <= before {
                break;
            }
        }
        if !now.room.holds(wanted) {
            drop(self.freeing.try_write_for(FREEING_TIMEOUT));
            now = self.balance()?;
        }
        if now.room.holds(wanted) { Ok(()) } else { Err(self.refusal(&now, wanted).into()) }
    }

    /// Whether `bytes` would leave the user no further beyond their room than half of the floor, and leave other users
    /// about half of what the user's share does.
    pub fn may_overdraw(&self, bytes: u64) -> bool {
        let Ok(Balance { free, held, room, .. }) = self.balance() else { return false };
        // On a disk that is at its floor, other users have nothing to lose.
        let starves_others = free.bytes > 0 && free.bytes - i128::from(bytes) < held.bytes / 20;
        room.bytes + i128::from(self.volume.disk.floor / 2) >= bytes.into()
            && !(self.sharing == Sharing::Shared && starves_others)
    }

    fn evict_until(&self, free_bytes: i128) -> io::Result<Balance> {
        self.server.make_room(&self.volume.disk, free_bytes.try_into().unwrap_or(u64::MAX));
        self.balance()
    }

    /// Takes a census if the totals may be wrong. If it fails, they stay as they are.
    fn recount(&self) -> io::Result<Balance> {
        let _one_at_a_time = self.census_lock.lock();
        if self.sharing == Sharing::Shared && !self.is_trusted() {
            // Open files of a container that was removed have lost their names unnoticed.
            self.open_files().iter().for_each(|open| drop(open.measure()));
            let started = Instant::now();
            // This is set first, so that an invalidation that comes during the census survives it.
            self.totals.lock().trusted_until = Some(started);
            let found = census::take(&self.volume.root, self.uid);
            let mut totals = self.totals.lock();
            let life =
                found.as_ref().map_or(Duration::ZERO, |_| CENSUS_LIFETIME.0.max(started.elapsed() * CENSUS_LIFETIME.1));
            totals.trusted_until = totals.trusted_until.map(|_| Instant::now() + life);
            if let Ok(found) = found {
                (totals.named, totals.counted) = (found, true);
            }
        }
        self.balance()
    }

    pub fn open_files(&self) -> Vec<Arc<Open>> {
        self.files.read().values().cloned().collect()
    }

    fn refusal(&self, now: &Balance, wanted: Room) -> Refusal {
        let disk = &self.volume.disk;
        if !now.free.holds(wanted) {
            return Refusal::of(libc::ENOSPC, disk.full(wanted.bytes.try_into().unwrap_or(u64::MAX)));
        }
        let size = |bytes: i128| text::size(bytes.try_into().unwrap_or(0));
        let (what, held, free) = match now.room.bytes < wanted.bytes {
            true => ("the disk", size(now.held.bytes), size(now.free.bytes)),
            false => ("its inodes", now.held.inodes.to_string(), now.free.inodes.to_string()),
        };
        let message = format!(
            "no space left in `{}`: the user's share of {what} is used up, with {held} held and {free} above the floor",
            disk.directory.display()
        );
        let hint =
            "A user may take nine tenths of what others leave; delete files or containers, or free some of the disk";
        Refusal::of(libc::ENOSPC, Cause::Full.fault(message).hint(hint))
    }
}

/// One file's entry in its quota's totals.
pub struct Usage {
    quota: Arc<Quota>,
    seen: Mutex<Seen>,
    pub meter: Meter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Seen {
    blocks: u64,
    named: bool,
}

impl Seen {
    fn of(metadata: &Metadata) -> Self {
        Self { blocks: metadata.blocks(), named: metadata.nlink() > 0 }
    }

    fn size(self) -> Room {
        Room { bytes: i128::from(self.blocks) * 512, inodes: 1 }
    }
}

impl Usage {
    /// A file that is not `new` is in the totals already.
    pub fn enter(quota: &Arc<Quota>, metadata: &Metadata, new: bool) -> Arc<Self> {
        let seen = Seen::of(metadata);
        if new || !seen.named {
            *quota.totals.lock().column(seen.named) += seen.size();
        }
        Arc::new(Self { quota: quota.clone(), seen: Mutex::new(seen), meter: Meter::default() })
    }

    /// Enters what the file takes now in the totals.
    pub fn observe(&self, metadata: &Metadata) {
        let (mut seen, now) = (self.seen.lock(), Seen::of(metadata));
        if *seen != now {
            let mut totals = self.quota.totals.lock();
            *totals.column(seen.named) -= seen.size();
            *totals.column(now.named) += now.size();
            *seen = now;
        }
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        let seen = *self.seen.get_mut();
        if !seen.named {
            self.quota.totals.lock().unnamed -= seen.size();
        }
    }
}
