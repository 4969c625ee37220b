//! The node's `memory_budget`: what each worker and job is charged, and to which part of the budget.
//!
//! Jobs wait for jobs of other kinds. Unpacking waits for a fetch, every job waits for a worker, and a local source may
//! lie in one of the node's own archives. In one common pool the waiting jobs could hold all the memory that the others
//! need, so each [`Purpose`] has a pool of its own.
//!
//! Jobs also wait for sources, for as long as those take, and a few users' could fill a pool. So each user is assured
//! of one worker, one request and one unpacking, even beyond the budget.
//!
//! Most jobs need a known amount, and are charged before they start. Unpacking does not: its decoder's window and its
//! table grow with the archive. Its worker measures that (see `meter`), and asks for more through [`Budget::grow`].

use std::time::Duration;

use strum::{EnumIter, IntoEnumIterator};
use tokio::sync::OwnedSemaphorePermit;

use super::Job;
use super::shares::Share;
use crate::archive::zip::{self, method};
use crate::archive::{Coding, Span};
use crate::config::Config;
use crate::scheduler::pool::{Claim, Limits, Permit, Pool};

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
    Extraction,
    /// Large needs that wait for no other job: listings on their way in, and the windows of zip members.
    Bulk,
    /// The listings of the directories that containers hold.
    Listings,
}

impl Purpose {
    /// Its part of the budget. What these leave of a hundred is for the job that holds the [`Overdraft`].
    fn percent(self) -> u64 {
        match self {
            Self::Transfers | Self::SourceWorkers => 18,
            Self::Unpacking => 14,
            Self::Growth => 10,
            Self::Extraction => 7,
            Self::CacheWorkers | Self::Listings => 6,
            Self::Staging | Self::Bulk => 4,
            Self::NestedWorkers => 3,
            Self::MountWorkers | Self::NestedTransfers => 2,
        }
    }
}

pub(super) struct Budget {
    /// In the order of [`Purpose`].
    pools: Vec<Pool>,
    overdraft: Pool,
    overdraft_timeout: Duration,
}

/// The right of one job to grow without limit. Without it, jobs that each wait to grow would wait for ever.
pub(super) struct Overdraft {
    _users_turn: Option<OwnedSemaphorePermit>,
    _nodes_turn: Option<Permit>,
}

/// What one job has been given by [`Budget::grow`].
#[derive(Default)]
pub(super) struct Growth {
    permits: Vec<Permit>,
    overdraft: Option<Overdraft>,
}

impl Budget {
    pub fn new(config: &Config) -> Self {
        let pool = |purpose: Purpose| {
            let total = config.memory_budget.0.saturating_sub(BASE_BYTES) / 100 * purpose.percent();
            Pool::new(Limits { total, speculative: total / 2 })
        };
        Self {
            pools: Purpose::iter().map(pool).collect(),
            overdraft: Pool::new(Limits { total: 1, speculative: 1 }),
            overdraft_timeout: config.timeout,
        }
    }

    pub fn pool(&self, purpose: Purpose) -> &Pool {
        &self.pools[purpose as usize]
    }

    pub fn in_use(&self) -> u64 {
        BASE_BYTES + self.pools.iter().map(Pool::in_use).sum::<u64>()
    }

    /// Waits until a running job of `share`'s user may take `bytes` more.
    pub async fn grow(&self, growth: &mut Growth, share: &Share, bytes: u64) {
        if growth.overdraft.is_none() {
            // The least amount bounds the number of permits that a lying worker can collect.
            let claim = Claim::blocking(share.uid, bytes.max(MIB));
            tokio::select! {
                biased;
                permit = self.pool(Purpose::Growth).acquire(claim) => growth.permits.push(permit),
                overdraft = self.overdraft(share) => growth.overdraft = Some(overdraft),
            }
        }
    }

    async fn overdraft(&self, share: &Share) -> Overdraft {
        let users_turn = share.overdraft.clone().acquire_owned().await.ok();
        // The holder may be waiting for a slow source, which must not hold up other users for long.
        let nodes_turn = self.overdraft.acquire(Claim::blocking(share.uid, 1));
        let nodes_turn = tokio::time::timeout(self.overdraft_timeout, nodes_turn).await.ok();
        Overdraft { _users_turn: users_turn, _nodes_turn: nodes_turn }
    }
}

/// The memory that one job needs.
pub(super) struct Charge {
    /// The job's slot was charged the most that this can be, and gives back the difference.
    pub usual: u64,
    /// What it needs besides, and must wait for.
    pub extra: Option<(Purpose, u64)>,
}

impl Charge {
    pub fn of(job: &Job, is_staged: bool) -> Self {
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
                (EXTRACTION_BYTES, spans.iter().filter_map(window_bytes).max().map(|bytes| (Purpose::Bulk, bytes)))
            }
            _ => (REQUEST_BYTES, None),
        };
        Self { usual, extra }
    }

    pub fn total(&self) -> u64 {
        self.usual + self.extra.map_or(0, |(_, bytes)| bytes)
    }
}

/// The most that a span's decoder can take, if that is more than an inflater. No window outgrows its data.
fn window_bytes(span: &Span) -> Option<u64> {
    let is_costly =
        matches!(span.coding, Coding::Member { method, .. } if ![method::STORED, method::DEFLATE].contains(&method));
    is_costly.then(|| DECODER_BYTES.saturating_add(span.length()))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_parts_leave_room_for_the_overdraft() {
        assert_eq!(Purpose::iter().map(Purpose::percent).sum::<u64>(), 94);
    }

    #[tokio::test]
    async fn of_the_jobs_that_outgrow_the_pool_one_goes_on_at_a_time() {
        let budget = Budget::new(&Config { timeout: Duration::from_secs(3600), ..Config::default() });
        let (alice, bob) = (Share::new(1, 1), Share::new(2, 1));
        let grows = |growth: &mut Growth, share| {
            let mut step = || tokio::task::unconstrained(budget.grow(growth, share, 16 * MIB)).now_or_never();
            (0..1000).all(|_| step().is_some())
        };
        let [mut first, mut second, mut others] = std::array::from_fn(|_| Growth::default());
        assert!(grows(&mut first, &alice) && !grows(&mut second, &alice) && !grows(&mut others, &bob));
        drop(first);
        assert!(grows(&mut second, &alice));
    }

    #[tokio::test]
    async fn a_stalled_overdraft_holds_up_another_user_only_for_the_timeout() {
        let budget = Budget::new(&Config { timeout: Duration::from_millis(1), ..Config::default() });
        let stalled = budget.overdraft(&Share::new(1, 1)).await;
        let next = budget.overdraft(&Share::new(2, 1)).await;
        assert!(stalled._nodes_turn.is_some() && next._nodes_turn.is_none());
    }
}
