//! What a source is read with, beside the process's own user and environment.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::error::{Cause, Result};
use crate::resource::hadoop::Properties;
use crate::resource::{is_under, redacted};

/// What the node allows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    /// Absent: everything.
    pub allowed_prefixes: Option<Vec<Url>>,
    /// Whether a cloud's metadata service may be asked for credentials.
    pub instance_credentials: bool,
    /// The config itself allows that, which shows that the machine has such a service.
    pub expects_role: bool,
    /// The requester has another root directory or network than the node, which a program of theirs would escape.
    pub is_confined: bool,
}

impl Policy {
    /// Call it for each redirect too.
    pub fn check(&self, url: &Url) -> Result<()> {
        if self.allowed_prefixes.as_ref().is_none_or(|prefixes| prefixes.iter().any(|prefix| is_under(url, prefix))) {
            return Ok(());
        }
        Err(Cause::Refused
            .fault(format!("`{}` is not under any of the node's `allowed_prefixes`", redacted(url)))
            .hint("Ask the node's administrator to allow it"))
    }
}

#[derive(Clone)]
pub struct Settings {
    /// The job's own `fs.*`, `dfs.*`, `hadoop.*` and `ipc.*` properties.
    pub properties: BTreeMap<String, String>,
    pub policy: Policy,
    /// The name of the user for whom sources are read.
    pub user: String,
    /// This is the node's user for public sources, who must present no credentials.
    pub anonymous: bool,
    /// How long a source may stay silent.
    pub timeout: Duration,
    /// How long a command tries an upload again. It is zero in a worker, whose jobs the server retries.
    pub retry_for: Duration,
}

impl Settings {
    /// Hadoop's properties: the site files as they are now, and over them the job's own.
    pub fn hadoop(&self) -> Result<BTreeMap<String, String>> {
        let mut all = Properties::from_site_files()?.source_settings();
        all.extend(self.properties.clone());
        Ok(all)
    }
}
