//! An object's version, as a request for it and as a listing tell it.

use jiff::Timestamp;
use object_store::ObjectMeta;

use crate::error::Result;
use crate::resource::Version;

const LISTED: &str = ", as listed";
const VERSION_ID: &str = ", version id ";
const PREFIX: &str = "listing ";

pub fn of_object(location: &str, meta: &ObjectMeta) -> Version {
    // An object from before versioning was turned on has the id `null`.
    let id = meta.version.as_ref().filter(|id| *id != "null").map(|id| format!("{VERSION_ID}{id}"));
    Version {
        size: Some(meta.size),
        mtime: Timestamp::from_second(meta.last_modified.timestamp()).ok(),
        whole_seconds: true,
        etag: meta.e_tag.clone(),
        stamp: Some(format!("at {location}{}", id.unwrap_or_default())),
        ..Version::default()
    }
}

pub fn of_listed(location: &str, size: u64, mtime: Option<Timestamp>, etag: Option<String>) -> Version {
    let mtime = mtime.and_then(|mtime| Timestamp::from_second(mtime.as_second()).ok());
    Version {
        size: Some(size),
        mtime,
        whole_seconds: true,
        etag,
        stamp: Some(format!("at {location}{LISTED}")),
        ..Version::default()
    }
}

/// A prefix has no time of its own, so it takes that of its newest object.
pub fn of_prefix<'a>(location: &str, fingerprint: &str, files: impl Iterator<Item = &'a Version> + Clone) -> Version {
    Version {
        size: Some(files.clone().filter_map(|file| file.size).fold(0, u64::saturating_add)),
        mtime: files.filter_map(|file| file.mtime).max(),
        whole_seconds: true,
        etag: None,
        stamp: Some(format!("{PREFIX}{fingerprint} at {location}")),
        ..Version::default()
    }
}

pub fn is_of_prefix(version: &Version) -> bool {
    version.stamp.as_ref().is_some_and(|stamp| stamp.starts_with(PREFIX))
}

pub fn id(version: &Version) -> Option<&str> {
    Some(version.stamp.as_ref()?.split_once(VERSION_ID)?.1)
}

/// Whether no other bytes can have this version. A time in whole seconds and a size are not enough.
pub fn names_the_content(version: &Version) -> bool {
    version.etag.is_some() || id(version).is_some()
}

/// Fails unless the object that answered is the `expected` one.
pub fn check(expected: &Version, location: &str, meta: &ObjectMeta) -> Result<()> {
    let mut actual = of_object(location, meta);
    if expected.stamp.as_ref().is_some_and(|stamp| stamp.ends_with(LISTED)) {
        // A listing has no version ids, and a store may round its times otherwise than those of a header.
        let mtime = if expected.etag.is_some() { expected.mtime } else { actual.mtime };
        actual = of_listed(location, meta.size, mtime, actual.etag);
    }
    expected.check_proven(&actual)
}
