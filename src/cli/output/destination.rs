//! Where output goes: a directory on this machine, or a place in a store.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use super::inventory::Inventory;
use super::partial::Partial;
use super::remote::Store;
use super::{Fate, Terms, local};
use crate::cli::resources::own_settings;
use crate::control::Client;
use crate::error::{During, Fault, Result};
use crate::resource::Uri;
use crate::resource::hadoop::Properties;
use crate::tree::{Directory, Follow};

pub enum Destination {
    Directory(PathBuf),
    Store(Box<Store>),
}

impl Destination {
    /// Reads the value of `--output`. `properties` are the job's own Hadoop properties.
    pub fn parse(client: &Client, value: &OsStr, properties: &BTreeMap<String, String>) -> Result<Self> {
        if !Uri::has_scheme(&value.to_string_lossy()) {
            return Ok(Self::Directory(value.into()));
        }
        let parse = || {
            let text = value.to_str().ok_or_else(|| Fault::other("a URI must be UTF-8"))?;
            let (mut uri, None) = Uri::parse(text, Path::new("."))? else {
                return Err(Fault::other("the URI has a `#`").hint("Write a `#` in a name as `%23`"));
            };
            if uri.url.scheme() == "file" {
                let path = uri.local_path().filter(|_| uri.url.query().is_none());
                return path.map(Self::Directory).ok_or_else(|| Fault::other(format!("`{uri}` is not a local path")));
            }
            Properties::from_pairs(properties).qualify(&mut uri)?;
            Ok(Self::Store(Box::new(Store { settings: own_settings(client, properties)?, url: uri.url })))
        };
        parse().during(|| "In `--output`")
    }

    /// Checks that the destination could take files, without creating it. The process must have no other threads.
    pub fn check_writable(&self, follow: Follow) -> Result<()> {
        match self {
            // Permissions tell nothing of `/proc`, of a quota, or of what an NFS server thinks of root.
            Self::Directory(path) => Directory::nearest(path, follow)
                .and_then(|(nearest, _)| Partial::create(&nearest).map(drop))
                .map_err(Fault::from),
            Self::Store(store) => store.check_writable(),
        }
        .during(|| format!("Cannot write to `{self}`"))
    }

    /// Fails if it is in `workdir`, where each file could be taken for its own copy, and be deleted.
    pub fn check_outside(&self, workdir: &Path) -> Result<()> {
        let Self::Directory(path) = self else { return Ok(()) };
        let found = Directory::nearest(path, Follow::Any).ok().zip(Directory::open(workdir).ok());
        match found {
            Some(((nearest, _), workdir)) => local::check_outside(&nearest, &workdir),
            None => Ok(()),
        }
    }

    pub fn cannot_move(&self) -> String {
        format!("Cannot move the task's output to `{self}`")
    }

    /// Fails if any of `paths` under `source` has a name that is taken.
    pub(super) fn check_clashes(&self, source: &Directory, paths: &[OsString], terms: &Terms) -> Result<()> {
        match self {
            Self::Directory(path) => local::check_clashes(source, paths, path, terms),
            Self::Store(store) => store.check_clashes(&Inventory::take(source, paths)?),
        }
    }

    /// Returns, once all that arrived is durable, what became of each item.
    pub(super) fn put(&self, inventory: &Inventory, terms: &Terms) -> Result<Vec<Fate>> {
        match self {
            Self::Directory(path) => local::put(inventory, path, terms),
            Self::Store(store) => store.put(inventory, terms),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(formatter),
            Self::Store(store) => crate::resource::redacted(&store.url).fmt(formatter),
        }
    }
}
