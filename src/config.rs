//! A node's settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize, Serializer};
use strum::VariantArray;

use crate::error::{Fault, Result};
use crate::prefetch::Prefetcher;
use crate::source::Policy;
use crate::text;

/// With less, one large write that has to wait would be refused.
const MIN_SCRATCH_MEMORY: ByteSize = ByteSize::mib(2);
const DEFAULT_MEMORY_BUDGET: ByteSize = ByteSize::gib(1);
/// With less, the parts of the budget would have no room for a few users at once.
const MIN_MEMORY_BUDGET: ByteSize = ByteSize::mib(256);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cache_dirs: Vec<PathBuf>,
    #[serde(serialize_with = "exactly")]
    pub target_size: ByteSize,
    pub max_resources: usize,
    /// The free-space floor of each cache disk; by default the smaller of 1 GiB and 5% of the disk.
    #[serde(serialize_with = "exactly_if_set")]
    pub min_free: Option<ByteSize>,
    /// For the node's processes and all their fetching and unpacking. Only one that is set can refuse an archive.
    #[serde(serialize_with = "exactly_if_set")]
    pub memory_budget: Option<ByteSize>,
    /// For what the supervisor keeps of the files in working directories.
    #[serde(serialize_with = "exactly")]
    pub scratch_memory: ByteSize,
    /// How long a source may stay silent.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// How long a running task waits for a source that keeps failing.
    #[serde(with = "humantime_serde")]
    pub retry_for: Duration,
    #[serde(with = "humantime_serde")]
    pub clean_interval: Duration,
    /// How often all cached bytes are compared with their checksums. Zero means never.
    #[serde(with = "humantime_serde")]
    pub scrub_interval: Duration,
    /// How long a finished container stays, with its resources, for inspection.
    #[serde(with = "humantime_serde")]
    pub debug_delay: Duration,
    /// How long a personal node stays without containers or requests.
    #[serde(with = "humantime_serde")]
    pub idle_exit: Duration,
    /// Reads public sources. By default `sidefs`, or `nobody` where that user does not exist.
    pub fetch_user: Option<String>,
    /// May act for other users with `--user`.
    pub service_users: Vec<String>,
    /// Only these may be fetched. Absent: everything.
    pub allowed_prefixes: Option<Vec<url::Url>>,
    /// The node reads these with its own credentials, for everyone.
    pub public_prefixes: Vec<url::Url>,
    /// In bytes a second, for all remote sources together.
    #[serde(serialize_with = "exactly_if_set")]
    pub max_bandwidth: Option<ByteSize>,
    /// Requests to remote sources that may be open at once.
    pub max_connections: Option<std::num::NonZeroUsize>,
    /// The prefetchers that are switched on.
    pub prefetchers: Vec<Prefetcher>,
    /// Where to serve Prometheus metrics. Absent: they are off the network.
    pub metrics_address: Option<std::net::SocketAddr>,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
    /// Whether a cloud's metadata service may be asked for credentials. Absent: only by a node that serves one user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_credentials: Option<bool>,
    /// It is no setting: the server notes here that the node serves only its owner.
    #[serde(skip)]
    pub is_personal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

/// A size would otherwise travel between processes as rounded text.
fn exactly<S: Serializer>(size: &ByteSize, serializer: S) -> Result<S::Ok, S::Error> {
    size.0.serialize(serializer)
}

fn exactly_if_set<S: Serializer>(size: &Option<ByteSize>, serializer: S) -> Result<S::Ok, S::Error> {
    size.map(|size| size.0).serialize(serializer)
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cache_dirs: Vec::new(),
            target_size: ByteSize::gib(10),
            max_resources: 100_000,
            min_free: None,
            memory_budget: None,
            scratch_memory: ByteSize::gib(1),
            timeout: Duration::from_secs(20),
            retry_for: Duration::from_secs(180),
            clean_interval: Duration::from_secs(10),
            scrub_interval: Duration::from_hours(7 * 24),
            debug_delay: Duration::ZERO,
            idle_exit: Duration::from_secs(60),
            fetch_user: None,
            service_users: Vec::new(),
            allowed_prefixes: None,
            public_prefixes: Vec::new(),
            max_bandwidth: None,
            max_connections: None,
            prefetchers: Prefetcher::VARIANTS.to_vec(),
            metrics_address: None,
            log_format: LogFormat::Text,
            log_level: LogLevel::Info,
            instance_credentials: None,
            is_personal: false,
        }
    }
}

impl Config {
    pub fn policy(&self) -> Policy {
        Policy {
            allowed_prefixes: self.allowed_prefixes.clone(),
            // The only user of a node could ask for the machine's role without it.
            instance_credentials: self.instance_credentials.unwrap_or(self.is_personal),
            expects_role: self.instance_credentials == Some(true),
            is_confined: false,
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_budget.unwrap_or(DEFAULT_MEMORY_BUDGET).0
    }

    /// Relative cache directories are taken from the file's own directory.
    pub fn load(path: &Path) -> Result<Self> {
        let invalid = |reason: String| Fault::other(format!("Invalid config `{}`: {reason}", path.display()));
        let content = text::read_file(path)?;
        let mut config: Self = toml::from_str(&content).map_err(|error| {
            let before = error.span().and_then(|span| content.get(..span.start)).unwrap_or_default();
            invalid(format!("line {}: {}", before.matches('\n').count() + 1, error.message()))
        })?;
        for (key, value) in [("timeout", config.timeout), ("clean_interval", config.clean_interval)] {
            if value.is_zero() {
                return Err(invalid(format!("`{key}` must be longer than zero")));
            }
        }
        if config.max_bandwidth.is_some_and(|rate| rate.0 == 0) {
            return Err(invalid("`max_bandwidth` must be more than zero".to_owned()));
        }
        if config.memory_bytes() < MIN_MEMORY_BUDGET.0 {
            return Err(invalid(format!("`memory_budget` must be at least {MIN_MEMORY_BUDGET}")));
        }
        if config.scratch_memory < MIN_SCRATCH_MEMORY {
            return Err(invalid(format!("`scratch_memory` must be at least {MIN_SCRATCH_MEMORY}")));
        }
        // Under the first a symlink, and under the second a user's own server, would get the node's credentials.
        if let Some(prefix) =
            config.public_prefixes.iter().find(|url| url.scheme() == "file" || url.host_str().is_none_or(str::is_empty))
        {
            return Err(invalid(format!("`{prefix}` in `public_prefixes` must name a remote host or bucket")));
        }
        for directory in &mut config.cache_dirs {
            *directory = std::path::absolute(path.with_file_name("").join(&directory))?;
        }
        Ok(config)
    }
}
