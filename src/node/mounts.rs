//! A node's directory: its lock, its three mounts and its socket.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::mount::UnmountFlags;

use crate::control::{self, Client};
use crate::error::{During, Fault, Result};
use crate::fs::Area;
use crate::fs::session::{self, Connection};
use crate::sys::stat_without_asking;

const LOCK: &str = ".lock";
/// How long a node that is starting or leaving may keep its directory.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);
/// Lets the kernel keep several large reads in flight.
const FILE_READAHEAD_KB: &str = "4096";

/// Everything in the directory is unmounted and removed when this is dropped.
pub struct NodeDirectory {
    pub path: PathBuf,
    _lock: File,
}

impl NodeDirectory {
    /// Locks the directory and clears what a dead node left in it. Returns `None` if a node is running there.
    pub fn claim(path: &Path) -> Result<Option<Self>> {
        let deadline = Instant::now() + HANDOVER_TIMEOUT;
        loop {
            let lock = match File::options().append(true).create(true).mode(0o600).open(path.join(LOCK)) {
                // Whoever had a personal node's directory last has removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound && Instant::now() < deadline => {
                    fs_err::create_dir_all(path)?;
                    continue;
                }
                opened => opened?,
            };
            match lock.try_lock() {
                // A node that leaves removes its lock file, so this one must still be in place.
                Ok(()) if path.join(LOCK).metadata().ok().map(|it| it.ino()) == Some(lock.metadata()?.ino()) => {
                    let directory = Self { path: path.to_owned(), _lock: lock };
                    directory.clear();
                    return Ok(Some(directory));
                }
                Err(TryLockError::Error(error)) => return Err(error.into()),
                _ if Client::connect(path).is_ok() => return Ok(None),
                _ if Instant::now() > deadline => {
                    return Err(Fault::other("another node holds it and does not answer"));
                }
                _ => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    pub fn mount(&self, area: Area, shared: bool) -> Result<Connection> {
        let place = self.path.join(area.to_string());
        fs_err::create_dir_all(&place)?;
        if fs_err::read_dir(&place)?.next().is_some() {
            return Err(Fault::other(format!(
                "`{}` is not empty, and a mount would hide what is in it",
                place.display()
            )));
        }
        let connection = session::mount(area, &place, shared).map_err(|error| mount_fault(&error))?;
        if area == Area::Files {
            // Only root may do this, and it only affects speed.
            let _ = read_ahead_setting(&place).map(|setting| std::fs::write(setting, FILE_READAHEAD_KB));
        }
        Ok(connection)
    }

    pub fn listen(&self, shared: bool) -> Result<UnixListener> {
        let listen = |path: &Path| {
            let listener = UnixListener::bind(path)?;
            std::fs::set_permissions(path, std::fs::Permissions::from_mode(if shared { 0o666 } else { 0o600 }))?;
            Ok(listener)
        };
        control::with_socket_path(&self.path, listen).during(|| "cannot make the control socket")
    }

    fn clear(&self) {
        let _ = std::fs::remove_file(self.path.join(control::SOCKET));
        for area in Area::ALL {
            let place = self.path.join(area.to_string());
            while is_sidefs_mount(&place) && unmount(&place).is_ok() {}
            let _ = std::fs::remove_dir(place);
        }
    }
}

impl Drop for NodeDirectory {
    fn drop(&mut self) {
        self.clear();
        let _ = std::fs::remove_file(self.path.join(LOCK));
    }
}

/// Removes what a node that was killed left in `path`. False if there was nothing.
pub fn clear_dead(path: &Path) -> Result<bool> {
    Ok(path.join(LOCK).exists() && NodeDirectory::claim(path)?.is_some())
}

/// Removes the directories, with their mounts, of the personal nodes beside `own` that were killed with their jobs.
pub(super) fn clear_dead_beside(own: &Path) {
    let others = own.parent().and_then(|parent| parent.read_dir().ok()).into_iter().flatten().flatten();
    for path in others.map(|entry| entry.path()) {
        // Asking a live node whether it is there would keep it from leaving when idle.
        let is_unlocked = File::open(path.join(LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_ok());
        if is_unlocked && clear_dead(&path).unwrap_or(false) {
            let _ = std::fs::remove_dir(path);
        }
    }
}

/// The sysfs file that holds a mount's read-ahead.
pub fn read_ahead_setting(mount: &Path) -> Option<String> {
    let device = stat_without_asking(mount).ok()?;
    Some(format!("/sys/class/bdi/{}:{}/read_ahead_kb", device.stx_dev_major, device.stx_dev_minor))
}

fn is_sidefs_mount(path: &Path) -> bool {
    let device_of = |path| stat_without_asking(path).ok().map(|it| (it.stx_dev_major, it.stx_dev_minor));
    // A plain directory inside another node's working directory has that mount's device, and so has its parent.
    let Some((major, minor)) = device_of(path).filter(|it| Some(*it) != path.parent().and_then(device_of)) else {
        return false;
    };
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    let device = format!(" {major}:{minor} ");
    String::from_utf8_lossy(&table).lines().any(|line| line.contains(&device) && line.contains(" - fuse.sidefs "))
}

fn unmount(path: &Path) -> io::Result<()> {
    if rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {
        return Ok(());
    }
    let run = |program| Command::new(program).args(["-u", "-z", "--"]).arg(path).stdin(Stdio::null()).status();
    let status = run("fusermount3").or_else(|_| run("fusermount"))?;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}

fn mount_fault(error: &io::Error) -> Fault {
    const DEVICE: &str = "/dev/fuse";
    let (said, is_root) = (error.to_string(), rustix::process::geteuid().is_root());
    let fault = Fault::other(format!("cannot mount FUSE: {}", said.trim()));
    // A missing privilege gives EPERM, and a security module EACCES. Both come only as words.
    let is_denied = said.contains("mount failed: Permission denied") || said.contains("EACCES");
    match File::options().read(true).write(true).open(DEVICE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Fault::other("cannot mount FUSE: there is no `/dev/fuse`")
                .hint("Load the `fuse` kernel module; a container needs `--device /dev/fuse`")
        }
        Err(error) => {
            let mode_allows = is_root || std::fs::metadata(DEVICE).is_ok_and(|it| it.mode() & 0o666 == 0o666);
            Fault::other("cannot mount FUSE: this user may not open `/dev/fuse`").hint(match error.raw_os_error() {
                Some(libc::EACCES) if mode_allows => policy_hint(),
                _ if mode_allows => "A container needs `--device /dev/fuse`",
                _ => {
                    "Ask an administrator to give it mode 0666, or to run a shared node with `sidefs mount /run/sidefs`"
                }
            })
        }
        Ok(_) if is_denied => fault.hint(policy_hint()),
        Ok(_) if is_root => fault.hint("In a container, mounting needs `CAP_SYS_ADMIN`"),
        Ok(_) if error.kind() == io::ErrorKind::NotFound => {
            fault.hint("Mounting without root needs `fusermount3`, from the package `fuse3`")
        }
        Ok(_) => fault.hint("`sidefs doctor` checks whether `fusermount3` can gain root here"),
    }
}

/// What to do about the security module that is in force.
fn policy_hint() -> &'static str {
    let says = |file: &str, value: &str| std::fs::read_to_string(file).is_ok_and(|text| text.trim() == value);
    if says("/sys/fs/selinux/enforce", "1") {
        "SELinux has probably refused it; `ausearch -m avc -ts recent` shows the rule. Start the node from a login shell \
         or as a systemd service, or have the policy allow the mount"
    } else if !says("/sys/module/apparmor/parameters/enabled", "Y") {
        "A security module such as AppArmor or SELinux has probably refused it; see the kernel's log"
    } else if rustix::process::geteuid().is_root() {
        "AppArmor has probably refused it; a container needs `--security-opt apparmor=unconfined`"
    } else {
        "AppArmor has probably refused it. Ubuntu lets `fusermount3` mount only under your home directory, `/tmp`, \
         `/mnt`, `/media` and `/run/user/UID`; an administrator can add places in `/etc/apparmor.d/local/fusermount3`"
    }
}
