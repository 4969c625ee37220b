//! The server's end of one worker: starts the process, sends it jobs and notices when it dies or freezes.
//!
//! Each worker has two threads here, one for each direction, so a worker that stops reading or floods its socket holds
//! up nothing else. Neither direction queues without bound.

use std::any::Any;
use std::collections::HashMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc::Sender;

use super::budget::{Budget, Purpose};
use super::identity::SEARCH_PATH;
use super::protocol::{FromWorker, HEARTBEAT, Hello, ToWorker};
use super::role::{Profile, Role, lower_priority};
use super::roster::Roster;
use super::staging::Staging;
use super::vetting::Expected;
use super::view::View;
use super::{Call, Event, Identity, Slot};
use crate::config::Config;
use crate::error::{Fault, Result};
use crate::scheduler::pool::{Claim, Permit};
use crate::source::{OriginId, Policy};
use crate::{sys, wire};

/// Only listings are larger. They are charged to the memory budget while they are read.
const LARGE_MESSAGE_BYTES: usize = 1 << 20;
/// A worker has a message ready before it sends any of it, so it has no reason to hold the budget for longer.
const LARGE_MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// A large message is in memory as the worker's text, as the server's, and as a value.
const LARGE_MESSAGE_COPIES: u64 = 3;
/// A worker's word that it is shut out of an origin is passed on at most this often.
const NOTICE_INTERVAL: Duration = Duration::from_millis(20);
/// A worker that leaves so many of those unread gets no more.
const MAX_UNSENT_NOTICES: usize = 8;

/// The process ends when this is dropped.
pub(super) struct Worker {
    pub link: Arc<Link>,
    outbox: mpsc::Sender<Outgoing>,
    started: Instant,
    /// Shared with its unsent notices, which are counted by it.
    notices: Arc<()>,
}

/// What a worker's two threads share with those who give it jobs.
pub(super) struct Link {
    socket: UnixStream,
    calls: Mutex<Calls>,
}

/// A message keeps its job's slot until it is sent, since it may hold descriptors until then.
type Outgoing = (ToWorker, Vec<OwnedFd>, Arc<dyn Any + Send + Sync>);

struct Calls {
    open: HashMap<u64, OpenCall>,
    next_id: u64,
    last_used: Instant,
    life: Life,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    Ending,
    Exited,
}

/// A job that the worker has not ended yet, whether or not anybody still waits for it.
pub(super) struct OpenCall {
    pub events: Sender<Event>,
    pub expected: Expected,
    /// The [`Call`] owns it, so nothing is copied once the caller and its reservation have gone.
    pub staging: Weak<Staging>,
    /// Why the job fails whatever it reports from now on.
    pub failure: Option<Fault>,
    pub _slot: Slot,
    pub _extra_memory: Option<Permit>,
}

impl Worker {
    /// Starts the process. `memory` is held until it has exited.
    pub fn spawn(profile: &Profile, roster: &Arc<Roster>, memory: Option<Permit>) -> Result<Self> {
        let (config, budget, roster) = (&roster.config, roster.budget.clone(), Arc::downgrade(roster));
        let (socket, theirs) = UnixStream::pair()?;
        // A user can stop their own worker; that must not leave readers waiting for ever.
        socket.set_read_timeout(Some(config.timeout + 3 * HEARTBEAT))?;
        if profile.is_staged() {
            // The least that the kernel allows holds six reports, so the worker cannot stage far ahead of the copying.
            rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 0).map_err(io::Error::from)?;
        }
        // The server's standard error is the node's log, which no other user may write to.
        let log = if profile.is_owners() { Stdio::inherit() } else { Stdio::null() };
        let environment = profile.identity.environment().iter().filter(|(name, _)| *name != SEARCH_PATH);
        let child = sys::own_program("worker", theirs).env_clear().envs(environment).stderr(log).spawn()?;

        let calls = Calls { open: HashMap::new(), next_id: 0, last_used: Instant::now(), life: Life::Running };
        let link = Arc::new(Link { socket, calls: Mutex::new(calls) });
        let (outbox, queue) = mpsc::channel();
        let worker = Self { link: link.clone(), outbox, started: Instant::now(), notices: Arc::default() };
        let listener =
            Listener { link: link.clone(), profile: profile.clone(), budget, roster, runtime: Handle::current() };
        std::thread::Builder::new().name("worker-in".into()).spawn(move || {
            listener.listen();
            listener.link.reap(child);
            drop(memory);
        })?;
        let (hello, view) = (hello(profile, config), profile.view.clone());
        std::thread::Builder::new().name("worker-out".into()).spawn(move || link.send_all(&hello, view, queue))?;
        Ok(worker)
    }

    /// Registers a job, and returns its id. If the worker has died, the job's events end at once.
    pub fn open(&self, call: OpenCall) -> u64 {
        let mut calls = self.link.calls.lock();
        calls.next_id += 1;
        calls.last_used = Instant::now();
        let id = calls.next_id;
        if calls.life == Life::Running {
            calls.open.insert(id, call);
        }
        id
    }

    pub fn send(&self, message: ToWorker, descriptors: Vec<OwnedFd>, slot: &Arc<Slot>) {
        let _ = self.outbox.send((message, descriptors, slot.clone()));
    }

    pub fn ask_to_make_way(&self, origin: OriginId) {
        if Arc::strong_count(&self.notices) <= MAX_UNSENT_NOTICES {
            let _ = self.outbox.send((ToWorker::MakeWay(origin), Vec::new(), self.notices.clone()));
        }
    }

    pub fn is_alive(&self) -> bool {
        self.link.calls.lock().life == Life::Running
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Since a job last started or ended.
    pub fn time_since_last_job(&self) -> Duration {
        self.link.calls.lock().last_used.elapsed()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.link.hang_up();
    }
}

