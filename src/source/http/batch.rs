//! The requests that one job makes at once, as when it looks at a file and at the directories above it.
//!
//! The scheduler counts them as one, and would only try the whole job again. At a server that allows one connection they
//! would refuse each other every time. So after the first refusal they go one at a time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{RequestBuilder, Response};
use tokio::sync::RwLock;

use super::Load;
use crate::error::{Cause, Outlook, Result};

/// Before each further try of a refused request. The connection is free only once the last answer has been read.
const PAUSES: [Duration; 3] = [Duration::from_millis(5), Duration::from_millis(50), Duration::from_millis(500)];

tokio::task_local! {
    static BATCH: Arc<Batch>;
}

#[derive(Default)]
struct Batch {
    manner: Mutex<Manner>,
    gate: RwLock<()>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Manner {
    /// No two requests have overlapped, so a refusal is not the job's own doing.
    #[default]
    Single,
    Parallel,
    Serial,
    /// Going one at a time has not helped.
    GivenUp,
}

/// Runs `job`, whose requests form one batch.
pub async fn as_batch<T>(job: impl Future<Output = T>) -> T {
    BATCH.scope(Arc::default(), job).await
}

/// Sends `request` with `send`, and again if the other requests of its batch may have crowded it out.
pub(super) async fn send_among_others<F>(
    request: RequestBuilder,
    send: impl Fn(RequestBuilder) -> F,
) -> Result<Response>
where
    F: Future<Output = Result<Response>>,
{
    let Ok(batch) = BATCH.try_with(Arc::clone) else { return send(request).await };
    // The scope has one reference, and each request under way another.
    if Arc::strong_count(&batch) > 2 {
        batch.change(Manner::Single, Manner::Parallel);
    }
    let mut pauses = PAUSES.into_iter();
    let mut alone = None;
    loop {
        let Some(copy) = request.try_clone() else { return send(request).await };
        if alone.is_none() && batch.is(Manner::Serial) {
            alone = Some(batch.gate.write().await);
        }
        let together = if alone.is_none() { Some(batch.gate.read().await) } else { None };
        let answer = send(copy).await;
        drop(together);
        if !is_crowded_out(&answer) {
            return answer;
        }
        batch.change(Manner::Parallel, Manner::Serial);
        match pauses.next().filter(|_| batch.is(Manner::Serial)) {
            Some(pause) => tokio::time::sleep(pause).await,
            None => {
                batch.change(Manner::Serial, Manner::GivenUp);
                return answer;
            }
        }
    }
}

impl Batch {
    fn is(&self, manner: Manner) -> bool {
        *self.manner.lock() == manner
    }

    fn change(&self, from: Manner, to: Manner) {
        let mut manner = self.manner.lock();
        if *manner == from {
            *manner = to;
        }
    }
}

/// Such a server hangs up or says that it is overloaded. A wait that it states is for the scheduler to keep.
fn is_crowded_out(answer: &Result<Response>) -> bool {
    match answer {
        Ok(response) => Load::of(response) == Load::Overloaded(Duration::ZERO),
        Err(fault) => fault.cause == Cause::Transient && fault.outlook != Outlook::Unreachable,
    }
}
