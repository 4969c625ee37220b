//! Finds a place on this machine that only the user controls.

use std::fs::{DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, StatFs};

use crate::error::{During, Fault, Result};

/// The first outlasts a reboot. `TMPDIR` is not among them, since schedulers give each job its own and delete it.
const SHARED_DIRECTORIES: [&str; 2] = ["/var/tmp", "/tmp"];

/// Where a file system keeps its files. The better place for a cache comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    Disk,
    Memory,
    /// Clusters have many kinds of shared file system, so all that are not known to be local count as such.
    Elsewhere,
}

impl Medium {
    /// Of the directory `path`, or of where it would be made. `None` if this user cannot write there.
    pub fn of(path: &Path) -> Option<Self> {
        let existing = path.ancestors().find(|ancestor| ancestor.exists())?;
        rustix::fs::access(existing, Access::WRITE_OK | Access::EXEC_OK).ok()?;
        Some(Self::of_file_system(&rustix::fs::statfs(existing).ok()?))
    }

    pub fn of_file_system(file_system: &StatFs) -> Self {
        const EXT: u32 = 0xEF53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683E;
        const ZFS: u32 = 0x2FC1_2FC1;
        const F2FS: u32 = 0xF2F5_2010;
        const BCACHEFS: u32 = 0xCA45_1A4E;
        const ECRYPTFS: u32 = 0xF15F;
        const OVERLAY: u32 = 0x794C_7630;
        const TMPFS: u32 = 0x0102_1994;
        match file_system.f_type as u32 {
            EXT | XFS | BTRFS | ZFS | F2FS | BCACHEFS | ECRYPTFS | OVERLAY => Self::Disk,
            TMPFS => Self::Memory,
            _ => Self::Elsewhere,
        }
    }
}

/// The user's own directory on a local disk, or in memory on a machine without one.
pub fn directory() -> Result<PathBuf> {
    // Without the sticky bit, anyone who may write there could swap the user's directory for another.
    let is_safe = |mode: u32| mode & Mode::SVTX.bits() != 0 || mode & 0o022 == 0;
    let usable = SHARED_DIRECTORIES.into_iter().map(Path::new).filter_map(|shared| {
        let medium = Medium::of(shared).filter(|medium| *medium != Medium::Elsewhere)?;
        is_safe(shared.metadata().ok()?.mode()).then_some((medium, shared))
    });
    let (_, shared) = usable.min_by_key(|(medium, _)| *medium).ok_or_else(|| {
        Fault::other("None of the home directory, `/var/tmp` and `/tmp` is a safe place on this machine for a cache")
            .hint("Set `SIDEFS_CACHE_DIR` to a directory on a local disk")
    })?;
    own_directory_in(shared)
}

/// Finds or makes `sidefs-<uid>` in a directory that all users share. Anyone can take that name first, so if it is
/// taken, the user gets one with a random suffix, and knows it again by its owner.
pub fn own_directory_in(shared: &Path) -> Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let is_own = |path: &PathBuf| {
        path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == uid && found.mode() & 0o022 == 0)
    };
    let (usual, prefix) = (shared.join(format!("sidefs-{uid}")), format!("sidefs-{uid}."));
    let find = || {
        Some(usual.clone()).filter(is_own).or_else(|| {
            let entries = shared.read_dir().ok()?.flatten();
            let named = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
            named.map(|entry| entry.path()).filter(is_own).min()
        })
    };
    let make = || -> Result<PathBuf> {
        match DirBuilder::new().mode(0o700).create(&usual) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ if is_own(&usual) => return Ok(usual.clone()),
            _ => {}
        }
        let mut builder = tempfile::Builder::new();
        let made = builder.prefix(&prefix).permissions(Permissions::from_mode(0o700)).tempdir_in(shared)?.keep();
        // Commands that get here at once all go on with the same one, as far as they see each other's.
        Ok(find().unwrap_or(made))
    };
    find().map_or_else(make, Ok).during(|| format!("Cannot make a directory in `{}`", shared.display()))
}
