//! Which workers run. The memory budget has room for only so many, so a job may have to wait for its worker.
//!
//! Under YARN each container has credentials of its own, and so a worker of its own. A job that finds no room makes
//! some: it retires the idle worker that was used least recently. If none is idle, an old worker gets no more jobs and
//! ends with its last, so that containers take turns and a long fetch does not keep the others out.
//!
//! A retired worker's last jobs may be waiting for a slow source. If that keeps another user out, they are preempted.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use super::budget::Budget;
use super::link::{Link, Worker};
use super::role::{Profile, Role};
use crate::config::Config;
use crate::error::{During, Result};
use crate::scheduler::pool::{Claim, Permit};
use crate::source::OriginId;

/// A worker that is stuck in the kernel cannot be ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_LIFETIME: Duration = Duration::from_secs(60);
/// How often a waiting job tries to make room. A worker that has been idle for less is only between two jobs.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// How long a busy worker takes new jobs while others wait. Each turn costs a start and new connections.
const MIN_TURN: Duration = Duration::from_secs(2);

type Gate = tokio::sync::Mutex<()>;

pub(super) struct Roster {
    pub config: Config,
    pub budget: Arc<Budget>,
    /// The workers that take jobs. One that is removed ends with its last [`super::Call`].
    active: Mutex<HashMap<Profile, Arc<Worker>>>,
    /// Held while a worker is waited for and started, so that the jobs of one profile start only one.
    gates: Mutex<HashMap<Profile, Weak<Gate>>>,
    /// The links to all processes, active or not.
    links: Mutex<Vec<Weak<Link>>>,
}

impl Roster {
    pub fn new(config: &Config, budget: Arc<Budget>) -> Self {
        let config = config.clone();
        Self { config, budget, active: Mutex::default(), gates: Mutex::default(), links: Mutex::default() }
    }

    pub async fn worker_for(self: &Arc<Self>, profile: &Profile) -> Result<Arc<Worker>> {
        if let Some(worker) = self.find(profile) {
            return Ok(worker);
        }
        let starting = self.gate(profile).lock_owned().await;
        match self.find(profile) {
            Some(worker) => Ok(worker),
            None => self.start(profile.clone(), self.wait_for_room(profile).await, starting).await?,
        }
    }

    /// A new worker that gets no other job. It is charged as one that unpacks, even for a public resource.
    pub async fn worker_for_one_job(self: &Arc<Self>, profile: &Profile) -> Result<Arc<Worker>> {
        let memory = self.wait_for_room(&Profile::new(Role::Cache, &profile.identity)).await;
        let (roster, profile) = (self.clone(), profile.clone());
        tokio::task::spawn_blocking(move || roster.spawn(&profile, memory)).await?
    }

    /// Starts a worker in the background if there is room, so that a job that is likely to come need not wait for it.
    pub fn start_early(self: &Arc<Self>, profile: Profile) {
        if self.find(&profile).is_none()
            && let Ok(starting) = self.gate(&profile).try_lock_owned()
            && self.find(&profile).is_none()
            && let Some((purpose, bytes)) = profile.charge()
            && let Some(memory) = self.budget.pool(purpose).try_acquire(Claim::blocking(profile.identity.uid, bytes))
        {
            // If this fails, the job that needs the worker tries again and reports why.
            drop(self.start(profile, Some(memory), starting));
        }
    }

    /// Starting a process waits for the disk that holds the program, so it gets a thread that may block.
    fn start(
        self: &Arc<Self>,
        profile: Profile,
        memory: Option<Permit>,
        starting: OwnedMutexGuard<()>,
    ) -> JoinHandle<Result<Arc<Worker>>> {
        let roster = self.clone();
        tokio::task::spawn_blocking(move || {
            let _starting = starting;
            let worker = roster.spawn(&profile, memory)?;
            roster.active.lock().insert(profile, worker.clone());
            Ok(worker)
        })
    }

    fn find(&self, profile: &Profile) -> Option<Arc<Worker>> {
        self.active.lock().get(profile).filter(|worker| worker.is_alive()).cloned()
    }

    fn gate(&self, profile: &Profile) -> Arc<Gate> {
        let mut gates = self.gates.lock();
        gates.retain(|_, gate| gate.strong_count() > 0);
        let gate = gates.get(profile).and_then(Weak::upgrade).unwrap_or_default();
        gates.insert(profile.clone(), Arc::downgrade(&gate));
        gate
    }

