//! Errors that readers were given, until the same thing is read with success.
//!
//! They decide the exit status of a task that swallowed one, so they are kept in a file and outlive the server.

use std::ops::Range;
use std::path::PathBuf;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::Fault;

const MAX_FAILURES: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub enum Attempt {
    /// Opening the file, or looking inside the archive.
    Open,
    Read {
        node: u32,
        range: Range<u64>,
    },
}

impl Attempt {
    fn repeats(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Open, Self::Open) => true,
            (Self::Read { node, range }, Self::Read { node: earlier_node, range: earlier }) => {
                node == earlier_node && range.start < earlier.end && earlier.start < range.end
            }
            _ => false,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Failure {
    attempt: Attempt,
    fault: Fault,
    when: Timestamp,
}

/// Each method takes the way to the file, which is followed only on first use and on a change.
#[derive(Default)]
pub struct Failures(Mutex<Option<Vec<Failure>>>);

impl Failures {
    /// `change` says whether it changed anything.
    fn update(&self, file: impl Fn() -> PathBuf, change: impl FnOnce(&mut Vec<Failure>) -> bool) {
        let load = || serde_json::from_slice(&std::fs::read(file()).ok()?).ok();
        let mut failures = self.0.lock();
        let failures = failures.get_or_insert_with(|| load().unwrap_or_default());
        if change(failures) {
            // The disk may be the very thing that failed; memory then has to do.
            let _ = match serde_json::to_vec(failures) {
                Ok(json) if !failures.is_empty() => std::fs::write(file(), json),
                _ => std::fs::remove_file(file()),
            };
        }
    }

    pub fn note(&self, file: impl Fn() -> PathBuf, attempt: Attempt, fault: Option<&Fault>) {
        self.update(file, |failures| {
            let made_good = failures.extract_if(.., |failure| attempt.repeats(&failure.attempt)).count();
            failures.extend(fault.map(|fault| Failure { attempt, fault: fault.clone(), when: Timestamp::now() }));
            failures.drain(..failures.len().saturating_sub(MAX_FAILURES));
            made_good > 0 || fault.is_some()
        });
    }

    pub fn latest_since(&self, file: impl Fn() -> PathBuf, since: Timestamp) -> Option<Fault> {
        let mut latest = None;
        self.update(file, |failures| {
            latest = failures.last().filter(|failure| failure.when >= since).map(|failure| failure.fault.clone());
            false
        });
        latest
    }

    pub fn clear(&self, file: impl Fn() -> PathBuf) {
        self.update(file, |failures| failures.drain(..).count() > 0);
    }
}
