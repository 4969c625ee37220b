//! The append-only log that says which ranges of a cache file are good.
//!
//! Nothing is synced on the way to a reader. A record counts if a later `Synced` covers it, or if it was written in
//! the current [`Epoch`], during which the page cache cannot have been lost.
//!
//! While a file is being filled its journal stays open, so that an append is one system call.
//!
//! Several nodes may write one journal, if they take turns and each [follows](Journal::follow) it first.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::worker::Piece;

const RECORD_BYTES: usize = 28;

/// Bounds the journals that stay open. Any others are opened for each append.
static DESCRIPTORS: Semaphore = Semaphore::const_new(128);

/// Names one mount of one file system during one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epoch(pub u128);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The first record, with a random number that tells this journal from others at the same path. It is stored as
    /// `Synced(0)`, which is what 0.1.0 began with, and the number lies in a field that 0.1.0 does not read.
    Began(NonZeroU64),
    Epoch(Epoch),
    Size(u64),
    /// In the file, but not yet known to be the pinned version.
    Written(Piece),
    Proven(Piece),
    /// What is only written is void.
    Dropped,
    /// The first so many records, and the data they describe, are on the disk.
    Synced(u64),
}

impl Record {
    fn encode(&self) -> Vec<u8> {
        let (tag, first, second, third): (u32, u64, u64, u32) = match self {
            Self::Epoch(Epoch(id)) => (1, *id as u64, (id >> 64) as u64, 0),
            Self::Size(size) => (2, *size, 0, 0),
            Self::Proven(piece) => (3, piece.range.start, piece.range.end, piece.crc32),
            Self::Began(number) => (4, 0, number.get(), 0),
            Self::Synced(count) => (4, *count, 0, 0),
            Self::Written(piece) => (5, piece.range.start, piece.range.end, piece.crc32),
            Self::Dropped => (6, 0, 0, 0),
        };
        let mut bytes =
            [&tag.to_le_bytes()[..], &first.to_le_bytes(), &second.to_le_bytes(), &third.to_le_bytes()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        let (body, crc) = bytes.split_last_chunk::<4>()?;
        let (tag, rest) = body.split_first_chunk::<4>().filter(|_| crc32fast::hash(body).to_le_bytes() == *crc)?;
        let (first, rest) = rest.split_first_chunk::<8>()?;
        let (second, third) = rest.split_first_chunk::<8>()?;
        let (first, second) = (u64::from_le_bytes(*first), u64::from_le_bytes(*second));
        let piece = (first < second)
            .then_some(Piece { range: first..second, crc32: u32::from_le_bytes(*third.first_chunk()?) });
        match u32::from_le_bytes(*tag) {
            1 => Some(Self::Epoch(Epoch(u128::from(second) << 64 | u128::from(first)))),
            2 => Some(Self::Size(first)),
            3 => piece.map(Self::Proven),
            4 => Some(NonZeroU64::new(second).map_or(Self::Synced(first), Self::Began)),
            5 => piece.map(Self::Written),
            6 => Some(Self::Dropped),
            _ => None,
        }
    }
}

/// What others have done to a journal.
pub enum News {
    Appended(Vec<Record>),
    /// It is another journal now, with these records.
    Replaced(Vec<Record>),
}

pub struct Journal {
    path: PathBuf,
    epoch: Epoch,
    length: u64,
    first: Option<Record>,
    last: Option<Record>,
    /// The last `Epoch` record is the current one.
    in_epoch: bool,
    unsynced: bool,
    kept_open: Option<(File, SemaphorePermit<'static>)>,
}

impl Journal {
    /// Returns the records that can be trusted.
    pub fn load(path: PathBuf, epoch: Epoch) -> io::Result<(Self, Vec<Record>)> {
        let bytes = crate::stored::read(&path)?;
        let mut records = decode_all(&bytes);
        let last_epoch = records.iter().rfind(|record| matches!(record, Record::Epoch(_)));
        let in_epoch = last_epoch == Some(&Record::Epoch(epoch));
        let synced = records.iter().rev().find_map(|record| match record {
            Record::Synced(count) => Some(*count as usize),
            _ => None,
        });
        if !in_epoch {
            records.truncate(synced.unwrap_or(0));
        }
        let unsynced = in_epoch && records.len() > synced.map_or(0, |count| count + 1);
        let (length, first, last) = (records.len() as u64, records.first().cloned(), records.last().cloned());
        Ok((Self { path, epoch, length, first, last, in_epoch, unsynced, kept_open: None }, records))
    }

    /// Reads what other nodes have written since this one last looked. It changes nothing on the disk.
    pub fn follow(&mut self) -> io::Result<News> {
        self.close();
        if let Some(records) = self.read_appended()? {
            self.length += records.len() as u64;
            if let Some(last) = records.last() {
                self.unsynced = !matches!(last, Record::Synced(count) if count + 1 >= self.length);
                self.last = Some(last.clone());
            }
            return Ok(News::Appended(records));
        }
        let (loaded, mut records) = Self::load(self.path.clone(), self.epoch)?;
        let known = std::mem::replace(self, loaded);
        let last_known = (known.length as usize).checked_sub(1).and_then(|last| records.get(last));
        Ok(match known.first == self.first && known.last.as_ref() == last_known {
            true => News::Appended(records.split_off(known.length as usize)),
            false => News::Replaced(records),
        })
    }

