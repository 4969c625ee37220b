//! The process that owns a node's mounts, and keeps a server running.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal};

use super::link::{Handover, Notice};
use super::mounts::NodeDirectory;
use super::{Settings, start_logging, stop_signals};
use crate::cache::Disk;
use crate::control::{Client, Request};
use crate::error::{During, Fault, Result};
use crate::fs::Area;
use crate::fs::scratch::{Adapter, Scratch};
use crate::fs::session::{self, Connection};
use crate::{sys, wire};

/// A server that dies this often in a row, each time within [`SHORT_LIFE`], takes the node down: errors beat a hang.
const MAX_QUICK_DEATHS: u32 = 8;
const SHORT_LIFE: Duration = Duration::from_secs(5);
const MAX_LOG_BYTES: u64 = 16 << 20;
const MAX_SPARE_CACHES: u32 = 256;
const MAKE_ROOM_PATIENCE: Duration = Duration::from_secs(10);

/// Fields are dropped in order: the next node may take the cache before it can take the directory.
struct Node {
    locks: Vec<File>,
    directory: NodeDirectory,
    settings: Settings,
    listener: UnixListener,
    files: Connection,
    archives: Connection,
    scratch: Arc<Scratch>,
    scratch_notifier: Notifier,
    ledger: OwnedFd,
    stop: Arc<Stop>,
}

#[derive(Default)]
struct Stop {
    /// Whether the node is to end, and the running server.
    state: Mutex<(bool, Option<OwnedFd>)>,
}

impl Stop {
    fn request(&self) {
        let mut state = self.state.lock();
        state.0 = true;
        if let Some(server) = &state.1 {
            let _ = rustix::process::pidfd_send_signal(server, Signal::TERM);
        }
    }

    fn is_requested(&self) -> bool {
        self.state.lock().0
    }
}

/// Runs a node to its end. `ready` is called once it serves. With `own_log`, it logs to a file in its cache.
pub fn run(mut settings: Settings, own_log: bool, ready: impl FnOnce()) -> Result<()> {
    stop_signals().thread_block().map_err(Fault::other)?;
    let limit = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    let place = settings.directory.clone();
    let cannot_mount = || format!("Cannot mount `{}`", place.display());
    rustix::process::umask(0o022.into());
    fs_err::create_dir_all(&place).during(cannot_mount)?;
    settings.directory = fs_err::canonicalize(&place)?;
    std::env::set_current_dir("/")?;
    let Some(directory) = NodeDirectory::claim(&settings.directory).during(cannot_mount)? else {
        if settings.personal {
            ready();
            return Ok(());
        }
        return Err(Fault::other(format!("A node is already running at `{}`", place.display())));
    };
    let (locks, unusable) = lock_caches(&mut settings)?;
    let disks =
        settings.config.cache_dirs.iter().map(|path| Disk::open(path, &settings.config)).collect::<Result<Vec<_>>>()?;
    if own_log {
        redirect_log(&disks[0])?;
    }
    start_logging(&settings.config);
    unusable.iter().for_each(|fault| tracing::error!(error = ?fault.message, "a cache directory is left out"));
    let node = Node::assemble(settings, directory, locks, disks).during(cannot_mount)?;
    let stop = node.stop.clone();
    std::thread::spawn(move || {
        while stop_signals().wait().is_ok() {
            stop.request();
        }
    });
    let mut waiting_clients = Vec::new();
    let result = node.keep_serving(ready, &mut waiting_clients);
    let (personal, path) = (node.settings.personal, node.directory.path.clone());
    drop(node);
    if personal {
        let _ = std::fs::remove_dir(path);
    }
    // They learn from the closing of their connections that the node is gone, which it is only at exit.
    std::mem::forget(waiting_clients);
    result
}

/// Leaves the usable directories in `settings`, and returns their locks and the faults of the others.
fn lock_caches(settings: &mut Settings) -> Result<(Vec<File>, Vec<Fault>)> {
    let (mut locks, mut faults) = (Vec::new(), Vec::new());
    for wanted in std::mem::take(&mut settings.config.cache_dirs) {
        // Two scheduler jobs of one user have a personal node each, and the second must not wait for the first.
        let spares = (1..MAX_SPARE_CACHES).filter(|_| settings.personal).map(|n| wanted.join(format!("spare-{n}")));
        let mut attempts =
            [wanted.clone()].into_iter().chain(spares).map(|path| Ok(Disk::lock(&path)?.map(|lock| (path, lock))));
        match attempts.find_map(Result::transpose) {
            Some(Ok((path, lock))) => {
                settings.config.cache_dirs.push(path);
                locks.push(lock);
            }
            Some(Err(fault)) => faults.push(fault),
            None => {
                return Err(Fault::other(format!(
                    "The cache directory `{}` is locked by another node",
                    wanted.display()
                ))
                .hint("Give each node its own, with `--cache-dir`"));
            }
        }
    }
    if locks.is_empty() {
        return Err(faults.pop().unwrap_or_else(|| Fault::other("No cache directory is configured")));
    }
    Ok((locks, faults))
}

