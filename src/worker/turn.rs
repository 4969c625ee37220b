//! Preemption: how a job that waits for a slow source gives its memory to a user who has none.
//!
//! The budget is never overdrawn, so with enough users the only way to let another in is to take something back. Workers
//! keep no state, so a job can be cancelled and made again. It is safe from that for its *turn*, and afterwards for as
//! long as it keeps nobody out. Each turn that is lost doubles the next, so a job that must start over ends all the same.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::error::{Cause, Fault};

/// How often a job that has had its turn looks whether it is in the way. It must find so twice in a row, since most
/// waits end by themselves.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// How long a job may run before it can be preempted.
#[derive(Clone, Copy)]
pub struct Turn(pub(super) Duration);

impl Default for Turn {
    /// Far longer than a request to a healthy source takes.
    fn default() -> Self {
        Self(Duration::from_secs(2))
    }
}

impl Turn {
    /// Whether `fault` says that the job was preempted, and should be made again at once. The turn then doubles.
    pub fn was_ended_by(&mut self, fault: &Fault) -> bool {
        let was_preempted = is_preemption(fault);
        if was_preempted {
            self.0 = self.0.saturating_mul(2);
        }
        was_preempted
    }
}

/// Whether `fault` says that a job was preempted.
pub fn is_preemption(fault: &Fault) -> bool {
    *fault == preempted()
}

pub(super) fn preempted() -> Fault {
    Cause::Transient.fault("the job made way for another")
}

/// Watches one running job for the end of its turn.
pub(super) struct Watch {
    started: Instant,
    next_look: Instant,
    was_in_the_way: bool,
}

impl Watch {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { started: now, next_look: now, was_in_the_way: false }
    }

    /// Ends when the job is to be preempted. It may be dropped and called again.
    pub async fn until_due(&mut self, turn: Turn, is_in_the_way: impl Fn() -> bool) {
        tokio::time::sleep(turn.0.saturating_sub(self.started.elapsed())).await;
        loop {
            sleep_until(self.next_look).await;
            self.next_look = Instant::now() + LOOK_INTERVAL;
            if std::mem::replace(&mut self.was_in_the_way, is_in_the_way()) && self.was_in_the_way {
                return;
            }
        }
    }
}
