//! Moving what a task left to where its user wants it.
//!
//! Delivery goes in rounds. Each takes an [`Inventory`], makes it durable at the [`Destination`], and only then deletes
//! from the container what arrived and has not changed since. What a process that outlived the task has made meanwhile
//! is left for the next round. So wherever delivery stops, each file is whole in at least one of the two places, and
//! delivering again finishes the job. Nothing is ever overwritten.

mod attributes;
mod destination;
mod durable;
mod inventory;
mod local;
mod parallel;
mod partial;
mod remote;
mod removal;
mod settled;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

pub use self::destination::Destination;
use self::inventory::{Inventory, Stamp};
use super::{signals, terminal};
use crate::container::{ContainerView, Ending, Leftovers};
use crate::control::{Client, Request};
use crate::error::{During, Fault, Result};
use crate::node::Medium;
use crate::text;
use crate::tree::{Directory, Follow};

/// How long processes that outlive the task may go on writing.
pub const WRITER_TIMEOUT: Duration = Duration::from_secs(5);
/// This many rounds are made even if the deadline has passed.
const MIN_ROUNDS: usize = 3;

/// The settings of one delivery.
struct Terms<'a> {
    /// The working directory, as the task knew it.
    workdir: &'a Path,
    follow: Follow,
    /// An earlier delivery may have been cut short, so a file that is there already with the same bytes has arrived.
    resumed: bool,
    /// Until when a file that is open for writing is waited for.
    deadline: Instant,
}

impl<'a> Terms<'a> {
    fn of(container: &'a ContainerView) -> Self {
        let (follow, deadline) = (Follow::on_behalf_of(container.uid), Instant::now() + WRITER_TIMEOUT);
        Self { workdir: &container.workdir, follow, resumed: container.finished, deadline }
    }
}

/// What a round did with one item that is not a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It was left alone, because it is being written or is gone.
    Skipped,
    Moved,
    /// The destination has this version of it.
    Copied(Stamp),
}

/// [`deliver_to`] a directory.
pub fn deliver(client: &Client, ending: &Ending, directory: Option<OwnedFd>, output: &Path) -> Result<()> {
    deliver_to(client, ending, directory, &Destination::Directory(output.to_owned()))
}

/// Moves the leftovers out of a finished container, which is then removed. `directory` is its real directory.
pub fn deliver_to(client: &Client, ending: &Ending, directory: Option<OwnedFd>, output: &Destination) -> Result<()> {
    let Some(source) = directory.map(Directory::from) else { return Ok(()) };
    let (id, kept_at) = (&ending.kept_in, ending.before.workdir.with_file_name(&ending.kept_in));
    let explain = |fault: Fault| {
        let advice = fault.hint.as_ref().map(|hint| format!("{hint}. ")).unwrap_or_default();
        fault.during(output.cannot_move()).hint(format!(
            "{advice}It is kept in `{}`; fetch it with `sidefs container remove {id} --output DIR`",
            kept_at.display()
        ))
    };
    let moved = signals::with_last_words(explain(Fault::other("interrupted")), || {
        let moved = output.check_outside(&kept_at).and_then(|()| move_all(client, ending, &source, output));
        if moved.is_err() {
            let paths = client.ask(&Request::Leftovers { id: id.clone() }).unwrap_or_else(|_| ending.leftovers.clone());
            if let Err(fault) = durable::sync_in_place(&source, &paths) {
                terminal::warning(&format!("The output that is kept may not survive a power cut: {fault}"));
            } else if rustix::fs::fstatfs(&source).is_ok_and(|it| Medium::of_file_system(&it) == Medium::Memory) {
                terminal::warning("The output that is kept will not survive a reboot, since the cache is on a tmpfs");
            }
        }
        moved
    });
    moved.map_err(explain)?;
    terminal::note(&format!("Moved the task's output ({}) to `{output}`", text::count(ending.leftovers.len(), "item")));
    ending.loss.clone().map_or(Ok(()), |fault| Err(fault.during("The output is not whole")))
}

/// Fails now, while nothing has changed, if what is in a container could not be delivered.
pub fn check(client: &Client, container: &ContainerView, output: &Destination) -> Result<()> {
    let paths: Vec<OsString> = client.ask(&Request::Leftovers { id: container.id.clone() })?;
    if paths.is_empty() {
        return Ok(());
    }
    output.check_writable(Follow::on_behalf_of(container.uid))?;
    // For a finished container, delivery itself finds clashes soon enough.
    if container.finished {
        return Ok(());
    }
    let source = Directory::open(&container.workdir).map_err(Fault::from);
    source
        .and_then(|source| output.check_clashes(&source, &paths, &Terms::of(container)))
        .during(|| output.cannot_move())
}

/// Makes the output of a container that stays durable where it is.
pub fn keep(client: &Client, container: &ContainerView) -> Result<()> {
    let paths = client.ask::<Vec<OsString>>(&Request::Leftovers { id: container.id.clone() });
    let synced = paths.and_then(|paths| durable::sync_in_place(&Directory::open(&container.workdir)?, &paths));
    synced.during(|| "Cannot write the task's output to disk")
}

fn move_all(client: &Client, ending: &Ending, source: &Directory, output: &Destination) -> Result<()> {
    let (terms, mut paths) = (Terms::of(&ending.before), ending.leftovers.clone());
    for round in 0.. {
        let inventory = Inventory::take(source, &paths)?;
        let Some(example) = inventory.example() else { break };
        if round >= MIN_ROUNDS && Instant::now() > terms.deadline {
            return Err(Fault::other(format!("a process is still writing `{}`", inventory.shown(example))));
        }
        let fates = output.put(&inventory, &terms)?;
        if let Some(fault) = removal::remove_delivered(&inventory, &fates)? {
            terminal::warning(&format!("The container `{}` stays, since {fault}", ending.kept_in));
            break;
        }
        drop(inventory);
        // Without a node, only the names that are known can be looked at again. Any others stay in the container.
        paths = remaining(client, ending, source).unwrap_or(paths);
    }
    Ok(())
}

/// Lists what is still in the container. If it is empty, the container is removed.
fn remaining(client: &Client, ending: &Ending, source: &Directory) -> Result<Vec<OsString>> {
    let id = ending.kept_in.clone();
    if source.metadata()?.nlink() == 0 {
        // The node has found it empty, and the id may be another container's by now.
        Ok(Vec::new())
    } else if ending.lingers {
        client.ask(&Request::Leftovers { id })
    } else {
        Ok(client
            .ask::<Ending>(&Request::End { id, token: Some(ending.before.token.clone()), leftovers: Leftovers::Keep })?
            .leftovers)
    }
}

fn already_exists(place: impl std::fmt::Display) -> Fault {
    Fault::other(format!("`{place}` already exists"))
}
