//! One cache file, and which parts of it hold what.
//!
//! There are three kinds of method.
//! - Questions such as [`SparseFile::covers`] are answered from memory. Their lock is never held across a system call.
//! - [`SparseFile::read_at`] and [`SparseFile::open_at`] do their work in place if the kernel can do it from its
//!   caches, and otherwise on the disk's threads.
//! - The others block, and belong inside [`SparseFile::on_disk`]. Those that change the file take turns on the
//!   journal's lock. Readers do not take it, so a frozen disk is still read while a write to it is stuck.
//!
//! The file is opened for each use, so an idle resource holds no descriptor and a deleted file is noticed. Until it
//! is whole it is one byte longer than its content: a file truncated behind our back and then written further on
//! would otherwise show zeros.
//!
//! Other nodes may write the same file. Then the journal's lock keeps them out too, and whoever takes it first reads
//! what they have added. The answers from memory may be behind the journal, but never describe another file than the
//! one that is read.

mod sharing;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{Advice, CWD, Mode, OFlags, ResolveFlags};

pub use self::sharing::Filling;
use super::Peers;
use super::checksums::{self, Checkpoint};
use super::coverage::{Coverage, Expected, Generation, Level};
use super::disk_threads::{DiskThreads, Medium};
use super::journal::{Epoch, Journal, Record};
use crate::error::{Cause, Fault, Result};
use crate::sys;
use crate::worker::Piece;

/// Copying more than this would keep a thread of the runtime from its other work for too long.
const MAX_READ_IN_PLACE: u64 = 1 << 20;

/// What verifying a file found, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Intact,
    /// It was removed or truncated, which no read would have missed.
    Lost,
    /// Its bytes do not have their checksums, so reads may have been given wrong ones.
    Rotten,
}

pub struct SparseFile {
    path: PathBuf,
    threads: Arc<DiskThreads>,
    /// Absent if this node has the cache directory to itself.
    peers: Option<Arc<Peers>>,
    /// Held for the whole of each change to the file or to `state`, and so across system calls.
    journal: Mutex<Journal>,
    /// Locked after `journal`, and only for moments.
    state: Mutex<Coverage>,
}

