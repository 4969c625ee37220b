//! A pinned source with its cache file: who waits for which bytes, and what follows from each piece of news.
//!
//! Every change goes through [`RemoteFile::advance`], which afterwards wakes the readers who can go on and starts a
//! proof if one is due. Which bytes are fetched next is the scheduler's business.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::dispatcher::{DemandGuard, FillPause, Grant, Registration};
use super::fetcher::witness_of;
use super::pinned::lost;
use super::request::{Ending, Transfer};
use super::{FetchContext, Fetcher, Measurement, PinnedSource, proof};
use crate::error::{Cause, Fault, Result};
use crate::prefetch::{Scorecard, Stage};
use crate::scheduler::{Demand, Reader, Scheduler, Shape};
use crate::source::{is_doubt, noise};
use crate::store::{Generation, Level, SparseFile};
use crate::worker::{Access, Part};

/// With no reader waiting, written bytes are proved this often. They would all be lost if the source changed first.
const PROOF_INTERVAL: Duration = Duration::from_secs(1);
/// The marker of a source that was served once and cannot prove that it is still the same.
const SERVED: &str = "served";

pub struct RemoteFile {
    pub source: PinnedSource,
    pub cached: Arc<SparseFile>,
    pub fetcher: Arc<Fetcher>,
    pub context: Arc<dyn FetchContext>,
    /// Which of its bytes prefetchers have fetched, and no task has read yet.
    pub scorecard: Scorecard,
    /// Tasks get its own bytes, which then need a proof. Those of an archive mostly have checksums instead.
    pub is_read_as_fetched: AtomicBool,
    pub wrong: super::stated::WrongFiles,
    pub(super) prefixes: super::prefix_hash::PrefixHashes,
    registration: Registration,
    state: Mutex<Activity>,
}

struct Waiter {
    range: Range<u64>,
    level: Level,
    reader: Reader,
    done: oneshot::Sender<Result<()>>,
    _demand: DemandGuard,
}

struct Activity {
    waiters: Vec<Waiter>,
    /// Present from the first touch until the last holder has gone.
    fill: Option<DemandGuard>,
    /// The cache file's generation and the users, as the scheduler last heard of them.
    generation: Option<Generation>,
    users: Vec<u32>,
    is_proving: bool,
    /// When written bytes are proved even if no reader waits for them.
    proof_due: Instant,
    /// The latest failure. Any progress clears it.
    fault: Option<Fault>,
    /// Nothing is fetched or proved unless a task waits for it.
    is_suspended: bool,
    was_whole: bool,
    /// Asking the source afterwards has not been enough, so each request proves its own bytes.
    needs_own_proof: bool,
    /// Its validators have turned out to be noise, so it is fetched only once, like a source without any.
    has_noise: bool,
}

impl RemoteFile {
    /// This may wait for the disk.
    pub fn new(
        source: PinnedSource,
        cached: Arc<SparseFile>,
        fetcher: Arc<Fetcher>,
        context: Arc<dyn FetchContext>,
    ) -> Arc<Self> {
        let may_be_single = source.check_repeatable().is_err() || source.may_be_in_doubt();
        let was_served = || may_be_single && cached.marker(SERVED).try_exists().unwrap_or(true);
        let state = Activity {
            waiters: Vec::new(),
            fill: None,
            generation: None,
            users: Vec::new(),
            is_proving: false,
            proof_due: Instant::now() + PROOF_INTERVAL,
            fault: None,
            is_suspended: false,
            was_whole: cached.is_whole() || was_served(),
            needs_own_proof: false,
            has_noise: false,
        };
        let file = Arc::new_cyclic(|file: &Weak<Self>| {
            let file = file.clone();
            let start = move |runtime: &Handle, grant| drop(runtime.spawn(Self::run(file.clone(), grant)));
            let witness = witness_of(&context.any_access());
            let registration = fetcher.dispatcher.register(&source.url, witness, source.size, source.shape(), start);
            let scorecard = Scorecard::default();
            Self {
                source,
                cached,
                fetcher,
                context,
                scorecard,

                is_read_as_fetched: false.into(),
                wrong: Default::default(),
                prefixes: Default::default(),
                registration,
                state: Mutex::new(state),
            }
        });
        file.store_was_whole();
        file
    }

    /// Tells later servers not to fetch a second copy, which might differ from the one that readers have seen.
    pub fn store_was_whole(&self) {
        if self.is_fetched_once()
            && (self.cached.is_whole() || self.state.lock().was_whole)
            && let Err(error) = fs_err::File::create(self.cached.marker(SERVED))
        {
            tracing::warn!(%error, "cannot note that a source has been served");
        }
    }

