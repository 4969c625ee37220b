//! Mounting, and carrying a connection over to another process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{Filesystem, InitFlags, KernelConfig, MountOption, Notifier, Request, Session, SessionACL};
use serde::{Deserialize, Serialize};

use super::Area;
use super::in_flight::InFlight;
use crate::sys;

const MAX_WRITE: u32 = 1 << 20;
/// Read-aheads that wait for a slow source fill this queue, and must leave room for everyone else's.
const MAX_BACKGROUND: u16 = 16384;
/// Most requests for resources take microseconds, and must not wait behind bulk work. The kernel allows no less.
const TIME_SLICE: Duration = Duration::from_micros(100);
const INIT_OPCODE: u32 = 26;
/// This bit is set in the id of a request that was given to an earlier server.
pub(super) const RESENT: u64 = 1 << 63;

/// The kernel's `FUSE_INIT` request, which it sends only once, when the connection is made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KernelInit {
    major: u32,
    minor: u32,
    capabilities: u64,
}

impl KernelInit {
    pub fn has_passthrough(&self) -> bool {
        InitFlags::from_bits_retain(self.capabilities).contains(InitFlags::FUSE_PASSTHROUGH)
            && rustix::process::geteuid().is_root()
    }

    pub fn has_resend(&self) -> bool {
        InitFlags::from_bits_retain(self.capabilities).contains(InitFlags::FUSE_HAS_RESEND)
    }

    /// Whether ENOSYS for `opendir` means that directories need no opening. Before Linux 5.1 it reaches the caller.
    pub fn can_skip_opendir(&self) -> bool {
        InitFlags::from_bits_retain(self.capabilities).contains(InitFlags::FUSE_NO_OPENDIR_SUPPORT)
    }

    /// Encodes it as the kernel did, as a `struct fuse_in_header` and a `struct fuse_init_in`.
    fn to_request(self) -> Vec<u8> {
        let mut words = [0u32; 26];
        (words[0], words[1], words[2]) = (size_of_val(&words) as u32, INIT_OPCODE, 2);
        let (low, high) =
            (self.capabilities as u32 | InitFlags::FUSE_INIT_EXT.bits() as u32, (self.capabilities >> 32) as u32);
        words[10..15].copy_from_slice(&[self.major, self.minor, MAX_WRITE, low, high]);
        words.iter().flat_map(|word| word.to_ne_bytes()).collect()
    }
}

/// Asks the kernel for the features that `area` needs. Every process that serves a connection must ask for the same,
/// because only the first one's request counts.
pub(super) fn negotiate(area: Area, config: &mut KernelConfig) {
    let mut wanted = InitFlags::FUSE_PARALLEL_DIROPS;
    // In working directories, one user's direct writes to a stuck disk could fill the queue of background requests.
    wanted.set(InitFlags::FUSE_ASYNC_DIO, area != Area::Containers);
    wanted |= match area {
        Area::Files => InitFlags::empty(),
        Area::Archives => InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_CACHE_SYMLINKS,
        Area::Containers => {
            InitFlags::FUSE_CACHE_SYMLINKS | InitFlags::FUSE_ATOMIC_O_TRUNC | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
        }
    };
    if area != Area::Archives && rustix::process::geteuid().is_root() {
        wanted |= InitFlags::FUSE_PASSTHROUGH;
        // A depth of two lets the cache be on an overlay.
        let _ = config.set_max_stack_depth(2);
    }
    let _ = config.add_capabilities(wanted & config.capabilities());
    let _ = (config.set_max_background(MAX_BACKGROUND), config.set_max_write(MAX_WRITE));
}

/// How many threads read a connection's requests. Of those for working directories, one is always kept from waiting.
pub(super) fn threads(area: Area) -> usize {
    if area == Area::Containers { 5 } else { 4 }
}

fn settings(area: Area, shared: bool) -> fuser::Config {
    let mut config = fuser::Config::default();
    config.mount_options = vec![
        MountOption::FSName("sidefs".into()),
        MountOption::Subtype("sidefs".into()),
        MountOption::DefaultPermissions,
        MountOption::NoSuid,
        MountOption::NoDev,
        // Without this, root could write to a cache file through passthrough.
        if area == Area::Containers { MountOption::RW } else { MountOption::RO },
    ];
    config.acl = if shared { SessionACL::All } else { SessionACL::Owner };
    config.n_threads = Some(threads(area));
    config
}

/// A file system that only answers `FUSE_INIT`, and keeps it for the processes that serve the connection.
struct InitRecorder(Area, Arc<OnceLock<KernelInit>>);

impl Filesystem for InitRecorder {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let (fuser::Version(major, minor), capabilities) = (config.kernel_abi(), config.capabilities().bits());
        let _ = self.1.set(KernelInit { major, minor, capabilities });
        negotiate(self.0, config);
        Ok(())
    }
}

/// A mounted connection that nobody serves yet. Dropping it does not unmount.
pub struct Connection {
    pub device: OwnedFd,
    pub kernel_init: KernelInit,
    pub notifier: Notifier,
}

pub fn mount(area: Area, directory: &Path, shared: bool) -> io::Result<Connection> {
    let kernel_init = Arc::new(OnceLock::new());
    let session = Session::new(InitRecorder(area, kernel_init.clone()), directory, &settings(area, shared))?;
    let kernel_init = *kernel_init.get().ok_or_else(|| io::Error::other("the kernel sent no FUSE_INIT"))?;
    let connection =
        Connection { device: session.as_fd().try_clone_to_owned()?, kernel_init, notifier: session.notifier() };
    std::mem::forget(session);
    Ok(connection)
}

/// Serves a connection that has already had its handshake, on new threads. `ended` runs when it is unmounted.
///
/// fuser insists on a handshake, so it gets the kernel's `FUSE_INIT` again from a socket, which is then swapped for the
/// real device.
///
/// Where the kernel cannot resend, `in_flight` is the file in which each server keeps its requests for the next.
pub fn serve(
    filesystem: impl Filesystem,
    area: Area,
    shared: bool,
    device: OwnedFd,
    in_flight: Option<OwnedFd>,
    kernel_init: KernelInit,
    ended: impl FnOnce(io::Result<()>) + Send + 'static,
) -> io::Result<Notifier> {
    let (ours, theirs) = UnixDatagram::pair()?;
    ours.send(&kernel_init.to_request())?;
    let config = settings(area, shared);
    let session = Session::from_fd(filesystem, theirs.into(), config.acl, config)?;
    sys::redirect(session.as_fd(), device.as_fd())?;
    let notifier = session.notifier();
    if let Some(file) = in_flight {
        // The tap goes by the descriptor's number, which a notifier that is never dropped keeps from being reused.
        std::mem::forget(notifier.clone());
        sys::tap::install(session.as_fd(), InFlight::load(device, file.into())?)?;
    } else if kernel_init.has_resend() {
        // The kernel queues again the requests that a predecessor read and never answered.
        notifier.resend()?;
    }
    std::thread::Builder::new().name(area.to_string()).spawn(move || {
        if area != Area::Containers {
            sys::set_time_slice(TIME_SLICE);
        }
        ended(session.run());
    })?;
    Ok(notifier)
}
