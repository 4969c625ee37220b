//! The numbers of resources. They make inode numbers, so none is ever used twice, even by a later server.
//!
//! Each disk stores a lease: a number above all that were given out. Leases are taken in blocks, so that few resources
//! need a write. A resource waits only for the lease on its own disk. The other disks follow in the background, in
//! case that one is lost. Nodes that share their disks each take whole blocks for themselves.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Disk, Disks};
use crate::error::Result;
use crate::store::range_lock::{Lock, open_to_lock};

const BLOCK: u64 = 1024;

pub struct Serials {
    /// Those that are left. A node that has its disks to itself never runs out.
    unused: Mutex<Range<u64>>,
    /// The end of the latest lease that all disks were told of.
    announced: AtomicU64,
}

impl Serials {
    pub fn starting_at(first: u64, disks: &Disks) -> Self {
        let end = if disks.iter().any(|disk| disk.seat.is_some()) { first } else { u64::MAX };
        Self { unused: Mutex::new(first..end), announced: 0.into() }
    }

    /// Returns a new serial, which may be shown only after [`Self::lease`].
    pub fn next(&self, disks: &Disks) -> Result<u64> {
        let mut unused = self.unused.lock();
        if unused.is_empty() {
            *unused = take_block(unused.end, disks.answering().map(Arc::as_ref))?;
        }
        unused.start += 1;
        Ok(unused.start - 1)
    }

    /// Makes sure that no later server gives out `serial`. This may wait for `disk`, but for no other.
    pub fn lease(&self, serial: u64, disk: &Disk, all: &Disks) -> Result<()> {
        let end = (serial + 1).next_multiple_of(BLOCK);
        if self.announced.fetch_max(end, Ordering::Relaxed) < end {
            all.iter().for_each(|other| other.in_background(move |other| _ = other.lease.extend(end)));
        }
        disk.lease.extend(end)
    }
}

/// Leases serials from `first` on that no other node of these disks gives out.
pub(super) fn take_block<'a>(first: u64, disks: impl Iterator<Item = &'a Disk>) -> Result<Range<u64>> {
    let mut leases: Vec<&Lease> = disks.map(|disk| &disk.lease).collect();
    // Nodes may list their disks in any order, and must lock them in the same.
    leases.sort_by_key(|lease| &lease.path);
    let _locks = leases.iter().map(|lease| lease.lock()).collect::<Result<Vec<_>>>()?;
    let start = leases.iter().map(|lease| lease.stored_end()).fold(first, u64::max);
    let end = (start + 1).next_multiple_of(BLOCK);
    leases.iter().try_for_each(|lease| lease.extend(end)).map(|()| start..end)
}

/// One disk's lease.
pub struct Lease {
    path: PathBuf,
    /// What this server knows to be stored.
    end: Mutex<u64>,
}

impl Lease {
    pub fn new(path: PathBuf) -> Self {
        Self { path, end: Mutex::new(0) }
    }

    pub fn stored_end(&self) -> u64 {
        std::fs::read_to_string(&self.path).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    fn lock(&self) -> Result<File> {
        let file = open_to_lock(&self.path)?;
        Lock::Exclusive.set(&file, &(0..1)).map(|()| file)
    }

    /// Numbers only grow, so writing over the old one needs no truncation that a crash could interrupt.
    fn extend(&self, end: u64) -> Result<()> {
        let mut known = self.end.lock();
        if *known < end {
            let mut file = fs_err::OpenOptions::new().write(true).create(true).open(&self.path)?;
            file.write_all(end.to_string().as_bytes())?;
            *known = end;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::cache::fixture::Fixture;

    #[tokio::test]
    async fn a_serial_is_not_used_again_after_its_disk_is_lost() {
        let mut fixture = Fixture::new(2, "");
        let resource = fixture.add("a", 0).resource.clone();
        fixture.settle();
        std::fs::remove_dir_all(&resource.account.disk().directory).unwrap();
        fixture.restart();
        assert!(fixture.add("b", 0).resource.record.serial > resource.record.serial);
    }
}
