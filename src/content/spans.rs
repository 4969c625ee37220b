//! Puts spans in the pack, each once.
//!
//! A span is *claimed* by the task that inflates it, and whoever else needs it waits for that task. A prefetcher claims
//! only once its input has arrived and it has a processor, so a reader never waits in a prefetcher's queue.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{Index, Task, start_task};
use crate::archive::{Coding, Span, Tree};
use crate::error::{Cause, Fault, Result};
use crate::prefetch::{Prefetcher, Scorecard, Stage};
use crate::scheduler::{Priority, Reader};
use crate::store::{Filling, Level, Patience, SparseFile, replaced};
use crate::transfer::{Measurement, RemoteFile, Reservation};
use crate::worker::{Call, Job, Outcome, Piece, Slot, Work, is_preemption};

/// A span with its number in the member table.
#[derive(Clone)]
pub struct Numbered {
    pub number: u32,
    pub span: Span,
}

impl Numbered {
    pub fn all(tree: &Tree, numbers: impl IntoIterator<Item = u32>) -> Result<Vec<Self>> {
        numbers.into_iter().map(|number| Ok(Self { number, span: tree.span(number)? })).collect()
    }

    /// The spans that make up `range` of the pack.
    pub async fn within(tree: &Arc<Tree>, range: Range<u64>) -> Result<Vec<Self>> {
        tree.query(move |tree| Self::all(tree, tree.spans_in(&range)?)).await
    }
}

pub struct Spans {
    pub raw: Arc<RemoteFile>,
    pub index: Option<Arc<Index>>,
    pub pack: Arc<SparseFile>,
    /// Which bytes of the pack prefetchers have inflated, and no task has read yet.
    pub scorecard: Scorecard,
    claimed: Mutex<HashMap<u32, Task<()>>>,
    damaged: Mutex<HashMap<u32, Damage>>,
    /// The spans that have been read in place. Absent if an earlier server may have served any of them.
    served: Option<Mutex<HashSet<u32>>>,
}

struct Damage {
    fault: Fault,
    /// The member is read in place. Its damage is never forgotten, or its bytes would be served again.
    was_served: bool,
}

impl Spans {
    pub fn new(raw: Arc<RemoteFile>, index: Option<Arc<Index>>, pack: Arc<SparseFile>) -> Arc<Self> {
        let (scorecard, served) = (Scorecard::default(), (raw.cached.written_bytes() == 0).then(Mutex::default));
        Arc::new(Self { raw, index, pack, scorecard, claimed: Mutex::default(), damaged: Mutex::default(), served })
    }

    pub fn fault(&self) -> Option<Fault> {
        self.damaged.lock().values().next().map(|damage| damage.fault.clone())
    }

    /// The last holder has gone, so the next may try the damaged spans again.
    pub fn release(&self) {
        self.damaged.lock().retain(|_, damage| damage.was_served);
        self.scorecard.clear();
    }

    /// Fails if the span is known to be damaged.
    pub fn check(&self, number: u32) -> Result<()> {
        self.damaged.lock().get(&number).map_or(Ok(()), |damage| Err(damage.fault.clone()))
    }

    pub fn note_served(&self, number: u32) {
        if let Some(served) = &self.served {
            served.lock().insert(number);
        }
    }

    pub fn may_have_served(&self, number: u32) -> bool {
        self.served.as_ref().is_none_or(|served| served.lock().contains(&number))
    }

    pub fn is_inflated(&self, span: &Span) -> bool {
        self.pack.covers(&span.pack, Level::Proven)
    }

    /// Whether the span is neither in the pack nor on its way there.
    pub fn is_unclaimed(&self, numbered: &Numbered) -> bool {
        !self.claimed.lock().contains_key(&numbered.number) && !self.is_inflated(&numbered.span)
    }

    /// What must be in the source's cache file for `span` to be checked and inflated.
    pub fn input_of(tree: &Tree, span: &Span) -> Range<u64> {
        tree.digests.as_ref().map_or(span.raw.clone(), |digests| digests.around(&span.raw))
    }

    pub fn has_arrived(&self, tree: &Tree, span: &Span) -> bool {
        self.raw.cached.covers(&Self::input_of(tree, span), Level::Written)
            && self.index.as_ref().is_none_or(|index| index.file.cached.covers(&span.window(), Level::Written))
    }

