//! How containers and their applications come to an end.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::failures::Failures;
use super::record::Record;
use super::workdir::{self, Draft};
use super::{Container, ContainerState, ContainerView, Containers};
use crate::error::{During, Fault, Result};
use crate::resource::Namespace;

/// How long to wait for a container's lock before suspecting that its disk has stalled.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// What to do if the task left files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Leftovers {
    Refuse,
    Discard,
    /// They stay in a finished container, from which the client moves them.
    Keep,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ending {
    /// The container as it was just before.
    pub before: ContainerView,
    /// The id of the finished container that has the `leftovers`.
    #[serde(rename = "holder")]
    pub kept_in: String,
    pub leftovers: Vec<OsString>,
    /// It stays for the debug delay, and is removed by the node.
    pub lingers: bool,
    /// Why the `leftovers` are not all that the task wrote.
    #[serde(default)]
    pub loss: Option<Fault>,
}

fn refusal(id: &str, leftovers: &[OsString]) -> Fault {
    let shown: Vec<String> = leftovers.iter().take(3).map(|path| format!("`{}`", path.display())).collect();
    let more = if leftovers.len() > shown.len() { ", ..." } else { "" };
    Fault::other(format!("The container `{id}` holds files that its task left: {}{more}", shown.join(", ")))
        .hint("Keep them with `--output DIR`, or delete them with `--discard`")
}

impl Containers {
    pub(super) fn leftovers(&self, container: &Container, record: &Record, policy: Leftovers) -> Result<Vec<OsString>> {
        if policy == Leftovers::Discard || record.discard {
            return Ok(Vec::new());
        }
        let found = workdir::leftovers(&container.directory(), record);
        let found = found.during(|| format!("Cannot look into the container `{}`", container.id))?;
        if policy == Leftovers::Refuse && !found.is_empty() { Err(refusal(&container.id, &found)) } else { Ok(found) }
    }

    pub fn check_leftovers(&self, container: &Container, policy: Leftovers) -> Result<()> {
        self.leftovers(container, &container.lock_live()?.record, policy).map(drop)
    }

    /// Lists what the task left, or nothing if the container is locked while its disk is stalled.
    pub(super) fn leftovers_unless_stalled(&self, container: &Container) -> Result<Vec<OsString>> {
        loop {
            match container.state.try_lock_for(LOCK_TIMEOUT) {
                Some(state) => return self.leftovers(container, &state.record, Leftovers::Keep),
                None if container.disk.is_stalled() => return Ok(Vec::new()),
                None => {}
            }
        }
    }

    pub fn leftovers_of(&self, container: &Container) -> Result<Vec<OsString>> {
        self.leftovers(container, &container.state.lock().record, Leftovers::Keep)
    }

    /// Releases a container's resources and removes it, unless it must stay for its leftovers or the debug delay.
    /// With leftovers comes a descriptor of the real directory, so that they can be renamed out of it.
    pub fn end(&self, container: &Container, policy: Leftovers) -> Result<(Ending, Option<OwnedFd>)> {
        let mut state = container.state.lock();
        let before = self.view_of(container, &state);
        let (kept_in, loss) = (container.id.clone(), state.record.loss.clone());
        if state.removed {
            return Ok((Ending { before, kept_in, leftovers: Vec::new(), lingers: false, loss }, None));
        }
        let mut leftovers = self.leftovers(container, &state.record, policy)?;
        let was_live = container.live.swap(false, Ordering::Relaxed);
        if was_live {
            self.remember(container, &state.record, &before);
            self.outstanding.replace(container, &state.record.failures, &Failures::default());
            self.leave_app(&state.record);
            state.claim = None;
            container.changed.send_replace(());
        }
        let app = state.record.app_namespace();
        let changed = was_live || policy == Leftovers::Discard;
        let lingers = was_live && !self.cache.config.debug_delay.is_zero();
        state.record.finished.get_or_insert_with(Timestamp::now);
        state.record.discard |= policy == Leftovers::Discard;
        if !lingers {
            (state.holds, state.retired) = Default::default();
            if leftovers.is_empty() {
                leftovers = self.remove(container, &mut state)?;
            } else if was_live {
                workdir::unlink_entries(&container.directory(), &state.record);
                (self.invalidate)(&container.id, true);
            }
        }
        let saved = if state.removed || !changed { Ok(()) } else { state.record.save(&container.disk) };
        // A full disk must not keep the output from being moved off it.
        saved
            .unwrap_or_else(|fault| tracing::warn!(container = kept_in, error = fault.message, "cannot save a record"));
        drop(state);
        self.sweep_app(&app);
        self.cache.trim();
        let directory =
            (!leftovers.is_empty()).then(|| workdir::open(rustix::fs::CWD, container.directory())).transpose()?;
        Ok((Ending { before, kept_in, leftovers, lingers, loss }, directory))
    }

