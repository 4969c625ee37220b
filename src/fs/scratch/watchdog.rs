//! Keeps a disk that hangs from blocking every user's renames.
//!
//! Linux lets a mount have one rename between directories at a time. A rename takes that lock first, and then the locks
//! of its directories and files. If a call that hangs on a disk holds one of those, the rename waits with the mount's
//! lock in hand, and the node never hears of it.
//!
//! So while any call is slow, a helper process renames between two empty *probe directories* in the mount's root, which
//! shows whether the lock is free. If it stays taken, the calls that hang on a stalled disk are abandoned, and the
//! kernel releases their locks. As long as the lock is free, a call waits for its disk for as long as that takes.

use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::INodeNo;

use super::helper::{self, Errand};
use super::workdir::Workdir;
use super::{Refusal, Scratch, volume};
use crate::error::Fault;

/// The probe directories have the inode numbers from the root's up to this one.
pub const LAST_RESERVED_INODE: INodeNo = INodeNo(3);
const PROBE_DIRECTORIES: [(&str, INodeNo); 2] = [(".probe-from", INodeNo(2)), (".probe-to", LAST_RESERVED_INODE)];
/// A call is slow after this long, and slow calls are looked for this often.
const SLOW: Duration = Duration::from_secs(1);
/// The lock may be taken for this long. A rename that the node has heard of gives up by itself a little earlier.
const LOCK_TIMEOUT: Duration = volume::TIMEOUT.saturating_add(Duration::from_secs(5));
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub fn probe_directory_named(name: &OsStr) -> Option<INodeNo> {
    PROBE_DIRECTORIES.iter().find(|(known, _)| name == *known).map(|(_, inode)| *inode)
}

pub fn start(scratch: Arc<Scratch>) -> io::Result<()> {
    let watch = move || {
        loop {
            std::thread::sleep(SLOW);
            if !waiting_for(&scratch, SLOW).is_empty()
                && let Err(error) = free_rename_lock(&scratch)
            {
                let fault = Fault::from(error).during("cannot check whether renames are blocked");
                scratch.log.add(scratch.root.uid, String::new(), Refusal::of(libc::EIO, fault));
            }
        }
    };
    std::thread::Builder::new().name("watchdog".into()).spawn(watch).map(drop)
}

/// The working directories in which a request has gone unanswered for `time`.
fn waiting_for(scratch: &Scratch, time: Duration) -> Vec<Arc<Workdir>> {
    scratch.workdirs.lock().values().filter(|workdir| workdir.calls.has_waited(time)).cloned().collect()
}

/// Returns once the mount's rename lock has been free.
fn free_rename_lock(scratch: &Scratch) -> io::Result<()> {
    let [from, to] = PROBE_DIRECTORIES.map(|(directory, _)| format!("{directory}/absent"));
    let (mut probe, began) = (helper::start(&scratch.mount, Errand::Rename { from, to })?, Instant::now());
    while probe.try_wait()?.is_none() {
        if began.elapsed() > LOCK_TIMEOUT {
            // The kernel does not say which call the rename waits for, so any of these may be the one.
            for workdir in waiting_for(scratch, LOCK_TIMEOUT).iter().filter(|it| it.quota.volume.is_stalled()) {
                workdir.note(Refusal::of_hung_disk());
                // The server may be waiting for the same disk.
                let (server, name) = (scratch.server.clone(), workdir.name.clone());
                let _ =
                    std::thread::Builder::new().spawn(move || server.note_loss(&name, Refusal::of_hung_disk().fault));
                workdir.calls.abandon_all();
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
