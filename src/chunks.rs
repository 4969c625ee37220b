//! Writes bulk data through the page cache or past it, whichever this machine does faster.
//!
//! The page cache usually wins. But a virtual machine that hands free memory back to its host pays for every fresh
//! page, and there a fast disk takes the same bytes in a fraction of the time. Mixing the two ways is safe as long as
//! nothing reads a range, or reads ahead into it, before it has been written.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use aligned_vec::{AVec, ConstAlign};
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};

/// Small enough to still be in the processor's cache when it is written.
pub const CHUNK_BYTES: usize = 512 << 10;
const ALIGNMENT: usize = 4096;
/// At this pace the page cache keeps up with any source, and what it holds need not be read back.
const FAST_ENOUGH: Duration = Duration::from_micros(250);
/// The slower way gets one chunk in so many, in case it has become the faster.
const TRIAL_INTERVAL: u64 = 32;

pub type Chunk = AVec<u8, ConstAlign<ALIGNMENT>>;

pub fn empty_chunk() -> Chunk {
    Chunk::new(0)
}

#[derive(Default)]
pub struct ChunkWriter(Mutex<Experience>);

#[derive(Default)]
struct Experience {
    chunks: u64,
    /// Recent times for one chunk.
    cached: Duration,
    direct: Duration,
}

impl ChunkWriter {
    /// Nothing else may use this opening of `file` meanwhile.
    pub fn write(&self, file: &File, chunk: &Chunk, offset: u64) -> io::Result<()> {
        if chunk.len() != CHUNK_BYTES || !offset.is_multiple_of(ALIGNMENT as u64) {
            return file.write_all_at(chunk, offset);
        }
        let go_direct = {
            let mut known = self.0.lock();
            known.chunks += 1;
            known.cached > FAST_ENOUGH && (known.direct < known.cached) != known.chunks.is_multiple_of(TRIAL_INTERVAL)
        };
        let started = Instant::now();
        // Not every file system can write past the cache.
        let went_direct = go_direct && write_direct(file, chunk, offset)?;
        if !went_direct {
            file.write_all_at(chunk, offset)?;
        }
        let (time, mut known) = (started.elapsed(), self.0.lock());
        let average = if went_direct { &mut known.direct } else { &mut known.cached };
        *average = if average.is_zero() && went_direct { time } else { (*average * 7 + time) / 8 };
        Ok(())
    }
}

fn write_direct(file: &File, chunk: &Chunk, offset: u64) -> io::Result<bool> {
    let written = fcntl_setfl(file, OFlags::DIRECT).is_ok() && file.write_all_at(chunk, offset).is_ok();
    fcntl_setfl(file, OFlags::empty())?;
    Ok(written)
}
