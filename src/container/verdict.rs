//! Keeping each container's verdict: whether every read of its own processes succeeded.
//!
//! A failure is stored in the container's record before the reader hears of it, so it outlives the server, and no
//! clock is involved. Only the same container's later success at the same read removes it.
//!
//! Some schedulers take a task's own word that it succeeded. Such a task has a *guard*, a process that waits for the
//! task's first failure and then kills it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::failures::{Attempt, Failure, Failures};
use super::readers::{Attribution, Reader, Roots};
use super::{Container, ContainerState, Containers, Problem, Process};
use crate::cache::Resource;
use crate::error::{Fault, Result};
use crate::resource::FetchMode;

/// How long an error is held back for a guard to kill its task.
pub const GUARD_TIMEOUT: Duration = Duration::from_secs(10);
const GUARD_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The failed attempts of all live containers, by inode. Every request consults it, so it never waits for a disk.
#[derive(Default)]
pub struct Outstanding(Mutex<HashMap<u64, Vec<Pending>>>);

struct Pending {
    container: String,
    uid: u32,
    attempt: Attempt,
}

impl Outstanding {
    /// Whether some failure at `inode` is `wanted`, given its container's user and its attempt.
    pub fn any(&self, inode: u64, wanted: impl Fn(u32, &Attempt) -> bool) -> bool {
        self.0.lock().get(&inode).is_some_and(|all| all.iter().any(|pending| wanted(pending.uid, &pending.attempt)))
    }

    /// The failed attempts that `success` repeats.
    pub fn repeated_by(&self, success: &Attempt) -> Vec<Attempt> {
        let inodes = self.0.lock();
        let failed = inodes.get(&success.inode).into_iter().flatten().map(|pending| &pending.attempt);
        failed.filter(|failed| success.repeats(failed)).cloned().collect()
    }

    pub(super) fn replace(&self, container: &Container, old: &Failures, new: &Failures) {
        let mut inodes = self.0.lock();
        for attempt in old.attempts().filter(|attempt| !new.attempts().any(|other| other == *attempt)) {
            let Some(all) = inodes.get_mut(&attempt.inode) else { continue };
            all.retain(|pending| pending.container != container.id || pending.attempt != *attempt);
            if all.is_empty() {
                inodes.remove(&attempt.inode);
            }
        }
        for attempt in new.attempts().filter(|attempt| !old.attempts().any(|other| other == *attempt)) {
            let pending = Pending { container: container.id.clone(), uid: container.uid, attempt: attempt.clone() };
            inodes.entry(attempt.inode).or_default().push(pending);
        }
    }
}

impl Containers {
    fn change_failures(&self, container: &Container, change: impl FnOnce(&mut Failures)) {
        let Ok(mut state) = container.lock_live() else { return };
        let before = state.record.failures.clone();
        change(&mut state.record.failures);
        if state.record.failures != before {
            self.outstanding.replace(container, &before, &state.record.failures);
            state.record.save_verdict(&container.disk);
            container.changed.send_replace(());
        }
    }

    /// Records an error that `reader` is about to get. Returns whether a guard will now kill the reader's task.
    pub fn charge(&self, reader: Reader, resource: &str, attempt: &Attempt, fault: &Fault) -> bool {
        let mut is_guarded = false;
        for Attribution { container, tasks, holds_resource } in self.owners(reader, resource) {
            is_guarded |= !tasks.is_empty();
            // The message may quote the URI, which is shown only to those who declared it.
            let bare = || fault.cause.fault(std::io::Error::from_raw_os_error(fault.cause.errno()).to_string());
            let fault = if holds_resource { fault.clone() } else { bare() };
            let failure = Failure { attempt: Some(attempt.clone()), resource: Some(resource.into()), fault, tasks };
            self.change_failures(&container, |failures| failures.add(failure));
        }
        is_guarded
    }

    pub fn make_good(&self, reader: Reader, resource: &str, success: &Attempt) {
        let owners = self.owners(reader, resource);
        // A reader that the node cannot see may be any of these containers', so its success clears none of them.
        if reader.thread == 0 && owners.len() > 1 {
            return;
        }
        for owner in owners {
            self.change_failures(&owner.container, |failures| failures.make_good(success));
        }
    }

