//! Compares a worker's real memory with what the server has charged for it and its jobs.
//!
//! Measuring the process covers every decoder's window and every table without their help. It cannot tell whose the
//! memory is, so the job that notices an excess pays for it. Each growing job looks often, and mostly finds its own.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::unistd::{SysconfVar, sysconf};

use super::budget::{CLIENT_BYTES, WORKER_BYTES};

/// A job that has to ask for memory asks for this much to spare, or for a quarter of what it has if that is more.
const MIN_SPARE_BYTES: u64 = 2 << 20;
/// A job with more than this first has the allocator return what is free, which takes too long to do for all.
const LARGE_ALLOWANCE_BYTES: u64 = 16 << 20;

pub struct Meter {
    statm: File,
    charged: AtomicU64,
}

/// One job's part of what is charged. It counts until this is dropped.
pub struct Allowance {
    meter: Arc<Meter>,
    bytes: AtomicU64,
}

impl Meter {
    pub fn new() -> std::io::Result<Arc<Self>> {
        Ok(Arc::new(Self { statm: File::open("/proc/self/statm")?, charged: WORKER_BYTES.into() }))
    }

    pub fn allow(self: &Arc<Self>, bytes: u64) -> Allowance {
        let allowance = Allowance { meter: self.clone(), bytes: 0.into() };
        allowance.add(bytes);
        allowance
    }

    /// Returns freed memory to the kernel if the process has more than is charged. The allocator would keep it.
    pub fn trim(&self) {
        if self.excess() > 0 {
            crate::sys::release_free_memory();
        }
    }

    /// Whether the process has more than its running jobs explain, even if each has two buffers for a moment. Idle
    /// connections keep theirs, and nobody is charged for those.
    pub fn has_uncharged_buffers(&self) -> bool {
        self.excess() > CLIENT_BYTES + (self.charged.load(Ordering::Relaxed) - WORKER_BYTES)
    }

    fn excess(&self) -> u64 {
        self.anonymous_bytes().unwrap_or(0).saturating_sub(self.charged.load(Ordering::Relaxed))
    }

    fn anonymous_bytes(&self) -> Option<u64> {
        let mut line = [0; 160];
        let length = self.statm.read_at(&mut line, 0).ok()?;
        let mut pages = str::from_utf8(&line[..length]).ok()?.split(' ').skip(1).map(str::parse::<u64>);
        let (resident, file_backed) = (pages.next()?.ok()?, pages.next()?.ok()?);
        Some(resident.saturating_sub(file_backed) * sysconf(SysconfVar::PAGE_SIZE).ok()?? as u64)
    }
}

impl Allowance {
    /// How much the job must ask for before it goes on, if anything.
    pub fn shortfall(&self) -> Option<u64> {
        if self.bytes() > LARGE_ALLOWANCE_BYTES {
            self.meter.trim();
        }
        let excess = self.meter.excess();
        (excess > 0).then(|| excess + MIN_SPARE_BYTES.max(self.bytes() / 4))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn add(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.meter.charged.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.meter.charged.fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_beyond_the_allowances_is_a_shortfall() {
        let meter = Meter::new().unwrap();
        let (job, ample) = (meter.allow(1 << 20), meter.allow(1 << 40));
        let table = std::hint::black_box(vec![1u8; 32 << 20]);
        assert_eq!(job.shortfall(), None);
        drop(ample);
        assert!(job.shortfall().unwrap() > 16 << 20);
        drop(table);
    }
}
