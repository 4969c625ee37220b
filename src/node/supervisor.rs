//! The process that owns a node's mounts, its locks and its working directories.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use fuser::Notifier;
use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Rlimit, Signal};

use super::mounts::{NodeDirectory, clear_dead_beside};
use super::{Settings, caches, start_logging, stop_signals};
use crate::cache::Disk;
use crate::container::GUARD_TIMEOUT;
use crate::control::{Client, Request};
use crate::error::{During, Fault, Result};
use crate::fs::Area;
use crate::fs::scratch::{Adapter, Scratch, Server, Setup};
use crate::fs::session::{self, Connection};

const MAX_LOG_BYTES: u64 = 16 << 20;
const SERVER_TIMEOUT: Duration = Duration::from_secs(10);

/// All that outlives a server. Fields are dropped in order, so the cache is free before the next node can take the
/// directory.
pub(super) struct Supervisor {
    pub locks: Vec<File>,
    directory: NodeDirectory,
    pub settings: Settings,
    pub listener: UnixListener,
    pub files: Connection,
    pub archives: Connection,
    pub scratch: Arc<Scratch>,
    pub scratch_notifier: Notifier,
    pub ledger: OwnedFd,
    /// Where servers keep the unanswered requests of `files` and `archives`. Absent if the kernel does that.
    pub in_flight: Option<[OwnedFd; 2]>,
    pub stop: Arc<Stop>,
}

/// The request that the node end, which any thread may make.
#[derive(Default)]
pub(super) struct Stop(Mutex<StopState>);

#[derive(Default)]
struct StopState {
    requested: bool,
    /// The running server. It is taken away before it is reaped, so the id is never another process's.
    server: Option<Pid>,
}

impl Stop {
    /// Asks the server to end, and with it the node.
    pub fn request(&self) {
        let mut state = self.0.lock();
        state.requested = true;
        if let Some(server) = state.server {
            let _ = rustix::process::kill_process(server, Signal::TERM);
        }
    }

    /// The server is ending the node by itself.
    pub fn expect(&self) {
        self.0.lock().requested = true;
    }

    pub fn watch(&self, server: Option<Pid>) {
        self.0.lock().server = server;
    }

    pub fn is_requested(&self) -> bool {
        self.0.lock().requested
    }
}

/// Runs a node to its end. `ready` is called once it serves. With `own_log`, it logs to a file in its cache.
pub fn run(mut settings: Settings, own_log: bool, ready: impl FnOnce()) -> Result<()> {
    crate::sys::fix_allocator_limits();
    crate::kernel::require_supported()?;
    crate::sys::reap_own_children();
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
    let caches::Taken { disks, locks, unusable } = caches::take(&mut settings)?;
    if own_log {
        redirect_log(&disks[0])?;
    }
    start_logging(&settings.config);
    unusable.iter().for_each(|fault| tracing::error!(error = fault.message, "a cache directory is left out"));
    let supervisor = Supervisor::assemble(settings, directory, locks, disks).during(cannot_mount)?;
    let stop = supervisor.stop.clone();
    std::thread::spawn(move || {
        while stop_signals().wait().is_ok() {
            stop.request();
        }
    });
    if supervisor.settings.personal {
        let own = supervisor.directory.path.clone();
        std::thread::spawn(move || clear_dead_beside(&own));
    }
    let waiting_clients = supervisor.keep_serving(ready);
    let (personal, path) = (supervisor.settings.personal, supervisor.directory.path.clone());
    drop(supervisor);
    if personal {
        let _ = std::fs::remove_dir(path);
    }
    // They learn from the closing of their connections that the node is gone, which it is only at exit.
    waiting_clients.map(std::mem::forget)
}

fn redirect_log(disk: &Disk) -> Result<()> {
    if disk.log().metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        fs_err::rename(disk.log(), disk.log().with_extension("old.log"))?;
    }
    Ok(rustix::stdio::dup2_stderr(fs_err::OpenOptions::new().append(true).create(true).open(disk.log())?)?)
}

impl Server for Client {
    fn make_room(&self, disk: &Disk, bytes: u64) {
        let request = Request::MakeRoom { directory: disk.directory.clone(), bytes };
        let _ = self.ask_fully::<()>(&request, Some(SERVER_TIMEOUT));
    }

    fn stop_tasks(&self, container: &OsStr, fault: Fault) -> Result<bool> {
        let request = Request::StopTasks { id: container.to_string_lossy().into_owned(), fault };
        self.ask_fully(&request, Some(GUARD_TIMEOUT + SERVER_TIMEOUT)).map(|answer| answer.value)
    }

    fn note_loss(&self, container: &OsStr, fault: Fault) -> Result<()> {
        let request = Request::NoteLoss { id: container.to_string_lossy().into_owned(), fault };
        self.ask_fully(&request, Some(SERVER_TIMEOUT)).map(|answer| answer.value)
    }
}

impl Supervisor {
    fn assemble(settings: Settings, directory: NodeDirectory, locks: Vec<File>, disks: Vec<Disk>) -> Result<Self> {
        let shared = settings.is_shared();
        let (files, archives) = (directory.mount(Area::Files, shared)?, directory.mount(Area::Archives, shared)?);
        let containers = directory.mount(Area::Containers, shared)?;
        let listener = directory.listen(shared)?;
        // The kernel has already applied each task's own mask to the modes that it asks for.
        rustix::process::umask(0.into());

        let scratch = Scratch::new(Setup {
            mount: settings.directory.join(Area::Containers.to_string()),
            disks,
            shared,
            passthrough: containers.kernel_init.has_passthrough(),
            memory: settings.config.scratch_memory.0,
            server: Arc::new(Client::new(settings.directory.clone(), None)),
        })?;
        let (stop, adapter) = (Arc::new(Stop::default()), Adapter(scratch.clone()));
        let unmounted = stop.clone();
        let Connection { device, kernel_init, .. } = containers;
        let scratch_notifier =
            session::serve(adapter, Area::Containers, shared, device, None, kernel_init, move |_| unmounted.request())?;
        scratch.connect(scratch_notifier.clone());
        let in_memory = |name| rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC);
        let ledger = in_memory("sidefs-opens")?;
        let in_flight = match kernel_init.has_resend() {
            true => None,
            false => Some([in_memory("sidefs-requests")?, in_memory("sidefs-requests")?]),
        };
        Ok(Self {
            locks,
            directory,
            settings,
            listener,
            files,
            archives,
            scratch,
            scratch_notifier,
            ledger,
            in_flight,
            stop,
        })
    }
}
