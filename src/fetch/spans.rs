//! Inflating spans: on demand, and ahead of it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::extents::replaced;
use super::retry::{Retry, retrying};
use super::unpacked::{Task, start_task};
use super::{Level, Reservation, Unpacked};
use crate::archive::{Body, Coding, Data, Span, Store, Tree, zip};
use crate::error::{Cause, Fault, Result};
use crate::worker::{Call, Job, Outcome, Piece};

/// A trip to the worker costs more than inflating a small member, and neighbours are often read together. So after a
/// miss the small members around it are inflated too, on another processor.
const NEIGHBOURS_BEFORE: u32 = 24;
const NEIGHBOURS_AFTER: u32 = 48;
const NEIGHBOUR_BYTES: u64 = 256 << 10;
const BATCH_BYTES: u64 = 768 << 10;
const SHORT_BATCH_BYTES: u64 = 192 << 10;
/// A reader who uses what is inflated may have so many times as much inflated for it.
const SWEEP_FACTOR: u64 = 2;
const SWEEP_LOOKAHEAD: usize = 256;

/// How many batches of one archive are inflated at once with nobody waiting. The task needs a processor too.
pub(super) fn spare_processors() -> usize {
    std::thread::available_parallelism().map_or(1, |count| (count.get() - 1).clamp(1, 8))
}

/// Short batches, since a reader who wants one of a batch's spans waits for all of them.
pub(super) fn batches(tree: &Tree, numbers: Vec<u32>) -> Vec<Vec<u32>> {
    let length = |number: u32| tree.spans[number as usize].length();
    super::batches(numbers, |number| length(*number), SHORT_BATCH_BYTES, usize::MAX)
}

pub struct Extractions {
    running: Mutex<HashMap<u32, Task<()>>>,
    damaged: Mutex<HashMap<u32, Fault>>,
    /// Bytes given to readers, and bytes inflated.
    served: AtomicU64,
    inflated: AtomicU64,
    /// The place in the pack of the latest miss.
    cursor: AtomicU64,
    sweepers: Arc<Semaphore>,
}

impl Default for Extractions {
    fn default() -> Self {
        let (running, damaged, served, inflated, cursor) = Default::default();
        Self { running, damaged, served, inflated, cursor, sweepers: Arc::new(Semaphore::new(spare_processors())) }
    }
}

impl Extractions {
    pub fn fault(&self) -> Option<Fault> {
        self.damaged.lock().values().next().cloned()
    }

    pub fn forget_faults(&self) {
        self.damaged.lock().clear();
    }

    fn check(&self, number: u32) -> Result<()> {
        self.damaged.lock().get(&number).cloned().map_or(Ok(()), Err)
    }
}

impl Unpacked {
    /// Reads from a pack that is made of spans.
    pub(super) async fn read_spans(self: &Arc<Self>, tree: &Arc<Tree>, range: Range<u64>) -> Result<Vec<u8>> {
        let served = self.extractions.served.fetch_add(range.end - range.start, Ordering::Relaxed);
        if served / BATCH_BYTES != (served + range.end - range.start) / BATCH_BYTES {
            self.start_sweeping(tree);
        }
        let mut retry = Retry::default();
        for round in 0.. {
            if let Some(bytes) = self.pack.read(&range, Level::Proven)? {
                return Ok(bytes);
            }
            if round > 0 {
                retry.after(replaced(), false).await?;
            }
            let missing = tree.spans_in(&range).filter(|number| !self.is_inflated(&tree.spans[*number as usize]));
            try_join_all(missing.map(|number| retrying(move || self.extract(tree, number)))).await?;
        }
        Err(replaced())
    }

