//! An archive or a directory: finds the bytes of its members, and tells the prefetchers what tasks read.
//!
//! A member's bytes are in one of three places, and its entry in the member table says which:
//!
//! - In the source's own bytes, for a directory, a plain tar and a huge stored zip member.
//! - In a pack that holds everything, for a compressed tar. That is inflated once, while it arrives.
//! - In a pack that is filled span by span, for a zip and for an indexed archive.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::in_place::{self, Awaiting, InPlace};
use super::inflater::{Inflater, batches};
use super::raw::RawFile;
use super::replay::{Plan, Replay};
use super::spans::{Numbered, Spans};
use super::table::MemberTable;
use super::{Index, TableSource};
use crate::archive::{Body, Coding, Data, Profile, Store, Tree, misread};
use crate::error::{Fault, Result};
use crate::prefetch::{Prefetcher, Stage};
use crate::retry::{Retry, retrying};
use crate::scheduler::Reader;
use crate::store::{Generation, Level, SparseFile, replaced};
use crate::transfer::{Listing, Measurement, RemoteFile};

/// Why the kernel asks for a member's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Task,
    /// A prefetcher has the kernel read them, so the read says nothing about the next.
    Prefetch,
}

pub struct Archive {
    raw: Arc<RawFile>,
    table: Arc<MemberTable>,
    spans: Arc<Spans>,
    inflater: Inflater,
    replay: Mutex<Option<Replay>>,
    /// Present while `sidefs index --profile` records what its command reads.
    recording: Mutex<Option<Profile>>,
    is_read_right: AtomicBool,
    /// The next look inside has the files finished that were begun.
    resumes_at_a_look: AtomicBool,
    /// The copy of the source that [`Self::finish`] has passed.
    checked: Mutex<Option<Generation>>,
}

impl Archive {
    /// Where a directory's source states digests, a file of up to this size is served only once all of it has passed.
    /// That spares a task that reads many small files a record of each.
    pub const SERVED_WHOLE_BYTES: u64 = 1 << 20;

    pub fn new(raw: Arc<RemoteFile>, source: TableSource, pack: Arc<SparseFile>, table: Arc<SparseFile>) -> Arc<Self> {
        let index = if let TableSource::Index(index) = &source { Some(index.clone()) } else { None };
        let spans = Spans::new(raw.clone(), index, pack.clone());
        Arc::new(Self {
            table: MemberTable::new(source, table, raw.clone(), pack),
            raw: RawFile::new(raw),
            inflater: Inflater::new(spans.clone()),
            spans,
            replay: Mutex::default(),
            recording: Mutex::default(),
            is_read_right: AtomicBool::new(false),
            resumes_at_a_look: AtomicBool::new(false),
            checked: Mutex::default(),
        })
    }

    /// The archive's own bytes.
    pub fn remote(&self) -> &Arc<RemoteFile> {
        &self.raw.remote
    }

    /// The archive's own bytes, and its index's.
    pub fn remotes(&self) -> impl Iterator<Item = &Arc<RemoteFile>> {
        [self.remote()].into_iter().chain(self.index().map(|index| &index.file))
    }

    /// The cache files that are made from the source: the pack and the member table.
    pub fn derived_files(&self) -> [&Arc<SparseFile>; 2] {
        [&self.spans.pack, &self.table.stored]
    }

    fn index(&self) -> Option<&Arc<Index>> {
        self.spans.index.as_ref()
    }

    /// Whether the source is no longer needed.
    pub fn is_whole(&self) -> bool {
        self.table.is_made() && (self.table.is_all_in_pack() || self.remotes().all(|remote| remote.is_whole()))
    }

    pub fn is_busy(&self) -> bool {
        self.table.is_loading() || self.remotes().any(|remote| remote.is_busy())
    }

    pub fn fault(&self) -> Option<Fault> {
        let checking = || self.spans.fault().or_else(|| self.index()?.fault());
        let fetching = || self.remotes().find_map(|remote| remote.fault()).filter(|_| !self.is_whole());
        self.table.fault().or_else(checking).or_else(fetching)
    }

    /// The last holder has gone.
    pub fn release(&self) {
        self.replay.lock().take();
        self.inflater.release();
        self.table.release();
        self.spans.release();
        self.raw.release();
        if let Some(index) = self.index() {
            index.file.release();
            // It may be our copy that is wrong.
            if index.take_fault().is_some() {
                let remote = self.remote().clone();
                self.remote().context.in_background(Box::new(move || {
                    remote.cached.clear();
                    remote.context.recount();
                }));
            }
        }
    }

