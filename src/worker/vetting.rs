//! What a worker may say about a job.
//!
//! A worker's settings can load its user's code, and its input is that user's too, so nothing that it says is trusted. Every
//! event passes through here before the rest of the server sees it. What passes has the kind that the job calls for, a
//! bounded size, and numbers that are safe to compute with. It may still be untrue, which is why a worker's word is
//! only ever stored in its own user's resources.

use std::collections::HashMap;
use std::time::Instant;

use super::{Call, Event, Job, Outcome, Part, Piece, Question};
use crate::archive::index::MAX_HEADER_BYTES;
use crate::archive::{MAX_UNPACKED_BYTES, Tree};
use crate::error::{Fault, Result};
use crate::resource::{Version, is_digest};
use crate::source::{Children, ListedKind, Probe};

/// For a name, an ETag or the like. The longest path fits, with every byte percent-encoded.
const MAX_TEXT_BYTES: usize = 16 << 10;
/// A longer explanation is cut.
const MAX_REASON_BYTES: usize = 4 << 10;
/// A fetch reports a piece when it has many times this much, or when some milliseconds have passed.
const MIN_PIECE_BYTES: u64 = 64 << 10;

/// What may still come of one job.
pub(super) enum Expected {
    Nothing,
    Probe,
    Location,
    Children,
    Digest,
    Download,
    Pieces(Pieces),
    Table,
    IndexHeader { size: u64 },
    Spans { count: usize },
}

/// Each piece costs the server memory and a record on the disk, so they must come in order and not too thickly.
pub(super) struct Pieces {
    /// The ends of the ranges that are still to be written, by their starts.
    unreported: HashMap<u64, u64>,
    /// How many may come at once. One more may come with each millisecond.
    allowance: u64,
    count: u64,
    is_answered: bool,
    started: Instant,
}

impl Expected {
    pub fn of(job: &Job) -> Self {
        match job {
            Job::Confirm { .. } | Job::Look { .. } | Job::Reach { .. } | Job::Warm { .. } => Self::Nothing,
            Job::Probe { .. } => Self::Probe,
            Job::Locate { .. } => Self::Location,
            Job::Children { .. } => Self::Children,
            Job::Checksum { .. } | Job::Digest { .. } | Job::DigestDirectory { .. } => Self::Digest,
            Job::Download { .. } => Self::Download,
            Job::Fetch { parts, .. } => Self::Pieces(Pieces::of(parts)),
            Job::Unpack { .. } | Job::ReadIndex { .. } => Self::Table,
            Job::IndexHeader { version, .. } => Self::IndexHeader { size: version.size.unwrap_or(0) },
            Job::Extract { spans } => Self::Spans { count: spans.len() },
        }
    }

    /// Whether the job may report `event` before its end.
    pub fn admits(&mut self, event: &Event) -> bool {
        match (self, event) {
            (Self::Pieces(pieces), Event::Wrote(piece) | Event::Proven(piece)) => pieces.admit(piece),
            (Self::Pieces(pieces), Event::Staged(range)) => {
                pieces.unreported.get(&range.start).is_some_and(|end| (range.start..=*end).contains(&range.end))
            }
            (Self::Pieces(pieces), Event::Answered) => !std::mem::replace(&mut pieces.is_answered, true),
            (Self::Digest | Self::Download | Self::Pieces(_), Event::Ask(Question::Pace(bytes)))
            | (Self::Download | Self::Table, Event::Ask(Question::Reserve(bytes))) => *bytes <= Tree::MAX_BYTES,
            (Self::Table | Self::Spans { .. }, Event::Ask(Question::Memory(_))) => true,
            (Self::Table, Event::Ask(Question::Need(_) | Question::Expect(_) | Question::NeedFrom(_))) => true,
            _ => false,
        }
    }

