//! The making of a member table by a worker, which reads the source while it arrives.
//!
//! The worker asks for each part that it needs, and is answered when that is written. It does not wait for proofs. The
//! table is accepted only once all that the worker has read is proven, and is still in the same cache file.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::try_join_all;
use rangemap::RangeSet;
use tokio::task::JoinSet;

use super::TableSource;
use crate::archive::{Tree, zip};
use crate::error::{Cause, Result};
use crate::prefetch::Prefetcher;
use crate::scheduler::{Demand, Priority, Reader};
use crate::store::{Generation, Level, SparseFile, replaced};
use crate::transfer::{DemandGuard, RemoteFile, Reservation};
use crate::worker::{Call, Event, Job, Outcome, Piece, Question, Turn, Work};

/// A worker that has read in more places than this is taken to have read everything.
const MAX_CONSUMED_RANGES: usize = 1024;
/// The central directory of a zip of many small files is about this part of it.
const DIRECTORY_SHARE: u64 = 64;

pub struct Unpacking<'a> {
    /// The file that the table is made from: the archive, or its index.
    input: &'a Arc<RemoteFile>,
    pack: &'a Arc<SparseFile>,
    table: &'a Arc<SparseFile>,
    /// Those of the pack and the table that are this unpacking's to replace. A node that is suspended for long may find
    /// that another has made them meanwhile.
    generations: [Generation; 2],
    reservation: Reservation,
    consumed: RangeSet<u64>,
    /// Stands for what the worker will read next.
    ahead: Option<DemandGuard>,
    is_streaming: bool,
    /// What the worker last waited for.
    awaited: Range<u64>,
    /// Has what the worker last announced proven while the worker parses it.
    proving: JoinSet<Result<()>>,
}

impl<'a> Unpacking<'a> {
    pub fn new(input: &'a Arc<RemoteFile>, pack: &'a Arc<SparseFile>, table: &'a Arc<SparseFile>) -> Self {
        let (reservation, consumed) = (Reservation::empty(input.context.clone()), RangeSet::new());
        Self {
            input,
            pack,
            table,
            generations: [pack.generation(), table.generation()],
            reservation,
            consumed,
            ahead: None,
            is_streaming: false,
            awaited: 0..0,
            proving: JoinSet::new(),
        }
    }

    /// Makes and stores the table. It gives up once `is_abandoned`, and leaves nothing if it fails.
    pub async fn run(mut self, source: &TableSource, is_abandoned: impl Fn() -> bool) -> Result<Tree> {
        let result = self.persist(source, is_abandoned).await;
        if result.is_err() {
            let (pack, [pack_generation, table_generation]) = (self.pack.clone(), self.generations);
            let clear = move |table: &SparseFile| {
                table.clear_if(|it| it == table_generation);
                pack.clear_if(|it| it == pack_generation);
                Ok(())
            };
            self.table.on_disk(clear).await?;
        }
        result
    }

    async fn persist(&mut self, source: &TableSource, is_abandoned: impl Fn() -> bool) -> Result<Tree> {
        let mut turns = [Turn::default(), self.input.fetcher.workers.long_turn()];
        loop {
            match self.attempt(source, &is_abandoned, turns).await {
                Err(fault) if turns.each_mut().map(|turn| turn.was_ended_by(&fault)).contains(&true) => {}
                result => return result,
            }
            // It was preempted, so it waits for its input without a worker, and then starts over.
            let Range { mut start, end } = self.awaited;
            while start < end && !is_abandoned() {
                start = self.written_from(start).await?;
            }
        }
    }

