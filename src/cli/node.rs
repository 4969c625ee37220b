//! Finding, starting and stopping nodes.

use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::arguments::MountArguments;
use super::terminal;
use crate::control::{self, Client, Request, Unmount};
use crate::error::{During, Fault, Result};
use crate::node::{self, Settings, personal};

const SYSTEM_NODE: &str = "/run/sidefs";
const SYSTEM_CACHE: &str = "/var/cache/sidefs";
/// `mount.sidefs` leaves this file in the tmpfs that it puts under a node.
const HELPER_MARK: &str = ".mount-helper";

/// The node that commands must use. `None` means the caller's own, started on demand.
pub fn configured(mount: Option<&OsStr>) -> Result<Option<PathBuf>> {
    match mount.filter(|mount| !mount.is_empty()) {
        Some(mount) => Ok(Some(std::path::absolute(mount)?)),
        None => Ok(Path::new(SYSTEM_NODE).join(control::SOCKET).exists().then(|| SYSTEM_NODE.into())),
    }
}

pub fn client(mount: Option<&OsStr>) -> Result<Client> {
    match configured(mount)? {
        Some(directory) => Ok(Client::new(directory, None)),
        None => Ok(Client::new(personal::directory()?, Some(start_personal))),
    }
}

pub fn start_personal(directory: &Path) -> Result<()> {
    let settings = personal::settings(directory)?;
    warn_of_inherited_cache(&settings);
    node::launch(&settings)
}

fn warn_of_inherited_cache(settings: &Settings) {
    if let Some(cache) = personal::inherited_cache(settings) {
        terminal::warning(&format!("The cache `{}` is not on a local disk", cache.display()));
        terminal::note("hint: Delete it once `sidefs container list` shows nothing you need, and a local one is made");
    }
}

pub fn mount(arguments: MountArguments) -> Result<()> {
    let system = rustix::process::geteuid().is_root() && std::env::var_os("SIDEFS_CACHE_DIR").is_none();
    let default_cache_dir = || if system { Ok(SYSTEM_CACHE.into()) } else { personal::default_cache_dir() };
    let (config, target_size) = (arguments.config.as_deref(), arguments.target_size.map(|size| size.0));
    let settings = Settings::new(&arguments.directory, config, &arguments.cache_dirs, target_size, default_cache_dir)?;
    warn_of_inherited_cache(&settings);
    if arguments.foreground {
        return node::supervisor::run(settings, false, tell_systemd_ready);
    }
    node::launch(&settings)?;
    let status: control::Status = Client::new(settings.directory, None).ask(&Request::Status)?;
    for left_out in settings.config.cache_dirs.iter().filter(|wanted| !status.cache_dirs.contains(wanted)) {
        terminal::warning(&format!("The cache directory `{}` cannot be used, and is left out", left_out.display()));
    }
    if !rustix::process::geteuid().is_root() {
        terminal::note("Mounted without root: only this user can use the node");
    }
    Ok(())
}

/// Tells systemd that the node serves, if systemd is waiting to hear that.
fn tell_systemd_ready() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell systemd that the node is ready");
    }
}

pub fn unmount(directory: &Path, drain: bool, force: bool) -> Result<()> {
    let is_down = Client::connect(directory).is_err_and(|error| error.kind() != std::io::ErrorKind::PermissionDenied);
    let from_helper = directory.join(HELPER_MARK).exists();
    if is_down && (node::clear_dead(directory)? || from_helper) {
        terminal::note("The node was not running; its dead mounts are removed");
    } else if force {
        stop(directory, Unmount::Force)?;
    } else {
        stop(directory, if drain { Unmount::Drain } else { Unmount::IfIdle })?;
    }
    if from_helper {
        remove_helper_mount(directory).during(|| format!("Cannot unmount `{}`", directory.display()))?;
    }
    Ok(())
}

/// Unmounts the node, and returns once it is gone.
pub fn stop(directory: &Path, how: Unmount) -> Result<()> {
    let mut answer = Client::new(directory.to_owned(), None).ask_fully::<()>(&Request::Unmount(how), None)?;
    // The supervisor made the socket. Its locks keep the cache's disks busy until it has quite gone.
    let supervisor = getsockopt(&answer.connection, PeerCredentials).ok();
    let exit = supervisor.and_then(|peer| crate::procfs::Exit::of(peer.pid()).ok());
    let _ = answer.connection.read(&mut [0]);
    if let Some(exit) = exit {
        exit.comes_within(std::time::Duration::from_secs(2));
    }
    Ok(())
}

/// Removes the mount helper's tmpfs. It runs `umount`, which also forgets the `helper` option that `mount` recorded.
fn remove_helper_mount(directory: &Path) -> Result<()> {
    let output = Command::new("umount").args(["--internal-only", "--lazy", "--"]).arg(directory).output()?;
    if output.status.success() { Ok(()) } else { Err(Fault::other(String::from_utf8_lossy(&output.stderr).trim())) }
}
