//! One YARN container, from the last line of its launch script to its end.
//!
//! This process stays as the command's parent. The node watches it, so the resources are released however it ends and
//! whether or not the NodeManager runs. Its standard error is `prelaunch.err`, which YARN puts in the diagnostics.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use clap::ValueEnum;
use nix::sys::signal::SigSet;
use rustix::process::{Pid, WaitOptions, getpid};

use super::{Launch, entry};
use crate::cli::family::Family;
use crate::cli::guard::Guard;
use crate::cli::task::{OWN_FAILURE, exit_code};
use crate::cli::{container, terminal, verdict};
use crate::container::{ContainerView, Job, Leftovers, Problem};
use crate::control::{Client, Owner};
use crate::error::{During, Fault, Result};
use crate::resource::FetchMode;
use crate::worker::{credential_environment, login_variables, site_variables};

pub fn run(client: &Client, arguments: Launch) -> Result<u8> {
    let is_entry = |(name, _): &(OsString, OsString)| name.to_string_lossy().starts_with(entry::VARIABLE_PREFIX);
    let mut variables: Vec<_> = std::env::vars_os().filter(is_entry).collect();
    variables.sort();
    let container = create(client, &arguments, variables.iter().map(|(_, value)| value))?;

    let mut task = Command::new(&arguments.command[0]);
    task.args(&arguments.command[1..]);
    variables.iter().for_each(|(name, _)| _ = task.env_remove(name));
    // The links lead straight to the resources, as YARN's do.
    let linked = container.entries.iter().try_for_each(|it| entry::link(&it.name, &it.path));
    let outcome = linked.and_then(|()| supervise(client, &container.id, &mut task));

    let problems = match &outcome {
        Ok(Outcome::Stopped(problems)) => problems.clone(),
        Ok(Outcome::Exited(status)) => verdict::collect(client, &container, status.success()).problems,
        Err(_) => verdict::collect(client, &container, false).problems,
    };
    verdict::report(&problems);
    // If this fails, the node ends the container when this process has gone.
    let _ = container::end(client, &container.id, Some(&container.token), Leftovers::Discard);
    Ok(match outcome? {
        Outcome::Exited(status) if !status.success() || problems.is_empty() => exit_code(status),
        Outcome::Exited(_) => OWN_FAILURE,
        Outcome::Stopped(_) => {
            terminal::note("The container was stopped, so that its task cannot report success without that read");
            OWN_FAILURE
        }
    })
}

enum Outcome {
    Exited(ExitStatus),
    Stopped(Vec<Problem>),
}

fn create<'a>(
    client: &Client,
    arguments: &Launch,
    entries: impl Iterator<Item = &'a OsString>,
) -> Result<ContainerView> {
    let fetch = match std::env::var("SIDEFS_FETCH").unwrap_or_default().trim() {
        "" => None,
        mode => Some(FetchMode::from_str(mode, true).map_err(Fault::other).during(|| "In `SIDEFS_FETCH`")?),
    };
    let declarations: Vec<_> =
        entries.map(|it| entry::declaration(&it.to_string_lossy(), fetch)).collect::<Result<_>>()?;
    let (job_user, mut environment) = (entry::decode(&arguments.job_user), credential_environment());
    environment.extend(site_variables());
    environment.extend(login_variables(declarations.iter().map(|it| it.uri.url.scheme())));
    // Without Kerberos, this is how YARN's localizer would have introduced itself.
    environment.insert("HADOOP_USER_NAME".into(), job_user.clone());
    environment.extend(arguments.hadoop_conf.iter().map(|it| ("HADOOP_CONF_DIR".into(), it.display().to_string())));
    let owner = Owner {
        app: Some(arguments.app.clone()),
        label: Some(job_user),
        environment,
        is_unattended: true,
        ..Owner::default()
    };

    // YARN launches a container again under the same id, maybe before the node has seen the last launch end.
    container::end(client, &arguments.id, None, Leftovers::Discard)?;
    let job = Job { declarations, ..Job::default() };
    container::with_free_id(&arguments.id, |id| {
        container::create_for(client, Some(id), (job.clone(), owner.clone()), None, true)
    })
}

/// Waits for the task, but kills it at its first failed read. MapReduce takes a task's word that it succeeded, so
/// failing the container afterwards would be too late.
fn supervise(client: &Client, id: &str, task: &mut Command) -> Result<Outcome> {
    let family = Family::found()?;
    let guard = Guard::register(client, id, getpid().as_raw_pid())?;
    let child = Pid::from_child(&task.spawn().during(|| "Cannot run the container's command")?);
    // YARN signals the whole process group. Passing a signal on would deliver it twice.
    SigSet::all().thread_block().map_err(Fault::other)?;
    let watch = guard.watch_family(family)?;
    loop {
        if let Some((_, status)) = rustix::process::wait(WaitOptions::empty())?.filter(|(pid, _)| *pid == child) {
            let exited = Outcome::Exited(ExitStatus::from_raw(status.as_raw()));
            return Ok(watch.finish().map_or(exited, Outcome::Stopped));
        }
    }
}
