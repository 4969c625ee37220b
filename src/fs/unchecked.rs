//! Settling what a container has read of members that are served before their checksum can be checked.
//!
//! The kernel's cache hides a task's reads, and `archives/` sees no opens. So such a member's attributes are never
//! cached, and a container counts as its reader if one of its processes asks for them in order to open it. The kernel
//! holds no lock during that request, as it does during a lookup, so one reader's wait holds up no other.
//!
//! A node that may not trace the process cannot tell an open from a `stat`, which must fetch nothing. There the wait
//! comes at the first read.

use std::sync::Arc;
use std::time::Duration;

use fuser::INodeNo;

use super::Outcomes;
use super::layout::Inode;
use crate::cache::{Cache, Resource};
use crate::container::{Container, Containers, Problem, Reader};
use crate::content::Awaiting;
use crate::error::{Cause, Result};
use crate::procfs;
use crate::resource::FetchMode;

/// How long `/proc` may take to name a reader's system call. Before Linux 5.7, it cannot while the reader is in `execve`.
const PROC_TIMEOUT: Duration = Duration::from_secs(2);

/// The system calls that follow a path without opening its file.
const LOOKS: &[libc::c_long] = &[
    libc::SYS_statx,
    libc::SYS_newfstatat,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_readlinkat,
    libc::SYS_getxattr,
    libc::SYS_lgetxattr,
    libc::SYS_listxattr,
    libc::SYS_llistxattr,
];
#[cfg(target_arch = "x86_64")]
const OLDER_LOOKS: &[libc::c_long] = &[libc::SYS_stat, libc::SYS_lstat, libc::SYS_access, libc::SYS_readlink];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_LOOKS: &[libc::c_long] = &[];

/// Why a thread asks for a member's attributes.
#[derive(Debug, PartialEq, Eq)]
enum Intent {
    Look,
    Open,
    /// The node may not trace the thread.
    Hidden,
}

/// Any other doubt counts as an open. That holds up only the thread itself, while a gate would hold up other users.
async fn intent_of(thread: i32) -> Intent {
    let call = tokio::task::spawn_blocking(move || procfs::system_call(thread, PROC_TIMEOUT));
    match tokio::time::timeout(PROC_TIMEOUT, call).await {
        Ok(Ok(Ok(Some(call)))) if LOOKS.contains(&call) || OLDER_LOOKS.contains(&call) => Intent::Look,
        Ok(Ok(Err(error))) if error.kind() == std::io::ErrorKind::PermissionDenied => Intent::Hidden,
        _ => Intent::Open,
    }
}

/// Books a request for the attributes of the unchecked member `inode`, unless it is known not to be for an open.
pub(super) async fn note_stat(cache: &Cache, outcomes: &Outcomes, reader: Reader, inode: INodeNo) -> Result<()> {
    match intent_of(reader.thread).await {
        Intent::Look => Ok(()),
        intent => note_open(cache, outcomes, reader, inode, intent == Intent::Hidden).await,
    }
}

/// Books an open of the unchecked member `inode`, and makes the check at once for a reader that cannot be failed later.
pub(super) async fn note_open(
    cache: &Cache,
    outcomes: &Outcomes,
    reader: Reader,
    inode: INodeNo,
    may_only_look: bool,
) -> Result<()> {
    let note = move |containers: &Containers, id: &str| containers.note_unchecked(reader, id, inode.0, may_only_look);
    if outcomes.book(reader, inode.0, note).await {
        // The gate that has just been closed does not keep back what the kernel has already.
        check(cache, outcomes, inode, if may_only_look { Awaiting::IfServed } else { Awaiting::Always }).await?;
    }
    Ok(())
}

/// Keeps back bytes of `inode` while a guarded task could get them unchecked.
///
/// Call it once they have been read. Then a gate that closes later finds that some have been served.
pub(super) async fn pass_gate(cache: &Cache, outcomes: &Outcomes, inode: INodeNo) -> Result<()> {
    if outcomes.containers.gates.is_closed(inode.0) {
        check(cache, outcomes, inode, Awaiting::Always).await?;
    }
    Ok(())
}

async fn check(cache: &Cache, outcomes: &Outcomes, inode: INodeNo, awaiting: Awaiting) -> Result<()> {
    if let Some((resource, node)) = member(cache, inode)
        && resource.check_member(node, awaiting).await?
    {
        outcomes.containers.gates.open(inode.0);
    }
    Ok(())
}

fn member(cache: &Cache, inode: INodeNo) -> Option<(Arc<Resource>, u32)> {
    let Inode::Member { serial, node } = Inode::of(inode) else { return None };
    Some((cache.by_serial(serial)?, node))
}

/// Checks the members that `container` opened, and fails the readers of each that is damaged.
///
/// With `may_fetch`, it waits for those that the container's own fetch mode brings whole, and returns why any of them
/// could not be fetched. Other members are checked only if they have wholly arrived.
pub async fn check_members(
    cache: &Cache,
    containers: &Containers,
    container: &Container,
    may_fetch: bool,
) -> Vec<Problem> {
    let mut obstacles = Vec::new();
    for (inode, mode) in container.unchecked() {
        let Some((resource, node)) = member(cache, INodeNo(inode)) else { continue };
        let waits = may_fetch && mode != FetchMode::Demand;
        match resource.check_member(node, if waits { Awaiting::IfServed } else { Awaiting::Never }).await {
            Err(fault) if fault.cause == Cause::Damaged => containers.recall_member(&resource, inode, &fault),
            Err(fault) if waits => {
                let sum = if resource.record.is_tree() && !resource.record.directory { "CRC" } else { "SHA-256" };
                let step = format!("Cannot check the {sum} of what the task read from `{}`", resource.record.name());
                obstacles.push(Problem::new(fault.during(step)));
            }
            Ok(true) => container.note_checked(inode),
            _ => {}
        }
    }
    obstacles
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[tokio::test]
    async fn a_thread_whose_system_call_is_not_named_in_time_counts_as_opening() {
        let mut shell = Command::new("sh");
        let mut busy = shell.args(["-c", "echo; while :; do :; done"]).stdout(Stdio::piped()).spawn().unwrap();
        busy.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let intent = intent_of(busy.id() as i32).await;
        busy.kill().and_then(|()| busy.wait()).unwrap();
        assert_eq!(intent, Intent::Open);
    }
}
