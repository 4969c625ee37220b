//! What `/proc` says about a process that may be waiting for us.
//!
//! Its `status` takes none of the process's locks. Its `environ`, `cmdline` and `maps` take one that a page fault
//! holds, so reading them while the fault waits for our answer could deadlock.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::sys;
use crate::tree::Directory;

/// How often a process is looked at where the kernel cannot report its exit.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Signals that do not end a process even when it has no handler for them.
const HARMLESS: [i32; 8] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

/// The `status` file of a process or a thread.
pub struct Status(String);

impl Status {
    pub fn of(thread: i32) -> Option<Self> {
        Some(Self(String::from_utf8_lossy(&std::fs::read(format!("/proc/{thread}/status")).ok()?).into_owned()))
    }

    fn words(&self, field: &str) -> std::str::SplitWhitespace<'_> {
        self.0.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default().split_whitespace()
    }

    fn number<T: std::str::FromStr>(&self, field: &str) -> Option<T> {
        self.words(field).next()?.parse().ok()
    }

    pub fn pid(&self) -> Option<i32> {
        self.number("Tgid:")
    }

    /// Its id in its own PID namespace.
    pub fn inner_pid(&self) -> Option<i32> {
        self.words("NStgid:").next_back()?.parse().ok()
    }

    pub fn real_uid(&self) -> Option<u32> {
        self.number("Uid:")
    }

    /// The ids of its process group and its session.
    pub fn leaders(&self) -> impl Iterator<Item = i32> {
        ["NSpgid:", "NSsid:"].into_iter().filter_map(|field| self.number(field))
    }

    fn parent(&self) -> Option<i32> {
        self.number("PPid:").filter(|pid| *pid != 0)
    }

    fn has_exited(&self) -> bool {
        matches!(self.words("State:").next(), Some("Z" | "X"))
    }

    /// A process whose first thread has exited lives on in its others.
    fn has_wholly_exited(&self) -> bool {
        self.has_exited() && self.number("Threads:").is_none_or(|threads: u32| threads <= 1)
    }

    /// A process gives up its memory early in its exit, and only then waits for its mappings to be written.
    pub fn is_exiting(&self) -> bool {
        self.words("VmSize:").next().is_none()
    }

    pub fn has_fatal_signal(&self) -> bool {
        let mask = |field| self.words(field).next().and_then(|value| u64::from_str_radix(value, 16).ok()).unwrap_or(0);
        let harmless = HARMLESS.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
        (mask("SigPnd:") | mask("ShdPnd:")) & !(mask("SigBlk:") | mask("SigIgn:") | mask("SigCgt:") | harmless) != 0
    }
}

/// The exit of a process that need not be a child. A later process with the same id is not taken for it.
pub enum Exit {
    Pidfd(OwnedFd),
    /// Before Linux 5.3: its directory in `/proc`, which is empty once it has been reaped.
    Polled(Directory),
}

impl Exit {
    pub fn of(pid: i32) -> io::Result<Self> {
        match pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty()) {
            Err(Errno::NOSYS | Errno::PERM) => Directory::open(format!("/proc/{pid}").as_ref()).map(Self::Polled),
            opened => Ok(Self::Pidfd(opened?)),
        }
    }

    /// Waits for it. Returns false if the time runs out, and may do so if a signal comes first.
    pub fn comes_within(&self, time: Duration) -> bool {
        let directory = match self {
            Self::Pidfd(descriptor) => return sys::readable_within(descriptor.as_fd(), time),
            Self::Polled(directory) => directory,
        };
        let has_come = || match std::fs::read(directory.path("status")) {
            Ok(bytes) => Status(String::from_utf8_lossy(&bytes).into_owned()).has_wholly_exited(),
            Err(error) => matches!(Errno::from_io_error(&error), Some(Errno::SRCH | Errno::NOENT)),
        };
        let started = Instant::now();
        while !has_come() {
            if started.elapsed() >= time {
                return false;
            }
            std::thread::sleep(EXIT_POLL_INTERVAL);
        }
        true
    }
}

/// The process that `thread` belongs to and then its ancestors, as far as they can be seen.
pub fn lineage(thread: i32) -> Vec<Status> {
    let mut lineage = Vec::from_iter(Status::of(thread));
    while let Some(parent) = lineage.last().and_then(Status::parent) {
        if let Some(status) = Status::of(parent).filter(|status| status.pid() == Some(parent)) {
            lineage.push(status);
            continue;
        }
        // The parent has just exited, and its children have a new one. Or else it is hidden from us.
        let again = lineage.pop().and_then(|child| Status::of(child.pid()?));
        let is_hidden = again.as_ref().is_some_and(|child| child.parent() == Some(parent));
        lineage.extend(again);
        if is_hidden {
            break;
        }
    }
    lineage
}

/// The children of all of a process's threads.
pub fn children(pid: i32) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<String> =
        threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("children"))).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).flat_map(str::parse).collect()
}

pub fn files_open_for_writing(pid: i32) -> impl Iterator<Item = PathBuf> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // A descriptor's link has its owner's write bit if it was opened for writing.
    let writable = descriptors.filter(|link| link.metadata().is_ok_and(|it| it.mode() & 0o200 != 0));
    writable.flat_map(|link| link.path().read_link())
}

/// The number of the system call in which `thread` sleeps. Only those who may trace it are told.
///
/// A thread that has just made its request may not be asleep yet, and is given `patience` for that.
pub fn system_call(thread: i32, patience: Duration) -> std::io::Result<Option<libc::c_long>> {
    let started = Instant::now();
    loop {
        let line = std::fs::read_to_string(format!("/proc/{thread}/syscall"))?;
        if !line.starts_with("running") || started.elapsed() > patience {
            return Ok(line.split_whitespace().next().and_then(|number| number.parse().ok()));
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}

pub fn cgroups(pid: i32) -> Option<Vec<u8>> {
    std::fs::read(format!("/proc/{pid}/cgroup")).ok()
}
