//! Taking turns with the other nodes that write the same cache directory.
//!
//! Work that takes long, such as a request or an unpacking, is *claimed* by a lock. A node that is killed lets go of
//! its claims. One that is merely stopped does not, so a claimant keeps renewing the time of the file that it has
//! locked, and those who wait go on without it once that time stands still.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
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
    /// The file whose bytes are locked to stand for journals.
    pub locks: PathBuf,
    /// The directory that has a file for each turn that is taken.
    pub turns: PathBuf,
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

    /// Takes the lock called `name` if it is free, for as long as the result is open.
    pub fn try_lock(&self, name: &str) -> Option<File> {
        open_to_lock(&self.locks).ok().filter(|locks| Lock::Exclusive.try_set(locks, &byte_of(name)).unwrap_or(false))
    }

    /// Waits until no running node has a turn called `name`, and takes it. A stopped one may come back and go on with
    /// its own, so a turn only saves work and must not be relied on for safety.
    pub async fn take_turn(&self, name: &str) -> Result<Claim> {
        let mut patience = Patience::default();
        loop {
            let (path, so_far) = (self.turns.join(name), patience);
            match self.threads.write(move || try_turn(path, so_far)).await? {
                Ok(claim) => return Ok(claim),
                Err(heartbeat) => patience.pause(heartbeat).await,
            }
        }
    }
}

/// Takes the turn at `path`, or returns its holder's latest sign of life.
fn try_turn(path: PathBuf, patience: Patience) -> Result<Result<Claim, SystemTime>> {
    loop {
        let file = open_to_lock(&path)?;
        let (is_taken, found) = (Lock::Exclusive.try_set(&file, &(0..1))?, file.metadata()?);
        if found.nlink() == 0 {
            continue;
        } else if is_taken {
            return Ok(Ok(Claim::new(file, Some(path))));
        } else if !patience.is_spent_at(found.modified()?) {
            return Ok(Err(found.modified()?));
        }
        // The stopped node keeps its lock on this file, and one of those who wait gets that of the next.
        let _ = std::fs::remove_file(&path);
    }
}

/// Shows the other nodes that some work is being done, until it is dropped. The default claims nothing.
#[derive(Default)]
pub struct Claim {
    locked: Option<Arc<File>>,
    /// The file's path, if it serves only this claim.
    temporary: Option<PathBuf>,
    _heartbeat: JoinSet<()>,
}

impl Claim {
    pub(super) fn new(locked: File, temporary: Option<PathBuf>) -> Self {
        let (locked, mut heartbeat) = (Arc::new(locked), JoinSet::new());
        let file = Arc::downgrade(&locked);
        heartbeat.spawn(async move {
            loop {
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                let Some(file) = file.upgrade() else { return };
                // The disk's own threads may all be waiting for another node.
                let _ = tokio::task::spawn_blocking(move || file.set_modified(SystemTime::now())).await;
            }
        });
        Self { locked: Some(locked), temporary, _heartbeat: heartbeat }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((file, path)) = self.locked.take().zip(self.temporary.take()) {
            // If the turn was taken from this node, the file at the path is another's.
            let remove = move || file.metadata().is_ok_and(|it| it.nlink() > 0) && std::fs::remove_file(path).is_ok();
            tokio::task::spawn_blocking(remove);
        }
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
