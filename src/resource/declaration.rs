//! One line of a job's description, and the words it is made of.

use std::fmt;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Filter, Pin, Uri, Version, is_web, name, source_name};
use crate::error::{Fault, Result};
use crate::text;

pub const INDEX_SUFFIX: &str = ".sidefs";
/// Leaving files out of a directory of up to this size would save next to nothing, so by default it is finished whole.
const SMALL_DIRECTORY: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[default]
    #[serde(alias = "FILE")]
    File,
    #[serde(alias = "ARCHIVE")]
    Archive,
    /// A jar of which the matching members are unpacked, beside the jar itself.
    #[serde(alias = "PATTERN")]
    Pattern,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Visibility {
    /// Shared by every user; the source must be open to everyone
    #[serde(alias = "PUBLIC")]
    Public,
    /// Shared by one user's containers
    #[serde(alias = "PRIVATE")]
    Private,
    /// Shared by one application, and deleted when it finishes
    #[serde(alias = "APPLICATION")]
    Application,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FetchMode {
    /// Start on first use, then fetch the rest in the background
    #[default]
    Lazy,
    /// Like lazy, but of a directory finish only the files that a task has begun to read
    Opened,
    /// Fetch only what is read
    Demand,
    /// Start when the container is created
    Background,
    /// Finish before the task starts
    Eager,
}

/// Who shares a resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Namespace {
    Public,
    Private { uid: u32, user: String },
    Application { uid: u32, user: String, app: String },
}

impl Namespace {
    pub fn visibility(&self) -> Visibility {
        match self {
            Self::Public => Visibility::Public,
            Self::Private { .. } => Visibility::Private,
            Self::Application { .. } => Visibility::Application,
        }
    }

    pub fn owner(&self) -> Option<u32> {
        match self {
            Self::Public => None,
            Self::Private { uid, .. } | Self::Application { uid, .. } => Some(*uid),
        }
    }

    /// Where it is under `files/` and `archives/`.
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Public => "public".into(),
            Self::Private { user, .. } => Path::new("users").join(user),
            Self::Application { user, app, .. } => Path::new("apps").join(user).join(app),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Declaration {
    pub uri: Uri,
    pub name: Option<String>,
    pub kind: Kind,
    /// If this is absent, the resource is public where that can be proved, and otherwise private.
    pub visibility: Option<Visibility>,
    pub fetch: FetchMode,
    pub pin: Pin,
    pub pattern: Option<String>,
    pub classpath: bool,
    /// The pin was written by Hadoop.
    pub from_hadoop: bool,
    /// Nobody chose `fetch`, so the node does. A client of 0.1.0 never leaves that to the node.
    #[serde(default)]
    pub has_default_fetch: bool,
    /// It has no effect unless the source is a directory.
    #[serde(default, skip_serializing_if = "Filter::is_empty")]
    pub filter: Filter,
}

impl Declaration {
    pub fn parse(item: &str, kind: Kind, base: &Path) -> Result<Self> {
        let (uri, name) = Uri::parse(item, base)?;
        Ok(Self { name, ..Self::new(uri, kind) })
    }

    pub fn new(uri: Uri, kind: Kind) -> Self {
        let (name, visibility, fetch, pin, pattern, classpath, from_hadoop, filter) = Default::default();
        Self {
            uri,
            name,
            kind,
            visibility,
            fetch,
            pin,
            pattern,
            classpath,
            from_hadoop,
            has_default_fetch: true,
            filter,
        }
    }

    /// Changes nothing if no mode is stated.
    pub fn state_fetch(&mut self, stated: Option<FetchMode>) {
        if let Some(fetch) = stated {
            (self.fetch, self.has_default_fetch) = (fetch, false);
        }
    }

    /// How it is fetched. `divisible_bytes` is its size if it is a directory whose files can be served one by one.
    pub fn fetch_mode(&self, divisible_bytes: Option<u64>) -> FetchMode {
        match (self.fetch, divisible_bytes) {
            (FetchMode::Opened, None) => FetchMode::Lazy,
            (FetchMode::Lazy, Some(bytes)) if self.has_default_fetch && bytes > SMALL_DIRECTORY => FetchMode::Opened,
            (fetch, _) => fetch,
        }
    }

    /// Fails unless a file's `version` is the pinned one. A web server's replicas differ in their times and ETags, so a
    /// digest overrules both there.
    pub fn check_file(&self, version: &Version) -> Result<()> {
        if self.pin.sha256.is_some() && is_web(&self.uri.url) {
            return version.check_pin(&Pin { size: self.pin.size, ..Pin::default() });
        }
        version.check_pin(&self.pin)
    }

