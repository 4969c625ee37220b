//! The node's `memory_budget`: what each worker and job is charged, and to which part of the budget.
//!
//! Jobs wait for jobs of other kinds. Unpacking waits for a fetch, every job waits for a worker, and a local source may
//! lie in one of the node's own archives. In one common pool the waiting jobs could hold all the memory that the others
//! need, so each [`Purpose`] has a pool of its own.
//!
//! Jobs also wait for sources, for as long as those take, and a few users' could fill a pool. So each pool has a
//! reserve for users who hold nothing, and once that is used up, jobs are preempted (see `turn`).
//!
//! Most jobs need a known amount, and are charged before they start. Unpacking does not: its decoder's window and its
//! table grow with the archive. Its worker measures that (see `meter`), and asks for more through [`Budget::grow`].
//! One job at a time may outgrow its pool. The default budget grows for it, so that no sound archive needs a setting.
//! Within a budget that the config sets, it borrows from the pool for transfers, and beyond that it is refused.

use std::time::Duration;

use strum::{EnumIter, IntoEnumIterator};

use super::Job;
use super::turn::preempted;
use crate::archive::zip::{self, method};
use crate::archive::{Coding, Span};
use crate::config::Config;
use crate::error::{Fault, Result};
use crate::scheduler::pool::{Claim, Limits, Permit, Pool};
use crate::text;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// What a node takes before it does any work: the program's code, the supervisor, the server, and the two workers that
/// read public sources.
const BASE_BYTES: u64 = 64 * MIB;
/// An idle worker has 2.3 MiB of its own. This includes its threads in the server.
pub const WORKER_BYTES: u64 = 3 * MIB;
/// What a worker adds once it has contacted sources, mostly for TLS.
pub const CLIENT_BYTES: u64 = MIB;
/// The pieces that a worker has staged and reported, and that the server has not copied yet.
pub const STAGED_BYTES: u64 = 3 * MIB;
/// A request's connection or thread.
const REQUEST_BYTES: u64 = 128 * KIB;
/// A request with a full receive buffer.
pub const TRANSFER_BYTES: u64 = 512 * KIB;
/// The chunks between a decoder and the pack, with a small window and a small table.
pub const UNPACK_BYTES: u64 = 7 * MIB;
/// The buffers of one inflater.
pub const EXTRACTION_BYTES: u64 = 512 * KIB;
/// The state of a bzip2 decoder, which is the largest apart from windows.
const DECODER_BYTES: u64 = 4 * MIB;
/// A download asks for room at least this often, and what it has staged is copied at each such question.
pub const DOWNLOAD_STEP: u64 = 2 * MIB;
/// Each pool keeps one part in so many for users who hold nothing.
const RESERVE_PARTS: u64 = 8;
/// A share is lent in so many steps.
const LOAN_STEPS: u64 = 16;
/// Each step goes to an id of its own just below this one, which no user has. So it waits only for room in the pool, and
/// the borrower's own fetches still have a share.
const BORROWER: u32 = u32::MAX;
/// This is longer than it takes to preempt a transfer. A job that has waited so long gives its loan back.
const LOAN_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub(super) enum Purpose {
    SourceWorkers,
    NestedWorkers,
    CacheWorkers,
    MountWorkers,
    Transfers,
    NestedTransfers,
    /// Staged bytes that wait for a download's next step.
    Staging,
    Unpacking,
    /// What unpacking needs beyond its first charge.
    Growth,
    /// Goes whole to one job that has outgrown `Growth`, with the right to borrow from `Transfers`. Without it, jobs
    /// that each wait to grow would wait for ever.
    Loan,
    Extraction,
    /// Large needs that wait for no other job: listings on their way in, and the windows of zip members.
    Bulk,
    /// The listings of the directories that containers hold.
    Listings,
}

impl Purpose {
    /// Its part of the budget.
    fn percent(self) -> u64 {
        match self {
            Self::Transfers | Self::SourceWorkers => 18,
            Self::Unpacking => 15,
            Self::Growth => 10,
            Self::Extraction => 7,
            Self::CacheWorkers | Self::Listings => 6,
            Self::Staging | Self::Bulk | Self::NestedWorkers | Self::Loan => 4,
            Self::MountWorkers | Self::NestedTransfers => 2,
        }
    }
}

