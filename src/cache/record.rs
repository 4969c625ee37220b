//! What is stored about a resource. Its files share its id: `.json` is this record, and the rest is content.

use std::collections::HashMap;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use url::Url;

use super::Disk;
use super::seat::Subject;
use crate::archive::index::Header;
use crate::error::{Fault, Result};
use crate::resource::{Kind, Namespace, Version, source_name};
use crate::stored::{self, Parsed};

/// Each of these has a log beside it. A plain file has only the first.
pub const CONTENT: [&str; 4] = ["raw", "index", "pack", "table"];
/// Content and listings count towards the target size. Records and logs are bounded by the number of resources instead.
const COUNTED: [&str; 5] = ["raw", "index", "pack", "table", "list"];
/// Marks a resource that no new container gets. Each line is the place of a file that has failed its stated digest.
pub(super) const WRONG: &str = "wrong";
/// The first release also wrote `failures`.
const DESCRIPTIONS: [&str; 8] =
    ["json", "failures", "users", "list", "raw.served", "index.served", "table.strikes", WRONG];
const MIN_RECORDS_PER_THREAD: usize = 1024;

/// Never changes. The file's modification time is the resource's last release.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Unguessable, since it is all that guards the name of a public resource.
    pub id: String,
    pub serial: u64,
    /// Equal for requests that may share this resource.
    pub key: String,
    pub namespace: Namespace,
    /// The user and group who first asked for it.
    pub uid: u32,
    pub gid: u32,
    pub url: Url,
    /// Where the requester's settings said that the URL leads.
    pub location: String,
    /// Read with the node's own credentials.
    pub trusted: bool,
    pub kind: Kind,
    pub pattern: Option<String>,
    pub sha256: Option<String>,
    pub version: Version,
    pub size: u64,
    pub ranges: bool,
    pub validated: bool,
    pub directory: bool,
    /// Why the node's own user could not read it, where the requester saw nothing private about it.
    pub unproven_because: Option<String>,
    pub created: Timestamp,
    /// Present if the source is an index.
    pub archive: Option<Box<IndexedArchive>>,
    /// Its file name, if it was found by its digest in a copy with another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed: Option<String>,
}

/// The archive that an index describes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct IndexedArchive {
    pub header: Header,
    pub url: Url,
    pub version: Version,
    pub ranges: bool,
    pub validated: bool,
}

pub struct Stored {
    pub record: Record,
    pub released_ms: i64,
    pub bytes: u64,
}

impl Record {
    /// Whether it is served as a tree, under `archives/`.
    pub fn is_tree(&self) -> bool {
        self.directory || self.kind != Kind::File
    }

    /// Its size, if it is a directory whose files can be served before all of them have arrived.
    pub fn divisible_bytes(&self) -> Option<u64> {
        (self.directory && self.validated && self.sha256.is_none()).then_some(self.size)
    }

    /// All that there is to fetch.
    pub fn total_size(&self) -> u64 {
        self.size.saturating_add(self.archive.as_ref().map_or(0, |archive| archive.header.archive_size))
    }

    pub fn name(&self) -> String {
        self.renamed.clone().unwrap_or_else(|| Self::name_of(&self.url))
    }

    pub(super) fn name_of(url: &Url) -> String {
        source_name(url).unwrap_or_else(|| "data".to_owned())
    }

    /// Relative to the node's mount directory.
    pub fn path(&self) -> std::path::PathBuf {
        let area = std::path::Path::new(if self.is_tree() { "archives" } else { "files" });
        area.join(self.namespace.path()).join(&self.id).join(self.name())
    }

    pub(super) fn write(&self, disk: &Disk) -> Result<()> {
        Ok(fs_err::write(disk.resource_file(&self.id, "json"), serde_json::to_vec(self).map_err(Fault::other)?)?)
    }
}

pub(super) fn write_torn(disk: &Disk, id: &str) -> Result<()> {
    Ok(fs_err::write(disk.resource_file(id, "json"), "{")?)
}

