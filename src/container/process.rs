//! A process that a container waits for.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::procfs::{Exit, Status};

/// A process, known by its id and its start time, since ids are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub(super) pid: i32,
    started: u64,
}

impl Process {
    /// Stands for any process outside the node's PID namespace. The kernel reports each of them as zero.
    pub const UNSEEN: Self = Self { pid: 0, started: 0 };

    /// The process that has this id now, if any.
    pub fn find(pid: i32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The fields after the command name, which may itself hold brackets and spaces.
        let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?).into_owned();
        Some(Self { pid, started: fields.split_whitespace().nth(19)?.parse().ok()? })
    }

    pub(super) fn exists(&self) -> bool {
        *self == Self::UNSEEN || Self::find(self.pid) == Some(*self)
    }

    /// Whether nothing can change its exit status any more. That is never known of one that cannot be seen.
    pub(super) fn is_ending(&self) -> bool {
        let is_doomed = |status: Status| status.is_exiting() || status.has_fatal_signal();
        *self != Self::UNSEEN && (!self.exists() || Status::of(self.pid).is_none_or(is_doomed))
    }

    pub fn root(&self) -> Option<OwnedFd> {
        let root = rustix::fs::open(format!("/proc/{}/root", self.pid), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        root.ok().filter(|_| self.exists())
    }

    pub(super) async fn exited(self) {
        loop {
            let exit = Exit::of(self.pid);
            let has_come = match exit {
                _ if !self.exists() => true,
                Ok(Exit::Pidfd(descriptor)) => crate::sys::readable(descriptor).await.is_ok(),
                polled => polled.is_ok_and(|exit| exit.comes_within(Duration::ZERO)),
            };
            if has_come {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
