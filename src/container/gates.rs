//! The unchecked members that a guarded task may have opened without waiting for their checks.
//!
//! The kernel would give that task whatever anyone else has read. So nobody's read of such a member is answered until
//! it has passed, or the task's container has ended.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Container;

/// By inode. Every read consults it, so it never waits for a disk.
#[derive(Default)]
pub struct Gates(Mutex<HashMap<u64, Vec<Weak<Container>>>>);

impl Gates {
    pub(super) fn close(&self, inode: u64, container: &Arc<Container>) {
        let (mut gates, container) = (self.0.lock(), Arc::downgrade(container));
        gates.retain(|_, keepers| {
            keepers.retain(|keeper| keeper.strong_count() > 0);
            !keepers.is_empty()
        });
        let keepers = gates.entry(inode).or_default();
        if !keepers.iter().any(|keeper| keeper.ptr_eq(&container)) {
            keepers.push(container);
        }
    }

    pub fn is_closed(&self, inode: u64) -> bool {
        let keepers = self.0.lock().get(&inode).cloned().unwrap_or_default();
        keepers.iter().filter_map(Weak::upgrade).any(|keeper| keeper.is_live())
    }

    /// The member has passed its check.
    pub fn open(&self, inode: u64) {
        self.0.lock().remove(&inode);
    }
}
