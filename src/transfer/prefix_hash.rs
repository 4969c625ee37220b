//! Hashes the beginning of a file while the rest arrives, so that little is left to hash after its last piece.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use crate::error::Result;
use crate::store::{Generation, Level, SparseFile, replaced};

/// So much is hashed in one turn on a disk's threads, which readers need too.
const STEP_BYTES: u64 = 1 << 20;

/// One for each file that has taken several requests, by where it starts in the cache file.
#[derive(Default)]
pub struct PrefixHashes(parking_lot::Mutex<HashMap<u64, Arc<Mutex<Prefix>>>>);

#[derive(Clone, Default)]
struct Prefix {
    /// Of the cache file whose bytes it has seen.
    generation: Generation,
    length: u64,
    hasher: Sha256,
}

impl PrefixHashes {
    /// Starts on what has arrived without a gap of the unfinished file at `place`, unless that is under way.
    pub(super) fn catch_up(&self, cached: &Arc<SparseFile>, place: Range<u64>) {
        let generation = cached.generation();
        let Some(gap) = cached.with_written(|written| written.gaps(&place).next()) else { return };
        let Ok(mut prefix) = self.0.lock().entry(place.start).or_default().clone().try_lock_owned() else { return };
        let cached = cached.clone();
        // A failure shows again when the digest is asked for.
        tokio::spawn(async move { prefix.extend(&cached, generation, place.start..gap.start).await });
    }

    /// The SHA-256 of the file at `place`, all of which has been written.
    pub(super) async fn digest(
        &self,
        cached: &Arc<SparseFile>,
        generation: Generation,
        place: Range<u64>,
    ) -> Result<String> {
        let known = self.0.lock().get(&place.start).cloned().unwrap_or_default();
        // The last piece may yet be fetched again, so it stays out of what is kept.
        let mut prefix = known.lock().await.clone();
        prefix.extend(cached, generation, place).await?;
        Ok(hex::encode(prefix.hasher.finalize()))
    }
}

impl Prefix {
    /// Goes on to the end of `range`, which starts where the file does.
    async fn extend(&mut self, cached: &Arc<SparseFile>, generation: Generation, range: Range<u64>) -> Result<()> {
        let file = cached.open_at(0..0, Level::Written).await?.filter(|_| cached.generation() == generation);
        let file = Arc::new(file.ok_or_else(replaced)?);
        if self.generation != generation {
            *self = Self { generation, ..Self::default() };
        }
        while range.start + self.length < range.end {
            let (file, mut hasher, offset) = (file.clone(), self.hasher.clone(), range.start + self.length);
            let length = STEP_BYTES.min(range.end - offset);
            let step = move || {
                let mut bytes = vec![0; length as usize];
                file.read_exact_at(&mut bytes, offset)?;
                hasher.update(bytes);
                Ok(hasher)
            };
            self.hasher = cached.threads().read(step).await?;
            self.length += length;
        }
        Ok(())
    }
}
