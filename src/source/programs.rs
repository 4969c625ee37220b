//! The programs that a user's settings name to issue credentials: whether they may run, and how.

use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::objects::variable;
use super::{Policy, VARIABLES};
use crate::error::{Cause, Result};
use crate::{sys, text, user_files};

/// A program may never end, as when it waits for someone to type. Its caller gives it up after this long at most.
pub const TIME_LIMIT: Duration = Duration::from_mins(1);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// What is read under the directories that variables name. A job may have mounted just one of these.
const FILES_BENEATH: &[&str] = &[
    "/.aws/config",
    "/.aws/credentials",
    "/.aws/sso/cache",
    "/.azure",
    "/.docker/config.json",
    "/config.json",
    "/containers/auth.json",
    "/.config/containers/auth.json",
];

/// Fails if the program, which `what` names, would run outside the requester's container.
pub fn check_allowed(policy: &Policy, what: &str) -> Result<()> {
    if policy.is_confined || has_other_settings() {
        return Err(Cause::Refused
            .fault(format!("{what} is not run where the node has other mounts or another network than you")));
    }
    Ok(())
}

/// Whether the requester has files of settings that the node does not. This shows a container on any node.
pub fn has_other_settings() -> bool {
    let mut places = VARIABLES.iter().filter(|it| it.leads_to_programs).filter_map(|it| variable(it.name));
    places.any(|place| {
        [""].iter().chain(FILES_BENEATH).any(|name| user_files::differs(format!("{place}{name}").as_ref()))
    })
}

/// What the program prints, if it succeeds with no input.
pub async fn output(command: Command, what: &str) -> Result<Vec<u8>> {
    match ask(command, "", what).await? {
        (status, printed) if status.success() => Ok(printed),
        (status, _) => Err(Cause::Refused.fault(format!("{what} ended with {status}"))),
    }
}

/// How the program ends and what it prints, which no fault may show, since it may hold a secret. If this is dropped,
/// the program is killed with all that it has started.
pub async fn ask(command: Command, input: &str, what: &str) -> Result<(ExitStatus, Vec<u8>)> {
    let (_wanted, unwanted) = tokio::sync::oneshot::channel::<()>();
    let (input, what) = (input.to_owned(), what.to_owned());
    let until_unwanted = async move {
        tokio::select! {
            ended = run(command, &input, &what) => ended,
            _ = unwanted => Err(Cause::Transient.fault(format!("{what} was stopped"))),
        }
    };
    // The program dies with the thread that starts it, and any of the runtime's own may end meanwhile.
    tokio::task::spawn_blocking(|| tokio::runtime::Handle::current().block_on(until_unwanted)).await?
}

async fn run(mut command: Command, input: &str, what: &str) -> Result<(ExitStatus, Vec<u8>)> {
    let failed = |error| Cause::Refused.fault(format!("cannot run {what}: {error}"));
    command.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    sys::run_in_own_session(&mut command);
    let mut running = Running(tokio::process::Command::from(command).spawn().map_err(failed)?);
    if let Some(mut stdin) = running.0.stdin.take() {
        // A program need not read its input.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let mut printed = Vec::new();
    if let Some(stdout) = running.0.stdout.take() {
        stdout.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut printed).await.map_err(failed)?;
    }
    if printed.len() as u64 > MAX_OUTPUT_BYTES {
        return Err(Cause::Refused.fault(format!("{what} printed more than {}", text::size(MAX_OUTPUT_BYTES))));
    }
    Ok((running.0.wait().await.map_err(failed)?, printed))
}

struct Running(tokio::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        // A child has an id only until it is reaped, so this cannot be another group's.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_program_that_is_given_up_is_killed_with_its_children() {
        let folder = tempfile::tempdir().unwrap();
        let (lock, started) = (folder.path().join("lock"), folder.path().join("started"));
        let mut command = Command::new("sh");
        command.args(["-c", "exec 3> $0; flock 3; sleep 100 & touch $1; wait"]).args([&lock, &started]);
        let until = async |condition: &dyn Fn() -> bool| {
            while !condition() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let has_started = || started.exists();
        tokio::select! {
            ended = output(command, "it") => panic!("{ended:?}"),
            () = until(&has_started) => {}
        }
        let is_free = || std::fs::File::open(&lock).unwrap().try_lock().is_ok();
        tokio::time::timeout(Duration::from_secs(30), until(&is_free)).await.expect("a process still has the lock");
    }
}
