//! Inflating zip members on demand.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::extents::replaced;
use super::unpacked::{Task, start_task};
use super::{Level, Reservation, Unpacked};
use crate::archive::{Tree, Zipped};
use crate::error::{Cause, Fault, Result};
use crate::worker::{Call, Job, Outcome, Piece};

/// A trip to the worker costs as much as inflating tens of kilobytes, so small neighbours come along.
const BATCH_BYTES: u64 = 128 << 10;
const BATCH_MEMBERS: u32 = 32;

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
        self.blob.want(tree.zipped[index as usize].raw.clone(), Level::Written).await?;
        if let Some(task) = self.start_batch(tree, index) {
            task.await?;
        }
        damage()
    }

    fn start_batch(self: &Arc<Self>, tree: &Arc<Tree>, first: u32) -> Option<Task<()>> {
        let mut running = self.extractions.running.lock();
        if let Some(task) = running.get(&first) {
            return Some(task.clone());
        }
        let extracted = |member: &Zipped| self.pack.covers(&member.pack, Level::Proven);
        if extracted(&tree.zipped[first as usize]) {
            return None;
        }
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (index, member) in (first..first + BATCH_MEMBERS).zip(&tree.zipped[first as usize..]) {
            bytes += member.pack.end.saturating_sub(member.pack.start);
            if index > first && (bytes > BATCH_BYTES || !self.blob.extents.covers(&member.raw, Level::Written)) {
                break;
            }
            if !running.contains_key(&index) && !extracted(member) {
                batch.push(index);
            }
        }
        let (this, tree, indices) = (self.clone(), tree.clone(), batch.clone());
        let task = start_task(async move {
            let result = this.extract_batch(&tree, &indices).await;
            this.extractions.running.lock().retain(|index, _| !indices.contains(index));
            result
        });
        running.extend(batch.into_iter().map(|index| (index, task.clone())));
        Some(task)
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
