//! Giving a live container other entries, for a scheduler that runs one task after another in it.

use std::os::fd::OwnedFd;

use jiff::Timestamp;

use super::failures::{Failure, Failures};
use super::record::Record;
use super::workdir::{self, Draft};
use super::{Bound, Container, ContainerState, Containers, Ending, Leftovers, LinkInto, Process};
use crate::cache::{Hold, Requester};
use crate::error::Result;
use crate::text;

impl Containers {
    /// Switches the working directory to new entries in one step. A failure changes nothing.
    pub fn rebind(
        &self,
        container: &Container,
        requester: &Requester,
        bound: Bound,
        link_into: Option<LinkInto>,
        policy: Leftovers,
    ) -> Result<(Ending, Option<OwnedFd>)> {
        let mut state = container.lock_live()?;
        let before = self.view_of(container, &state);
        self.leftovers(container, &state.record, policy)?;
        let old = state.record.clone();
        let replaced = state.holds.iter().chain(&state.retired).map(|hold| hold.resource.record.id.clone());
        let old_directory = old.link_into.as_ref().map(|old| &old.directory);
        // A scheduler's container starts afresh for its next task. One whose task still runs keeps its verdict.
        let is_running = old.processes().any(Process::exists);
        let mut failures = old.failures.clone();
        // A loss goes with the old directory, so the verdict needs a copy that does not call the new one incomplete.
        if let Some(fault) = old.loss.clone() {
            failures.add(Failure { attempt: None, resource: None, fault, tasks: Vec::new() });
        }
        let mut record = Record {
            failures: if is_running { failures } else { Failures::default() },
            unchecked: if is_running { old.unchecked.clone() } else { Default::default() },
            // The directory stays the creator's choice, since the creator works in it with their own rights.
            link_into: link_into.filter(|new| Some(&new.directory) == old_directory),
            identity: (*requester.access.identity).clone(),
            foreign_root: requester.access.root.is_some(),
            app: requester.app.clone(),
            app_finished: old.app_finished && old.app == requester.app,
            entries: bound.entries,
            retired: replaced.collect(),
            user_classpath_first: bound.user_classpath_first,
            bound: Timestamp::now(),
            ..old.clone()
        };
        let kept_in = self.unused_id_like(&old.id)?;
        let claim = self.shares.claim(container.uid, &record.entries);
        claim.check(&self.cache, &container.disk)?;
        let mut draft = Draft::build_as(&container.disk, &record, &kept_in)?;
        let kept = old.keeping_output_as(kept_in);
        // A crash may leave the old directory under either id, so both records have its loss for now.
        let saved = [&kept, &record].into_iter().try_for_each(|record| record.save(&container.disk));
        if let Err(fault) = saved.and_then(|()| draft.exchange(&container.directory())) {
            let _ = old.save(&container.disk);
            kept.delete(&container.disk);
            return Err(fault);
        }
        (self.invalidate)(&container.id, true);
        if record.loss.take().is_some() {
            // If this fails, the next server only doubts output that is whole.
            let _ = record.save(&container.disk);
        }
        self.outstanding.replace(container, &old.failures, &record.failures);
        if old.app != record.app {
            self.leave_app(&old);
            self.apps.lock().join(record.app_namespace(), &container.id);
        }
        *container.outline.lock() = record.outline();
        (state.record, state.claim) = (record, Some(claim));
        let ContainerState { holds, retired, .. } = &mut *state;
        retired.extend(std::mem::replace(holds, bound.holds));
        self.release_retired(&mut state);
        drop(state);
        self.sweep_app(&old.app_namespace());

        let found = if policy == Leftovers::Discard { Ok(Vec::new()) } else { workdir::leftovers(draft.path(), &old) };
        let loss = old.loss.clone();
        let mut ending = Ending { before, kept_in: kept.id.clone(), leftovers: Vec::new(), lingers: false, loss };
        if found.as_ref().is_ok_and(Vec::is_empty) {
            drop(draft);
            kept.delete(&container.disk);
            return Ok((ending, None));
        }
        let keeper = Container::new(kept, container.disk.clone(), Vec::new(), Vec::new(), None);
        draft.publish(&keeper.directory())?;
        self.all.lock().insert(keeper.id.clone(), keeper.clone());
        ending.leftovers = found?;
        Ok((ending, Some(workdir::open(rustix::fs::CWD, keeper.directory())?)))
    }

    fn unused_id_like(&self, id: &str) -> Result<String> {
        loop {
            let candidate = format!("{}.{}", &id[..id.len().min(190)], text::random_id::<3>()?);
            if self.get(&candidate).is_none() {
                return Ok(candidate);
            }
        }
    }

    /// Lets go of replaced resources once the kernel has forgotten them, which it does when nothing has them open.
    /// One that the verdict may have to fetch from stays.
    pub(super) fn release_retired(&self, state: &mut ContainerState) {
        let mut seen: std::collections::HashSet<u64> =
            state.holds.iter().map(|hold| hold.resource.record.serial).collect();
        let in_use = |Hold { resource, .. }: &Hold| {
            resource.kernel_references.any() || state.record.awaits_check_of(resource.record.serial)
        };
        state.retired.retain(|hold| seen.insert(hold.resource.record.serial) && in_use(hold));
        // While a container has it as an entry, pruning would only slow that container down.
        for hold in state.retired.iter().filter(|hold| hold.retire()) {
            self.cache.prune(&hold.resource);
            self.runtime.spawn(self.cache.clone().reattach(hold.resource.clone(), self.mount.clone()));
        }
    }
}
