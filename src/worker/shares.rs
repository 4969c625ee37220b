//! Each user's share of the node's workers and of the jobs that they run.
//!
//! A job costs descriptors and often a thread, also in the one worker that reads public sources for everyone. So each
//! job needs a *slot* from the share of a user who wants it done, and waits for one if there is none. A user's stalled
//! sources, or a worker that never answers, then hold up only that user.
//!
//! Each kind of work has its own quota of slots, because jobs wait for jobs of other kinds: unpacking waits for a fetch,
//! and a local source may lie in one of the node's own archives.
//!
//! A slot also holds the memory that such work usually needs, and for extraction a processor. Those come from pools
//! of the whole node, in which users have shares too.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use url::{Position, Url};

use super::budget::{Budget, EXTRACTION_BYTES, Purpose, TRANSFER_BYTES, UNPACK_BYTES};
use crate::config::Config;
use crate::scheduler::Priority;
use crate::scheduler::pool::{Claim, Limits, Permit, Pool};

const REMOTE_JOBS: usize = 1024;
const SERVER_JOBS: usize = REMOTE_JOBS / 4;
/// How often a job that waits for one user's slot looks whether another user has come who wants it too.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);

/// What a slot is for.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    /// Anything that contacts this source.
    Source(&'a Url),
    /// Making an archive's member table.
    Table,
    /// Inflating spans. Unless it is blocking, there is one such job for each processor.
    Extraction(Priority),
    /// Looking or reading through the node's own mounts.
    Mount,
    /// Work that waits for nothing but the cache's disk, such as hashing.
    Other,
}

/// A limit on the number of one user's jobs.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Quota {
    /// A part of [`Self::Remote`], so that one stalled server leaves room for the user's other sources.
    Server(String),
    Remote,
    /// A part of [`Self::Local`] or [`Self::Nested`], for the sources in one directory.
    Directory(String),
    Local,
    /// Local sources on a node's mount. Their jobs wait for the fetch behind them, which may be a local one too.
    Nested,
    Table,
    Mount,
    Other,
}

impl Work<'_> {
    fn is_nested(self) -> bool {
        matches!(self, Self::Source(url) if url.scheme() == "file" && crate::source::has_node_layout(url.path().as_ref()))
    }

    fn priority(self) -> Priority {
        if let Self::Extraction(priority) = self { priority } else { Priority::Blocking }
    }

    /// The most memory that such work usually needs. Other work takes so little that its worker's charge covers it.
    fn memory(self, user: u32) -> Option<(Purpose, Claim)> {
        match self {
            Self::Source(_) if self.is_nested() => {
                Some((Purpose::NestedTransfers, Claim::blocking(user, TRANSFER_BYTES)))
            }
            Self::Source(_) => Some((Purpose::Transfers, Claim::blocking(user, TRANSFER_BYTES))),
            Self::Table => Some((Purpose::Unpacking, Claim::blocking(user, UNPACK_BYTES))),
            Self::Extraction(priority) => Some((Purpose::Extraction, Claim::new(user, priority, EXTRACTION_BYTES))),
            Self::Mount | Self::Other => None,
        }
    }

    /// In the order in which they are taken.
    fn quotas(self) -> Vec<Quota> {
        match self {
            Self::Source(url) if url.scheme() == "file" => {
                let directory = url.path().rsplit_once('/').unwrap_or_default().0;
                vec![Quota::Directory(directory.into()), if self.is_nested() { Quota::Nested } else { Quota::Local }]
            }
            Self::Source(url) => {
                vec![Quota::Server(url[Position::BeforeHost..Position::AfterPort].into()), Quota::Remote]
            }
            Self::Table => vec![Quota::Table],
            Self::Extraction(_) => Vec::new(),
            Self::Mount => vec![Quota::Mount],
            Self::Other => vec![Quota::Other],
        }
    }
}

/// What one user has of the node's workers.
pub(super) struct Share {
    pub uid: u32,
    /// A quota exists only while some of it is in use.
    quotas: Mutex<HashMap<Quota, Weak<Semaphore>>>,
    remote_jobs: usize,
    /// When the bandwidth that was last booked for the user is used up.
    pub booked_until: tokio::sync::Mutex<Instant>,
}

impl Share {
    pub fn new(uid: u32, remote_jobs: usize) -> Self {
        Self { uid, quotas: Mutex::default(), remote_jobs, booked_until: Instant::now().into() }
    }

