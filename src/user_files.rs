//! Opens the files that a user's settings name, as that user sees them.
//!
//! A worker runs among the node's mounts, and sends what it finds in such files to servers that the user chooses. So
//! for a requester with another root directory, every path is resolved inside that root. The worker does not change
//! its own root, since it would then take the requester's resolver and libraries too.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Cause, Fault, Result, printable};
use crate::{kernel, sys, text};

/// A rename anywhere on the machine can make the kernel give up on a path with `..`.
const MAX_TRIES: usize = 16;

/// Set only in the worker of a requester with another root directory.
static ROOT: OnceLock<Root> = OnceLock::new();
/// The paths that libraries were given a stand-in for, and the descriptor behind each.
static STAND_INS: Mutex<Vec<(PathBuf, OwnedFd)>> = Mutex::new(Vec::new());

pub struct Root {
    /// Absent if it is unknown, and then no file can be opened.
    pub directory: Option<OwnedFd>,
    /// The requester must not get at the node's files. Otherwise those make up for the ones that their root lacks.
    pub is_confined: bool,
    /// A home directory that the node chose, which is taken from the node if the root has none there.
    pub lent_home: Option<PathBuf>,
}

impl Root {
    /// Has this process open its user's files here from now on.
    pub fn adopt(self) -> &'static Self {
        ROOT.get_or_init(|| self)
    }

    fn open(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let Some(root) = &self.directory else {
            return Err(io::Error::other(Cause::Refused.fault("the node does not know your root directory")));
        };
        let lacks = |path: &Path| matches!(open_in(root, path, OFlags::PATH), Err(Errno::NOENT));
        if !self.is_confined && lacks(path) {
            return Ok(open_here(path, flags)?);
        }
        Ok(match self.lent_home.as_deref().and_then(|home| Some((home, path.strip_prefix(home).ok()?))) {
            Some((home, rest)) if lacks(home) => open_in(&open_here(home, OFlags::PATH)?, rest, flags),
            _ => open_in(root, path, flags),
        }?)
    }
}

fn open_here(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())
}

fn open_in(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let mut tries = (0..MAX_TRIES).map(|_| kernel::open_in_root(root, path, flags | OFlags::CLOEXEC));
    tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
}

fn unopened(path: &Path, error: io::Error) -> Fault {
    Fault::from(error).during(format!("cannot open `{}`", printable(&path.to_string_lossy())))
}

pub fn is_confined() -> bool {
    ROOT.get().is_some_and(|root| root.is_confined)
}

/// Whether every file is refused. A file that is merely looked for then counts as absent.
pub fn is_root_unknown() -> bool {
    ROOT.get().is_some_and(|root| root.directory.is_none())
}

pub fn open(path: &Path) -> Result<File> {
    match ROOT.get() {
        Some(root) => root.open(path, OFlags::RDONLY).map(File::from).map_err(|error| unopened(path, error)),
        None => Ok(fs_err::File::open(path)?.into_file()),
    }
}

pub fn read(path: &Path) -> Result<String> {
    text::read_encoded(open(path)?, path, |_| encoding_rs::UTF_8)
}

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    ROOT.get().map_or_else(|| path.metadata(), |root| File::from(root.open(path, OFlags::PATH)?).metadata())
}

pub fn is_file(path: &Path) -> bool {
    metadata(path).is_ok_and(|found| found.is_file())
}

/// False only if it is known to be absent.
pub fn may_exist(path: &Path) -> bool {
    !metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// Whether the user has something at `path` that the node does not have there.
pub fn differs(path: &Path) -> bool {
    ROOT.get().is_some() && metadata(path).is_ok_and(|theirs| !is_at(&theirs, path))
}

/// Whether the node has this very file at `path`, and not by a link of `/proc` into the requester's root.
pub fn is_at(file: &Metadata, path: &Path) -> bool {
    let ours = open_here("/".as_ref(), OFlags::PATH).and_then(|root| open_in(&root, path, OFlags::PATH));
    ours.is_ok_and(|ours| File::from(ours).metadata().is_ok_and(|it| (it.dev(), it.ino()) == (file.dev(), file.ino())))
}

/// A path for a library that opens the file itself, and whether the file was found. If not, the path leads to an empty
/// one. It leads to the file as it is now, until this is called again with either path.
pub fn stand_in(path: &Path) -> Result<(String, Result<()>)> {
    let Some(root) = ROOT.get() else { return Ok((path.to_string_lossy().into_owned(), Ok(()))) };
    let mut all = STAND_INS.lock();
    let known = all.iter().find(|(named, slot)| named == path || path == Path::new(&sys::by_descriptor(slot)));
    let named = known.map_or(path, |(named, _)| named);
    let (file, found) = match root.open(named, OFlags::PATH) {
        Ok(file) => (file, Ok(())),
        Err(error) => {
            let fault = Fault { cause: Cause::Refused, ..unopened(named, error) };
            (open_here("/dev/null".as_ref(), OFlags::PATH)?, Err(fault))
        }
    };
    let stand_in = sys::by_descriptor(known.map_or(&file, |(_, slot)| slot));
    match known {
        Some((_, slot)) => sys::redirect(slot.as_fd(), file.as_fd())?,
        None => all.push((path.to_owned(), file)),
    }
    Ok((stand_in, found))
}

/// Brings the stand-in in a variable up to date. Call it before a library reads the file.
pub fn renew(variable: &str) -> Result<()> {
    let value = std::env::var(variable).unwrap_or_default();
    let path = value.strip_prefix("FILE:").unwrap_or(&value);
    if path.starts_with("/proc/self/fd/") { stand_in(path.as_ref())?.1 } else { Ok(()) }
}