/// The methods that never block.
impl SparseFile {
    /// Runs `work`, which may wait for this file's disk, on one of that disk's threads. If the caller goes away before
    /// `work` has begun, it never runs.
    pub async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.clone();
        self.threads.write(move || work(&file)).await
    }

    /// The threads that may wait for this file's disk.
    pub fn threads(&self) -> &DiskThreads {
        &self.threads
    }

    /// As [`Self::read`], without ever blocking the calling thread.
    pub async fn read_at(self: &Arc<Self>, range: Range<u64>, level: Level) -> Result<Option<Vec<u8>>> {
        let Some(expected) = self.expected_with(&range, level)? else { return Ok(None) };
        if let Some(bytes) = self.read_cached(&range, expected) {
            return Ok(Some(bytes));
        }
        let file = self.clone();
        self.threads.read(move || file.read(&range, level)).await
    }

    /// As [`Self::open_to_read`], without ever blocking the calling thread.
    pub async fn open_at(self: &Arc<Self>, range: Range<u64>, level: Level) -> Result<Option<File>> {
        let Some(expected) = self.expected_with(&range, level)? else { return Ok(None) };
        if let Some(file) = self.open_cached(expected) {
            return Ok(Some(file));
        }
        let file = self.clone();
        self.threads.read(move || file.open_to_read(&range, level)).await
    }

    /// Returns `None` unless `range` is there.
    fn expected_with(&self, range: &Range<u64>, level: Level) -> Result<Option<Expected>> {
        let state = self.state.lock();
        if state.closed {
            return Err(evicted());
        }
        Ok(state.expected().filter(|_| state.covers(range, level)))
    }

    /// Opens the file if that needs no word with the disk.
    fn open_cached(&self, expected: Expected) -> Option<File> {
        if self.threads.medium == Medium::Other {
            return None;
        }
        // Noting the time of an access could wait for the file system's own journal.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOATIME;
        let file = rustix::fs::openat2(CWD, &self.path, flags, Mode::empty(), ResolveFlags::CACHED).ok()?;
        self.if_as_expected(file.into(), expected)
    }

    /// Reads `range` if all of it is in the page cache.
    fn read_cached(&self, range: &Range<u64>, expected: Expected) -> Option<Vec<u8>> {
        if range.end - range.start > MAX_READ_IN_PLACE {
            return None;
        }
        let flags = if self.threads.medium == Medium::Memory { 0 } else { libc::RWF_NOWAIT };
        read_range(&self.open_cached(expected)?, range, flags).ok()?
    }

    /// Checks a file that was opened without the journal's lock, and prepares it for reading.
    fn if_as_expected(&self, file: File, expected: Expected) -> Option<File> {
        // The generation changes before a file is replaced, so an unchanged one shows that this is the right file.
        let is_right = file.metadata().ok()?.len() == expected.length()
            && !self.may_be_replaced_by_peer()
            && self.generation() == expected.generation;
        (is_right && (expected.whole || forbid_read_ahead(&file).is_ok())).then_some(file)
    }

    /// Returns the path of a file beside this one, for a fact that must outlive both its content and the server.
    pub(crate) fn marker(&self, extension: &str) -> PathBuf {
        self.path.with_added_extension(extension)
    }

    /// Returns what a proof that starts now would cover.
    pub fn unproven(&self) -> (Generation, Vec<Piece>) {
        let state = self.state.lock();
        (state.generation, state.unproven.clone())
    }

    pub fn has_unproven(&self) -> bool {
        !self.state.lock().unproven.is_empty()
    }

    pub fn has_lost_a_part(&self) -> bool {
        self.state.lock().lost.is_some()
    }

    pub fn generation(&self) -> Generation {
        self.state.lock().generation
    }

    pub fn covers(&self, range: &Range<u64>, level: Level) -> bool {
        self.state.lock().covers(range, level)
    }

    pub fn is_whole(&self) -> bool {
        self.state.lock().is_whole()
    }

    /// `inspect` must not block.
    pub fn with_written<T>(&self, inspect: impl FnOnce(&RangeSet<u64>) -> T) -> T {
        inspect(&self.state.lock().written)
    }

    pub fn written_bytes(&self) -> u64 {
        self.with_written(|written| written.iter().map(|range| range.end - range.start).sum())
    }
}

/// The methods that may wait for the disk.
impl SparseFile {
    pub fn load(path: PathBuf, epoch: Epoch, peers: Option<Arc<Peers>>) -> Result<Arc<Self>> {
        let (journal, records) = Journal::load(path.with_added_extension("log"), epoch)?;
        let threads = DiskThreads::of(epoch, path.parent().unwrap_or(&path));
        let mut state = Coverage { journal: journal.first(), ..Coverage::default() };
        state.apply(records);
        let file = Self { path, threads, peers, journal: Mutex::new(journal), state: Mutex::new(state) };
        if file.state.lock().size.is_some() {
            file.open_intact(&mut *file.lock_journal()?, File::options().read(true))?;
        }
        Ok(Arc::new(file))
    }

    /// Returns `None`, with everything forgotten, if the file is not as we left it.
    fn open_intact(&self, journal: &mut Journal, options: &std::fs::OpenOptions) -> Result<Option<File>> {
        let Some(expected) = self.state.lock().expected() else { return Ok(None) };
        let file = match options.open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        let length = file.as_ref().map(File::metadata).transpose()?.map(|metadata| metadata.len());
        if expected.whole && length == Some(expected.size + 1) {
            // A server died between proving the last piece and cutting off the extra byte.
            File::options().write(true).open(&self.path)?.set_len(expected.size)?;
        } else if length != Some(expected.length()) {
            tracing::warn!(
                path = &*self.path.to_string_lossy(),
                "a cache file was changed or removed; it will be fetched again"
            );
            self.reset(journal);
            return Ok(None);
        }
        Ok(file)
    }

