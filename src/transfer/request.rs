//! One request that the scheduler has granted: a range from the source into the cache file, with its retries.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rangemap::RangeSet;

use super::dispatcher::Grant;
use super::stated::StatedFile;
use super::{Measurement, RemoteFile, Reservation};
use crate::error::{Cause, Fault, Result};
use crate::prefetch::Stage;
use crate::retry::Retry;
use crate::scheduler::{AfterFailure, Reader};
use crate::source::{noise, unproven};
use crate::store::{Filling, Generation, Level, Patience, SparseFile, replaced};
use crate::worker::{Access, Call, Event, Job, Outcome, Piece, Turn, Work};

/// How much a stream writes between updates of the disk's books.
const SETTLE_BYTES: u64 = 16 << 20;

pub enum Ending {
    /// The range has arrived, or has been given back to the scheduler.
    Ended,
    /// The source answered a range with the whole file, so it must be read as a stream.
    IgnoresRanges,
}

pub struct Transfer<'a> {
    file: &'a Arc<RemoteFile>,
    grant: &'a Grant,
    range: &'a Range<u64>,
}

impl<'a> Transfer<'a> {
    pub fn new(file: &'a Arc<RemoteFile>, grant: &'a Grant) -> Self {
        Self { file, grant, range: &grant.request.range }
    }

    /// Fetches what is missing of the range, and rides out failures that may pass.
    pub async fn run(self) -> Result<Ending> {
        let file = self.file;
        let (mut retry, mut least_missing) = (Retry::within(file.fetcher.retry_for), self.missing_bytes());
        let mut turn = Turn::default();
        while self.missing_bytes() > 0 {
            let fault = match self.attempt_unless_claimed(turn).await {
                Ok(Some(ending)) => return Ok(ending),
                Ok(None) => continue,
                Err(fault) if !file.is_worth_retrying() => return Err(fault),
                Err(fault) => fault,
            };
            if turn.was_ended_by(&fault) {
                // A range goes on where it stopped, so only one that has got nowhere needs a longer turn.
                let missing = self.missing_bytes();
                if missing < least_missing && !self.grant.request.is_stream {
                    (turn, retry, least_missing) = (Turn::default(), Retry::within(file.fetcher.retry_for), missing);
                }
                continue;
            }
            if file.fetcher.note_failure(self.grant, &fault) == AfterFailure::Yield {
                break;
            }
            let missing = self.missing_bytes();
            retry.after(fault, missing < least_missing).await?;
            least_missing = least_missing.min(missing);
        }
        Ok(Ending::Ended)
    }

    fn missing_bytes(&self) -> u64 {
        total(&self.file.missing(self.range))
    }

    /// Returns `None` after waiting for another node that was fetching some of the range.
    async fn attempt_unless_claimed(&self, turn: Turn) -> Result<Option<Ending>> {
        let file = self.file;
        if let Some(ending) = file.as_some_holder(|access| self.attempt(access, turn)).await? {
            return Ok(Some(ending));
        }
        let mut patience = Patience::default();
        while file.cached.is_still_claimed(self.to_claim(), &mut patience, self.room_for_copy()).await? {
            file.note_peers_progress();
            if !file.is_wanted() {
                return Err(unwanted());
            }
        }
        Ok(None)
    }

    /// Bytes that were served before their stated digest has passed must outlive their cache file.
    async fn room_for_copy(&self) -> Option<Reservation> {
        let mut room = self.file.source.states_digests().then(|| Reservation::empty(self.file.context.clone()))?;
        room.renew(self.file.cached.written_bytes()).await.ok().map(|()| room)
    }

    /// The part of the file that this request may write.
    fn to_claim(&self) -> RangeSet<u64> {
        Some(self.range.clone()).filter(|range| !range.is_empty()).into_iter().collect()
    }

