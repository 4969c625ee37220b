//! Making room: idle resources go in the order of their last release.
//!
//! Each reason to evict is a [`Goal`], and [`Evictor::reach`] is the one loop that works towards any of them. Eviction
//! waits for disks and for the kernel, so it never runs on a thread of the runtime.

use std::sync::Arc;

use lru::LruCache;

use super::seat::Subject;
use super::{Cache, Disk, Resource};

/// Whether a later declaration can be given a resource that has been released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Possible,
    Never,
}

/// The resources that nobody holds, by serial, in the order in which they are to go.
pub struct IdleOrder(LruCache<u64, (Arc<Resource>, Reuse)>);

impl Default for IdleOrder {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl IdleOrder {
    /// Puts the resource last in line, or first if it can never be found again.
    pub fn push(&mut self, resource: Arc<Resource>, reuse: Reuse) {
        let serial = resource.record.serial;
        self.0.put(serial, (resource, reuse));
        if reuse == Reuse::Never {
            self.0.demote(&serial);
        }
    }

    pub fn remove(&mut self, serial: u64) -> Option<Arc<Resource>> {
        self.0.pop(&serial).map(|(resource, _)| resource)
    }

    pub fn resources(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.0.iter().rev().map(|(_, (resource, _))| resource)
    }

    fn useless(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.0.iter().rev().map_while(|(_, (resource, reuse))| (*reuse == Reuse::Never).then_some(resource))
    }
}

/// A reason to evict. `spared` is the id of the resource for which room is made.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    /// Nothing is left that can never be found again.
    NothingUseless,
    /// The cache is within `max_resources`.
    Count,
    /// The cache would be within `target_size` with `incoming` more bytes.
    Size {
        incoming: u64,
        spared: &'a str,
    },
    /// So many bytes fit above the floor of the disk.
    FreeBytes {
        disk: &'a Disk,
        bytes: u64,
        spared: &'a str,
    },
    FreeInodes {
        disk: &'a Disk,
        inodes: u64,
    },
}

impl Goal<'_> {
    fn is_met(self, cache: &Cache) -> bool {
        match self {
            Self::NothingUseless => false,
            Self::Count => cache.count() <= cache.config.max_resources,
            Self::Size { incoming, .. } => cache.bytes().saturating_add(incoming) <= cache.config.target_size.0,
            Self::FreeBytes { disk, bytes, .. } => disk.headroom() >= bytes.into(),
            Self::FreeInodes { disk, inodes } => disk.inodes().is_none_or(|found| found.free >= inodes),
        }
    }

    /// A goal of the whole cache leaves a stalled disk alone, since it can be reached on the others.
    fn is_helped_by(self, resource: &Resource) -> bool {
        let (id, place) = (&resource.record.id, resource.account.disk());
        match self {
            Self::NothingUseless | Self::Count => !place.is_stalled(),
            Self::Size { spared, .. } => id != spared && !place.is_stalled(),
            Self::FreeBytes { disk, spared, .. } => {
                id != spared && resource.account.bytes() > 0 && place.shares_space_with(disk)
            }
            Self::FreeInodes { disk, .. } => place.shares_space_with(disk),
        }
    }
}

pub(super) struct Evictor<'a>(pub &'a Cache);