    pub fn unload_if_idle(&self) {
        self.table.unload_if_idle();
    }

    /// Starts fetching without waiting for it.
    pub fn touch(self: &Arc<Self>) {
        if !self.is_whole() {
            let archive = self.clone();
            tokio::spawn(async move {
                archive.tree().await?;
                archive.with_replay(Replay::assume_followed);
                archive.resume_opened_files().await
            });
        }
    }

    /// The listing, if this is a directory of which only the opened files are to be finished.
    async fn listing_if_selective(&self) -> Result<Option<Arc<Listing>>> {
        let context = &self.remote().context;
        let is_selective = self.remote().source.listing.is_some() && context.wants_opened() && !context.wants_all();
        if is_selective { self.remote().listing().await } else { Ok(None) }
    }

    /// A new task may get the start of a file from the kernel, where no read shows. So its first look stands for that.
    pub fn resume_at_next_look(&self) {
        self.resumes_at_a_look.store(true, Ordering::Relaxed);
    }

    /// Which files were opened is not stored. They are those of which a part is there.
    async fn resume_opened_files(&self) -> Result<()> {
        if let Some(listing) = self.listing_if_selective().await? {
            let edges: Vec<u64> = self
                .remote()
                .cached
                .with_written(|written| written.iter().flat_map(|it| [it.start, it.end - 1]).collect());
            let mut files: Vec<_> = edges.into_iter().filter_map(|offset| listing.file_at(offset)).collect();
            files.dedup();
            self.raw.finish_files(files);
        }
        Ok(())
    }

    /// Fetches everything, and makes the checks that a first read would otherwise make or go without.
    pub async fn finish(&self) -> Result<()> {
        let (remote, is_directory) = (self.remote(), matches!(self.table.source, TableSource::Listing));
        let needs_no_check = is_directory || self.index().is_none() && self.spans.pack.is_whole();
        if self.is_whole() && (needs_no_check || *self.checked.lock() == Some(remote.cached.generation())) {
            return Ok(());
        }
        let tree = self.tree().await?;
        if tree.whole_pack_crc.is_none() {
            try_join_all(self.remotes().map(|remote| remote.finish())).await?;
            let (everything, generation) = (remote.source.everything(), remote.cached.generation());
            if let Some(index) = self.index() {
                retrying(|| index.verify(&tree, &everything, Reader::Task)).await?;
            }
            in_place::check_all(&self.spans, &tree).await?;
            *self.checked.lock() = Some(generation);
        }
        Ok(())
    }

    /// The member table. Asking for it counts as a look inside, which starts the fill.
    pub async fn tree(&self) -> Result<Arc<Tree>> {
        let tree = self.table.get().await?;
        if self.rests_on_stated_digest(&tree) && self.remote().context.wants_all() {
            // The table may have been made while all holders fetched on demand.
            self.remote().wait(self.remote().source.everything(), Level::Written, Reader::Task).await?;
        }
        self.start_replay(&tree).await?;
        if !self.is_whole() {
            self.remotes().for_each(|remote| remote.touch());
            if self.resumes_at_a_look.swap(false, Ordering::Relaxed) {
                self.resume_opened_files().await?;
            }
            self.check_not_wrong()?;
        }
        Ok(tree)
    }

    /// Whether nothing but the digest that the source states for the cached archive vouches for the names in `tree`.
    pub fn rests_on_stated_digest(&self, tree: &Tree) -> bool {
        self.is_unindexed_and_stated() && tree.whole_pack_crc.is_none()
    }

    fn is_unindexed_and_stated(&self) -> bool {
        matches!(self.table.source, TableSource::Archive { .. }) && self.remote().source.states_digests()
    }

    /// Waits for that digest if names may have been shown before it, since the kernel gives those to anyone unasked.
    pub async fn check_shown_names(&self) -> Result<()> {
        if self.is_unindexed_and_stated() && self.table.is_made() && !self.remote().is_whole() {
            self.tree().await?;
        }
        Ok(())
    }

    /// Fails if the archive has failed the digest that its source states. A directory's files have their own.
    fn check_not_wrong(&self) -> Result<()> {
        let mut files = self.remotes().filter(|remote| remote.source.listing.is_none());
        files.find_map(|remote| remote.wrong.fault()).map_or(Ok(()), Err)
    }

