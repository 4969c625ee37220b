//! Moves bytes from a source into a cache file, timing out on silence.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use sha2::{Digest, Sha256};
use url::Url;

use super::budget::DOWNLOAD_STEP;
use super::process::Reporter;
use super::rereading::{Credit, Reading};
use super::{Event, Outcome, Part, Piece, Question};
use crate::error::{Cause, During, Fault, Result};
use crate::resource::{Version, redacted};
use crate::source::{Body, Source, as_batch, unproven};

/// Written bytes are reported once there are so many, or when no more come for a moment.
const REPORT_BYTES: u64 = 512 << 10;
const REPORT_DELAY: Duration = Duration::from_millis(5);
/// A body this short arrives with its headers, so they are not reported on their own.
const SHORT_BODY_BYTES: u64 = 64 << 10;
/// Listing a large directory is work, not silence.
const LISTING_PATIENCE: u32 = 6;

pub struct Transfer<'a> {
    pub reporter: &'a Reporter,
    pub root: Option<Arc<OwnedFd>>,
}

impl Transfer<'_> {
    pub fn open(&self, url: &Url) -> Result<Arc<dyn Source>> {
        self.reporter.shared.sources.open(url, self.root.clone())
    }

    pub async fn timed<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.reporter.shared.timeout, step).await
    }

    /// For a step that may have to list a directory.
    pub async fn listing<T>(&self, url: &Url, step: impl Future<Output = Result<T>>) -> Result<T> {
        let patience = if url.scheme().starts_with("http") { 1 } else { LISTING_PATIENCE };
        within(self.reporter.shared.timeout * patience, as_batch(step)).await
    }

    pub async fn confirm(&self, url: &Url, version: &Version) -> Result<()> {
        if version.has_validator() { self.timed(self.open(url)?.confirm(version)).await } else { Ok(()) }
    }

    pub async fn next_chunk(&self, body: &mut Body) -> Result<Option<Bytes>> {
        self.timed(body.chunks.try_next()).await
    }

    pub async fn pace(&self, url: &Url, chunk: &Bytes) -> Result<()> {
        if self.reporter.shared.paced && url.scheme() != "file" {
            self.reporter.ask(Question::Pace(chunk.len() as u64)).await?;
        }
        Ok(())
    }

    pub async fn checksum(&self, url: &Url, version: &Version) -> Result<String> {
        let reading = Reading::whole(url, version);
        let (body, credit) = self.respond(&reading).await?;
        let (digest, _) = self.digest(&reading, body).await?;
        self.prove(&reading, credit, &digest).await.map(|()| hex::encode(digest))
    }

    /// The first `length` bytes, or a few more.
    pub async fn start_of(&self, url: &Url, version: &Version, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if length > 0 {
            let (mut body, _) =
                self.respond(&Reading { range: Some(0..length), ..Reading::whole(url, version) }).await?;
            while (bytes.len() as u64) < length {
                bytes.extend(self.next_chunk(&mut body).await?.ok_or_else(ended_early)?);
            }
        }
        Ok(bytes)
    }

    pub async fn download(&self, url: &Url, version: &Version, raw: &File) -> Result<Piece> {
        let (reading, mut hasher) = (Reading::whole(url, version), Sha256::new());
        let (mut body, credit) = self.respond(&reading).await?;
        let (mut crc, mut size, mut reserved) = (crc32fast::Hasher::new(), 0, 0);
        while let Some(chunk) = self.next_chunk(&mut body).await? {
            if size + chunk.len() as u64 > reserved {
                let more = chunk.len() as u64 + (reserved / 8).min(DOWNLOAD_STEP);
                self.reporter.ask(Question::Reserve(more)).await?;
                reserved += more;
            }
            self.pace(url, &chunk).await?;
            self.reporter.shared.writes.write_at(raw, &chunk, size)?;
            crc.update(&chunk);
            hasher.update(&chunk);
            size += chunk.len() as u64;
        }
        self.prove(&reading, credit, &hasher.finalize()).await?;
        Ok(Piece { range: 0..size, crc32: crc.finalize() })
    }

    pub async fn fetch(&self, parts: Vec<Part>, stream: bool, confirm: bool, raw: &File) -> Result<Outcome> {
        let mut result = Ok(Outcome::Done);
        for (position, part) in parts.iter().enumerate() {
            let mut writer = Writer::new(raw, part.base, self.reporter, confirm);
            let fetch = async {
                let is_honoured = self.fetch_part(part, stream, position == 0, &mut writer).await?;
                if writer.proof == Proof::Awaited {
                    self.confirm(&part.url, &part.version).await?;
                    writer.proof = Proof::Seen;
                }
                Ok::<_, Fault>(is_honoured)
            };
            let mut fetched = fetch.await;
            if confirm {
                fetched = fetched.during(|| format!("in `{}`", redacted(&part.url)));
            }
            writer.offer();
            match fetched {
                Ok(true) => {}
                Ok(false) => return result.and(Ok(Outcome::NoRanges)),
                // Such trouble is the source's and not one file's, so the other files would meet it too.
                Err(fault) if matches!(fault.cause, Cause::Timeout | Cause::Transient) => {
                    return result.and(Err(fault));
                }
                // One file's failure must not cost its neighbours their turn.
                Err(fault) => result = result.and(Err(fault)),
            }
        }
        result
    }

    /// False if the source ignored the range and was not to be read as a stream.
    async fn fetch_part(&self, part: &Part, stream: bool, is_first: bool, writer: &mut Writer<'_>) -> Result<bool> {
        let Some((first, last)) = part.ranges.first().zip(part.ranges.last()) else { return Ok(true) };
        let span = first.start..last.end;
        let everything = span.start == 0 && Some(span.end) == part.version.size;
        let source = self.open(&part.url)?;
        let range = (!everything).then(|| span.clone());
        let reading = Reading { url: &part.url, version: &part.version, range, takes_noise: part.takes_noise };
        let (mut body, mut credit) = match part.has_digest {
            true => (self.timed(source.read_any_replica(&part.version, reading.range.clone())).await?, Credit::Pinned),
            false => self.respond(&reading).await?,
        };
        if body.whole && !everything && !stream {
            return Ok(false);
        }
        if credit == Credit::Contested && !part.proves_itself {
            // The server must drop what earlier responses have left unproven.
            return Err(unproven());
        } else if !credit.bears_pin() && !(everything && part.ranges.len() == 1) {
            // Nothing shows that this response and the bytes that are cached already are of one version.
            return Err(unproven().during("the source changed"));
        } else if credit == Credit::Pinned && part.proves_itself && !body.is_atomic {
            credit = Credit::Contested;
        }
        let mut hasher = None;
        if body.is_atomic && credit == Credit::Pinned {
            writer.proof = Proof::Seen;
        } else if credit != Credit::Pinned {
            (writer.proof, hasher) = (Proof::Awaited, Some(Sha256::new()));
        }
        if is_first && span.end - span.start > SHORT_BODY_BYTES {
            self.reporter.report(Event::Answered);
        }
        let (mut position, mut wanted) = (body.start, part.ranges.as_slice());
        while position < span.end {
            let chunk = match tokio::time::timeout(REPORT_DELAY, body.chunks.try_next()).await {
                Ok(chunk) => chunk?,
                Err(_) => {
                    writer.offer();
                    self.next_chunk(&mut body).await?
                }
            };
            let chunk = chunk.ok_or_else(ended_early)?;
            self.pace(&part.url, &chunk).await?;
            let end = position + chunk.len() as u64;
            if part.version.size.is_some_and(|size| end > size) {
                return Err(Cause::Changed.fault(format!("the source changed: it sent more than {}", part.version)));
            }
            hasher.iter_mut().for_each(|hasher| reading.hash(hasher, position, &chunk));
            // Bytes that are already cached are never written again: they may be in use.
            for range in wanted.iter().take_while(|range| range.start < end) {
                let (from, to) = (range.start.max(position), range.end.min(end));
                writer.write(from, &chunk[(from - position) as usize..(to - position) as usize])?;
            }
            wanted = &wanted[wanted.partition_point(|range| range.end <= end)..];
            position = end;
        }
        // Reading the end of the body lets the connection be used again.
        if !body.whole || everything {
            let rest = tokio::time::timeout(REPORT_DELAY, body.chunks.try_next()).await;
            if everything && matches!(rest, Ok(Ok(Some(chunk))) if !chunk.is_empty()) {
                return Err(Cause::Changed.fault(format!("the source changed: it sent more than {}", part.version)));
            }
        }
        if let Some(hasher) = hasher {
            drop(body);
            self.prove(&reading, credit, &hasher.finalize()).await?;
            writer.proof = Proof::Seen;
        }
        Ok(true)
    }
}

