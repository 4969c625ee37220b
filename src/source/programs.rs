//! The programs that a user's settings name to issue credentials: whether they may run, and how.

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;

use super::Policy;
use super::objects::variable;
use crate::error::{Cause, Result};
use crate::sys;

/// These lead to the files that name programs.
const PLACES: [&str; 7] = [
    "HOME",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AZURE_CONFIG_DIR",
    "DOCKER_CONFIG",
    "REGISTRY_AUTH_FILE",
    "XDG_RUNTIME_DIR",
];
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Fails if the program, which `what` names, would run outside the requester's container.
pub fn check_allowed(policy: &Policy, what: &str) -> Result<()> {
    // A worker reads through `/proc` the files that only the requester has. This shows a container on any node.
    let has_other_files = PLACES.into_iter().filter_map(variable).any(|path| path.starts_with("/proc/self/fd/"));
    if policy.is_confined || has_other_files {
        return Err(Cause::Refused
            .fault(format!("{what} is not run where the node has other mounts or another network than you")));
    }
    Ok(())
}

/// What the program prints, which no fault shows, since it may hold a secret. If this is dropped, the program is killed
/// with all that it has started.
pub async fn output(command: Command, what: &'static str) -> Result<Vec<u8>> {
    let (_wanted, unwanted) = tokio::sync::oneshot::channel::<()>();
    let until_unwanted = async move {
        tokio::select! {
            printed = run(command, what) => printed,
            _ = unwanted => Err(Cause::Transient.fault(format!("{what} was stopped"))),
        }
    };
    // The program dies with the thread that starts it, and any of the runtime's own may end meanwhile.
    tokio::task::spawn_blocking(|| tokio::runtime::Handle::current().block_on(until_unwanted)).await?
}

async fn run(mut command: Command, what: &str) -> Result<Vec<u8>> {
    let failed = |error| Cause::Refused.fault(format!("cannot run {what}: {error}"));
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    sys::run_in_own_session(&mut command);
    let mut running = Running(tokio::process::Command::from(command).spawn().map_err(failed)?);
    let mut printed = Vec::new();
    if let Some(stdout) = running.0.stdout.take() {
        stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut printed).await.map_err(failed)?;
    }
    match running.0.wait().await.map_err(failed)? {
        status if status.success() => Ok(printed),
        status => Err(Cause::Refused.fault(format!("{what} ended with {status}"))),
    }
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
    use std::time::Duration;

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
