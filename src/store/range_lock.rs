//! Locks on ranges of a file. They belong to an open file, and so end with the last process that has it, however it dies.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::error::{Cause, Fault, Result};

/// A node that shows no sign of life for this long is taken to be stopped, as those of a suspended job are.
pub const STOPPED_AFTER: Duration = Duration::from_secs(10);
/// The bytes that stand for names. Those before them are free for numbers.
pub const NAMED_BYTES: Range<u64> = 1 << 40..1 << 62;

#[derive(Clone, Copy)]
pub enum Lock {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
    Unlocked = libc::F_UNLCK as isize,
}

impl Lock {
    /// Sets this lock on `range`. Returns false if another open file's lock is in the way.
    pub fn try_set(self, file: &File, range: &Range<u64>) -> io::Result<bool> {
        // To the kernel an empty range reaches to the end of the file.
        if range.is_empty() {
            return Ok(true);
        }
        match fcntl(file, FcntlArg::F_OFD_SETLK(&self.on(range))) {
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            result => Ok(result.map(|_| true)?),
        }
    }

    /// As [`Self::try_set`], for a lock that others keep only for moments. It blocks until they have let go.
    pub fn set(self, file: &File, range: &Range<u64>) -> Result<()> {
        let mut waited = Duration::ZERO;
        while !self.try_set(file, range)? {
            if waited >= STOPPED_AFTER {
                return Err(stopped());
            }
            let pause = pause_after(waited);
            std::thread::sleep(pause);
            waited += pause;
        }
        Ok(())
    }

    fn on(self, range: &Range<u64>) -> libc::flock {
        let (l_start, l_len) = (range.start as i64, (range.end - range.start) as i64);
        libc::flock { l_type: self as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 }
    }
}

/// Whether another open file has a lock on any of `range`, which must not be empty.
pub fn is_locked(file: &File, range: &Range<u64>) -> io::Result<bool> {
    let mut found = Lock::Exclusive.on(range);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
    Ok(found.l_type != Lock::Unlocked as i16)
}

/// Opens a file for the sake of its locks, making it if need be.
pub fn open_to_lock(path: &Path) -> io::Result<File> {
    Ok(fs_err::OpenOptions::new().read(true).write(true).create(true).open(path)?.into_file())
}

/// The byte whose lock stands for `name`.
pub fn byte_of(name: impl AsRef<[u8]>) -> Range<u64> {
    let hash = blake3::hash(name.as_ref()).as_bytes().iter().fold(0, |hash: u64, byte| hash << 8 | u64::from(*byte));
    let start = NAMED_BYTES.start + hash % (NAMED_BYTES.end - NAMED_BYTES.start);
    start..start + 1
}

/// A wait is made at most an eighth longer by not looking all the time. Pauses are added up instead of reading the
/// clock, so that the time for which the waiter itself was suspended does not count.
pub(super) fn pause_after(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_micros(100), Duration::from_millis(20))
}

fn stopped() -> Fault {
    Cause::Transient
        .fault("another job of this user was stopped in the middle of a change to the cache")
        .hint("Resume or end that job")
}
