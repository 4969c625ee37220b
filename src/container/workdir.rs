//! The real directory behind a working directory.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, RenameFlags};

use super::record::Record;
use crate::cache::Disk;
use crate::error::Result;
use crate::resource::name;
use crate::text;

/// The prefix of directories that are only waiting to be deleted.
pub const DISCARDED: &str = ".discarded-";
/// The prefix of those that become finished containers if a crash leaves them.
const RECOVERED: &str = ".recovered-";

/// A directory that the mount does not show. It is deleted when dropped.
pub struct Draft {
    path: PathBuf,
    kept: bool,
}

impl Draft {
    fn at(disk: &Disk, prefix: &str) -> Result<Self> {
        Ok(Self { path: disk.scratch().join(format!("{prefix}{}", text::random_id::<6>()?)), kept: false })
    }

    pub fn build(disk: &Disk, record: &Record) -> Result<Self> {
        let draft = Self::at(disk, RECOVERED)?;
        let (uid, gid) = (record.identity.uid, record.identity.gid);
        let others = rustix::process::geteuid().is_root() && (uid, gid) != (0, 0);
        let hand_over = |path: &Path| if others { lchown(path, Some(uid), Some(gid)) } else { Ok(()) };
        let mut made = HashSet::new();
        for directory in [""].into_iter().chain(record.entries.iter().flat_map(|entry| name::parents(&entry.name))) {
            if made.insert(directory) {
                DirBuilder::new().mode(0o700).create(draft.path.join(directory))?;
                hand_over(&draft.path.join(directory))?;
            }
        }
        for entry in &record.entries {
            symlink(record.mount.join(&entry.path), draft.path.join(&entry.name))?;
            hand_over(&draft.path.join(&entry.name))?;
        }
        Ok(draft)
    }

    /// Takes a working directory out of the mount. After a crash, any output in it is kept unless it was `unwanted`.
    pub fn withdraw(disk: &Disk, directory: &Path, unwanted: bool) -> Result<Self> {
        let draft = Self::at(disk, if unwanted { DISCARDED } else { RECOVERED })?;
        std::fs::rename(directory, &draft.path)?;
        Ok(draft)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn publish(mut self, directory: &Path) -> Result<()> {
        // If this fails, the next start finds the directory and keeps any output in it.
        self.kept = true;
        Ok(std::fs::rename(&self.path, directory)?)
    }

    /// Afterwards the draft holds what `directory` did.
    pub fn exchange(&self, directory: &Path) -> Result<()> {
        match rustix::fs::renameat_with(CWD, &self.path, CWD, directory, RenameFlags::EXCHANGE) {
            // NFS cannot exchange.
            Err(rustix::io::Errno::INVAL) => {
                let aside = self.path.with_added_extension("old");
                std::fs::rename(directory, &aside)?;
                std::fs::rename(&self.path, directory)?;
                Ok(std::fs::rename(aside, &self.path)?)
            }
            result => Ok(result?),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.kept {
            // Renamed first, so that a crash half way does not present the rest as output.
            let name = self.path.file_name().unwrap_or_default().to_string_lossy();
            let discarded = self.path.with_file_name(format!("{DISCARDED}{name}"));
            delete(if std::fs::rename(&self.path, &discarded).is_ok() { &discarded } else { &self.path });
        }
    }
}

pub fn delete(directory: &Path) {
    if std::fs::remove_file(directory).is_ok() {
        return;
    }
    let result = std::fs::remove_dir_all(directory).or_else(|error| {
        // Only a node without root is stopped by a task's read-only directories, and there the task is its own user.
        if rustix::process::geteuid().is_root() {
            return Err(error);
        }
        make_writable(directory);
        std::fs::remove_dir_all(directory)
    });
    if let Some(error) = result.err().filter(|error| error.kind() != std::io::ErrorKind::NotFound) {
        tracing::warn!(directory = &*directory.to_string_lossy(), %error, "cannot delete a working directory");
    }
}

fn make_writable(directory: &Path) {
    let _ = rustix::fs::chmod(directory, Mode::RWXU);
    let children = std::fs::read_dir(directory).into_iter().flatten().flatten();
    children
        .filter(|child| child.file_type().is_ok_and(|kind| kind.is_dir()))
        .for_each(|child| make_writable(&child.path()));
}

pub fn open(parent: impl AsFd, path: impl AsRef<OsStr>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, path.as_ref(), flags, Mode::empty())
}

/// Removes the links of a container that no longer holds what they lead to.
pub fn unlink_entries(directory: &Path, record: &Record) {
    for entry in &record.entries {
        let (parents, name) = entry.name.rsplit_once('/').unwrap_or((".", &entry.name));
        let parent = open(CWD, directory).and_then(|root| parents.split('/').try_fold(root, open));
        let target = record.mount.join(&entry.path);
        let is_link = |parent: &OwnedFd| {
            rustix::fs::readlinkat(parent, name, Vec::new())
                .is_ok_and(|found| found.as_bytes() == target.as_os_str().as_bytes())
        };
        if let Some(parent) = parent.ok().filter(is_link) {
            let _ = rustix::fs::unlinkat(parent, name, rustix::fs::AtFlags::empty());
        }
    }
}

/// What the task left in `directory`, as relative paths. Entries and `__pycache__` are not output.
pub fn leftovers(directory: &Path, record: &Record) -> Result<Vec<OsString>> {
    let parents: HashSet<&Path> =
        record.entries.iter().flat_map(|entry| name::parents(&entry.name)).map(Path::new).collect();
    let areas = ["files", "archives"].map(|area| record.mount.join(area));
    let targets: HashSet<PathBuf> = record.entries.iter().map(|entry| record.mount.join(&entry.path)).collect();
    let is_entry =
        |target: &Path| targets.contains(target) || targets.is_empty() && areas.iter().any(|it| target.starts_with(it));
    let (mut found, mut pending) = (Vec::new(), Vec::new());
    match open(CWD, directory) {
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR) => {}
        opened => pending.push((opened?, PathBuf::new())),
    }
    // By descriptor, since a process of the task may still be swapping things for symlinks.
    while let Some((directory, prefix)) = pending.pop() {
        for item in rustix::fs::Dir::read_from(&directory)? {
            let item = item?;
            let name = OsStr::from_bytes(item.file_name().to_bytes());
            let target = rustix::fs::readlinkat(&directory, name, Vec::new());
            let links_to_entry = target.is_ok_and(|target| is_entry(Path::new(OsStr::from_bytes(target.as_bytes()))));
            if name == "." || name == ".." || name == "__pycache__" || links_to_entry {
                continue;
            }
            let path = prefix.join(name);
            match parents.contains(path.as_path()).then(|| open(&directory, name)) {
                Some(Ok(child)) => pending.push((child, path)),
                _ => found.push(path.into_os_string()),
            }
        }
    }
    found.sort();
    Ok(found)
}
