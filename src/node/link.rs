//! What the supervisor and the server say to each other.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::fs::Area;
use crate::fs::session::Greeting;
use crate::wire;

/// Of everything in this file, and of the ledger of opens. A reload cannot cross a change of it.
pub const LINK_VERSION: u32 = 1;

/// What a server is started from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Edition {
    pub binary: PathBuf,
    /// Where the node was started from, which is where a reload looks unless told otherwise.
    pub installed: PathBuf,
    /// [`super::Settings`], which a server may know better than its older supervisor.
    pub settings: serde_json::Value,
}

/// Comes with these descriptors: control socket, `files/`, `archives/`, ledger of opens, lifeline, cache locks.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub edition: Edition,
    pub greeting: Greeting,
    /// Another server has served these mounts.
    pub successor: bool,
}

/// From the server. The supervisor answers each with `()`.
///
/// Invalidations go through the supervisor because they can wait for a lookup, and a server killed in one would wait
/// for its own successor.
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
    /// The server is about to end. Attached are its successor's binary, and the client that asked.
    Reloading(Edition),
    /// The node is to end. An attached descriptor is kept open until it has.
    Leaving,
}

pub struct Supervisor(pub Mutex<UnixStream>);

impl Supervisor {
    pub fn tell(&self, notice: &Notice, descriptors: &[BorrowedFd<'_>]) {
        let link = self.0.lock();
        if wire::send(&link, notice, descriptors).and_then(|()| wire::receive::<()>(&link)).is_err() {
            std::process::exit(1);
        }
    }
}
