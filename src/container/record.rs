//! What is stored about a container.
//!
//! Each change appends the whole record as a line, and the last whole line counts. That survives a crash without the
//! flush that file systems add to a rename over a file.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use super::failures::{Failure, Failures};
use super::readers::Roots;
use super::{Process, workdir};
use crate::cache::{Disk, INDEX_BITS};
use crate::error::{Fault, Result};
use crate::resource::{FetchMode, Kind, Namespace, Uri};
use crate::stored::{self, Parsed};
use crate::worker::Identity;

const MAX_STALE_BYTES: u64 = 256 << 10;
/// A record's file is made executable if a failure could not be added to it, since that needs no free space.
const UNSAVED_FAILURE: Mode = Mode::XUSR;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub uri: Uri,
    pub kind: Kind,
    pub fetch: FetchMode,
    pub classpath: bool,
    /// The resource's id.
    pub resource: String,
    /// The resource's place under the mount directory.
    pub path: PathBuf,
    pub private_because: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkInto {
    pub directory: PathBuf,
    /// Directories made there for names such as `a/b`, outermost first.
    pub made: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub token: String,
    pub creator: u32,
    pub identity: Identity,
    pub foreign_root: bool,
    pub user: String,
    pub app: String,
    pub app_finished: bool,
    pub entries: Vec<Entry>,
    pub retired: Vec<String>,
    pub user_classpath_first: bool,
    pub link_into: Option<LinkInto>,
    /// The processes whose exit ends the container: first a `run`, and then its task.
    pub watched: Vec<Process>,
    pub boot: String,
    pub mount: PathBuf,
    /// When it got its present entries.
    pub bound: Timestamp,
    pub finished: Option<Timestamp>,
    /// Its leftovers are not wanted.
    pub discard: bool,
    /// The process that asked for it.
    #[serde(default)]
    pub maker: Option<Process>,
    /// Tasks that are killed at their first failure.
    #[serde(default)]
    pub guarded: Vec<Process>,
    #[serde(default)]
    pub failures: Failures,
    /// The inodes of the members that it opened before their checksums could be checked, each with the fetch mode
    /// of its entry at that time.
    #[serde(default, rename = "unchecked_members")]
    pub unchecked: BTreeMap<u64, FetchMode>,
    /// Why its working directory does not hold all that its task wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<Fault>,
}

impl Record {
    pub fn app_namespace(&self) -> Namespace {
        Namespace::Application { uid: self.identity.uid, user: self.user.clone(), app: self.app.clone() }
    }

    /// The record of a finished container that only keeps what this one's task left.
    pub(super) fn keeping_output_as(&self, id: String) -> Self {
        let finished = Some(Timestamp::UNIX_EPOCH);
        Self { id, finished, app_finished: false, watched: Vec::new(), link_into: None, ..self.clone() }
    }

    /// How it has asked for the resource to be fetched. What is none of its entries has the default.
    pub(super) fn fetch_mode_of(&self, resource: &str) -> FetchMode {
        let modes = self.entries.iter().filter(|entry| entry.resource == resource).map(|entry| entry.fetch);
        modes.min_by_key(|mode| *mode == FetchMode::Demand).unwrap_or_default()
    }

    /// Whether its verdict may have to fetch the rest of a member of the resource with this serial.
    pub(super) fn awaits_check_of(&self, serial: u64) -> bool {
        self.unchecked.iter().any(|(inode, mode)| inode >> INDEX_BITS == serial && *mode != FetchMode::Demand)
    }

