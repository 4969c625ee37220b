//! Keeps cache files away from workers that may run their user's code.
//!
//! With a descriptor of a cache file, such code could write past its reservation, at once or long after its job, and
//! fill the disk for everyone. So its job gets a sparse file in memory instead, and writes to that at the same offsets.
//! When the job reports bytes, the server copies them to the cache file, frees them, and only then passes the event on.
//! Neither the job nor its caller can tell the difference.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{FallocateFlags, MemfdFlags};

use super::{Call, Event, Outcome, Question};
use crate::error::Result;

/// Small enough to stay in the processor's cache between the read and the write.
const BUFFER_BYTES: u64 = 128 << 10;
/// The largest page that a file in memory can have.
const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// A download asks for room when its next chunk does not fit, so it has less than one chunk left of the last room.
const MAX_CARRIED_BYTES: u64 = 16 << 20;

pub(super) struct Staging {
    memory: File,
    cache_file: File,
    copied: Mutex<RangeSet<u64>>,
    /// How many more bytes a download has room for on the disk.
    room: AtomicU64,
}

impl Staging {
    /// Puts a file in memory in the place of `file`.
    pub fn replace(file: &mut File) -> Result<Self> {
        let memory = rustix::fs::memfd_create("sidefs-staging", MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
        let memory = File::from(memory);
        let cache_file = std::mem::replace(file, memory.try_clone()?);
        Ok(Self { memory, cache_file, copied: Mutex::default(), room: 0.into() })
    }

    /// Notes that a download has been given room for `bytes`. That replaces its earlier reservation.
    pub fn renew_room(&self, bytes: u64) {
        let carried = self.room.load(Ordering::Relaxed).min(MAX_CARRIED_BYTES);
        self.room.store(carried + bytes, Ordering::Relaxed);
    }

    /// Copies the bytes that `event` stands for. It must have been vetted.
    pub fn copy_for(&self, event: &Event) -> Result<()> {
        match event {
            Event::Wrote(piece) | Event::Proven(piece) => self.copy(&piece.range),
            Event::Staged(range) => self.copy(range),
            Event::Ask(Question::Reserve(_)) => self.copy_download(self.memory.metadata()?.len()),
            Event::Done(Ok(Outcome::Filled(whole))) => self.copy_download(whole.range.end),
            Event::Answered | Event::Ask(_) | Event::Breach | Event::Done(_) => Ok(()),
        }
    }

    fn copy_download(&self, end: u64) -> Result<()> {
        let start = self.copied.lock().get(&0).map_or(0, |copied| copied.end);
        let length = end.checked_sub(start).ok_or_else(Call::unexpected)?;
        let spent = self.room.try_update(Ordering::Relaxed, Ordering::Relaxed, |room| room.checked_sub(length));
        spent.map_err(|_| Call::unexpected())?;
        self.copy(&(start..end))
    }

    /// Copies what has not been copied of `piece`. A vetted piece grows only at its end, so that is one range.
    fn copy(&self, piece: &Range<u64>) -> Result<()> {
        let Some(range) = self.copied.lock().gaps(piece).next() else { return Ok(()) };
        let mut buffer = vec![0; BUFFER_BYTES.min(range.end - range.start) as usize];
        for offset in range.clone().step_by(buffer.len()) {
            let bytes = &mut buffer[..BUFFER_BYTES.min(range.end - offset) as usize];
            match self.memory.read_exact_at(bytes, offset) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(Call::unexpected()),
                read => read?,
            }
            self.cache_file.write_all_at(bytes, offset)?;
        }
        self.free(&range)
    }

    /// Only whole pages are freed, so the hole reaches back into the copied bytes that share a page with `range`.
    fn free(&self, range: &Range<u64>) -> Result<()> {
        let mut copied = self.copied.lock();
        copied.insert(range.clone());
        let run_start = copied.get(&range.start).map_or(range.start, |run| run.start);
        let start = run_start.max(range.start - range.start % HUGE_PAGE_BYTES);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.memory, flags, start, range.end - start).map_err(std::io::Error::from)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::worker::Piece;

    /// The staging, what the worker is given, and the cache file.
    fn staged() -> (Staging, File, tempfile::NamedTempFile) {
        let cache_file = tempfile::NamedTempFile::new().unwrap();
        let mut given = cache_file.reopen().unwrap();
        (Staging::replace(&mut given).unwrap(), given, cache_file)
    }

    #[test]
    fn only_reported_bytes_reach_the_cache_and_their_memory_is_freed() {
        let (staging, given, cache_file) = staged();
        let content: Vec<u8> = (0..6_000_000u32).map(|number| (number % 251) as u8).collect();
        for (number, piece) in content.chunks(5000).enumerate() {
            let start = 5000 * number as u64;
            given.write_all_at(&[piece, b"unreported"].concat(), start).unwrap();
            staging.copy_for(&Event::Wrote(Piece { range: start..start + 5000, crc32: 0 })).unwrap();
        }
        assert!(std::fs::read(&cache_file).unwrap() == content);
        assert!(given.metadata().unwrap().blocks() * 512 <= HUGE_PAGE_BYTES);
    }

    #[test]
    fn staged_bytes_are_copied_once_and_freed_before_their_piece_is_reported() {
        let (staging, given, cache_file) = staged();
        let content: Vec<u8> = (0..9_000_000u32).map(|number| (number % 251) as u8).collect();
        for (start, step) in (0..).step_by(500_000).zip(content.chunks(500_000)) {
            given.write_all_at(step, start).unwrap();
            for end in [start + 500_000, start, 0] {
                staging.copy_for(&Event::Staged(0..end)).unwrap();
            }
            assert!(given.metadata().unwrap().blocks() * 512 <= HUGE_PAGE_BYTES);
        }
        given.write_all_at(b"too late", 0).unwrap();
        staging.copy_for(&Event::Proven(Piece { range: 0..9_000_000, crc32: 0 })).unwrap();
        assert!(std::fs::read(&cache_file).unwrap() == content);
    }

    #[test]
    fn a_download_cannot_write_past_its_room_or_save_room_up() {
        let (staging, given, cache_file) = staged();
        let ask = Event::Ask(Question::Reserve(1));
        staging.renew_room(4);
        given.write_all_at(b"abc", 0).unwrap();
        assert!(staging.copy_for(&ask).is_ok());
        given.write_all_at(b"de", 3).unwrap();
        assert!(staging.copy_for(&ask).is_err());
        (0..100).for_each(|_| staging.renew_room(1 << 20));
        given.set_len(50 << 20).unwrap();
        assert!(staging.copy_for(&ask).is_err());
        assert_eq!(std::fs::read(&cache_file).unwrap(), b"abc");
    }
}
