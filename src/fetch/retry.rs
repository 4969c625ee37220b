//! When a failed step is tried again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::error::{Cause, Fault, Result};

const FIRST_DELAY: Duration = Duration::from_millis(25);
const RETRIES: usize = 7;

pub struct Retry {
    delays: ExponentialBackoff,
}

impl Default for Retry {
    fn default() -> Self {
        let policy = ExponentialBuilder::new().with_min_delay(FIRST_DELAY).with_max_times(RETRIES).with_jitter();
        Self { delays: policy.build() }
    }
}

impl Retry {
    /// Waits for the next try, or gives up. A try that got somewhere starts the count afresh.
    pub async fn after(&mut self, fault: Fault, progressed: bool) -> Result<()> {
        if progressed {
            *self = Self::default();
        }
        if fault.cause != Cause::Passing && !(fault.cause == Cause::Silent && progressed) {
            return Err(fault);
        }
        let Some(delay) = self.delays.next() else {
            // No longer passing, so that an outer step does not multiply the tries.
            let message = format!("{}, {} times in a row", fault.message, RETRIES + 1);
            return Err(Fault { cause: Cause::Other, message, ..fault });
        };
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

pub async fn retrying<T, F: Future<Output = Result<T>>>(mut step: impl FnMut() -> F) -> Result<T> {
    let mut retry = Retry::default();
    loop {
        match step().await {
            Ok(value) => return Ok(value),
            Err(fault) => retry.after(fault, false).await?,
        }
    }
}
