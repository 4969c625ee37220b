//! A node's place in a cache directory that it shares with the user's other nodes.
//!
//! All that the nodes must know of each other are locks on bytes of the file `seats`, so one that is killed leaves
//! nothing to clean up. The supervisor keeps that file open, so that a node's locks outlast its servers.
//!
//! | Byte | Lock |
//! |---|---|
//! | 0 | Shared by all the nodes that run |
//! | 1 + N | That of the node on seat N |
//! | One for each resource | Shared by the nodes that hold it, or that of the one that deletes it |
//!
//! The file's content is the [`Epoch`] of those that run. Mount namespaces tell one mount by several ids, so the first
//! node chooses it for all.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::Disk;
use super::disk::{FORMAT, cannot_use, current_epoch, make_home};
use super::news::{Bulletin, News};
use crate::error::{During, Result};
use crate::store::Epoch;
use crate::store::range_lock::{Lock, NAMED_BYTES, byte_of, is_locked, open_to_lock};

const PRESENCE: Range<u64> = 0..1;

pub struct Seat {
    pub number: u64,
    root: PathBuf,
    locks: File,
    /// How many holds this server has on each resource.
    pins: Mutex<HashMap<String, usize>>,
    pub(super) bulletin: Bulletin,
}

/// Where the node on a seat keeps what is its own. The first seat's place is that of a node that shares nothing.
pub(super) fn home_of(root: &Path, seat: u64) -> PathBuf {
    if seat == 0 { root.to_owned() } else { root.join(format!("nodes/{seat}")) }
}

impl Seat {
    /// Takes the first free seat among `wanted`. Returns its number and the two files whose locks keep it, of which
    /// [`Self::new`] takes the second. Returns `None` if all are taken, or a node has the directory to itself.
    pub fn take(directory: &Path, wanted: Range<u64>) -> Result<Option<(u64, [File; 2])>> {
        let Some(lock) = Disk::lock_shared(directory)? else { return Ok(None) };
        let root = directory.join(FORMAT);
        let attempt = || -> Result<_> {
            let locks = open_to_lock(&root.join("seats"))?;
            if Lock::Exclusive.try_set(&locks, &PRESENCE)? {
                lock.set_modified(SystemTime::now())?;
                locks.write_all_at(&current_epoch(&root)?.0.to_le_bytes(), 0)?;
            }
            Lock::Shared.set(&locks, &PRESENCE)?;
            for number in wanted {
                if Lock::Exclusive.try_set(&locks, &(number + 1..number + 2))? {
                    make_home(&home_of(&root, number))?;
                    return Ok(Some((number, [lock, locks])));
                }
            }
            Ok(None)
        };
        attempt().during(|| cannot_use(directory))
    }

    /// Only news from now on are read, so make it before the resources are listed.
    pub fn new(directory: &Path, number: u64, locks: File) -> Self {
        let root = directory.join(FORMAT);
        Self { number, bulletin: Bulletin::at(root.join("news"), number), root, locks, pins: Mutex::default() }
    }

    /// A seat that is not taken, for a look at what its node has stored.
    pub fn unlocked(directory: &Path, number: u64) -> Result<Self> {
        Ok(Self::new(directory, number, File::open(directory.join(FORMAT).join("seats"))?))
    }

    pub(super) fn epoch(&self) -> Result<Epoch> {
        let mut bytes = [0; 16];
        Ok(self.locks.read_exact_at(&mut bytes, 0).map(|()| Epoch(u128::from_le_bytes(bytes)))?)
    }

    /// Lets go of the resources that only an earlier server of this node held.
    pub(super) fn release_inherited(&self) -> Result<()> {
        let pins = self.pins.lock();
        let pinned: RangeSet<u64> = pins.keys().map(byte_of).collect();
        Ok(pinned.gaps(&NAMED_BYTES).try_for_each(|gap| Lock::Unlocked.try_set(&self.locks, &gap).map(drop))?)
    }
}

/// Keeps other nodes from deleting a resource. The default is for a directory that is not shared.
#[derive(Default)]
pub(super) struct Pin(Option<(Arc<Seat>, String)>);

impl Pin {
    /// Returns `None` if the resource is being deleted.
    pub fn new(disk: &Disk, id: &str) -> Option<Self> {
        let Some(seat) = &disk.seat else { return Some(Self::default()) };
        let mut pins = seat.pins.lock();
        if !pins.contains_key(id) && !Lock::Shared.try_set(&seat.locks, &byte_of(id)).ok()? {
            return None;
        }
        *pins.entry(id.to_owned()).or_default() += 1;
        Some(Self(Some((seat.clone(), id.to_owned()))))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Some((seat, id)) = &self.0 else { return };
        let mut pins = seat.pins.lock();
        if let Some(count) = pins.remove(id).filter(|count| *count > 1) {
            pins.insert(id.clone(), count - 1);
        } else {
            let _ = Lock::Unlocked.try_set(&seat.locks, &byte_of(id));
        }
    }
}

/// Keeps all nodes from holding a resource, so that it can be deleted.
pub(super) struct Seized(Option<File>);

impl Drop for Seized {
    fn drop(&mut self) {
        // A worker that is being started may have a copy of the descriptor for a moment.
        let _ = self.0.as_ref().map(|locks| Lock::Unlocked.try_set(locks, &NAMED_BYTES));
    }
}

/// What a disk does only if it is shared.
impl Disk {
    /// Returns `None` if some node holds the resource, or is deleting it.
    pub(super) fn seize(&self, id: &str) -> Option<Seized> {
        let Some(seat) = self.seat.as_ref().filter(|_| !self.has_failed()) else { return Some(Seized(None)) };
        let locks = open_to_lock(&seat.root.join("seats")).ok()?;
        Lock::Exclusive.try_set(&locks, &byte_of(id)).ok()?.then(|| Seized(Some(locks)))
    }

    pub(super) fn is_held_by_peer(&self, id: &str) -> bool {
        self.seat.as_ref().is_some_and(|seat| is_locked(&seat.locks, &byte_of(id)).unwrap_or(true))
    }

    pub(super) fn is_pinned_here(&self, id: &str) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.pins.lock().contains_key(id))
    }

    pub(super) fn announce(&self, news: News, id: &str) {
        self.seat.iter().for_each(|seat| seat.bulletin.post(news, id));
    }
}
