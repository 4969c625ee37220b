//! How a source is asked about a declaration, and how long it is waited for.
//!
//! Nothing runs yet, and a person may be watching, so a failure is not always worth `retry_for`:
//!
//! | The failure | The budget |
//! |---|---|
//! | The source says "later", as with 429, 503 or a standby name node | `retry_for` |
//! | Any transient one, if the origin has answered before or a scheduler launches the task | `retry_for` |
//! | The origin cannot be reached, or is silent | Almost none, since the name may be mistyped |
//! | Any other transient one | A few quick tries |
//!
//! An answer for one entry of a request is progress for all that share its origin. How many are asked about at once is
//! the scheduler's business.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use url::{Position, Url};

use super::{Cache, Requester};
use crate::error::{Cause, Result};
use crate::retry::FirstContact;
use crate::worker::{Access, Job, Outcome};

/// A shorter wait is not worth telling a person about.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(1);
/// Beyond this many, the origins that have answered are learned afresh.
const MAX_KNOWN_ORIGINS: usize = 16_384;

/// Whether a request can do without the answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Required,
    /// It only decides who shares the copy, so it is waited for only while the source says "later".
    Optional,
}

/// What one request has learned about each origin that it names.
#[derive(Default)]
pub struct Contacts(Mutex<HashMap<String, Arc<Contact>>>);

#[derive(Default)]
pub struct Contact {
    /// How many questions the origin has answered.
    answers: AtomicU64,
    /// Whether the requester may open a connection to the origin.
    pub is_reachable: OnceCell<bool>,
    /// The node's probe of one entry was not enough, so the others go straight to the requester's.
    pub needs_requester: AtomicBool,
}

impl Contacts {
    pub fn with(&self, url: &Url) -> Arc<Contact> {
        self.0.lock().entry(origin_of(url)).or_default().clone()
    }
}

/// The origins that have answered a probe, each with the location that its name led to.
#[derive(Default)]
pub struct KnownOrigins {
    answered: Mutex<HashSet<(String, String)>>,
    /// Those of the resources that an earlier server cached. They are collected at the first failure.
    cached: std::sync::OnceLock<HashSet<(String, String)>>,
}

impl KnownOrigins {
    fn add(&self, url: &Url, location: &str) {
        let mut answered = self.answered.lock();
        if answered.len() >= MAX_KNOWN_ORIGINS {
            answered.clear();
        }
        answered.insert((origin_of(url), location.to_owned()));
    }
}

/// The scheme, host and port.
fn origin_of(url: &Url) -> String {
    format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPort])
}

impl Cache {
    /// Runs a job that contacts `url` with `access`, out of the requester's share.
    pub(super) async fn ask(
        &self,
        url: &Url,
        requester: &Requester,
        access: &Access,
        need: Need,
        job: impl Fn() -> Job,
    ) -> Result<Outcome> {
        let (contact, started) = (requester.contacts.with(url), Instant::now());
        let (mut retry, mut answers) = (FirstContact::new(self.config.retry_for), contact.answers.load(Relaxed));
        let mut _notice = None;
        loop {
            let fault = match self.fetcher.ask_source(url, || vec![requester.uid()], access, job()).await {
                Ok(outcome) => {
                    contact.answers.fetch_add(1, Relaxed);
                    if let Outcome::Probed(_, location) = &outcome {
                        self.known_origins.add(url, location);
                    }
                    return Ok(outcome);
                }
                Err(fault) if matches!(fault.cause, Cause::Transient | Cause::Timeout) => fault,
                Err(fault) => return Err(fault),
            };
            if need == Need::Required && (requester.is_unattended || self.has_answered(url, requester, access).await) {
                retry.be_patient();
            }
            let progressed = std::mem::replace(&mut answers, contact.answers.load(Relaxed)) < answers;
            let reason = fault.message.clone();
            let pause = retry.pause_after(fault, progressed, Instant::now())?;
            if started.elapsed().saturating_add(pause) >= NOTICEABLE_WAIT {
                _notice = Some(requester.awaited.add_delay(origin_of(url), reason));
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// All local paths have one origin, so one that has answered says nothing about another.
    async fn has_answered(&self, url: &Url, requester: &Requester, access: &Access) -> bool {
        let Some(location) = self.locate(url, requester, access).await.filter(|_| url.scheme() != "file") else {
            return false;
        };
        let cached = self.known_origins.cached.get_or_init(|| {
            self.resources().iter().map(|it| (origin_of(&it.record.url), it.record.location.clone())).collect()
        });
        let origin = (origin_of(url), location);
        cached.contains(&origin) || self.known_origins.answered.lock().contains(&origin)
    }
}
