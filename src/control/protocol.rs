//! Requests, and the answers that no lower layer defines. An answer is a `Result` of the type named at its request.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cache::{Progress, State};
use crate::container::{Job, Leftovers, LinkInto, Process};
use crate::error::Fault;
use crate::resource::{Kind, Visibility};

pub const PROTOCOL: u32 = 1;
/// Marks a request with a filter. A node of 0.1.0 refuses it, where it would otherwise ignore the filter.
pub const FILTER_PROTOCOL: u32 = 2;

/// Comes with a descriptor of the client's root directory.
#[derive(Serialize, Deserialize)]
pub struct Envelope<R> {
    pub protocol: u32,
    pub request: R,
}

/// For whom sources are read. Who is asking comes from the kernel.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Owner {
    pub user: Option<String>,
    /// Keeps apart the namespaces of people who share one Unix user, as under YARN. It grants and guards nothing.
    pub label: Option<String>,
    pub app: Option<String>,
    pub environment: BTreeMap<String, String>,
    pub properties: BTreeMap<String, String>,
    /// A scheduler launches the task, so a source that cannot be reached is waited for.
    #[serde(default)]
    pub is_unattended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unmount {
    IfIdle,
    Drain,
    Force,
}

/// Whether a view waits for the checksums of the members that a container read before they could be checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Checksums {
    /// Those of the members that have arrived. It is the default, since an older client does not say what it wants.
    #[default]
    Await,
    /// Also those of the members that the fill has yet to bring. The verdict on a task that exited 0 needs them.
    Fetch,
    Skip,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// `ContainerView`. With `watch`, the container ends when the client does.
    Create {
        id: String,
        token: String,
        job: Job,
        owner: Owner,
        link_into: Option<LinkInto>,
        watch: bool,
    },
    /// The client is about to become the container's task.
    Adopt {
        id: String,
    },
    /// `Process`. The client will kill `task` at its first failure. That is the client or an ancestor of it, by the id
    /// that the client knows it by.
    Guard {
        id: String,
        task: i32,
    },
    /// `Vec<Problem>`, once the guarded `task` has any.
    AwaitFailure {
        id: String,
        task: Process,
    },
    /// `Ending`, with a descriptor if there are leftovers.
    Rebind {
        id: String,
        job: Job,
        owner: Owner,
        link_into: Option<LinkInto>,
        leftovers: Leftovers,
    },
    /// `Ending`, with a descriptor if there are leftovers. With a `token`, another container of that id counts as
    /// absent.
    End {
        id: String,
        #[serde(default)]
        token: Option<String>,
        leftovers: Leftovers,
    },
    /// `Vec<OsString>`
    Leftovers {
        id: String,
    },
    /// `ContainerView`
    View {
        id: String,
        #[serde(default)]
        checksums: Checksums,
    },
    /// `Vec<ContainerView>`
    Views,
    /// `Vec<Summary>`
    Containers,
    /// `Vec<Declaration>`
    Pin {
        job: Job,
        owner: Owner,
        checksum: bool,
    },
    /// `Vec<ResourceView>`
    Prefetch {
        job: Job,
        owner: Owner,
    },
    FinishApp {
        app: String,
        user: Option<String>,
    },
    /// `Vec<Progress>`, of what a container's readers wait for, or else this process's other requests.
    Progress {
        container: Option<String>,
    },
    /// `Option<Located>`. `name` is the path as it was typed, if it may mean an entry of the latest container.
    Locate {
        path: PathBuf,
        name: Option<PathBuf>,
    },
    /// `Member`
    Inspect {
        resource: String,
        path: PathBuf,
    },
    /// `Option<Profile>`: what was read of the container's first entry since the last such request, if there was one.
    RecordReads {
        id: String,
    },
    /// `String`
    Metrics,
    /// `Status`
    Status,
    /// `Vec<PathBuf>`, of the cache directories that do not take a write in time.
    StalledDisks,
    /// `Vec<ResourceView>`
    Resources,
    /// `Vec<ResourceView>`, of what was evicted.
    Evict {
        ids: Vec<String>,
    },
    /// `Vec<ResourceView>`, of what was evicted.
    Clean,
    /// The number of resources checked, and a `Vec<ResourceView>` of the damaged ones.
    Verify,
    /// From the supervisor, when scratch files reach the free-space floor.
    MakeRoom {
        directory: PathBuf,
        bytes: u64,
    },
    /// `bool`. From the supervisor, when a mapping's pages cannot be written. It stops those tasks of the container
    /// whose verdict nobody will collect, and says whether there are any.
    StopTasks {
        id: String,
        fault: Fault,
    },
    /// From the supervisor, when it has dropped such pages, or has abandoned calls on a hung disk.
    NoteLoss {
        id: String,
        fault: Fault,
    },
    /// The path of the binary that now serves. The supervisor answers, once it does.
    Reload {
        binary: Option<PathBuf>,
    },
    /// The connection closes when the node is gone.
    Unmount(Unmount),
}

