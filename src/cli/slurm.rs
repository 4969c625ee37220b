//! Slurm's task prolog and epilog. Both run as the job's user.
//!
//! The container is made in the task prolog because only that hook has the job's environment, with its credentials,
//! and because its failure fails the job, where a failed prolog drains the node.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use nix::sys::signal::SigSet;
use rustix::stdio::{dup2_stderr, dup2_stdout};

use super::arguments::{Owner, Resources};
use super::guard::{Guard, kill_trees};
use super::{container, output, terminal, verdict};
use crate::container::{ContainerView, Leftovers, Summary, environment};
use crate::control::{Client, Request};
use crate::error::{During, Fault, Result};
use crate::resource::{Declaration, manifest};
use crate::{sys, text, users};

/// This variable holds the manifest itself, since a file could be rewritten between the starts of two machines.
const MANIFEST: &str = "SIDEFS_MANIFEST";
const HOW_TO_SUBMIT: &str = "Submit with `SIDEFS_MANIFEST=$(sidefs manifest --files ...) sbatch ...`";
/// Before 22.05.1, Slurm cuts a longer line of a task prolog's output, and takes the rest for the next line.
const SHORT_LINE_BYTES: usize = 4093;
/// Later ones refuse only a variable that takes 128 KiB with its closing NUL.
const LONG_LINE_BYTES: usize = "export ".len() + (128 << 10) - 2;

#[derive(Subcommand)]
pub enum SlurmHook {
    /// Make the job's container if this node has none yet, and print the task's variables
    TaskProlog {
        #[arg(long, env = "SLURM_JOB_ID")]
        job: u64,
        /// The process that becomes the task, to be killed at its first failed read
        #[arg(long, env = "SLURM_TASK_PID")]
        task: Option<i32>,
        /// Slurm is 22.05.1 or later, and so reads lines of over 4 KiB
        #[arg(long)]
        long_lines: bool,
    },
    /// Release the job's containers, and move what their tasks left
    Epilog {
        #[arg(long, env = "SLURM_JOB_ID")]
        job: u64,
        /// The first component of the heterogeneous job that this job is part of
        #[arg(long, env = "SLURM_HET_JOB_ID")]
        leader: Option<u64>,
        #[arg(long, env = "SLURMD_NODENAME")]
        node: PathBuf,
        #[arg(long, env = "SLURM_JOB_WORK_DIR")]
        job_directory: Option<PathBuf>,
    },
}

pub fn run(client: &Client, hook: SlurmHook) -> Result<()> {
    match hook {
        SlurmHook::TaskProlog { job, task, long_lines } => {
            sys::close_inherited_descriptors();
            let app = application_of_task(job, task);
            let container = job_container(client, &app).during(|| "Cannot give the job its sidefs entries")?;
            task.into_iter()
                .try_for_each(|task| start_guard(client, &container, task).during(|| "Cannot guard the task"))?;
            export_variables(client, &container, if long_lines { LONG_LINE_BYTES } else { SHORT_LINE_BYTES })
        }
        SlurmHook::Epilog { job, leader, node, job_directory } => {
            let apps: Vec<String> = [application(job)].into_iter().chain(leader.map(whole_application)).collect();
            release(client, &apps, &node, job_directory.as_deref())
        }
    }
}

fn application(job: u64) -> String {
    format!("slurm-{job}")
}

/// The application of those tasks of a heterogeneous job whose component is not known. Any component's epilog ends it.
fn whole_application(leader: u64) -> String {
    format!("slurm-{leader}-het")
}

/// Each component of a heterogeneous job ends by itself, with an epilog under its own id, and two may share a node.
/// But all tasks are told the leader's id. Only the title that a task has until it starts gives its component's.
fn application_of_task(job: u64, task: Option<i32>) -> String {
    if std::env::var_os("SLURM_HET_SIZE").is_none() {
        return application(job);
    }
    let title = task.and_then(|task| std::fs::read_to_string(format!("/proc/{task}/cmdline")).ok());
    let component = title.and_then(|title| title.strip_prefix("slurmstepd: [")?.split_once('.')?.0.parse().ok());
    component.map_or_else(|| whole_application(job), application)
}

/// The tasks of a job share one container on each node, which the first of them makes.
fn job_container(client: &Client, app: &str) -> Result<ContainerView> {
    let json = std::env::var(MANIFEST).unwrap_or_default();
    let restarts: u32 = std::env::var("SLURM_RESTART_COUNT").ok().and_then(|it| it.parse().ok()).unwrap_or(0);
    // The digest gives a step with another manifest its own container.
    let id = format!("{app}.{restarts}-{:.10}", text::sha256(json.as_bytes())?);
    let existing = || -> Result<Option<ContainerView>> {
        let found = own_containers(client)?
            .into_iter()
            .find(|it| it.app == app && it.state == "live" && it.id.starts_with(&id));
        found.map(|found| client.ask(&Request::view(found.id))).transpose()
    };
    if let Some(container) = existing()? {
        return Ok(container);
    }
    let resources = Resources { declared: pinned_declarations(&json)?, ..Resources::default() };
    let owner = Owner { app: Some(app.to_owned()), user: None };
    container::with_free_id(&id, |id| {
        // Another task may have been quicker.
        container::create(client, Some(id), &resources, &owner, None, false).or_else(|fault| existing()?.ok_or(fault))
    })
}

