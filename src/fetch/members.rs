//! Inflating zip members on demand.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::extents::replaced;
use super::unpacked::{Task, start_task};
use super::{Level, Reservation, Unpacked};
use crate::archive::{Tree, Zipped};
use crate::error::{Cause, Fault, Result};
use crate::worker::{Call, Job, Outcome, Piece};

/// A trip to the worker costs more than inflating a small member, and neighbours are often read together. So after a
/// miss the small members around it are inflated too, on another processor.
const NEIGHBOURS_BEFORE: u32 = 24;
const NEIGHBOURS_AFTER: u32 = 48;
const NEIGHBOUR_BYTES: u64 = 256 << 10;
const BATCH_BYTES: u64 = 768 << 10;

#[derive(Default)]
pub struct Extractions {
    running: Mutex<HashMap<u32, Task<()>>>,
    damaged: Mutex<HashMap<u32, Fault>>,
}

impl Extractions {
    pub fn fault(&self) -> Option<Fault> {
        self.damaged.lock().values().next().cloned()
    }

    pub fn forget_faults(&self) {
        self.damaged.lock().clear();
    }
}

impl Unpacked {
    /// Puts member `index` in the pack.
    pub(super) async fn extract(self: &Arc<Self>, tree: &Arc<Tree>, index: u32) -> Result<()> {
        let damage = || self.extractions.damaged.lock().get(&index).cloned().map_or(Ok(()), Err);
        damage()?;
        let (member, started) = (&tree.zipped[index as usize], Instant::now());
        self.blob.want_with_surroundings(member.raw.clone()).await?;
        let fetching = started.elapsed();
        let task = self.start_batch(tree, vec![index]);
        let (this, members) = (self.clone(), tree.clone());
        tokio::spawn(async move { drop(this.start_batch(&members, this.neighbours(&members, index))) });
        if let Some(task) = task {
            task.await?;
        }
        let (fetch_us, inflate_us) = (fetching.as_micros(), (started.elapsed() - fetching).as_micros());
        tracing::debug!(raw = ?member.raw, fetch_us, inflate_us, path = ?tree.path_of(member), "a reader waited for a member");
        damage()
    }

    fn neighbours(&self, tree: &Tree, index: u32) -> Vec<u32> {
        let around =
            (index + 1..index + NEIGHBOURS_AFTER).chain((index.saturating_sub(NEIGHBOURS_BEFORE)..index).rev());
        let mut budget = BATCH_BYTES;
        let mut affordable = |member: &Zipped| {
            let size = member.pack.end.saturating_sub(member.pack.start);
            let wanted = size <= NEIGHBOUR_BYTES.min(budget)
                && !self.pack.covers(&member.pack, Level::Proven)
                && self.blob.extents.covers(&member.raw, Level::Written);
            budget -= if wanted { size } else { 0 };
            wanted
        };
        around.filter(|other| tree.zipped.get(*other as usize).is_some_and(&mut affordable)).collect()
    }

    /// Starts on those of `batch` that are not done or under way. Returns the task that has the first, if any has.
    fn start_batch(self: &Arc<Self>, tree: &Arc<Tree>, mut batch: Vec<u32>) -> Option<Task<()>> {
        let (mut running, first) = (self.extractions.running.lock(), *batch.first()?);
        batch.retain(|index| {
            !running.contains_key(index) && !self.pack.covers(&tree.zipped[*index as usize].pack, Level::Proven)
        });
        if batch.is_empty() {
            return running.get(&first).cloned();
        }
        let (this, tree, indices) = (self.clone(), tree.clone(), batch.clone());
        let task = start_task(async move {
            let result = this.extract_batch(&tree, &indices).await;
            this.extractions.running.lock().retain(|index, _| !indices.contains(index));
            result
        });
        running.extend(batch.into_iter().map(|index| (index, task.clone())));
        running.get(&first).cloned()
    }

    async fn extract_batch(&self, tree: &Tree, indices: &[u32]) -> Result<()> {
        let blob = &self.blob;
        let members: Vec<Zipped> = indices.iter().map(|index| tree.zipped[*index as usize].clone()).collect();
        let mut reservation = Reservation::empty(blob.sponsor.clone());
        reservation.renew(members.iter().map(|member| member.pack.end.saturating_sub(member.pack.start)).sum()).await?;
        let (raw, raw_generation) = blob.extents.open_to_fill(blob.origin.size)?;
        if !members.iter().all(|member| blob.extents.covers(&member.raw, Level::Written)) {
            return Err(replaced());
        }
        let (pack, generation) = self.pack.open_to_fill(tree.pack_size)?;
        let job = Job::Extract { members: members.clone() };
        let Outcome::Extracted(results) =
            blob.fetcher.workers.run(&blob.sponsor.any_access(), job, vec![raw, pack]).await?
        else {
            return Err(Call::unexpected());
        };
        let good = members.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let pieces: Vec<Piece> =
            good.map(|(member, _)| Piece { range: member.pack.clone(), crc32: member.crc32 }).collect();
        self.pack.prove(generation, &pieces)?;
        // A neighbour's trouble is for its own reader to find.
        let Some((member, Err(fault))) = members.first().zip(results.first()) else { return Ok(()) };
        if fault.cause != Cause::Damaged {
            return Err(fault.clone());
        }
        // A zip that was overwritten in mid-fetch looks damaged too.
        blob.want(member.raw.clone(), Level::Proven).await?;
        if blob.extents.generation() != raw_generation {
            return Err(replaced());
        }
        let fault = fault.clone().during(format!("cannot read the member `{}`", tree.path_of(member)));
        self.extractions.damaged.lock().insert(indices[0], fault);
        Ok(())
    }
}
