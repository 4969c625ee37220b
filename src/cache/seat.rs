//! A node's place in a cache directory that it shares with the user's other nodes.
//!
//! All that the nodes must know of each other are locks on bytes of the file `seats`, so one that is killed leaves
//! nothing to clean up. The supervisor keeps that file open, so that a node's locks outlast its servers.
//!
//! | Byte | Lock |
//! |---|---|
//! | 0 | That of a node that is joining |
//! | 1 | Shared by all the nodes that run |
//! | 2 + N | That of the node on seat N |
//! | One for each [`Subject`] | Shared by the nodes that hold it, or that of the one that deletes it |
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
use super::news::Bulletin;
use crate::error::{During, Result};
use crate::store::Epoch;
use crate::store::range_lock::{Lock, NAMED_BYTES, byte_of, is_locked, open_to_lock};

const ENTRANCE: Range<u64> = 0..1;
const PRESENCE: Range<u64> = 1..2;
/// In each seat's home: an empty file for each resource that another node has found rotten, until it is acted on.
const ROTTEN: &str = "rotten";
const SUBJECTS: Range<u64> = 1 << 16..NAMED_BYTES.end;

/// What a lock keeps from being deleted.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    /// The resource with this serial. Those that a job holds were mostly made together, so the kernel can join their
    /// locks into one, which matters because it goes through all locks whenever one is set.
    Resource(u64),
    /// The files with this id, which may have no record yet.
    Draft(&'a str),
}

impl Subject<'_> {
    fn byte(self) -> Range<u64> {
        match self {
            Self::Resource(serial) => SUBJECTS.start + serial..SUBJECTS.start + serial + 1,
            Self::Draft(id) => byte_of(id),
        }
    }
}

pub struct Seat {
    pub number: u64,
    root: PathBuf,
    locks: File,
    /// How many pins this server has on each byte.
    pins: Mutex<HashMap<Range<u64>, usize>>,
    pub(super) bulletin: Bulletin,
}

/// Where the node on a seat keeps what is its own. The first seat's place is that of a node that shares nothing.
pub(super) fn home_of(root: &Path, seat: u64) -> PathBuf {
    if seat == 0 { root.to_owned() } else { root.join(format!("nodes/{seat}")) }
}

/// The numbers of the seats that have ever been taken.
pub(super) fn seats_in(root: &Path) -> Vec<u64> {
    let names = root.join("nodes").read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    [0].into_iter().chain(names.filter_map(|name| name.to_str()?.parse().ok())).collect()
}

