//! Who holds a resource, and so with whose credentials its source is read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::siblings::Siblings;
use crate::resource::FetchMode;
use crate::worker::{Access, Identity};

/// Later holders have higher ids.
pub type HolderId = u64;

pub struct Holder {
    pub access: Access,
    fetch: FetchMode,
    /// It stays only for files that are still open.
    retired: bool,
    /// Present until the resource is first opened.
    siblings: Option<Arc<Siblings>>,
}

impl Holder {
    pub fn new(access: &Access, fetch: FetchMode) -> Self {
        Self { access: access.clone(), fetch, retired: false, siblings: None }
    }
}

pub struct Holders {
    /// The one who reads the source whoever holds the resource, if it is public.
    fetch_user: Option<Access>,
    /// The user and group who first asked for the resource.
    first_user: (u32, u32),
    next_id: AtomicU64,
    /// Boxed, since the map's first node has room for eleven and most resources have one.
    current: Mutex<BTreeMap<HolderId, Box<Holder>>>,
}

impl Holders {
    pub(super) fn new(fetch_user: Option<Access>, first_user: (u32, u32)) -> Self {
        Self { fetch_user, first_user, next_id: 0.into(), current: Mutex::default() }
    }

    pub fn count(&self) -> usize {
        self.current.lock().len()
    }

    pub(super) fn first_uid(&self) -> u32 {
        self.first_user.0
    }

    pub(super) fn add(&self, holder: Holder) -> HolderId {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.current.lock().insert(id, Box::new(holder));
        id
    }

    pub(super) fn remove(&self, id: HolderId) -> Option<Holder> {
        self.current.lock().remove(&id).map(|holder| *holder)
    }

    /// Marks a holder as retired, and returns whether all are.
    pub(super) fn retire(&self, id: HolderId) -> bool {
        let mut current = self.current.lock();
        current.entry(id).and_modify(|holder| holder.retired = true);
        current.values().all(|holder| holder.retired)
    }

    pub(super) fn set_siblings(&self, id: HolderId, siblings: &Arc<Siblings>) {
        self.current.lock().entry(id).and_modify(|holder| holder.siblings = Some(siblings.clone()));
    }

    pub(super) fn take_siblings(&self) -> Vec<Arc<Siblings>> {
        self.current.lock().values_mut().filter_map(|holder| holder.siblings.take()).collect()
    }

    /// Returns the ways to read the source. The latest holder's comes first, since its credentials are the freshest.
    pub fn accesses(&self) -> Vec<Access> {
        if let Some(fetch_user) = &self.fetch_user {
            return vec![fetch_user.clone()];
        }
        let mut accesses: Vec<Access> = Vec::new();
        for access in self.current.lock().values().rev().map(|holder| &holder.access) {
            if !accesses.iter().any(|other| other.identity == access.identity) {
                accesses.push(access.clone());
            }
        }
        accesses
    }

    /// Returns an identity for work on what is already cached, even if nobody holds the resource.
    pub fn any_access(&self) -> Access {
        let (uid, gid) = self.first_user;
        let latest = self.fetch_user.clone().or_else(|| Some(self.current.lock().last_key_value()?.1.access.clone()));
        latest.unwrap_or_else(|| Identity::new(uid, gid, Vec::new(), Default::default()).into())
    }

    pub fn wants_all(&self) -> bool {
        self.current.lock().values().any(|holder| !matches!(holder.fetch, FetchMode::Demand | FetchMode::Opened))
    }

    pub fn wants_opened(&self) -> bool {
        self.current.lock().values().any(|holder| holder.fetch == FetchMode::Opened)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::fixture::access;

    #[test]
    fn a_source_is_read_as_its_latest_holders_or_else_as_the_fetch_user() {
        let uids = |holders: &Holders| holders.accesses().iter().map(|it| it.identity.uid).collect::<Vec<_>>();
        let [private, public] = [None, Some(access(9))].map(|fetch_user| Holders::new(fetch_user, (7, 7)));
        assert_eq!(private.any_access().identity.uid, 7);
        let ids = [1, 2, 1].map(|uid| private.add(Holder::new(&access(uid), FetchMode::Demand)));
        assert_eq!((uids(&private), private.wants_all()), (vec![1, 2], false));
        private.remove(ids[2]);
        assert_eq!(uids(&private), [2, 1]);
        assert!(!private.retire(ids[0]) && private.retire(ids[1]));
        public.add(Holder::new(&access(1), FetchMode::Lazy));
        assert_eq!((uids(&public), public.wants_all()), (vec![9], true));
    }
}