    /// The first of `turns` counts while the worker waits for input, and the second while it computes.
    async fn attempt(
        &mut self,
        source: &TableSource,
        is_abandoned: impl Fn() -> bool,
        turns: [Turn; 2],
    ) -> Result<Tree> {
        let RemoteFile { cached, fetcher, context, .. } = &**self.input;
        fetcher.workers.prepare_to_unpack(&context.any_access());
        let job = self.first_bytes(source).await?;
        let slot = fetcher.workers.slot(Work::Table, || context.users()).await;
        let (size, pack, table) = (self.input.source.size, self.pack.clone(), self.table.clone());
        let [_, expected] = self.generations;
        // All of a resource's files are on one disk.
        let open = move |input: &SparseFile| {
            let (input, table) = (input.open_to_fill(size)?, table.open_empty_if(|it| it == expected)?);
            Ok((input, pack.open_empty()?, table))
        };
        let ((input, input_generation), (pack, pack_generation), (table, table_generation)) =
            cached.on_disk(open).await?;
        self.generations = [pack_generation, table_generation];
        let mut call = fetcher
            .workers
            .start(&slot, &context.any_access(), job, vec![input, pack, table.try_clone()?])?
            .in_turn(turns[1]);
        let outcome = loop {
            match call.next().await {
                Event::Ask(_) if is_abandoned() => call.answer(Err(Cause::Transient.fault("nobody needs it now"))),
                Event::Ask(question @ (Question::Need(_) | Question::NeedFrom(_))) => {
                    let answer = call.wait_for(turns[0], self.answer(question)).await;
                    call.answer(answer);
                }
                Event::Ask(question) => call.answer(self.answer(question).await),
                Event::Done(outcome) => break outcome,
                _ => return Err(Call::unexpected()),
            }
        };
        drop((call, slot));
        let unchanged = || (cached.generation() == input_generation).then_some(()).ok_or_else(replaced);
        if outcome.as_ref().is_err_and(|fault| fault.cause == Cause::Damaged) {
            // Opening notices a cache file that was cut short, which is no damage in the source.
            cached.on_disk(|cached| cached.open_to_read(&(0..0), Level::Written)).await?;
            self.input.fault().filter(|fault| fault.cause == Cause::Damaged).map_or_else(unchanged, Err)?;
        }
        let Outcome::Filled(stored) = outcome? else { return Err(Call::unexpected()) };
        let may_wait = self.is_streaming || matches!(source, TableSource::Archive { .. }) && context.wants_all();
        if may_wait && self.input.source.states_digests() {
            // Only the whole shows that the worker has read right bytes. No CRC covers a zip's names.
            self.consumed.insert(self.input.source.everything());
        }
        let proofs = self.consumed.iter().map(|range| self.input.wait(range.clone(), Level::Proven, Reader::Task));
        let (proven, tree) = tokio::join!(try_join_all(proofs), self.table.on_disk(move |_| Ok(Tree::open(table)?)));
        proven?;
        unchanged()?;
        let tree = tree?;
        let (pack, whole_pack) =
            (self.pack.clone(), tree.whole_pack_crc.map(|crc32| Piece { range: 0..tree.pack_size, crc32 }));
        let adopt = move |table: &SparseFile| {
            match whole_pack {
                Some(whole) => pack.adopt(pack_generation, whole)?,
                None => pack.clear_if(|it| it == pack_generation),
            }
            table.adopt(table_generation, stored)
        };
        self.table.on_disk(adopt).await.map(|()| tree)
    }

    /// Waits for the bytes that the worker starts with, and returns its job.
    async fn first_bytes(&mut self, source: &TableSource) -> Result<Job> {
        let (input, size) = (self.input, self.input.source.size);
        let wait = |range| input.wait(range, Level::Written, Reader::Task);
        let (name, pattern) = match source {
            TableSource::Archive { name, pattern } => (name.clone(), pattern.clone()),
            TableSource::Index(index) => {
                return wait(index.header.table()).await.map(|()| Job::ReadIndex { header: index.header.clone() });
            }
            TableSource::Listing => return Err(Call::unexpected()),
        };
        let tail = if zip::is_likely(&name) { size.saturating_sub(zip::TAIL_BYTES)..size } else { 0..0 };
        let fill = async {
            if !tail.is_empty() && input.context.wants_all() && input.fetcher.is_on(Prefetcher::Locality) {
                // This brings much of the central directory a round trip before its place is known.
                let guess = size - (size / DIRECTORY_SHARE).min(input.window_bytes())..size;
                self.ahead = input.demand(Demand::of_range(Reader::Prefetcher(Prefetcher::Locality), guess));
            }
            input.touch();
        };
        let (head, tail, ()) = tokio::join!(biased; wait(0..size.min(1)), wait(tail.clone()), fill);
        head.and(tail).map(|()| Job::Unpack { size, name, pattern })
    }

    /// Waits for the byte at `offset`, and returns where the written bytes from there end.
    async fn written_from(&self, offset: u64) -> Result<u64> {
        self.input.wait(offset..offset.saturating_add(1), Level::Written, Reader::Task).await?;
        self.input.cached.with_written(|written| written.get(&offset).map(|range| range.end)).ok_or_else(replaced)
    }

    async fn answer(&mut self, question: Question) -> Result<u64> {
        let (input, size) = (self.input, self.input.source.size);
        let range = match question {
            Question::Reserve(bytes) => return self.reservation.renew(bytes).await.map(|()| bytes),
            Question::Pace(_) | Question::Memory(_) => return Err(Call::unexpected()),
            Question::Expect(range) => {
                let input = input.clone();
                self.proving = JoinSet::new();
                self.proving.spawn(async move { input.wait(range, Level::Proven, Reader::Task).await });
                return Ok(0);
            }
            Question::Need(range) => {
                self.awaited = range.start..range.end.min(size);
                input.wait(range.clone(), Level::Written, Reader::Task).await.map(|()| range)?
            }
            Question::NeedFrom(offset) => {
                if !std::mem::replace(&mut self.is_streaming, true) {
                    // The worker will read all of this, but it does not wait for it yet.
                    let rest = Demand::of_range(Reader::Task, offset.min(size)..size);
                    self.ahead = input.demand(Demand { priority: Priority::Predicted, ..rest });
                }
                self.awaited = offset..size;
                offset..self.written_from(offset).await?
            }
        };
        input.note_used(&range);
        self.consumed.extend((!range.is_empty()).then(|| range.clone()));
        if self.consumed.len() > MAX_CONSUMED_RANGES {
            self.consumed.insert(input.source.everything());
        }
        Ok(range.end)
    }
}
