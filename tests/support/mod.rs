//! What tests and benchmarks share: a real node in a temporary directory, and a loopback origin.
// Each test program uses its own part of this.
#![allow(dead_code, unused_imports, clippy::unwrap_used)]

mod command;
mod node;
mod origin;
mod task;

use std::io::Write;
use std::time::{Duration, Instant};

pub use command::{Outcome, Run, shell};
pub use node::{Node, Sandbox, User, private_mounts_with_fuse, private_network};
pub use origin::{Link, Origin, Quirks, Request, Trouble};
pub use task::Task;

// This is not in `origin`, which the library's own tests use without the rest.
impl Origin {
    /// Serves copies of a sandbox's files.
    pub fn copy(&self, from: &Sandbox, names: &[&str]) {
        names.iter().for_each(|name| drop(self.put(name, std::fs::read(from.path(name)).unwrap())));
    }
}

/// Says that a test did not run, past the test runner's capture. With `SIDEFS_TEST_ALL=1` it fails instead.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("SIDEFS_TEST_ALL").is_none_or(|all| all != "1"), "the test cannot run: {reason}");
    say_skipped(reason);
}

/// The same for what `scripts/test` cannot provide, so it never fails.
pub fn say_skipped(reason: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("\nSKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// False, after saying so, if the test must be skipped.
pub fn needs_root() -> bool {
    if !is_root() {
        skip("it needs root");
    }
    is_root()
}

/// False, after saying so, if the test must be skipped.
pub fn needs(programs: &[&str]) -> bool {
    let missing = programs.iter().find(|program| shell(&format!("command -v {program}")).run().code != 0);
    missing.inspect(|program| skip(&format!("it needs `{program}`; `scripts/test` installs it"))).is_none()
}

/// The code block of a Markdown page that holds `text`, so that what the docs say is what is run.
#[track_caller]
pub fn example<'a>(page: &'a str, text: &str) -> &'a str {
    let block = page.split("```").skip(1).step_by(2).find(|block| block.contains(text));
    block.expect("the page should have this example").split_once('\n').unwrap().1
}

pub fn random_bytes(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Compresses to about a half, with references that reach far back.
pub fn random_text(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = hex::encode(random_bytes(length.div_ceil(2), seed)).into_bytes();
    let mut random = fastrand::Rng::with_seed(seed);
    for at in (32_000..length.saturating_sub(40)).step_by(200) {
        let from = at - random.usize(40..32_000);
        bytes.copy_within(from..from + 40, at);
    }
    bytes.truncate(length);
    bytes
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "this never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn errno<T>(result: std::io::Result<T>) -> i32 {
    result.err().expect("the call should have failed").raw_os_error().unwrap()
}

pub fn signal(pid: i64, signal: rustix::process::Signal) {
    let _ = rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal);
}

/// The ids of a process's children.
///
/// Every process is asked for its parent. The kernel's lists of children are by thread, and miss a child whose thread
/// ends while they are read, as the server's thread for a request does.
pub fn children(pid: i64) -> Vec<i64> {
    let parent_of = |child: &i64| {
        let stat = std::fs::read(format!("/proc/{child}/stat")).ok()?;
        String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse::<i64>().ok()
    };
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let ids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(|child| parent_of(child) == Some(pid)).collect()
}
