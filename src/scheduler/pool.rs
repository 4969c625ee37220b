//! Shares out something divisible, such as processors or bytes of memory, by priority and fairly among users.
//!
//! [`Allotment`] holds the rules and does no I/O. [`Pool`] wraps it for async callers. The rules are:
//!
//! - The most urgent claim goes first. Among equals, the user who holds least goes first, and then the oldest claim. A
//!   claim counts as no older than its user's latest grant, so users take turns however many claims each has queued.
//! - Speculative claims, which are all but [`Priority::Blocking`], have a lower limit of their own. The rest is kept for
//!   blocking claims, since nothing that is granted can be taken back.
//! - A user's *share* is three quarters of what the others leave. So one user alone can use most of the pool, and the
//!   next still finds room. A user who holds nothing may take whatever is free.
//! - A claim that could never fit counts as a whole share. Two such claims therefore never run together, and one that
//!   stalls still leaves room for other users.
//! - While a claim waits for room, only blocking claims of users who hold nothing may pass it. A stream of small claims
//!   then cannot starve a large one, and a large one cannot stop everybody.
//! - A pool may have a *reserve*, which only blocking claims of users who hold nothing can take. Shares alone would be
//!   used up by a few users. No pool is ever overdrawn, so it is for the holders to see that one
//!   [keeps somebody out](Pool::keeps_somebody_out), and to make way.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Priority;

/// Blocking jobs may outnumber the processors, so that a short one need not wait for long ones to end.
const BLOCKING_JOBS_PER_PROCESSOR: u64 = 2;
const MIN_BLOCKING_JOBS: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub total: u64,
    /// How much of the total may go to speculative claims.
    pub speculative: u64,
    /// How much of the total is kept for users who hold nothing.
    pub reserve: u64,
}