/// Slurm takes a task's exit status from the task itself, so one that would swallow an error has to be killed.
///
/// The guard gets its own session and none of our streams, since Slurm reads the prolog's output to its end and then
/// kills the prolog's process group. It lives as long as the task.
fn start_guard(client: &Client, container: &ContainerView, task: i32) -> Result<()> {
    let guard = Guard::register(client, &container.id, task)?;
    let exit = crate::procfs::Exit::of(task)?;
    let watch = move || -> Result<()> {
        rustix::process::setsid()?;
        // `scancel --signal` is meant for the task.
        SigSet::all().thread_block().map_err(Fault::other)?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdout(&null)?;
        dup2_stderr(&null)?;
        let watch = guard.watch(move |problems| {
            let errors =
                OpenOptions::new().append(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/{task}/fd/2"));
            let _ = errors.map(dup2_stderr);
            verdict::report(problems);
            terminal::note("sidefs is stopping the task, so that it cannot report success");
            kill_trees(vec![task]);
        })?;
        while !exit.comes_within(Duration::MAX) {}
        watch.finish();
        Ok(())
    };
    Ok(sys::fork(move || watch().is_err().into()).map(drop)?)
}

/// This user's containers. Root sees everyone's, and anyone can use a job's name.
///
/// They are chosen by number, since under `nss_slurm` a task knows its user's name and the node does not.
fn own_containers(client: &Client) -> Result<Vec<Summary>> {
    let (mut containers, own): (Vec<Summary>, _) =
        (client.ask(&Request::Containers)?, rustix::process::geteuid().as_raw());
    containers
        .retain(|container| container.uid.map_or_else(|| container.user == users::name_of(own), |uid| uid == own));
    Ok(containers)
}

/// Reads the manifest, and requires pins. A job's machines do not talk to each other, so only pins make them agree.
fn pinned_declarations(json: &str) -> Result<Vec<Declaration>> {
    if !json.trim_start().starts_with('{') {
        let problem = if json.is_empty() {
            "is empty, as it is when `sidefs manifest` fails"
        } else {
            "is not a manifest's JSON"
        };
        return Err(Fault::other(format!("`{MANIFEST}` {problem}")).hint(HOW_TO_SUBMIT));
    }
    let base = std::env::current_dir().unwrap_or_default();
    let declarations = manifest::parse(json, &base).during(|| format!("invalid `{MANIFEST}`"))?;
    match declarations.iter().find(|it| !it.pin.names_a_version() && it.pin.sha256.is_none()) {
        Some(loose) => {
            Err(Fault::other(format!("`{}` is not pinned, so nodes could see different versions", loose.uri))
                .hint(format!("{HOW_TO_SUBMIT}, adding `--checksum` if the source tells no version")))
        }
        None => Ok(declarations),
    }
}

/// The prolog's line that sets a variable, unless Slurm would misread it. Slurm knows no quoting.
fn export_line(name: &str, value: &OsStr, max_bytes: usize) -> Option<Vec<u8>> {
    let line = [b"export ", name.as_bytes(), b"=", value.as_bytes()].concat();
    (line.len() <= max_bytes && !line.contains(&b'\n')).then_some(line)
}

fn export_variables(client: &Client, container: &ContainerView, max_line_bytes: usize) -> Result<()> {
    // A step inherits the batch script's, whose paths are another node's.
    if std::env::var_os("SIDEFS_WORKDIR").is_some() {
        environment::property_names().try_for_each(|name| terminal::print(format!("unset {name}")))?;
    }
    let mut variables = container::environment_of(container);
    variables.push(("SIDEFS_MOUNT".to_owned(), client.directory.clone().into()));
    let mut omitted = Vec::new();
    for (name, value) in &variables {
        match export_line(name, value, max_line_bytes) {
            Some(line) => terminal::print(line)?,
            None => omitted.push(name.as_str()),
        }
    }
    // A warning lands in the job's standard output, which is too high a price for Hadoop's properties.
    omitted.retain(|name| environment::property_names().all(|property| property != *name));
    if !omitted.is_empty() && std::env::var_os("SLURM_LOCALID").is_none_or(|rank| rank == "0") {
        terminal::warning(&format!(
            "Slurm cannot pass on these values, for their length or a newline: {}",
            omitted.join(", ")
        ));
        terminal::note("hint: In the task, run `set -a; eval \"$(sidefs container env \"${SIDEFS_WORKDIR##*/}\")\"`");
    }
    Ok(())
}

/// Ends all of the job's containers and only then moves their output, since a move may be slow and be cut short.
fn release(client: &Client, apps: &[String], node: &Path, job_directory: Option<&Path>) -> Result<()> {
    let mut containers = own_containers(client)?;
    containers.retain(|container| apps.contains(&container.app));
    let endings: Vec<_> =
        containers.iter().map(|it| container::end_for_delivery(client, &it.id, None, Leftovers::Keep)).collect();
    // Root must name itself, or it could finish another user's. A user who has no name here cannot be named.
    let user = users::find(&rustix::process::geteuid().to_string()).ok().map(|account| account.name);
    let finish = |app: &String| client.ask(&Request::FinishApp { app: app.clone(), user: user.clone() });
    let mut results: Vec<Result<()>> = apps.iter().map(finish).collect();
    results.extend(endings.into_iter().map(|ending| {
        let Some(answer) = ending?.filter(|answer| !answer.value.leftovers.is_empty()) else { return Ok(()) };
        let id = &answer.value.kept_in;
        let directory = job_directory
            .ok_or_else(|| Fault::other(format!("Slurm names no directory for the job; its output stays in `{id}`")))?;
        // The job may have ended with status 0, so the name is all that its user sees of a loss.
        let name = if answer.value.loss.is_some() { &node.with_added_extension("incomplete") } else { node };
        output::deliver(client, &answer.value, answer.descriptor, &directory.join(format!("sidefs-{id}")).join(name))
    }));
    let mut faults = results.into_iter().filter_map(Result::err);
    let returned = faults.next_back();
    faults.for_each(|fault| terminal::error(&fault));
    returned.map_or(Ok(()), Err)
}
