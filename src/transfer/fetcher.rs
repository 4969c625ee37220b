//! What all fetches on a node share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use url::Url;

use super::dispatcher::{Dispatcher, Grant};
use crate::config::Config;
use crate::error::{Fault, Result};
use crate::prefetch::Prefetcher;
use crate::scheduler::{AfterFailure, Demand, Reader, Scheduler, Shape, Witness};
use crate::worker::{Access, Job, Outcome, Turn, Work, Workers};

pub struct Fetcher {
    pub workers: Workers,
    pub(super) dispatcher: Arc<Dispatcher>,
    /// How long a running task waits for a source that keeps failing.
    pub retry_for: Duration,
    prefetchers: Vec<Prefetcher>,
    /// Present if the config limits them. The scheduler keeps one free for blocked readers.
    connections: Option<Semaphore>,
}

impl Fetcher {
    pub fn new(config: &Config) -> Self {
        let limit = config.max_connections.map(|limit| limit.get().min(Semaphore::MAX_PERMITS));
        let workers = Workers::new(config);
        Self {
            dispatcher: Dispatcher::new(Scheduler::new(limit, workers.transfers_per_user())),
            workers,
            retry_for: config.retry_for,
            prefetchers: config.prefetchers.clone(),
            connections: limit.map(Semaphore::new),
        }
    }

    pub fn is_on(&self, prefetcher: Prefetcher) -> bool {
        self.prefetchers.contains(&prefetcher)
    }

    /// Waits until the node's limit on connections lets `url` be contacted.
    pub async fn connection(&self, url: &Url) -> Option<SemaphorePermit<'_>> {
        self.connections.as_ref().filter(|_| url.scheme() != "file")?.acquire().await.ok()
    }

    /// Runs a job that contacts `url` and writes nothing, out of the share of one of `users`.
    ///
    /// It takes its turn with the transfers, or a server that allows one connection would never have room for it.
    pub async fn ask_source(
        &self,
        url: &Url,
        users: impl Fn() -> Vec<u32>,
        access: &Access,
        job: Job,
    ) -> Result<Outcome> {
        let mut turn = Turn::default();
        loop {
            let grant = self.turn(url, witness_of(access), users()).await?;
            let slot = self.workers.slot(Work::Source(url), &users).await;
            let _connection = self.connection(url).await;
            let run =
                async { self.workers.start(&slot, access, job.clone(), Vec::new())?.in_turn(turn).outcome().await };
            match run.await {
                Err(fault) if turn.was_ended_by(&fault) => {}
                Err(fault) if self.note_failure(&grant, &fault) == AfterFailure::Yield => {}
                Err(fault) => return Err(fault),
                Ok(outcome) => {
                    grant.note_reached();
                    return Ok(outcome);
                }
            }
        }
    }

    /// Waits for the right to send one request to `url`. To the scheduler that is a file of one byte.
    async fn turn(&self, url: &Url, witness: Witness, users: Vec<u32>) -> Result<Grant> {
        let (sender, mut granted) = oneshot::channel();
        let sender = Mutex::new(Some(sender));
        let hand_over = move |_: &_, grant| {
            let sender = sender.lock().take();
            drop(sender.map(|sender| sender.send(grant)));
        };
        let file = self.dispatcher.register(url, witness, 1, Shape::Stream, hand_over);
        file.update(|scheduler, id| {
            scheduler.set_users(id, users);
            scheduler.set_missing(id, 0..1, std::iter::once(0..1).collect());
        });
        let _demand = file.demand(Demand::of_range(Reader::Task, 0..1));
        // If this is cancelled, the demand must go before a grant that waits here, or it would be granted again.
        (&mut granted).await.map_err(Fault::other)
    }

    /// Tells the scheduler of a failure. A pause that nobody would wait out does not hold the user's other requests.
    pub(super) fn note_failure(&self, grant: &Grant, fault: &Fault) -> AfterFailure {
        grant.note_failure(fault.retry_after.filter(|pause| *pause <= self.retry_for))
    }
}

/// The node trusts its owner's workers as it does its own.
pub(super) fn witness_of(access: &Access) -> Witness {
    let identity = &access.identity;
    if identity.is_fetch_user || identity.is_owners() { Witness::Node } else { Witness::User(identity.uid) }
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_turn_that_is_cancelled_after_its_grant_passes_to_the_next() {
        let fetcher = Fetcher::new(&Config { max_connections: NonZero::new(8), ..Config::default() });
        let url = Url::parse("http://origin/f").unwrap();
        let turn = || Box::pin(fetcher.turn(&url, Witness::Node, vec![1]));
        let (refused, running) = (turn().await.unwrap(), turn().await.unwrap());
        running.note_reached();
        // The origin now gets one request at a time.
        assert_eq!(refused.note_failure(Some(Duration::ZERO)), AfterFailure::Yield);
        drop(refused);
        let (mut cancelled, mut next) = (turn(), turn());
        assert!((&mut cancelled).now_or_never().is_none() && (&mut next).now_or_never().is_none());
        drop(running);
        drop(cancelled);
        assert!(next.now_or_never().is_some_and(|grant| grant.is_ok()));
    }
}
