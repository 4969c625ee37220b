//! Which resources exist, every way in which they are looked up, and which of them are idle.
//!
//! One lock keeps all of this consistent, so that a resource is never both held and evicted. It is never held across
//! a system call.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;

use super::eviction::{IdleOrder, Reuse};
use super::holders::{Holder, HolderId};
use super::{Directories, Record, Resource};
use crate::resource::Namespace;

#[derive(Default)]
pub struct Catalog(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    by_serial: BTreeMap<u64, Arc<Resource>>,
    by_namespace: HashMap<Namespace, BTreeSet<u64>>,
    /// The hash of each id, key, URL and digest, with the serial. The texts are in the records, and would be large here.
    by_alias: BTreeSet<(u64, u64)>,
    hasher: RandomState,
    directories: Directories,
    idle: IdleOrder,
    /// Resources that only other nodes hold. They are not idle, but this node is not told when that ends.
    held_elsewhere: HashSet<u64>,
    /// Resources that are given to no new declaration.
    hidden: HashSet<u64>,
    /// Resources that have been withdrawn, and whose files are being deleted.
    leaving: HashMap<u64, Arc<Resource>>,
}

pub struct Inserted {
    pub id: HolderId,
    /// No other resource lies in its namespace.
    pub is_new_namespace: bool,
}

/// These cannot be mistaken for each other.
fn aliases(record: &Record) -> impl Iterator<Item = &str> {
    [Some(record.id.as_str()), Some(&record.key), Some(record.url.as_str()), record.sha256.as_deref()]
        .into_iter()
        .flatten()
}

impl Tables {
    fn insert(&mut self, resource: Arc<Resource>) {
        let (record, serial) = (&resource.record, resource.record.serial);
        for alias in aliases(record) {
            self.by_alias.insert((self.hasher.hash_one(alias), serial));
        }
        if !self.by_namespace.contains_key(&record.namespace) {
            self.directories.add(&record.namespace);
        }
        self.by_namespace.entry(record.namespace.clone()).or_default().insert(serial);
        self.by_serial.insert(serial, resource);
    }

    fn remove(&mut self, record: &Record) {
        let was_last = |serials: &mut BTreeSet<u64>| serials.remove(&record.serial) && serials.is_empty();
        for alias in aliases(record) {
            self.by_alias.remove(&(self.hasher.hash_one(alias), record.serial));
        }
        if self.by_namespace.get_mut(&record.namespace).is_some_and(was_last) {
            self.by_namespace.remove(&record.namespace);
            self.directories.remove(&record.namespace);
        }
        self.by_serial.remove(&record.serial);
        self.hidden.remove(&record.serial);
    }

    fn push_idle(&mut self, resource: Arc<Resource>, reuse: Reuse) {
        let reuse = if self.hidden.contains(&resource.record.serial) { Reuse::Never } else { reuse };
        self.idle.push(resource, reuse);
    }

    /// Takes the resource out of those that this node does not hold, if it is among them.
    fn take_unheld(&mut self, serial: u64) -> Option<Arc<Resource>> {
        if self.held_elsewhere.remove(&serial) {
            self.by_serial.get(&serial).cloned()
        } else {
            self.idle.remove(serial)
        }
    }

    /// Returns the newest first.
    fn by_alias(&self, alias: &str) -> impl Iterator<Item = &Arc<Resource>> {
        let hash = self.hasher.hash_one(alias);
        let serials = self.by_alias.range((hash, 0)..=(hash, u64::MAX)).rev();
        let resources = serials.filter_map(|(_, serial)| self.by_serial.get(serial));
        resources.filter(move |resource| aliases(&resource.record).any(|other| other == alias))
    }
}

impl Catalog {
    /// Adds a resource as the one that was released last.
    pub fn insert_idle(&self, resource: Arc<Resource>) {
        let mut tables = self.0.lock();
        tables.idle.push(resource.clone(), Reuse::Possible);
        tables.insert(resource);
    }

    /// Adds a resource that another node has made, unless its id or its serial is taken. Returns whether it did.
    pub fn insert_found(&self, resource: Arc<Resource>) -> bool {
        let (mut tables, record) = (self.0.lock(), &resource.record);
        let is_new = !tables.by_serial.contains_key(&record.serial)
            && !tables.leaving.contains_key(&record.serial)
            && tables.by_alias(&record.id).next().is_none();
        if is_new {
            tables.held_elsewhere.insert(record.serial);
            tables.insert(resource);
        }
        is_new
    }

    /// Notes whether other nodes hold a resource that this one does not. If not, it is the one that was released last.
    pub fn set_held_elsewhere(&self, serial: u64, is_held: bool) {
        let mut tables = self.0.lock();
        match tables.take_unheld(serial) {
            Some(_) if is_held => drop(tables.held_elsewhere.insert(serial)),
            Some(resource) => tables.push_idle(resource, Reuse::Possible),
            None => {}
        }
    }

    pub fn held_elsewhere(&self) -> Vec<Arc<Resource>> {
        let tables = self.0.lock();
        tables.held_elsewhere.iter().filter_map(|serial| tables.by_serial.get(serial)).cloned().collect()
    }

    pub fn insert_held(&self, resource: Arc<Resource>, holder: Holder) -> Inserted {
        let id = resource.account.add_holder(holder);
        let mut tables = self.0.lock();
        let is_new_namespace = !tables.by_namespace.contains_key(&resource.record.namespace);
        tables.insert(resource);
        Inserted { id, is_new_namespace }
    }