    fn size_of(&self, quota: &Quota) -> usize {
        match quota {
            Quota::Server(_) => SERVER_JOBS,
            Quota::Remote => self.remote_jobs,
            Quota::Directory(_) => 64,
            Quota::Local | Quota::Nested => 512,
            Quota::Table => 128,
            Quota::Mount | Quota::Other => 64,
        }
    }

    fn semaphore(&self, quota: &Quota) -> Arc<Semaphore> {
        let mut quotas = self.quotas.lock();
        quotas.get(quota).and_then(Weak::upgrade).unwrap_or_else(|| {
            let semaphore = Arc::new(Semaphore::new(self.size_of(quota)));
            quotas.insert(quota.clone(), Arc::downgrade(&semaphore));
            semaphore
        })
    }
}

/// The right to run one job at a time. It is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Slot {
    pub(super) share: Arc<Share>,
    pub(super) priority: Priority,
    /// It is for a local source on a node's mount.
    pub(super) is_nested: bool,
    /// The pool that its memory is from.
    pub(super) purpose: Option<Purpose>,
    /// None was free at first, so the job may no longer be wanted.
    pub waited: bool,
    permits: Arc<Permits>,
}

#[derive(Default)]
struct Permits {
    quotas: Vec<OwnedSemaphorePermit>,
    processor: Option<Permit>,
    memory: Option<Permit>,
}

impl Slot {
    fn new(share: Arc<Share>, work: Work<'_>, permits: Permits) -> Self {
        let purpose = work.memory(share.uid).map(|(purpose, _)| purpose);
        Self {
            share,
            purpose,
            priority: work.priority(),
            is_nested: work.is_nested(),
            waited: false,
            permits: permits.into(),
        }
    }

    /// Gives back the memory that the slot's job turns out not to need.
    pub(super) fn shrink_memory_to(&self, bytes: u64) {
        if let Some(memory) = &self.permits.memory {
            memory.shrink_to(bytes);
        }
    }
}

pub(super) struct Shares {
    users: Mutex<HashMap<u32, Arc<Share>>>,
    remote_jobs: usize,
    processors: Pool,
    budget: Arc<Budget>,
}

impl Shares {
    pub fn new(config: &Config, budget: Arc<Budget>, processors: u64) -> Self {
        // Of a capped number of connections, only the node's owner may take the last quarter.
        let cap = config.max_connections;
        let remote_jobs = cap.map_or(REMOTE_JOBS, |cap| (cap.get() - cap.get().div_ceil(4)).clamp(1, REMOTE_JOBS));
        Self { users: Mutex::default(), remote_jobs, processors: Pool::new(Limits::of_processors(processors)), budget }
    }

    /// How many jobs any user may run at one remote server.
    pub fn jobs_per_server(&self) -> usize {
        self.remote_jobs.min(SERVER_JOBS)
    }

    fn of(&self, uid: u32) -> Arc<Share> {
        let fresh = || {
            let is_owner = uid == rustix::process::geteuid().as_raw();
            Arc::new(Share::new(uid, if is_owner { REMOTE_JOBS } else { self.remote_jobs }))
        };
        self.users.lock().entry(uid).or_insert_with(fresh).clone()
    }

    /// Waits for a slot of any of `users`, who are all those that want the work done at the time of asking.
    pub async fn slot(&self, work: Work<'_>, users: impl Fn() -> Vec<u32>) -> Slot {
        let free_now = || users().into_iter().find_map(|uid| self.try_slot(uid, work));
        if let Some(slot) = free_now() {
            return slot;
        }
        let mut in_turn = std::pin::pin!(self.wait_for_slot(users().first().copied().unwrap_or_default(), work));
        loop {
            if let Some(slot) = tokio::time::timeout(RECHECK_INTERVAL, &mut in_turn).await.ok().or_else(free_now) {
                return Slot { waited: true, ..slot };
            }
        }
    }

    fn try_slot(&self, user: u32, work: Work<'_>) -> Option<Slot> {
        let (share, mut permits) = (self.of(user), Permits::default());
        for quota in work.quotas() {
            permits.quotas.push(share.semaphore(&quota).try_acquire_owned().ok()?);
        }
        if let Work::Extraction(priority) = work {
            permits.processor = Some(self.processors.try_acquire(Claim::new(user, priority, 1))?);
        }
        if let Some((purpose, claim)) = work.memory(user) {
            permits.memory = Some(self.budget.pool(purpose).try_acquire(claim)?);
        }
        Some(Slot::new(share, work, permits))
    }