    pub fn names_an_index(&self) -> bool {
        self.kind == Kind::Archive && source_name(&self.uri.url).is_some_and(|name| name.ends_with(INDEX_SUFFIX))
    }

    pub fn entry_name(&self) -> Result<String> {
        let Some(name) = self.name.clone().or_else(|| source_name(&self.uri.url)) else {
            return Err(Fault::other(format!("`{}` does not end in a file name", self.uri))
                .hint("Give it a name by adding `#name`"));
        };
        let name = name::tidy_entry(&name);
        name::check_entry(name)?;
        Ok(name.to_owned())
    }

    /// Takes in a second declaration of the entry `name`. Only a repeat of the same source is harmless.
    pub fn merge(&mut self, other: Self, name: &str) -> Result<()> {
        fn either<T: PartialEq>(first: Option<T>, second: Option<T>, differ: &mut bool) -> Option<T> {
            *differ |= first.is_some() && second.is_some() && first != second;
            first.or(second)
        }
        let clash = |what: String| {
            Err(Fault::other(format!("The name `{name}` is {what}")).hint("Give one of them another name with `#name`"))
        };
        if self.uri.url != other.uri.url {
            return clash(format!("given to both `{}` and `{}`", self.uri, other.uri));
        }
        if (self.kind, &self.pattern) != (other.kind, &other.pattern) {
            return clash(format!("given to `{}` both as type `{}` and as type `{}`", self.uri, self.kind, other.kind));
        }
        if self.filter != other.filter {
            return clash(format!("given to `{}` twice, with different `include` or `exclude` globs", self.uri));
        }
        let (mut differ, Pin { mtime_ms, size, etag, sha256 }) = (false, std::mem::take(&mut self.pin));
        self.pin = Pin {
            mtime_ms: either(mtime_ms, other.pin.mtime_ms, &mut differ),
            size: either(size, other.pin.size, &mut differ),
            etag: either(etag, other.pin.etag, &mut differ),
            sha256: either(sha256, other.pin.sha256, &mut differ),
        };
        self.visibility = either(self.visibility, other.visibility, &mut differ);
        if differ {
            return clash(format!("given to `{}` twice, with different versions or visibilities", self.uri));
        }
        self.classpath |= other.classpath;
        self.uri.bare |= other.uri.bare;
        Ok(())
    }

    /// Checks all that can be checked without the source.
    pub fn check(&self) -> Result<()> {
        let invalid = |problem: &dyn fmt::Display| Err(Fault::other(format!("`{}` {problem}", self.uri)));
        if let Some((name, _)) = self.name.as_ref().zip(self.uri.wildcard()) {
            return invalid(&format_args!("is a wildcard, so it cannot be given the one name `{name}`"));
        }
        if !self.pin.sha256.as_deref().is_none_or(super::is_digest) {
            return invalid(&"has a `sha256` that is not 64 hexadecimal digits");
        }
        if let Some(pattern) = &self.pattern {
            if self.kind != Kind::Pattern {
                return invalid(&"has a `pattern`, but its `type` is not `pattern`");
            }
            if let Err(error) = regex_lite::Regex::new(pattern) {
                return invalid(&format_args!("has an invalid `pattern`: {error}"));
            }
        }
        self.filter.check()?;
        self.entry_name().map(drop)
    }
}

/// Hadoop's limits on what one job may ship.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub count: Option<u64>,
    pub total_bytes: Option<u64>,
    pub single_bytes: Option<u64>,
}

impl Limits {
    pub fn is_unlimited(&self) -> bool {
        self.count.or(self.total_bytes).or(self.single_bytes).is_none()
    }

    /// `files` has each file's entry name and packed size; a directory appears once for each file in it.
    pub fn check(&self, files: &[(&str, u64)]) -> Result<()> {
        let over = |what: String, limit: String, property: &str| {
            Err(Fault::other(format!("{what}, over the limit of {limit} in `mapreduce.job.cache.limit.{property}`")))
        };
        if let Some(limit) = self.count.filter(|limit| files.len() as u64 > *limit) {
            return over(format!("The job has {} resources", files.len()), limit.to_string(), "max-resources");
        }
        if let Some(limit) = self.single_bytes
            && let Some((name, size)) = files.iter().find(|(_, size)| *size > limit)
        {
            return over(format!("`{name}` has {size} bytes"), text::size(limit), "max-single-resource-mb");
        }
        let total = files.iter().fold(0u64, |total, (_, size)| total.saturating_add(*size));
        match self.total_bytes.filter(|limit| total > *limit) {
            Some(limit) => over(format!("The job has {total} bytes in all"), text::size(limit), "max-resources-mb"),
            None => Ok(()),
        }
    }
}
