//! What identifies one version of a source, and what a job may demand of it.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Cause, Fault, Result};

const STATED_SHA256: &str = ", stated sha256 ";

/// Everything that a source tells of its identity.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Version {
    pub size: Option<u64>,
    pub mtime: Option<Timestamp>,
    /// The source drops fractions of a second.
    pub whole_seconds: bool,
    pub etag: Option<String>,
    /// Identity that only this node can compare: inode and ctime, or a digest of a directory's listing.
    pub stamp: Option<String>,
    /// It depends on when the source was asked, so it is no part of the identity.
    #[serde(default, skip_serializing_if = "Doubt::is_none")]
    pub doubt: Doubt,
}

/// Which of a web file's validators may be noise, because its time was the present when it was pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Doubt {
    #[default]
    None,
    /// A strong ETag was stated twice, and stands in for the time.
    Time,
    All,
}

impl Doubt {
    fn is_none(&self) -> bool {
        *self == Self::None
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        let Self { size, mtime, whole_seconds, etag, stamp, doubt: _ } = self;
        (size, mtime, whole_seconds, etag, stamp)
            == (&other.size, &other.mtime, &other.whole_seconds, &other.etag, &other.stamp)
    }
}

/// The version that a job was submitted with. Whatever is absent is not checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pin {
    pub mtime_ms: Option<i64>,
    pub size: Option<u64>,
    pub etag: Option<String>,
    pub sha256: Option<String>,
}

impl Version {
    /// Adds the SHA-256 that the source states for this file, which is checked once all of the file has arrived.
    pub fn stating_sha256(mut self, sha256: &str) -> Self {
        self.stamp.get_or_insert_default().extend([STATED_SHA256, sha256]);
        self
    }

    pub fn stated_sha256(&self) -> Option<&str> {
        Some(self.stamp.as_ref()?.rsplit_once(STATED_SHA256)?.1).filter(|sha256| super::is_digest(sha256))
    }

    pub fn mtime_ms(&self) -> Option<i64> {
        self.mtime.map(|mtime| mtime.as_nanosecond().div_euclid(1_000_000) as i64)
    }

    /// Whether anything but the size tells it from another version.
    pub fn has_validator(&self) -> bool {
        self.mtime.is_some() || self.etag.is_some()
    }

    /// Fails unless `actual` is this version. A response may leave out some of what the first one told.
    pub fn check_same(&self, actual: &Self) -> Result<()> {
        let same = agree(self.size, actual.size)
            && agree(self.mtime, actual.mtime)
            && agree(self.etag.as_deref().map(bare_etag), actual.etag.as_deref().map(bare_etag))
            && self.stamp == actual.stamp;
        if same { Ok(()) } else { Err(changed(self, actual)) }
    }

    /// As [`Self::check_same`], but it also fails if `actual` states too little to prove the version.
    pub fn check_proven(&self, actual: &Self) -> Result<()> {
        let lost = self.etag.is_some() && actual.etag.is_none() || self.mtime.is_some() && actual.mtime.is_none();
        if lost { Err(changed(self, actual)) } else { self.check_same(actual) }
    }

    pub fn check_pin(&self, pin: &Pin) -> Result<()> {
        let precision = if self.whole_seconds { 1000 } else { 1 };
        let rounded = |milliseconds: i64| milliseconds.div_euclid(precision);
        let mtime_ms = pin.mtime_ms.filter(|_| self.doubt != Doubt::Time || pin.etag.is_none());
        let same = agree(pin.size, self.size)
            && mtime_ms.is_none_or(|pinned| Some(rounded(pinned)) == self.mtime_ms().map(rounded))
            && pin.etag.as_deref().is_none_or(|pinned| Some(bare_etag(pinned)) == self.etag.as_deref().map(bare_etag));
        if same { Ok(()) } else { Err(changed(pin, self)) }
    }
}

pub fn check_digest(expected: &str, actual: &str) -> Result<()> {
    if expected == actual {
        Ok(())
    } else {
        Err(Cause::Damaged.fault(format!("expected sha256 {expected}, found {actual}")))
    }
}

impl Pin {
    /// Whether the pin tells versions apart without asking the source.
    pub fn names_a_version(&self) -> bool {
        self.mtime_ms.is_some() || self.etag.is_some()
    }
}

fn agree<T: PartialEq>(left: Option<T>, right: Option<T>) -> bool {
    left.zip(right).is_none_or(|(left, right)| left == right)
}

fn bare_etag(etag: &str) -> &str {
    etag.trim_start_matches("W/").trim_matches('"')
}

fn changed(expected: &impl fmt::Display, actual: &Version) -> Fault {
    Cause::Changed
        .fault(format!("the source changed: expected {expected}, found {actual}"))
        .hint("Declare the resource again to use the new version")
}

fn describe(formatter: &mut fmt::Formatter<'_>, pin: &Pin, stamp: Option<&str>) -> fmt::Result {
    let mtime = pin.mtime_ms.map(|milliseconds| match Timestamp::from_millisecond(milliseconds) {
        Ok(time) => format!("mtime {milliseconds} ({time})"),
        Err(_) => format!("mtime {milliseconds}"),
    });
    let size = pin.size.map(|size| format!("size {size}"));
    let etag = pin.etag.as_ref().map(|etag| format!("ETag {etag}"));
    let parts: Vec<String> = [mtime, size, etag, stamp.map(str::to_owned)].into_iter().flatten().collect();
    write!(formatter, "[{}]", parts.join(", "))
}

impl fmt::Display for Pin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe(formatter, self, None)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pin = Pin { mtime_ms: self.mtime_ms(), size: self.size, etag: self.etag.clone(), sha256: None };
        describe(formatter, &pin, self.stamp.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_compared_at_the_precision_of_the_source() {
        let mut version = Version { mtime: Timestamp::from_second(1_700_000_000).ok(), ..Version::default() };
        let pin = |mtime_ms| Pin { mtime_ms: Some(mtime_ms), ..Pin::default() };
        assert!(version.check_pin(&pin(1_700_000_000_250)).is_err());
        version.whole_seconds = true;
        assert!(version.check_pin(&pin(1_700_000_000_250)).is_ok());
        let message = version.check_pin(&pin(1_700_000_001_000)).unwrap_err().message;
        assert!(message.contains("1700000001000") && message.contains("1700000000000"), "{message}");
    }
}
