//! Requests that must wait: they leave the FUSE threads free, and end when their caller is killed.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fuser::Errno;
use tokio::runtime::Handle;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Signals that do not end a process even when it has no handler for them.
const HARMLESS: [i32; 8] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

/// Gives `reply` the result of `work`: on this thread if it is ready, else later.
pub fn answer<T: Send + 'static>(
    runtime: &Handle,
    caller: u32,
    work: impl Future<Output = Result<T, Errno>> + Send + 'static,
    reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
) {
    let _context = runtime.enter();
    let mut work = Box::pin(work);
    if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return reply(result);
    }
    runtime.spawn(async move {
        reply(tokio::select! {
            result = work => result,
            () = killed(caller) => Err(Errno::EINTR),
        });
    });
}

/// The kernel's interrupt message comes once and names no signal, so the caller's pending signals are watched instead.
async fn killed(thread: u32) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if std::fs::read_to_string(format!("/proc/{thread}/status")).is_ok_and(|status| has_fatal_signal(&status)) {
            return;
        }
    }
}

fn has_fatal_signal(status: &str) -> bool {
    let mask = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.and_then(|value| u64::from_str_radix(value.trim(), 16).ok()).unwrap_or(0)
    };
    let harmless = HARMLESS.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
    (mask("SigPnd:") | mask("ShdPnd:")) & !(mask("SigBlk:") | mask("SigIgn:") | mask("SigCgt:") | harmless) != 0
}
