//! Delivery to a directory on this machine: by rename where that works, and else by copy.
//!
//! Directories are always made anew or merged, and never renamed, so that any number of runs can fill one at once.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{FileType, Mode};

use super::attributes::{set_owner_and_mode, set_time};
use super::inventory::{Inventory, Item, Kind, Place};
use super::partial::{self, Partial, rename_new};
use super::settled::{self, Settled};
use super::{Fate, Terms, already_exists, durable, parallel};
use crate::error::{During, Fault, Result};
use crate::interrupt;
use crate::tree::{Directory, Follow, is_gone};

const COMPARED_BYTES: u64 = 1 << 20;

pub fn check_outside(output: &Directory, workdir: &Directory) -> Result<()> {
    let own = workdir.identity()?;
    if output.ancestors().any(|above| above.identity().is_ok_and(|found| found == own)) {
        return Err(Fault::other("that is in the container itself"));
    }
    Ok(())
}

/// Fails if a name is already taken at the destination. It looks only into directories that are on both sides.
pub fn check_clashes(source: &Directory, paths: &[OsString], output: &Path, terms: &Terms) -> Result<()> {
    let (root, missing) = Directory::nearest(output, terms.follow)?;
    let mut there = Place::new(&root);
    let visit = |inventory: &Inventory, index: usize| {
        let item = &inventory.items[index];
        if !missing.is_empty() {
            return Ok(false);
        }
        let found = there.go(inventory, item.parent).and_then(|parent| parent.path(&item.name).symlink_metadata());
        match found {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(Fault::from(error).during(inventory.cannot("make", index))),
            Ok(found) if found.is_dir() && item.is_directory() => Ok(true),
            // Its bytes are compared when its turn comes.
            Ok(found) if terms.resumed && FileType::from_raw_mode(found.mode()) == file_type(item) => Ok(false),
            Ok(_) => Err(already_exists(output.join(inventory.shown(index)).display())),
        }
    };
    Inventory::take_while(source, paths, visit).map(drop)
}

pub fn put(inventory: &Inventory, output: &Path, terms: &Terms) -> Result<Vec<Fate>> {
    let root = Directory::make(output, terms.follow)?;
    partial::clear_abandoned(&root);
    check_outside(&root, &inventory.root)?;
    check_clashes(&inventory.root, &inventory.paths, output, terms)?;
    let round = Round { inventory, root, output, terms };
    let made = round.make_directories()?;
    let fates = round.put_leaves()?;
    round.finish_directories(&made)?;
    Ok(fates)
}

struct Round<'a> {
    inventory: &'a Inventory,
    root: Directory,
    /// The path of `root`, for messages.
    output: &'a Path,
    terms: &'a Terms<'a>,
}

/// An item's directory in the container, and in the destination.
struct Ends {
    from: Directory,
    to: Directory,
}

