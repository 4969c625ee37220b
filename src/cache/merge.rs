//! Taking over what nodes that no longer run have left in a cache directory, or in a spare one inside it.

use std::io::ErrorKind;
use std::path::Path;

use super::disk::FORMAT;
use super::seat::{Pin, Subject, home_of, seats_in};
use super::{Disk, Record, Seat, record, serials};
use crate::config::Config;
use crate::error::Result;

impl Disk {
    /// Moves the containers of the seats that are free to this node, so that the output of a killed job is still listed.
    pub fn take_over_free_seats(&self) -> Result<()> {
        let root = self.directory.join(FORMAT);
        for number in seats_in(&root) {
            let home = home_of(&root, number);
            // Locking only a seat that has something keeps the others free for the nodes that are starting.
            if home.join("scratch").read_dir().is_ok_and(|mut containers| containers.next().is_some())
                && let Some(_seat) = Seat::take(&self.directory, number..number + 1)?
            {
                self.take_over_containers(&home)?;
            }
        }
        Ok(())
    }

    /// Moves all of the cache directory `spare` into this one and deletes it, unless a node uses it. `all` are the node's disks.
    pub fn merge(&self, spare: &Path, all: &[Self], config: &Config) -> Result<()> {
        let Some(_lock) = Self::lock(spare)? else { return Ok(()) };
        let (from, root) = (Self::open(spare, config)?, spare.join(FORMAT));
        let mut is_empty = true;
        for number in seats_in(&root) {
            is_empty &= self.take_over_containers(&home_of(&root, number))?;
        }
        let mut serials = 1..1;
        for stored in record::load_all(&from)? {
            if serials.is_empty() {
                serials = serials::take_block(serials.end, all.iter())?;
            }
            self.take_over_resource(&from, Record { serial: serials.start, ..stored.record })?;
            serials.start += 1;
        }
        // A record that is left is another version's.
        if is_empty && from.resources().read_dir()?.next().is_none() {
            fs_err::remove_dir_all(spare)?;
        }
        Ok(())
    }

    /// Returns whether none is left. One stays where it is for as long as this node has one of the same name.
    fn take_over_containers(&self, home: &Path) -> Result<bool> {
        let mut is_empty = true;
        for directory in fs_err::read_dir(home.join("scratch"))? {
            let (directory, id) = directory.map(|entry| (entry.path(), entry.file_name()))?;
            if self.scratch().join(&id).exists() {
                is_empty = false;
            } else {
                fs_err::rename(directory, self.scratch().join(&id))?;
                let _ = std::fs::rename(home.join("containers").join(&id), self.containers().join(&id));
            }
        }
        Ok(is_empty)
    }

    /// The old record stays until the new one is there, and no other node sweeps the content away meanwhile.
    fn take_over_resource(&self, from: &Self, record: Record) -> Result<()> {
        let (id, _pin) = (&record.id, Pin::new(self, Subject::Draft(&record.id)));
        for extension in record::extensions().skip(1) {
            match std::fs::hard_link(from.resource_file(id, &extension), self.resource_file(id, &extension)) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {}
                result => result?,
            }
        }
        if !self.resource_file(id, "json").exists() {
            record.write(self)?;
        }
        record::remove_files(from, id);
        self.announce(id);
        Ok(())
    }
}