impl Seat {
    /// Takes the first free seat among `wanted`. Returns its number and the two files whose locks keep it, of which
    /// [`Self::new`] takes the second. Returns `None` if all are taken, or a node has the directory to itself.
    pub fn take(directory: &Path, wanted: Range<u64>) -> Result<Option<(u64, [File; 2])>> {
        let Some(lock) = Disk::lock_shared(directory)? else { return Ok(None) };
        let root = directory.join(FORMAT);
        let attempt = || -> Result<_> {
            let locks = open_to_lock(&root.join("seats"))?;
            Lock::Exclusive.set(&locks, &ENTRANCE)?;
            if Lock::Exclusive.try_set(&locks, &PRESENCE)? {
                // These are left by nodes that were killed.
                let _ = std::fs::remove_dir_all(root.join("turns"));
                lock.set_modified(SystemTime::now())?;
                locks.write_all_at(&current_epoch(&root)?.0.to_le_bytes(), 0)?;
            }
            Lock::Shared.set(&locks, &PRESENCE)?;
            Lock::Unlocked.set(&locks, &ENTRANCE)?;
            fs_err::create_dir_all(root.join("turns"))?;
            for number in wanted {
                if Lock::Exclusive.try_set(&locks, &(number + 2..number + 3))? {
                    let home = home_of(&root, number);
                    // What was found rotten before concerns no task of this node.
                    let _ = std::fs::remove_dir_all(home.join(ROTTEN));
                    make_home(&home).and_then(|()| fs_err::create_dir(home.join(ROTTEN)))?;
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
        let pinned: RangeSet<u64> = pins.keys().cloned().collect();
        Ok(pinned.gaps(&SUBJECTS).try_for_each(|gap| Lock::Unlocked.try_set(&self.locks, &gap).map(drop))?)
    }

    /// Tells the other nodes that their tasks may have read wrong bytes of a resource: of the file at `offset`, which
    /// came so from the source, or else of any part.
    pub(super) fn report_rot(&self, id: &str, offset: Option<u64>) {
        let name = offset.map_or_else(|| id.to_owned(), |offset| format!("{id}@{offset}"));
        for number in seats_in(&self.root).into_iter().filter(|number| *number != self.number) {
            let _ = File::create(home_of(&self.root, number).join(ROTTEN).join(&name));
        }
    }

    /// Calls `act` with each id and offset that the other nodes have reported. A report stays until that has returned.
    pub(super) fn take_reports_of_rot(&self, act: impl Fn(&str, Option<u64>)) {
        for report in home_of(&self.root, self.number).join(ROTTEN).read_dir().into_iter().flatten().flatten() {
            let name = report.file_name().to_string_lossy().into_owned();
            let (id, offset) = name.split_once('@').unwrap_or((&name, ""));
            act(id, offset.parse().ok());
            let _ = std::fs::remove_file(report.path());
        }
    }
}

/// Keeps other nodes from deleting a resource. The default is for a directory that is not shared.
#[derive(Default)]
pub(super) struct Pin(Option<(Arc<Seat>, Range<u64>)>);

impl Pin {
    /// Returns `None` if the subject is being deleted.
    pub fn new(disk: &Disk, subject: Subject<'_>) -> Option<Self> {
        let Some(seat) = &disk.seat else { return Some(Self::default()) };
        let (mut pins, byte) = (seat.pins.lock(), subject.byte());
        if !pins.contains_key(&byte) && !Lock::Shared.try_set(&seat.locks, &byte).ok()? {
            return None;
        }
        *pins.entry(byte.clone()).or_default() += 1;
        Some(Self(Some((seat.clone(), byte))))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Some((seat, byte)) = &self.0 else { return };
        let mut pins = seat.pins.lock();
        if let Some(count) = pins.remove(byte).filter(|count| *count > 1) {
            pins.insert(byte.clone(), count - 1);
        } else {
            let _ = Lock::Unlocked.try_set(&seat.locks, byte);
        }
    }
}

/// Keeps all nodes from holding a resource, so that it can be deleted.
pub(super) struct Seized(Option<File>);

impl Drop for Seized {
    fn drop(&mut self) {
        // A worker that is being started may have a copy of the descriptor for a moment.
        let _ = self.0.as_ref().map(|locks| Lock::Unlocked.try_set(locks, &SUBJECTS));
    }
}

/// What a disk does only if it is shared.
impl Disk {
    /// Returns `None` if some node holds the subject, or is deleting it.
    pub(super) fn seize(&self, subject: Subject<'_>) -> Option<Seized> {
        let Some(seat) = &self.seat else { return Some(Seized(None)) };
        let Ok(locks) = open_to_lock(&seat.root.join("seats")) else {
            return self.has_failed().then_some(Seized(None));
        };
        Lock::Exclusive.try_set(&locks, &subject.byte()).ok()?.then(|| Seized(Some(locks)))
    }

    pub(super) fn has_running_peers(&self) -> bool {
        self.seat.as_ref().is_some_and(|seat| is_locked(&seat.locks, &PRESENCE).unwrap_or(true))
    }

    pub(super) fn is_held_by_peer(&self, serial: u64) -> bool {
        let byte = Subject::Resource(serial).byte();
        self.seat.as_ref().is_some_and(|seat| is_locked(&seat.locks, &byte).unwrap_or(true))
    }

    pub(super) fn is_pinned_here(&self, serial: u64) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.pins.lock().contains_key(&Subject::Resource(serial).byte()))
    }

    /// Has the other nodes look at a resource again.
    pub(super) fn announce(&self, id: &str) {
        self.seat.iter().for_each(|seat| seat.bulletin.post(id));
    }

    /// As [`Self::announce`], when this node has begun or ceased to hold the resource. That is no news while another does.
    pub(super) fn announce_hold(&self, id: &str, serial: u64) {
        if !self.is_held_by_peer(serial) {
            self.announce(id);
        }
    }
}