pub(super) struct Budget {
    /// In the order of [`Purpose`].
    pools: Vec<Pool>,
    /// The whole budget, if the config sets one.
    limit: Option<u64>,
}

/// What one job has been given by [`Budget::grow`].
#[derive(Default)]
pub(super) struct Growth {
    permits: Vec<Permit>,
    /// The [`Purpose::Loan`], and then each step that it has borrowed.
    loans: Vec<Permit>,
    /// What the job has not yet asked for of those.
    unused: u64,
}

impl Growth {
    pub fn has_loan(&self) -> bool {
        !self.loans.is_empty()
    }
}

impl Budget {
    pub fn new(config: &Config) -> Self {
        let pool = |purpose: Purpose| {
            let total = config.memory_bytes().saturating_sub(BASE_BYTES) / 100 * purpose.percent();
            // Listings are never waited for, so a reserve would only refuse more of them.
            let reserve = if purpose == Purpose::Listings { 0 } else { total / RESERVE_PARTS };
            Pool::new(Limits { total, speculative: total / 2, reserve })
        };
        Self { pools: Purpose::iter().map(pool).collect(), limit: config.memory_budget.map(|budget| budget.0) }
    }

    pub fn pool(&self, purpose: Purpose) -> &Pool {
        &self.pools[purpose as usize]
    }

    pub fn in_use(&self) -> u64 {
        BASE_BYTES + self.pools.iter().map(Pool::in_use).sum::<u64>()
    }

    /// Whether those who hold memory for `purpose` should make way.
    pub fn is_wanted(&self, purpose: Purpose) -> bool {
        match purpose {
            // A job in a retired worker may be waiting for a job that needs the same user's next worker.
            Purpose::CacheWorkers | Purpose::NestedWorkers => self.pool(purpose).has_waiters(),
            _ => self.pool(purpose).keeps_somebody_out(),
        }
    }

    /// Waits until a running job of `user` may take `bytes` more, or some of them. Returns how many.
    pub async fn grow(&self, growth: &mut Growth, user: u32, bytes: u64) -> Result<u64> {
        if !growth.has_loan() {
            let (pool, loan) = (self.pool(Purpose::Growth), self.pool(Purpose::Loan));
            // The least amount bounds the number of permits that a lying worker can collect.
            let bytes = bytes.max(MIB).min(pool.largest_share());
            tokio::select! {
                biased;
                permit = pool.acquire(Claim::blocking(user, bytes)) => {
                    growth.permits.push(permit);
                    return Ok(bytes);
                }
                permit = loan.acquire(Claim::blocking(user, u64::MAX)) => {
                    growth.loans.push(permit);
                    // No second claim of this size fits, so the rest of the pool is this job's too.
                    growth.unused = loan.largest_share() + loan.free();
                }
            }
        }
        if growth.unused == 0 {
            let Some(limit) = self.limit else { return Ok(bytes) };
            // Only transfers can lend, since they never wait for a job that grows.
            let lender = self.pool(Purpose::Transfers);
            let step = lender.largest_share() / LOAN_STEPS;
            if growth.loans.len() as u64 > LOAN_STEPS {
                return Err(too_large(limit));
            }
            let lent = lender.acquire(Claim::blocking(BORROWER - growth.loans.len() as u32, step));
            growth.loans.push(tokio::time::timeout(LOAN_PATIENCE, lent).await.map_err(|_| preempted())?);
            growth.unused = step;
        }
        let granted = bytes.min(growth.unused);
        growth.unused -= granted;
        Ok(granted)
    }
}

fn too_large(budget: u64) -> Fault {
    let budget = text::size(budget);
    Fault::other(format!("unpacking it takes more memory than a `memory_budget` of {budget} allows one archive"))
        .hint("Raise `memory_budget`, or pack it with a smaller window or fewer members")
}

/// The memory that one job needs.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    /// The job's slot was charged the most that this can be, and gives back the difference.
    pub usual: u64,
    /// What it needs besides, and must wait for.
    pub extra: Option<(Purpose, u64)>,
    /// Its worker measures what it takes beyond these.
    pub may_grow: bool,
}

