//! Containers: working directories, and the holds that keep their resources in the cache.
//!
//! `job` binds a job's declarations to resources, and `create` makes a container of them. That is a `record` on a cache
//! disk and a `workdir` with a symlink for each entry, from which `restore` rebuilds it in the next server. While it is
//! live, `readers` tells which reads are its own, and `verdict` keeps those that failed. `rebind` gives it other
//! entries. `ending` releases its holds, and keeps the directory for as long as it has the task's output. `history`
//! remembers it for `sidefs why`.
//!
//! A container's state stays locked while its disk is written, which may stall. So what a FUSE request or a listing
//! needs is copied outside that lock, and the table of all containers is never held while waiting for it.

mod apps;
mod create;
mod ending;
pub mod environment;
mod failures;
mod gates;
mod history;
mod instance;
mod job;
mod migration;
mod process;
mod readers;
mod rebind;
mod record;
mod restore;
mod share;
#[cfg(test)]
mod tests;
mod verdict;
mod view;
mod workdir;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use create::{Plan, taken};
pub use ending::{Ending, Leftovers};
pub use failures::{Action, Attempt};
pub use history::{Located, Snapshot};
pub use instance::{Container, token_fits};
pub use job::{Bound, Job, bind, pin};
pub use process::Process;
pub use readers::Reader;
pub use record::{Entry, LinkInto, check_formats};
pub use view::{ContainerView, EntryView, Problem, Summary};

use self::apps::Apps;
use self::gates::Gates;
use self::instance::ContainerState;
use self::share::Shares;
use self::verdict::Outstanding;
pub use self::verdict::{GUARD_TIMEOUT, await_kill};
use crate::cache::Cache;

/// Makes the kernel forget what was in a working directory, and unless the flag is set the directory itself.
pub type Invalidate = Box<dyn Fn(&str, bool) + Send + Sync>;

/// All the containers of a node, live and finished.
pub struct Containers {
    cache: Arc<Cache>,
    mount: PathBuf,
    boot: String,
    invalidate: Invalidate,
    runtime: Handle,
    all: Mutex<BTreeMap<String, Arc<Container>>>,
    apps: Mutex<Apps>,
    shares: Shares,
    pub outstanding: Outstanding,
    pub gates: Gates,
    closed: AtomicBool,
    itself: Weak<Self>,
}

impl Containers {
    pub fn get(&self, id: &str) -> Option<Arc<Container>> {
        self.all.lock().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Container>> {
        self.all.lock().values().cloned().collect()
    }

    pub fn live_count(&self) -> usize {
        self.all.lock().values().filter(|container| container.is_live()).count()
    }

    /// How many containers a user has. While the whole node has fewer than `threshold`, it says zero without counting.
    pub fn count_of(&self, uid: u32, threshold: usize) -> usize {
        let all = self.all.lock();
        if all.len() < threshold { 0 } else { all.values().filter(|container| container.uid == uid).count() }
    }

    /// Stops or resumes taking new containers. Returns how many are live.
    pub fn set_closed(&self, closed: bool) -> usize {
        let all = self.all.lock();
        self.closed.store(closed, Ordering::Relaxed);
        all.values().filter(|container| container.is_live()).count()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }
}