    /// Reads a stored member from the source's own bytes, once they are proved to be the pinned version.
    ///
    /// Its CRC cannot be checked until all of it is there. From then on, its end is held back until that has passed.
    pub(super) async fn read_in_place(
        self: &Arc<Self>,
        tree: &Arc<Tree>,
        number: u32,
        range: Range<u64>,
    ) -> Result<Vec<u8>> {
        let Some(span @ &Span { coding: Coding::InPlace { size }, .. }) = tree.spans.get(number as usize) else {
            return Err(Call::unexpected());
        };
        self.extractions.check(number)?;
        let header = span.raw.start..span.raw.start.saturating_add(zip::LOCAL_HEADER_BYTES as u64);
        // The header is short, so this is nearly the right place, and spares a round trip.
        let nearly = |offset: u64| header.end.saturating_add(offset).min(span.raw.end);
        let (bytes, _) = tokio::try_join!(
            self.blob.read_aside(header.clone()),
            self.blob.want(nearly(range.start)..nearly(range.end + 1024), Level::Proven)
        )?;
        let start = span.raw.start + zip::local_header_length(&bytes)?;
        if start.saturating_add(size) > span.raw.end {
            return Err(Cause::Damaged.fault("the archive is damaged: the member runs into the next"));
        }
        let bytes = self.blob.read(start + range.start..start + range.end).await?;
        if !self.is_inflated(span) && self.blob.extents.covers(&span.raw, Level::Written) {
            drop(self.start_batch(tree, vec![number]));
            if range.end == size {
                retrying(|| self.extract(tree, number)).await?;
            }
        }
        Ok(bytes)
    }

    /// Gets all that reading the members `nodes` takes, without counting as a reader of them.
    pub async fn prepare(self: &Arc<Self>, tree: &Arc<Tree>, nodes: &[u32]) -> Result<()> {
        let (mut numbers, mut raw) = (Vec::new(), Vec::new());
        for node in nodes.iter().filter_map(|node| tree.node(*node)) {
            match node.body {
                Body::File(Data::Flat(Store::Pack, at)) => {
                    numbers.extend(tree.spans_in(&(at..at.saturating_add(node.size))))
                }
                Body::File(Data::Flat(Store::Raw, at)) => raw.push(at..at.saturating_add(node.size)),
                _ => {}
            }
        }
        let prove = async |range: Range<u64>| match self.index {
            Some(_) => self.verify(tree, &range).await,
            None => self.blob.want(range, Level::Proven).await,
        };
        try_join_all(raw.into_iter().map(prove)).await?;
        numbers.sort_unstable();
        numbers.dedup();
        try_join_all(batches(tree, numbers).into_iter().map(|batch| self.inflate(tree, batch))).await.map(drop)
    }

    /// Fetches and inflates a batch that no reader waits for yet.
    pub(super) async fn inflate(self: &Arc<Self>, tree: &Arc<Tree>, mut batch: Vec<u32>) -> Result<()> {
        let is_missing = |number: &u32| !self.is_inflated(&tree.spans[*number as usize]);
        batch.retain(is_missing);
        try_join_all(batch.iter().map(|number| self.want_input(tree, &tree.spans[*number as usize]))).await?;
        drop(self.start_batch(tree, batch.clone()));
        let tasks: Vec<Task<()>> = {
            let running = self.extractions.running.lock();
            batch.iter().filter_map(|number| running.get(number).cloned()).collect()
        };
        try_join_all(tasks).await?;
        if batch.iter().any(is_missing) { Err(Fault::other("a span could not be inflated")) } else { Ok(()) }
    }

    /// Checks the CRC of each member that is read in place.
    pub(super) async fn check_in_place(self: &Arc<Self>, tree: &Arc<Tree>) -> Result<()> {
        let unchecked =
            |(_, span): &(u32, &Span)| matches!(span.coding, Coding::InPlace { .. }) && !self.is_inflated(span);
        let numbers: Vec<u32> = (0..).zip(&tree.spans).filter(unchecked).map(|(number, _)| number).collect();
        try_join_all(numbers.into_iter().map(|number| retrying(move || self.extract(tree, number)))).await.map(drop)
    }

    pub(super) fn is_inflated(&self, span: &Span) -> bool {
        self.pack.covers(&span.pack, Level::Proven)
    }

    /// What must be in the source's cache file for `span` to be checked and inflated.
    pub(super) fn input_of(tree: &Tree, span: &Span) -> Range<u64> {
        tree.digests.as_ref().map_or(span.raw.clone(), |digests| digests.around(&span.raw))
    }

