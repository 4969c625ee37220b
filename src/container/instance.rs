//! One container, as the server keeps it in memory.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Process;
use super::readers::Roots;
use super::record::Record;
use super::share::Claim;
use super::view::Outline;
use crate::cache::{Disk, Hold};
use crate::error::{Cause, Fault, Result};
use crate::resource::FetchMode;

pub struct Container {
    pub id: String,
    pub uid: u32,
    /// Who asked for it: its user, or a scheduler.
    pub creator: u32,
    pub(super) disk: Arc<Disk>,
    pub(super) live: AtomicBool,
    /// When it was made, unless an earlier server made it.
    pub(super) made: Option<Instant>,
    /// A copy from the record, since `state` may be locked for as long as its disk takes.
    pub(super) roots: Mutex<Roots>,
    /// Another such copy, for listings.
    pub(super) outline: Mutex<Outline>,
    /// Signalled when it fails or ends.
    pub(super) changed: watch::Sender<()>,
    pub(super) state: Mutex<ContainerState>,
}

/// The part of a container that changes.
pub(super) struct ContainerState {
    pub(super) record: Record,
    pub(super) holds: Vec<Hold>,
    /// Resources replaced by a rebind, which a process may still have open.
    pub(super) retired: Vec<Hold>,
    /// Its part of the user's share of entries, for as long as it is live.
    pub(super) claim: Option<Claim>,
    pub(super) removed: bool,
    /// The record's loss was noted while the disk hung.
    has_unsaved_loss: bool,
}

impl ContainerState {
    pub(super) fn holds(&self, resource: &str) -> bool {
        self.holds.iter().chain(&self.retired).any(|hold| hold.resource.record.id == resource)
    }
}

impl Container {
    pub(super) fn new(
        record: Record,
        disk: Arc<Disk>,
        holds: Vec<Hold>,
        retired: Vec<Hold>,
        made: Option<Instant>,
    ) -> Arc<Self> {
        let (id, uid, creator) = (record.id.clone(), record.identity.uid, record.creator);
        let live = record.finished.is_none().into();
        Arc::new(Self {
            id,
            uid,
            creator,
            disk,
            live,
            made,
            roots: Mutex::new(record.roots()),
            outline: Mutex::new(record.outline()),
            changed: watch::Sender::default(),
            state: Mutex::new(ContainerState {
                record,
                holds,
                retired,
                claim: None,
                removed: false,
                has_unsaved_loss: false,
            }),
        })
    }

    pub fn is_live(&self) -> bool {
        self.live.load(Ordering::Relaxed)
    }

    pub(super) fn holds(&self, resource: &str) -> bool {
        self.state.lock().holds(resource)
    }

    pub fn has_token(&self, token: &str) -> bool {
        token_fits(token, &self.state.lock().record.token)
    }

    /// The inodes of the members that it opened before their checksums could be checked, with their fetch modes.
    pub fn unchecked(&self) -> BTreeMap<u64, FetchMode> {
        self.lock_live().map(|state| state.record.unchecked.clone()).unwrap_or_default()
    }

    /// Notes that the member `inode` has passed its check.
    pub fn note_checked(&self, inode: u64) {
        if let Ok(mut state) = self.lock_live() {
            state.record.unchecked.remove(&inode);
        }
    }

    /// Notes that its working directory does not hold all that its task wrote.
    pub fn note_loss(&self, fault: Fault) {
        let mut state = self.state.lock();
        if state.record.loss.is_none() && !state.removed {
            (state.record.loss, state.has_unsaved_loss) = (Some(fault), true);
            self.save_loss(&mut state);
        }
    }

    /// Saves a loss that is not saved yet. Nothing may wait for a hung disk with the container's lock, so then it is
    /// left for a later call.
    pub(super) fn save_loss(&self, state: &mut ContainerState) {
        if !self.disk.is_stalled() && !state.removed && std::mem::take(&mut state.has_unsaved_loss) {
            state.record.save_verdict(&self.disk);
        }
    }

    pub(super) fn existed_at(&self, time: Instant) -> bool {
        self.made.is_none_or(|made| made <= time)
    }

    /// Signalled whenever it fails or ends.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub(super) fn directory(&self) -> PathBuf {
        self.disk.scratch().join(&self.id)
    }

    pub fn app(&self) -> String {
        self.state.lock().record.app.clone()
    }

    pub(super) fn lock_live(&self) -> Result<parking_lot::MutexGuard<'_, ContainerState>> {
        let state = self.state.lock();
        if self.is_live() {
            Ok(state)
        } else {
            Err(Cause::Missing.fault(format!("The container `{}` has finished", self.id)))
        }
    }

    /// From now on the container also waits for `task`.
    pub fn adopt(&self, task: Process) -> Result<()> {
        let mut state = self.lock_live()?;
        state.record.watched.truncate(1);
        state.record.watched.push(task);
        *self.roots.lock() = state.record.roots();
        state.record.save(&self.disk)
    }
}

/// Whether a client that was told the token `known` means the container whose token is `actual`.
///
/// A server from before an upgrade told its clients no token, so an empty one fits every container.
pub fn token_fits(known: &str, actual: &str) -> bool {
    known.is_empty() || known == actual
}