    /// Returns, once, what was written of an unfinished copy that has gone.
    pub fn take_lost(&self) -> Option<RangeSet<u64>> {
        // Whoever has the journal may be carrying those bytes over to a new file.
        let _journal = self.has_lost_a_part().then(|| self.lock_journal())?;
        self.state.lock().lost.take().map(|lost| lost.written)
    }

    /// Forgets the content, and then deletes it.
    fn reset(&self, journal: &mut Journal) {
        self.state.lock().forget();
        journal.remove();
        let _ = std::fs::remove_file(&self.path);
    }

    /// Passes on the result of an append. Bytes whose journal has gone cannot be checked, so they go as well.
    fn reset_if_lost(&self, appended: io::Result<()>, journal: &mut Journal) -> Result<()> {
        match appended {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.reset(journal);
                Err(replaced())
            }
            result => Ok(result?),
        }
    }

    /// Stores `records`, and then takes them in.
    fn log(&self, journal: &mut Journal, records: impl IntoIterator<Item = Record> + Clone) -> Result<()> {
        self.reset_if_lost(journal.append(records.clone()), journal)?;
        let mut state = self.state.lock();
        state.journal = journal.first();
        state.apply(records);
        Ok(())
    }

    fn create(&self, journal: &mut Journal) -> Result<File> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(evicted());
        }
        state.next_generation();
        let is_first = state.size.is_none();
        drop(state);
        let create = || fs_err::OpenOptions::new().read(true).write(true).create_new(true).open(&self.path);
        // Most files are made only once, and then there is nothing to delete first.
        if is_first && let Ok(file) = create() {
            return Ok(file.into_file());
        }
        self.reset(journal);
        Ok(create()?.into_file())
    }

    /// Opens the file to be filled piece by piece, making it if need be.
    pub fn open_to_fill(&self, size: u64) -> Result<(File, Generation)> {
        let journal = &mut *self.lock_journal()?;
        Ok((self.open_or_create(journal, size)?, self.generation()))
    }

    fn open_or_create(&self, journal: &mut Journal, size: u64) -> Result<File> {
        let existing = self.open_intact(journal, File::options().read(true).write(true))?;
        if let Some(file) = existing.filter(|_| self.state.lock().size == Some(size)) {
            return Ok(file);
        }
        let file = self.create(journal)?;
        file.set_len(size + 1)?;
        self.log(journal, [Record::Size(size)]).map(|()| file)
    }

    /// Starts a new file that is written in one go and then [adopted](Self::adopt).
    pub fn open_empty(&self) -> Result<(File, Generation)> {
        self.open_empty_if(|_| true)
    }

    /// As [`Self::open_empty`], but it fails unless `is_meant` knows the generation that would be replaced.
    pub fn open_empty_if(&self, is_meant: impl FnOnce(Generation) -> bool) -> Result<(File, Generation)> {
        let journal = &mut *self.lock_journal()?;
        if !is_meant(self.generation()) {
            return Err(replaced());
        }
        let file = self.create(journal)?;
        if self.is_shared() {
            // Only by its journal can this file be told from one that another node starts in its place.
            self.log(journal, [])?;
        }
        Ok((file, self.generation()))
    }

    pub fn adopt(&self, generation: Generation, whole: Piece) -> Result<()> {
        let journal = &mut *self.lock_journal()?;
        let size = whole.range.end;
        if self.generation() != generation || std::fs::metadata(&self.path).ok().map(|file| file.len()) != Some(size) {
            return Err(replaced());
        }
        self.log(journal, [Record::Size(size)].into_iter().chain((size > 0).then_some(Record::Proven(whole))))?;
        journal.close();
        Ok(())
    }

    fn log_written(&self, journal: &mut Journal, generation: Generation, piece: Piece) -> Result<()> {
        if self.generation() != generation {
            return Err(replaced());
        }
        if piece.range.is_empty() { Ok(()) } else { self.log(journal, [Record::Written(piece)]) }
    }

    /// Records that `pieces` are the pinned version. They need not have been entered as written.
    pub fn prove(&self, generation: Generation, pieces: &[Piece]) -> Result<()> {
        self.log_proof(&mut *self.lock_journal()?, generation, pieces)
    }

    /// Records that `piece` has reached `level`, unless it is all that the range `within` lacks. Returns whether it did.
    /// The look and the record share one turn at the journal, or two last pieces could pass each other.
    pub fn enter_unless_last(
        &self,
        generation: Generation,
        piece: Piece,
        level: Level,
        within: Option<Range<u64>>,
    ) -> Result<bool> {
        let journal = &mut *self.lock_journal()?;
        let is_filled = |gap: Range<u64>| piece.range.start <= gap.start && gap.end <= piece.range.end;
        if within.is_some_and(|within| self.with_written(|written| written.gaps(&within).all(is_filled))) {
            return Ok(false);
        }
        match level {
            Level::Written => self.log_written(journal, generation, piece),
            Level::Proven => self.log_proof(journal, generation, &[piece]),
        }
        .map(|()| true)
    }

    fn log_proof(&self, journal: &mut Journal, generation: Generation, pieces: &[Piece]) -> Result<()> {
        if self.generation() != generation {
            return Err(replaced());
        }
        let file = self.open_intact(journal, File::options().write(true))?.ok_or_else(replaced)?;
        // Another node may have proven the same pieces meanwhile.
        let new = pieces.iter().filter(|piece| !self.covers(&piece.range, Level::Proven));
        self.log(journal, new.cloned().map(Record::Proven).collect::<Vec<_>>())?;
        let whole = self.state.lock().expected().filter(|expected| expected.whole);
        if let Some(whole) = whole {
            journal.close();
            file.set_len(whole.size)?;
        }
        Ok(())
    }

    /// Transfers in flight lose their generation too, since they may hold the same doubtful bytes.
    pub fn drop_unproven(&self) {
        // Where this fails the bytes stay unproven, and their proof fails as the last one did.
        let _ = self.lock_journal().and_then(|mut journal| self.log_drop(&mut journal));
    }

    /// As [`Self::drop_unproven`], for the transfer that has opened `generation`. Returns the one that it goes on with.
    pub fn start_afresh(&self, generation: Generation) -> Result<Generation> {
        let journal = &mut *self.lock_journal()?;
        if self.generation() != generation {
            return Err(replaced());
        }
        self.log_drop(journal).map(|()| self.generation())
    }

    fn log_drop(&self, journal: &mut Journal) -> Result<()> {
        if !self.has_unproven() {
            self.state.lock().next_generation();
            return Ok(());
        }
        self.log(journal, [Record::Dropped]).inspect_err(|_| self.reset(journal))
    }

    /// Returns `None` unless `range` is there.
    pub fn open_to_read(&self, range: &Range<u64>, level: Level) -> Result<Option<File>> {
        let Some(expected) = self.expected_with(range, level)? else { return Ok(None) };
        if let Some(file) = File::open(&self.path).ok().and_then(|file| self.if_as_expected(file, expected)) {
            return Ok(Some(file));
        }
        // Either a change is under way or the file is damaged. Under the lock it can only be the second.
        let journal = &mut *self.lock_journal()?;
        let Some(expected) = self.expected_with(range, level)? else { return Ok(None) };
        let file = self.open_intact(journal, File::options().read(true))?;
        file.iter().filter(|_| !expected.whole).try_for_each(forbid_read_ahead)?;
        Ok(file)
    }

    /// Returns `None` unless `range` is there.
    pub fn read(&self, range: &Range<u64>, level: Level) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open_to_read(range, level)? else { return Ok(None) };
        Ok(read_range(&file, range, 0)?)
    }

    pub fn clear(&self) {
        self.clear_if(|_| true);
    }

    /// Deletes the file if `is_meant` knows its generation.
    pub fn clear_if(&self, is_meant: impl FnOnce(Generation) -> bool) {
        // Freeing a large file takes a while. The open descriptor puts that off until the lock is released.
        let _last_reference = File::open(&self.path);
        if let Ok(mut journal) = self.lock_journal()
            && is_meant(self.generation())
        {
            self.reset(&mut journal);
        }
    }

    /// Removes the file for good.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.clear();
    }

    pub fn needs_sync(&self) -> bool {
        self.journal.lock().unsynced().is_some()
    }

    /// Makes what is proven survive a power loss.
    pub fn sync(&self) -> Result<()> {
        self.follow()?;
        let generation = self.generation();
        let Some(count) = self.journal.lock().unsynced() else { return Ok(()) };
        let synced = sync_file(&self.path);
        let mut journal = self.lock_journal()?;
        if self.generation() != generation {
            return Ok(());
        }
        if synced.is_err() {
            // After a failed sync the kernel may have dropped the pages.
            self.reset(&mut journal);
            return synced;
        }
        // Another node may have synced the same records meanwhile, and each would take the other's note for new ones.
        if journal.unsynced().is_some() {
            self.reset_if_lost(journal.mark_synced(count), &mut journal)?;
        }
        let log = journal.path().to_owned();
        drop(journal);
        sync_file(&log)
    }

    /// Checks every proven byte on the disk against the CRC it was written with. A file that fails is cleared.
    pub fn verify(&self) -> Result<Condition> {
        let mut journal = self.lock_journal()?;
        let existed = self.state.lock().size.is_some();
        let Some(file) = self.open_intact(&mut journal, File::options().read(true))? else {
            return Ok(if existed { Condition::Lost } else { Condition::Intact });
        };
        let records = journal.reread()?;
        if records.is_empty() && !journal.path().try_exists()? {
            self.reset(&mut journal);
            return Ok(Condition::Lost);
        }
        let (pieces, proven) = (checksums::proven_pieces(records), self.state.lock().proven.clone());
        drop(journal);
        let inode = file.metadata()?.ino();
        // A journal that has itself rotted vouches for fewer bytes than are served.
        let is_covered = checksums::ranges_of(&pieces) == proven;
        if is_covered && checksums::all_match(&file, &pieces, Checkpoint::default(), |_, _| {})? {
            return Ok(Condition::Intact);
        }
        // The generation would not tell whether the file has been replaced, since dropping unproven bytes changes it too.
        let journal = &mut *self.lock_journal()?;
        if !self.path.metadata().is_ok_and(|now| now.ino() != inode) {
            self.reset(journal);
        }
        Ok(Condition::Rotten)
    }
}