impl Round<'_> {
    fn clash(&self, index: usize) -> Fault {
        already_exists(self.output.join(self.inventory.shown(index)).display())
    }

    /// Makes the directories at the destination, and returns the indexes of those that are new and are the task's own.
    fn make_directories(&self) -> Result<HashSet<usize>> {
        let (inventory, mut there, mut made) = (self.inventory, Place::new(&self.root), HashSet::new());
        for index in inventory.select(Item::is_directory) {
            interrupt::check()?;
            let item = &inventory.items[index];
            match there.go(inventory, item.parent).and_then(|parent| make_directory(&parent, item, self.terms.follow)) {
                Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Err(self.clash(index)),
                is_new => made.extend(is_new.during(|| inventory.cannot("make", index))?.then_some(index)),
            }
        }
        Ok(made)
    }

    fn put_leaves(&self) -> Result<Vec<Fate>> {
        let inventory = self.inventory;
        let (mut here, mut there) = (Place::new(&inventory.root), Place::new(&self.root));
        let mut ends = |index: usize| {
            interrupt::check()?;
            let parent = inventory.items[index].parent;
            let to = there.go(inventory, parent).during(|| inventory.cannot("make", index))?;
            Ok(here.find(inventory, parent)?.map(|from| Ends { from, to }))
        };
        // Only the first name of a file is copied. The others become links to that copy.
        let mut firsts = HashMap::new();
        let (alone, further): (Vec<_>, Vec<_>) = inventory.select(Item::is_leaf).into_iter().partition(|index| {
            let item = &inventory.items[*index];
            item.kind != Kind::File
                || !item.has_other_names
                || firsts.entry(item.stamp.inode).or_insert(*index) == index
        });
        let mut fates = vec![Fate::Skipped; inventory.items.len()];
        for (index, fate) in parallel::each(&alone, &mut ends, |index, ends| self.put_leaf(index, &ends))? {
            fates[index] = fate;
        }
        let mut beside_first = Place::new(&self.root);
        for index in further {
            let (Some(ends), Some(&first)) = (ends(index)?, firsts.get(&inventory.items[index].stamp.inode)) else {
                continue;
            };
            let (item, copy) = (&inventory.items[index], &inventory.items[first]);
            let mut link = || {
                let directory = beside_first.go(inventory, copy.parent)?;
                std::fs::hard_link(directory.path(&copy.name), ends.to.path(&item.name))
            };
            fates[index] = match fates[first] {
                Fate::Skipped => Fate::Skipped,
                Fate::Copied(stamp) if stamp.inode == item.stamp.inode && link().is_ok() => Fate::Copied(stamp),
                // The file system has no hard links, or the name is taken, or a rename keeps the link by itself.
                _ => self.put_leaf(index, &ends)?,
            };
        }
        Ok(fates)
    }

    fn put_leaf(&self, index: usize, ends: &Ends) -> Result<Fate> {
        let item = &self.inventory.items[index];
        let fate = match &item.kind {
            Kind::Symlink(target) => {
                let target = self.inventory.portable_target(index, target, self.terms.workdir);
                self.put_symlink(item, &target, &ends.to).map_err(Fault::from)
            }
            Kind::File => self.put_file(item, ends),
            _ => self.put_special(item, &ends.to).map_err(Fault::from),
        };
        fate.during(|| self.inventory.cannot("deliver", index))?.ok_or_else(|| self.clash(index))
    }

    /// Moves or copies one file. Like the functions that follow, it returns `None` if the name is taken.
    fn put_file(&self, item: &Item, ends: &Ends) -> Result<Option<Fate>> {
        let (from, to) = (ends.from.path(&item.name), ends.to.path(&item.name));
        let is_taken = to.symlink_metadata().is_ok();
        if !is_taken && mount_of(&ends.from)? == mount_of(&ends.to)? {
            durable::sync_opened(settled::open_own(&ends.from, &item.name))?;
            // If this fails, the copy finds out why, or gets round it.
            if rename_new(&from, &to).is_ok() {
                return Ok(Some(Fate::Moved));
            }
        }
        let Some(original) = Settled::open(&ends.from, &item.name, self.terms.deadline)? else {
            return Ok(Some(Fate::Skipped));
        };
        // Its owner and mode are known only of the file that was listed.
        if original.stamp.inode != item.stamp.inode {
            return Ok(Some(Fate::Skipped));
        }
        if is_taken {
            let has_arrived = self.terms.resumed && is_same(&original, &ends.to, item)?;
            return Ok(has_arrived.then_some(Fate::Copied(original.stamp)));
        }
        let copy = Partial::create(&ends.to)?;
        copy.fill(&original.file, original.stamp.size)?;
        if !original.is_unchanged()? {
            return Ok(Some(Fate::Skipped));
        }
        // A partial copy stays readable, since it takes a lock on it to tell that it was abandoned.
        set_owner_and_mode(&copy.file, item, item.mode | 0o400)?;
        set_time(&copy.file, original.stamp)?;
        copy.file.sync_all()?;
        interrupt::check()?;
        if !is_made(copy.publish(&item.name))? {
            return Ok(None);
        }
        if item.mode & 0o400 == 0 {
            set_owner_and_mode(&copy.file, item, item.mode)?;
            copy.file.sync_all()?;
        }
        Ok(Some(Fate::Copied(original.stamp)))
    }

    fn put_symlink(&self, item: &Item, target: &Path, to: &Directory) -> io::Result<Option<Fate>> {
        let path = to.path(&item.name);
        let is_there = is_made(std::os::unix::fs::symlink(target, &path))?
            || self.terms.resumed && path.read_link().is_ok_and(|found| found == target);
        if is_there { finish_node(item, to) } else { Ok(None) }
    }

    fn put_special(&self, item: &Item, to: &Directory) -> io::Result<Option<Fate>> {
        if !matches!(file_type(item), FileType::Fifo | FileType::Socket) {
            return Err(io::Error::other("it is a device"));
        }
        let made = rustix::fs::mknodat(to, &item.name, file_type(item), Mode::RUSR | Mode::WUSR, 0);
        if is_made(made.map_err(Into::into))? || self.terms.resumed { finish_node(item, to) } else { Ok(None) }
    }

    /// Gives new directories their last mode and their time, now that nothing more is made in them, and syncs them all.
    fn finish_directories(&self, made: &HashSet<usize>) -> Result<()> {
        let (inventory, mut there) = (self.inventory, Place::new(&self.root));
        let mut innermost_first = inventory.select(Item::is_directory);
        innermost_first.reverse();
        let mut finish = |index: usize| -> io::Result<io::Result<File>> {
            let (directory, item) = (there.go_for_the_last_time(inventory, Some(index))?, &inventory.items[index]);
            let opened = directory.open_file(".");
            if made.contains(&index) {
                set_time(&directory, item.stamp)?;
                set_owner_and_mode(&directory, item, item.mode)?;
            }
            Ok(opened)
        };
        parallel::each(
            &innermost_first,
            |index| finish(index).map(Some).during(|| inventory.cannot("make", index)),
            |index, opened| durable::sync_opened(opened).during(|| inventory.cannot("sync", index)),
        )?;
        durable::sync_with_ancestors(&self.root).during(|| "cannot sync it")
    }
}