    /// Returns `None` if the resource has been evicted.
    pub fn hold(&self, resource: &Resource, holder: Holder) -> Option<HolderId> {
        let mut tables = self.0.lock();
        tables.take_unheld(resource.record.serial);
        tables.by_serial.contains_key(&resource.record.serial).then(|| resource.account.add_holder(holder))
    }

    /// Returns whether that was the last holder.
    pub fn release(&self, resource: &Arc<Resource>, holder: HolderId, reuse: Reuse) -> bool {
        let mut tables = self.0.lock();
        resource.account.remove_holder(holder);
        let is_idle = resource.account.holders() == 0;
        if is_idle {
            tables.push_idle(resource.clone(), reuse);
        }
        is_idle
    }

    /// Takes the resource out unless it is held or gone. It counts as leaving until [`Self::forget`].
    pub fn withdraw(&self, serial: u64) -> Option<Arc<Resource>> {
        let mut tables = self.0.lock();
        let resource = tables.take_unheld(serial)?;
        tables.remove(&resource.record);
        tables.leaving.insert(serial, resource.clone());
        Some(resource)
    }

    pub fn forget(&self, serial: u64) {
        self.0.lock().leaving.remove(&serial);
    }

    pub fn any_leaving(&self, wanted: impl Fn(&Resource) -> bool) -> bool {
        self.0.lock().leaving.values().any(|resource| wanted(resource))
    }

    /// Keeps [`Self::by_alias`] from finding the resource, until [`Self::reveal`].
    pub fn hide(&self, serial: u64) {
        let mut tables = self.0.lock();
        if tables.by_serial.contains_key(&serial) {
            tables.hidden.insert(serial);
        }
    }

    pub fn reveal(&self, serial: u64) {
        self.0.lock().hidden.remove(&serial);
    }

    pub fn with_idle<T>(&self, inspect: impl FnOnce(&IdleOrder) -> T) -> T {
        inspect(&self.0.lock().idle)
    }

    pub fn with_directories<T>(&self, inspect: impl FnOnce(&Directories) -> T) -> T {
        inspect(&self.0.lock().directories)
    }

    pub fn count(&self) -> usize {
        self.0.lock().by_serial.len()
    }

    /// Returns the oldest first.
    pub fn all(&self) -> Vec<Arc<Resource>> {
        self.0.lock().by_serial.values().cloned().collect()
    }

    pub fn by_serial(&self, serial: u64) -> Option<Arc<Resource>> {
        self.0.lock().by_serial.get(&serial).cloned()
    }

    /// Returns the resource with the lowest serial from `first` on.
    pub fn at_or_after(&self, first: u64) -> Option<Arc<Resource>> {
        self.0.lock().by_serial.range(first..).next().map(|(_, resource)| resource.clone())
    }

    pub fn by_id(&self, id: &str) -> Option<Arc<Resource>> {
        self.0.lock().by_alias(id).find(|resource| resource.record.id == id).cloned()
    }

    /// Returns the resources with this key, URL or digest, the newest first.
    pub fn by_alias(&self, alias: &str) -> Vec<Arc<Resource>> {
        let tables = self.0.lock();
        tables.by_alias(alias).filter(|resource| !tables.hidden.contains(&resource.record.serial)).cloned().collect()
    }

    pub fn namespaces(&self, wanted: impl Fn(&Namespace) -> bool) -> Vec<Namespace> {
        self.0.lock().by_namespace.keys().filter(|namespace| wanted(namespace)).cloned().collect()
    }

    /// Returns up to `limit` of the `wanted` resources of a namespace, in order from the serial `first`.
    pub fn in_namespace(
        &self,
        namespace: &Namespace,
        first: u64,
        limit: usize,
        wanted: impl Fn(&Resource) -> bool,
    ) -> Vec<Arc<Resource>> {
        let tables = self.0.lock();
        let serials = tables.by_namespace.get(namespace).into_iter().flat_map(|serials| serials.range(first..));
        let resources = serials.filter_map(|serial| tables.by_serial.get(serial));
        resources.filter(|resource| wanted(resource)).take(limit).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::cache::fixture::Fixture;

    #[tokio::test]
    async fn a_resource_is_either_held_or_withdrawn() {
        let fixture = Fixture::new(1, "");
        let (catalog, hold) = (&fixture.cache.catalog, fixture.add("a", 0));
        let resource = hold.resource.clone();
        let second = fixture.hold(&resource).unwrap();
        drop(hold);
        assert!(catalog.withdraw(resource.record.serial).is_none());
        drop(second);
        assert!(catalog.withdraw(resource.record.serial).is_some() && catalog.any_leaving(|_| true));
        assert!(fixture.hold(&resource).is_none());
        assert!(catalog.by_id("a").is_none() && catalog.by_alias(&resource.record.key).is_empty());
        assert!(catalog.namespaces(|_| true).is_empty());
    }

    #[tokio::test]
    async fn a_hidden_resource_is_found_only_by_its_id_and_goes_when_it_is_released() {
        let fixture = Fixture::new(1, "");
        let (catalog, hold) = (&fixture.cache.catalog, fixture.add("a", 0));
        catalog.hide(hold.resource.record.serial);
        assert!(catalog.by_alias(&hold.resource.record.key).is_empty() && catalog.by_id("a").is_some());
        drop(hold);
        fixture.trim();
        assert_eq!(fixture.ids(), "");
    }
}
