//! What a node knows of one cache file's content. It follows from the file's journal.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use rangemap::RangeSet;

use super::journal::Record;
use crate::worker::Piece;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Written,
    Proven,
}

/// Changes whenever the file is replaced, so that news about the old one is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(u64);

#[derive(Default)]
pub(super) struct Coverage {
    pub generation: Generation,
    /// The first record of the journal that all this is from.
    pub journal: Option<Record>,
    /// Absent while there is no file.
    pub size: Option<u64>,
    pub written: RangeSet<u64>,
    pub proven: RangeSet<u64>,
    pub unproven: Vec<Piece>,
    pub closed: bool,
    /// A hash of the proven pieces with their CRCs, in the journal's order.
    pub proofs: u64,
    /// It stays until somebody takes note of it, or the next file turns out to begin with the same proven pieces.
    pub lost: Option<Lost>,
}

/// An unfinished file that has been forgotten.
pub(super) struct Lost {
    pub written: RangeSet<u64>,
    proofs: u64,
}

/// What the file on the disk should look like at one moment.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub generation: Generation,
    pub size: u64,
    pub whole: bool,
}

impl Expected {
    pub fn length(self) -> u64 {
        self.size + u64::from(!self.whole)
    }
}

impl Coverage {
    /// Takes in the next records of the journal.
    pub fn apply(&mut self, records: impl IntoIterator<Item = Record>) {
        let mut has_proofs = false;
        for record in records {
            match record {
                Record::Size(size) => self.size = Some(size),
                Record::Proven(piece) => {
                    let mut hasher = DefaultHasher::new();
                    (self.proofs, &piece.range, piece.crc32).hash(&mut hasher);
                    self.proofs = hasher.finish();
                    self.lost.take_if(|lost| lost.proofs == self.proofs);
                    self.written.insert(piece.range.clone());
                    self.proven.insert(piece.range);
                    has_proofs = true;
                }
                Record::Written(piece) => {
                    self.written.insert(piece.range.clone());
                    self.unproven.push(piece);
                }
                Record::Dropped => {
                    (self.written, self.unproven) = (self.proven.clone(), Vec::new());
                    self.next_generation();
                }
                Record::Began(_) | Record::Epoch(_) | Record::Synced(_) => {}
            }
        }
        if has_proofs {
            self.unproven.retain(|piece| !self.proven.contains(&piece.range.start));
        }
    }

    pub fn next_generation(&mut self) {
        self.generation.0 += 1;
    }

    /// Knows of no file any more.
    pub fn forget(&mut self) {
        let may_be_served = !self.proven.is_empty() && !self.is_whole();
        let this = may_be_served.then(|| Lost { written: std::mem::take(&mut self.written), proofs: self.proofs });
        let lost = self.lost.take().or(this);
        *self = Self { generation: self.generation, closed: self.closed, lost, ..Self::default() };
        self.next_generation();
    }

    pub fn covers(&self, range: &Range<u64>, level: Level) -> bool {
        let set = if level == Level::Proven { &self.proven } else { &self.written };
        range.is_empty() || set.get(&range.start).is_some_and(|held| held.end >= range.end)
    }

    pub fn is_whole(&self) -> bool {
        self.size.is_some_and(|size| self.covers(&(0..size), Level::Proven))
    }

    pub fn expected(&self) -> Option<Expected> {
        Some(Expected { generation: self.generation, size: self.size?, whole: self.is_whole() })
    }
}
