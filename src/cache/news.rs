//! How the nodes of one cache directory tell each other which resources to look at again, so that none has to list all.
//!
//! Each appends lines to one file, and reads on from where it stopped. Nothing depends on a line for its safety, since
//! a resource's record is looked for whenever it is held. A file that has grown long is deleted, and its readers then
//! list the resources once.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use parking_lot::{Mutex, MutexGuard};

const MAX_BYTES: u64 = 4 << 20;

pub struct Bulletin {
    path: PathBuf,
    seat: String,
    reading: Mutex<Option<File>>,
}

/// What the other nodes have posted. No other thread gets further news until this is dropped, so that it can count on
/// these having been acted on.
pub struct Unread<'a> {
    /// Those that have been made, held, released or evicted.
    pub ids: Vec<String>,
    /// Some may have been missed.
    pub has_gap: bool,
    _turn: MutexGuard<'a, Option<File>>,
}

impl Bulletin {
    pub fn at(path: PathBuf, seat: u64) -> Self {
        let bulletin = Self { path, seat: seat.to_string(), reading: Mutex::default() };
        *bulletin.reading.lock() = bulletin.open_at_end();
        bulletin
    }

    fn open(&self) -> io::Result<File> {
        File::options().read(true).append(true).create(true).open(&self.path)
    }

    fn open_at_end(&self) -> Option<File> {
        self.open().and_then(|mut file| file.seek(io::SeekFrom::End(0)).map(|_| file)).ok()
    }

    pub fn post(&self, id: &str) {
        let append = |mut file: File| -> io::Result<()> {
            // The first newline ends whatever a full disk has cut short.
            file.write_all(format!("\n{} {id}\n", self.seat).as_bytes())?;
            if file.stream_position()? > MAX_BYTES { std::fs::remove_file(&self.path) } else { Ok(()) }
        };
        if let Err(error) = self.open().and_then(append) {
            tracing::debug!(%error, "cannot tell the other nodes of a resource");
        }
    }

    pub fn unread(&self) -> Unread<'_> {
        let (mut reading, mut bytes) = (self.reading.lock(), Vec::new());
        let read = |file: &mut File| -> io::Result<bool> {
            let is_current = file.metadata()?.nlink() > 0;
            file.read_to_end(&mut bytes)?;
            // The last line may be still being written.
            let unfinished = bytes.iter().rev().take_while(|byte| **byte != b'\n').count();
            bytes.truncate(bytes.len() - unfinished);
            file.seek_relative(-(unfinished as i64)).map(|()| is_current)
        };
        let has_gap = !matches!(reading.as_mut().map(read), Some(Ok(true)));
        if has_gap {
            *reading = self.open_at_end();
        }
        let parse = |line: &str| line.split_once(' ').filter(|(seat, _)| *seat != self.seat).map(|it| it.1.to_owned());
        let ids = String::from_utf8_lossy(&bytes).lines().filter_map(parse).collect();
        Unread { ids, has_gap: has_gap && reading.is_some(), _turn: reading }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_reads_each_line_of_the_others_once_or_is_told_of_the_gap() {
        let directory = tempfile::tempdir().unwrap();
        let [first, second] = [0, 1].map(|seat| Bulletin::at(directory.path().join("news"), seat));
        first.post("a");
        second.post("b");
        assert_eq!(first.unread().ids, ["b"]);
        assert_eq!(second.unread().ids, ["a"]);
        assert!(second.unread().ids.is_empty() && !second.unread().has_gap);

        first.post(&"c".repeat(MAX_BYTES as usize));
        first.post("missed");
        let unread = second.unread();
        assert!(unread.has_gap && unread.ids.len() == 1);
    }
}