    /// The member table, if it is in memory.
    pub fn loaded_tree(&self) -> Option<Arc<Tree>> {
        self.table.loaded()
    }

    /// The member table, if having it takes no fetch. This may wait for the disk.
    pub fn cached_tree(&self) -> Result<Option<Arc<Tree>>> {
        self.table.cached()
    }

    /// Whether there has been a member table. Unlike [`Self::cached_tree`], this does not notice its loss.
    pub fn has_had_tree(&self) -> bool {
        self.table.is_made()
    }

    /// Whether [`Self::was_misread`] has already found nothing wrong.
    pub fn is_read_right(&self) -> bool {
        self.is_read_right.load(Ordering::Relaxed)
    }

    /// Whether an earlier sidefs stored a wrong tree. Its holders keep it, since the kernel has its names for good.
    /// This waits for the disk.
    pub fn was_misread(&self) -> Result<bool> {
        let magic = self.table.stored.read(&(0..misread::FIRST_MAGIC.len() as u64), Level::Proven)?;
        if magic.is_some_and(|magic| magic == misread::FIRST_MAGIC)
            && let Some(tree) = self.cached_tree()?
            && misread::is_wrong(&tree, |data, length| self.cached_start(&tree, data, length))?
        {
            return Ok(true);
        }
        self.is_read_right.store(true, Ordering::Relaxed);
        Ok(false)
    }

    /// The first `length` bytes of a member, if having them takes no fetch. This may wait for the disk.
    pub fn cached_start(&self, tree: &Tree, data: &Data, length: u64) -> Result<Option<Vec<u8>>> {
        let read = |file: &SparseFile, start: u64| file.read(&(start..start.saturating_add(length)), Level::Proven);
        match data {
            Data::Text(text) => tree.text(text).map(Some),
            Data::Flat(Store::Raw, offset) => read(&self.remote().cached, *offset),
            Data::Flat(Store::Pack, offset) => read(&self.spans.pack, *offset),
            Data::Sparse(..) | Data::InPlace(_) => Ok(None),
        }
    }

    /// Whether the member with this span would be served although its CRC has not passed yet.
    pub fn is_unchecked(&self, tree: &Tree, span: u32) -> Result<bool> {
        Ok(!self.spans.is_inflated(&tree.span(span)?))
    }

    /// Makes the check that [`Self::is_unchecked`] tells of, if all of the member has arrived or is waited for.
    /// Returns whether the member has now passed it.
    pub async fn check_member(&self, tree: &Arc<Tree>, span: u32, awaiting: Awaiting) -> Result<bool> {
        let member = InPlace::find(&self.spans, tree, span).await?;
        if !member.has_passed() {
            self.check_not_wrong()?;
        }
        member.wait(awaiting).await?;
        member.check_if_arrived().await.map(|()| member.has_passed())
    }

    /// Returns what was read since the last call, or `None` if this is the first.
    pub fn record_reads(&self) -> Option<Profile> {
        self.recording.lock().replace(Profile::new())
    }

    async fn start_replay(&self, tree: &Arc<Tree>) -> Result<()> {
        let RemoteFile { fetcher, context, .. } = &**self.remote();
        let is_due = || self.replay.lock().is_none() && context.wants_all();
        if self.index().is_some() && !tree.profile.is_empty() && fetcher.is_on(Prefetcher::Profile) && is_due() {
            let plan = tree.query(Plan::of).await?;
            self.replay.lock().get_or_insert_with(|| Replay::start(&self.spans, tree, plan));
        }
        Ok(())
    }

    /// Whether tasks keep to a profile, which knows their next reads better than any other prefetcher does.
    pub fn follows_profile(&self) -> bool {
        self.with_replay(|replay| replay.is_followed()).unwrap_or(false)
    }

    fn with_replay<T>(&self, action: impl FnOnce(&mut Replay) -> T) -> Option<T> {
        self.replay.lock().as_mut().map(action)
    }

