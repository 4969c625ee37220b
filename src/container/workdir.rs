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
use crate::tree::{self, Directory};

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
        Self::at(disk, RECOVERED)?.fill(record)
    }

    /// If a crash leaves this one, it becomes the container `id`.
    pub fn build_as(disk: &Disk, record: &Record, id: &str) -> Result<Self> {
        // With one dot, an id could make the name begin as that of a discarded directory does.
        Self { path: disk.scratch().join(format!("..{id}")), kept: false }.fill(record)
    }

    fn fill(self, record: &Record) -> Result<Self> {
        let (uid, gid) = (record.identity.uid, record.identity.gid);
        let others = rustix::process::geteuid().is_root() && (uid, gid) != (0, 0);
        let hand_over = |path: &Path| if others { lchown(path, Some(uid), Some(gid)) } else { Ok(()) };
        let mut made = HashSet::new();
        for directory in [""].into_iter().chain(record.entries.iter().flat_map(|entry| name::parents(&entry.name))) {
            if made.insert(directory) {
                DirBuilder::new().mode(0o700).create(self.path.join(directory))?;
                hand_over(&self.path.join(directory))?;
            }
        }
        for entry in &record.entries {
            symlink(record.mount.join(&entry.path), self.path.join(&entry.name))?;
            hand_over(&self.path.join(&entry.name))?;
        }
        Ok(self)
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
    pub fn exchange(&mut self, directory: &Path) -> Result<()> {
        match rustix::fs::renameat_with(CWD, &self.path, CWD, directory, RenameFlags::EXCHANGE) {
            // NFS cannot exchange. What `directory` held still has only these two names, which records describe.
            Err(rustix::io::Errno::INVAL) => {
                let aside = self.path.with_added_extension("new");
                std::fs::rename(&self.path, &aside)?;
                std::fs::rename(directory, &self.path)?;
                // After a failure the output goes back, or else must not be deleted with the draft.
                let undo = |_: &_| self.kept = std::fs::rename(&self.path, directory).is_err();
                Ok(std::fs::rename(aside, directory).inspect_err(undo)?)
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
    // A process that outlived the task may make or move things during the first pass.
    let result = tree::remove(directory).or_else(|_| tree::remove(directory));
    if let Some(error) = result.err().filter(|error| error.kind() != std::io::ErrorKind::NotFound) {
        tracing::warn!(directory = &*directory.to_string_lossy(), %error, "cannot delete a working directory");
    }
}

/// Opens a directory that is no symlink. It takes no right to read it, which its task may have taken away.
pub fn open(parent: impl AsFd, path: impl AsRef<OsStr>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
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

/// What the task left in `directory`, as relative paths. Entries and `__pycache__` directories are not output.
pub fn leftovers(directory: &Path, record: &Record) -> Result<Vec<OsString>> {
    let parents: HashSet<&Path> =
        record.entries.iter().flat_map(|entry| name::parents(&entry.name)).map(Path::new).collect();
    let areas = ["files", "archives"].map(|area| record.mount.join(area));
    let targets: HashSet<PathBuf> = record.entries.iter().map(|entry| record.mount.join(&entry.path)).collect();
    let is_entry =
        |target: &Path| targets.contains(target) || targets.is_empty() && areas.iter().any(|it| target.starts_with(it));
    let (mut found, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    let root = match Directory::open(directory) {
        Err(error) if tree::is_gone(&error) => return Ok(found),
        root => root?,
    };
    while let Some(prefix) = pending.pop() {
        // By descriptor, since a process of the task may still be swapping things for symlinks.
        let directory = match prefix.iter().try_fold(root.clone(), |above, name| above.child(name)) {
            Err(error) if tree::is_gone(&error) => {
                found.push(prefix.into_os_string());
                continue;
            }
            directory => directory?,
        };
        // Only a node without root is stopped by a task's modes, and there the task is its own user.
        if directory.open_file(".").is_err() {
            directory.unlock();
        }
        for item in directory.entries()? {
            let item = item?;
            let (name, kind) = (item.file_name(), item.file_type().ok());
            let (path, is_directory) = (prefix.join(&name), kind.is_some_and(|kind| kind.is_dir()));
            let links_to_entry = || directory.path(&name).read_link().is_ok_and(|target| is_entry(&target));
            if is_directory && parents.contains(path.as_path()) {
                pending.push(path);
            } else if !(is_directory && name == "__pycache__"
                || kind.is_some_and(|it| it.is_symlink()) && links_to_entry())
            {
                found.push(path.into_os_string());
            }
        }
    }
    found.sort();
    Ok(found)
}
