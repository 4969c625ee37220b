//! The supervisor's main loop: one server after another, on the same mounts.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use rustix::process::Pid;

use super::link::{Handover, Notice, ServerSpec};
use super::restarts::{Death, RestartPolicy};
use super::supervisor::Supervisor;
use crate::error::{Fault, Result};
use crate::fs::Area;
use crate::{sys, wire};

const START_TIMEOUT: Duration = Duration::from_secs(120);

/// A server's spec with its binary held open, so that replacing the file changes nothing until a reload.
struct Program {
    spec: ServerSpec,
    binary: OwnedFd,
}

/// How one server's life went.
#[derive(Default)]
struct Life {
    started: bool,
    failure: Option<Fault>,
    /// Its successor, and the client that waits to hear how the change went.
    reload: Option<(Program, UnixStream)>,
}

impl Supervisor {
    /// Keeps a server running until the node is to end. Returns the connections of clients that wait for the node's
    /// end.
    pub(super) fn keep_serving(&self, ready: impl FnOnce()) -> Result<Vec<OwnedFd>> {
        let spec = ServerSpec {
            binary: std::env::current_exe()?,
            installed: std::env::current_exe()?,
            settings: serde_json::to_value(&self.settings).map_err(Fault::other)?,
        };
        let mut program = Program { spec, binary: std::fs::File::open("/proc/self/exe")?.into() };
        // During a reload: what to go back to, and whom to tell.
        let (mut fallback, mut client) = (None::<Program>, None::<(UnixStream, Option<Fault>)>);
        let (mut ready, mut waiting, mut policy) = (Some(ready), Vec::new(), RestartPolicy::default());
        loop {
            let (born, successor) = (Instant::now(), ready.is_none());
            let on_start = || {
                ready.take().into_iter().for_each(|ready| ready());
                fallback = None;
                if let Some((client, refusal)) = client.take() {
                    let _ = wire::send(&client, &refusal.map_or(Ok(&program.spec.binary), Err), &[]);
                }
            };
            let (spec, kernel_init, refuse_resent) =
                (program.spec.clone(), self.files.kernel_init, policy.refuses_inherited_requests());
            let (keeps_requests, losses) = (self.in_flight.is_some(), self.scratch.losses());
            let handover =
                Handover { spec, kernel_init, successor, refuse_resent, drops_pages: true, keeps_requests, losses };
            let (life, status) = self.run_server(&program, &handover, on_start, &mut waiting)?;
            let fault = life.failure.unwrap_or_else(|| Fault::other(format!("the server ended with {status}")));
            if self.stop.is_requested() {
                return Ok(waiting);
            } else if let Some((next, asker)) = life.reload {
                tracing::info!(binary = &*next.spec.binary.to_string_lossy(), "reloading");
                (fallback, client) = (Some(std::mem::replace(&mut program, next)), Some((asker, None)));
                continue;
            } else if let Some(previous) = fallback.take() {
                tracing::error!(error = fault.message, "the new server did not start; going back to the old one");
                let refusal = fault.during("The new server did not start, so the old one serves again");
                (program, client) = (previous, client.map(|(asker, _)| (asker, Some(refusal))));
                continue;
            }
            let death = if status.signal() == Some(libc::SIGKILL) { Death::Killed } else { Death::Crashed };
            policy.record(death, if life.started { born.elapsed() } else { Duration::ZERO });
            if ready.is_some() || policy.gives_up() {
                tracing::error!(error = fault.message, "giving up");
                return Err(fault);
            }
            tracing::warn!(%status, "the server ended; starting another");
        }
    }

    fn run_server(
        &self,
        program: &Program,
        handover: &Handover,
        on_start: impl FnOnce(),
        waiting: &mut Vec<OwnedFd>,
    ) -> Result<(Life, ExitStatus)> {
        let (link, theirs) = UnixStream::pair()?;
        // The server sees this pipe close if we are killed.
        let (lifeline, _held) = std::io::pipe()?;
        let mut server = match sys::other_program(program.binary.as_fd(), "server", theirs).spawn() {
            Ok(server) => server,
            Err(error) => return Ok((Life { failure: Some(error.into()), ..Life::default() }, ExitStatus::default())),
        };
        self.stop.watch(Some(Pid::from_child(&server)));
        let kept = [
            self.listener.as_fd(),
            self.files.device.as_fd(),
            self.archives.device.as_fd(),
            self.ledger.as_fd(),
            lifeline.as_fd(),
        ];
        let (locks, in_flight) = (self.locks.iter().map(AsFd::as_fd), self.in_flight.iter().flatten().map(AsFd::as_fd));
        let descriptors: Vec<BorrowedFd<'_>> = kept.into_iter().chain(locks).chain(in_flight).collect();
        let _ = (link.set_read_timeout(Some(START_TIMEOUT)), wire::send(&link, handover, &descriptors));
        let life = self.listen(&link, on_start, waiting);
        if !life.started {
            let _ = server.kill();
        }
        self.stop.watch(None);
        Ok((life, server.wait()?))
    }

    fn notifier(&self, area: Area) -> Notifier {
        if area == Area::Files { &self.files } else { &self.archives }.notifier.clone()
    }

    /// Acts on a server's notices until it ends.
    fn listen(&self, link: &UnixStream, on_start: impl FnOnce(), waiting: &mut Vec<OwnedFd>) -> Life {
        let (mut life, mut on_start) = (Life::default(), Some(on_start));
        while let Ok((notice, attached)) = wire::receive(link) {
            match notice {
                Notice::Started(Err(fault)) => life.failure = Some(fault),
                Notice::Started(Ok(())) => {
                    life.started = link.set_read_timeout(None).is_ok();
                    on_start.take().into_iter().for_each(|on_start| on_start());
                    if self.stop.is_requested() {
                        self.stop.request();
                    }
                }
                Notice::Prune { area, parent, name } => {
                    let notifier = self.notifier(area);
                    close_after(attached, move || drop(notifier.inval_entry(INodeNo(parent), name.as_ref())));
                }
                Notice::DropPages { area, inode, range } => {
                    let (notifier, start, length) = (self.notifier(area), range.start, range.end - range.start);
                    close_after(attached, move || {
                        drop(notifier.inval_inode(INodeNo(inode), start as i64, length as i64))
                    });
                }
                Notice::InvalidateContainer { id, keep_root } => {
                    let (scratch, notifier) = (self.scratch.clone(), self.scratch_notifier.clone());
                    close_after(attached, move || scratch.invalidate(&notifier, id.as_ref(), keep_root));
                }
                Notice::Reloading(spec) => {
                    let attached = <[OwnedFd; 2]>::try_from(attached).ok();
                    life.reload = attached.map(|[binary, client]| (Program { spec, binary }, client.into()));
                }
                Notice::Leaving => {
                    self.stop.expect();
                    waiting.extend(attached);
                }
            }
            let _ = wire::send(link, &(), &[]);
        }
        life
    }
}

/// Runs `action` and then closes `done`. It gets a thread, since it may wait for a request that only the next server
/// answers.
fn close_after(done: Vec<OwnedFd>, action: impl FnOnce() + Send + 'static) {
    let _ = std::thread::Builder::new().spawn(move || {
        action();
        drop(done);
    });
}