/// Also deletes the files of whatever has no record or a torn one, which a crash can leave. Those without
/// any wait for a server that starts with no other node running. A record that is whole but not understood may be
/// another version's, so it is left alone with its content.
pub fn load_all(disk: &Disk) -> Result<Vec<Stored>> {
    let mut bytes_by_id: HashMap<String, u64> = HashMap::new();
    for entry in fs_err::read_dir(disk.resources())? {
        let entry = entry?;
        let name = entry.file_name();
        let Some((id, extension)) = name.to_str().and_then(|name| name.split_once('.')) else { continue };
        // Another node may delete a file at any time.
        let bytes = if COUNTED.contains(&extension) { entry.metadata().map_or(0, |it| block_bytes(&it)) } else { 0 };
        *bytes_by_id.entry(id.to_owned()).or_default() += bytes;
    }
    let found = Vec::from_iter(bytes_by_id);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let load_part = |part: &[(String, u64)]| -> Result<Vec<Stored>> {
        part.iter().filter_map(|(id, bytes)| load(disk, id, *bytes).transpose()).collect()
    };
    std::thread::scope(|scope| {
        let parts = found.chunks(found.len().div_ceil(threads).max(MIN_RECORDS_PER_THREAD));
        let loaders: Vec<_> = parts.map(|part| scope.spawn(move || load_part(part))).collect();
        let mut all = Vec::with_capacity(found.len());
        for loader in loaders {
            all.extend(loader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(all)
    })
}

/// Returns `None` if the resource has no record that this build can use.
pub(super) fn load(disk: &Disk, id: &str, bytes: u64) -> Result<Option<Stored>> {
    let (path, mut json) = (disk.resource_file(id, "json"), Vec::new());
    let released_ms = match fs_err::File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        opened => {
            let file = opened?;
            let metadata = file.metadata()?;
            // With the length known, one read is enough.
            json.try_reserve_exact(metadata.len() as usize).map_err(Fault::other)?;
            file.take(metadata.len()).read_to_end(&mut json)?;
            metadata.mtime() * 1000 + metadata.mtime_nsec() / 1_000_000
        }
    };
    match stored::parse::<Record>(&json) {
        Parsed::Whole(record) if record.id == id => return Ok(Some(Stored { record, released_ms, bytes })),
        // Another node may hold a resource whose record something has deleted, and will write that again.
        Parsed::Torn if json.is_empty() && disk.has_running_peers() => {}
        // Another node may have finished the record since it was read.
        Parsed::Whole(_) | Parsed::Torn => {
            if let Some(_seized) =
                disk.seize(Subject::Draft(id)).filter(|_| stored::read(&path).is_ok_and(|now| now == json))
            {
                remove_files(disk, id);
            }
        }
        Parsed::Foreign(error) => tracing::warn!(error = stored::foreign(&path, &error).message, "a record is ignored"),
    }
    Ok(None)
}

/// Fails if this build does not understand some record on the disk. It changes nothing.
pub fn check_formats(disk: &Disk) -> Result<()> {
    for entry in fs_err::read_dir(disk.resources())? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json")
            && let Parsed::Foreign(error) = stored::parse::<Record>(&stored::read(&path)?)
        {
            return Err(stored::foreign(&path, &error));
        }
    }
    Ok(())
}

fn block_bytes(metadata: &std::fs::Metadata) -> u64 {
    metadata.blocks() * 512
}

/// Stores that the resource has just been released, which only the next server's order of eviction depends on.
pub fn note_release(disk: &Disk, id: &str) {
    let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let times = rustix::fs::Timestamps { last_access: now, last_modification: now };
    let _ =
        rustix::fs::utimensat(rustix::fs::CWD, disk.resource_file(id, "json"), &times, rustix::fs::AtFlags::empty());
}

pub fn measure(disk: &Disk, id: &str, is_tree: bool) -> u64 {
    let bytes = |extension| Some(block_bytes(&disk.resource_file(id, extension).metadata().ok()?));
    COUNTED.into_iter().take(if is_tree { usize::MAX } else { 1 }).filter_map(bytes).sum()
}

/// Those of all the files that a resource may have, the record's first.
pub(super) fn extensions() -> impl Iterator<Item = String> {
    let content = CONTENT.into_iter().flat_map(|extension| [format!("{extension}.log"), extension.to_owned()]);
    DESCRIPTIONS.map(str::to_owned).into_iter().chain(content)
}

pub fn remove_files(disk: &Disk, id: &str) {
    for extension in extensions() {
        let _ = std::fs::remove_file(disk.resource_file(id, &extension));
    }
}