    fn is_fetched_once(&self) -> bool {
        self.source.check_repeatable().is_err() || self.state.lock().has_noise
    }

    async fn store_if_served(self: &Arc<Self>) {
        if self.is_fetched_once() {
            let file = self.clone();
            let store = move |_: &_| {
                file.store_was_whole();
                Ok(())
            };
            let _ = self.cached.on_disk(store).await;
        }
    }

    /// Tells a worker what the source's validators have been worth so far.
    pub(super) fn state_doubts(&self, part: &mut Part) {
        if self.source.may_be_in_doubt() {
            let state = self.state.lock();
            let is_first_copy = !state.was_whole && part.ranges == [self.source.everything()];
            part.proves_itself = state.needs_own_proof;
            part.takes_noise = is_first_copy && (state.has_noise || !self.source.validated);
        }
    }

    /// Has the unproven bytes fetched again, by requests that prove them.
    pub(super) async fn fetch_with_own_proof(&self) -> Result<()> {
        self.state.lock().needs_own_proof = true;
        let forget = |cached: &SparseFile| {
            cached.drop_unproven();
            Ok(())
        };
        self.cached.on_disk(forget).await
    }

    /// Lets the next request take a whole response that only its content vouches for, unless readers may have seen another.
    pub(super) async fn allow_noise(&self) -> Result<()> {
        self.fetch_with_own_proof().await?;
        let mut state = self.state.lock();
        if state.was_whole {
            return Err(lost());
        } else if self.cached.written_bytes() > 0 {
            return Err(noise().during("the source changed"));
        }
        state.has_noise = true;
        Ok(())
    }

    /// An earlier copy of this resource was served from another disk.
    pub fn mark_once_whole(&self) {
        self.state.lock().was_whole = true;
        self.store_was_whole();
    }

    pub fn is_whole(&self) -> bool {
        self.cached.covers(&self.source.everything(), Level::Proven)
    }

    pub fn is_busy(&self) -> bool {
        self.state.lock().is_proving || self.registration.inspect(Scheduler::is_busy)
    }

    pub fn is_filling(&self) -> bool {
        self.state.lock().fill.is_some()
    }

    pub fn fault(&self) -> Option<Fault> {
        let fault = self.state.lock().fault.clone();
        fault.or_else(|| self.wrong.fault())
    }

    /// How many bytes are on their way from this source when its link is full.
    pub fn window_bytes(&self) -> u64 {
        self.registration.inspect(Scheduler::window_bytes)
    }

