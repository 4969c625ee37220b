//! The names that a task looked for at the top of its working directory and did not find.
//!
//! They are read with an ioctl on the directory. An extended attribute would make every write call the server.
//!
//! Some names are missed again and again: a JVM looks for `org/` there before it loads each class. The kernel may
//! remember that those are absent.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::sys;

const MAX_BYTES: usize = 4096;
/// The kernel must be told of each remembered absence when the directory gets new entries.
const MAX_REMEMBERED: usize = 64;
const NUMBER: u8 = 0xF5;
pub(super) const COMMAND: u32 = sys::read_opcode::<MAX_BYTES>(NUMBER);

/// The missed names, newest first. Only as many are kept as fit in one answer.
#[derive(Default)]
pub struct Misses {
    names: VecDeque<OsString>,
    bytes: usize,
    /// The names whose absence the kernel may remember.
    pub remembered: HashSet<OsString>,
}

impl Misses {
    /// Notes a miss, and returns whether the kernel may remember it.
    pub fn add(&mut self, name: &OsStr) -> bool {
        if self.names.iter().any(|known| known == name) && self.remembered.len() < MAX_REMEMBERED {
            self.remembered.insert(name.to_owned());
        }
        self.remove(name);
        self.names.push_front(name.to_owned());
        self.bytes += name.len() + 1;
        while self.bytes > MAX_BYTES {
            self.bytes -= self.names.pop_back().map_or(self.bytes, |oldest| oldest.len() + 1);
        }
        self.remembered.contains(name)
    }

    pub fn remove(&mut self, name: &OsStr) {
        if let Some(position) = self.names.iter().position(|known| known == name) {
            self.names.remove(position);
            self.bytes -= name.len() + 1;
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.names.iter().flat_map(|name| name.as_bytes().iter().chain(b"\0")).copied().collect()
    }
}

/// Asks the node for the names, from a client.
pub fn missed_names(workdir: &Path) -> io::Result<Vec<OsString>> {
    let bytes = sys::read_by_ioctl::<MAX_BYTES>(&File::open(workdir)?, NUMBER)?;
    let names = bytes.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| OsStr::from_bytes(name).to_owned()).collect())
}