impl Request {
    /// The earliest protocol that has all of this request.
    pub fn protocol(&self) -> u32 {
        match self {
            Self::Create { job, .. }
            | Self::Rebind { job, .. }
            | Self::Pin { job, .. }
            | Self::Prefetch { job, .. }
                if job.declarations.iter().any(|declaration| !declaration.filter.is_empty()) =>
            {
                FILTER_PROTOCOL
            }
            _ => PROTOCOL,
        }
    }

    /// Asks for a container as it is now, for any purpose but its verdict.
    pub fn view(id: impl Into<String>) -> Self {
        Self::View { id: id.into(), checksums: Checksums::Skip }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The process that serves resources.
    pub pid: u32,
    pub supervisor_pid: u32,
    pub version: String,
    pub mount: PathBuf,
    pub cache_dirs: Vec<PathBuf>,
    /// How far each of those is above its free-space floor.
    pub room_bytes: Vec<u64>,
    pub failed_cache_dirs: Vec<PathBuf>,
    pub cache_bytes: u64,
    pub target_bytes: u64,
    /// How much of the memory budget is charged now.
    #[serde(default)]
    pub memory_bytes: u64,
    #[serde(default)]
    pub memory_budget_bytes: u64,
    pub resources: usize,
    pub containers: usize,
    pub passthrough: bool,
    /// Whether the next server gets the requests that this one leaves unanswered. 0.1.0 does not say.
    #[serde(default)]
    pub resends: Option<bool>,
    /// Whether its config lets a cloud's metadata service be asked for credentials.
    #[serde(default)]
    pub instance_credentials: bool,
    /// The config's values, which commands apply to their uploads.
    #[serde(default, with = "humantime_serde")]
    pub timeout: Option<std::time::Duration>,
    #[serde(default, with = "humantime_serde")]
    pub retry_for: Option<std::time::Duration>,
    /// It is being unmounted, and takes no new containers.
    #[serde(default)]
    pub draining: bool,
    #[serde(flatten)]
    pub usage: Usage,
}

/// Counts are since the server started.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub namespaces: Vec<NamespaceUsage>,
    pub hits: u64,
    pub misses: u64,
    pub hit_rate: Option<f64>,
    pub fetches_in_flight: usize,
    /// Those that the caller may see, each named by its URI.
    pub fetches: Vec<Progress>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NamespaceUsage {
    /// Its place under `files/` and `archives/`, or `others` for the sum of those that the caller may not see.
    pub namespace: String,
    pub resources: usize,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ResourceView {
    pub id: String,
    pub uri: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub visibility: Visibility,
    pub user: Option<String>,
    pub app: Option<String>,
    pub mtime_ms: Option<i64>,
    pub size: u64,
    pub sha256: Option<String>,
    pub state: State,
    pub fetched_bytes: u64,
    pub disk_bytes: u64,
    /// How many entries hold it.
    pub references: usize,
    pub path: PathBuf,
    pub error: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_of_the_release_keep_their_meaning() -> serde_json::Result<()> {
        let view = serde_json::from_str(r#"{"View": {"id": "c"}}"#)?;
        assert!(matches!(view, Request::View { checksums: Checksums::Await, .. }));
        let end = serde_json::from_str(r#"{"End": {"id": "c", "leftovers": "Keep"}}"#)?;
        assert!(matches!(end, Request::End { token: None, leftovers: Leftovers::Keep, .. }));
        Ok(())
    }
}