pub fn ended_early() -> Fault {
    Cause::Transient.fault("the source ended the transfer early")
}

async fn within<T>(limit: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Err(Cause::Timeout.fault(format!("the source was silent for {limit:?}")));
    tokio::time::timeout(limit, step).await.unwrap_or_else(silent)
}

/// Who shows that a part's bytes are of the pinned version.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Proof {
    /// The server will, afterwards.
    Left,
    /// This job must, and reports nothing until it has.
    Awaited,
    Seen,
}

/// Writes what arrives, and reports it in runs.
struct Writer<'a> {
    raw: &'a File,
    base: u64,
    reporter: &'a Reporter,
    proof: Proof,
    /// Earlier runs that still await their proof.
    withheld: Vec<Piece>,
    run: Range<u64>,
    run_started: Instant,
    crc: crc32fast::Hasher,
}

impl<'a> Writer<'a> {
    fn new(raw: &'a File, base: u64, reporter: &'a Reporter, confirm: bool) -> Self {
        let proof = if confirm { Proof::Awaited } else { Proof::Left };
        let (withheld, crc) = Default::default();
        Self { raw, base, reporter, proof, withheld, run: 0..0, run_started: Instant::now(), crc }
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let offset = self.base + offset;
        if self.run.is_empty() || self.run.end != offset {
            self.end_run();
            self.offer();
            (self.run, self.run_started) = (offset..offset, Instant::now());
        }
        self.reporter.shared.writes.write_at(self.raw, bytes, offset)?;
        self.crc.update(bytes);
        self.run.end += bytes.len() as u64;
        if self.proof == Proof::Awaited && self.run.end / REPORT_BYTES > offset / REPORT_BYTES {
            self.reporter.report(Event::Staged(self.run.clone()));
        }
        if self.run.end - self.run.start >= REPORT_BYTES || self.run_started.elapsed() >= 4 * REPORT_DELAY {
            self.offer();
        }
        Ok(())
    }

    /// Reports what has been written, unless it must be confirmed first.
    fn offer(&mut self) {
        if self.proof == Proof::Awaited {
            return;
        }
        self.end_run();
        for piece in self.withheld.drain(..) {
            self.reporter.report(if self.proof == Proof::Seen { Event::Proven(piece) } else { Event::Wrote(piece) });
        }
    }

    fn end_run(&mut self) {
        let piece = Piece { range: std::mem::take(&mut self.run), crc32: std::mem::take(&mut self.crc).finalize() };
        if !piece.range.is_empty() {
            self.withheld.push(piece);
        }
    }
}
