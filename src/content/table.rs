//! The life of a member table in the server: absent, being loaded or made, in use, and unloaded when idle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::Shared;
use parking_lot::Mutex;

use super::strikes::Strikes;
use super::unpacking::Unpacking;
use super::{Index, Task, start_task};
use crate::archive::Tree;
use crate::error::{Cause, Fault, Result};
use crate::retry::retrying;
use crate::store::{self, SparseFile};
use crate::transfer::RemoteFile;

/// What a member table is made from.
pub enum TableSource {
    /// A directory's listing, which is stored with its record.
    Listing,
    /// The archive itself. With a `pattern`, a zip shows only the matching members, and itself under `name`.
    Archive {
        name: String,
        pattern: Option<String>,
    },
    Index(Arc<Index>),
}

pub struct MemberTable {
    pub source: TableSource,
    pub stored: Arc<SparseFile>,
    raw: Arc<RemoteFile>,
    pack: Arc<SparseFile>,
    strikes: Strikes,
    stage: Mutex<Stage>,
    /// The table has shown that the archive was unpacked in one go.
    is_unpacked_whole: AtomicBool,
}

enum Stage {
    /// With the failure of the latest load. Damage is kept while the resource is held, as it would only recur.
    Unloaded(Option<Fault>),
    Loading(Task<Arc<Tree>>),
    Loaded {
        tree: Arc<Tree>,
        was_used: bool,
    },
}

impl MemberTable {
    pub fn new(source: TableSource, stored: Arc<SparseFile>, raw: Arc<RemoteFile>, pack: Arc<SparseFile>) -> Arc<Self> {
        let (strikes, stage) = (Strikes::at(stored.own_marker("strikes")), Mutex::new(Stage::Unloaded(None)));
        Arc::new(Self { source, stored, raw, pack, strikes, stage, is_unpacked_whole: false.into() })
    }

    /// Whether having the table takes no unpacking.
    pub fn is_made(&self) -> bool {
        self.stored.is_whole() || matches!(self.source, TableSource::Listing)
    }

    /// Whether the pack holds every member, so that the archive's own bytes are not needed.
    pub fn is_all_in_pack(&self) -> bool {
        // With a pattern, a zip also shows itself, which is read from its own bytes.
        let shows_only_members = matches!(self.source, TableSource::Archive { pattern: None, .. });
        (shows_only_members || self.is_unpacked_whole.load(Ordering::Relaxed)) && self.pack.is_whole()
    }

