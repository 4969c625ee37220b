//! Containers and entries as clients are told of them. Nothing here starts a fetch.

use std::collections::HashSet;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::failures::Failure;
use super::record::Record;
use super::verdict::damaged_while_open;
use super::{Container, ContainerState, Containers, Entry, LinkInto};
use crate::archive::Profile;
use crate::cache::{self, Progress, Resource};
use crate::error::{Cause, Fault, Result};
use crate::resource::{Kind, Visibility, redacted};
use crate::worker::Identity;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub id: String,
    pub user: String,
    /// A node of 0.1.0 does not tell it.
    pub uid: Option<u32>,
    pub app: String,
    /// `live`, or `finished` for one that stays for its leftovers or the debug delay.
    pub state: String,
    pub path: PathBuf,
    pub entries: usize,
    pub created: Timestamp,
    /// Only looked for in finished containers.
    pub leftovers: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerView {
    pub id: String,
    /// Tells it from another container of the same id.
    #[serde(default)]
    pub token: String,
    /// The container's user, whose rights apply to the paths that they chose.
    #[serde(default)]
    pub uid: u32,
    #[serde(default)]
    pub gid: u32,
    #[serde(default)]
    pub groups: Vec<u32>,
    /// Who asked for it, and so chose the directory of `link_into`.
    #[serde(default)]
    pub creator: u32,
    pub workdir: PathBuf,
    pub link_into: Option<LinkInto>,
    pub user_classpath_first: bool,
    pub entries: Vec<EntryView>,
    /// Why its task has failed, whatever its exit status.
    pub problems: Vec<Problem>,
    pub finished: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EntryView {
    pub container: String,
    pub name: String,
    pub uri: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub visibility: Visibility,
    pub mtime_ms: Option<i64>,
    pub size: u64,
    pub etag: Option<String>,
    pub sha256: Option<String>,
    pub state: cache::State,
    pub path: PathBuf,
    pub fetched_bytes: u64,
    pub error: Option<String>,
    pub cause: Option<Cause>,
    pub hint: Option<String>,
    pub private_because: Option<String>,
    pub id: String,
    pub classpath: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub fault: Fault,
    /// Always true. A `run` that started before an upgrade of the node looks for it.
    delivered: bool,
}

impl Problem {
    pub fn new(fault: Fault) -> Self {
        Self { fault, delivered: true }
    }
}

/// What a [`Summary`] needs of a record.
#[derive(Clone)]
pub(super) struct Outline {
    user: String,
    app: String,
    entries: usize,
    created: Timestamp,
}

impl Record {
    pub(super) fn outline(&self) -> Outline {
        Outline { user: self.user.clone(), app: self.app.clone(), entries: self.entries.len(), created: self.bound }
    }

    /// The `wanted` failures, with one problem for each resource.
    pub(super) fn problems(&self, wanted: impl Fn(&Failure) -> bool) -> Vec<Problem> {
        let mut seen = HashSet::new();
        let failures = self.failures.iter().filter(|failure| wanted(failure) && seen.insert(&failure.resource));
        let explain = |Failure { resource, fault, .. }: &Failure| {
            let Some(id) = resource else { return fault.clone() };
            let entry = self.entries.iter().find(|entry| entry.resource == *id);
            fault.clone().during(entry.map_or(format!("Failed to read the resource `{id}`"), Entry::failed_to_fetch))
        };
        failures.map(explain).map(Problem::new).collect()
    }
}

impl Containers {
    pub(super) fn workdir(&self, container: &Container) -> PathBuf {
        self.mount.join("containers").join(&container.id)
    }

    pub fn view(&self, container: &Container) -> ContainerView {
        self.view_of(container, &container.state.lock())
    }

    pub(super) fn view_of(&self, container: &Container, state: &ContainerState) -> ContainerView {
        let record = &state.record;
        let (mut entries, mut problems) = (Vec::new(), record.problems(|_| true));
        problems.extend(record.loss.clone().map(Problem::new));
        for entry in &record.entries {
            let resource = self.cache.by_id(&entry.resource);
            let own = record.failures.iter().find(|failure| failure.resource.as_ref() == Some(&entry.resource));
            let unseen = unseen_failure(container, resource.as_deref()).filter(|_| own.is_none());
            let fault =
                own.map(|failure| failure.fault.clone()).or(unseen.clone()).or_else(|| resource.as_ref()?.fault());
            entries.push(self.entry_view(container, entry, resource.as_deref(), fault.as_ref()));
            let unseen = unseen.filter(|_| container.is_live());
            problems.extend(unseen.map(|fault| Problem::new(fault.during(entry.failed_to_fetch()))));
        }
        let (id, workdir, link_into) = (container.id.clone(), self.workdir(container), record.link_into.clone());
        let (user_classpath_first, finished) = (record.user_classpath_first, record.finished.is_some());
        let Identity { uid, gid, .. } = record.identity;
        let (groups, token) = (record.identity.groups.clone(), record.token.clone());
        ContainerView {
            id,
            token,
            uid,
            gid,
            groups,
            creator: container.creator,
            workdir,
            link_into,
            user_classpath_first,
            entries,
            problems,
            finished,
        }
    }

    fn entry_view(
        &self,
        container: &Container,
        entry: &Entry,
        resource: Option<&Resource>,
        fault: Option<&Fault>,
    ) -> EntryView {
        let record = resource.map(|resource| &resource.record);
        EntryView {
            container: container.id.clone(),
            name: entry.name.clone(),
            uri: redacted(&entry.uri.url),
            kind: entry.kind,
            visibility: record.map_or(Visibility::Private, |record| record.namespace.visibility()),
            mtime_ms: record.and_then(|record| record.version.mtime_ms()),
            size: record.map_or(0, |record| record.total_size()),
            etag: record.and_then(|record| record.version.etag.clone()),
            sha256: record.and_then(|record| record.sha256.clone()),
            state: resource.map_or(cache::State::Failed, Resource::state),
            path: self.mount.join(&entry.path),
            fetched_bytes: resource.map_or(0, Resource::fetched_bytes),
            error: fault.map(|fault| fault.message.clone()),
            cause: fault.map(|fault| fault.cause),
            hint: fault.and_then(|fault| fault.hint.clone()),
            private_because: entry.private_because.clone(),
            id: entry.resource.clone(),
            classpath: entry.classpath,
        }
    }

    /// The entries for which some reader is waiting.
    pub fn awaited(&self, container: &Container) -> Vec<Progress> {
        let progress = |entry: &Entry| {
            let resource = self.cache.by_id(&entry.resource).filter(|resource| resource.keeps_a_reader_waiting())?;
            Some(resource.progress(entry.name.clone()))
        };
        container.state.lock().record.entries.iter().filter_map(progress).collect()
    }

    /// Records what is read of the first entry. That must be the application's own archive, since what others read of a
    /// shared one is not the caller's to see.
    pub fn record_reads(&self, container: &Container) -> Result<Option<Profile>> {
        let first = container.state.lock().record.entries.first().and_then(|entry| self.cache.by_id(&entry.resource));
        let own = first.filter(|resource| resource.record.namespace.visibility() == Visibility::Application);
        own.ok_or_else(|| Fault::other("Only an application's own archive can be profiled"))?.record_reads()
    }

    pub fn summary(&self, container: &Container) -> Summary {
        let live = container.is_live();
        let leftovers = if live { Vec::new() } else { self.leftovers_unless_stalled(container).unwrap_or_default() };
        let Outline { user, app, entries, created } = container.outline.lock().clone();
        Summary {
            id: container.id.clone(),
            user,
            uid: Some(container.uid),
            app,
            state: if live { "live" } else { "finished" }.to_owned(),
            path: self.workdir(container),
            entries,
            created,
            leftovers: leftovers.iter().map(|path| path.to_string_lossy().into_owned()).collect(),
        }
    }
}

/// What may have failed the container's reads without any request reaching the server.
fn unseen_failure(container: &Container, resource: Option<&Resource>) -> Option<Fault> {
    let Some(resource) = resource else {
        return Some(Fault::other("the resource is no longer in the cache").hint("Create the container again"));
    };
    let lent = resource.loan.current()?;
    (container.existed_at(lent.last_opened) && lent.is_damaged()).then(damaged_while_open)
}