    fn has_arrived(&self, tree: &Tree, span: &Span) -> bool {
        self.blob.extents.covers(&Self::input_of(tree, span), Level::Written)
            && self.index.as_ref().is_none_or(|index| index.blob.extents.covers(&span.window(), Level::Written))
    }

    async fn want_input(&self, tree: &Tree, span: &Span) -> Result<()> {
        let window = async {
            match &self.index {
                Some(index) => index.blob.want(span.window(), Level::Written).await,
                None => Ok(()),
            }
        };
        tokio::try_join!(self.blob.want(Self::input_of(tree, span), Level::Written), window).map(drop)
    }

    /// Puts a span in the pack, for a reader who waits.
    async fn extract(self: &Arc<Self>, tree: &Arc<Tree>, number: u32) -> Result<()> {
        self.extractions.check(number)?;
        let span = &tree.spans[number as usize];
        let started = Instant::now();
        let unforeseen = !self.note_miss(&span.raw);
        let around = async {
            if matches!(span.coding, Coding::Deflate { .. }) {
                self.blob.note_read(&span.raw);
            }
            if unforeseen {
                self.blob.note_spot(&span.raw);
            }
        };
        // In this order, so that the span itself gets the first lane.
        tokio::join!(biased; self.want_input(tree, span), around).0?;
        let fetching = started.elapsed();
        let task = self.start_batch(tree, vec![number]);
        self.extractions.cursor.store(span.pack.end, Ordering::Relaxed);
        if unforeseen {
            let (this, tree) = (self.clone(), tree.clone());
            tokio::spawn(async move {
                for batch in batches(&tree, this.neighbours(&tree, number)) {
                    let _ = this.inflate(&tree, batch).await;
                }
            });
        }
        if let Some(task) = task {
            task.await?;
        }
        let (fetch_us, inflate_us) = (fetching.as_micros(), (started.elapsed() - fetching).as_micros());
        tracing::debug!(raw = ?span.raw, fetch_us, inflate_us, "a reader waited for a span");
        self.extractions.check(number)
    }

    fn neighbours(&self, tree: &Tree, number: u32) -> Vec<u32> {
        let around =
            (number + 1..number + NEIGHBOURS_AFTER).chain((number.saturating_sub(NEIGHBOURS_BEFORE)..number).rev());
        let small = |span: &Span| match span.coding {
            Coding::Member { .. } => span.length() <= NEIGHBOUR_BYTES,
            Coding::Deflate { .. } => span.length() <= 2 * BATCH_BYTES,
            Coding::InPlace { .. } => false,
        };
        self.batch_from(tree, around.filter(|other| tree.spans.get(*other as usize).is_some_and(small)))
    }

