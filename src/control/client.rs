//! Asking a node.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;

use super::protocol::Envelope;
use super::{Request, with_socket_path};
use crate::error::{Cause, Fault, Result};
use crate::{sys, wire};

/// How often a request is sent. A server that dies drops its connections, and its successor takes the request again.
const TRIES: u32 = 20;

#[derive(Clone)]
pub struct Client {
    pub directory: PathBuf,
    /// Starts the node, for one that comes and goes on demand.
    start: Option<fn(&Path) -> Result<()>>,
}

pub struct Answer<T> {
    pub value: T,
    pub descriptor: Option<OwnedFd>,
    pub connection: UnixStream,
}

impl Client {
    pub fn new(directory: PathBuf, start: Option<fn(&Path) -> Result<()>>) -> Self {
        Self { directory, start }
    }

    pub fn connect(directory: &Path) -> io::Result<UnixStream> {
        with_socket_path(directory, |path| UnixStream::connect(path))
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.ask_fully(request, None).map(|answer| answer.value)
    }

    pub fn ask_fully<T: DeserializeOwned>(&self, request: &Request, timeout: Option<Duration>) -> Result<Answer<T>> {
        self.exchange(request, timeout, |_| {})
    }

    /// Calls `tick` after each `interval` that passes without an answer.
    pub fn ask_ticking<T: DeserializeOwned>(
        &self,
        request: &Request,
        interval: Duration,
        mut tick: impl FnMut(),
    ) -> Result<Answer<T>> {
        self.exchange(request, None, |connection| {
            while !sys::readable_within(connection.as_fd(), interval) {
                tick();
            }
        })
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        request: &Request,
        timeout: Option<Duration>,
        mut wait: impl FnMut(&UnixStream),
    ) -> Result<Answer<T>> {
        let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let mut last = Fault::other("The node did not answer");
        for attempt in 0..TRIES {
            std::thread::sleep(Duration::from_millis(10) * attempt);
            let connection = match (Self::connect(&self.directory), self.start) {
                (Ok(connection), _) => connection,
                (Err(_), Some(start)) => {
                    start(&self.directory)?;
                    let Ok(connection) = Self::connect(&self.directory) else { continue };
                    connection
                }
                (Err(error), None) => return Err(self.unreachable(&error)),
            };
            connection.set_read_timeout(timeout)?;
            let sent = wire::send(&connection, &Envelope { protocol: request.protocol(), request }, &[root.as_fd()]);
            // A node that refuses a request unread still says why.
            let sent = sent.or_else(|error| if is_hang_up(&error) { Ok(()) } else { Err(error) });
            match sent.map(|()| wait(&connection)).and_then(|()| wire::receive::<Result<T>>(&connection)) {
                Ok((Ok(value), mut descriptors)) => {
                    return Ok(Answer { value, descriptor: descriptors.pop(), connection });
                }
                // A personal node that is just leaving makes way for a new one.
                Ok((Err(fault), _)) if fault.cause == Cause::Transient && self.start.is_some() => last = fault,
                Ok((Err(fault), _)) => return Err(fault),
                Err(error) if is_hang_up(&error) => {}
                Err(error) => return Err(Fault::from(error).during("Cannot talk to the node")),
            }
        }
        Err(last)
    }

    fn unreachable(&self, error: &io::Error) -> Fault {
        let directory = self.directory.display();
        if error.kind() == io::ErrorKind::PermissionDenied {
            return Cause::Refused
                .fault(format!("The node at `{directory}` belongs to another user"))
                .hint("Only a node mounted by root serves other users");
        }
        Fault::other(format!("No node is running at `{directory}`"))
            .hint(format!("Start it with `sidefs mount {directory}` and, if it ran before, the same options"))
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
