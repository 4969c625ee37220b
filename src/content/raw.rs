//! A source's own bytes as tasks read them, with the prefetchers that need to know only offsets.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::opened::OpenedFiles;
use crate::error::Result;
use crate::prefetch::{Guess, Prefetcher, Sequential, class_path, locality};
use crate::scheduler::{Demand, Reader};
use crate::store::Level;
use crate::transfer::{DemandGuard, RemoteFile};

/// A run is read ahead by up to so many times what the link carries at once, so that half of that still fills it.
const WINDOWS_AHEAD: u64 = 4;

pub struct RawFile {
    pub remote: Arc<RemoteFile>,
    predictions: Mutex<Predictions>,
}

#[derive(Default)]
struct Predictions {
    runs: Sequential,
    /// The demand ahead of each run, by the run's number.
    ahead: HashMap<usize, DemandGuard>,
    /// The demand around the latest scattered read.
    around: Option<DemandGuard>,
    /// A prefetcher with better knowledge expects reads here, so they are no sign of interest in what lies around.
    expected: RangeSet<u64>,
    opened: OpenedFiles,
}

impl RawFile {
    pub fn new(remote: Arc<RemoteFile>) -> Arc<Self> {
        Arc::new(Self { remote, predictions: Mutex::default() })
    }

    /// Reads proven bytes for a task.
    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        // In this order, so that the task's own bytes get the first request.
        let (bytes, ()) =
            tokio::join!(biased; self.remote.read(range.clone(), Reader::Task), async { self.note_read(&range) });
        self.remote.note_used(&range);
        bytes
    }

    /// A task reads `range`.
    pub fn note_read(&self, range: &Range<u64>) {
        if !self.remote.is_whole() && self.read_ahead(range) == Guess::Scattered {
            match self.remote.cached.covers(range, Level::Written) {
                true => self.remote.touch(),
                false => self.fetch_around(range),
            }
        }
    }

    /// A task reads `range` of the `file` of a directory whose other files are not wanted, so no guess may leave it.
    pub fn note_read_within(&self, file: Range<u64>, range: &Range<u64>) {
        let remote = &self.remote;
        if file == *range || remote.cached.covers(&file, Level::Written) {
            return;
        }
        if self.read_ahead_until(file.end, range) == Guess::Scattered && !remote.cached.covers(range, Level::Written) {
            let around = locality::bytes_around(range, file.end, remote.window_bytes() / 2);
            let around = around.into_iter().map(|side| side.start.max(file.start)..side.end).collect();
            let mut predictions = self.predictions.lock();
            predictions.around = None;
            predictions.around = self.predict(Prefetcher::Locality, around);
        }
        self.finish_files([file]);
    }

    /// Fetches the rest of the directory's files at these places in the background.
    pub fn finish_files(&self, files: impl IntoIterator<Item = Range<u64>>) {
        self.predictions.lock().opened.add(&self.remote, files);
    }

    /// Feeds the sequential prefetcher.
    pub fn read_ahead(&self, range: &Range<u64>) -> Guess {
        self.read_ahead_until(self.remote.source.size, range)
    }

    fn read_ahead_until(&self, end: u64, range: &Range<u64>) -> Guess {
        let (remote, mut predictions) = (&self.remote, self.predictions.lock());
        let guess = predictions.runs.after(range, end, || WINDOWS_AHEAD * remote.window_bytes());
        if let Guess::Ahead { run, ahead, .. } = &guess {
            predictions.ahead.remove(run);
            predictions.ahead.extend(self.predict(Prefetcher::Sequential, vec![ahead.clone()]).map(|it| (*run, it)));
            remote.touch();
        }
        guess
    }

    /// A task has needed `range`, and no run led there. Only what the fill would fetch anyway is fetched early.
    pub fn fetch_around(&self, range: &Range<u64>) {
        let remote = &self.remote;
        if remote.is_whole() || !remote.context.wants_all() {
            return;
        }
        let mut predictions = self.predictions.lock();
        if predictions.expected.overlaps(range) {
            return remote.touch();
        }
        // Only a jar has expected reads. One class that is loaded from it is followed by others, from anywhere in it.
        let (prefetcher, reach) = match predictions.expected.is_empty() {
            true => (Prefetcher::Locality, remote.window_bytes() / 2),
            false => (Prefetcher::ClassPath, class_path::USED_JAR_BYTES),
        };
        predictions.around = None;
        predictions.around = self.predict(prefetcher, locality::bytes_around(range, remote.source.size, reach));
        remote.fill_from(range.end);
    }

    pub fn expect(&self, range: Range<u64>) {
        self.predictions.lock().expected.extend((!range.is_empty()).then_some(range));
    }

    /// Asks for `ranges` on a prefetcher's behalf, if that is switched on.
    pub fn predict(&self, prefetcher: Prefetcher, ranges: Vec<Range<u64>>) -> Option<DemandGuard> {
        let is_on = self.remote.fetcher.is_on(prefetcher);
        is_on.then(|| self.remote.demand(Demand::new(Reader::Prefetcher(prefetcher), ranges)))?
    }

    /// The last holder has gone, so nothing more is fetched ahead.
    pub fn release(&self) {
        *self.predictions.lock() = Predictions::default();
        self.remote.release();
    }
}
