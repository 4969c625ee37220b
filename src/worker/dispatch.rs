//! The server's way to have a job done: take a slot, then start the job on the worker that fits it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::mpsc::channel;

use super::budget::{Budget, Charge, Growth, Purpose, TRANSFER_BYTES};
use super::call::Running;
use super::link::OpenCall;
use super::pace::Pace;
use super::protocol::ToWorker;
use super::role::{Profile, Role};
use super::roster::Roster;
use super::shares::Shares;
use super::staging::Staging;
use super::turn::Watch;
use super::vetting::Expected;
use super::{Access, Call, Job, Outcome, Slot, Turn, Work};
use crate::config::Config;
use crate::error::{Fault, Result};
use crate::scheduler::pool::{Claim, Permit};

/// With so many of a job's events unread, the server stops listening to its worker.
const MAX_UNREAD_EVENTS: usize = 256;

pub struct Workers {
    budget: Arc<Budget>,
    pace: Option<Arc<Pace>>,
    roster: Arc<Roster>,
    shares: Shares,
}

impl Workers {
    pub fn new(config: &Config) -> Self {
        let budget = Arc::new(Budget::new(config));
        let processors = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
        Self {
            pace: config.max_bandwidth.map(|rate| Arc::new(Pace::new(rate.0))),
            roster: Arc::new(Roster::new(config, budget.clone())),
            shares: Shares::new(config, budget.clone(), processors),
            budget,
        }
    }

    /// Waits until one of `users` has room for such work. Open a job's files only afterwards.
    ///
    /// Dropping the future withdraws the request.
    pub async fn slot(&self, work: Work<'_>, users: impl Fn() -> Vec<u32>) -> Slot {
        self.shares.slot(work, users).await
    }

    /// Starts a job. If it has to wait for a worker or for memory, it does so in [`Call::next`].
    pub fn start(&self, slot: &Slot, access: &Access, job: Job, mut files: Vec<File>) -> Result<Call> {
        let profile = Profile::of(&job, &access.identity, slot.is_nested).under(access.root.as_ref())?;
        let staging = match &mut files[..] {
            _ if !profile.is_staged() => None,
            [] => None,
            [file] => Some(Arc::new(Staging::replace(file)?)),
            _ => return Err(Call::unexpected()),
        };
        let mut descriptors: Vec<OwnedFd> = files.into_iter().map(OwnedFd::from).collect();
        descriptors.extend(access.root.as_ref().map(|root| root.try_clone()).transpose()?);
        let has_root = access.root.is_some();
        let charge = Charge::of(&job, profile.is_staged(), &self.budget);
        slot.shrink_memory_to(charge.usual);

        let launch = |job, descriptors| {
            let (roster, pace, slot) = (self.roster.clone(), self.pace.clone(), slot.clone());
            let (profile, staging) = (profile.clone(), staging.clone());
            Launch { roster, pace, slot, profile, staging, job, descriptors, has_root, charge }
        };
        let alone = if charge.may_grow {
            let copies = descriptors.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
            Some(launch(job.clone(), copies).run(Company::Alone).boxed())
        } else {
            None
        };
        Call::new(launch(job, descriptors).run(Company::Usual).boxed(), alone)
    }

    /// Starts the worker that will unpack for `access`, so that it is up when the first bytes have arrived.
    pub fn prepare_to_unpack(&self, access: &Access) {
        if !access.identity.is_fetch_user {
            self.roster.start_early(Profile::new(Role::Cache, &access.identity));
        }
    }

    /// Runs a job that reports nothing but its outcome.
    pub async fn run(&self, slot: &Slot, access: &Access, job: Job, files: Vec<File>) -> Result<Outcome> {
        self.start(slot, access, job, files)?.outcome().await
    }

    /// The first turn of a job that computes. Preempting one wastes its work, so that is the last resort.
    pub fn long_turn(&self) -> Turn {
        Turn(self.roster.config.timeout.max(Turn::default().0))
    }

    /// Charges a listing to the first of `users` who has room. It does not wait, since tasks may run for days.
    pub fn charge_listing(&self, users: Vec<u32>, bytes: u64) -> Result<Permit> {
        let charge = |user| self.budget.pool(Purpose::Listings).try_acquire(Claim::blocking(user, bytes));
        users.into_iter().find_map(charge).ok_or_else(|| {
            Fault::other(
                "the directories that this user's containers hold have more entries than `memory_budget` allows",
            )
            .hint("Ship large directories as archives, or raise `memory_budget`")
        })
    }

    /// How many large transfers one user can run at once, if nobody else runs any.
    pub fn transfers_per_user(&self) -> usize {
        let by_memory = self.budget.pool(Purpose::Transfers).largest_share() / TRANSFER_BYTES;
        self.shares.jobs_per_server().min(by_memory as usize)
    }

    /// How much of `memory_budget` is charged now.
    pub fn memory_in_use(&self) -> u64 {
        self.budget.in_use()
    }

    /// Ends the workers and then this process, so that nothing keeps the cache's disks busy afterwards.
    pub fn exit_with_them(&self) -> ! {
        self.roster.exit_with_workers()
    }

    pub fn retire_idle(&self) {
        self.roster.retire_idle();
        self.shares.forget_unused_quotas();
    }
}

/// Whether a job shares its worker with the other jobs of its profile.
enum Company {
    Usual,
    Alone,
}

/// A job on its way to a worker.
struct Launch {
    roster: Arc<Roster>,
    pace: Option<Arc<Pace>>,
    slot: Slot,
    profile: Profile,
    staging: Option<Arc<Staging>>,
    job: Job,
    descriptors: Vec<OwnedFd>,
    has_root: bool,
    charge: Charge,
}

impl Launch {
    async fn run(self, company: Company) -> Result<Running> {
        let Self { roster, pace, slot, profile, staging, job, descriptors, has_root, charge } = self;
        let budget = roster.budget.clone();
        // Memory comes first, since a job that waited for it would keep its worker from making way.
        let extra_memory = match charge.extra {
            Some((purpose, amount)) => {
                Some(budget.pool(purpose).acquire(Claim::new(slot.share.uid, slot.priority, amount)).await)
            }
            None => None,
        };
        let worker = match company {
            Company::Usual => roster.worker_for(&profile).await?,
            Company::Alone => roster.worker_for_one_job(&profile).await?,
        };
        let (sender, events) = channel(MAX_UNREAD_EVENTS);
        let id = worker.open(OpenCall {
            events: sender,
            expected: Expected::of(&job),
            staging: staging.as_ref().map(Arc::downgrade).unwrap_or_default(),
            failure: None,
            _slot: slot.clone(),
            _extra_memory: extra_memory,
        });
        // A download's caller keeps its slot, so preempting it would free nothing there.
        let slots_pool = slot.purpose.filter(|_| !matches!(job, Job::Download { .. }));
        let pools = [slots_pool, charge.extra.map(|it| it.0), profile.charge().map(|it| it.0)];
        let (slot, is_shared) = (Arc::new(slot), profile.role == Role::Public);
        worker.send(ToWorker::Start { id, job, has_root, memory: charge.total() }, descriptors, &slot);
        let (growth, watch) = (Growth::default(), Watch::start());
        Ok(Running { id, worker, is_shared, events, slot, staging, pace, budget, pools, growth, watch })
    }
}
