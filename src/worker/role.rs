//! Which worker a job goes to, and how that kind of worker is set up.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::budget::{CLIENT_BYTES, Purpose, STAGED_BYTES, WORKER_BYTES};
use super::view::View;
use super::{Identity, Job};

/// How far workers give way to the server's threads, which answer cached reads. At 5, a worker still gets a quarter of
/// a processor that it shares with a busy task, so a cold start goes on when all are taken. Disk schedulers that know
/// priorities derive a worker's from this too.
const NICENESS: i32 = 5;
/// Longer than any ordinary thread's, so that one of those that wakes goes first.
const TIME_SLICE: Duration = Duration::from_millis(6);
/// The server copies a staged worker's bytes on one thread, and this many are enough to keep that busy.
const STAGED_THREADS: usize = 4;
const SOURCE_THREADS: usize = 16;

/// It also names a worker's threads, so that `top -H` shows what each is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// Does every kind of job for public resources, with the node's own settings.
    Public,
    /// Contacts sources with a user's settings, which can load that user's code.
    Source,
    /// As `Source`, for local sources on a node's mount. Its jobs wait for those of other workers.
    Nested,
    /// Unpacks, inflates and hashes a user's cache files. It has none of the settings that can load code.
    Cache,
    /// Reads through the node's mounts as a user. Its jobs wait for those of all other workers.
    Mount,
}

/// Jobs with equal profiles share a worker.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Profile {
    pub role: Role,
    pub identity: Arc<Identity>,
    /// Where the identity's credential files are, if not under the node's root directory.
    pub view: Option<View>,
}

impl Profile {
    pub fn of(job: &Job, identity: &Arc<Identity>, is_nested: bool) -> Self {
        let role = match job {
            _ if identity.is_fetch_user => Role::Public,
            Job::Digest { .. }
            | Job::DigestDirectory { .. }
            | Job::Unpack { .. }
            | Job::ReadIndex { .. }
            | Job::Extract { .. } => Role::Cache,
            Job::Look { .. } | Job::Warm { .. } => Role::Mount,
            _ if is_nested => Role::Nested,
            _ => Role::Source,
        };
        // The HDFS library would send a KMS's keys and tokens through a proxy, which Hadoop's own client does not.
        if job.source().is_some_and(|url| url.scheme() == "hdfs") {
            return Self::new(role, &identity.without_proxies());
        }
        Self::new(role, identity)
    }

    pub fn new(role: Role, identity: &Arc<Identity>) -> Self {
        let identity = match role {
            Role::Cache | Role::Mount => Arc::new(identity.without_settings()),
            Role::Public | Role::Source | Role::Nested => identity.clone(),
        };
        Self { role, identity, view: None }
    }

    /// For a requester with this root directory, which matters only to a worker that has their settings.
    pub fn under(self, root: Option<&Arc<OwnedFd>>) -> std::io::Result<Self> {
        let root = root.filter(|_| matches!(self.role, Role::Source | Role::Nested));
        Ok(Self { view: root.map(View::of).transpose()?, ..self })
    }

    /// Whether the worker must be kept from cache files. The node's owner can open those anyway.
    pub fn is_staged(&self) -> bool {
        matches!(self.role, Role::Source | Role::Nested) && !self.is_owners()
    }

    pub fn is_owners(&self) -> bool {
        self.identity.is_owners()
    }

    /// What the worker is charged while it lives. The public workers are part of the budget's base, and never wait.
    pub fn charge(&self) -> Option<(Purpose, u64)> {
        let with_sources = WORKER_BYTES + CLIENT_BYTES + if self.is_staged() { STAGED_BYTES } else { 0 };
        match self.role {
            Role::Public => None,
            Role::Source => Some((Purpose::SourceWorkers, with_sources)),
            Role::Nested => Some((Purpose::NestedWorkers, with_sources)),
            Role::Cache => Some((Purpose::CacheWorkers, WORKER_BYTES)),
            Role::Mount => Some((Purpose::MountWorkers, WORKER_BYTES)),
        }
    }

    /// The most threads for async work. Jobs that compute or block get threads of their own.
    pub fn max_threads(&self) -> usize {
        match self.role {
            Role::Public => usize::MAX,
            Role::Source | Role::Nested if self.is_staged() => STAGED_THREADS,
            Role::Source | Role::Nested => SOURCE_THREADS,
            Role::Cache | Role::Mount => 1,
        }
    }
}

/// Lowers the priority of this thread, and of those that it starts.
pub(super) fn lower_priority() {
    // A sandbox may forbid it, and the work is then merely less polite.
    let _ = rustix::process::nice(NICENESS);
    crate::sys::set_time_slice(TIME_SLICE);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_containers_share_one_cache_worker_that_has_none_of_their_settings() {
        let identity = |krb5: &str| {
            let environment = [("KRB5_CONFIG", krb5), ("TZ", "UTC")].map(|(name, value)| (name.into(), value.into()));
            let mut identity = Identity::new(7777, 7777, Vec::new(), environment.into());
            identity.properties.insert("fs.defaultFS".into(), krb5.into());
            Arc::new(identity)
        };
        let [first, second] = ["a", "b"].map(|krb5| Profile::of(&Job::Digest { size: 1 }, &identity(krb5), false));
        assert!(first == second && !first.is_staged() && first.identity.properties.is_empty());
        assert!(first.identity.environment().keys().eq(["TZ"]));
        let listing = Job::Children { url: "http://a/f".parse().unwrap() };
        assert!(Profile::of(&listing, &identity("a"), false).is_staged());
    }
}
