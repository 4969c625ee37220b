//! Tells a file that has changed from a server whose answers merely differ.
//!
//! An answer of the pinned size with other validators is dropped, and the request is made again on other connections
//! until the answers show one of these:
//!
//! | The answers | The server | The result |
//! |---|---|---|
//! | The pinned validators come back | Has replicas | That answer |
//! | HEAD has them, and redirects GET elsewhere | Is a store in front of its storage | [`unproven`] |
//! | The pinned time stands, and no ETag comes twice | Makes ETags up | [`unproven`] |
//! | No time is stated, and no ETag comes twice | Makes ETags up | [`noise`] |
//! | The time follows the clock, as it may have at the pin, and no ETag shows a change | States the present | [`noise`] |
//! | Anything else | Has another file | A change |
//!
//! Headers cannot rule out a write in mid-response in any of these, so the worker then compares whole responses.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use reqwest::{Response, header};

use super::way::Trail;
use super::{Ask, Http, date, is_recent, text, version_of};
use crate::error::Result;
use crate::resource::{Doubt, Version};
use crate::source::{noise, unproven};

/// Tries for each version in sight, the pinned one included. That misses one of eight replicas, chosen at random, less
/// than once in ten million times.
const TRIES_PER_VERSION: usize = 16;
const MAX_TRIES: usize = 256;
/// So many answers of one other version are enough, once they have taken [`HASTE`] and no replica has ever been seen.
const HASTY_TRIES: usize = 12;
const HASTE: Duration = Duration::from_secs(1);
/// So many ETags without a repeat are made up.
const MADE_UP_ETAGS: usize = 24;
/// Between looks at a time that may be the clock's. Within two seconds it has either moved or grown old.
const CLOCK_PAUSE: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Headers that state enough to prove the version.
    Proof,
    Bytes(Option<&'a Range<u64>>),
}

/// The answers that were not of the pinned version.
struct Survey<'a> {
    pinned: &'a Version,
    others: Vec<Other>,
    started: Instant,
    /// A longer survey would be taken for the server's silence.
    patience: Duration,
    has_replicas: bool,
}

struct Other {
    version: Version,
    is_recent: bool,
    /// By the server's clock.
    sent: jiff::Timestamp,
}

enum Verdict {
    AskAgain(Duration),
    Changed,
    OnlyTheTimeHolds,
    Noise,
}

impl Http {
    /// An answer of the `pinned` version, and whether answers of other versions came before it.
    pub(super) async fn find(&self, pinned: &Version, wanted: Wanted<'_>) -> Result<(Response, bool)> {
        let (has_replicas, patience) = (self.has_replicas.load(Relaxed), self.settings.timeout * 3 / 4);
        let mut survey = Survey { pinned, others: Vec::new(), started: Instant::now(), patience, has_replicas };
        let mut may_be_store = true;
        loop {
            let is_repeat = !survey.others.is_empty();
            let ask = Ask { closes: is_repeat, ..Ask::by_way_to(pinned) };
            let response = match wanted {
                Wanted::Proof => self.headers(ask.clone()).await?,
                Wanted::Bytes(range) => self.get(Ask { range, ..ask.clone() }).await?,
            };
            let Err(change) = compare(pinned, &response, wanted) else {
                self.has_replicas.fetch_or(is_repeat, Relaxed);
                self.remember_way(pinned, &response);
                return Ok((response, is_repeat));
            };
            let (other, trail) = (Other::of(&response), Trail::of(&response));
            let may_be_stale = is_cached_from_before(&response, pinned);
            // This frees its connection, which may be the only one that the server allows.
            drop(response);
            if pinned.size.zip(other.version.size).is_some_and(|(pinned, found)| pinned != found) {
                return Err(if let Wanted::Bytes(_) = wanted {
                    self.wrong_length(pinned, &other.version).await
                } else {
                    change
                });
            }
            if may_be_store && !may_be_stale && matches!(wanted, Wanted::Bytes(_)) && trail.is_redirected() {
                let head = self.headers(ask).await?;
                // A cache's word does not count against another file.
                may_be_store = trail.was_redirected_by(head.url()) && !head.headers().contains_key(header::AGE);
                if may_be_store && compare(pinned, &head, Wanted::Proof).is_ok() {
                    self.remember_way(pinned, &head);
                    return Err(unproven());
                }
            }
            survey.others.push(other);
            match survey.verdict() {
                Verdict::AskAgain(pause) => tokio::time::sleep(pause).await,
                Verdict::Changed => return Err(change),
                Verdict::OnlyTheTimeHolds => return Err(unproven()),
                Verdict::Noise => return Err(noise()),
            }
        }
    }
}

