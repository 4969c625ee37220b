//! Filling one cache file together with other nodes.
//!
//! Each claims a range before it writes there, by a lock on that range of the file itself. Whatever may still write
//! through the descriptor therefore keeps the claim. A stopped node's claim cannot be taken from it, since it may go on
//! writing at any time, so what is proven is copied to a new file and the old one is left to it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::MutexGuard;
use rangemap::RangeSet;

use super::{SparseFile, replaced};
use crate::error::Result;
use crate::store::coverage::Coverage;
use crate::store::journal::{Journal, News, Record};
use crate::store::range_lock::{Lock, is_locked};
use crate::store::{Claim, Generation, Patience};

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
    pub async fn is_still_claimed(self: &Arc<Self>, ranges: RangeSet<u64>, patience: &mut Patience) -> Result<bool> {
        let so_far = *patience;
        let look = move |this: &Self| {
            let heartbeat = this.claimants_heartbeat(&ranges)?;
            if heartbeat.is_some_and(|heartbeat| so_far.is_spent_at(heartbeat)) {
                let journal = &mut *this.lock_journal()?;
                // Another of those who wait may have been first.
                if this.claimants_heartbeat(&ranges)? == heartbeat {
                    let path = &*this.path.to_string_lossy();
                    tracing::warn!(path, "another job is stopped while it writes a cache file, which is replaced");
                    if let Err(fault) = this.carry_over(journal) {
                        tracing::warn!(path, error = fault.message, "cannot copy a cache file, which is begun anew");
                        this.reset(journal);
                    }
                }
            }
            this.follow().map(|()| heartbeat)
        };
        let Some(heartbeat) = self.on_disk(look).await? else { return Ok(false) };
        patience.pause(heartbeat).await;
        Ok(true)
    }

    /// Replaces the file with one that has its proven bytes, so that a digest still covers those that were served.
    fn carry_over(&self, journal: &mut Journal) -> Result<()> {
        let (mut old, mut records) = (File::open(&self.path)?, journal.reread()?);
        records.retain(|record| matches!(record, Record::Proven(_)));
        let mut known = Coverage::default();
        known.apply(records.iter().cloned());
        let size = self.state.lock().size.ok_or_else(replaced)?;
        self.reset(journal);
        let mut new = self.open_or_create(journal, size)?;
        for range in known.proven {
            old.seek(SeekFrom::Start(range.start))?;
            new.seek(SeekFrom::Start(range.start))?;
            if io::copy(&mut (&old).take(range.end - range.start), &mut new)? < range.end - range.start {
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