    /// Gets all that reading the members `nodes` takes, on a prefetcher's behalf.
    pub async fn prepare(&self, tree: &Arc<Tree>, nodes: Vec<u32>, prefetcher: Prefetcher) -> Result<()> {
        if tree.whole_pack_crc.is_some() {
            return self.spans.pack.open_at(0..tree.pack_size, Level::Proven).await?.map(drop).ok_or_else(replaced);
        }
        let places = move |tree: &Tree| {
            let (mut numbers, mut raw) = (Vec::new(), Vec::new());
            for node in &nodes {
                let node = tree.node(*node)?;
                match node.body {
                    Body::File(Data::Flat(Store::Pack, at)) => {
                        numbers.extend(tree.spans_in(&(at..at.saturating_add(node.size)))?);
                    }
                    Body::File(Data::Flat(Store::Raw, at)) => raw.push(at..at.saturating_add(node.size)),
                    _ => {}
                }
            }
            numbers.sort_unstable();
            numbers.dedup();
            Ok((Numbered::all(tree, numbers)?, raw))
        };
        let ((spans, raw), reader) = (tree.query(places).await?, Reader::Prefetcher(prefetcher));
        let prove = async |range: Range<u64>| match self.index() {
            Some(index) => index.verify(tree, &range, reader).await,
            None => self.remote().wait(range, Level::Proven, reader).await,
        };
        try_join_all(raw.into_iter().map(prove)).await?;
        let inflate = |batch| self.spans.extract_ahead(tree, batch, prefetcher);
        try_join_all(batches(spans, prefetcher).into_iter().map(inflate)).await.map(drop)
    }

    /// Reads `range` of a member, which the caller has clipped to its size.
    pub async fn read(&self, tree: &Arc<Tree>, data: Data, range: Range<u64>, purpose: Purpose) -> Result<Vec<u8>> {
        match data {
            Data::Text(text) => tree.query(move |tree| tree.text(&text)).await,
            Data::Flat(store, offset) => {
                let stored = offset.saturating_add(range.start)..offset.saturating_add(range.end);
                self.read_store(tree, store, stored, purpose).await
            }
            Data::Sparse(store, extents) => {
                let (mut bytes, wanted) = (vec![0; (range.end - range.start) as usize], range.clone());
                for extent in tree.query(move |tree| tree.extents_in(&extents, &wanted)).await? {
                    let from = extent.file_offset.max(range.start);
                    let length = extent.file_offset.saturating_add(extent.length).min(range.end).saturating_sub(from);
                    let stored = extent.store_offset.saturating_add(from - extent.file_offset);
                    let part = self.read_store(tree, store, stored..stored.saturating_add(length), purpose).await?;
                    if let Some(place) = bytes.get_mut((from - range.start) as usize..) {
                        place[..part.len()].copy_from_slice(&part);
                    }
                }
                Ok(bytes)
            }
            Data::InPlace(span) => InPlace::find(&self.spans, tree, span).await?.read(&self.raw, range).await,
        }
    }

