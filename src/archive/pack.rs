//! Writes a pack from front to back, through the page cache or past it, whichever this machine does faster.
//!
//! The page cache usually wins. But a virtual machine that hands free memory back to its host pays for every fresh
//! page, and there a fast disk takes the same bytes in a fraction of the time. Nothing reads a pack before it is
//! whole, so mixing the two ways is safe.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use aligned_vec::{AVec, ConstAlign};
use rustix::fs::{OFlags, fcntl_setfl};

/// Small enough to still be in the processor's cache when it is written.
pub const CHUNK_BYTES: usize = 512 << 10;
/// At this pace the page cache keeps up with any decoder, and what it holds need not be read back.
const FAST_ENOUGH: Duration = Duration::from_micros(250);
/// The slower way gets one chunk in so many, in case it has become the faster.
const TRIAL_INTERVAL: u64 = 32;

pub type Chunk = AVec<u8, ConstAlign<4096>>;

pub fn empty_chunk() -> Chunk {
    Chunk::new(0)
}

pub struct PackWriter<'a> {
    file: &'a File,
    pub written: u64,
    pub crc: crc32fast::Hasher,
    /// Recent times for one chunk.
    cached: Duration,
    direct: Duration,
}

impl<'a> PackWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, written: 0, crc: crc32fast::Hasher::new(), cached: Duration::ZERO, direct: Duration::ZERO }
    }

    /// Only the last chunk may be short.
    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.crc.update(chunk);
        let trial = (self.written / CHUNK_BYTES as u64).is_multiple_of(TRIAL_INTERVAL);
        let go_direct = chunk.len() == CHUNK_BYTES && self.cached > FAST_ENOUGH && (self.direct < self.cached) != trial;
        let started = Instant::now();
        // Not every file system can write past the cache.
        let went_direct = go_direct && self.write_direct(chunk)?;
        if !went_direct {
            self.file.write_all_at(chunk, self.written)?;
        }
        let average = if went_direct { &mut self.direct } else { &mut self.cached };
        *average =
            if average.is_zero() && went_direct { started.elapsed() } else { (*average * 7 + started.elapsed()) / 8 };
        self.written += chunk.len() as u64;
        Ok(())
    }

    fn write_direct(&self, chunk: &Chunk) -> io::Result<bool> {
        let written =
            fcntl_setfl(self.file, OFlags::DIRECT).is_ok() && self.file.write_all_at(chunk, self.written).is_ok();
        fcntl_setfl(self.file, OFlags::empty())?;
        Ok(written)
    }
}
