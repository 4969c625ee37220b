//! A stream of bytes stored as pages that each end with a CRC, and read back through one cache for all streams.
//!
//! The CRC turns a page that has rotted, or a hole left by a truncation, into an error. Without it a damaged name would
//! look like a name that is absent, and the kernel would remember that answer for good.

use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::io::{ReadWriteFlags, preadv2};

const PAGE_BYTES: usize = 4096;
const PAYLOAD_BYTES: usize = PAGE_BYTES - size_of::<u32>();
/// A file up to this size is read whole and closed, so that thousands of small archives hold no descriptors.
pub const SMALL_FILE_BYTES: u64 = 256 << 10;
/// The cache holds 16 MiB at most, and a miss costs only a read from the kernel's page cache. The number is prime, so
/// that the pages of a binary search, which lie a power of two apart, get different slots.
const CACHED_PAGES: usize = 4093;
const WRITE_BATCH_BYTES: usize = 64 * PAGE_BYTES;

/// Each page has one slot that it may take, so there is no order of use to keep.
static CACHE: [Mutex<Option<Page>>; CACHED_PAGES] = [const { Mutex::new(None) }; CACHED_PAGES];
/// The pages of each file that is opened get the next keys, so those of one file do not compete while they all fit.
static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

/// The size of the file that holds `payload` bytes.
pub fn stored_bytes(payload: u64) -> u64 {
    payload + payload.div_ceil(PAYLOAD_BYTES as u64) * (PAGE_BYTES - PAYLOAD_BYTES) as u64
}

pub fn invalid(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the member table {reason}"))
}

/// Returns the payload of `page`, if it passes its CRC.
fn checked(page: &[u8]) -> io::Result<&[u8]> {
    match page.split_last_chunk() {
        Some((payload, crc)) if crc32fast::hash(payload).to_le_bytes() == *crc => Ok(payload),
        _ => Err(invalid("fails its checksum")),
    }
}

pub struct PageWriter<'a> {
    file: &'a File,
    /// Sealed pages that are not yet in the file, and then the start of the next one.
    batch: Vec<u8>,
    written: u64,
    file_crc: crc32fast::Hasher,
}

impl<'a> PageWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, batch: Vec::with_capacity(WRITE_BATCH_BYTES), written: 0, file_crc: crc32fast::Hasher::new() }
    }

    fn seal_page(&mut self) {
        let crc = crc32fast::hash(&self.batch[self.batch.len() / PAGE_BYTES * PAGE_BYTES..]);
        self.batch.extend(crc.to_le_bytes());
    }

    fn write_batch(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.batch, self.written)?;
        self.file_crc.update(&self.batch);
        self.written += self.batch.len() as u64;
        self.batch.clear();
        Ok(())
    }

    /// Writes the last page, which may be short, and returns the CRC of the whole file.
    pub fn finish(mut self) -> io::Result<u32> {
        if !self.batch.len().is_multiple_of(PAGE_BYTES) {
            self.seal_page();
        }
        self.write_batch()?;
        Ok(self.file_crc.finalize())
    }
}

impl Write for PageWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = PAYLOAD_BYTES - self.batch.len() % PAGE_BYTES;
        let length = bytes.len().min(room);
        self.batch.extend_from_slice(&bytes[..length]);
        if length == room {
            self.seal_page();
            if self.batch.len() == WRITE_BATCH_BYTES {
                self.write_batch()?;
            }
        }
        Ok(length)
    }

    /// Does nothing, because a page can only be written once it is sealed.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether a read may wait for the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Allowed,
    /// A page that is not in memory gives [`io::ErrorKind::WouldBlock`].
    Refused,
}

pub enum Pages {
    /// The whole payload.
    Memory(Vec<u8>),
    File(PagedFile),
}

pub struct PagedFile {
    file: File,
    length: u64,
    /// The keys of its pages in the cache.
    keys: Range<u64>,
}

struct Page {
    key: u64,
    payload: Vec<u8>,
}

impl Pages {
    /// `length` is the size of `file`.
    pub fn open(file: File, length: u64) -> io::Result<Self> {
        if length > SMALL_FILE_BYTES {
            let pages = length.div_ceil(PAGE_BYTES as u64);
            let first = NEXT_KEY.fetch_add(pages, Ordering::Relaxed);
            return Ok(Self::File(PagedFile { file, length, keys: first..first + pages }));
        }
        let mut stored = vec![0; length as usize];
        read_exactly(&file, &mut stored, 0)?;
        let payloads: io::Result<Vec<&[u8]>> = stored.chunks(PAGE_BYTES).map(checked).collect();
        Ok(Self::Memory(payloads?.concat()))
    }

    /// Fills `buffer` with the payload from `offset` on.
    pub fn read(&self, offset: u64, buffer: &mut [u8], waiting: Waiting) -> io::Result<()> {
        match self {
            Self::Memory(payload) => copy_from(payload, offset as usize, buffer),
            Self::File(file) => file.read(offset, buffer, waiting),
        }
    }
}

impl PagedFile {
    fn read(&self, mut offset: u64, mut buffer: &mut [u8], waiting: Waiting) -> io::Result<()> {
        while !buffer.is_empty() {
            let (number, start) = (offset / PAYLOAD_BYTES as u64, (offset % PAYLOAD_BYTES as u64) as usize);
            let (part, rest) = buffer.split_at_mut(buffer.len().min(PAYLOAD_BYTES - start));
            // A page beyond the end would have another file's key.
            let key = self.keys.clone().nth(number as usize).ok_or_else(|| invalid("is cut off"))?;
            let slot = slot_of(key).lock();
            if let Some(page) = slot.as_ref().filter(|page| page.key == key) {
                copy_from(&page.payload, start, part)?;
            } else {
                // The lock is not held during the read, or a reader that may wait would block one that may not.
                drop(slot);
                let payload = self.load(number, waiting)?;
                copy_from(&payload, start, part)?;
                *slot_of(key).lock() = Some(Page { key, payload });
            }
            offset += part.len() as u64;
            buffer = rest;
        }
        Ok(())
    }

    fn load(&self, number: u64, waiting: Waiting) -> io::Result<Vec<u8>> {
        let offset = number * PAGE_BYTES as u64;
        let mut page = vec![0; self.length.saturating_sub(offset).min(PAGE_BYTES as u64) as usize];
        if waiting == Waiting::Allowed {
            read_exactly(&self.file, &mut page, offset)?;
        } else if preadv2(&self.file, &mut [IoSliceMut::new(&mut page)], offset, ReadWriteFlags::NOWAIT)
            != Ok(page.len())
        {
            // Some file systems refuse the flag. A real error shows again when the read is repeated without it.
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let length = checked(&page)?.len();
        page.truncate(length);
        Ok(page)
    }
}

impl Drop for PagedFile {
    fn drop(&mut self) {
        for key in self.keys.clone().take(CACHED_PAGES) {
            slot_of(key).lock().take_if(|page| self.keys.contains(&page.key));
        }
    }
}

fn slot_of(key: u64) -> &'static Mutex<Option<Page>> {
    &CACHE[(key % CACHED_PAGES as u64) as usize]
}

fn read_exactly(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    match file.read_exact_at(buffer, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(invalid("is cut off")),
        result => result,
    }
}

fn copy_from(payload: &[u8], start: usize, buffer: &mut [u8]) -> io::Result<()> {
    buffer.copy_from_slice(payload.get(start..start + buffer.len()).ok_or_else(|| invalid("is cut off"))?);
    Ok(())
}