    /// Returns `None` if another node is fetching some of the range.
    async fn attempt(&self, access: Access, turn: Turn) -> Result<Option<Ending>> {
        let RemoteFile { source, cached, fetcher, context, .. } = &**self.file;
        let listing = self.file.listing().await?;
        let slot = fetcher.workers.slot(Work::Source(&source.url), || context.users()).await;
        if slot.waited && !self.file.is_wanted() {
            return Err(unwanted());
        }
        let connection = fetcher.connection(&source.url).await;
        let Some(Filling { file: descriptor, mut generation, claim: _claim }) =
            cached.claim(source.size, self.to_claim()).await?
        else {
            return Ok(None);
        };
        self.file.note_peers_progress();
        if self.missing_bytes() == 0 {
            return Ok(Some(Ending::Ended));
        } else if !source.validated {
            // Two responses of such a source cannot be joined.
            generation = cached.on_disk(move |cached| cached.start_afresh(generation)).await?;
        }
        let gaps = self.file.missing(self.range);
        if cached.generation() != generation {
            return Err(replaced());
        }
        let mut reservation = Reservation::empty(context.clone());
        reservation.renew(total(&gaps)).await?;
        let stream = self.grant.request.is_stream;
        let (mut parts, confirm) = (source.parts(listing.as_deref(), &gaps)?, listing.is_some());
        parts.iter_mut().for_each(|part| self.file.state_doubts(part));
        let takes_noise = parts.iter().any(|part| part.takes_noise);
        let may_need_own_proof = source.may_be_in_doubt() && !parts.iter().any(|part| part.proves_itself);
        let stated: Vec<_> = parts.iter().filter(|_| !source.is_all_or_nothing()).filter_map(StatedFile::of).collect();
        let job = Job::Fetch { parts, stream, confirm };
        let mut asked = Some(Instant::now());
        let mut call = fetcher.workers.start(&slot, &access, job, vec![descriptor])?.in_turn(turn);
        let (mut unsettled, mut stopped, mut held_back) = (0, None, Vec::new());
        let outcome = loop {
            let event = call.next().await;
            let level = if matches!(event, Event::Proven(_)) { Level::Proven } else { Level::Written };
            match event {
                Event::Done(outcome) => break stopped.map_or(outcome, Err),
                Event::Answered => self.grant.note_answer(),
                Event::Wrote(piece) | Event::Proven(piece) => {
                    if let Some(asked) = asked.take() {
                        context.measure(Measurement::FirstBytes(asked.elapsed()));
                    }
                    unsettled += piece.range.end - piece.range.start;
                    if unsettled >= SETTLE_BYTES {
                        reservation.release(std::mem::take(&mut unsettled));
                    }
                    self.count(&piece);
                    let within = stated.iter().find(|file| file.place.contains(&piece.range.start));
                    match self.enter(generation, piece.clone(), level, within.map(|file| file.place.clone())).await {
                        Ok(true) => {}
                        Ok(false) => held_back.extend(within.map(|file| (file, piece, level))),
                        Err(fault) => stopped = Some(fault),
                    }
                }
                _ => stopped = Some(Call::unexpected()),
            }
            if stopped.is_some() || stream && !self.file.is_wanted() {
                call.cancel();
            }
        };
        drop((call, connection));
        for file in stated.iter().filter(|file| !held_back.iter().any(|(last, ..)| last.place == file.place)) {
            self.file.prefixes.catch_up(cached, file.place.clone());
        }
        // These come before the outcome, since one file's failure must not cost another its last piece.
        for (file, piece, level) in held_back {
            if let Some(fault) = file.check(self.file, generation).await? {
                self.file.reject_wrong(file.place.clone(), fault).await;
                return Ok(Some(Ending::Ended));
            }
            self.enter(generation, piece, level, None).await?;
        }
        let ending = match outcome {
            Ok(Outcome::NoRanges) if !stream => Ok(Ending::IgnoresRanges),
            Ok(Outcome::Done) if self.missing_bytes() == 0 => Ok(Ending::Ended),
            Ok(Outcome::Done) => Err(replaced()),
            Ok(_) => Err(Call::unexpected()),
            Err(fault) if fault == noise() && !takes_noise => {
                self.file.allow_noise().await.map(|()| Ending::IgnoresRanges)
            }
            Err(fault) if fault == unproven() && may_need_own_proof => {
                self.file.fetch_with_own_proof().await.map(|()| Ending::Ended)
            }
            Err(fault) => Err(fault),
        };
        ending.map(Some)
    }

    fn count(&self, piece: &Piece) {
        let (file, bytes) = (self.file, piece.range.end - piece.range.start);
        self.grant.note_bytes(bytes);
        file.context.measure(Measurement::Fetched(bytes));
        if let Reader::Prefetcher(prefetcher) = self.grant.request.reader {
            file.scorecard.note_prefetched(prefetcher, piece.range.clone());
            file.context.measure(Measurement::Prefetched(prefetcher, Stage::Fetch, bytes));
        }
    }

    /// Enters a piece in the cache file's journal, unless it would complete the range that it lies `within`. Returns
    /// whether it did. `level` is what the worker has seen of it.
    async fn enter(
        &self,
        generation: Generation,
        piece: Piece,
        level: Level,
        within: Option<Range<u64>>,
    ) -> Result<bool> {
        let source = &self.file.source;
        let is_one_response = source.may_be_in_doubt() && piece.range == source.everything();
        let level = if source.is_all_or_nothing() && !is_one_response { Level::Written } else { level };
        let enter = move |cached: &SparseFile| cached.enter_unless_last(generation, piece, level, within);
        let is_entered = self.file.cached.on_disk(enter).await?;
        self.file.note_progress();
        Ok(is_entered)
    }
}

fn unwanted() -> Fault {
    Cause::Transient.fault("nobody needs it now")
}

fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}
