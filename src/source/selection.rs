//! The part of a directory that a filter selects, as a source of its own.
//!
//! Its version is made from the selected files alone. So a change elsewhere in the directory is no change, and two
//! filters share a cached copy exactly if they select the same files.

use std::collections::HashSet;

use super::{Listed, ListedKind, Probe, listing_etag};
use crate::error::Result;
use crate::resource::{Filter, Pin, Version, name};
use crate::text;

impl Probe {
    /// Leaves only what `filter` selects, if this is a directory. A `pin` that fits the whole also fits the part,
    /// except in its size.
    pub fn select(mut self, filter: &Filter, pin: &Pin) -> Result<Self> {
        let Some(listing) = self.listing.as_mut().filter(|_| !filter.is_empty()) else { return Ok(self) };
        let selector = filter.selector()?;
        let is_selected = |item: &Listed| selector.selects(&item.path, item.kind == ListedKind::Directory);
        let selected = listing.iter().filter(|item| is_selected(item));
        let kept: HashSet<String> =
            selected.flat_map(|item| name::parents(&item.path).chain([&*item.path])).map(str::to_owned).collect();
        listing.retain(|item| kept.contains(&item.path));
        // A directory's own times change with the files that are left out.
        for directory in listing.iter_mut().filter(|item| item.kind == ListedKind::Directory) {
            directory.version = Version::default();
        }
        let size = Some(listing.iter().filter_map(Listed::file_size).fold(0, u64::saturating_add));
        let stamp = Some(format!("selection {}", text::fingerprint(listing)?));
        self.version = if pin.names_a_version() && self.version.check_pin(pin).is_ok() {
            Version { size, stamp, ..self.version }
        } else {
            Version { size, stamp, etag: Some(listing_etag(listing)?), ..Version::default() }
        };
        Ok(self)
    }
}
