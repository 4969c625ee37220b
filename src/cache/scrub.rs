//! Finding cached bytes that have rotted, and fetching them again.
//!
//! Each disk has a thread that makes a pass over its resources once in each `scrub_interval`, in the order of their
//! serials. It compares the files with the checksums in their journals, slowly and at a low priority. It loads no
//! resource and takes none of its locks, so a file that is replaced meanwhile can look wrong. A mismatch is therefore
//! only a suspicion, which [`Cache::verify`] settles.
//!
//! The place is stored beside the resources, down to the byte, so that even a node that is always stopped soon gets
//! through a large file.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::record::CONTENT;
use super::{Cache, Disk, Resource};
use crate::error::{Fault, Result};
use crate::store::{self, Checkpoint, Condition};
use crate::stored::{self, Parsed};
use crate::sys;

const BYTES_PER_SECOND: f64 = (16 << 20) as f64;
/// Finding a resource's files takes a disk about as long as reading this much.
const BYTES_PER_RESOURCE: u64 = 256 << 10;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// The clock is read this often, since it may be set and a sleep does not count a suspension.
const MAX_SLEEP: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Schedule {
    /// When the latest pass began, or else when the directory was first seen.
    began: Timestamp,
    /// Absent between passes.
    place: Option<Place>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Place {
    serial: u64,
    /// A position in [`CONTENT`].
    file: usize,
    within: Checkpoint,
}

pub struct Scrubber {
    cache: Arc<Cache>,
    disk: Arc<Disk>,
    schedule: Schedule,
    last_saved: Instant,
}

impl Scrubber {
    /// Scrubs the disk until it fails. Of the nodes that share it one is enough, so the others wait for that one's end.
    /// The calling thread must have entered the runtime.
    pub fn serve(cache: Arc<Cache>, disk: Arc<Disk>) {
        let _turn = disk.peers.as_ref().map(|peers| {
            loop {
                match peers.try_lock("scrub") {
                    Some(turn) => break turn,
                    None => std::thread::sleep(MAX_SLEEP),
                }
            }
        });
        Self::load(cache, disk).run();
    }

    fn load(cache: Arc<Cache>, disk: Arc<Disk>) -> Self {
        let schedule = match stored::read(&disk.scrub_schedule()).map(|bytes| stored::parse(&bytes)) {
            Ok(Parsed::Whole(schedule)) => schedule,
            _ => Schedule { began: Timestamp::now(), place: None },
        };
        let mut scrubber = Self { cache, disk, schedule, last_saved: Instant::now() };
        scrubber.save();
        scrubber
    }

    fn run(mut self) {
        sys::lower_io_priority();
        while !self.disk.has_failed() {
            match self.time_until_due() {
                Duration::ZERO => self.pass(),
                time => std::thread::sleep(time.min(MAX_SLEEP)),
            }
        }
    }

    fn time_until_due(&self) -> Duration {
        // A time in the future means that the clock was set back, and waiting for it could take years.
        match Duration::try_from(Timestamp::now().duration_since(self.schedule.began)) {
            Ok(elapsed) if self.schedule.place.is_none() => self.cache.config.scrub_interval.saturating_sub(elapsed),
            _ => Duration::ZERO,
        }
    }

    /// Finishes the pass that is under way, or makes a new one.
    fn pass(&mut self) {
        if self.schedule.place.is_none() {
            self.schedule.began = Timestamp::now();
        }
        let mut place = self.schedule.place.unwrap_or_default();
        while let Some(resource) = self.cache.catalog.at_or_after(place.serial) {
            let serial = resource.record.serial;
            if serial != place.serial {
                place = Place { serial, ..Place::default() };
            }
            if Arc::ptr_eq(&resource.account.disk(), &self.disk) {
                self.advance(place, BYTES_PER_RESOURCE);
                if let Err(fault) = self.scrub(&resource, place) {
                    tracing::warn!(id = resource.record.id, error = fault.message, "cannot scrub a resource");
                }
            }
            place = Place { serial: serial + 1, ..Place::default() };
        }
        self.schedule.place = None;
        self.save();
    }

    fn scrub(&mut self, resource: &Arc<Resource>, from: Place) -> Result<()> {
        for (file, extension) in CONTENT.into_iter().enumerate().skip(from.file) {
            let (path, epoch) = (self.disk.resource_file(&resource.record.id, extension), self.disk.epoch);
            let start = if file == from.file { from.within } else { Checkpoint::default() };
            let on_read = |bytes, within| {
                self.cache.metrics.scrubbed(bytes);
                self.advance(Place { serial: from.serial, file, within }, bytes);
            };
            if store::looks_rotten(&path, epoch, start, on_read)? {
                return self.cache.verify(resource).map(drop);
            }
        }
        Ok(())
    }

    /// Notes that all before `place` is done, and pauses for as long as `bytes` may take.
    fn advance(&mut self, place: Place, bytes: u64) {
        self.schedule.place = Some(place);
        if self.last_saved.elapsed() >= SAVE_INTERVAL {
            self.save();
        }
        std::thread::sleep(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND));
    }

    fn save(&mut self) {
        self.last_saved = Instant::now();
        let (path, draft) = (self.disk.scrub_schedule(), self.disk.scrub_schedule().with_extension("new"));
        let write = || -> std::io::Result<()> {
            std::fs::write(&draft, serde_json::to_vec(&self.schedule)?)?;
            std::fs::rename(&draft, path)
        };
        // A full disk must not end the scrub. The next server merely repeats some of it.
        if let Err(error) = write() {
            tracing::debug!(%error, "cannot store the place of the scrub");
        }
    }
}

