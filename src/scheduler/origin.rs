//! One origin's link, and how its users share it.
//!
//! What is known of a link comes from workers, and a user's own worker may lie. So each [`Witness`] has a [`View`] of
//! its own, which decides only the requests that the same witness will make.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::backlog::{Place, Urgency};
use super::link::{Link, Traffic};
use super::throttle::Throttle;
use super::{FileId, Priority, Witness};

/// An origin that has answered this recently is taken to be up.
const RECENT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Origin {
    views: BTreeMap<Witness, View>,
    pub users: BTreeMap<u32, Share>,
}

/// The link as one witness has measured it, with that witness's requests.
#[derive(Default)]
pub struct View {
    pub link: Link,
    /// How many of the requests that are timed are past their headers.
    pub sending: usize,
    /// For each priority, the load of the requests that are at least that urgent.
    loads: [u64; 3],
}

impl View {
    pub fn traffic(&self) -> Traffic {
        Traffic { load: self.loads[Priority::Fill as usize], sending: self.sending }
    }
}

/// What one user has running and waiting at an origin.
#[derive(Default)]
pub struct Share {
    /// Each file that has something to fetch, by the place of its most urgent demand.
    pub queue: BTreeSet<(Place, FileId, Witness)>,
    pub load: u64,
    pub connections: usize,
    /// Those of `connections` that have failed, and wait to be tried again.
    pub failing: usize,
    pub throttle: Option<Throttle>,
    pub last_progress: Option<Instant>,
}

impl Share {
    pub fn is_up(&self, now: Instant) -> bool {
        self.last_progress.is_some_and(|time| now.saturating_duration_since(time) < RECENT)
    }

    pub fn is_active(&self) -> bool {
        self.connections > 0 || !self.queue.is_empty()
    }
}

/// A user's most urgent demand, which may be served now. The least sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub urgency: Urgency,
    load: u64,
    pub place: Place,
    pub user: u32,
    pub file: FileId,
}

impl Origin {
    pub fn view(&mut self, witness: Witness) -> &mut View {
        self.views.entry(witness).or_default()
    }

    pub fn link(&self, witness: Witness) -> Option<&Link> {
        self.views.get(&witness).map(|view| &view.link)
    }

    /// One of `user`'s requests has changed its load from `before` to `after`.
    pub fn change_load(&mut self, user: u32, witness: Witness, priority: Priority, before: u64, after: u64) {
        let change = |load: &mut u64| *load = *load + after - before;
        self.view(witness).loads[priority as usize..].iter_mut().for_each(change);
        change(&mut self.users.entry(user).or_default().load);
    }

    /// The demand to serve next, if there is room for it. Only a blocked reader may exceed `user_limit` connections.
    ///
    /// Work that a task waits for does not see the load of other work, and predictions get half of the link whatever
    /// the fill does. A user who has less than an equal part of the link does not see the others' load at all, so
    /// nobody's stalled or endless requests can shut another out.
    pub fn candidate(&mut self, user_limit: usize, now: Instant) -> Option<Candidate> {
        let active_users = self.users.values().filter(|share| share.is_active()).count().max(1) as u64;
        let candidate = |(user, share): (&u32, &mut Share)| {
            let (place, file, witness) = *share.queue.first()?;
            let view = self.views.entry(witness).or_default();
            let (capacity, [blocking, predicted, all]) = (view.link.capacity(), view.loads);
            let equal_part = capacity / active_users;
            share.throttle.take_if(|throttle| throttle.limit(now) > 2 * user_limit);
            // A request that waits to try again has no connection open, and one file's trouble must not block a task.
            let open = share.connections - if place.urgency == Urgency::Unserved { share.failing } else { 0 };
            if share.throttle.as_mut().is_some_and(|throttle| open >= throttle.limit(now)) {
                return None;
            }
            let has_room =
                |load: u64| share.connections < user_limit && (load < capacity || share.load < equal_part.max(1));
            let is_admitted = match place.urgency {
                Urgency::Unserved => true,
                Urgency::Served(Priority::Blocking) => has_room(blocking),
                Urgency::Served(Priority::Predicted) => has_room(all.min(2 * predicted)),
                Urgency::Served(Priority::Fill) => has_room(all),
            };
            is_admitted.then_some(Candidate { urgency: place.urgency, load: share.load, place, user: *user, file })
        };
        self.users.iter_mut().filter_map(candidate).min()
    }

    /// When a limit that keeps a demand waiting next changes.
    pub fn wake_at(&self) -> Option<Instant> {
        let waiting = self.users.values().filter(|share| !share.queue.is_empty());
        waiting.filter_map(|share| Some(share.throttle.as_ref()?.next_change())).min()
    }
}