fn redirect_log(disk: &Disk) -> Result<()> {
    if disk.log().metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        fs_err::rename(disk.log(), disk.log().with_extension("old.log"))?;
    }
    Ok(rustix::stdio::dup2_stderr(fs_err::OpenOptions::new().append(true).create(true).open(disk.log())?)?)
}

/// On its own thread: `action` may wait for a request that only the next server will answer.
fn answer_after(link: &Arc<UnixStream>, action: impl FnOnce() + Send + 'static) {
    let answer = |link: &UnixStream| drop(wire::send(link, &(), &[]));
    let shared = link.clone();
    let spawned = std::thread::Builder::new().spawn(move || {
        action();
        answer(&shared);
    });
    if spawned.is_err() {
        answer(link);
    }
}

impl Node {
    fn assemble(settings: Settings, directory: NodeDirectory, locks: Vec<File>, disks: Vec<Disk>) -> Result<Self> {
        let shared = settings.is_shared();
        let (files, archives) = (directory.mount(Area::Files, shared)?, directory.mount(Area::Archives, shared)?);
        let containers = directory.mount(Area::Containers, shared)?;
        let listener = directory.listen(shared)?;
        // The kernel has already applied each task's own mask to the modes that it asks for.
        rustix::process::umask(0.into());

        let server = Client::new(settings.directory.clone(), None);
        let make_room = Box::new(move |disk: &Disk, bytes| {
            let request = Request::MakeRoom { directory: disk.directory.clone(), bytes };
            let _ = server.ask_fully::<()>(&request, Some(MAKE_ROOM_PATIENCE));
        });
        let scratch = Arc::new(Scratch::new(disks, containers.greeting.has_passthrough(), make_room)?);
        let (stop, adapter) = (Arc::new(Stop::default()), Adapter(scratch.clone()));
        let unmounted = stop.clone();
        let Connection { device, greeting, .. } = containers;
        let scratch_notifier =
            session::serve(adapter, Area::Containers, shared, &device, greeting, move |_| unmounted.request())?;
        let ledger = rustix::fs::memfd_create("sidefs-opens", rustix::fs::MemfdFlags::CLOEXEC)?;
        Ok(Self { locks, directory, settings, listener, files, archives, scratch, scratch_notifier, ledger, stop })
    }

    fn keep_serving(&self, ready: impl FnOnce(), waiting_clients: &mut Vec<OwnedFd>) -> Result<()> {
        let (mut ready, mut quick_deaths) = (Some(ready), 0);
        loop {
            let (link, theirs) = UnixStream::pair().map(|(link, theirs)| (Arc::new(link), theirs))?;
            // The server sees this pipe close if we are killed.
            let (lifeline, _held) = std::io::pipe()?;
            let (started, mut server) = (Instant::now(), sys::own_program("server", theirs).spawn()?);
            self.stop.state.lock().1 = rustix::process::pidfd_open(Pid::from_child(&server), PidfdFlags::empty()).ok();
            let handover =
                Handover { settings: self.settings.clone(), greeting: self.files.greeting, successor: ready.is_none() };
            let mut descriptors = vec![self.listener.as_fd(), self.files.device.as_fd(), self.archives.device.as_fd()];
            descriptors
                .extend([self.ledger.as_fd(), lifeline.as_fd()].into_iter().chain(self.locks.iter().map(AsFd::as_fd)));
            let mut failure = wire::send(&link, &handover, &descriptors).err().map(Fault::from);
            while let Ok((notice, attached)) = wire::receive(&link) {
                match notice {
                    Notice::Started(Err(fault)) => failure = Some(fault),
                    Notice::Started(Ok(())) if self.stop.is_requested() => self.stop.request(),
                    Notice::Started(Ok(())) => ready.take().into_iter().for_each(|ready| ready()),
                    Notice::Prune { area, parent, name } => {
                        let connection = if area == Area::Files { &self.files } else { &self.archives };
                        let notifier = connection.notifier.clone();
                        answer_after(&link, move || drop(notifier.inval_entry(INodeNo(parent), name.as_ref())));
                        continue;
                    }
                    Notice::InvalidateContainer { id, keep_root } => {
                        let (scratch, notifier) = (self.scratch.clone(), self.scratch_notifier.clone());
                        answer_after(&link, move || scratch.invalidate(&notifier, id.as_ref(), keep_root));
                        continue;
                    }
                    Notice::Leaving => {
                        self.stop.state.lock().0 = true;
                        waiting_clients.extend(attached);
                    }
                }
                let _ = wire::send(&link, &(), &[]);
            }
            let status = server.wait()?;
            if self.stop.is_requested() {
                return Ok(());
            }
            // Being killed from outside says nothing against the server.
            let own_fault = !status.success() && status.signal() != Some(libc::SIGKILL);
            quick_deaths = if own_fault && started.elapsed() < SHORT_LIFE { quick_deaths + 1 } else { 0 };
            if ready.is_some() || quick_deaths >= MAX_QUICK_DEATHS || !self.files.greeting.has_resend() {
                let fault = failure.unwrap_or_else(|| Fault::other(format!("The node's server ended with {status}")));
                tracing::error!(error = ?fault.message, "giving up");
                return Err(fault);
            }
            tracing::warn!(%status, "the server ended; starting another");
        }
    }
}
