//! The node-wide cache: which resources exist, who holds them, and which go when room is needed.
//!
//! [`Cache`] ties together these parts, and is what the rest of the server talks to.
//! - `catalog` knows the resources, and which of them are idle. A [`Hold`] keeps one from being evicted.
//! - `disks` chooses among the cache directories, each of which is a [`Disk`].
//! - Each resource has its `holders`, whose credentials read its source, and a `quota` of room on its disk. The `ledger`
//!   adds the quotas up for each user, and `admission` refuses what would not fit.
//! - `eviction` makes room, and `scrub` finds bytes that have rotted.
//! - `resolve` leads from a declaration to a hold: `check` asks the source, and `create` makes the one copy.
//! - A user's nodes share their directories. Each has a `seat` there, and `sharing` follows the others' `news`.
//!
//! Holding and releasing wait for no disk but a shared one. Evicting, verifying and the upkeep of a disk do, so they are called
//! only from threads that may block.

mod account;
mod admission;
mod asking;
mod background;
mod by_digest;
mod catalog;
mod check;
mod create;
mod directories;
mod disk;
mod disks;
mod eviction;
#[cfg(test)]
mod fixture;
mod health;
mod holders;
mod indexed;
mod inspect;
mod ledger;
mod loan;
mod looks;
mod merge;
mod metrics;
mod news;
mod progress;
mod quota;
mod record;
mod references;
mod resolve;
mod resource;
mod scrub;
mod seat;
mod serials;
mod sharing;
mod siblings;
mod stated;
mod turns;
mod warming;
mod wildcard;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use directories::{DIRECTORY_TAG, Directories, Directory, INDEX_BITS, directory_inode};
pub use disk::{Disk, Room, boot_id};
pub use disks::Disks;
pub use inspect::{MAX_LINKS, Member};
pub use ledger::spare_for;
pub use metrics::Stage;
pub use progress::{Awaited, Progress};
pub use record::{Record, check_formats};
pub use resolve::Requester;
pub use resource::{Resource, State};
pub use scrub::Scrubber;
pub use seat::Seat;
pub use siblings::link_siblings;

use self::account::Account;
use self::catalog::Catalog;
use self::eviction::{Evictor, Goal, Reuse};
use self::holders::{Holder, HolderId};
use self::ledger::Ledger;
use self::metrics::Metrics;
use self::seat::{Pin, Subject};
use self::serials::Serials;
use self::turns::Turns;
use crate::config::Config;
use crate::error::{Fault, Result};
use crate::resource::{FetchMode, Namespace};
use crate::transfer::{FetchContext, Fetcher};
use crate::worker::{Access, Job, Work};

/// Told when resources come and go, so that the kernel's view can follow.
pub trait Observer: Send + Sync {
    fn added(&self, resource: &Resource);
    fn prune(&self, resource: &Resource);
    /// A member whose bytes were served before their checksum could be checked has failed that check.
    fn recall(&self, resource: &Resource, node: u32, fault: &Fault);
    /// Fails the containers that opened the unchecked `node`, or without one, all that hold the resource.
    fn recall_readers(&self, resource: &Resource, node: Option<u32>, fault: &Fault);
    /// Drops the kernel's pages of the resource's first `nodes` nodes, even of those that are open.
    fn drop_pages(&self, resource: &Resource, nodes: u32);
}

pub struct Cache {
    pub config: Config,
    pub disks: Disks,
    pub fetcher: Arc<Fetcher>,
    pub observer: OnceLock<Box<dyn Observer>>,
    pub metrics: Metrics,
    readers: Readers,
    known_origins: asking::KnownOrigins,
    catalog: Catalog,
    ledger: Arc<Ledger>,
    serials: Serials,
    /// Locks on the keys of resources that are being made.
    turns: Turns,
}

/// Who reads the sources that are not read as their requesters.
pub struct Readers {
    /// For what anyone could read. Absent on a node with one user, whose own worker does.
    pub anonymous: Option<Access>,
    /// With the node's own credentials, for the config's `public_prefixes`.
    pub trusted: Access,
}

impl Readers {
    fn of(&self, record: &Record) -> Option<&Access> {
        if record.trusted {
            Some(&self.trusted)
        } else {
            self.anonymous.as_ref().filter(|_| record.namespace == Namespace::Public)
        }
    }
}

