//! Checks a file against the SHA-256 that its source states, without waiting for all of it before the first byte.
//!
//! A SHA-256 says nothing about a range, so ranges are served as they arrive. But the piece that would complete the file
//! is held back until the digest has passed. So nobody reads all of a wrong file, and a file that is whole in the journal
//! has been checked, also after a crash.

use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::RemoteFile;
use crate::error::{Cause, During, Fault, Result};
use crate::resource::{check_digest, redacted};
use crate::store::{Generation, SparseFile, replaced};
use crate::worker::{Call, Job, Outcome, Part, Slot};

#[derive(Default)]
pub(super) struct StatedDigests {
    has_failed: AtomicBool,
}

/// A file whose source states its digest.
pub(super) struct StatedFile {
    /// Where it lies in the cache file.
    pub place: Range<u64>,
    sha256: String,
    shown: String,
}

impl StatedFile {
    pub fn of(part: &Part) -> Option<Self> {
        let (sha256, size) = (part.version.stated_sha256()?.to_owned(), part.version.size?);
        Some(Self { place: part.base..part.base + size, sha256, shown: redacted(&part.url) })
    }

    /// Hashes the file, whose last piece is written but not entered.
    pub async fn check(&self, remote: &Arc<RemoteFile>, slot: &Slot, generation: Generation) -> Result<()> {
        let (size, start) = (remote.source.size, self.place.start);
        let open = move |cached: &SparseFile| {
            let (mut file, found) = cached.open_to_fill(size)?;
            file.seek(SeekFrom::Start(start))?;
            if found == generation { Ok(file) } else { Err(replaced()) }
        };
        let (file, job) = (remote.cached.on_disk(open).await?, Job::Digest { size: self.place.end - start });
        let outcome = remote.fetcher.workers.run(slot, &remote.context.any_access(), job, vec![file]).await?;
        let Outcome::Digest(actual) = outcome else { return Err(Call::unexpected()) };
        let verdict = check_digest(&self.sha256, &actual).during(|| format!("in `{}`", self.shown));
        remote.stated.has_failed.fetch_or(verdict.is_err(), Relaxed);
        verdict
    }
}

impl StatedDigests {
    /// Tells those who may have read parts of a wrong file. Call it once the cache file has been emptied for `fault`.
    pub fn recall_if_failed(&self, remote: &RemoteFile, fault: &Fault) {
        if fault.cause == Cause::Damaged && self.has_failed.swap(false, Relaxed) {
            remote.context.recall_all(fault);
        }
    }
}
