//! The node's control socket: one request and one answer for each connection.

mod caller;
mod client;
mod exporter;
mod protocol;
mod reports;
mod service;

use std::io;
use std::path::Path;

pub use client::{Answer, Client};
pub use protocol::{Owner, Request, ResourceView, Status, Unmount};
pub use service::Service;

pub const SOCKET: &str = "control";

/// Gives `action` a short path to the socket in `directory`, since a socket's address holds only 107 bytes.
pub fn with_socket_path<T>(directory: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::DIRECTORY | rustix::fs::OFlags::CLOEXEC;
    let directory = rustix::fs::open(directory, flags, rustix::fs::Mode::empty())?;
    action(&Path::new(&crate::sys::by_descriptor(&directory)).join(SOCKET))
}
