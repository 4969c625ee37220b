//! Checks a file against the SHA-256 that its source states, without waiting for all of it before the first byte.
//!
//! A SHA-256 says nothing about a range, so ranges are served as they arrive. But the piece that would complete the file
//! is held back until the digest has passed. So nobody reads all of a wrong file, and a file that is whole in the journal
//! has been checked, also after a crash.

use std::ops::Range;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{PinnedSource, RemoteFile};
use crate::error::{During, Fault, Result};
use crate::resource::{HubAddress, check_digest, redacted};
use crate::store::Generation;
use crate::worker::Part;

/// The places of the files that have failed their digests. They are neither fetched nor served again.
#[derive(Default)]
pub struct WrongFiles(Mutex<Vec<(Range<u64>, Fault)>>);

impl WrongFiles {
    /// Fails if `range` has a part of one.
    pub fn check(&self, range: &Range<u64>) -> Result<()> {
        let files = self.0.lock();
        let wrong = files.iter().find(|(place, _)| place.start < range.end && range.start < place.end);
        wrong.map_or(Ok(()), |(_, fault)| Err(fault.clone()))
    }

    pub fn fault(&self) -> Option<Fault> {
        self.0.lock().first().map(|(_, fault)| fault.clone())
    }

    pub fn add(&self, place: Range<u64>, fault: Fault) {
        self.0.lock().push((place, fault));
    }

    /// What is left of `ranges` without them.
    pub(super) fn cut_from(&self, ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
        let places: RangeSet<u64> = self.0.lock().iter().map(|(place, _)| place.clone()).collect();
        if places.is_empty() { ranges } else { ranges.iter().flat_map(|range| places.gaps(range)).collect() }
    }
}

impl PinnedSource {
    /// Whether parts of a file may be served before it has passed a digest that the source states.
    pub fn states_digests(&self) -> bool {
        let is_repository = self.listing.is_some() && matches!(self.url.scheme(), HubAddress::SCHEME | "oci");
        !self.is_all_or_nothing() && (is_repository || self.version.stated_sha256().is_some())
    }
}

/// A file whose source states its digest.
pub(super) struct StatedFile {
    /// Where it lies in the cache file.
    pub place: Range<u64>,
    sha256: String,
    shown: String,
}

impl StatedFile {
    pub fn of(part: &Part) -> Option<Self> {
        let (sha256, size) = (part.version.stated_sha256()?.to_owned(), part.version.size?);
        Some(Self { place: part.base..part.base + size, sha256, shown: redacted(&part.url) })
    }

    /// Hashes the file, whose last piece is written but not entered. Returns what is wrong with it.
    pub async fn check(&self, remote: &RemoteFile, generation: Generation) -> Result<Option<Fault>> {
        let actual = remote.prefixes.digest(&remote.cached, generation, self.place.clone()).await?;
        Ok(check_digest(&self.sha256, &actual).during(|| format!("in `{}`", self.shown)).err())
    }
}