/// Keeps a resource from being evicted. Whoever drops one should then call [`Cache::trim`].
pub struct Hold {
    cache: Arc<Cache>,
    pub resource: Arc<Resource>,
    /// Why the declaration behind this hold did not get a public resource.
    pub private_because: Option<String>,
    id: HolderId,
    pin: Pin,
}

impl Hold {
    /// Marks the hold as kept only for files that are still open. True if all of the resource's holds are such.
    pub fn retire(&self) -> bool {
        self.resource.account.holders.retire(self.id)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.cache.release(&self.resource, self.id, std::mem::take(&mut self.pin));
    }
}

impl Cache {
    pub fn load(config: Config, disks: Vec<Disk>, readers: Readers) -> Result<Arc<Self>> {
        let disks = Disks::new(disks);
        let (mut found, mut ids, mut serials) = (Vec::new(), HashSet::new(), HashSet::new());
        let mut next_serial = 1;
        for disk in &disks {
            next_serial = next_serial.max(disk.lease.stored_end());
            for stored in record::load_all(disk)? {
                next_serial = next_serial.max(stored.record.serial + 1);
                // A disk that failed and came back has old copies, and one from another node has its own serials.
                if ids.insert(stored.record.id.clone()) && serials.insert(stored.record.serial) {
                    found.push((disk.clone(), stored));
                } else if let Some(_seized) = disk.seize(Subject::Resource(stored.record.serial)) {
                    record::remove_files(disk, &stored.record.id);
                }
            }
        }
        let cache = Arc::new(Self {
            fetcher: Arc::new(Fetcher::new(&config)),
            serials: Serials::starting_at(next_serial, &disks),
            config,
            disks,
            observer: OnceLock::new(),
            metrics: Metrics::default(),
            readers,
            known_origins: Default::default(),
            catalog: Catalog::default(),
            ledger: Arc::default(),
            turns: Turns::default(),
        });
        found.sort_by_cached_key(|(_, stored)| (stored.released_ms, stored.record.serial));
        for (disk, stored) in found {
            let account = Account::new(&cache, disk, &stored.record, stored.bytes);
            cache.catalog.insert_idle(Arc::new(Resource::new(stored.record, account)));
        }
        Ok(cache)
    }

    /// Runs `step` on a healthy disk, and on another if that one turns out to have failed.
    pub fn on_some_disk<T>(&self, bytes: u64, step: impl FnMut(&Arc<Disk>) -> Result<T>) -> Result<T> {
        self.disks.on_some(bytes, step)
    }

    /// Returns the size of the disk blocks that are in use or reserved.
    pub fn bytes(&self) -> u64 {
        self.ledger.bytes()
    }

    pub fn count(&self) -> usize {
        self.catalog.count()
    }

    pub fn by_id(&self, id: &str) -> Option<Arc<Resource>> {
        self.catalog.by_id(id)
    }

    pub fn by_serial(&self, serial: u64) -> Option<Arc<Resource>> {
        self.catalog.by_serial(serial)
    }

    /// Returns the oldest first.
    pub fn resources(&self) -> Vec<Arc<Resource>> {
        self.catalog.all()
    }

    pub fn namespaces(&self, wanted: impl Fn(&Namespace) -> bool) -> Vec<Namespace> {
        self.catalog.namespaces(wanted)
    }

    pub fn with_directories<T>(&self, inspect: impl FnOnce(&Directories) -> T) -> T {
        self.catalog.with_directories(inspect)
    }

    /// Returns up to `limit` of the `wanted` resources of a namespace, in order from the serial `first`.
    pub fn resources_in(
        &self,
        namespace: &Namespace,
        first: u64,
        limit: usize,
        wanted: impl Fn(&Resource) -> bool,
    ) -> Vec<Arc<Resource>> {
        self.catalog.in_namespace(namespace, first, limit, wanted)
    }

    /// Returns `None` if the resource has been evicted.
    pub fn hold(self: &Arc<Self>, resource: &Arc<Resource>, access: &Access, fetch: FetchMode) -> Option<Hold> {
        let pin = self.keep_from_peers(resource)?;
        let id = self.catalog.hold(resource, Holder::new(access, fetch))?;
        Some(Hold { cache: self.clone(), resource: resource.clone(), private_because: None, id, pin })
    }

