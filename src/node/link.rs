//! What the supervisor and the server say to each other.

use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::error::{Fault, Result};
use crate::fs::Area;
use crate::fs::session::KernelInit;
use crate::wire;

/// The version of the messages in this file and of the ledger of opens. A reload is refused if it differs.
pub const LINK_VERSION: u32 = 1;
/// The same with [`Handover::keeps_requests`], and the layout of those files. A binary that knows only the first would
/// leave its predecessor's requests unanswered.
pub const KEEPING_LINK_VERSION: u32 = 2;
/// The same with [`Settings::seats`]. A binary that knows only the others would take a shared cache for its own.
pub const SHARING_LINK_VERSION: u32 = 3;

/// The least version that a node's server must know.
pub fn version(keeps_requests: bool, settings: &Settings) -> u32 {
    match keeps_requests {
        _ if !settings.seats.is_empty() => SHARING_LINK_VERSION,
        true => KEEPING_LINK_VERSION,
        false => LINK_VERSION,
    }
}

/// The binary and the settings that a server is started with.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServerSpec {
    pub binary: PathBuf,
    /// Where the node was started from, which is where a reload looks unless told otherwise.
    pub installed: PathBuf,
    /// [`Settings`], which a server may know better than its older supervisor.
    pub settings: serde_json::Value,
}

/// The supervisor's first message to a server.
///
/// It comes with these descriptors: control socket, `files/`, `archives/`, ledger of opens, lifeline, cache locks.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    #[serde(rename = "edition")]
    pub spec: ServerSpec,
    #[serde(rename = "greeting")]
    pub kernel_init: KernelInit,
    /// Another server has served these mounts.
    pub successor: bool,
    /// Servers keep dying, so this one is to fail the requests that it inherits.
    #[serde(default)]
    pub refuse_resent: bool,
    /// The supervisor knows [`Notice::DropPages`]. One that started before an upgrade may not.
    #[serde(default)]
    pub drops_pages: bool,
    /// The kernel cannot resend. Two more descriptors come last: the files that hold the requests in flight on `files/`
    /// and on `archives/`.
    #[serde(default)]
    pub keeps_requests: bool,
    /// The containers that have lost output, which the last server may not have heard or stored. The new one notes them
    /// before it answers anyone, so that no `rebind` can come between a loss and its directory.
    #[serde(default)]
    pub losses: Vec<(String, Fault)>,
}

/// A message from the server. The supervisor answers each with `()`.
///
/// Invalidations go through the supervisor because they can wait for a lookup, and a server killed in one would wait
/// for its own successor. Each comes with the end of a pipe, which is closed when it is done.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Started(Result<()>),
    Prune {
        area: Area,
        parent: u64,
        name: String,
    },
    InvalidateContainer {
        id: String,
        keep_root: bool,
    },
    /// An empty range means the whole file.
    DropPages {
        area: Area,
        inode: u64,
        range: Range<u64>,
    },
    /// The server is about to end. Attached are its successor's binary, and the client that asked.
    Reloading(ServerSpec),
    /// The node is to end. An attached descriptor is kept open until it has.
    Leaving,
}

/// The server's end of its connection to the supervisor.
pub struct SupervisorLink(pub Mutex<UnixStream>);

impl SupervisorLink {
    /// Waits for the invalidation without holding the link, since it may take as long as some user's disk or source.
    pub fn invalidate(&self, notice: &Notice) {
        let Ok((mut done, theirs)) = std::io::pipe() else { return self.tell(notice, &[]) };
        self.tell(notice, &[theirs.as_fd()]);
        drop(theirs);
        let _ = done.read_to_end(&mut Vec::new());
    }

    pub fn tell(&self, notice: &Notice, descriptors: &[BorrowedFd<'_>]) {
        let link = self.0.lock();
        if wire::send(&link, notice, descriptors).and_then(|()| wire::receive::<()>(&link)).is_err() {
            std::process::exit(1);
        }
    }
}
