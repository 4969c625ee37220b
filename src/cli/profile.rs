//! `sidefs index --profile`: running a command on a fresh copy of an archive, to see what it reads.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use super::family::Family;
use super::output::Destination;
use super::{container, run, signals, task, terminal, verdict};
use crate::archive::Profile;
use crate::container::{ContainerView, Job};
use crate::control::{self, Client, Request};
use crate::error::{During, Fault, Result};
use crate::resource::{Declaration, FetchMode, Kind, Uri, Visibility};
use crate::text;

/// Returns the profile, and whether what the command made was moved to the current directory.
pub fn record(
    client: &Client,
    index: &Path,
    name: &str,
    command: &[OsString],
) -> Result<(Result<Profile>, Result<()>)> {
    let url = url::Url::from_file_path(index).map_err(|()| Fault::other("the index has no absolute path"))?;
    // In an application of its own, so that the kernel has none of it cached and nothing stays behind.
    let declaration = Declaration {
        name: Some(name.to_owned()),
        visibility: Some(Visibility::Application),
        fetch: FetchMode::Demand,
        ..Declaration::new(Uri { url, bare: true }, Kind::Archive)
    };
    declaration.check()?;
    let job = Job { declarations: vec![declaration], ..Job::default() };
    let container = container::create_for(client, None, (job, control::Owner::default()), None, true)?;
    let take_reads = || client.ask::<Option<Profile>>(&Request::RecordReads { id: container.id.clone() });
    let links = link_own_directory(&container);
    let outcome = take_reads().and_then(|_| {
        let task = task::command(&container, command);
        let status =
            task::execute(task, &Family::found()?, Some((client.clone(), container.id.clone())), None, None, None);
        // A Ctrl-C must also stop a shell's loop around this command.
        status
            .iter()
            .filter_map(ExitStatus::signal)
            .filter(|signal| *signal == libc::SIGINT)
            .for_each(signals::inherit);
        Ok((status.during(|| format!("cannot run `{}`", command[0].display()))?, take_reads()?))
    });
    for (link, target) in links {
        if link.read_link().is_ok_and(|found| found == target) {
            let _ = std::fs::remove_file(link);
        }
    }
    let mut problems =
        verdict::collect(client, &container, outcome.as_ref().is_ok_and(|(status, _)| status.success())).problems;
    problems.truncate(1);
    let delivered = run::finish(client, &container, false, &Destination::Directory(".".into()), &problems);
    let failed_read = problems.into_iter().next().map(|problem| problem.fault);
    Ok((failed_read.map_or(outcome, Err).and_then(|outcome| judge(outcome, name)), delivered))
}

fn judge(outcome: (ExitStatus, Option<Profile>), name: &str) -> Result<Profile> {
    match outcome {
        (status, _) if !status.success() => Err(Fault::other(format!("the command failed ({status})"))),
        (_, None) => Err(Fault::other("the node was restarted during the command").hint("Try again")),
        (_, Some(reads)) if reads.is_empty() => Err(Fault::other("the command read nothing of the archive")
            .hint(format!("It finds the archive's members under `{name}/`; choose that name with `--name`"))),
        (_, Some(reads)) => {
            let bytes = reads.iter().map(|(_, range)| range.end - range.start).sum();
            terminal::note(&format!("Recorded {} ({})", text::count(reads.len(), "read"), text::size(bytes)));
            Ok(reads)
        }
    }
}

/// Lets the command find the caller's files, such as its script. Returns the links and their targets.
///
/// The archive is not linked the other way, since it was often packed from a directory of the very same name.
fn link_own_directory(container: &ContainerView) -> Vec<(PathBuf, PathBuf)> {
    let entries = std::env::current_dir().and_then(std::fs::read_dir).into_iter().flatten().flatten();
    let mut links: Vec<_> = entries.map(|entry| (container.workdir.join(entry.file_name()), entry.path())).collect();
    links.retain(|(link, target)| std::os::unix::fs::symlink(target, link).is_ok());
    links
}