    /// Notes that `reader` opens a member whose bytes are served before their checksum can be checked.
    ///
    /// Returns whether the reader must wait for that check. A guarded task does, since nothing can fail it once it has
    /// reported success, unless it fetches only on demand. If it `may_only_look`, the reads of the member wait instead.
    pub fn note_unchecked(&self, reader: Reader, resource: &str, inode: u64, may_only_look: bool) -> bool {
        let mut must_wait = false;
        for Attribution { container, tasks, .. } in self.owners(reader, resource) {
            let Ok(mut state) = container.lock_live() else { continue };
            let mode = state.record.fetch_mode_of(resource);
            if !tasks.is_empty() && mode != FetchMode::Demand {
                must_wait = true;
                if may_only_look {
                    self.gates.close(inode, &container);
                }
            }
            let noted = state.record.unchecked.get(&inode).copied();
            if noted.is_none_or(|noted| noted == FetchMode::Demand && mode != noted) {
                state.record.unchecked.insert(inode, mode);
                state.record.save_verdict(&container.disk);
            }
        }
        must_wait
    }

    /// Fails the containers that opened the member `inode` before it turned out to be damaged, even if they have
    /// given its resource up since.
    pub fn recall_member(&self, resource: &Resource, inode: u64, fault: &Fault) {
        self.recall(resource, fault, |_, state| state.record.unchecked.contains_key(&inode));
    }

    /// Fails the containers that may have had a cache file open, last at `opened`, when something damaged it.
    pub fn recall_file(&self, resource: &Resource, opened: Instant) {
        self.recall(resource, &damaged_while_open(), |container, state| {
            state.holds(&resource.record.id) && container.existed_at(opened)
        });
    }

    /// Fails every container that holds the resource.
    pub fn recall_all(&self, resource: &Resource, fault: &Fault) {
        self.recall(resource, fault, |_, state| state.holds(&resource.record.id));
    }

    fn recall(&self, resource: &Resource, fault: &Fault, has_read: impl Fn(&Container, &ContainerState) -> bool) {
        let (id, owner) = (&resource.record.id, resource.record.namespace.owner());
        for container in self.all().iter().filter(|container| owner.is_none_or(|uid| uid == container.uid)) {
            let affected = container.lock_live().ok().filter(|state| has_read(container, state));
            let Some(tasks) = affected.map(|state| state.record.guarded.clone()) else { continue };
            let failure = Failure { attempt: None, resource: Some(id.clone()), fault: fault.clone(), tasks };
            self.change_failures(container, |failures| failures.add(failure));
        }
    }

    /// Fails a container whose task outlived the mounts. A supervisor that dies takes them with it, and no server sees
    /// the errors that running tasks then get.
    pub(super) fn note_remount(&self, container: &Container) {
        let roots = container.roots.lock().clone();
        if roots.makers.iter().chain(&roots.guarded).any(Process::exists) {
            let fault = Fault::other("The node went down while the task ran, so the task lost its files")
                .hint("See the node's log, and run the task again");
            let failure = Failure { attempt: None, resource: None, fault, tasks: roots.guarded };
            self.change_failures(container, |failures| failures.add(failure));
        }
    }

    /// Has the guards kill those tasks whose scheduler takes their own exit status, and waits until they have.
    /// Returns whether there are any.
    pub fn stop_tasks(&self, container: &Container, fault: Fault) -> bool {
        let Roots { makers, guarded: mut tasks } = container.roots.lock().clone();
        // The maker of a container asks for the verdict itself.
        tasks.retain(|task| !makers.contains(task) && task.exists());
        if tasks.is_empty() {
            return false;
        }
        let failure = Failure { attempt: None, resource: None, fault, tasks: tasks.clone() };
        self.change_failures(container, |failures| failures.add(failure));
        self.runtime.block_on(await_kill(&tasks));
        true
    }

    /// From now on, a guard waits for the failures of `task`.
    pub fn guard(&self, container: &Container, task: Process) -> Result<()> {
        let mut state = container.lock_live()?;
        state.record.guarded.retain(|other| *other != task && other.exists());
        state.record.guarded.push(task);
        *container.roots.lock() = state.record.roots();
        state.record.save(&container.disk)
    }

    /// Why `task` must be stopped. Empty while it may go on.
    pub fn problems_of(&self, container: &Container, task: Process) -> Result<Vec<Problem>> {
        let record = &container.lock_live()?.record;
        Ok(record.problems(|failure| failure.tasks.contains(&task)))
    }
}

/// Waits until guards have killed these processes or threads, or have had their time.
pub async fn await_kill(victims: &[Process]) {
    let started = Instant::now();
    while started.elapsed() < GUARD_TIMEOUT && !victims.iter().all(Process::is_ending) {
        tokio::time::sleep(GUARD_POLL_INTERVAL).await;
    }
}

pub(super) fn damaged_while_open() -> Fault {
    Fault::other("its cached copy was changed by something else while it was open, so wrong bytes may have been read")
        .hint("Run the task again, and keep other programs out of the cache directory")
}
