//! A node's processes.
//!
//! The *supervisor* owns what must outlive a crash: the mounts, the locks, the control socket and the working
//! directories. The *server* does everything else, and is started again if it dies.
//!
//! `launch` starts a supervisor in the background, and `personal` decides where one is started on demand. `mounts` is
//! the directory that it serves, and `caches` are those that it uses. `succession` starts one server after another and hands each the same descriptors over
//! the `link`, for as long as `restarts` allows. `reload` replaces a running server with another binary or config.

mod caches;
mod launch;
mod link;
mod local_disk;
mod mounts;
pub mod personal;
pub mod reload;
mod restarts;
pub mod server;
mod succession;
pub mod supervisor;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use launch::{launch, serve_launched};
pub use local_disk::Medium;
pub use mounts::{clear_dead, read_ahead_setting};

use crate::config::{Config, LogFormat, LogLevel};
use crate::error::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub directory: PathBuf,
    /// What the file and the options below gave when they were last read.
    pub config: Config,
    pub config_file: Option<PathBuf>,
    pub target_size: Option<u64>,
    /// As the file had them at the start, whatever the options made of them.
    pub cache_dirs_in_file: Vec<PathBuf>,
    /// Left out of `config` because they could not be used.
    pub unusable_dirs: Vec<PathBuf>,
    /// Started on demand: it serves only its owner, and leaves when idle.
    pub personal: bool,
    /// Its seat in each cache directory. There are none if it has the directories to itself.
    #[serde(default)]
    pub seats: Vec<u64>,
}

impl Settings {
    /// `cache_dirs` and `target_size` override the file. Without any, `default_cache_dir` is asked.
    pub fn new(
        directory: &Path,
        config_file: Option<&Path>,
        cache_dirs: &[PathBuf],
        target_size: Option<u64>,
        default_cache_dir: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<Self> {
        let mut config = config_file.map_or_else(|| Ok(Config::default()), Config::load)?;
        let cache_dirs_in_file = config.cache_dirs.clone();
        if !cache_dirs.is_empty() {
            config.cache_dirs = cache_dirs.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
        } else if config.cache_dirs.is_empty() {
            config.cache_dirs.push(default_cache_dir()?);
        }
        config.target_size = target_size.map_or(config.target_size, bytesize::ByteSize);
        let (directory, config_file) =
            (std::path::absolute(directory)?, config_file.map(std::path::absolute).transpose()?);
        Ok(Self {
            directory,
            config,
            config_file,
            target_size,
            cache_dirs_in_file,
            unusable_dirs: Vec::new(),
            personal: false,
            seats: Vec::new(),
        })
    }

    /// Whether it serves every user.
    pub fn is_shared(&self) -> bool {
        !self.personal && rustix::process::geteuid().is_root()
    }
}

/// Logs to standard error.
fn start_logging(config: &Config) {
    use tracing_subscriber::{filter::Targets, prelude::*};
    let level = match config.log_level {
        LogLevel::Error => tracing::Level::ERROR,
        LogLevel::Warn => tracing::Level::WARN,
        LogLevel::Info => tracing::Level::INFO,
        LogLevel::Debug => tracing::Level::DEBUG,
    };
    let targets = Targets::new().with_target("sidefs", level).with_default(tracing::Level::ERROR);
    let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false);
    let output = if config.log_format == LogFormat::Json { output.json().boxed() } else { output.boxed() };
    let _ = tracing_subscriber::registry().with(output).with(targets).try_init();
}

/// The signals that ask a node to stop.
fn stop_signals() -> nix::sys::signal::SigSet {
    use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
    [SIGHUP, SIGINT, SIGTERM].into_iter().collect()
}
