//! `sidefs run`: one task, from its container's start to its end.
//!
//! It creates a container, runs the task in it, asks for the verdict, ends the container and delivers what the task
//! left. It exits 0 only if the task did, the verdict is clean and the output has arrived.

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use walkdir::{DirEntry, WalkDir};

use super::arguments::RunArguments;
use super::family::Family;
use super::guard::Guard;
use super::output::{self, Destination};
use super::progress::Meter;
use super::task::{self, OWN_FAILURE};
use super::verdict::{self, Verdict};
use super::{container, hints, links, signals, terminal};
use crate::container::{ContainerView, Leftovers, Problem};
use crate::control::{Client, Request};
use crate::error::{Fault, Result};
use crate::tree::Follow;
use crate::users::{self, Account};

/// Returns the exit status. If a signal ended the task, the process is to die of that instead.
///
/// `name_node` passes the node on to `sidefs` commands inside the task.
pub fn run(client: &Client, arguments: RunArguments, name_node: bool) -> Result<u8> {
    let RunArguments { id, link_into, keep, stop_on_error, command, resources, owner, leftovers } = arguments;
    let account = other_account(owner.user.as_deref())?;
    let job = resources.job(&owner)?;
    let output = leftovers.destination(client, &job.1.properties)?;
    if let Some(output) = &output {
        output.check_writable(account.as_ref().map_or(Follow::Any, |account| Follow::on_behalf_of(account.uid)))?;
    }
    let container = container::create_for(client, id, job, link_into.as_deref(), !keep)?;

    let mut task = task::command(&container, &command);
    task.envs(name_node.then_some(("SIDEFS_MOUNT", &client.directory)));
    task.envs(
        account
            .iter()
            .flat_map(|it| [("HOME", it.home.as_os_str()), ("USER", it.name.as_ref()), ("LOGNAME", it.name.as_ref())]),
    );
    let meter = Meter::new(client, Some(container.id.clone())).filter(|_| !container.entries.is_empty());
    let guard = stop_on_error.then(|| Guard::register(client, &container.id, std::process::id() as i32)).transpose()?;
    let family = Family::found()?;
    let outcome =
        task::execute(task, &family, (!keep).then(|| (client.clone(), container.id.clone())), account, meter, guard);
    outcome.iter().filter_map(ExitStatus::signal).for_each(signals::inherit);
    let unshipped =
        if outcome.as_ref().is_ok_and(|status| !status.success()) { hints::unshipped(&container) } else { Vec::new() };

    let has_exited_0 = outcome.as_ref().is_ok_and(ExitStatus::success);
    let has_output_at_stake = has_exited_0 && !keep && !leftovers.discard;
    let unfinished =
        has_output_at_stake.then(|| await_survivors(client, &container, &family, output.is_some()).err()).flatten();
    let Verdict { mut problems, is_replaced } = verdict::collect(client, &container, has_exited_0);
    problems.extend(unfinished.map(Problem::new));
    // Another container may have taken the id, and with it the targets of the links.
    if container.link_into.is_some() && !is_replaced {
        links::remove(&container);
    }
    let delivered = if keep {
        terminal::note(&format!("Kept the container `{}` at `{}`", container.id, container.workdir.display()));
        output::keep(client, &container)
    } else {
        let output = output.unwrap_or_else(|| Destination::Directory(format!("./sidefs-{}", container.id).into()));
        finish(client, &container, leftovers.discard, &output, &problems)
    };
    let failed_resource = !problems.is_empty();
    let status = match outcome {
        Ok(status) => task::exit_code(status),
        Err(_) if failed_resource => OWN_FAILURE,
        Err(error) => hints::explain_start_failure(&container, &command[0], &error),
    };
    verdict::report(&problems);
    delivered.as_ref().err().into_iter().for_each(terminal::error);
    if status != 0 {
        hints::suggest_shipping(&unshipped);
        hints::warn_of_late_option(&command);
    }
    Ok(if status == 0 && (failed_resource || delivered.is_err()) { OWN_FAILURE } else { status })
}

/// The task must run as the user who owns its working directory.
fn other_account(user: Option<&str>) -> Result<Option<Account>> {
    let own = rustix::process::geteuid();
    let account = user.map(users::find).transpose()?.filter(|account| account.uid != own.as_raw());
    if account.is_some() && !own.is_root() {
        return Err(Fault::other("Only root can run a task as another user").hint(
            "A service user makes the container with `sidefs container create --user`, and starts the task itself",
        ));
    }
    Ok(account)
}

/// Processes that outlive the task may still be making its output from its entries, so they are given a moment.
/// Fails if one is still writing then, since it is about to lose its directory and its output may never be whole.
fn await_survivors(client: &Client, container: &ContainerView, family: &Family, expects_output: bool) -> Result<()> {
    let has_output = || {
        let leftovers = client.ask::<Vec<OsString>>(&Request::Leftovers { id: container.id.clone() });
        leftovers.is_ok_and(|leftovers| !leftovers.is_empty())
    };
    let may_make_output = || expects_output || family.works_in(&container.workdir) || has_output();
    if !family.has_survivors() {
        return Ok(());
    }
    let hint = "If they make output, have the task `wait` for them";
    if may_make_output() {
        let halfway = SystemTime::now() + output::WRITER_TIMEOUT / 2;
        if family.await_survivors(output::WRITER_TIMEOUT) {
            return Ok(());
        }
        // Delivery looks after a file that is merely open. Its writer is at risk only if it has entries to lose.
        let open = || family.file_being_written_in(&container.workdir).filter(|_| !container.entries.is_empty());
        if let Some(file) = open().or_else(|| changed_since(halfway, &container.workdir)) {
            let message = format!("The task left processes running, and one is still writing `{}`", file.display());
            return Err(Fault::other(message).hint(hint));
        }
    }
    terminal::warning("The task left processes running. They lose its working directory and its entries now");
    terminal::note(&format!("hint: {hint}"));
    Ok(())
}

/// The name of something under `workdir` that has changed between `start` and now.
fn changed_since(start: SystemTime, workdir: &Path) -> Option<PathBuf> {
    // Unlike the time of modification, this one cannot be set, as `cp -p` and `tar` do.
    let status_changed = |it: Metadata| UNIX_EPOCH + Duration::new(it.ctime().max(0) as u64, it.ctime_nsec() as u32);
    let is_fresh = |time: SystemTime| (start..=SystemTime::now()).contains(&time);
    let has_changed = |entry: &DirEntry| entry.path().symlink_metadata().map(status_changed).is_ok_and(is_fresh);
    let changed = WalkDir::new(workdir).min_depth(1).into_iter().flatten().find(has_changed)?;
    Some(changed.path().strip_prefix(workdir).ok()?.to_owned())
}

/// Ends the container, and delivers what the task left unless that is to be discarded. A loss is a failure here only
/// if it is not among the problems that the caller has `told`.
pub fn finish(
    client: &Client,
    container: &ContainerView,
    discard: bool,
    output: &Destination,
    told: &[Problem],
) -> Result<()> {
    let leftovers = if discard { Leftovers::Discard } else { Leftovers::Keep };
    let id = &container.id;
    match container::end(client, id, Some(&container.token), leftovers) {
        Ok(Some(mut answer)) => {
            answer.value.loss.take_if(|loss| verdict::tells(told, loss));
            output::deliver_to(client, &answer.value, answer.descriptor, output)
        }
        Ok(None) => Ok(()),
        Err(fault) => {
            let hint =
                format!("Any output is kept; once the node runs, use `sidefs container remove {id} --output DIR`");
            Err(fault.during("Cannot finish the task").hint(hint))
        }
    }
}
