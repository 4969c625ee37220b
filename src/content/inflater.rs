//! Inflates the spans that the sequential and the locality prefetcher expect to be read.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::spans::{Numbered, Spans};
use crate::archive::{Coding, Tree};
use crate::error::Result;
use crate::prefetch::{self, Guess, Prefetcher, Sequential, locality};
use crate::scheduler::{Demand, Reader};
use crate::worker::MAX_BATCH_SPANS;

/// Batches are short, since a reader who wants one of a batch's spans waits for all of them.
const BATCH_BYTES: u64 = 192 << 10;
/// A scan is judged by its end, so fewer trips to the worker matter more.
const SCAN_BATCH_BYTES: u64 = 2 << 20;
/// A run is inflated ahead by up to this much for each processor.
const LEAD_BYTES: u64 = 8 << 20;

pub fn batches(spans: Vec<Numbered>, prefetcher: Prefetcher) -> Vec<Vec<Numbered>> {
    let bytes = if prefetcher == Prefetcher::Scan { SCAN_BATCH_BYTES } else { BATCH_BYTES };
    prefetch::batches(spans, |it| it.span.length(), bytes, MAX_BATCH_SPANS)
}

/// How many batches of one prefetcher are under way at once. The node's pool decides how many of them run.
pub fn parallel_batches() -> usize {
    static PROCESSORS: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *PROCESSORS
}

pub struct Inflater {
    spans: Arc<Spans>,
    runs: Mutex<Sequential>,
    /// Each ends at its first failure, which a task will meet again if it matters.
    tasks: Mutex<JoinSet<Result<()>>>,
}

impl Inflater {
    pub fn new(spans: Arc<Spans>) -> Self {
        Self { spans, runs: Mutex::default(), tasks: Mutex::default() }
    }

    /// The last holder has gone.
    pub fn release(&self) {
        *self.runs.lock() = Sequential::default();
        *self.tasks.lock() = JoinSet::new();
    }

    fn spawn(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(work);
    }

    /// A task reads `range` of the pack.
    pub fn after_read(&self, tree: &Arc<Tree>, range: &Range<u64>) {
        let guess = self.runs.lock().after(range, tree.pack_size, || LEAD_BYTES * parallel_batches() as u64);
        let Guess::Ahead { ahead, new_from, .. } = guess else { return };
        if !self.spans.raw.fetcher.is_on(Prefetcher::Sequential) {
            return;
        }
        let (spans, tree) = (self.spans.clone(), tree.clone());
        self.spawn(async move {
            let mut wanted = Numbered::within(&tree, new_from..ahead.end).await?;
            // One long member could otherwise cost far more than the run has read.
            wanted.retain(|it| {
                it.span.length() <= ahead.end - ahead.start
                    && !matches!(it.span.coding, Coding::InPlace { .. })
                    && spans.is_unclaimed(it)
            });
            let inputs: rangemap::RangeSet<u64> =
                wanted.iter().map(|it| Spans::input_of(&tree, &it.span)).filter(|input| !input.is_empty()).collect();
            let _demand = spans.raw.demand(Demand::new(Reader::Prefetcher(Prefetcher::Sequential), inputs));
            let inflate = |batch| spans.extract_ahead(&tree, batch, Prefetcher::Sequential);
            stream::iter(batches(wanted, Prefetcher::Sequential))
                .map(inflate)
                .buffer_unordered(parallel_batches())
                .try_collect()
                .await
        });
    }

    /// A task has had to wait for `missed`. Only neighbours that have arrived are inflated, so this fetches nothing.
    pub fn after_miss(&self, tree: &Arc<Tree>, missed: Numbered) {
        // An index's span holds many members already, so it brings no neighbours.
        let is_one_member = matches!(missed.span.coding, Coding::Member { .. });
        if !is_one_member || !self.spans.raw.fetcher.is_on(Prefetcher::Locality) {
            return;
        }
        let (spans, tree) = (self.spans.clone(), tree.clone());
        self.spawn(async move {
            let numbers = locality::spans_around(missed.number, tree.span_count());
            let mut around = tree.query(move |tree| Numbered::all(tree, numbers.clone())).await?;
            around.retain(|it| spans.is_unclaimed(it) && spans.has_arrived(&tree, &it.span));
            for batch in batches(locality::worth_inflating(&missed.span, around, |it| &it.span), Prefetcher::Locality) {
                spans.extract_ahead(&tree, batch, Prefetcher::Locality).await?;
            }
            Ok(())
        });
    }
}
