//! The cache directories that a node uses. One that serves every user has its own. Any other shares them with its user's
//! other nodes, such as those of the user's other jobs.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::Settings;
use crate::cache::{Disk, Seat};
use crate::error::{Fault, Result};

/// How many nodes can share a directory.
const MAX_SEATS: u64 = 4096;
const SPARE_PREFIX: &str = "spare-";
/// As many as 0.1.0 may have taken.
const MAX_SPARES: u32 = 256;

#[derive(Default)]
pub(super) struct Taken {
    pub disks: Vec<Disk>,
    /// One for each directory, or two for each if they are shared.
    pub locks: Vec<File>,
    /// Why directories were left out.
    pub unusable: Vec<Fault>,
}

/// Locks the directories, and leaves the usable ones in `settings`.
pub(super) fn take(settings: &mut Settings) -> Result<Taken> {
    let mut taken = Taken::default();
    for wanted in std::mem::take(&mut settings.config.cache_dirs) {
        // A job must start also while a node that cannot share has the directory, as one of 0.1.0 may during an upgrade.
        let spares = (1..=MAX_SPARES).filter(|_| settings.personal).map(|n| wanted.join(format!("{SPARE_PREFIX}{n}")));
        let mut attempts = [wanted.clone()].into_iter().chain(spares).map(|directory| lock(&directory, settings));
        match attempts.find_map(Result::transpose) {
            Some(Ok(Locked { disk, seat, locks })) => {
                settings.config.cache_dirs.push(disk.directory.clone());
                settings.seats.extend(seat);
                taken.disks.push(disk);
                taken.locks.extend(locks);
            }
            Some(Err(fault)) => {
                taken.unusable.push(fault);
                settings.unusable_dirs.push(wanted);
            }
            None => {
                let message = format!("The cache directory `{}` is locked by another node", wanted.display());
                return Err(Fault::other(message).hint("Give each node its own, with `--cache-dir`"));
            }
        }
    }
    if taken.disks.is_empty() {
        return Err(taken.unusable.pop().unwrap_or_else(|| Fault::other("No cache directory is configured")));
    }
    for disk in taken.disks.iter().filter(|_| !settings.is_shared()) {
        // What cannot be taken over now stays for the next node.
        let _ = disk.take_over_free_seats();
        spares_in(&disk.directory).for_each(|spare| _ = disk.merge(&spare, &taken.disks, &settings.config));
    }
    Ok(taken)
}

struct Locked {
    disk: Disk,
    seat: Option<u64>,
    locks: Vec<File>,
}

/// Returns `None` if another node is in the way.
fn lock(directory: &Path, settings: &Settings) -> Result<Option<Locked>> {
    let config = &settings.config;
    if settings.is_shared() {
        let Some(lock) = Disk::lock(directory)? else { return Ok(None) };
        return Ok(Some(Locked { disk: Disk::open(directory, config)?, seat: None, locks: vec![lock] }));
    }
    // A node that is mounted by hand must find its containers again after a restart.
    let seats = if settings.personal { 0..MAX_SEATS } else { 0..1 };
    let Some((number, locks)) = Seat::take(directory, seats)? else { return Ok(None) };
    let disk = Disk::open_with(directory, config, Some(Seat::new(directory, number, locks[1].try_clone()?)))?;
    Ok(Some(Locked { disk, seat: Some(number), locks: locks.into() }))
}

fn spares_in(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let is_spare = |name: &str| name.strip_prefix(SPARE_PREFIX).is_some_and(|number| number.parse::<u32>().is_ok());
    let spares = entries.filter(move |entry| entry.file_name().to_str().is_some_and(is_spare));
    spares.map(|entry| entry.path()).filter(|spare| spare.join("v1/resources").is_dir())
}

/// The disks as a server uses them, with the locks that [`take`] gave its supervisor.
pub(super) fn reopen(settings: &Settings, locks: &[OwnedFd]) -> impl Iterator<Item = Result<Disk>> {
    settings.config.cache_dirs.iter().enumerate().map(|(position, directory)| {
        let seat = settings.seats.get(position).zip(locks.get(2 * position + 1));
        let seat = seat.map(|(number, locks)| locks.try_clone().map(|it| Seat::new(directory, *number, it.into())));
        Disk::open_with(directory, &settings.config, seat.transpose()?)
    })
}

/// Those of a running node's disks that can be opened, for a look at what it has stored.
pub(super) fn open_to_look(settings: &Settings) -> impl Iterator<Item = Disk> {
    settings.config.cache_dirs.iter().enumerate().flat_map(|(position, directory)| {
        let seat = settings.seats.get(position).map(|number| Seat::unlocked(directory, *number));
        Disk::open_with(directory, &settings.config, seat.transpose()?)
    })
}