    async fn read_store(&self, tree: &Arc<Tree>, store: Store, range: Range<u64>, purpose: Purpose) -> Result<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        if purpose == Purpose::Task {
            self.record_read(store, &range);
            self.with_replay(|replay| replay.note_read(store, &range));
        }
        match store {
            Store::Raw => self.read_raw(tree, range, purpose).await,
            Store::Pack if tree.whole_pack_crc.is_some() => self.read_whole_pack(range).await,
            Store::Pack => self.read_spans(tree, range, purpose).await,
        }
    }

    fn record_read(&self, store: Store, range: &Range<u64>) {
        if let Some(reads) = self.recording.lock().as_mut().filter(|it| it.len() < Tree::MAX_PROFILE_READS) {
            match reads.last_mut() {
                Some((last_store, last)) if *last_store == store && last.end == range.start => last.end = range.end,
                _ => reads.push((store, range.clone())),
            }
        }
    }

    /// A task waits for `raw` of the archive's own bytes. Returns whether a profile has foreseen that.
    fn is_foreseen(&self, raw: &Range<u64>) -> bool {
        self.with_replay(|replay| replay.note_miss(raw)).unwrap_or(false)
    }

    /// Waits for the stated digest of the file at `offset` in the source's own bytes, unless verdicts wait for that.
    /// They do only for a directory's files of more than [`Self::SERVED_WHOLE_BYTES`].
    async fn wait_for_stated_digest(&self, offset: u64) -> Result<()> {
        let remote = self.remote();
        if remote.is_whole() {
            return Ok(());
        }
        let file = match remote.listing().await? {
            Some(listing) => listing.file_at(offset).filter(|file| file.end - file.start <= Self::SERVED_WHOLE_BYTES),
            None => Some(remote.source.everything()),
        };
        remote.wait(file.unwrap_or_default(), Level::Written, Reader::Task).await
    }

    async fn read_stated(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        loop {
            let generation = self.remote().cached.generation();
            self.wait_for_stated_digest(range.start).await?;
            let bytes = self.remote().read(range.clone(), Reader::Task).await?;
            // The read may have found the checked copy lost, and have begun another.
            if self.remote().cached.generation() == generation {
                return Ok(bytes);
            }
        }
    }

    async fn read_raw(&self, tree: &Tree, range: Range<u64>, purpose: Purpose) -> Result<Vec<u8>> {
        let read = async {
            match self.index() {
                Some(index) => index.read_verified(tree, &range).await,
                None if self.remote().source.states_digests() => self.read_stated(&range).await,
                None => self.remote().read(range.clone(), Reader::Task).await,
            }
        };
        if purpose == Purpose::Prefetch {
            return read.await;
        }
        let only_file = self.listing_if_selective().await?.and_then(|listing| listing.file_at(range.start));
        let predict = async {
            if let Some(file) = only_file {
                self.raw.note_read_within(file, &range);
            } else if self.remote().cached.covers(&range, Level::Written) || !self.is_foreseen(&range) {
                self.raw.note_read(&range);
            }
        };
        // In this order, so that the task's own bytes get the first request.
        let (bytes, ()) = tokio::join!(biased; read, predict);
        self.remote().note_used(&range);
        bytes
    }

    async fn read_whole_pack(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let pack = &self.spans.pack;
        if let Some(bytes) = pack.read_at(range.clone(), Level::Proven).await? {
            return Ok(bytes);
        }
        // The pack was lost. Unpacking the same version again puts every member where it was.
        if !pack.is_whole() {
            self.table.unload();
        }
        self.tree().await?;
        pack.read_at(range, Level::Proven)
            .await?
            .ok_or_else(|| Fault::other("the member is not in the unpacked archive"))
    }

    async fn read_spans(&self, tree: &Arc<Tree>, range: Range<u64>, purpose: Purpose) -> Result<Vec<u8>> {
        let (mut retry, mut is_first_try) = (Retry::default(), true);
        let bytes = loop {
            if let Some(bytes) = self.spans.pack.read_at(range.clone(), Level::Proven).await? {
                break bytes;
            }
            if !std::mem::take(&mut is_first_try) {
                retry.after(replaced(), false).await?;
            }
            let mut missing = Numbered::within(tree, range.clone()).await?;
            missing.retain(|it| !self.spans.is_inflated(&it.span));
            try_join_all(missing.iter().map(|missed| self.extract(tree, missed))).await?;
        };
        if purpose == Purpose::Task {
            if !self.follows_profile() {
                self.inflater.after_read(tree, &range);
            }
            self.note_used(tree, range).await?;
        }
        Ok(bytes)
    }

    /// Puts a span in the pack for a task that waits, and predicts the spans around it unless a profile knows better.
    async fn extract(&self, tree: &Arc<Tree>, missed: &Numbered) -> Result<()> {
        self.spans.check(missed.number)?;
        let (span, is_foreseen) = (&missed.span, self.is_foreseen(&missed.span.raw));
        let predict = async {
            if !is_foreseen {
                if matches!(span.coding, Coding::Deflate { .. }) {
                    self.raw.read_ahead(&span.raw);
                }
                self.raw.fetch_around(&span.raw);
            }
        };
        // In this order, so that the span itself gets the first request.
        tokio::join!(biased; self.spans.wait_for_input(tree, span, Reader::Task), predict).0?;
        self.remote().note_used(&span.raw);
        let predict = async {
            if !is_foreseen {
                self.inflater.after_miss(tree, missed.clone());
            }
        };
        tokio::join!(biased; retrying(|| self.spans.extract(tree, missed)), predict).0
    }

    /// A task has read `range` of the pack, which counts for the prefetchers that inflated it and fetched its input.
    async fn note_used(&self, tree: &Arc<Tree>, range: Range<u64>) -> Result<()> {
        let used = self.spans.scorecard.note_read(&range);
        if used.is_empty() {
            return Ok(());
        }
        for (prefetcher, bytes) in used {
            self.remote().context.measure(Measurement::PrefetchUsed(prefetcher, Stage::Inflate, bytes));
        }
        Numbered::within(tree, range).await?.iter().for_each(|it| self.remote().note_used(&it.span.raw));
        Ok(())
    }
}
