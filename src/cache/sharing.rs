//! Keeping the catalog true while other nodes make, hold and evict resources in the same directories.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::account::Account;
use super::seat::{Pin, Subject};
use super::{Cache, Disk, Record, Resource, record};
use crate::error::Result;
use crate::store::{Claim, Condition};

impl Cache {
    /// Waits until nobody else is making the resource with this key, here or on another node.
    pub(super) async fn take_turn(&self, key: &str) -> (OwnedMutexGuard<()>, Option<Claim>) {
        let own = self.turns.take(key).await;
        match self.disks.answering().find_map(|disk| disk.peers.clone()) {
            // Without the turn there may be a second copy, which is better than none.
            Some(peers) => (own, peers.take_turn(key).await.ok()),
            None => (own, None),
        }
    }

    /// Returns `None` if another node has evicted the resource.
    pub(super) fn keep_from_peers(&self, resource: &Resource) -> Option<Pin> {
        let (disk, Record { id, serial, .. }) = (resource.account.disk(), &resource.record);
        let pin = Pin::new(&disk, Subject::Resource(*serial))?;
        if disk.seat.is_some() && resource.account.holders() == 0 {
            if !resource.has_record() {
                return None;
            }
            let (id, serial) = (id.clone(), *serial);
            disk.in_background(move |disk| disk.announce_hold(&id, serial));
        }
        Some(pin)
    }

    /// Call it once the containers have their holds back.
    pub fn release_inherited_holds(&self) -> Result<()> {
        self.disks.iter().flat_map(|disk| &disk.seat).try_for_each(|seat| seat.release_inherited())
    }

    /// As [`Self::read_news`], without blocking the calling thread.
    pub(super) async fn await_news(self: &Arc<Self>) -> Result<()> {
        let cache = self.clone();
        if self.disks.iter().any(|disk| disk.seat.is_some()) {
            tokio::task::spawn_blocking(move || cache.read_news()).await?;
        }
        Ok(())
    }

    /// Takes in what other nodes have done so far. This waits for the disks.
    pub fn read_news(self: &Arc<Self>) {
        for (disk, seat) in self.disks.answering().filter_map(|disk| Some((disk, disk.seat.as_ref()?))) {
            let mut unread = seat.bulletin.unread();
            let mut ids = std::mem::take(&mut unread.ids);
            if unread.has_gap {
                ids.extend(self.changed_unannounced(disk));
            }
            let mut seen = HashSet::new();
            let latest: Vec<&String> = ids.iter().rev().filter(|id| seen.insert(*id)).collect();
            let gone: Vec<_> = latest.into_iter().rev().filter_map(|id| self.look_again(disk, id)).collect();
            seat.take_reports_of_rot(|id, offset| match (self.by_id(id), offset) {
                (Some(resource), Some(offset)) => self.take_report_of_wrong_file(&resource, offset),
                (Some(resource), None) => self.settle_condition(&resource, Condition::Rotten),
                (None, _) => {}
            });
            // Evicting waits for the kernel, which no new container should have to.
            drop(unread);
            gone.iter().for_each(|resource| _ = self.evict(resource));
        }
    }

    /// The ids that are on the disk or in the catalog, but not in both.
    fn changed_unannounced(&self, disk: &Arc<Disk>) -> Vec<String> {
        let names = std::fs::read_dir(disk.resources()).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let stored: HashSet<_> =
            names.filter_map(|name| Some(name.to_str()?.strip_suffix(".json")?.to_owned())).collect();
        let known: HashSet<_> = self.resources_on(disk).map(|resource| resource.record.id.clone()).collect();
        stored.symmetric_difference(&known).cloned().collect()
    }

    /// Brings one resource up to date. Returns it if it has been evicted.
    fn look_again(self: &Arc<Self>, disk: &Arc<Disk>, id: &str) -> Option<Arc<Resource>> {
        let resource = match self.by_id(id) {
            Some(known) if !known.has_record() => return Some(known),
            Some(known) => known,
            None => self.add_found(disk, id)?,
        };
        resource.follow_peers();
        self.catalog.set_held_elsewhere(resource.record.serial, disk.is_held_by_peer(resource.record.serial));
        None
    }

    fn add_found(self: &Arc<Self>, disk: &Arc<Disk>, id: &str) -> Option<Arc<Resource>> {
        // A resource that this node is still making is not in the catalog either.
        let record =
            record::load(disk, id, 0).ok().flatten().filter(|it| !disk.is_pinned_here(it.record.serial))?.record;
        let account = Account::new(self, disk.clone(), &record, 0);
        let resource = Arc::new(Resource::new(record, account));
        if !self.catalog.insert_found(resource.clone()) {
            return None;
        }
        self.observer.get().iter().for_each(|observer| observer.added(&resource));
        Some(resource)
    }

    /// Catches up on what is never announced: how far other nodes have come with what they hold, and their deaths.
    pub fn look_at_peers_holds(&self) {
        for resource in self.catalog.held_elsewhere().iter().filter(|it| !it.account.disk().is_stalled()) {
            resource.follow_peers();
            if !resource.account.disk().is_held_by_peer(resource.record.serial) {
                self.catalog.set_held_elsewhere(resource.record.serial, false);
                if !resource.has_record() {
                    self.evict(resource);
                }
            }
        }
    }
}

impl Resource {
    pub fn is_held_anywhere(&self) -> bool {
        self.account.holders() > 0 || self.account.disk().is_held_by_peer(self.record.serial)
    }

    fn has_record(&self) -> bool {
        self.account.disk().resource_file(&self.record.id, "json").try_exists().unwrap_or(true)
    }

    /// Takes in what other nodes have written of it. This waits for the disk.
    pub(super) fn follow_peers(&self) {
        if self.account.disk().seat.is_some() {
            self.loaded().iter().flat_map(|content| content.cache_files()).for_each(|file| _ = file.follow());
            self.account.quota.measure();
        }
    }
}