impl Cache {
    /// Checks all of a resource's cached bytes, and returns whether they were there and right. A damaged resource is
    /// evicted if it is idle, and is otherwise fetched again. This blocks, and must run within the runtime's context.
    pub fn verify(self: &Arc<Self>, resource: &Arc<Resource>) -> Result<bool> {
        let (quota, content) = (&resource.account.quota, resource.content()?);
        // Only the disk's background thread may know yet that the resource has given up bytes of its own accord.
        quota.disk().await_background();
        let had_bytes = quota.bytes() > 0;
        // One file that cannot be read must not hide the rot that was found in another.
        let results: Vec<Result<Condition>> = content.cache_files().into_iter().map(|file| file.verify()).collect();
        quota.measure();
        let vanished = (had_bytes && quota.bytes() == 0).then_some(Condition::Lost);
        let worst = results.iter().flatten().copied().chain(vanished).max().unwrap_or(Condition::Intact);
        if worst == Condition::Rotten {
            tracing::warn!(id = resource.record.id, "cached bytes have changed on the disk, and are dropped");
            self.metrics.found_rot();
            quota.disk().seat.iter().for_each(|seat| seat.report_rot(&resource.record.id, None));
        }
        self.settle_condition(resource, worst);
        results.into_iter().try_for_each(|result| result.map(drop))?;
        Ok(worst == Condition::Intact)
    }

    /// Does what follows from the condition in which this node or another has found a resource.
    pub(super) fn settle_condition(self: &Arc<Self>, resource: &Arc<Resource>, worst: Condition) {
        if worst == Condition::Rotten {
            self.catalog.hide(resource.record.serial);
        }
        if worst != Condition::Intact && !self.evict(resource) {
            if worst == Condition::Rotten {
                let fault =
                    Fault::other("its cached copy was found damaged on the disk, so wrong bytes may have been read");
                self.replace_rotten(resource, fault.hint("Run the task again, and check the node's cache disk"));
            }
            self.prune(resource);
        }
    }

    /// Fails all of the resource's holders, since nothing tells which bytes the kernel gave them. Then makes it fit for
    /// new ones. It stays hidden from those until the kernel has dropped its pages.
    fn replace_rotten(self: &Arc<Self>, resource: &Arc<Resource>, fault: Fault) {
        let recall = move |cache: &Self, resource: &Resource| {
            if let Some(observer) = cache.observer.get() {
                observer.recall_readers(resource, None, &fault);
            }
        };
        resource.loan.note_rot();
        recall(self, resource);
        let (cache, resource) = (self.clone(), resource.clone());
        tokio::spawn(async move {
            // Only the member table says which inodes the kernel may have, and it may have to be fetched first.
            let nodes = if resource.record.is_tree() {
                let tree = resource.tree().await?;
                tree.node_count() as u32
            } else {
                1
            };
            let purged = resource.clone();
            let purge = move || {
                if let Some(observer) = cache.observer.get() {
                    observer.drop_pages(&purged, nodes);
                }
                // A container that was still being made has been missed so far.
                recall(&cache, &purged);
                cache.catalog.reveal(purged.record.serial);
            };
            tokio::task::spawn_blocking(purge).await?;
            if resource.account.holders.wants_all() { resource.finish().await } else { Ok(()) }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::cache::fixture::Fixture;

    fn flip(resource: &Resource, offset: u64) {
        let (file, mut byte) = (std::fs::File::options().read(true).write(true).open(resource.raw_path()), [0]);
        file.as_ref().unwrap().read_exact_at(&mut byte, offset).unwrap();
        file.unwrap().write_all_at(&[byte[0] ^ 1], offset).unwrap();
    }

    fn scrubber(fixture: &Fixture) -> Scrubber {
        Scrubber::load(fixture.cache.clone(), fixture.cache.disks[0].clone())
    }

    #[tokio::test]
    async fn a_pass_evicts_what_has_rotted_and_loads_nothing_else() {
        let mut fixture = Fixture::new(1, "");
        let holds = ["a", "b", "c"].map(|id| fixture.add(id, 5000));
        flip(&holds[1].resource, 4999);
        drop(holds);
        fixture.restart();
        assert!(scrubber(&fixture).time_until_due() > Duration::from_secs(3600));
        scrubber(&fixture).pass();
        assert_eq!(fixture.ids(), "a c");
        assert!(fixture.cache.resources().iter().all(|resource| resource.loaded().is_none()));
    }

    #[tokio::test]
    async fn the_next_server_goes_on_from_the_middle_of_a_piece() {
        for (flipped, left) in [(0, "a b"), (2 << 20, "a")] {
            let mut fixture = Fixture::new(1, "");
            let [a, b] = [("a", 9), ("b", 3 << 20)].map(|(id, size)| fixture.add(id, size).resource.clone());
            let (mut first, mut points) = (scrubber(&fixture), Vec::new());
            let note = |_, point| points.push(point);
            assert!(!store::looks_rotten(&b.raw_path(), first.disk.epoch, Checkpoint::default(), note).unwrap());
            first.schedule.place = Some(Place { serial: b.record.serial, file: 0, within: points[1] });
            first.save();
            flip(&a, 0);
            flip(&b, flipped);
            fixture.restart();
            assert_eq!(scrubber(&fixture).time_until_due(), Duration::ZERO);
            scrubber(&fixture).pass();
            assert_eq!(fixture.ids(), left);
            assert!(scrubber(&fixture).time_until_due() > Duration::ZERO);
        }
    }
}
