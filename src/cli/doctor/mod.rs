//! `sidefs doctor`: whether this machine and its node can serve.

mod machine;
mod serving;
mod trial;

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use super::{node, terminal};
use crate::control::{Client, Request, Status, Unmount};
use crate::error::{During, Fault, Result, printable};
use crate::node::personal;
use crate::text;

/// How long each answer may take. A health check that hangs says nothing.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
enum Level {
    #[strum(to_string = "ok")]
    Fine,
    #[strum(to_string = "WARN")]
    Warning,
    /// The node cannot serve. YARN's health checker looks for lines that start with this word.
    #[strum(to_string = "ERROR")]
    Error,
}

struct Finding {
    level: Level,
    subject: String,
    message: String,
    hint: Option<String>,
}

impl Finding {
    fn fine(subject: &str, message: impl Into<String>) -> Self {
        Self { level: Level::Fine, subject: subject.into(), message: message.into(), hint: None }
    }

    fn problem(level: Level, subject: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { level, hint: Some(hint.into()), ..Self::fine(subject, message) }
    }

    fn node_fault(fault: Fault) -> Self {
        Self::problem(Level::Error, "node", fault.message, fault.hint.unwrap_or_else(|| READ_THE_LOG.into()))
    }

    fn print(&self) -> Result<()> {
        terminal::print(format!("{:<6} {:<12} {}", self.level, self.subject, printable(&self.message)))?;
        self.hint.iter().try_for_each(|hint| terminal::print(format!("{:<19} hint: {}", "", printable(hint))))
    }
}

const READ_THE_LOG: &str = "See the node's log: `journalctl -u sidefs`, or `v1/node.log` in its first cache directory";

pub fn check(mount: Option<&OsStr>) -> Result<()> {
    let configured = node::configured(mount)?;
    let mut findings = machine::check(configured.is_none());
    let of_node = match configured {
        Some(directory) => examine(Client::new(directory, None)),
        None => try_personal_node(),
    };
    findings.extend(of_node.unwrap_or_else(|fault| vec![Finding::node_fault(fault)]));
    findings.iter().try_for_each(Finding::print)?;
    match findings.iter().filter(|finding| finding.level == Level::Error).count() {
        0 => Ok(()),
        errors => Err(Fault::other(format!("The node cannot serve: {} failed", text::count(errors, "check")))),
    }
}

/// Fails unless the node and its mounts answer, a disk has room, and it takes new containers.
pub fn require_ready(client: &Client) -> Result<()> {
    let error = serving::check(&status_of(client.clone())?).into_iter().find(|finding| finding.level == Level::Error);
    error.map_or(Ok(()), |finding| Err(Fault::other(finding.message)))
}

fn examine(client: Client) -> Result<Vec<Finding>> {
    let mut findings = serving::check(&status_of(client.clone())?);
    if findings.iter().all(|finding| finding.level != Level::Error) {
        findings.extend(trial::check(&client));
    }
    Ok(findings)
}

fn status_of(client: Client) -> Result<Status> {
    let directory = client.directory.display().to_string();
    within_timeout(move || client.ask(&Request::Status)).ok_or_else(|| {
        Fault::other(format!("The node at `{directory}` did not answer within {TIMEOUT:?}"))
            .hint("If it stays so, kill its `sidefs internal server` process, and the node starts another")
    })?
}

/// Starts the user's own node, since nothing else proves that it can start. If it was not running, it is stopped again.
fn try_personal_node() -> Result<Vec<Finding>> {
    let directory = personal::directory()?;
    let place = directory.clone();
    let is_ours = within_timeout(move || Client::connect(&place).is_err()) == Some(true);
    if is_ours {
        node::start_personal(&directory)?;
    }
    let findings = examine(Client::new(directory.clone(), Some(node::start_personal)));
    if is_ours {
        // It refuses if a task has come meanwhile, and then leaves when it is idle.
        within_timeout(move || node::stop(&directory, Unmount::IfIdle));
    }
    findings
}

/// Runs `work` on a thread, and returns `None` if it takes too long. The thread then ends with the process.
fn within_timeout<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    within(TIMEOUT, work)
}

fn within<T: Send + 'static>(timeout: Duration, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(timeout).ok()
}

/// Runs `command`, and returns `None` if it takes too long. It is then killed with its children, but not waited for.
fn output_within(mut command: Command, timeout: Duration) -> Result<Option<Output>> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let child = command.spawn().during(|| format!("Cannot run `{}`", command.get_program().display()))?;
    let group = rustix::process::Pid::from_child(&child);
    let output = within(timeout, move || child.wait_with_output()).transpose()?;
    if output.is_none() {
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
    Ok(output)
}
