//! The oldest Linux that sidefs runs on, and stand-ins for the calls that came after it.
//!
//! Vendors add newer calls to old kernels, and sandboxes take them away, so each is tried and the version is not asked.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Component, Path};
use std::sync::LazyLock;

use pathrs::error::ErrorKind;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};

use crate::error::Fault;

const OLDEST: (u32, u32) = (4, 18);
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn is_before(version: (u32, u32)) -> bool {
    let release = release();
    let mut numbers = release.split(|character: char| !character.is_ascii_digit()).map_while(|it| it.parse().ok());
    numbers.next().zip(numbers.next()).is_some_and(|running| running < version)
}

pub fn require_supported() -> crate::error::Result<()> {
    if !is_before(OLDEST) {
        return Ok(());
    }
    let (major, minor) = OLDEST;
    Err(Fault::other(format!("sidefs needs Linux {major}.{minor} or later, and this is {}", release()))
        .hint("Upgrade the kernel"))
}

/// Whether `openat2` exists and knows `how`. A sandbox may answer EPERM for a call that it does not know.
pub fn can_resolve(how: ResolveFlags) -> bool {
    let opened = rustix::fs::openat2(CWD, "/", HANDLE, Mode::empty(), how);
    !matches!(opened, Err(Errno::NOSYS | Errno::PERM | Errno::INVAL))
}

static HAS_OPENAT2: LazyLock<bool> = LazyLock::new(|| can_resolve(ResolveFlags::empty()));

/// Opens `path` as if `root` were `/`, so that no symlink or `..` leads out. EAGAIN says that a rename raced with it.
pub fn open_in_root(root: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    if *HAS_OPENAT2 {
        return rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    }
    let flags = pathrs::flags::OpenFlags::from_bits_retain(flags.bits() as _);
    match pathrs::RootRef::from_fd(root.as_fd()).open_subpath(path, flags).map_err(|error| error.kind()) {
        Ok(file) => Ok(file.into()),
        Err(ErrorKind::OsError(Some(errno))) => Err(Errno::from_raw_os_error(errno)),
        Err(ErrorKind::SafetyViolation) => Err(Errno::AGAIN),
        Err(_) => Err(Errno::IO),
    }
}

/// Holds on to what a path of plain names leads to from `start`. It follows no symlink, and may end at one.
///
/// pathrs is not used here. It checks its way against the whole path, which a deep tree makes too long and any rename
/// above changes, and without `..` and symlinks there is no way out to check for.
pub fn pin_beneath(start: impl AsFd, path: &Path) -> Result<OwnedFd> {
    let flags = HANDLE | OFlags::NOFOLLOW;
    if *HAS_OPENAT2 {
        return rustix::fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    }
    let mut here = None::<OwnedFd>;
    for part in path.components() {
        let Component::Normal(name) = part else { return Err(Errno::XDEV) };
        // A symlink on the way is only pinned, so the next step fails with ENOTDIR.
        here = Some(rustix::fs::openat(here.as_ref().map_or(start.as_fd(), AsFd::as_fd), name, flags, Mode::empty())?);
    }
    here.ok_or(Errno::NOENT)
}

/// The id of the mount that `handle` is on, as `mountinfo` has it.
///
/// `/proc` answers without asking the file system. Before Linux 5.14 it is closed to a process that has changed user,
/// and before 5.8 `statx` does not know, so such a process may get no answer.
pub fn mount_id(handle: impl AsFd) -> Option<u64> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_fd().as_raw_fd())).unwrap_or_default();
    let listed = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    listed.or_else(|| stated_mount_id(handle, StatxFlags::MNT_ID))
}

fn stated_mount_id(handle: impl AsFd, kind: StatxFlags) -> Option<u64> {
    let found = rustix::fs::statx(handle, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, kind).ok()?;
    (found.stx_mask & kind.bits() != 0).then_some(found.stx_mnt_id)
}

/// A number that changes when the file system of `directory` is mounted anew.
///
/// Before Linux 6.8 a new mount tends to get the id of the last. But ext4 and XFS make a directory in sysfs each time,
/// whose inode number is new. Other file systems have no such number there.
pub fn mount_instance(directory: &Path) -> std::io::Result<Option<u64>> {
    use std::os::unix::fs::MetadataExt;
    let handle = File::from(rustix::fs::open(directory, HANDLE, Mode::empty())?);
    if let Some(id) = stated_mount_id(&handle, StatxFlags::from_bits_retain(libc::STATX_MNT_ID_UNIQUE)) {
        return Ok(Some(id));
    }
    let device = handle.metadata()?.dev();
    let disk = std::fs::read_link(format!("/sys/dev/block/{}:{}", libc::major(device), libc::minor(device))).ok();
    let in_sysfs = |kind| Path::new("/sys/fs").join(kind).join(disk.as_ref()?.file_name()?).metadata().ok();
    let found = ["ext4", "xfs"].into_iter().find_map(in_sysfs);
    Ok(found.map(|found| found.ino() << 32 | mount_id(&handle).unwrap_or(0)))
}
