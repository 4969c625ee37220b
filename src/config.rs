//! A node's settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize, Serializer};

use crate::error::{Fault, Result};
use crate::source::Policy;
use crate::text;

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
    /// How long a source may stay silent.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub clean_interval: Duration,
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
    /// Whether a cloud's metadata service may be asked for credentials.
    pub instance_credentials: bool,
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
            timeout: Duration::from_secs(20),
            clean_interval: Duration::from_secs(10),
            debug_delay: Duration::ZERO,
            idle_exit: Duration::from_secs(60),
            fetch_user: None,
            service_users: Vec::new(),
            allowed_prefixes: None,
            instance_credentials: false,
        }
    }
}

impl Config {
    pub fn policy(&self) -> Policy {
        Policy { allowed_prefixes: self.allowed_prefixes.clone(), instance_credentials: self.instance_credentials }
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
        for directory in &mut config.cache_dirs {
            *directory = std::path::absolute(path.with_file_name("").join(&directory))?;
        }
        Ok(config)
    }
}
