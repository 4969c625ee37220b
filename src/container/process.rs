//! A process that a container waits for.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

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

    pub(super) fn root(&self) -> Option<OwnedFd> {
        let root = rustix::fs::open(format!("/proc/{}/root", self.pid), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        root.ok().filter(|_| self.exists())
    }

    pub(super) async fn exited(self) {
        loop {
            let handle = Pid::from_raw(self.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            if !self.exists() {
                return;
            }
            if let Some(handle) = handle
                && crate::sys::readable(handle).await.is_ok()
            {
                return;
            }
            // No pidfd could be opened, for lack of descriptors or before Linux 5.3, so the process is polled.
            if crate::procfs::Status::of(self.pid).is_some_and(|status| status.has_wholly_exited()) {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