    fn next_serial(&self) -> Result<u64> {
        self.serials.next(&self.disks)
    }

    fn release(&self, resource: &Arc<Resource>, holder: HolderId, pin: Pin) {
        let reuse = if resource.is_reusable() { Reuse::Possible } else { Reuse::Never };
        let was_last = self.catalog.release(resource, holder, reuse);
        drop(pin);
        if was_last {
            let (disk, id, serial) = (resource.account.disk(), resource.record.id.clone(), resource.record.serial);
            if !disk.is_stalled() {
                disk.in_background(move |disk| {
                    record::note_release(disk, &id);
                    disk.announce_hold(&id, serial);
                });
            }
            resource.release();
        }
    }

    fn evictor(&self) -> Evictor<'_> {
        Evictor(self)
    }

    /// Deletes a resource. Returns false if it is held.
    pub fn evict(&self, resource: &Resource) -> bool {
        self.evictor().evict(resource)
    }

    /// As [`Self::evict`], for a caller who will try again. It also returns false if the disk is stalled.
    pub fn try_evict(&self, resource: &Resource) -> bool {
        !resource.account.disk().is_stalled() && self.evict(resource)
    }

    /// Brings the cache within its limits, as far as idle resources allow.
    pub fn trim(&self) {
        self.evictor().trim();
    }

    /// Evicts from `disk`, except for the resource whose id is `spared`, until `bytes` fit above its floor.
    pub fn free(&self, disk: &Disk, bytes: u64, spared: &str) {
        self.evictor().reach(Goal::FreeBytes { disk, bytes, spared });
    }

    /// Asks the kernel to drop what it has cached of the resource and is not using.
    pub fn prune(&self, resource: &Resource) {
        if let Some(observer) = self.observer.get() {
            observer.prune(resource);
        }
    }

    /// Pruning detaches what is still open, and the kernel keeps it after it is closed, out of reach of the next
    /// pruning. Looking the directory up attaches it again. A worker looks, as the server must not use its own mounts.
    pub async fn reattach(self: Arc<Self>, resource: Arc<Resource>, mount: PathBuf) {
        // The kernel reports what it has forgotten a little later.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let path = mount.join(resource.record.path());
        if resource.kernel_references.any() {
            let access = resource.account.any_access();
            let slot = self.fetcher.workers.slot(Work::Mount, || resource.account.users()).await;
            let _ = self.fetcher.workers.run(&slot, &access, Job::Look { path }, Vec::new()).await;
        }
    }

    fn resources_on(&self, disk: &Arc<Disk>) -> impl Iterator<Item = Arc<Resource>> {
        self.resources().into_iter().filter(move |resource| Arc::ptr_eq(&resource.account.disk(), disk))
    }

    /// Notices if the disk has failed, resumes its stalled fills and frees idle memory. This hangs if the disk does.
    pub fn maintain_disk(&self, disk: &Arc<Disk>) {
        disk.check();
        for resource in self.resources_on(disk) {
            if disk.has_failed() && !self.evict(&resource) {
                resource.relocate(self);
            }
            if resource.account.holders() > 0 {
                resource.follow_peers();
            }
            resource.maintain();
        }
    }

    /// Enforces the limits that all disks share, and ends idle workers.
    pub fn maintain(&self) {
        self.look_at_peers_holds();
        self.trim();
        self.fetcher.workers.retire_idle();
    }

    /// Writes again the records of held resources that something has deleted, since the next server needs them.
    pub fn restore_records(&self, disk: &Arc<Disk>) {
        for resource in self.resources_on(disk).filter(|resource| resource.account.holders() > 0) {
            if let Err(fault) = resource.restore_record() {
                tracing::warn!(id = resource.record.id, error = fault.message, "cannot restore a deleted record");
            }
        }
    }

    /// Syncs what was fetched since the last call. Unless `all`, resources still being written wait their turn.
    pub fn commit(&self, disk: &Arc<Disk>, all: bool) {
        disk.await_background();
        for resource in self.resources_on(disk) {
            if let Err(fault) = resource.commit(all) {
                tracing::warn!(id = resource.record.id, error = fault.message, "cannot sync a resource");
            }
        }
    }
}
