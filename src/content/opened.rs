//! The fill of `--fetch opened`, which finishes only those files of a directory that tasks have started to read.

use std::ops::Range;
use std::sync::Arc;

use crate::scheduler::{Demand, Reader};
use crate::store::Level;
use crate::transfer::{DemandGuard, RemoteFile};

#[derive(Default)]
pub struct OpenedFiles {
    /// The places of those that had not all arrived when the latest was added.
    unfinished: Vec<Range<u64>>,
    /// One demand for them all, since the scheduler looks at every demand whenever something changes.
    fill: Option<DemandGuard>,
}

impl OpenedFiles {
    /// Has the files at these places finished in the background, ahead of those that were added before.
    pub fn add(&mut self, remote: &Arc<RemoteFile>, files: impl IntoIterator<Item = Range<u64>>) {
        let is_unfinished = |file: &Range<u64>| !remote.cached.covers(file, Level::Written);
        let is_new = |file: &Range<u64>| is_unfinished(file) && !self.unfinished.iter().rev().any(|it| it == file);
        let new: Vec<_> = files.into_iter().filter(is_new).collect();
        if !new.is_empty() {
            self.unfinished.retain(is_unfinished);
            self.unfinished.extend(new);
            self.fill = remote.demand(Demand::new(Reader::Fill, self.unfinished.iter().rev().cloned()));
        }
    }
}
