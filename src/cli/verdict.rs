//! Whether a task that exited 0 really succeeded: that is, whether every read of its own did.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::terminal;
use crate::container::{ContainerView, Problem, token_fits};
use crate::control::{Checksums, Client, Request};
use crate::error::{Cause, Fault, Result};
use crate::fs::scratch::Refusal;
use crate::interrupt;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Verdict {
    /// Why the task has failed, whatever its exit status. It is empty if the task's reads all succeeded.
    pub problems: Vec<Problem>,
    /// Someone has removed the container and made another of the same id.
    pub is_replaced: bool,
}

/// Asks the node what went wrong for the task of `container`, which has exited.
///
/// Call it before ending the container. The question changes nothing, so it can be repeated across a crash or a reload
/// of the server, whereas the answer to a request that removed the container could be lost. A verdict that cannot be
/// learned counts as a failure.
pub fn collect(client: &Client, container: &ContainerView, has_exited_0: bool) -> Verdict {
    let gone = || Fault::other(format!("the container `{}` was removed or lost while its task ran", container.id));
    let id = container.id.clone();
    let view: Result<ContainerView> = if has_exited_0 && interrupt::received().is_none() {
        ask_until_interrupted(client, Request::View { id, checksums: Checksums::Fetch })
    } else {
        client.ask(&Request::View { id, checksums: Checksums::Await })
    };
    let is_replaced = view.as_ref().is_ok_and(|view| !token_fits(&container.token, &view.token));
    let unknown = |fault: Fault| Problem::new(fault.during("Cannot learn whether the task's reads succeeded"));
    let problems = match view {
        Ok(_) if is_replaced => vec![unknown(gone())],
        Ok(view) if view.finished => view.problems.into_iter().chain([unknown(gone())]).collect(),
        Ok(ContainerView { mut problems, .. }) => {
            problems.extend(ask_workdir(&container.workdir).filter(|loss| !tells(&problems, loss)).map(Problem::new));
            problems
        }
        Err(fault) if fault.cause == Cause::Missing => vec![unknown(gone())],
        Err(fault) => vec![unknown(fault)],
    };
    Verdict { problems, is_replaced }
}

/// The answer may wait for a download, which a signal must be able to cut short.
fn ask_until_interrupted(client: &Client, request: Request) -> Result<ContainerView> {
    let (client, (sender, answer)) = (client.clone(), mpsc::channel());
    std::thread::Builder::new().spawn(move || drop(sender.send(client.ask(&request))))?;
    loop {
        match answer.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => interrupt::check()?,
            answer => return answer.map_err(Fault::other)?,
        }
    }
}

/// Returns the loss that a working directory knows of, since a hung disk or a crash of the server may have kept it out
/// of the container's record. A limit whose error the task has seen is only told as a warning.
pub fn ask_workdir(workdir: &Path) -> Option<Fault> {
    let Refusal { fault, lost, .. } = Refusal::latest_in(workdir)?;
    if !lost {
        terminal::warning(&fault.clone().during("The task met a limit").message);
        fault.hint.iter().for_each(|hint| terminal::note(&format!("hint: {hint}")));
    }
    lost.then_some(fault)
}

pub fn tells(problems: &[Problem], fault: &Fault) -> bool {
    problems.iter().any(|problem| problem.fault == *fault)
}

pub fn report(problems: &[Problem]) {
    problems.iter().for_each(|problem| terminal::error(&problem.fault));
}