    /// Leaves the link and the processors to more urgent work on this file, for as long as the result lives.
    pub fn pause_fill(&self) -> FillPause<'_> {
        self.registration.pause_fill()
    }

    /// Starts the background fill, if a holder wants one.
    pub fn touch(self: &Arc<Self>) {
        if !self.is_filling() {
            self.fill_from(0);
        }
    }

    /// Has the fill go on from `offset`, since neighbours are often read together.
    pub fn fill_from(self: &Arc<Self>, offset: u64) {
        if self.is_whole() || !self.context.wants_all() {
            return;
        }
        self.advance(|state| {
            if state.is_suspended && state.fault.is_none() {
                self.set_suspended(state, false);
            }
            if self.check_fetchable(state).is_ok() {
                // The old demand goes first, or the scheduler could serve it once more.
                state.fill = None;
                let ranges = [offset..self.source.size, 0..offset];
                state.fill = Some(self.registration.demand(Demand::new(Reader::Fill, ranges)));
            }
        });
    }

    /// The last holder has gone, so the fill stops until the next touch.
    pub fn release(&self) {
        self.unload_listing();
        let mut state = self.state.lock();
        state.fill = None;
        state.waiters.retain(|waiter| waiter.reader == Reader::Task);
        // What stood in one task's way says nothing about the next, unless the version is gone.
        state.fault.take_if(|fault| !matches!(fault.cause, Cause::Changed | Cause::Missing));
        if state.is_suspended && state.fault.is_none() {
            self.set_suspended(&mut state, false);
        }
        self.scorecard.clear();
    }

    /// Gives background work that has failed another try, if the reason may have passed.
    pub fn resume(self: &Arc<Self>) {
        self.advance(|state| {
            let is_final = |fault: &Fault| matches!(fault.cause, Cause::Changed | Cause::Damaged);
            if state.is_suspended && !state.fault.as_ref().is_some_and(is_final) {
                self.set_suspended(state, false);
            }
        });
    }

    /// Asks for bytes without waiting for them. `None` if they cannot be fetched.
    pub fn demand(self: &Arc<Self>, demand: Demand) -> Option<DemandGuard> {
        self.advance(|state| self.check_fetchable(state).ok().map(|()| self.registration.demand(demand)))
    }

    /// Asks for `range`, and waits until it has reached `level`.
    pub async fn wait(self: &Arc<Self>, range: Range<u64>, level: Level, reader: Reader) -> Result<()> {
        if range.end > self.source.size {
            return Err(Fault::other("a read lies past the end of the source"));
        }
        if range.is_empty() {
            return Ok(());
        }
        let (range, level) =
            if self.source.is_all_or_nothing() { (self.source.everything(), Level::Proven) } else { (range, level) };
        self.wrong.check(&range)?;
        if self.cached.covers(&range, level) {
            return Ok(());
        }
        let (done, result) = oneshot::channel();
        self.advance(|state| {
            self.wrong.check(&range)?;
            self.check_fetchable(state)?;
            if reader != Reader::Task && state.is_suspended {
                return Err(Fault::other("nothing is fetched ahead after a failure"));
            }
            let _demand = self.registration.demand(Demand::of_range(reader, range.clone()));
            state.waiters.push(Waiter { range: range.clone(), level, reader, done, _demand });
            Ok(())
        })?;
        let (mut waiting, since) = (Waiting { file: self, result: Some(result) }, Instant::now());
        let result = waiting.result().await;
        if reader == Reader::Task {
            tracing::debug!(size = self.source.size, ?range, ?level, time = ?since.elapsed(), "a task has waited");
        }
        result
    }

    /// Waits until the source is no longer needed.
    pub async fn finish(self: &Arc<Self>) -> Result<()> {
        self.wait(self.source.everything(), Level::Proven, Reader::Task).await
    }

    /// Reads proven bytes, fetching them first if need be.
    pub async fn read(self: &Arc<Self>, range: Range<u64>, reader: Reader) -> Result<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        loop {
            self.wait(range.clone(), Level::Proven, reader).await?;
            // The cache file may have been lost meanwhile.
            if let Some(bytes) = self.cached.read_at(range.clone(), Level::Proven).await? {
                return Ok(bytes);
            }
        }
    }

    /// A task has read `range`, which counts for the prefetchers that fetched it.
    pub fn note_used(&self, range: &Range<u64>) {
        for (prefetcher, bytes) in self.scorecard.note_read(range) {
            self.context.measure(Measurement::PrefetchUsed(prefetcher, Stage::Fetch, bytes));
        }
    }

    /// Fails if the source shows that it is no longer the pinned version.
    pub async fn confirm(&self) -> Result<()> {
        proof::confirm(self).await.or_else(|fault| if is_doubt(&fault) { Ok(()) } else { Err(fault) })
    }

    /// A fetch that outlives its last holder loses its credentials, which says nothing against the source.
    pub fn is_for_want_of_a_holder(&self, fault: &Fault) -> bool {
        !self.context.is_held() && !matches!(fault.cause, Cause::Changed | Cause::Missing | Cause::Damaged)
    }

    pub(super) fn is_wanted(&self) -> bool {
        !self.state.lock().waiters.is_empty() || self.context.is_held()
    }

    /// A failing source is waited for only while somebody wants its bytes, and somebody's credentials can read them.
    pub(super) fn is_worth_retrying(&self) -> bool {
        self.is_wanted() && !self.context.accesses().is_empty()
    }

    /// Whether work was given up because it was not worth retrying, and a task has come since. That task's read must
    /// not fail for what happened before it.
    fn was_abandoned_too_soon(&self, fault: &Fault) -> bool {
        fault.may_be_retried() && self.context.is_held()
    }

    /// Tells the scheduler how to cut the file, unless the source sends only the whole.
    pub(super) fn set_shape_if_ranges(&self, shape: Shape) {
        if matches!(self.source.shape(), Shape::Ranges) {
            self.registration.update(|scheduler, id| scheduler.set_shape(id, shape));
        }
    }

    /// What is still to be fetched of `range`.
    pub(super) fn missing(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        self.wrong.cut_from(self.cached.with_written(|written| written.gaps(range).collect()))
    }

    /// Runs `step` with each holder's credentials in turn, until one is not refused.
    pub(super) async fn as_some_holder<T, F>(&self, step: impl Fn(Access) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut result = Err(Cause::Transient.fault("it is not all cached, and no container holds it"));
        for access in self.context.accesses() {
            result = step(access).await;
            if !result.as_ref().is_err_and(|fault| fault.cause == Cause::Refused) {
                break;
            }
        }
        result
    }

    /// Some bytes have been written.
    pub(super) fn note_progress(self: &Arc<Self>) {
        self.settle(&mut self.state.lock(), |state| self.clear_fault(state));
    }

    /// Other nodes may have written some bytes.
    pub fn note_peers_progress(self: &Arc<Self>) {
        if self.cached.is_shared() {
            self.advance(|state| {
                state.was_whole |= self.cached.is_whole();
                self.report_missing(self.source.everything());
            });
        }
    }

    fn check_fetchable(&self, state: &Activity) -> Result<()> {
        match &state.fault {
            // The same version would fail its digest again.
            Some(fault) if fault.cause == Cause::Damaged => Err(fault.clone()),
            _ if state.was_whole && !self.is_whole() => self.source.check_repeatable(),
            _ => Ok(()),
        }
    }

    fn set_suspended(&self, state: &mut Activity, is_suspended: bool) {
        state.is_suspended = is_suspended;
        self.registration.update(|scheduler, id| scheduler.set_suspended(id, is_suspended));
    }

    fn clear_fault(&self, state: &mut Activity) {
        if state.fault.take().is_some() {
            self.set_suspended(state, false);
        }
    }

    /// Applies a change with the scheduler up to date, and does what follows from it.
    fn advance<T>(self: &Arc<Self>, change: impl FnOnce(&mut Activity) -> T) -> T {
        let users = self.context.users();
        let mut state = self.state.lock();
        if state.users != users {
            state.users.clone_from(&users);
            self.registration.update(|scheduler, id| scheduler.set_users(id, users));
        }
        self.settle(&mut state, change)
    }

    fn settle<T>(self: &Arc<Self>, state: &mut Activity, change: impl FnOnce(&mut Activity) -> T) -> T {
        self.follow_generation(state);
        let result = change(state);
        let is_over = |waiter: &mut Waiter| waiter.done.is_closed() || self.cached.covers(&waiter.range, waiter.level);
        for waiter in state.waiters.extract_if(.., is_over) {
            let _ = waiter.done.send(Ok(()));
        }
        if self.cached.is_whole() {
            // Most files stay so for long, and should take little memory meanwhile.
            (state.fill, state.was_whole) = (None, true);
            state.waiters.shrink_to_fit();
        }
        if self.is_proof_due(state) {
            (state.is_proving, state.proof_due) = (true, Instant::now() + PROOF_INTERVAL);
            tokio::spawn(self.clone().prove());
        }
        result
    }

    /// Tells the scheduler what is missing, if the cache file has lost bytes since it last heard.
    fn follow_generation(&self, state: &mut Activity) {
        let generation = Some(self.cached.generation());
        if std::mem::replace(&mut state.generation, generation) == generation {
            return;
        }
        if self.cached.has_lost_a_part() && self.source.states_digests() {
            self.context.recall_lost();
        }
        if let Err(fault) = self.check_fetchable(state) {
            self.fail(state, fault, &self.source.everything());
        }
        self.report_missing(self.source.everything());
    }

    fn report_missing(&self, range: Range<u64>) {
        let gaps = self.missing(&range);
        self.registration.update(|scheduler, id| scheduler.set_missing(id, range, gaps));
    }

    fn is_proof_due(&self, state: &Activity) -> bool {
        if state.is_proving || !self.cached.has_unproven() {
            return false;
        }
        let is_written = |range: &Range<u64>| self.cached.covers(range, Level::Written);
        let is_idle = || !self.registration.inspect(Scheduler::is_fetching);
        if self.source.is_all_or_nothing() && !(is_written(&self.source.everything()) && is_idle()) {
            return false;
        }
        state.waiters.iter().any(|waiter| is_written(&waiter.range))
            || !state.is_suspended && (Instant::now() >= state.proof_due || is_idle())
    }

    async fn run(file: Weak<Self>, grant: Grant) {
        let Some(file) = file.upgrade() else { return };
        let (range, reader, since) = (grant.request.range.clone(), grant.request.reader, Instant::now());
        let result = Transfer::new(&file, &grant).run().await;
        tracing::debug!(size = file.source.size, ?range, ?reader, time = ?since.elapsed(), "a request has ended");
        if let Err(fault) = &result {
            file.note_failure(fault).await;
        }
        if file.cached.is_whole() {
            file.store_if_served().await;
        }
        file.advance(|state| {
            match result {
                // A task is expected to want these soon, and should not wait for their proof then.
                Ok(Ending::Ended) if reader != Reader::Fill && file.is_read_as_fetched.load(Relaxed) => {
                    state.proof_due = Instant::now();
                }
                Ok(Ending::Ended) => {}
                Ok(Ending::IgnoresRanges) => {
                    file.registration.update(|scheduler, id| scheduler.set_shape(id, Shape::Stream));
                }
                Err(fault) if file.was_abandoned_too_soon(&fault) => {}
                Err(fault) => file.fail(state, fault, &range),
            }
            // In this order, or the scheduler would ask for the same bytes again.
            file.report_missing(range);
            drop(grant);
        });
    }

    async fn prove(self: Arc<Self>) {
        let result = proof::prove(&self).await;
        if let Err(fault) = &result {
            self.note_failure(fault).await;
        }
        self.store_if_served().await;
        self.advance(|state| {
            state.is_proving = false;
            state.was_whole |= self.cached.is_whole();
            match result {
                Ok(()) => self.clear_fault(state),
                Err(fault) if self.was_abandoned_too_soon(&fault) => {}
                Err(fault) => self.fail(state, fault, &self.source.everything()),
            }
        });
    }

    /// Counts `fault`, and forgets the bytes that it puts in doubt. It is recorded first, so that nothing fetches them again.
    async fn note_failure(&self, fault: &Fault) {
        if !self.is_for_want_of_a_holder(fault) {
            self.context.measure(Measurement::Failed(fault.cause));
        }
        let forget: fn(&SparseFile) = match fault.cause {
            Cause::Changed | Cause::Missing => SparseFile::drop_unproven,
            Cause::Damaged => SparseFile::clear,
            _ => return,
        };
        {
            let mut state = self.state.lock();
            state.fault = Some(fault.clone());
            self.set_suspended(&mut state, true);
        }
        let forget = move |cached: &SparseFile| {
            forget(cached);
            Ok(())
        };
        let _ = self.cached.on_disk(forget).await;
    }

    /// Fails the readers of the file at `place`, which has failed its stated digest. Nothing is dropped, so the digests
    /// of a directory's other files still cover the very bytes that were served of them.
    pub(super) async fn reject_wrong(self: &Arc<Self>, place: Range<u64>, fault: Fault) {
        self.context.measure(Measurement::Failed(fault.cause));
        self.wrong.add(place.clone(), fault.clone());
        let (context, offset) = (self.context.clone(), place.start);
        let report = move |_: &SparseFile| {
            context.report_wrong(place);
            Ok(())
        };
        let _ = self.cached.on_disk(report).await;
        self.context.recall_wrong(offset, fault).await;
        self.give_up_wrong();
    }

    /// Fails those who wait for bytes of a wrong file, and asks for no more of them.
    pub fn give_up_wrong(self: &Arc<Self>) {
        self.advance(|state| {
            self.report_missing(self.source.everything());
            for waiter in state.waiters.extract_if(.., |waiter| self.wrong.check(&waiter.range).is_err()) {
                let _ = waiter.done.send(self.wrong.check(&waiter.range));
            }
        });
    }

    /// Gives `fault` to those who wait for bytes in `range`, and stops all work that no task waits for.
    fn fail(&self, state: &mut Activity, fault: Fault, range: &Range<u64>) {
        self.set_suspended(state, true);
        // A task whose bytes lie elsewhere gets its own answer from its own request.
        let is_affected = |waiter: &mut Waiter| {
            waiter.reader != Reader::Task || waiter.range.start < range.end && range.start < waiter.range.end
        };
        for Waiter { range, level, done, .. } in state.waiters.extract_if(.., is_affected) {
            let _ = done.send(if self.cached.covers(&range, level) { Ok(()) } else { Err(fault.clone()) });
        }
        if self.is_for_want_of_a_holder(&fault) {
            state.fill = None;
        } else {
            state.fault = Some(fault);
        }
    }
}

/// Withdraws a waiter's demand if its reader goes away, as a killed one does.
struct Waiting<'a> {
    file: &'a Arc<RemoteFile>,
    /// Absent once the answer has come.
    result: Option<oneshot::Receiver<Result<()>>>,
}

impl Waiting<'_> {
    async fn result(&mut self) -> Result<()> {
        let result = match &mut self.result {
            Some(receiver) => receiver.await.ok(),
            None => None,
        };
        self.result = None;
        result.unwrap_or_else(|| Err(Fault::other("the fetch was abandoned")))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.result.take().is_some() {
            self.file.state.lock().waiters.retain(|waiter| !waiter.done.is_closed());
        }
    }
}