    /// The records after the known ones, or `None` if it takes all of the journal to tell what can be trusted.
    fn read_appended(&self) -> io::Result<Option<Vec<Record>>> {
        let Some(mut file) = File::open(&self.path).ok().filter(|file| self.in_epoch && first_of(file) == self.first)
        else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.seek(io::SeekFrom::Start((self.length - 1) * RECORD_BYTES as u64))?;
        file.read_to_end(&mut bytes)?;
        let mut records = decode_all(&bytes);
        let is_continued = records.first() == self.last.as_ref()
            && !records.iter().any(|record| matches!(record, Record::Epoch(epoch) if *epoch != self.epoch));
        Ok(is_continued.then(|| records.split_off(1)))
    }

    /// The first record, which names the journal.
    pub fn first(&self) -> Option<Record> {
        self.first.clone()
    }

    /// The first record of the journal that is at `path` now.
    pub fn first_at(path: &Path) -> Option<Record> {
        first_of(&File::open(path).ok()?)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn reread(&self) -> io::Result<Vec<Record>> {
        Ok(Self::load(self.path.clone(), self.epoch)?.1)
    }

    /// Fails with `NotFound` if something has removed or shortened the journal since it was last closed.
    pub fn append(&mut self, records: impl IntoIterator<Item = Record>) -> io::Result<()> {
        let (file, permit) = match self.kept_open.take() {
            Some((file, permit)) => (file, Some(permit)),
            None => (self.open()?, DESCRIPTORS.try_acquire().ok()),
        };
        let start = match self.length {
            0 => Record::Began(NonZeroU64::MIN | getrandom::u64().map_err(io::Error::other)?),
            length => Record::Synced(length),
        };
        let opening = [start, Record::Epoch(self.epoch)].into_iter().filter(|_| !self.in_epoch);
        let mut records: Vec<Record> = opening.chain(records).collect();
        let bytes: Vec<u8> = records.iter().flat_map(Record::encode).collect();
        file.write_all_at(&bytes, self.length * RECORD_BYTES as u64)?;
        self.length += records.len() as u64;
        self.first = self.first.take().or_else(|| records.first().cloned());
        self.last = records.pop().or(self.last.take());
        (self.in_epoch, self.unsynced) = (true, true);
        self.kept_open = permit.map(|permit| (file, permit));
        Ok(())
    }

    /// Opens the file, and cuts off what loading did not trust or a failed write left.
    fn open(&self) -> io::Result<File> {
        let trusted = self.length * RECORD_BYTES as u64;
        if trusted == 0 {
            return Ok(fs_err::File::create(&self.path)?.into_file());
        }
        let file = fs_err::OpenOptions::new().write(true).open(&self.path)?;
        match file.metadata()?.len().cmp(&trusted) {
            std::cmp::Ordering::Greater => file.set_len(trusted)?,
            std::cmp::Ordering::Less => return Err(io::ErrorKind::NotFound.into()),
            std::cmp::Ordering::Equal => {}
        }
        Ok(file.into_file())
    }

    /// Gives up the descriptor until the next append.
    pub fn close(&mut self) {
        self.kept_open = None;
    }

    /// How many records a sync that starts now would cover, if any need it.
    pub fn unsynced(&self) -> Option<u64> {
        self.unsynced.then_some(self.length)
    }

    pub fn mark_synced(&mut self, count: u64) -> io::Result<()> {
        let later = self.length > count;
        // Opening it afresh shows whether it is still there.
        self.close();
        self.append([Record::Synced(count)])?;
        self.close();
        self.unsynced = later;
        Ok(())
    }

    pub fn remove(&mut self) {
        self.close();
        let _ = std::fs::remove_file(&self.path);
        (self.length, self.first, self.last, self.in_epoch, self.unsynced) = (0, None, None, false, false);
    }
}

/// The records up to the first that is torn.
fn decode_all(bytes: &[u8]) -> Vec<Record> {
    bytes.as_chunks().0.iter().map_while(Record::decode).collect()
}

fn first_of(file: &File) -> Option<Record> {
    let mut bytes = [0; RECORD_BYTES];
    file.read_exact_at(&mut bytes, 0).ok().and_then(|()| Record::decode(&bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proven(start: u64) -> Record {
        Record::Proven(Piece { range: start..start + 1, crc32: 7 })
    }

    fn pieces(path: &Path, epoch: u128) -> Vec<Record> {
        let records = Journal::load(path.to_owned(), Epoch(epoch)).unwrap().1;
        records.into_iter().filter(|record| matches!(record, Record::Proven(_))).collect()
    }

    #[test]
    fn only_synced_records_outlive_their_epoch() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let (mut journal, _) = Journal::load(path.clone(), Epoch(1)).unwrap();
        journal.append([proven(0)]).unwrap();
        let covered = journal.unsynced().unwrap();
        journal.append([proven(1)]).unwrap();
        journal.mark_synced(covered).unwrap();
        assert_eq!(pieces(&path, 1), [proven(0), proven(1)]);
        assert_eq!(pieces(&path, 2), [proven(0)]);

        Journal::load(path.clone(), Epoch(2)).unwrap().0.append([proven(2)]).unwrap();
        assert_eq!(pieces(&path, 2), [proven(0), proven(2)]);
        assert_eq!(pieces(&path, 3), [proven(0)]);
    }

    #[test]
    fn any_torn_log_gives_a_prefix_of_what_was_written() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let written: Vec<Record> = (0..10).map(proven).collect();
        Journal::load(path.clone(), Epoch(1)).unwrap().0.append(written.clone()).unwrap();
        let (bytes, mut random) = (std::fs::read(&path).unwrap(), fastrand::Rng::with_seed(1));
        for _ in 0..200 {
            let mut torn = bytes[..random.usize(1..=bytes.len())].to_vec();
            let position = random.usize(..torn.len());
            torn[position] ^= random.u8(1..);
            std::fs::write(&path, torn).unwrap();
            let found = pieces(&path, 1);
            assert!(found.len() < written.len() && written.starts_with(&found));
        }
    }
}
