//! Proof by content, for a web server whose validators cannot show that a response was of one version.
//!
//! A write in mid-response leaves bytes that no later response repeats. So a response is taken if another has the same
//! digest, and the source has been judged afresh between the two.

use std::ops::Range;
use std::time::Duration;

use sha2::{Digest, Sha256};
use url::Url;

use super::transfer::{Transfer, ended_early};
use crate::error::{Cause, Result};
use crate::resource::Version;
use crate::source::{Body, is_doubt, noise};

/// A small file that is rewritten with a few contents in turn could give two equal responses by chance. So where
/// nothing but content tells, it is read again after each of these pauses.
const PAUSES_MS: [u64; 7] = [1, 2, 5, 12, 30, 75, 180];
const SMALL_FILE_BYTES: u64 = 2 << 20;

/// What is wanted of a source.
pub struct Reading<'a> {
    pub url: &'a Url,
    pub version: &'a Version,
    /// Absent for the whole file.
    pub range: Option<Range<u64>>,
    /// No other copy has been served, so one that only its content vouches for will do.
    pub takes_noise: bool,
}

/// What a response has to show for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Credit {
    /// It bears the pinned validators.
    Pinned,
    /// It does, but another version has been seen. That may be its own server's, whose twin would still vouch for it.
    Contested,
    /// It does not, but something else shows that the pinned version stands.
    Vouched,
    /// The same, from an object store, which sends no blend.
    VouchedWhole,
    None,
}

impl Credit {
    pub fn bears_pin(self) -> bool {
        matches!(self, Self::Pinned | Self::Contested)
    }
}

impl<'a> Reading<'a> {
    pub fn whole(url: &'a Url, version: &'a Version) -> Self {
        Self { url, version, range: None, takes_noise: true }
    }

    /// Adds to `hasher` what is wanted of a `chunk` that starts at `position`.
    pub fn hash(&self, hasher: &mut Sha256, position: u64, chunk: &[u8]) {
        let Range { start, end } = self.range.clone().unwrap_or(0..u64::MAX);
        let within = |offset: u64| offset.saturating_sub(position).min(chunk.len() as u64) as usize;
        hasher.update(&chunk[within(start)..within(end)]);
    }

    /// Fails if `result` is a failure that content cannot make up for.
    fn credit<T>(&self, result: &Result<T>) -> Result<Credit> {
        match result {
            Ok(_) => Ok(Credit::Pinned),
            Err(fault) if *fault == noise() && self.takes_noise => Ok(Credit::None),
            Err(fault) if *fault != noise() && is_doubt(fault) => Ok(Credit::Vouched),
            Err(fault) => Err(fault.clone()),
        }
    }
}

impl Transfer<'_> {
    /// A response without the pinned validators has the whole file, and must pass [`Self::prove`].
    pub async fn respond(&self, reading: &Reading<'_>) -> Result<(Body, Credit)> {
        let Reading { url, version, range, .. } = reading;
        let result = self.timed(self.open(url)?.read(version, range.clone())).await;
        match reading.credit(&result)? {
            Credit::Pinned => {
                let body = result?;
                let credit = if body.is_contested && !body.is_atomic { Credit::Contested } else { Credit::Pinned };
                Ok((body, credit))
            }
            credit => {
                let body = self.any_response(reading).await?;
                let is_whole = credit == Credit::Vouched && body.is_atomic;
                Ok((body, if is_whole { Credit::VouchedWhole } else { credit }))
            }
        }
    }

    async fn any_response(&self, reading: &Reading<'_>) -> Result<Body> {
        self.timed(self.open(reading.url)?.read_any_replica(reading.version, None)).await
    }

    /// Shows that a response which has just ended with `digest` was of one version, and of the pinned one.
    pub async fn prove(&self, reading: &Reading<'_>, mut credit: Credit, digest: &[u8]) -> Result<()> {
        if credit == Credit::Pinned {
            credit = reading.credit(&self.confirm(reading.url, reading.version).await)?;
            if credit == Credit::Pinned {
                return Ok(());
            }
        }
        let (body, second) = self.respond(reading).await?;
        if (credit, second) == (Credit::VouchedWhole, Credit::VouchedWhole) {
            return Ok(());
        }
        let length = self.compare(reading, body, digest).await?;
        if credit == Credit::None && length <= SMALL_FILE_BYTES {
            for pause in PAUSES_MS {
                tokio::time::sleep(Duration::from_millis(pause)).await;
                self.compare(reading, self.any_response(reading).await?, digest).await?;
            }
        }
        Ok(())
    }

    /// Returns how far `body` was read.
    async fn compare(&self, reading: &Reading<'_>, body: Body, expected: &[u8]) -> Result<u64> {
        let (digest, length) = self.digest(reading, body).await?;
        if digest != expected {
            return Err(Cause::Changed
                .fault(format!("the source changed: two responses for {} have other bytes", reading.version))
                .hint("Declare the resource again once nothing writes to it"));
        }
        Ok(length)
    }

    /// The digest of what is wanted of `body`, and how far it was read.
    pub async fn digest(&self, reading: &Reading<'_>, mut body: Body) -> Result<(Vec<u8>, u64)> {
        let (mut hasher, mut position) = (Sha256::new(), body.start);
        let end = reading.range.as_ref().map(|range| range.end);
        while (!body.whole || end.is_none_or(|end| position < end))
            && let Some(chunk) = self.next_chunk(&mut body).await?
        {
            self.pace(reading.url, &chunk).await?;
            // A chunk is too short for its hashing to hold up other jobs.
            reading.hash(&mut hasher, position, &chunk);
            position += chunk.len() as u64;
        }
        if end.is_some_and(|end| position < end) {
            return Err(ended_early());
        }
        Ok((hasher.finalize().to_vec(), position))
    }
}