    /// Removes the container, unless something was written into it at the last moment. That is then returned.
    fn remove(&self, container: &Container, state: &mut ContainerState) -> Result<Vec<OsString>> {
        let withdrawn = Draft::withdraw(&container.disk, &container.directory(), state.record.discard);
        (self.invalidate)(&container.id, false);
        match withdrawn {
            Ok(draft) if !state.record.discard => {
                let late = workdir::leftovers(draft.path(), &state.record);
                if !late.as_ref().is_ok_and(Vec::is_empty) {
                    draft.publish(&container.directory())?;
                    return late;
                }
            }
            Err(fault) if container.directory().exists() && container.disk.check() => return Err(fault),
            _ => {}
        }
        state.record.delete(&container.disk);
        state.removed = true;
        self.all.lock().remove(&container.id);
        Ok(Vec::new())
    }

    pub(super) fn leave_app(&self, record: &Record) {
        let (mut apps, app) = (self.apps.lock(), record.app_namespace());
        apps.leave(&app, &record.id);
        if record.app_finished {
            apps.finish(app);
        }
    }

    pub fn finish_app(&self, app: &Namespace) {
        self.apps.lock().finish(app.clone());
        let ids = self.apps.lock().containers_of(app);
        // The flag in the records is what tells the next server.
        for container in ids.iter().filter_map(|id| self.get(id)) {
            if let Some(mut state) = container.lock_live().ok().filter(|state| state.record.app_namespace() == *app) {
                state.record.app_finished = true;
                let _ = state.record.save(&container.disk);
            }
        }
        self.sweep_app(app);
    }

    /// The applications of this name that have live containers or resources.
    pub fn apps_named(&self, name: &str) -> Vec<Namespace> {
        let is_named = |namespace: &Namespace| matches!(namespace, Namespace::Application { app, .. } if app == name);
        let mut apps = self.cache.namespaces(is_named);
        apps.extend(self.apps.lock().live().filter(|app| is_named(app)).cloned());
        apps.sort();
        apps.dedup();
        apps
    }

    /// Deletes an application's resources if it has finished and its last container has ended.
    pub(super) fn sweep_app(&self, app: &Namespace) {
        if self.apps.lock().is_due(app) {
            let resources = self.cache.resources_in(app, 0, usize::MAX, |_| true);
            if resources.iter().filter(|resource| !self.cache.try_evict(resource)).count() == 0 {
                self.apps.lock().forget(app);
            }
        }
    }

    /// Saves the losses that were noted while their disks hung, before this server ends.
    pub fn save_losses(&self) {
        for container in self.all().into_iter().filter(|container| !container.disk.is_stalled()) {
            container.state.try_lock_for(LOCK_TIMEOUT).iter_mut().for_each(|state| container.save_loss(state));
        }
    }

    /// Releases the replaced resources that nothing has open, and removes the finished containers whose time is up.
    /// Returns the containers that still hold replaced resources.
    pub fn clean_up(&self) -> Vec<Arc<Container>> {
        let (mut released, mut still_holding) = (false, Vec::new());
        for container in self.all().into_iter().filter(|container| !container.disk.is_stalled()) {
            // One that is busy, or on a stalled disk, waits for the next round.
            let Some(mut state) = container.state.try_lock_for(LOCK_TIMEOUT) else { continue };
            container.save_loss(&mut state);
            if !state.retired.is_empty() {
                self.release_retired(&mut state);
                released = true;
                still_holding.extend((!state.retired.is_empty()).then(|| container.clone()));
            }
            let age = |finished: Timestamp| Timestamp::now().duration_since(finished).unsigned_abs();
            let is_due = state.record.finished.is_some_and(|finished| age(finished) >= self.cache.config.debug_delay);
            let is_emptied = || self.leftovers(&container, &state.record, Leftovers::Refuse).is_ok();
            if is_due && (!state.holds.is_empty() || !state.retired.is_empty() || is_emptied()) {
                drop(state);
                let _ = self.end(&container, Leftovers::Keep);
            }
        }
        let due = self.apps.lock().due();
        due.iter().for_each(|app| self.sweep_app(app));
        if released {
            self.cache.trim();
        }
        still_holding
    }
}