    /// The job's result as the server may use it.
    pub fn vet(&self, result: Result<Outcome>) -> Result<Outcome> {
        let mut outcome = result.map_err(shortened)?;
        let fits = match (self, &mut outcome) {
            (Self::Nothing, Outcome::Done) | (Self::Pieces(_), Outcome::Done | Outcome::NoRanges) => true,
            (Self::Probe, Outcome::Probed(probe, location)) => {
                probe.private_because.iter_mut().for_each(shorten);
                check_text(location)?;
                check_probe(probe).map(|()| true)?
            }
            (Self::Location, Outcome::Located(location)) => check_text(location).map(|()| true)?,
            (Self::Children, Outcome::Children(Children { version, names })) => {
                check_version(version)?;
                names.iter().try_for_each(|name| check_text(name))?;
                !names.iter().any(|name| name.contains('/'))
            }
            (Self::Digest, Outcome::Digest(digest)) => is_digest(digest),
            (Self::Download, Outcome::Filled(Piece { range, .. })) if range.end > MAX_UNPACKED_BYTES => {
                return Err(Fault::other("it is larger than the limit of 1 TiB"));
            }
            (Self::Download, Outcome::Filled(Piece { range, .. })) => range.start == 0,
            (Self::Table, Outcome::Filled(Piece { range, .. })) => range.start == 0 && range.end <= Tree::MAX_BYTES,
            (Self::IndexHeader { size }, Outcome::IndexHeader(header)) => {
                let table = header.table();
                table.start <= MAX_HEADER_BYTES && table.end <= *size
            }
            (Self::Spans { count }, Outcome::Extracted(results)) => {
                *results = std::mem::take(results).into_iter().map(|result| result.map_err(shortened)).collect();
                results.len() == *count
            }
            _ => false,
        };
        if fits { Ok(outcome) } else { Err(Call::unexpected()) }
    }
}

impl Pieces {
    fn of(parts: &[Part]) -> Self {
        let ranges =
            parts.iter().flat_map(|part| part.ranges.iter().map(|it| (part.base + it.start, part.base + it.end)));
        let unreported: HashMap<u64, u64> = ranges.collect();
        let allowance = unreported.iter().map(|(start, end)| 1 + (end - start) / MIN_PIECE_BYTES).sum();
        Self { unreported, allowance, count: 0, is_answered: false, started: Instant::now() }
    }

    fn admit(&mut self, Piece { range, .. }: &Piece) -> bool {
        let Some(end) = self.unreported.remove(&range.start) else { return false };
        if range.end < end {
            self.unreported.insert(range.end, end);
        }
        self.count += 1;
        let allowed = u128::from(self.allowance) + self.started.elapsed().as_millis();
        !range.is_empty() && range.end <= end && u128::from(self.count) <= allowed
    }
}

fn check_probe(probe: &Probe) -> Result<()> {
    check_version(&probe.version)?;
    let Some(listing) = &probe.listing else { return Ok(()) };
    let mut total = Some(0u64);
    for item in listing {
        check_text(&item.path)?;
        check_version(&item.version)?;
        match &item.kind {
            ListedKind::File => total = total.zip(item.version.size).and_then(|(sum, size)| sum.checked_add(size)),
            ListedKind::Symlink(target) => check_text(target)?,
            ListedKind::Directory => {}
        }
    }
    // The files are laid end to end in a cache file of the stated size.
    if total.is_some() && total == probe.version.size { Ok(()) } else { Err(Call::unexpected()) }
}

fn check_version(version: &Version) -> Result<()> {
    version.etag.iter().chain(&version.stamp).try_for_each(|text| check_text(text))
}

fn check_text(text: &str) -> Result<()> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Fault::other("a name or an ETag of the source is longer than the limit of 16 KiB"));
    }
    Ok(())
}

fn shortened(mut fault: Fault) -> Fault {
    [&mut fault.message].into_iter().chain(&mut fault.hint).for_each(shorten);
    fault
}

fn shorten(reason: &mut String) {
    if reason.len() > MAX_REASON_BYTES {
        *reason = format!("{}…", &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)]);
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantNames;

    use super::*;
    use crate::worker::protocol::FromWorker;

    /// The mock worker speaks JSON from another crate, so the compiler cannot tell it of a new kind of message.
    #[test]
    fn the_mock_worker_lies_in_every_kind_of_message() {
        let lies = include_str!("../../tests/node/workers/messages.rs");
        for kind in [FromWorker::VARIANTS, Event::VARIANTS, Question::VARIANTS, Outcome::VARIANTS].concat() {
            assert!(lies.contains(&format!("\"{kind}\"")), "the mock worker never sends `{kind}`");
        }
    }

    #[test]
    fn a_location_is_bounded() {
        let vet = |length| Expected::Location.vet(Ok(Outcome::Located("x".repeat(length))));
        assert!(vet(MAX_TEXT_BYTES).is_ok() && vet(MAX_TEXT_BYTES + 1).is_err());
    }
}
