//! Taking turns with the other nodes that write the same cache directory.
//!
//! Work that takes long, such as a request or an unpacking, is *claimed* by a lock. A node that is killed lets go of
//! its claims. One that is merely stopped does not, so a claimant keeps renewing the time of the file that it has
//! locked, and those who wait go on without it once that time stands still.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::task::JoinSet;

use super::DiskThreads;
use super::range_lock::{Lock, STOPPED_AFTER, byte_of, open_to_lock, pause_after};
use crate::error::Result;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// What a node needs to share cache files.
pub struct Peers {
    /// The file whose bytes are locked to stand for journals and for turns.
    pub locks: PathBuf,
    /// A directory that no other running node uses.
    pub own: PathBuf,
    pub threads: Arc<DiskThreads>,
}

impl Peers {
    /// Keeps the other nodes from changing the cache file at `path`, for as long as the result is open. This blocks.
    pub(super) fn lock(&self, path: &Path) -> Result<File> {
        let locks = open_to_lock(&self.locks)?;
        Lock::Exclusive.set(&locks, &byte_of(path.file_name().unwrap_or_default().as_encoded_bytes()))?;
        Ok(locks)
    }

    /// Waits until no running node has a turn called `name`, and takes it. A stopped one may come back and go on with
    /// its own, so a turn only saves work and must not be relied on for safety.
    pub async fn take_turn(&self, name: &str) -> Result<Claim> {
        let (mut patience, byte) = (Patience::default(), byte_of(format!("turn {name}")));
        loop {
            let (path, byte) = (self.locks.clone(), byte.clone());
            let attempt = move || {
                let locks = open_to_lock(&path)?;
                Ok((Lock::Exclusive.try_set(&locks, &byte)?, locks.metadata()?.modified()?, locks))
            };
            let (is_taken, heartbeat, locks) = self.threads.write(attempt).await?;
            if is_taken {
                return Ok(Claim::new(locks, self.locks.clone(), self.threads.clone()));
            } else if patience.is_spent_at(heartbeat) {
                return Ok(Claim::default());
            }
            patience.pause(heartbeat).await;
        }
    }
}

/// Shows the other nodes that some work is being done, until it is dropped. The default claims nothing.
#[derive(Default)]
pub struct Claim {
    _locked: Option<File>,
    _heartbeat: JoinSet<()>,
}

impl Claim {
    /// `locked` is the file at `path`.
    pub(super) fn new(locked: File, path: PathBuf, threads: Arc<DiskThreads>) -> Self {
        let mut heartbeat = JoinSet::new();
        heartbeat.spawn(async move {
            loop {
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                let path = path.clone();
                let _ = threads.write(move || Ok(File::open(path)?.set_modified(SystemTime::now())?)).await;
            }
        });
        Self { _locked: Some(locked), _heartbeat: heartbeat }
    }
}

/// One wait for another node's claim.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    waited: Duration,
    heartbeat: Option<SystemTime>,
    /// How long the claimant has shown no sign of life.
    silence: Duration,
}

impl Patience {
    /// Whether the claimant, whose latest sign of life is `heartbeat`, must be taken to be stopped.
    pub(super) fn is_spent_at(&self, heartbeat: SystemTime) -> bool {
        self.heartbeat == Some(heartbeat) && self.silence >= STOPPED_AFTER
    }

    /// Waits until it is time to look again.
    pub(super) async fn pause(&mut self, heartbeat: SystemTime) {
        if self.heartbeat.replace(heartbeat) != Some(heartbeat) {
            self.silence = Duration::ZERO;
        }
        let pause = pause_after(self.waited).max(Duration::from_millis(1));
        tokio::time::sleep(pause).await;
        self.waited += pause;
        self.silence += pause;
    }
}