/// Fails unless `response` is of the `pinned` version.
pub(super) fn compare(pinned: &Version, response: &Response, wanted: Wanted<'_>) -> Result<()> {
    let mut actual = version_of(response);
    if pinned.doubt == Doubt::Time && (actual.etag.is_some() || is_recent(response)) {
        actual.mtime = pinned.mtime;
    }
    match wanted {
        Wanted::Proof => pinned.check_proven(&actual),
        Wanted::Bytes(_) => pinned.check_same(&actual),
    }
}

/// Whether a cache may have got `response` before the `pinned` version was written.
fn is_cached_from_before(response: &Response, pinned: &Version) -> bool {
    let age = text(response, header::AGE).and_then(|age| age.parse::<u32>().ok());
    let cached = age.map(|age| jiff::Timestamp::now().as_second() - i64::from(age));
    cached.zip(pinned.mtime).is_some_and(|(cached, written)| cached < written.as_second())
}

impl Other {
    fn of(response: &Response) -> Self {
        let sent = date(response, header::DATE).and_then(|time| time.try_into().ok());
        let sent = sent.unwrap_or_else(jiff::Timestamp::now);
        Self { version: version_of(response), is_recent: is_recent(response), sent }
    }
}

impl Survey<'_> {
    fn verdict(&self) -> Verdict {
        let Self { pinned, others, .. } = self;
        let tries = others.len();
        // The times of fresh replicas differ too, but none of them is later than the first answer.
        let may_be_clock = pinned.doubt == Doubt::All && others.iter().all(|other| other.is_recent);
        let has_ticked = may_be_clock && others.iter().any(|other| other.version.mtime > Some(others[0].sent));
        let etags: HashSet<_> = others.iter().filter_map(|other| other.version.etag.as_ref()).collect();
        let is_made_up = tries >= MADE_UP_ETAGS && etags.len() == tries;
        // Even a weak ETag shows a change, unless it is noise itself.
        if has_ticked && (is_made_up || others.iter().all(|other| other.version.etag == pinned.etag)) {
            return Verdict::Noise;
        }
        if is_made_up && others.iter().all(|other| other.version.mtime == pinned.mtime) {
            match pinned.doubt {
                Doubt::None if pinned.mtime.is_some() => return Verdict::OnlyTheTimeHolds,
                Doubt::None | Doubt::All => return Verdict::Noise,
                Doubt::Time => {}
            }
        }
        // A file that is being written has ever new versions, which are no sign of more replicas.
        let at_rest = others.iter().filter(|other| !other.is_recent);
        let versions: HashSet<_> = at_rest.map(|other| (other.version.mtime, &other.version.etag)).collect();
        let budget = TRIES_PER_VERSION * (versions.len().max(1) + 1) * if self.has_replicas { 2 } else { 1 };
        let is_plain = !self.has_replicas && others.iter().all(|other| other.version == others[0].version);
        let is_hasty = is_plain && !may_be_clock && tries >= HASTY_TRIES && self.started.elapsed() >= HASTE;
        let is_overdue = tries >= HASTY_TRIES && self.started.elapsed() >= self.patience;
        if is_hasty || is_overdue || tries >= budget.min(MAX_TRIES) {
            return Verdict::Changed;
        }
        Verdict::AskAgain(if may_be_clock && !has_ticked { CLOCK_PAUSE } else { Duration::ZERO })
    }
}