impl Charge {
    pub fn of(job: &Job, is_staged: bool, budget: &Budget) -> Self {
        let transfer = |bytes: u64| REQUEST_BYTES.saturating_add(bytes.saturating_mul(2)).min(TRANSFER_BYTES);
        let (usual, extra) = match job {
            Job::Fetch { parts, .. } => {
                let sizes = parts.iter().map(|part| part.ranges.iter().map(|range| range.end - range.start).sum());
                (transfer(sizes.max().unwrap_or(0)), None)
            }
            Job::Download { .. } => (TRANSFER_BYTES, is_staged.then_some((Purpose::Staging, DOWNLOAD_STEP))),
            Job::Checksum { .. } => (TRANSFER_BYTES, None),
            Job::Unpack { size, name, .. } => {
                let has_no_chunks = zip::is_likely(name);
                (if has_no_chunks { 2 * MIB } else { size.saturating_mul(8).clamp(2 * MIB, UNPACK_BYTES) }, None)
            }
            Job::ReadIndex { .. } => (UNPACK_BYTES, None),
            Job::Extract { spans } => {
                // What a window takes beyond this is measured, as in unpacking.
                let most = budget.pool(Purpose::Bulk).largest_share() / 2;
                let window = spans.iter().filter_map(window_bytes).max();
                (EXTRACTION_BYTES, window.map(|bytes| (Purpose::Bulk, bytes.min(most))))
            }
            _ => (REQUEST_BYTES, None),
        };
        let may_grow =
            matches!((job, extra), (Job::Unpack { .. } | Job::ReadIndex { .. }, _) | (Job::Extract { .. }, Some(_)));
        Self { usual, extra, may_grow }
    }

    pub fn total(&self) -> u64 {
        self.usual + self.extra.map_or(0, |(_, bytes)| bytes)
    }
}

/// The most that a span's decoder can take, if that is more than an inflater. No window outgrows its data.
pub(super) fn window_bytes(span: &Span) -> Option<u64> {
    let is_costly =
        matches!(span.coding, Coding::Member { method, .. } if ![method::STORED, method::DEFLATE].contains(&method));
    is_costly.then(|| DECODER_BYTES.saturating_add(span.length()))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_parts_make_up_the_budget() {
        assert_eq!(Purpose::iter().map(Purpose::percent).sum::<u64>(), 100);
    }

    #[tokio::test]
    async fn of_the_jobs_that_outgrow_the_pool_one_borrows_at_a_time_and_none_passes_the_budget() {
        let budget = Budget::new(&Config { memory_budget: Some(bytesize::ByteSize::gib(1)), ..Config::default() });
        let _slow_download = budget.pool(Purpose::Transfers).acquire(Claim::blocking(3, TRANSFER_BYTES)).await;
        // What the job is given, and its refusal unless it is left waiting.
        let grow_fully = |growth: &mut Growth, user| {
            let mut total = 0;
            loop {
                match tokio::task::unconstrained(budget.grow(growth, user, 16 * MIB)).now_or_never() {
                    Some(Ok(bytes)) => total += bytes,
                    end => return (total / MIB, end.and_then(Result::err)),
                }
                assert!(total < 1 << 30);
            }
        };
        let [mut first, mut second, mut others] = std::array::from_fn(|_| Growth::default());
        assert_eq!(grow_fully(&mut first, 1), (231, Some(too_large(1 << 30))));
        assert_eq!([grow_fully(&mut second, 1), grow_fully(&mut others, 2)], [(0, None), (16, None)]);
        assert!(budget.pool(Purpose::Transfers).try_acquire(Claim::blocking(1, TRANSFER_BYTES)).is_some());
        drop(first);
        assert!(grow_fully(&mut others, 2).1.is_some());
    }

    #[tokio::test]
    async fn a_job_gives_way_if_downloads_keep_what_it_would_borrow() {
        let budget = Budget::new(&Config { memory_budget: Some(bytesize::ByteSize::gib(1)), ..Config::default() });
        let _downloads = budget.pool(Purpose::Transfers).acquire(Claim::blocking(3, u64::MAX)).await;
        let (mut growth, mut result) = (Growth::default(), Ok(0));
        while result.is_ok() {
            result = budget.grow(&mut growth, 1, 16 * MIB).await;
        }
        assert_eq!(result, Err(preempted()));
    }

    #[tokio::test]
    async fn the_default_budget_grows_for_the_largest_window() {
        let (budget, mut growth, mut total) = (Budget::new(&Config::default()), Growth::default(), 0);
        while total < 2 << 30 {
            total += budget.grow(&mut growth, 1, 16 * MIB).await.unwrap();
        }
        assert!(growth.has_loan());
    }
}
