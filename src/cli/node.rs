//! Finding, starting and stopping nodes.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use super::arguments::MountArguments;
use super::terminal;
use crate::control::{self, Client, Request, Unmount};
use crate::error::Result;
use crate::node::{self, Settings, personal};

const SYSTEM_NODE: &str = "/run/sidefs";
const SYSTEM_CACHE: &str = "/var/cache/sidefs";

pub fn client(mount: Option<&OsStr>) -> Result<Client> {
    match mount.filter(|mount| !mount.is_empty()) {
        Some(mount) => Ok(Client::new(std::path::absolute(mount)?, None)),
        None if Path::new(SYSTEM_NODE).join(control::SOCKET).exists() => Ok(Client::new(SYSTEM_NODE.into(), None)),
        None => Ok(Client::new(personal::directory()?, Some(personal::start))),
    }
}

pub fn mount(arguments: MountArguments) -> Result<()> {
    let system = rustix::process::geteuid().is_root() && std::env::var_os("SIDEFS_CACHE_DIR").is_none();
    let default_cache_dir = || if system { Ok(SYSTEM_CACHE.into()) } else { personal::default_cache_dir() };
    let (config, target_size) = (arguments.config.as_deref(), arguments.target_size.map(|size| size.0));
    let settings = Settings::new(&arguments.directory, config, &arguments.cache_dirs, target_size, default_cache_dir)?;
    if arguments.foreground {
        return node::supervisor::run(settings, false, || {});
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

pub fn unmount(directory: &Path, drain: bool, force: bool) -> Result<()> {
    if Client::connect(directory).is_err_and(|error| error.kind() != std::io::ErrorKind::PermissionDenied)
        && node::clear_dead(directory)?
    {
        terminal::note("The node was not running; its dead mounts are removed");
        return Ok(());
    }
    let how = if force {
        Unmount::Force
    } else if drain {
        Unmount::Drain
    } else {
        Unmount::IfIdle
    };
    let mut answer = Client::new(directory.to_owned(), None).ask_fully::<()>(&Request::Unmount(how), None)?;
    let _ = answer.connection.read(&mut [0]);
    Ok(())
}
