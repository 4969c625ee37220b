//! A node's processes.
//!
//! The *supervisor* owns what must outlive a crash: the mounts, the locks, the control socket and the working
//! directories. The *server* does everything else, and is started again if it dies.

mod launch;
mod link;
mod mounts;
pub mod personal;
pub mod server;
pub mod supervisor;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use launch::{launch, serve_launched};
pub use mounts::clear_dead;

use crate::config::Config;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub directory: PathBuf,
    pub config: Config,
    /// Started on demand: it serves only its owner, and leaves when idle.
    pub personal: bool,
}

impl Settings {
    /// Whether it serves every user.
    pub fn is_shared(&self) -> bool {
        !self.personal && rustix::process::geteuid().is_root()
    }
}

/// Logs to standard error, at the level in `SIDEFS_LOG`.
fn start_logging() {
    use tracing_subscriber::{filter::Targets, prelude::*};
    let level = std::env::var("SIDEFS_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(tracing::Level::INFO);
    let targets = Targets::new().with_target("sidefs", level).with_default(tracing::Level::ERROR);
    let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false);
    let _ = tracing_subscriber::registry().with(output).with(targets).try_init();
}

/// The signals that ask a node to stop.
fn stop_signals() -> nix::sys::signal::SigSet {
    use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
    [SIGHUP, SIGINT, SIGTERM].into_iter().collect()
}