fn file_type(item: &Item) -> FileType {
    FileType::from_raw_mode(item.mode)
}

/// Identifies a directory's mount, since a rename works only within one. The device tells Btrfs's subvolumes apart.
fn mount_of(directory: &Directory) -> io::Result<(u64, Option<u64>)> {
    Ok((directory.identity()?.0, crate::kernel::mount_id(directory)))
}

/// Whether a name was created. It is no error that the name was taken.
fn is_made(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        result => result.map(|()| true),
    }
}

/// Returns whether the directory is new and is to get the item's attributes.
fn make_directory(parent: &Directory, item: &Item, follow: Follow) -> io::Result<bool> {
    let mode = if item.kind == Kind::Scaffold { 0o777 } else { item.mode & 0o777 | 0o700 };
    let is_new = is_made(DirBuilder::new().mode(mode).create(parent.path(&item.name)))?;
    let directory = parent.child(&item.name)?;
    if !is_new {
        partial::clear_abandoned(&directory);
    }
    // The user for whom this is done may have swapped it for someone else's, so as to be given that.
    let is_swapped = || follow == Follow::Trusted && !directory.entries().is_ok_and(|mut names| names.next().is_none());
    if !is_new || item.kind == Kind::Scaffold || is_swapped() {
        return Ok(false);
    }
    set_owner_and_mode(&directory, item, item.mode | 0o700).map(|()| true)
}

/// Gives a symlink, fifo or socket its attributes, unless the name leads to something else by now.
fn finish_node(item: &Item, directory: &Directory) -> io::Result<Option<Fate>> {
    let node = directory.pin(&item.name)?;
    let found = node.metadata()?;
    if FileType::from_raw_mode(found.mode()) != file_type(item) || found.nlink() != 1 {
        return Ok(None);
    }
    set_owner_and_mode(&node, item, item.mode)?;
    set_time(&node, item.stamp)?;
    Ok(Some(Fate::Copied(item.stamp)))
}

/// Whether the file of the item's name in `directory` has the same bytes. If so it is synced, as it is the copy now.
fn is_same(original: &Settled, directory: &Directory, item: &Item) -> Result<bool> {
    let found = match settled::open_own(directory, &item.name) {
        Err(error) if is_gone(&error) => return Ok(false),
        found => found?,
    };
    let (metadata, size) = (found.metadata()?, original.stamp.size);
    if !metadata.is_file() || metadata.len() != size {
        return Ok(false);
    }
    for at in (0..size).step_by(COMPARED_BYTES as usize) {
        interrupt::check()?;
        let chunk = |file: &File| {
            let mut bytes = vec![0; (size - at).min(COMPARED_BYTES) as usize];
            file.read_exact_at(&mut bytes, at).map(|()| bytes)
        };
        if chunk(&original.file)? != chunk(&found)? {
            return Ok(false);
        }
    }
    durable::sync(&found)?;
    Ok(true)
}
