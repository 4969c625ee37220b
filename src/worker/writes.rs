//! Keeps a cache disk that hangs from stopping a whole worker, which may read public sources for everyone.
//!
//! A write nearly always ends in the page cache at once, and changing threads for each would slow every transfer. So a
//! thread of the runtime writes by itself as long as that leaves another free. Otherwise it first hands its other work
//! to a new thread.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tokio::sync::Semaphore;

pub struct Writes {
    /// One permit for each thread of the runtime that may wait for a disk.
    in_place: Semaphore,
}

impl Writes {
    pub fn new(threads_that_may_wait: usize) -> Self {
        Self { in_place: Semaphore::new(threads_that_may_wait) }
    }

    /// It is not async, so a job cannot be cancelled while its bytes may still reach the file.
    pub fn write_at(&self, file: &File, bytes: &[u8], offset: u64) -> std::io::Result<()> {
        match self.in_place.try_acquire() {
            Ok(_permit) => file.write_all_at(bytes, offset),
            Err(_) => tokio::task::block_in_place(|| file.write_all_at(bytes, offset)),
        }
    }
}