/// Reading ahead would fill the page cache with the zeros of holes.
fn forbid_read_ahead(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fadvise(file, 0, None, Advice::Random)?)
}

/// Returns `None` if the file ends too early.
fn read_range(file: &File, range: &Range<u64>, flags: libc::c_int) -> io::Result<Option<Vec<u8>>> {
    let (mut bytes, mut offset) = (Vec::new(), range.start);
    while offset < range.end {
        match sys::read_appending(file, &mut bytes, (range.end - offset) as usize, offset, flags) {
            Ok(0) => return Ok(None),
            Ok(count) => offset += count as u64,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Some(bytes))
}

fn sync_file(path: &Path) -> Result<()> {
    Ok(fs_err::File::open(path)?.sync_all()?)
}

fn evicted() -> Fault {
    Cause::Missing.fault("the resource was evicted from the cache")
}

pub fn replaced() -> Fault {
    Cause::Transient.fault("the cache file was replaced while it was written")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const SIZE: u64 = 3 << 20;

    fn content(range: Range<u64>) -> Vec<u8> {
        range.map(|offset| (offset % 251) as u8).collect()
    }

    fn put(file: &SparseFile, range: Range<u64>) {
        let ((opened, generation), bytes) = (file.open_to_fill(SIZE).unwrap(), content(range.clone()));
        opened.write_all_at(&bytes, range.start).unwrap();
        let piece = Piece { range, crc32: crc32fast::hash(&bytes) };
        assert!(file.enter_unless_last(generation, piece.clone(), Level::Written, None).unwrap());
        file.prove(generation, &[piece]).unwrap();
    }

    fn fresh() -> (tempfile::TempDir, Arc<SparseFile>) {
        let directory = tempfile::tempdir().unwrap();
        let file = SparseFile::load(directory.path().join("raw"), Epoch(1), None).unwrap();
        (directory, file)
    }

    #[tokio::test]
    async fn questions_and_reads_do_not_wait_for_a_write_that_is_stuck() {
        let (_directory, file) = fresh();
        put(&file, 5..2 << 20);
        std::mem::forget(file.journal.lock());
        assert!(file.covers(&(5..9), Level::Proven) && !file.is_whole() && !file.has_unproven());
        assert_eq!(file.written_bytes(), (2 << 20) - 5);
        for range in [5..9, 5..2 << 20] {
            assert!(file.read_at(range.clone(), Level::Proven).await.unwrap() == Some(content(range)));
        }
        assert!(file.open_at(5..9, Level::Proven).await.unwrap().is_some());
        assert!(file.read_at(0..9, Level::Written).await.unwrap().is_none());
    }

    #[tokio::test]
    async fn a_read_notices_a_file_that_was_removed_or_truncated() {
        let damages: [fn(&Path); 2] = [|path| std::fs::remove_file(path).unwrap(), |it| drop(File::create(it))];
        for damage in damages {
            let (_directory, file) = fresh();
            put(&file, 0..100);
            damage(&file.path);
            assert_eq!(file.read_at(0..9, Level::Proven).await.unwrap(), None);
            assert_eq!(file.written_bytes(), 0);
        }
    }

    #[test]
    fn a_file_that_another_node_has_finished_or_replaced_is_not_taken_for_the_one_that_was_seen() {
        let directory = tempfile::tempdir().unwrap();
        let [locks, turns, own] = ["locks", "turns", "own"].map(|name| directory.path().join(name));
        let peers = Arc::new(Peers { locks, turns, own, threads: DiskThreads::of(Epoch(1), directory.path()) });
        let load = || SparseFile::load(directory.path().join("table"), Epoch(1), Some(peers.clone())).unwrap();
        let maker = load();
        let (file, generation) = maker.open_empty().unwrap();
        let other = load();
        let seen = other.generation();
        file.write_all_at(b"abc", 0).unwrap();
        maker.adopt(generation, Piece { range: 0..3, crc32: 0 }).unwrap();
        assert!(other.open_empty_if(|it| it == seen).is_err());
        other.clear_if(|it| it == seen);
        assert_eq!(other.read(&(0..3), Level::Proven).unwrap().unwrap(), b"abc");

        // The new file has the same length, but nothing proven in it.
        maker.open_empty().unwrap().0.set_len(3).unwrap();
        assert_eq!(other.read(&(0..3), Level::Proven).unwrap(), None);
    }

    #[test]
    fn verifying_finds_a_flipped_bit_in_the_file_or_its_journal() {
        for (name, offset) in [("raw", 0), ("raw", 4097), ("raw", SIZE - 1), ("raw.log", 130)] {
            let (directory, file) = fresh();
            [4097..SIZE, 0..7, 7..4097].into_iter().for_each(|range| put(&file, range));
            let file = SparseFile::load(file.path.clone(), Epoch(1), None).unwrap();
            assert!(file.is_whole() && file.verify().unwrap() == Condition::Intact);
            let mut bytes = std::fs::read(directory.path().join(name)).unwrap();
            bytes[offset as usize] ^= 1;
            std::fs::write(directory.path().join(name), bytes).unwrap();
            assert!(file.verify().unwrap() == Condition::Rotten && file.written_bytes() == 0, "{name} at {offset}");
        }
    }
}