impl Evictor<'_> {
    /// Evicts until `goal` is met, or no idle resource would help.
    pub fn reach(&self, goal: Goal<'_>) {
        // A fetch must not fail for want of the room that a dead node has held.
        if matches!(goal, Goal::FreeBytes { .. } | Goal::FreeInodes { .. }) && !goal.is_met(self.0) {
            self.0.look_at_peers_holds();
        }
        // Each search passes the same resources that do not help, so each takes twice as many as the last.
        let mut batch = 1usize;
        while !goal.is_met(self.0) {
            let candidates = self.candidates(goal, batch);
            if candidates.is_empty() {
                return;
            }
            for resource in candidates.iter().take_while(|_| !goal.is_met(self.0)) {
                if goal.is_helped_by(resource) {
                    self.evict(resource);
                }
            }
            batch = batch.saturating_mul(2);
        }
    }

    fn candidates(&self, goal: Goal<'_>, limit: usize) -> Vec<Arc<Resource>> {
        let helps = |resource: &&Arc<Resource>| goal.is_helped_by(resource);
        self.0.catalog.with_idle(|idle| match goal {
            Goal::NothingUseless => idle.useless().filter(helps).take(limit).cloned().collect(),
            _ => idle.resources().filter(helps).take(limit).cloned().collect(),
        })
    }

    /// Deletes a resource. Returns false if it is gone, or held by this node or another.
    pub fn evict(&self, resource: &Resource) -> bool {
        let disk = resource.account.disk();
        if resource.account.holders() > 0 {
            return false;
        }
        let Some(seized) = disk.seize(Subject::Resource(resource.record.serial)) else {
            self.0.catalog.set_held_elsewhere(resource.record.serial, true);
            return false;
        };
        let Some(resource) = self.0.catalog.withdraw(resource.record.serial) else { return false };
        tracing::debug!(id = resource.record.id, bytes = resource.account.bytes(), "evicting");
        self.0.metrics.evicted(resource.account.bytes());
        let was_recorded = resource.close();
        drop(seized);
        if was_recorded {
            disk.announce(&resource.record.id);
        }
        self.0.catalog.forget(resource.record.serial);
        self.0.prune(&resource);
        true
    }

    /// Brings the cache within its limits, as far as idle resources allow.
    pub fn trim(&self) {
        self.0.disks.await_background();
        for goal in [Goal::NothingUseless, Goal::Count, Goal::Size { incoming: 0, spared: "" }] {
            self.reach(goal);
        }
        for disk in self.0.disks.answering() {
            self.reach(Goal::FreeBytes { disk, bytes: 0, spared: "" });
        }
    }

    /// Makes room for `bytes` more of the resource `spared`, with `spare` left over on the disk.
    pub fn make_room(&self, disk: &Disk, bytes: u64, spare: u64, spared: &str) {
        self.0.disks.await_background();
        self.reach(Goal::Size { incoming: bytes, spared });
        self.reach(Goal::FreeBytes { disk, bytes: bytes.saturating_add(spare), spared });
    }

    /// Whether something should go before the cache grows by `incoming` bytes. This does not block.
    pub fn must_shrink_for(&self, incoming: u64, spared: &str) -> bool {
        let goal = Goal::Size { incoming, spared };
        !goal.is_met(self.0) && !self.candidates(goal, 1).is_empty()
    }

    /// Whether `disk` has anything left to evict, or an eviction that is under way will still make room on it.
    pub fn could_free(&self, disk: &Disk, spared: &str) -> bool {
        !self.candidates(Goal::FreeBytes { disk, bytes: 0, spared }, 1).is_empty()
            || self.0.catalog.any_leaving(|resource| resource.account.disk().shares_space_with(disk))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::fixture::Fixture;

    #[tokio::test]
    async fn the_longest_released_go_first_and_held_ones_never() {
        let fixture = Fixture::new(2, "max_resources = 3");
        let [_held, b, c, d, e] = ["a", "b", "c", "d", "e"].map(|id| fixture.add(id, 0));
        let again = d.resource.clone();
        drop((d, c, e, b));
        drop(fixture.hold(&again));
        fixture.trim();
        assert_eq!(fixture.ids(), "a b d");
    }

    #[tokio::test]
    async fn making_room_stops_at_the_target_and_spares_the_resource_that_asks() {
        let fixture = Fixture::new(1, "target_size = '1MiB'");
        drop(["a", "b", "c", "d"].map(|id| fixture.add(id, 200 << 10)));
        fixture.settle();
        let evictor = fixture.cache.evictor();
        assert!(!evictor.must_shrink_for(100 << 10, "a") && evictor.must_shrink_for(500 << 10, "a"));
        evictor.make_room(&fixture.cache.disks[0], 500 << 10, 0, "a");
        assert_eq!(fixture.ids(), "a d");
    }

    #[tokio::test]
    async fn a_goal_that_cannot_be_met_takes_only_what_helps() {
        let fixture = Fixture::new(1, "");
        drop([("a", 9), ("empty", 0), ("b", 9), ("c", 9)].map(|(id, bytes)| fixture.add(id, bytes << 10)));
        let (evictor, disk) = (fixture.cache.evictor(), &fixture.cache.disks[0]);
        assert!(evictor.could_free(disk, "c"));
        evictor.reach(Goal::FreeBytes { disk, bytes: u64::MAX, spared: "c" });
        assert_eq!(fixture.ids(), "empty c");
        assert!(!evictor.could_free(disk, "c"));
    }
}
