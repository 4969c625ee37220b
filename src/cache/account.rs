//! What the transfer layer is given of a resource: its holders, its disk quota, and a way to report back.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;

use super::holders::{Holder, HolderId, Holders};
use super::ledger::over_share;
use super::quota::Quota;
use super::siblings::Siblings;
use super::{Cache, Disk, Record};
use crate::error::{Cause, Fault, Result};
use crate::resource::Visibility;
use crate::transfer::{FetchContext, Measurement};
use crate::worker::Access;

/// How often a reservation that waits for a stalled disk looks at it again.
const STALL_POLL: Duration = Duration::from_millis(100);

pub struct Account {
    pub(super) cache: Weak<Cache>,
    visibility: Visibility,
    pub holders: Holders,
    pub quota: Arc<Quota>,
}

impl Account {
    pub fn new(cache: &Arc<Cache>, disk: Arc<Disk>, record: &Record, used: u64) -> Arc<Self> {
        Arc::new(Self {
            cache: Arc::downgrade(cache),
            visibility: record.namespace.visibility(),
            holders: Holders::new(cache.readers.of(record).cloned(), (record.uid, record.gid)),
            quota: Quota::new(cache.ledger.clone(), disk, record, used),
        })
    }

    /// Adds a holder, for whose user the resource then counts.
    pub(super) fn add_holder(&self, holder: Holder) -> HolderId {
        self.quota.charge(holder.access.identity.uid);
        self.holders.add(holder)
    }

    pub(super) fn remove_holder(&self, id: HolderId) {
        if let Some(holder) = self.holders.remove(id) {
            self.quota.discharge(holder.access.identity.uid);
        }
    }

    pub fn disk(&self) -> Arc<Disk> {
        self.quota.disk()
    }

    pub fn bytes(&self) -> u64 {
        self.quota.bytes()
    }

    pub fn holders(&self) -> usize {
        self.holders.count()
    }

    pub(super) fn set_siblings(&self, id: HolderId, siblings: &Arc<Siblings>) {
        self.holders.set_siblings(id, siblings);
    }

    pub(super) fn take_siblings(&self) -> Vec<Arc<Siblings>> {
        self.holders.take_siblings()
    }

    pub(super) fn move_to(&self, disk: Arc<Disk>) {
        self.quota.move_to(disk);
    }

    pub(super) fn close(&self) {
        self.quota.close();
    }

    /// Evicts until `bytes` can be reserved with `spare` left over, or there is no hope of that.
    async fn evict_and_reserve(&self, cache: &Arc<Cache>, disk: Arc<Disk>, bytes: u64, spare: u64) -> Result<()> {
        // A member can claim any size, and nothing should be evicted for one that could never fit.
        let mut left = disk.recent_headroom() + i128::from(cache.bytes()) - i128::from(bytes);
        // Another fetch may take the room that was made, or be making it right now.
        let (mut may_try, mut is_hopeful) = (left >= 0, true);
        while may_try {
            // Evicting from a stalled disk would leave a thread hanging for each fetch.
            while disk.is_stalled() {
                tokio::time::sleep(STALL_POLL).await;
            }
            // This is not done on the disk's threads, since it waits for the kernel, whose requests may need those.
            let (shared, target, id) = (cache.clone(), disk.clone(), self.quota.id.clone());
            tokio::task::spawn_blocking(move || shared.evictor().make_room(&target, bytes, spare, &id)).await?;
            match self.quota.try_reserve(bytes, spare) {
                Ok(()) => return Ok(()),
                Err(found) => left = found,
            }
            may_try = std::mem::replace(&mut is_hopeful, cache.evictor().could_free(&disk, &self.quota.id));
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let threads = disk.threads.clone();
        threads.read(move || Err(if left < 0 { disk.full(bytes) } else { over_share(&disk, bytes, spare) })).await
    }
}

#[async_trait]
impl FetchContext for Account {
    fn accesses(&self) -> Vec<Access> {
        self.holders.accesses()
    }

    fn any_access(&self) -> Access {
        self.holders.any_access()
    }

    fn users(&self) -> Vec<u32> {
        let users = self.quota.users();
        if users.is_empty() { vec![self.holders.first_uid()] } else { users }
    }

    fn is_held(&self) -> bool {
        self.holders.count() > 0
    }

    fn wants_all(&self) -> bool {
        self.holders.wants_all()
    }

    fn wants_opened(&self) -> bool {
        self.holders.wants_opened()
    }

    async fn reserve(&self, bytes: u64) -> Result<()> {
        let cache = self.cache.upgrade().ok_or_else(|| Cause::Other.fault("the node is stopping"))?;
        let disk = self.quota.disk();
        let spare = cache.ledger.spare_bytes(&disk, &self.users(), bytes);
        if !cache.evictor().must_shrink_for(bytes, &self.quota.id) && self.quota.try_reserve(bytes, spare).is_ok() {
            return Ok(());
        }
        self.evict_and_reserve(&cache, disk, bytes, spare).await
    }

    fn unreserve(&self, bytes: u64) {
        self.quota.unreserve(bytes);
    }

    fn in_background(&self, job: Box<dyn FnOnce() + Send>) {
        self.disk().in_background(|_| job());
    }

    fn measure(&self, measurement: Measurement) {
        if let Some(cache) = self.cache.upgrade() {
            cache.metrics.measure(self.visibility, measurement);
        }
    }

    fn report_wrong(&self, place: Range<u64>) {
        let (disk, id) = (self.disk(), &self.quota.id);
        super::stated::mark_wrong(&disk, id, &place);
        disk.seat.iter().for_each(|seat| seat.report_rot(id, Some(place.start)));
    }

    async fn recall_wrong(&self, offset: u64, fault: Fault) {
        if let Some(cache) = self.cache.upgrade()
            && let Some(resource) = cache.by_id(&self.quota.id)
        {
            cache.catalog.hide(resource.record.serial);
            let _ = tokio::task::spawn_blocking(move || resource.recall_wrong_file(offset, fault)).await;
        }
    }

    fn recall_lost(&self) {
        let (cache, id) = (self.cache.clone(), self.quota.id.clone());
        tokio::task::spawn_blocking(move || cache.upgrade()?.by_id(&id).map(|resource| resource.recall_lost()));
    }

    fn recall(&self, node: u32, fault: &Fault) {
        if let Some(cache) = self.cache.upgrade()
            && let Some((observer, resource)) = cache.observer.get().zip(cache.by_id(&self.quota.id))
        {
            observer.recall(&resource, node, fault);
        }
    }
}