    pub(super) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.watched.iter().chain(&self.maker).chain(&self.guarded)
    }

    pub(super) fn roots(&self) -> Roots {
        Roots { makers: self.maker.iter().chain(&self.watched).copied().collect(), guarded: self.guarded.clone() }
    }

    /// Saves the record after its verdict has changed. If the disk refuses, the file's mode is changed instead, so that
    /// the next server still knows that something failed.
    pub fn save_verdict(&self, disk: &Disk) {
        if let Err(fault) = self.save(disk) {
            tracing::warn!(container = self.id, error = fault.message, "cannot save a record");
            let _ = rustix::fs::chmod(disk.containers().join(&self.id), Mode::RUSR | Mode::WUSR | UNSAVED_FAILURE);
        }
    }

    /// Reads the last line of the file that a crash has not torn.
    fn read(path: &Path) -> Result<Parsed<Self>> {
        let lines = stored::read(path)?;
        let last =
            lines.rsplit(|byte| *byte == b'\n').map(stored::parse::<Self>).find(|it| !matches!(it, Parsed::Torn));
        let Some(Parsed::Whole(mut record)) = last else { return Ok(last.unwrap_or(Parsed::Torn)) };
        if path.metadata().is_ok_and(|file| file.mode() & UNSAVED_FAILURE.bits() != 0) {
            let fault = Fault::other("A read failed while the cache's disk was too full to store the cause");
            record.failures.add(Failure { attempt: None, resource: None, fault, tasks: Vec::new() });
        }
        Ok(Parsed::Whole(record))
    }

    pub fn save(&self, disk: &Disk) -> Result<()> {
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, self).map_err(Fault::other)?;
        let path = disk.containers().join(&self.id);
        let mut file = fs_err::OpenOptions::new().append(true).create(true).open(&path)?;
        if file.metadata()?.len() <= MAX_STALE_BYTES {
            return Ok(file.write_all(&line)?);
        }
        let fresh = disk.containers().join(format!(".{}", self.id));
        fs_err::write(&fresh, line)?;
        Ok(fs_err::rename(fresh, path)?)
    }

    pub fn delete(&self, disk: &Disk) {
        let _ = std::fs::remove_file(disk.containers().join(&self.id));
    }

    /// A record for a working directory that has lost its own. The directory is kept, since it may hold a task's
    /// output.
    fn orphan(id: String, uid: u32, gid: u32, mount: &Path) -> Self {
        Self {
            app: id.clone(),
            id,
            token: String::new(),
            creator: uid,
            identity: Identity::new(uid, gid, Vec::new(), Default::default()),
            foreign_root: false,
            user: crate::users::name_of(uid),
            app_finished: false,
            entries: Vec::new(),
            retired: Vec::new(),
            user_classpath_first: false,
            link_into: None,
            watched: Vec::new(),
            boot: String::new(),
            mount: mount.to_owned(),
            bound: Timestamp::now(),
            finished: Some(Timestamp::UNIX_EPOCH),
            discard: false,
            maker: None,
            guarded: Vec::new(),
            failures: Failures::default(),
            unchecked: BTreeMap::new(),
            loss: None,
        }
    }
}

/// Fails if this build does not understand some record on the disk. It changes nothing.
pub fn check_formats(disk: &Disk) -> Result<()> {
    for entry in fs_err::read_dir(disk.containers())? {
        let path = entry?.path();
        if let Parsed::Foreign(error) = Record::read(&path)? {
            return Err(stored::foreign(&path, &error));
        }
    }
    Ok(())
}

/// One record for each working directory on the disk. Whatever else a crash left is removed. A record that is not
/// understood may be another version's, so it is left alone with its directory.
pub fn load_all(disk: &Disk, mount: &Path) -> Result<Vec<Record>> {
    let (mut records, mut ids) = (Vec::new(), HashSet::new());
    let directories = fs_err::read_dir(disk.scratch())?.collect::<std::io::Result<Vec<_>>>()?;
    for entry in directories {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(workdir::DISCARDED) {
            workdir::delete(&entry.path());
            continue;
        }
        let id = name.trim_start_matches('.').to_owned();
        if id != name {
            fs_err::rename(entry.path(), disk.scratch().join(&id))?;
        }
        let path = disk.containers().join(&id);
        match Record::read(&path)? {
            Parsed::Whole(record) => records.push(record),
            Parsed::Torn => {
                let metadata = fs_err::symlink_metadata(disk.scratch().join(&id))?;
                records.push(Record::orphan(id.clone(), metadata.uid(), metadata.gid(), mount));
            }
            Parsed::Foreign(error) => {
                tracing::warn!(error = stored::foreign(&path, &error).message, "a record is ignored")
            }
        }
        ids.insert(std::ffi::OsString::from(id));
    }
    for entry in fs_err::read_dir(disk.containers())?.flatten().filter(|entry| !ids.contains(&entry.file_name())) {
        let _ = std::fs::remove_file(entry.path());
    }
    Ok(records)
}