fn hello(profile: &Profile, config: &Config) -> Hello {
    let Identity { uid, gid, groups, properties, anonymous, is_confined, .. } = Identity::clone(&profile.identity);
    Hello {
        role: profile.role,
        uid,
        gid,
        groups,
        properties,
        anonymous,
        timeout: config.timeout,
        // A container that an older release recorded has only its root to show for it.
        policy: Policy { is_confined: is_confined || profile.view.is_some() && !config.is_personal, ..config.policy() },
        has_other_root: profile.identity.has_other_root,
        is_home_lent: profile.identity.is_home_lent,
        search_path: profile.identity.environment().get(SEARCH_PATH).cloned(),
        paced: config.max_bandwidth.is_some(),
        max_threads: profile.max_threads(),
        is_staged: profile.is_staged(),
    }
}

impl Link {
    /// Ends the process and both threads.
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn has_exited(&self) -> bool {
        self.calls.lock().life == Life::Exited
    }

    fn send_all(&self, hello: &Hello, view: Option<View>, queue: mpsc::Receiver<Outgoing>) {
        let _ = wire::send(&self.socket, hello, view.as_ref().map(|view| view.root.as_fd()).as_slice());
        for (message, descriptors, _slot) in queue {
            let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
            if wire::send(&self.socket, &message, &descriptors).is_err() {
                break;
            }
        }
        self.hang_up();
    }

    fn reap(&self, mut child: Child) {
        self.calls.lock().life = Life::Ending;
        // Its jobs end only when it can write no more, since their ranges are then given to another worker.
        let _ = (child.kill(), child.wait());
        self.hang_up();
        let mut calls = self.calls.lock();
        calls.open.clear();
        calls.life = Life::Exited;
    }
}

/// The thread that reads what one worker says.
struct Listener {
    link: Arc<Link>,
    profile: Profile,
    budget: Arc<Budget>,
    roster: Weak<Roster>,
    runtime: Handle,
}

impl Listener {
    /// Passes events on to their jobs, until the worker ends, falls silent or sends what is no message.
    fn listen(&self) {
        if self.profile.is_staged() {
            // This thread makes the worker's writes to the disk.
            lower_priority();
        }
        let mut next_notice = Instant::now();
        while let Ok(message) = self.receive() {
            let vetted = match message {
                FromWorker::Heartbeat => None,
                FromWorker::ShutOut(origin) => {
                    if let Some(roster) = self.roster.upgrade().filter(|_| Instant::now() >= next_notice) {
                        next_notice = Instant::now() + NOTICE_INTERVAL;
                        roster.make_way_for(&self.profile, origin);
                    }
                    None
                }
                FromWorker::Event { id, event: Event::Done(result) } => self.vet_end(id, result),
                FromWorker::Event { id, event } => self.vet_progress(id, event),
            };
            if let Some((events, event)) = vetted {
                let _ = events.blocking_send(event);
            }
        }
    }

    fn receive(&self) -> io::Result<FromWorker> {
        let socket = &self.link.socket;
        let length = wire::receive_length(socket)?;
        // Everybody's public fetches would wait with the public worker.
        if length <= LARGE_MESSAGE_BYTES || self.profile.role == Role::Public {
            return wire::receive_body(socket, length);
        }
        let claim = Claim::blocking(self.profile.identity.uid, LARGE_MESSAGE_COPIES * length as u64);
        let _memory = self.runtime.block_on(self.budget.pool(Purpose::Bulk).acquire(claim));
        wire::receive_body(Until { socket, deadline: Instant::now() + LARGE_MESSAGE_TIMEOUT }, length)
    }

    /// What the job `id` is to hear of an event before its end, if anything.
    ///
    /// A breach fails the job and spares the worker, since a strange source could lead the public one into it.
    fn vet_progress(&self, id: u64, event: Event) -> Option<(Sender<Event>, Event)> {
        let (events, staging, is_admitted) = {
            let mut calls = self.link.calls.lock();
            let call = calls.open.get_mut(&id).filter(|call| call.failure.is_none())?;
            (call.events.clone(), call.staging.clone(), call.expected.admits(&event))
        };
        let checked = if is_admitted { copy_staged(&staging, &event) } else { Err(Call::unexpected()) };
        let Err(fault) = checked else { return Some((events, event)) };
        self.link.calls.lock().open.get_mut(&id)?.failure = Some(fault);
        Some((events, Event::Breach))
    }

    fn vet_end(&self, id: u64, result: Result<super::Outcome>) -> Option<(Sender<Event>, Event)> {
        let call = {
            let mut calls = self.link.calls.lock();
            calls.last_used = Instant::now();
            calls.open.remove(&id)?
        };
        let event = Event::Done(call.failure.map_or_else(|| call.expected.vet(result), Err));
        match copy_staged(&call.staging, &event) {
            Ok(()) => Some((call.events, event)),
            Err(fault) => Some((call.events, Event::Done(Err(fault)))),
        }
    }
}

fn copy_staged(staging: &Weak<Staging>, event: &Event) -> Result<()> {
    staging.upgrade().map_or(Ok(()), |staging| staging.copy_for(event))
}

/// Reads from a socket, and fails once a deadline has passed.
struct Until<'a> {
    socket: &'a UnixStream,
    deadline: Instant,
}

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() < self.deadline { self.socket.read(buffer) } else { Err(io::ErrorKind::TimedOut.into()) }
    }
}