    pub fn is_loading(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Loading(_))
    }

    pub fn fault(&self) -> Option<Fault> {
        if let Stage::Unloaded(fault) = &*self.stage.lock() { fault.clone() } else { None }
    }

    /// The last holder has gone. What stood in its way says nothing about the next, unless the version is gone.
    pub fn release(&self) {
        if let Stage::Unloaded(fault) = &mut *self.stage.lock() {
            fault.take_if(|fault| !matches!(fault.cause, Cause::Changed | Cause::Missing));
        }
    }

    /// Unloads the table, so that it is read from the disk or made again when next needed.
    pub fn unload(&self) {
        let mut stage = self.stage.lock();
        if matches!(*stage, Stage::Loaded { .. }) {
            *stage = Stage::Unloaded(None);
        }
    }

    /// Unloads the table unless it has been used since the last call.
    pub fn unload_if_idle(&self) {
        let mut stage = self.stage.lock();
        if let Stage::Loaded { was_used, .. } = &mut *stage
            && !std::mem::take(was_used)
        {
            *stage = Stage::Unloaded(None);
        }
    }

    /// The table, if having it takes no fetch. This may wait for the disk.
    pub fn cached(&self) -> Result<Option<Arc<Tree>>> {
        if self.awaits_directory_digest() {
            return Ok(None);
        }
        self.loaded().map_or_else(|| Ok(self.read_stored()?.map(Arc::new)), |tree| Ok(Some(tree)))
    }

    pub fn loaded(&self) -> Option<Arc<Tree>> {
        match &*self.stage.lock() {
            Stage::Loaded { tree, .. } if !tree.is_damaged() => Some(tree.clone()),
            _ => None,
        }
    }

    pub async fn get(self: &Arc<Self>) -> Result<Arc<Tree>> {
        retrying(|| async {
            let loading = {
                let mut stage = self.stage.lock();
                match &mut *stage {
                    Stage::Loaded { tree, was_used } if !tree.is_damaged() => {
                        *was_used = true;
                        return Ok(tree.clone());
                    }
                    Stage::Unloaded(Some(fault)) if fault.cause == Cause::Damaged => return Err(fault.clone()),
                    Stage::Loading(task) => task.clone(),
                    other => {
                        let task = start_task(self.clone().load(matches!(other, Stage::Loaded { .. })));
                        *other = Stage::Loading(task.clone());
                        task
                    }
                }
            };
            loading.await
        })
        .await
    }

    async fn load(self: Arc<Self>, is_stored_damaged: bool) -> Result<Arc<Tree>> {
        let result = self.read_or_make(is_stored_damaged).await.map(Arc::new);
        if result.as_ref().is_ok_and(|tree| tree.whole_pack_crc.is_some()) {
            self.is_unpacked_whole.store(true, Ordering::Relaxed);
        }
        let lasts = |fault: &Fault| fault.cause != Cause::Transient && !self.raw.is_for_want_of_a_holder(fault);
        *self.stage.lock() = match &result {
            Ok(tree) => Stage::Loaded { tree: tree.clone(), was_used: true },
            Err(fault) => Stage::Unloaded(Some(fault.clone()).filter(lasts)),
        };
        result
    }

    async fn read_or_make(self: &Arc<Self>, is_stored_damaged: bool) -> Result<Tree> {
        if self.awaits_directory_digest() {
            self.raw.finish().await?;
        }
        let read = async || {
            let table = self.clone();
            if is_stored_damaged { Ok(None) } else { self.stored.on_disk(move |_| table.read_stored()).await }
        };
        if let Some(tree) = read().await? {
            return Ok(tree);
        }
        // Another node may be making the table, or have made it just now.
        let _turn = self.stored.take_turn().await?;
        if self.stored.is_shared()
            && let Some(tree) = read().await?
        {
            return Ok(tree);
        }
        let input = if let TableSource::Index(index) = &self.source { &index.file } else { &self.raw };
        if self.stored.is_whole() && !input.is_whole() {
            input.source.check_repeatable()?;
        }
        match Unpacking::new(input, &self.pack, &self.stored).run(&self.source, || self.is_abandoned()).await {
            Ok(tree) if tree.whole_pack_crc.is_some() => {
                // The pack holds everything, so the source's own bytes can go. No reader needs to wait for that.
                input.release();
                tokio::spawn(discard(input.clone(), vec![input.cached.clone()]));
                Ok(tree)
            }
            Ok(tree) => Ok(tree),
            Err(fault) => {
                let is_damaged = fault.cause == Cause::Damaged;
                input.release();
                // This node may have been suspended for so long that another has done the work.
                if self.stored.is_shared()
                    && let Some(tree) = read().await?
                {
                    return Ok(tree);
                }
                discard(input.clone(), Vec::from_iter(is_damaged.then(|| input.cached.clone()))).await?;
                if is_damaged {
                    // An archive that was overwritten in mid-fetch looks damaged too.
                    input.confirm().await?;
                }
                Err(fault)
            }
        }
    }

    /// A directory's digest covers its names too, so they are not shown before it has passed.
    fn awaits_directory_digest(&self) -> bool {
        matches!(self.source, TableSource::Listing) && self.raw.source.sha256.is_some() && !self.raw.is_whole()
    }

    fn read_stored(&self) -> Result<Option<Tree>> {
        if let Some(stored) = &self.raw.source.listing {
            let scratch = stored.path.parent().unwrap_or(&stored.path);
            let build = || self.raw.read_listing()?.map(|listing| listing.tree(scratch)).transpose();
            return self.strikes.load(stored.path.metadata().map_or(0, |file| file.len()), build);
        }
        // In this order, since a pack is whole before its table is.
        self.stored.follow().and_then(|()| self.pack.follow())?;
        let tree = self.strikes.load(self.stored.written_bytes(), || store::load_table(&self.stored))?;
        Ok(tree.filter(|tree| tree.whole_pack_crc.is_none() || self.pack.is_whole()))
    }

    /// No container holds the archive and no reader waits for it.
    fn is_abandoned(&self) -> bool {
        !self.raw.context.is_held()
            && matches!(&*self.stage.lock(), Stage::Loading(task) if Shared::strong_count(task) == Some(1))
    }
}

/// Deletes some of the cache files of the resource that `input` belongs to.
pub async fn discard(input: Arc<RemoteFile>, files: Vec<Arc<SparseFile>>) -> Result<()> {
    let context = input.context.clone();
    let clear = move |_: &SparseFile| {
        files.iter().for_each(|file| file.clear());
        context.recount();
        Ok(())
    };
    input.cached.on_disk(clear).await
}