    async fn wait_for_slot(&self, user: u32, work: Work<'_>) -> Slot {
        let (share, mut permits) = (self.of(user), Permits::default());
        for quota in work.quotas() {
            permits.quotas.extend(share.semaphore(&quota).acquire_owned().await);
        }
        if let Work::Extraction(priority) = work {
            permits.processor = Some(self.processors.acquire(Claim::new(user, priority, 1)).await);
        }
        if let Some((purpose, claim)) = work.memory(user) {
            permits.memory = Some(self.budget.pool(purpose).acquire(claim).await);
        }
        Slot::new(share, work, permits)
    }

    pub fn forget_unused_quotas(&self) {
        for share in self.users.lock().values() {
            share.quotas.lock().retain(|_, quota| quota.strong_count() > 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use bytesize::ByteSize;
    use futures_util::FutureExt;

    use super::*;

    fn shares(memory_budget: ByteSize, processors: u64) -> Shares {
        let config = Config { memory_budget: Some(memory_budget), ..Config::default() };
        Shares::new(&config, Arc::new(Budget::new(&config)), processors)
    }

    #[tokio::test]
    async fn speculative_extraction_keeps_to_the_processors_and_never_delays_a_reader() {
        for processors in [1, 2, 64] {
            let shares = shares(ByteSize(Config::default().memory_bytes()), processors);
            let now = |priority, uid| shares.slot(Work::Extraction(priority), move || vec![uid]).now_or_never();
            let speculative: Vec<Slot> = std::iter::from_fn(|| now(Priority::Fill, 1)).collect();
            assert!(speculative.len() as u64 == processors && now(Priority::Predicted, 2).is_none());
            let blocking: Vec<Slot> = std::iter::from_fn(|| now(Priority::Blocking, 1)).collect();
            assert!(blocking.len() >= 16 && now(Priority::Blocking, 2).is_some());
            drop((speculative, blocking));
            assert_eq!(shares.processors.in_use(), 0);
        }
    }

    #[tokio::test]
    async fn sources_on_a_nodes_mount_leave_room_for_the_fetch_behind_them() {
        let shares = shares(ByteSize::gib(64), 2);
        let now =
            |path: &str| shares.slot(Work::Source(&Url::from_file_path(path).unwrap()), || vec![1]).now_or_never();
        let members = (0..).map_while(|index| now(&format!("/run/sidefs/containers/c/env/{index}/f")));
        let taken: Vec<Slot> = members.collect();
        assert!(taken.len() == 512 && now("/data/env.zip").is_some());
    }

    #[tokio::test]
    async fn any_number_of_users_stay_within_the_budget_and_no_one_user_keeps_another_out() {
        let (shares, url) = (shares(ByteSize::mib(256), 2), Url::parse("http://a/f").unwrap());
        for work in [Work::Source(&url), Work::Table] {
            let take_all = |uid| std::iter::from_fn(|| shares.try_slot(uid, work)).collect::<Vec<_>>();
            let taken: Vec<Vec<Slot>> = (1..=1000).map(take_all).collect();
            assert!(!taken[1].is_empty() && shares.budget.in_use() < 100 << 20);
        }
    }

    #[tokio::test]
    async fn a_full_share_holds_up_only_what_nobody_else_wants() {
        let shares = shares(ByteSize::gib(64), 2);
        let [stalled, other] = ["http://a/f", "http://b/f"].map(|url| Url::parse(url).unwrap());
        let now = |url, uid| shares.slot(Work::Source(url), move || vec![uid]).now_or_never();
        let taken: Vec<Slot> = std::iter::from_fn(|| now(&stalled, 1)).collect();
        assert_eq!(taken.len(), 256);
        assert!(now(&other, 1).is_some() && now(&stalled, 2).is_some());

        let joined = AtomicBool::new(false);
        let users = || if joined.load(Ordering::Relaxed) { vec![1, 2] } else { vec![1] };
        let mut waiting = Box::pin(shares.slot(Work::Source(&stalled), users));
        assert!((&mut waiting).now_or_never().is_none());
        joined.store(true, Ordering::Relaxed);
        assert!(Arc::ptr_eq(&waiting.await.share, &shares.of(2)));
    }
}
