//! Filling one cache file together with other nodes.
//!
//! Each claims a range before it writes there, by a lock on that range of the file itself. Whatever may still write
//! through the descriptor therefore keeps the claim. A stopped node's claim cannot be taken from it, since it may go on
//! writing at any time, so a new file is begun and the old one is left to it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::MutexGuard;
use rangemap::RangeSet;

use super::{SparseFile, replaced};
use crate::error::Result;
use crate::store::journal::{Journal, News, Record};
use crate::store::range_lock::{Lock, STOPPED_AFTER, is_locked};
use crate::store::{Claim, Generation, Patience, checksums};
use crate::worker::Piece;

/// A cache file that is open for writing some ranges.
pub struct Filling {
    pub file: File,
    pub generation: Generation,
    /// It must be kept until what was written is in the journal.
    pub claim: Claim,
}

/// A journal that no other thread or node changes.
pub(super) struct LockedJournal<'a> {
    _against_peers: Option<File>,
    journal: MutexGuard<'a, Journal>,
}

impl Deref for LockedJournal<'_> {
    type Target = Journal;

    fn deref(&self) -> &Journal {
        &self.journal
    }
}

impl DerefMut for LockedJournal<'_> {
    fn deref_mut(&mut self) -> &mut Journal {
        &mut self.journal
    }
}

impl SparseFile {
    /// Takes the journal's lock, with all that other nodes have done taken in.
    pub(super) fn lock_journal(&self) -> Result<LockedJournal<'_>> {
        let mut journal = self.journal.lock();
        let _against_peers = self.peers.as_ref().map(|peers| peers.lock(&self.path)).transpose()?;
        self.take_in_news(&mut journal).map(|()| LockedJournal { _against_peers, journal })
    }

    fn take_in_news(&self, journal: &mut Journal) -> Result<()> {
        if self.is_shared() {
            let (news, mut state) = (journal.follow()?, self.state.lock());
            if matches!(news, News::Replaced(_)) {
                state.forget();
            }
            let (News::Appended(records) | News::Replaced(records)) = news;
            state.journal = journal.first();
            // A file that is written in one go gets its size when it is finished.
            if state.size.is_none() && records.iter().any(|record| matches!(record, Record::Size(_))) {
                state.next_generation();
            }
            state.apply(records);
        }
        Ok(())
    }

    /// A journal is removed before its file is, so one that is still the same shows that the file is too.
    pub(super) fn may_be_replaced_by_peer(&self) -> bool {
        self.is_shared() && {
            let found = Journal::first_at(&self.marker("log"));
            found != self.state.lock().journal
        }
    }

    pub fn is_shared(&self) -> bool {
        self.peers.is_some()
    }

    /// Takes in what other nodes have done to the file. This waits for the disk, but for none of them.
    pub fn follow(&self) -> Result<()> {
        if self.is_shared() { self.take_in_news(&mut self.journal.lock()) } else { Ok(()) }
    }

    /// As [`Self::marker`], for a fact about this node alone.
    pub fn own_marker(&self, extension: &str) -> PathBuf {
        let marker = self.marker(extension);
        self.peers.as_ref().zip(marker.file_name()).map_or(marker.clone(), |(peers, name)| peers.own.join(name))
    }

    /// Waits until no other running node is making this file, which is written in one go.
    pub async fn take_turn(&self) -> Result<Claim> {
        match &self.peers {
            Some(peers) => peers.take_turn(&self.path.file_name().unwrap_or_default().to_string_lossy()).await,
            None => Ok(Claim::default()),
        }
    }

    /// Opens a file of `size` bytes to write `ranges`. Returns `None` if another node is writing some of them.
    /// Afterwards more may be known to be written than before, and that must be left alone.
    pub async fn claim(self: &Arc<Self>, size: u64, ranges: RangeSet<u64>) -> Result<Option<Filling>> {
        let open = move |this: &Self| {
            let journal = &mut *this.lock_journal()?;
            let (file, generation) = (this.open_or_create(journal, size)?, this.generation());
            if !this.is_shared() {
                return Ok(Some(Filling { file, generation, claim: Claim::default() }));
            }
            for range in ranges {
                if !Lock::Exclusive.try_set(&file, &range)? {
                    return Ok(None);
                }
            }
            let claim = Claim::new(file.try_clone()?, None);
            Ok(Some(Filling { file, generation, claim }))
        };
        self.on_disk(open).await
    }

    /// Takes in what other nodes have done, and returns whether one is still writing some of `ranges`. If so, it first
    /// waits until it is time to ask again.
    ///
    /// If that node is stopped, the file is replaced. Its proven bytes are carried over if `room_for_copy` gives room.
    pub async fn is_still_claimed(
        self: &Arc<Self>,
        ranges: RangeSet<u64>,
        patience: &mut Patience,
        room_for_copy: impl Future<Output = Option<impl Send>>,
    ) -> Result<bool> {
        let claimed = ranges.clone();
        let look = move |this: &Self| {
            let heartbeat = this.claimants_heartbeat(&claimed)?;
            this.follow().map(|()| heartbeat)
        };
        let Some(heartbeat) = self.on_disk(look).await? else { return Ok(false) };
        if patience.is_spent_at(heartbeat) {
            let room = room_for_copy.await;
            let may_copy = room.is_some();
            self.on_disk(move |this| this.replace_stopped(&ranges, heartbeat, may_copy)).await?;
        }
        patience.pause(heartbeat).await;
        Ok(true)
    }

    fn replace_stopped(&self, ranges: &RangeSet<u64>, heartbeat: SystemTime, may_copy: bool) -> Result<()> {
        let journal = &mut *self.lock_journal()?;
        // Another of those who wait may have been first.
        if self.claimants_heartbeat(ranges)? == Some(heartbeat) {
            let is_copied = may_copy && self.carry_over(journal).is_ok();
            let path = &*self.path.to_string_lossy();
            tracing::warn!(path, is_copied, "another job is stopped while it writes a cache file, which is replaced");
            if !is_copied {
                self.reset(journal);
            }
        }
        Ok(())
    }

    /// Replaces the file with one that has its proven bytes, so that a digest still covers those that were served.
    fn carry_over(&self, journal: &mut Journal) -> Result<()> {
        let mut old = self.open_intact(journal, File::options().read(true))?.ok_or_else(replaced)?;
        let (mut records, started) = (journal.reread()?, Instant::now());
        records.retain(|record| matches!(record, Record::Proven(_)));
        let size = self.state.lock().size.ok_or_else(replaced)?;
        self.reset(journal);
        let mut new = self.open_or_create(journal, size)?;
        for Piece { range, .. } in checksums::proven_pieces(records.clone()) {
            old.seek(SeekFrom::Start(range.start))?;
            new.seek(SeekFrom::Start(range.start))?;
            let copied = io::copy(&mut (&old).take(range.end - range.start), &mut new)?;
            // Other nodes wait for the journal meanwhile, and must not take this one for stopped too.
            if copied < range.end - range.start || started.elapsed() > STOPPED_AFTER / 2 {
                return Err(replaced());
            }
        }
        self.log(journal, records)
    }

    /// The latest sign of life of the nodes that write this file, if one of them has claimed some of `ranges`.
    fn claimants_heartbeat(&self, ranges: &RangeSet<u64>) -> Result<Option<SystemTime>> {
        let Ok(file) = File::open(&self.path) else { return Ok(None) };
        for range in ranges.iter() {
            if is_locked(&file, range)? {
                return Ok(Some(file.metadata()?.modified()?));
            }
        }
        Ok(None)
    }
}
