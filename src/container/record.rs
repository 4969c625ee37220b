//! What is stored about a container.
//!
//! Each change appends the whole record as a line, and the last whole line counts. That survives a crash without the
//! flush that file systems add to a rename over a file.

use std::collections::HashSet;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Process, workdir};
use crate::cache::Disk;
use crate::error::{Fault, Result};
use crate::resource::{FetchMode, Kind, Namespace, Uri};
use crate::worker::Identity;

const MAX_STALE_BYTES: u64 = 256 << 10;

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
    /// A `run` and then its task.
    pub watched: Vec<Process>,
    pub boot: String,
    pub mount: PathBuf,
    /// When it got its present entries.
    pub bound: Timestamp,
    pub finished: Option<Timestamp>,
    /// Its leftovers are not wanted.
    pub discard: bool,
}

impl Record {
    pub fn app_namespace(&self) -> Namespace {
        Namespace::Application { uid: self.identity.uid, user: self.user.clone(), app: self.app.clone() }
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

    /// For a working directory whose record was lost: it may hold a task's output.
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
        }
    }
}

/// One record for each working directory on the disk. Whatever else a crash left is removed.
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
        let lines = std::fs::read(disk.containers().join(&id)).unwrap_or_default();
        let stored = lines.rsplit(|byte| *byte == b'\n').find_map(|line| serde_json::from_slice(line).ok());
        records.push(match stored {
            Some(record) => record,
            None => {
                let metadata = fs_err::symlink_metadata(disk.scratch().join(&id))?;
                Record::orphan(id.clone(), metadata.uid(), metadata.gid(), mount)
            }
        });
        ids.insert(std::ffi::OsString::from(id));
    }
    for entry in fs_err::read_dir(disk.containers())?.flatten().filter(|entry| !ids.contains(&entry.file_name())) {
        let _ = std::fs::remove_file(entry.path());
    }
    Ok(records)
}
