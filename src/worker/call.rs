//! One job, as its caller in the server sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, timeout_at};

use super::budget::{Budget, Growth, Purpose};
use super::link::Worker;
use super::pace::Pace;
use super::process::cancelled;
use super::protocol::ToWorker;
use super::staging::Staging;
use super::turn::{Watch, preempted};
use super::{Event, Outcome, Question, Slot, Turn};
use crate::error::{Cause, Fault, Result};

/// A job asks one question at a time, so with this many messages unsent its worker is not reading the answers.
const MAX_UNSENT_MESSAGES: usize = 8;
/// A user's worker that takes longer to end a preempted job is ended itself.
const PREEMPTION_TIMEOUT: Duration = Duration::from_secs(5);

/// A job that runs, or waits for its worker. Dropping it cancels the job.
pub struct Call {
    stage: Stage,
    cancelled: AtomicBool,
    /// Without one, the job is never preempted.
    turn: Option<Turn>,
    preempted_at: Option<Instant>,
    /// Why it was cancelled, if that was for its size.
    refusal: Option<Fault>,
    /// Starts the job again in a worker of its own. A worker cannot tell which job its memory belongs to, so only
    /// there is a refusal certain.
    alone: Option<Start>,
}

type Starting = BoxFuture<'static, Result<Running>>;
/// The mutex is never locked. It only lets a `Call` be shared between threads.
type Start = Mutex<Starting>;

enum Stage {
    Waiting(Start),
    Running(Running),
    Ended,
}

/// A job that has been sent to its worker.
pub(super) struct Running {
    pub id: u64,
    pub worker: Arc<Worker>,
    /// The worker does all users' public jobs.
    pub is_shared: bool,
    pub events: Receiver<Event>,
    /// Shared with the job's unsent messages, which are counted by it.
    pub slot: Arc<Slot>,
    pub staging: Option<Arc<Staging>>,
    pub pace: Option<Arc<Pace>>,
    pub budget: Arc<Budget>,
    /// Where its slot, its further memory and its worker are charged.
    pub pools: [Option<Purpose>; 3],
    pub growth: Growth,
    pub watch: Watch,
}

impl Running {
    /// Whether the job keeps another user out, apart from its loan.
    fn is_in_the_way(budget: &Budget, pools: [Option<Purpose>; 3]) -> bool {
        pools.into_iter().flatten().any(|purpose| budget.is_wanted(purpose))
    }

    /// The next event, or `Err` if the job is due to be preempted first.
    async fn next_within(&mut self, turn: Turn) -> Result<Option<Event>> {
        let Self { budget, pools, growth, events, watch, .. } = self;
        let is_in_the_way =
            || Self::is_in_the_way(budget, *pools) || growth.has_loan() && budget.is_wanted(Purpose::Loan);
        tokio::select! {
            biased;
            event = events.recv() => Ok(event),
            () = watch.until_due(turn, is_in_the_way) => Err(preempted()),
        }
    }

    /// The next event of a job that was preempted at `time`.
    async fn next_after_preemption(&mut self, time: Instant) -> Option<Event> {
        let event = timeout_at(time + PREEMPTION_TIMEOUT, self.events.recv()).await;
        let has_ended = matches!(event, Ok(None | Some(Event::Done(_))));
        if !self.is_shared && !has_ended && time.elapsed() >= PREEMPTION_TIMEOUT {
            self.worker.link.hang_up();
        }
        match event {
            Ok(event) => event,
            Err(_) => self.events.recv().await,
        }
    }
}

impl Call {
    /// Runs `start` as far as it gets without waiting. [`Self::next`] runs the rest.
    pub(super) fn new(mut start: Starting, alone: Option<Starting>) -> Result<Self> {
        let stage = match (&mut start).now_or_never() {
            Some(running) => Stage::Running(running?),
            None => Stage::Waiting(Mutex::new(start)),
        };
        Ok(Self {
            stage,
            cancelled: false.into(),
            turn: None,
            preempted_at: None,
            refusal: None,
            alone: alone.map(Mutex::new),
        })
    }

    /// Lets the job be preempted once it has run for `turn`. It then fails in a way that [`Turn::was_ended_by`] knows.
    pub fn in_turn(mut self, turn: Turn) -> Self {
        self.turn = Some(turn);
        self
    }