    pub async fn wait_for_input(&self, tree: &Tree, span: &Span, reader: Reader) -> Result<()> {
        let window = async {
            match &self.index {
                Some(index) => index.file.wait(span.window(), Level::Written, reader).await,
                None => Ok(()),
            }
        };
        tokio::try_join!(self.raw.wait(Self::input_of(tree, span), Level::Written, reader), window).map(drop)
    }

    /// Puts a span in the pack for a task. A failure of a prefetcher's batch that had the span is not the task's.
    pub async fn extract(self: &Arc<Self>, tree: &Arc<Tree>, numbered: &Numbered) -> Result<()> {
        self.check(numbered.number)?;
        self.wait_for_input(tree, &numbered.span, Reader::Task).await?;
        while !self.is_inflated(&numbered.span) {
            let others = self.claimed.lock().get(&numbered.number).cloned();
            if let Some(task) = others {
                let _ = task.await;
            } else if let Some(task) = self.start(tree, vec![numbered.clone()], Reader::Task, None) {
                match task.await {
                    Err(fault) if is_preemption(&fault) => {}
                    result => return result.and_then(|()| self.check(numbered.number)),
                }
            }
            self.check(numbered.number)?;
        }
        self.check(numbered.number)
    }

    /// Fetches and inflates a batch that no task waits for yet.
    pub async fn extract_ahead(
        self: &Arc<Self>,
        tree: &Arc<Tree>,
        mut batch: Vec<Numbered>,
        prefetcher: Prefetcher,
    ) -> Result<()> {
        let (reader, is_missing) = (Reader::Prefetcher(prefetcher), |it: &Numbered| !self.is_inflated(&it.span));
        batch.retain(is_missing);
        try_join_all(batch.iter().map(|it| self.wait_for_input(tree, &it.span, reader))).await?;
        if batch.iter().any(|it| self.is_unclaimed(it)) {
            let slot = self.slot(Priority::Predicted).await;
            drop(self.start(tree, batch.clone(), reader, Some(slot)));
        }
        let tasks: Vec<_> = batch.iter().filter_map(|it| self.claimed.lock().get(&it.number).cloned()).collect();
        try_join_all(tasks).await?;
        if batch.iter().any(is_missing) { Err(Fault::other("a span could not be inflated")) } else { Ok(()) }
    }

    async fn slot(&self, priority: Priority) -> Slot {
        self.raw.fetcher.workers.slot(Work::Extraction(priority), || self.raw.context.users()).await
    }

    /// Claims those of `batch` that are unclaimed, and starts on them. Returns `None` if there are none.
    fn start(
        self: &Arc<Self>,
        tree: &Arc<Tree>,
        mut batch: Vec<Numbered>,
        reader: Reader,
        slot: Option<Slot>,
    ) -> Option<Task<()>> {
        let mut claimed = self.claimed.lock();
        batch.retain(|it| !claimed.contains_key(&it.number) && !self.is_inflated(&it.span));
        let numbers: Vec<u32> = batch.iter().map(|it| it.number).collect();
        numbers.first()?;
        let (spans, tree, own) = (self.clone(), tree.clone(), numbers.clone());
        let task = start_task(async move {
            let result = spans.run(&tree, batch, reader, slot).await;
            let mut claimed = spans.claimed.lock();
            own.iter().for_each(|number| drop(claimed.remove(number)));
            result
        });
        claimed.extend(numbers.into_iter().map(|number| (number, task.clone())));
        Some(task)
    }

