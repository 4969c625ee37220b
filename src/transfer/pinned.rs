//! One version of a source.

use std::ops::Range;

use url::Url;

use super::{Listing, StoredListing};
use crate::error::{Cause, Fault, Result};
use crate::resource::{Version, is_web};
use crate::scheduler::Shape;
use crate::worker::Part;

pub struct PinnedSource {
    pub url: Url,
    pub version: Version,
    pub size: u64,
    /// It says that it can send parts of itself.
    pub ranges: bool,
    /// A change would show in `version`.
    pub validated: bool,
    pub sha256: Option<String>,
    /// Present for a directory, whose files are laid end to end.
    pub listing: Option<StoredListing>,
}

impl PinnedSource {
    pub fn everything(&self) -> Range<u64> {
        0..self.size
    }

    /// Whether no byte can be trusted until all of them are there.
    pub fn is_all_or_nothing(&self) -> bool {
        !self.validated || self.sha256.is_some()
    }

    /// Whether its proof rests on a web server's validators, which may turn out to prove nothing.
    pub(super) fn may_be_in_doubt(&self) -> bool {
        is_web(&self.url) && self.sha256.is_none()
    }

    /// Fails if a second copy might differ from the one that readers have seen.
    pub fn check_repeatable(&self) -> Result<()> {
        if self.validated || self.sha256.is_some() {
            return Ok(());
        }
        Err(lost())
    }

    /// How it can be cut into requests, as far as that is known without a listing.
    pub(super) fn shape(&self) -> Shape {
        if self.ranges && self.validated { Shape::Ranges } else { Shape::Stream }
    }

    /// What a worker is to read for the sorted `ranges`.
    pub(super) fn parts(&self, listing: Option<&Listing>, ranges: &[Range<u64>]) -> Result<Vec<Part>> {
        let Some(listing) = listing else {
            return Ok(vec![Part {
                url: self.url.clone(),
                version: self.version.clone(),
                has_digest: self.sha256.is_some(),
                proves_itself: false,
                takes_noise: false,
                base: 0,
                ranges: ranges.into(),
            }]);
        };
        let parts = ranges.iter().map(|range| listing.parts(&self.url, range)).collect::<Result<Vec<_>>>()?;
        Ok(parts.into_iter().flatten().collect())
    }
}

pub(super) fn lost() -> Fault {
    Cause::Changed.fault("its cached copy was lost, and the source cannot prove that it is still the same")
}