impl Limits {
    /// For jobs that each claim one of `count` processors.
    pub fn of_processors(count: u64) -> Self {
        Self {
            total: count + MIN_BLOCKING_JOBS.max(BLOCKING_JOBS_PER_PROCESSOR * count),
            speculative: count,
            reserve: 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub user: u32,
    pub priority: Priority,
    pub amount: u64,
}

impl Claim {
    pub fn new(user: u32, priority: Priority, amount: u64) -> Self {
        Self { user, priority, amount }
    }

    pub fn blocking(user: u32, amount: u64) -> Self {
        Self::new(user, Priority::Blocking, amount)
    }

    fn is_speculative(&self) -> bool {
        self.priority != Priority::Blocking
    }
}

/// Names one claim. An older claim has a lower ticket.
type Ticket = u64;

#[derive(Clone, Copy, Default)]
struct Held {
    total: u64,
    speculative: u64,
}

#[derive(Default)]
struct User {
    held: Held,
    /// The time of the user's latest grant, on the clock that tickets are.
    last_grant: Ticket,
    waiting: BTreeMap<(Priority, Ticket), Claim>,
}

/// Who holds how much, and who waits.
struct Allotment {
    limits: Limits,
    held: Held,
    users: HashMap<u32, User>,
    /// Every claim that waits or is granted.
    claims: HashMap<Ticket, Claim>,
    next_ticket: Ticket,
}

fn share_of(amount: u64) -> u64 {
    (amount - amount.div_ceil(4)).max(1)
}

impl Allotment {
    fn new(limits: Limits) -> Self {
        let total = limits.total.max(1);
        let limits = Limits { total, speculative: limits.speculative.clamp(1, total), ..limits };
        Self { limits, held: Held::default(), users: HashMap::new(), claims: HashMap::new(), next_ticket: 0 }
    }

    /// Queues `claim`. It is granted by a later call of [`Self::grant_next`].
    fn request(&mut self, mut claim: Claim) -> Ticket {
        let limit = if claim.is_speculative() { self.limits.speculative } else { self.limits.total };
        claim.amount = claim.amount.min(limit).min(share_of(self.limits.total));
        self.next_ticket += 1;
        self.claims.insert(self.next_ticket, claim);
        self.users.entry(claim.user).or_default().waiting.insert((claim.priority, self.next_ticket), claim);
        self.next_ticket
    }

    /// Grants the claim whose turn it is, if one can be granted.
    fn grant_next(&mut self) -> Option<Ticket> {
        let first_of = |user: &User| {
            let (&(_, ticket), &claim) = user.waiting.first_key_value()?;
            let since = ticket.max(user.last_grant);
            self.is_within_share(&claim, user.held).then_some((claim, user.held.total, since, ticket))
        };
        let mut candidates: Vec<_> = self.users.values().filter_map(first_of).collect();
        candidates.sort_unstable_by_key(|&(claim, held, since, _)| (claim.priority, held, since));
        let (_, &(claim, .., ticket)) = candidates.iter().enumerate().find(|(position, (claim, held, ..))| {
            let may_pass = *held == 0 && !claim.is_speculative();
            self.has_room_for(claim, may_pass) && (*position == 0 || may_pass)
        })?;
        let user = self.users.get_mut(&claim.user)?;
        user.waiting.remove(&(claim.priority, ticket));
        self.next_ticket += 1;
        user.last_grant = self.next_ticket;
        for held in [&mut user.held, &mut self.held] {
            held.total += claim.amount;
            held.speculative += if claim.is_speculative() { claim.amount } else { 0 };
        }
        Some(ticket)
    }

    fn is_within_share(&self, claim: &Claim, held: Held) -> bool {
        // A user's own speculation must not use up the share that their blocked readers need.
        let own = if claim.is_speculative() { held.total } else { held.total - held.speculative };
        let left_by_others = self.limits.total.saturating_sub(self.held.total - own);
        held.total == 0 || own + claim.amount <= share_of(left_by_others)
    }

    fn has_room_for(&self, claim: &Claim, may_use_reserve: bool) -> bool {
        self.held.total + claim.amount + if may_use_reserve { 0 } else { self.limits.reserve } <= self.limits.total
            && (!claim.is_speculative() || self.held.speculative + claim.amount <= self.limits.speculative)
    }

    /// Gives back what a granted claim holds beyond `amount`.
    fn shrink(&mut self, ticket: Ticket, amount: u64) {
        let Some(claim) = self.claims.get_mut(&ticket) else { return };
        let Some(user) = self.users.get_mut(&claim.user) else { return };
        let freed = claim.amount.saturating_sub(amount);
        claim.amount -= freed;
        for held in [&mut user.held, &mut self.held] {
            held.total -= freed;
            held.speculative -= if claim.is_speculative() { freed } else { 0 };
        }
    }

    /// Ends a claim, whether it waits or is granted.
    fn release(&mut self, ticket: Ticket) {
        let Some(&Claim { user, priority, .. }) = self.claims.get(&ticket) else { return };
        if self.users.get_mut(&user).and_then(|user| user.waiting.remove(&(priority, ticket))).is_none() {
            self.shrink(ticket, 0);
        }
        self.claims.remove(&ticket);
        if self.users.get(&user).is_some_and(|user| user.held.total == 0 && user.waiting.is_empty()) {
            self.users.remove(&user);
        }
    }
}

/// An [`Allotment`] that tasks can wait on.
pub struct Pool(Arc<Mutex<Waiters>>);

struct Waiters {
    allotment: Allotment,
    wakers: HashMap<Ticket, oneshot::Sender<()>>,
}

/// A part of a pool. It is given back when this is dropped.
pub struct Permit {
    pool: Arc<Mutex<Waiters>>,
    ticket: Ticket,
}

impl Waiters {
    fn wake_granted(&mut self) {
        while let Some(ticket) = self.allotment.grant_next() {
            if let Some(waker) = self.wakers.remove(&ticket) {
                let _ = waker.send(());
            }
        }
    }
}

impl Pool {
    pub fn new(limits: Limits) -> Self {
        Self(Arc::new(Mutex::new(Waiters { allotment: Allotment::new(limits), wakers: HashMap::new() })))
    }

    /// Waits until `claim` is granted. Dropping the future withdraws the claim.
    pub async fn acquire(&self, claim: Claim) -> Permit {
        let (permit, granted) = self.request(claim);
        // The sender lives until the claim is granted or the permit is dropped, so this cannot fail.
        let _ = granted.await;
        permit
    }

    pub fn try_acquire(&self, claim: Claim) -> Option<Permit> {
        let (permit, mut granted) = self.request(claim);
        granted.try_recv().is_ok().then_some(permit)
    }

    pub fn in_use(&self) -> u64 {
        self.0.lock().allotment.held.total
    }

    /// The most that one user can hold, if nobody else holds anything.
    pub fn largest_share(&self) -> u64 {
        share_of(self.0.lock().allotment.limits.total)
    }

    pub fn has_waiters(&self) -> bool {
        !self.0.lock().wakers.is_empty()
    }

    /// Whether a blocking claim of a user who holds nothing is waiting.
    pub fn keeps_somebody_out(&self) -> bool {
        let is_blocked = |user: &User| user.waiting.values().next().is_some_and(|claim| !claim.is_speculative());
        self.0.lock().allotment.users.values().any(|user| user.held.total == 0 && is_blocked(user))
    }

    /// Whether a blocking claim would lack room even if it were within its user's share.
    pub fn is_too_full_for(&self, user: u32, amount: u64) -> bool {
        let allotment = &self.0.lock().allotment;
        let holds_nothing = allotment.users.get(&user).is_none_or(|user| user.held.total == 0);
        !allotment.has_room_for(&Claim::blocking(user, amount), holds_nothing)
    }

    pub fn free(&self) -> u64 {
        let allotment = &self.0.lock().allotment;
        allotment.limits.total.saturating_sub(allotment.held.total)
    }

    fn request(&self, claim: Claim) -> (Permit, oneshot::Receiver<()>) {
        let (waker, granted) = oneshot::channel();
        let mut waiters = self.0.lock();
        let ticket = waiters.allotment.request(claim);
        waiters.wakers.insert(ticket, waker);
        waiters.wake_granted();
        (Permit { pool: self.0.clone(), ticket }, granted)
    }
}

impl Permit {
    /// Gives back what it holds beyond `amount`.
    pub fn shrink_to(&self, amount: u64) {
        let mut waiters = self.pool.lock();
        waiters.allotment.shrink(self.ticket, amount);
        waiters.wake_granted();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut waiters = self.pool.lock();
        waiters.wakers.remove(&self.ticket);
        waiters.allotment.release(self.ticket);
        waiters.wake_granted();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// An allotment under random use, with the test's own record of what it has granted.
    struct Trial {
        random: fastrand::Rng,
        allotment: Allotment,
        waiting: Vec<Ticket>,
        granted: Vec<Ticket>,
    }

    impl Trial {
        fn new(seed: u64) -> Self {
            let mut random = fastrand::Rng::with_seed(seed);
            let total = random.u64(8..200);
            let allotment =
                Allotment::new(Limits { total, speculative: random.u64(1..=total / 2), reserve: total / 8 });
            Self { random, allotment, waiting: Vec::new(), granted: Vec::new() }
        }

        fn step(&mut self) {
            match self.random.u8(..10) {
                0 if !self.waiting.is_empty() => {
                    self.allotment.release(self.waiting.swap_remove(self.random.usize(..self.waiting.len())));
                }
                1 if !self.granted.is_empty() => {
                    self.allotment.shrink(self.granted[self.random.usize(..self.granted.len())], self.random.u64(..4));
                }
                2..6 if !self.granted.is_empty() => {
                    self.allotment.release(self.granted.swap_remove(self.random.usize(..self.granted.len())));
                }
                _ => {
                    let priority = [Priority::Blocking, Priority::Predicted, Priority::Fill][self.random.usize(..3)];
                    let amount = if self.random.u8(..20) == 0 { self.random.u64(1..) } else { self.random.u64(1..8) };
                    let claim = Claim::new(self.random.u32(..4), priority, amount);
                    self.waiting.push(self.allotment.request(claim));
                }
            }
            self.grant();
        }

        fn grant(&mut self) {
            while let Some(ticket) = self.allotment.grant_next() {
                assert!(self.waiting.contains(&ticket));
                self.waiting.retain(|other| *other != ticket);
                self.granted.push(ticket);
            }
        }

        fn held(&self, counts: impl Fn(&Claim) -> bool) -> u64 {
            let claims = self.granted.iter().map(|ticket| self.allotment.claims[ticket]);
            claims.filter(counts).map(|claim| claim.amount).sum()
        }
    }

    /// Calls `check` after each step of many random trials, and returns them.
    fn trials(mut check: impl FnMut(&mut Trial, u64)) -> Vec<Trial> {
        let run = |seed| {
            let mut trial = Trial::new(seed);
            for _ in 0..200 {
                trial.step();
                check(&mut trial, seed);
            }
            trial
        };
        (0..100).map(run).collect()
    }

    #[test]
    fn no_limit_is_passed_and_no_user_takes_all() {
        trials(|trial, seed| {
            let Limits { total, speculative, .. } = trial.allotment.limits;
            assert!(trial.held(|_| true) <= total && trial.held(Claim::is_speculative) <= speculative, "seed {seed}");
            assert_eq!(trial.held(|_| true), trial.allotment.held.total, "seed {seed}");
            assert!((0..4).all(|user| trial.held(|claim| claim.user == user) < total), "seed {seed}");
        });
    }

    #[test]
    fn a_blocking_claim_never_waits_behind_speculative_ones() {
        let mut checks = 0;
        trials(|trial, seed| {
            let Limits { total, speculative, reserve } = trial.allotment.limits;
            if trial.allotment.claims.values().all(Claim::is_speculative) {
                let ticket = trial
                    .allotment
                    .request(Claim::blocking(0, share_of(total - speculative).min(total - speculative - reserve)));
                assert_eq!(trial.allotment.grant_next(), Some(ticket), "seed {seed}");
                trial.allotment.release(ticket);
                checks += 1;
            }
        });
        assert!(checks > 1000);
    }

    #[test]
    fn every_claim_is_granted_in_the_end_however_large() {
        for (seed, mut trial) in trials(|_, _| ()).into_iter().enumerate() {
            while let Some(ticket) = trial.granted.pop() {
                trial.allotment.release(ticket);
                trial.grant();
            }
            assert!(trial.waiting.is_empty() && trial.allotment.users.is_empty(), "seed {seed}");
        }
    }

    #[test]
    fn a_claim_larger_than_the_pool_runs_without_its_like_and_stops_nobody() {
        let pool = Pool::new(Limits { total: 100, speculative: 50, reserve: 0 });
        let first = pool.try_acquire(Claim::blocking(1, 1000)).unwrap();
        assert!(pool.try_acquire(Claim::blocking(1, 1)).is_none());
        let mut second = Box::pin(pool.acquire(Claim::blocking(2, 1000)));
        assert!((&mut second).now_or_never().is_none());
        let small = pool.try_acquire(Claim::blocking(3, 5));
        assert!(small.is_some() && pool.try_acquire(Claim::blocking(3, 5)).is_none());
        drop(first);
        assert!(second.now_or_never().is_some());
    }

    #[test]
    fn the_reserve_is_for_users_who_hold_nothing_and_a_full_pool_says_that_it_keeps_one_out() {
        let pool = Pool::new(Limits { total: 80, speculative: 40, reserve: 10 });
        let take_all = |user| std::iter::from_fn(|| pool.try_acquire(Claim::blocking(user, 1))).collect::<Vec<_>>();
        let mut held: Vec<Vec<Permit>> = (0..12).map(take_all).collect();
        assert_eq!(held.iter().map(Vec::len).collect::<Vec<_>>(), [60, 10, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]);
        let [mut more, mut first] = [11, 12].map(|user| Box::pin(pool.acquire(Claim::blocking(user, 1))));
        assert!((&mut more).now_or_never().is_none() && !pool.keeps_somebody_out());
        assert!((&mut first).now_or_never().is_none() && pool.keeps_somebody_out());
        held[0].pop();
        assert!(!pool.keeps_somebody_out() && first.now_or_never().is_some());
    }

    #[test]
    fn the_user_who_holds_least_goes_first_and_a_dropped_wait_holds_nothing() {
        let pool = Pool::new(Limits { total: 100, speculative: 4, reserve: 0 });
        let claim = |user| Claim::new(user, Priority::Fill, 1);
        let mut held: Vec<Permit> = std::iter::from_fn(|| pool.try_acquire(claim(1))).collect();
        let mut waits = [1, 2].map(|user| Box::pin(pool.acquire(claim(user))));
        assert!(held.len() == 4 && waits.iter_mut().all(|wait| wait.now_or_never().is_none()));
        held.pop();
        assert!((&mut waits[0]).now_or_never().is_none());
        assert!((&mut waits[1]).now_or_never().is_some());
        // The first wait has been granted by now, but has not seen it.
        drop((waits, held));
        assert_eq!(pool.in_use(), 0);
    }
}