    /// The first of `candidates` that could be inflated right now.
    fn batch_from(&self, tree: &Tree, candidates: impl Iterator<Item = u32>) -> Vec<u32> {
        let (mut batch, mut bytes, running) = (Vec::new(), 0, self.extractions.running.lock());
        for number in candidates {
            let span = &tree.spans[number as usize];
            if !running.contains_key(&number) && !self.is_inflated(span) && self.has_arrived(tree, span) {
                batch.push(number);
                bytes += span.length();
            }
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        batch
    }

    /// Inflates onwards from the latest miss, for as long as readers use most of what is inflated.
    fn start_sweeping(self: &Arc<Self>, tree: &Arc<Tree>) {
        let Ok(permit) = self.extractions.sweepers.clone().try_acquire_owned() else { return };
        let (this, tree) = (self.clone(), tree.clone());
        tokio::spawn(async move {
            let _permit = permit;
            while let Some(task) = this.start_batch(&tree, this.next_sweep(&tree)) {
                if task.await.is_err() || this.extractions.fault().is_some() {
                    break;
                }
            }
        });
    }

    fn next_sweep(&self, tree: &Tree) -> Vec<u32> {
        let Extractions { served, inflated, cursor, .. } = &self.extractions;
        let [served, inflated, cursor] = [served, inflated, cursor].map(|count| count.load(Ordering::Relaxed));
        let allowance = (served * SWEEP_FACTOR).saturating_sub(inflated);
        if allowance < BATCH_BYTES || !self.blob.sponsor.is_held() {
            return Vec::new();
        }
        let candidates: Vec<u32> = self.pack.with_written(|written| {
            let (after, before) = (cursor.min(tree.pack_size)..tree.pack_size, 0..cursor);
            let gaps = written.gaps(&after).chain(written.gaps(&before));
            gaps.flat_map(|gap| tree.spans_in(&gap)).take(SWEEP_LOOKAHEAD).collect()
        });
        let affordable = |number: &u32| {
            let span = &tree.spans[*number as usize];
            span.length() <= allowance && !matches!(span.coding, Coding::InPlace { .. })
        };
        self.batch_from(tree, candidates.into_iter().filter(affordable))
    }

    /// Starts on those of `batch` that are not done or under way. Returns the task that has the first, if any has.
    fn start_batch(self: &Arc<Self>, tree: &Arc<Tree>, mut batch: Vec<u32>) -> Option<Task<()>> {
        let (mut running, first) = (self.extractions.running.lock(), *batch.first()?);
        batch.retain(|number| !running.contains_key(number) && !self.is_inflated(&tree.spans[*number as usize]));
        if batch.is_empty() {
            return running.get(&first).cloned();
        }
        let (this, tree, numbers) = (self.clone(), tree.clone(), batch.clone());
        let task = start_task(async move {
            let result = this.extract_batch(&tree, &numbers).await;
            let mut running = this.extractions.running.lock();
            numbers.iter().for_each(|number| drop(running.remove(number)));
            result
        });
        running.extend(batch.into_iter().map(|number| (number, task.clone())));
        running.get(&first).cloned()
    }

    async fn extract_batch(&self, tree: &Arc<Tree>, numbers: &[u32]) -> Result<()> {
        let blob = &self.blob;
        let spans: Vec<Span> = numbers.iter().map(|number| tree.spans[*number as usize].clone()).collect();
        let (mut reservation, bytes) = (Reservation::empty(blob.sponsor.clone()), spans.iter().map(Span::length).sum());
        self.extractions.inflated.fetch_add(bytes, Ordering::Relaxed);
        reservation.renew(bytes).await?;
        let (raw, raw_generation) = blob.extents.open_to_fill(blob.origin.size)?;
        let (pack, generation) = self.pack.open_to_fill(tree.pack_size)?;
        let mut files = vec![raw, pack];
        if let Some(index) = &self.index {
            files.push(index.blob.extents.open_to_fill(index.blob.origin.size)?.0);
        }
        if !spans.iter().all(|span| self.has_arrived(tree, span)) {
            return Err(replaced());
        }
        for (position, span) in spans.iter().enumerate() {
            // A neighbour's trouble is for its own reader to find.
            let trouble = |fault: Fault| if position == 0 { fault } else { Cause::Passing.fault(fault.message) };
            self.verify(tree, &span.raw).await.map_err(trouble)?;
        }
        if blob.extents.generation() != raw_generation {
            return Err(replaced());
        }
        let job = Job::Extract { spans: spans.clone() };
        let Outcome::Extracted(results) = blob.fetcher.workers.run(&blob.sponsor.any_access(), job, files).await?
        else {
            return Err(Call::unexpected());
        };
        let piece = |(span, result): (&Span, &Result<u32>)| {
            Some(Piece { range: span.pack.clone(), crc32: *result.as_ref().ok()? })
        };
        self.pack.prove(generation, &spans.iter().zip(&results).filter_map(piece).collect::<Vec<_>>())?;
        let Some((span, Err(fault))) = spans.first().zip(results.first()) else { return Ok(()) };
        if fault.cause != Cause::Damaged {
            return Err(fault.clone());
        }
        // A source that was overwritten in mid-fetch looks damaged too.
        blob.want(span.raw.clone(), Level::Proven).await?;
        if let Some(index) = &self.index {
            index.blob.want(span.window(), Level::Proven).await?;
        }
        if blob.extents.generation() != raw_generation {
            return Err(replaced());
        }
        let fault = fault.clone().during(format!("cannot read the member `{}`", tree.member_in(span)));
        self.extractions.damaged.lock().insert(numbers[0], fault);
        Ok(())
    }
}
