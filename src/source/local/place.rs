//! Finds out which file system a path leads to, without blocking on one that is not yet known.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};

use super::real_path;
use crate::error::{Cause, Result};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;
const RESOURCE_ID_DIGITS: usize = 24;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// What stalls as a whole: a mount, or one resource on a sidefs mount. Reading such a resource may have to wait for a
/// read of another on the same mount, so the two must not compete for threads.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Place {
    mount: u64,
    resource: Option<OsString>,
}

impl Place {
    fn of(handle: &OwnedFd) -> io::Result<Self> {
        let mount = mount_id(handle)?;
        let resource = real_path(handle).ok().and_then(|path| resource_id(&path)).filter(|_| may_be_sidefs(mount));
        Ok(Self { mount, resource })
    }
}

/// Where the mount's id cannot be had, its device stands in, as a number that no mount has.
fn mount_id(handle: &OwnedFd) -> io::Result<u64> {
    if let Some(id) = crate::kernel::mount_id(handle) {
        return Ok(id);
    }
    let found = rustix::fs::statx(handle, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok(1 << 63 | rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor))
}

/// Whether a path looks like one under a node's directory. It asks no file system, so it is only a guess.
pub fn has_node_layout(path: &Path) -> bool {
    resource_id(path).is_some() || path.iter().any(|name| name == "containers")
}

/// The id in a path that is laid out as those under a node's `files/` and `archives/`.
fn resource_id(path: &Path) -> Option<OsString> {
    let names: Vec<&[u8]> = path.iter().map(OsStr::as_bytes).collect();
    (0..names.len()).find_map(|start| match names[start..] {
        [b"files" | b"archives", b"public", id, ..]
        | [b"files" | b"archives", b"users", _, id, ..]
        | [b"files" | b"archives", b"apps", _, _, id, ..] => {
            (id.len() == RESOURCE_ID_DIGITS).then(|| OsStr::from_bytes(id).to_owned())
        }
        _ => None,
    })
}

/// True also of a mount in the requester's own namespace, which is not in this process's table.
fn may_be_sidefs(mount: u64) -> bool {
    let (table, start) = (std::fs::read("/proc/self/mountinfo").unwrap_or_default(), format!("{mount} "));
    let table = String::from_utf8_lossy(&table);
    table.lines().find(|line| line.starts_with(&start)).is_none_or(|line| line.contains(" - fuse.sidefs "))
}

/// Resolves a path one place at a time. It only decides whose threads are used: the kernel resolves the path again
/// when it is opened, and reports what is wrong with it.
pub struct Lookup {
    place: Place,
    /// Absent once the path has ended, or has turned out to lead nowhere.
    rest: Option<Rest>,
    anonymous: bool,
}

struct Rest {
    root: OwnedFd,
    directory: OwnedFd,
    /// The next one is last.
    names: Vec<OsString>,
    symlinks: usize,
}

impl Lookup {
    /// Never blocks. It is done at once if the kernel has the whole path in its caches.
    pub fn start(root: Option<&OwnedFd>, path: &Path, anonymous: bool) -> Result<Self> {
        let cached = match root {
            Some(root) => {
                rustix::fs::openat2(root, path, HANDLE, Mode::empty(), ResolveFlags::CACHED | ResolveFlags::IN_ROOT)
            }
            None => rustix::fs::openat2(CWD, path, HANDLE, Mode::empty(), ResolveFlags::CACHED),
        };
        if let Ok(handle) = cached {
            return Ok(Self { place: Place::of(&handle)?, rest: None, anonymous });
        }
        let root = root.map_or_else(|| Ok(rustix::fs::open("/", HANDLE, Mode::empty())?), OwnedFd::try_clone)?;
        let (place, directory) = (Place::of(&root)?, root.try_clone()?);
        let rest = Rest { root, directory, names: last_first(path).collect(), symlinks: 0 };
        Ok(Self { place, rest: Some(rest), anonymous })
    }

    pub fn is_done(&self) -> bool {
        self.rest.is_none()
    }

    /// Where the next step may block, or where the path ends.
    pub fn place(&self) -> Result<Place> {
        // Users can make any number of resources and stall each, so the worker that all of them share keeps out.
        if self.anonymous && self.place.resource.is_some() {
            return Err(Cause::Refused.fault("it is part of a resource on a sidefs mount"));
        }
        Ok(self.place.clone())
    }

    /// Goes on until the path ends or enters another place.
    pub fn advance(mut self) -> Self {
        while let Some(place) = self.rest.as_mut().and_then(Rest::step) {
            if place != self.place {
                return Self { place, ..self };
            }
        }
        Self { rest: None, ..self }
    }
}

impl Rest {
    /// Takes one name, and returns the place that is reached with it.
    fn step(&mut self) -> Option<Place> {
        let next = rustix::fs::openat(&self.directory, self.names.pop()?, HANDLE | OFlags::NOFOLLOW, Mode::empty());
        let next = next.ok()?;
        match rustix::fs::readlinkat(&next, "", Vec::new()) {
            Ok(_) if self.symlinks == MAX_SYMLINKS => return None,
            Ok(target) => {
                let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                if target.is_absolute() {
                    self.directory = self.root.try_clone().ok()?;
                }
                self.names.extend(last_first(target));
                self.symlinks += 1;
            }
            Err(_) => self.directory = next,
        }
        Place::of(&self.directory).ok()
    }
}

fn last_first(path: &Path) -> impl Iterator<Item = OsString> {
    path.components().rev().filter(|part| *part != Component::RootDir).map(|part| part.as_os_str().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_is_found_in_each_namespace() {
        let id = "0123456789abcdef01234567";
        for namespace in ["files/public", "archives/users/alice", "archives/apps/alice/job"] {
            assert_eq!(resource_id(Path::new(&format!("/files/mnt/{namespace}/{id}/a/b"))), Some(id.into()));
            assert_eq!(resource_id(Path::new(&format!("/mnt/{namespace}"))), None);
        }
    }

    #[test]
    fn a_path_that_is_not_cached_is_followed_through_symlinks_to_its_mount() {
        let end_of = |path: &Path| {
            let mut lookup = Lookup::start(None, path, false).unwrap();
            while !lookup.is_done() {
                lookup = lookup.advance();
            }
            lookup.place.mount
        };
        let directory = tempfile::tempdir().unwrap();
        for (name, target) in [("absolute", "/proc/sys"), ("relative", "./absolute/.."), ("loop", "loop")] {
            std::os::unix::fs::symlink(target, directory.path().join(name)).unwrap();
        }
        assert_ne!(end_of(directory.path()), end_of(Path::new("/proc")));
        assert_eq!(end_of(&directory.path().join("relative/absent/below")), end_of(Path::new("/proc")));
        assert_eq!(end_of(&directory.path().join("loop")), end_of(directory.path()));
    }
}