    async fn run(&self, tree: &Arc<Tree>, batch: Vec<Numbered>, reader: Reader, slot: Option<Slot>) -> Result<()> {
        let raw_generation = self.raw.cached.generation();
        let mut batch = self.matching(tree, batch).await?;
        let (slot, Filling { file: output, generation, claim: _claim }) =
            self.open_pack(tree, &batch, reader, slot).await?;
        batch.retain(|it| !self.is_inflated(&it.span));
        if batch.is_empty() {
            return Ok(());
        }
        let mut reservation = Reservation::empty(self.raw.context.clone());
        reservation.renew(batch.iter().map(|it| it.span.length()).sum()).await?;
        let (size, index) = (self.raw.source.size, self.index.clone());
        // All of a resource's files are on one disk.
        let open = move |raw: &SparseFile| {
            let (input, input_generation) = raw.open_to_fill(size)?;
            let mut files = vec![input, output];
            if let Some(index) = index {
                files.push(index.file.cached.open_to_fill(index.file.source.size)?.0);
            }
            Ok((files, input_generation))
        };
        let (files, input_generation) = self.raw.cached.on_disk(open).await?;
        if input_generation != raw_generation || !batch.iter().all(|it| self.has_arrived(tree, &it.span)) {
            return Err(replaced());
        }
        let job = Job::Extract { spans: batch.iter().map(|it| it.span.clone()).collect() };
        let outcome = self.raw.fetcher.workers.run(&slot, &self.raw.context.any_access(), job, files).await?;
        drop(slot);
        let Outcome::Extracted(results) = outcome else { return Err(Call::unexpected()) };
        let piece = |(it, crc): (&Numbered, &Result<u32>)| {
            Some(Piece { range: it.span.pack.clone(), crc32: *crc.as_ref().ok()? })
        };
        let pieces: Vec<Piece> = batch.iter().zip(&results).filter_map(piece).collect();
        if let Reader::Prefetcher(prefetcher) = reader {
            pieces.iter().for_each(|piece| self.scorecard.note_prefetched(prefetcher, piece.range.clone()));
            let bytes = pieces.iter().map(|piece| piece.range.end - piece.range.start).sum();
            self.raw.context.measure(Measurement::Prefetched(prefetcher, Stage::Inflate, bytes));
        }
        self.pack.on_disk(move |pack| pack.prove(generation, &pieces)).await?;
        match (batch.first(), results.into_iter().next()) {
            // What a prefetcher could not inflate is left for the task that needs it to find out.
            (Some(numbered), Some(Err(fault))) if reader == Reader::Task => {
                self.explain(numbered, fault.clone()).await?;
                if self.raw.cached.generation() != raw_generation {
                    return Err(replaced());
                }
                self.note_damage(tree, numbered, fault).await
            }
            _ => Ok(()),
        }
    }

    /// Gets a processor, and the places of `batch` in the pack. It gives the processor up while another node has those.
    async fn open_pack(
        &self,
        tree: &Tree,
        batch: &[Numbered],
        reader: Reader,
        mut offered: Option<Slot>,
    ) -> Result<(Slot, Filling)> {
        let places: RangeSet<u64> = batch.iter().map(|it| it.span.pack.clone()).filter(|it| !it.is_empty()).collect();
        loop {
            let slot = match offered.take() {
                Some(slot) => slot,
                None => self.slot(reader.priority()).await,
            };
            if let Some(filling) = self.pack.claim(tree.pack_size, places.clone()).await? {
                return Ok((slot, filling));
            }
            drop(slot);
            let mut patience = Patience::default();
            while self.pack.is_still_claimed(places.clone(), &mut patience, std::future::ready(None::<()>)).await? {}
        }
    }

    /// Those of `batch` whose bytes are what the index says. Each of the others fails only its own readers.
    async fn matching(&self, tree: &Tree, batch: Vec<Numbered>) -> Result<Vec<Numbered>> {
        let Some(index) = &self.index else { return Ok(batch) };
        let mut matching = Vec::new();
        for numbered in batch {
            // A task may be waiting for the claim by now.
            match index.verify(tree, &numbered.span.raw, Reader::Task).await {
                Ok(()) => matching.push(numbered),
                Err(fault) if fault.cause == Cause::Changed => {
                    self.damaged.lock().insert(numbered.number, Damage { fault, was_served: false });
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(matching)
    }

    /// Fails unless `fault` is damage in the pinned bytes. A source that was overwritten in mid-fetch looks damaged too.
    async fn explain(&self, numbered: &Numbered, fault: Fault) -> Result<()> {
        if fault.cause != Cause::Damaged {
            return Err(fault);
        }
        self.raw.wait(numbered.span.raw.clone(), Level::Proven, Reader::Task).await?;
        match &self.index {
            Some(index) => index.file.wait(numbered.span.window(), Level::Proven, Reader::Task).await,
            None => Ok(()),
        }
    }

    async fn note_damage(&self, tree: &Arc<Tree>, Numbered { number, span }: &Numbered, fault: Fault) -> Result<()> {
        let (searched, wanted) = (tree.clone(), span.clone());
        let member = tokio::task::spawn_blocking(move || searched.member_in(&wanted)).await?;
        let fault = fault.during(format!("cannot read the member `{member}`"));
        let was_served = matches!(span.coding, Coding::InPlace { .. });
        self.damaged.lock().insert(*number, Damage { fault: fault.clone(), was_served });
        if was_served {
            super::in_place::recall(self.raw.context.clone(), tree.clone(), *number, fault);
        }
        Ok(())
    }
}