    /// Waits for something on the job's behalf. If that keeps others waiting beyond `turn`, the job is preempted instead.
    pub async fn wait_for<T>(&mut self, turn: Turn, step: impl Future<Output = Result<T>>) -> Result<T> {
        let Stage::Running(Running { budget, pools, growth, watch, .. }) = &mut self.stage else { return step.await };
        // The user's own jobs count here, since the source may lie in an archive that waits for the loan.
        let is_in_the_way =
            || Running::is_in_the_way(budget, *pools) || growth.has_loan() && budget.pool(Purpose::Loan).has_waiters();
        tokio::select! {
            biased;
            result = step => return result,
            () = watch.until_due(turn, is_in_the_way) => self.preempt(),
        }
        Err(preempted())
    }

    fn preempt(&mut self) {
        self.preempted_at.get_or_insert_with(Instant::now);
        self.cancel();
    }

    /// The end of a job that reports nothing else.
    pub async fn outcome(mut self) -> Result<Outcome> {
        match self.next().await {
            Event::Done(outcome) => outcome,
            _ => Err(Self::unexpected()),
        }
    }

    /// The job's next event. The questions about bandwidth and memory are answered here.
    pub async fn next(&mut self) -> Event {
        let result = loop {
            let running = match &mut self.stage {
                Stage::Running(running) => running,
                Stage::Waiting(start) if !*self.cancelled.get_mut() => match start.get_mut().await {
                    Ok(running) => {
                        self.stage = Stage::Running(running);
                        continue;
                    }
                    Err(fault) => break Err(fault),
                },
                Stage::Waiting(_) | Stage::Ended => break Err(cancelled()),
            };
            let event = match (self.preempted_at, self.turn) {
                (Some(time), _) => running.next_after_preemption(time).await,
                (None, None) => running.events.recv().await,
                (None, Some(turn)) => match running.next_within(turn).await {
                    Ok(event) => event,
                    Err(_) => {
                        self.preempt();
                        continue;
                    }
                },
            };
            match event {
                // Cancelling has answered it.
                Some(Event::Ask(_)) if self.preempted_at.is_some() || self.refusal.is_some() => {}
                Some(Event::Ask(Question::Pace(bytes))) if let Some(pace) = &running.pace => {
                    pace.wait(&running.slot.share, bytes).await;
                    self.send_answer(Ok(bytes));
                }
                Some(Event::Ask(Question::Memory(bytes))) => {
                    match running.budget.grow(&mut running.growth, running.slot.share.uid, bytes).await {
                        Ok(granted) => self.send_answer(Ok(granted)),
                        Err(fault) => {
                            self.refusal = Some(fault);
                            running.worker.send(ToWorker::Cancel { id: running.id }, Vec::new(), &running.slot);
                        }
                    }
                }
                Some(Event::Staged(_)) => {}
                Some(Event::Breach) => self.cancel(),
                Some(Event::Done(_)) if let Some(alone) = self.alone.take_if(|_| self.refusal.is_some()) => {
                    (self.stage, self.refusal) = (Stage::Waiting(alone), None);
                }
                Some(Event::Done(result)) => break result,
                Some(event) => return event,
                None => break Err(Cause::Transient.fault("the worker process ended")),
            }
        };
        // The caller may keep the call for long, and must not keep the worker or the job's memory with it.
        (self.stage, self.alone) = (Stage::Ended, None);
        let reason = self.refusal.take().or_else(|| self.preempted_at.filter(|_| result.is_err()).map(|_| preempted()));
        Event::Done(reason.map_or(result, Err))
    }

    pub fn answer(&self, answer: Result<u64>) {
        // Of a staged job's questions, only a download's for room reach the caller.
        if let (Stage::Running(Running { staging: Some(staging), .. }), Ok(bytes)) = (&self.stage, &answer) {
            staging.renew_room(*bytes);
        }
        self.send_answer(answer);
    }

    fn send_answer(&self, answer: Result<u64>) {
        let Stage::Running(Running { id, worker, slot, .. }) = &self.stage else { return };
        if Arc::strong_count(slot) > MAX_UNSENT_MESSAGES {
            return self.cancel();
        }
        worker.send(ToWorker::Answer { id: *id, answer }, Vec::new(), slot);
    }

    /// The job still ends with [`Event::Done`].
    pub fn cancel(&self) {
        if !self.cancelled.swap(true, Ordering::Relaxed)
            && let Stage::Running(Running { id, worker, slot, .. }) = &self.stage
        {
            worker.send(ToWorker::Cancel { id: *id }, Vec::new(), slot);
        }
    }

    pub fn unexpected() -> Fault {
        Fault::other("the worker gave an answer that does not fit its job")
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.cancel();
    }
}