    async fn wait_for_room(&self, profile: &Profile) -> Option<Permit> {
        let (purpose, bytes) = profile.charge()?;
        let (pool, user) = (self.budget.pool(purpose), profile.identity.uid);
        if let Some(memory) = pool.try_acquire(Claim::blocking(user, bytes)) {
            return Some(memory);
        }
        let mut memory = std::pin::pin!(pool.acquire(Claim::blocking(user, bytes)));
        loop {
            self.make_room(profile, pool.is_too_full_for(user, bytes));
            if let Ok(memory) = tokio::time::timeout(RETRY_INTERVAL, &mut memory).await {
                return Some(memory);
            }
        }
    }

    /// Unless the pool is full, it is the user's share that lacks room, and other users' workers are left alone.
    fn make_room(&self, wanted: &Profile, is_pool_full: bool) {
        let mut active = self.active.lock();
        let peers = active.iter().filter(|(profile, _)| profile.role == wanted.role);
        let peers = peers.filter(|(profile, _)| is_pool_full || profile.identity.uid == wanted.identity.uid);
        let usage = peers.map(|(profile, worker)| Usage { profile, idle: idle_time(worker), age: worker.age() });
        if let Some(profile) = choose_to_retire(wanted, &usage.collect::<Vec<_>>()).cloned() {
            active.remove(&profile);
        }
    }

    fn spawn(self: &Arc<Self>, profile: &Profile, memory: Option<Permit>) -> Result<Arc<Worker>> {
        let mut links = self.links.lock();
        let worker = Worker::spawn(profile, self, memory);
        let worker = Arc::new(worker.during(|| "cannot start a worker")?);
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&worker.link));
        Ok(worker)
    }

    /// The worker of `shut_out` is not served by `origin`, where the others may have idle connections.
    pub fn make_way_for(&self, shut_out: &Profile, origin: OriginId) {
        for (profile, worker) in self.active.lock().iter() {
            if profile != shut_out && matches!(profile.role, Role::Public | Role::Source) {
                worker.ask_to_make_way(origin);
            }
        }
    }

    pub fn retire_idle(&self) {
        let is_wanted = |worker: &Arc<Worker>| idle_time(worker).is_none_or(|idle| idle < IDLE_LIFETIME);
        self.active.lock().retain(|_, worker| worker.is_alive() && is_wanted(worker));
    }

    pub fn exit_with_workers(&self) -> ! {
        // The lock is kept, so that no new worker starts.
        let all = self.links.lock();
        let links: Vec<Arc<Link>> = all.iter().filter_map(Weak::upgrade).collect();
        links.iter().for_each(|link| link.hang_up());
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while !links.iter().all(|link| link.has_exited()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::process::exit(0)
    }
}

/// For how long only the roster has held `worker`.
fn idle_time(worker: &Arc<Worker>) -> Option<Duration> {
    (Arc::strong_count(worker) == 1).then(|| worker.time_since_last_job())
}

struct Usage<'a> {
    profile: &'a Profile,
    idle: Option<Duration>,
    age: Duration,
}

/// Which of `peers` is to make way for a worker of the same role.
fn choose_to_retire<'a>(wanted: &Profile, peers: &[Usage<'a>]) -> Option<&'a Profile> {
    let idlest = peers.iter().filter(|peer| peer.idle >= Some(RETRY_INTERVAL)).max_by_key(|peer| peer.idle);
    // A user's jobs of other roles may wait for later jobs of the same worker, or take very long.
    let takes_turns = wanted.role == Role::Source;
    let is_own = |peer: &Usage| peer.profile.identity.uid == wanted.identity.uid;
    // Only a user who has no worker at all may end the turn of another user's.
    let has_one = peers.iter().any(is_own);
    let due = peers.iter().filter(|peer| peer.age >= MIN_TURN && (takes_turns && is_own(peer) || !has_one));
    idlest.or_else(|| due.max_by_key(|peer| peer.age)).map(|peer| peer.profile)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::Identity;

    #[test]
    fn idle_workers_go_first_and_then_the_users_own_oldest() {
        let profile = |uid, gid| Profile::new(Role::Source, &Identity::new(uid, gid, Vec::new(), [].into()).into());
        let profiles = [profile(1, 0), profile(1, 1), profile(2, 2)];
        let chosen = |uid, idle: [Option<u64>; 3], age: [u64; 3]| {
            let usage = |index: usize| Usage {
                profile: &profiles[index],
                idle: idle[index].map(Duration::from_secs),
                age: Duration::from_secs(age[index]),
            };
            choose_to_retire(&profile(uid, 9), &[0, 1, 2].map(usage)).map(|profile| profile.identity.gid)
        };
        assert_eq!(chosen(1, [Some(1), None, Some(5)], [9, 99, 9]), Some(2));
        assert_eq!(chosen(1, [Some(0), None, None], [1, 1, 99]), None);
        assert_eq!(chosen(1, [None; 3], [5, 9, 99]), Some(1));
        assert_eq!(chosen(3, [None; 3], [5, 9, 99]), Some(2));
    }
}
