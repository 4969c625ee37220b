//! One resource as its readers see it.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::loan::Loan;
use super::looks::Looks;
use super::progress::OpenReads;
use super::record::{IndexedArchive, WRONG};
use super::references::KernelReferences;
use super::warming::Warming;
use super::{Cache, Disk, Record};
use crate::archive::{Body, Data, Node, Profile, Tree};
use crate::content::{Archive, Awaiting, Content, Index, PlainFile, Purpose, TableSource};
use crate::error::{Cause, Fault, Result};
use crate::resource::Kind;
use crate::source::Listed;
use crate::store::SparseFile;
use crate::transfer::{FetchContext, PinnedSource, RemoteFile, StoredListing};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Lazy,
    Partial,
    Complete,
    Failed,
}

pub struct Resource {
    pub record: Record,
    pub account: Arc<Account>,
    pub kernel_references: KernelReferences,
    pub loan: Loan,
    pub(super) open_reads: OpenReads,
    pub(super) warming: Warming,
    pub(super) looks: Looks,
    /// Loaded on first use, so that a node with many resources starts quickly.
    content: Mutex<Option<Content>>,
    /// Held while the content is loaded or replaced, or its loss is settled. `content` is not, since a disk may take
    /// long to answer.
    pub(super) loading: Mutex<()>,
    declarers: Mutex<Option<Vec<u32>>>,
}

impl Resource {
    pub(super) fn new(record: Record, account: Arc<Account>) -> Self {
        Self {
            record,
            account,
            kernel_references: KernelReferences::default(),
            loan: Loan::default(),
            open_reads: OpenReads::default(),
            warming: Warming::default(),
            looks: Looks::default(),
            content: Mutex::default(),
            loading: Mutex::default(),
            declarers: Mutex::default(),
        }
    }

    pub(super) fn loaded(&self) -> Option<Content> {
        self.content.lock().clone()
    }

    /// The cache file that holds the source's own bytes.
    pub fn raw_path(&self) -> std::path::PathBuf {
        self.account.disk().resource_file(&self.record.id, "raw")
    }

    /// The first call waits for the disk, so code on the runtime calls [`Self::load_content`] before it.
    pub(super) fn content(&self) -> Result<Content> {
        if let Some(content) = self.loaded() {
            return Ok(content);
        }
        let _loading = self.loading.lock();
        let content = self.loaded().map_or_else(|| self.load(&self.account.disk()), Ok)?;
        Ok(self.content.lock().insert(content).clone())
    }

    /// As [`Self::content`], without blocking the calling thread.
    pub(super) async fn load_content(self: &Arc<Self>) -> Result<Content> {
        match self.loaded() {
            Some(content) => Ok(content),
            None => self.read_disk(Self::content).await,
        }
    }

    async fn read_disk<T: Send + 'static>(self: &Arc<Self>, read: fn(&Self) -> Result<T>) -> Result<T> {
        let resource = self.clone();
        self.account.disk().threads.read(move || read(&resource)).await
    }

    fn load(&self, disk: &Disk) -> Result<Content> {
        let content = self.load_files(disk)?;
        super::stated::load_wrong(disk, &self.record.id, &content).map(|()| content)
    }

    fn load_files(&self, disk: &Disk) -> Result<Content> {
        let cache = self.account.cache.upgrade().ok_or_else(|| Fault::other("the node is stopping"))?;
        let Record { id, url, version, size, ranges, validated, sha256, .. } = self.record.clone();
        let listing = self.record.directory.then(|| StoredListing::at(disk.resource_file(&id, "list")));
        let source = PinnedSource { url, version, size, ranges, validated, sha256, listing };
        let file = |extension| disk.load_content(&id, extension);
        let remote = |source, extension| {
            file(extension).map(|cached| RemoteFile::new(source, cached, cache.fetcher.clone(), self.account.clone()))
        };
        let (raw, table_source) = match self.record.archive.as_deref().cloned() {
            None if !self.record.is_tree() => return Ok(Content::File(PlainFile::new(remote(source, "raw")?))),
            None if self.record.directory => (remote(source, "raw")?, TableSource::Listing),
            None => {
                let pattern = self.record.pattern.clone().unwrap_or(".*".into());
                let pattern = (self.record.kind == Kind::Pattern).then_some(pattern);
                (remote(source, "raw")?, TableSource::Archive { name: self.record.name(), pattern })
            }
            Some(IndexedArchive { header, url, version, ranges, validated }) => {
                let size = header.archive_size;
                let raw =
                    remote(PinnedSource { url, version, size, ranges, validated, sha256: None, listing: None }, "raw")?;
                (raw.clone(), TableSource::Index(Index::new(remote(source, "index")?, header, raw)))
            }
        };
        Ok(Content::Archive(Archive::new(raw, table_source, file("pack")?, file("table")?)))
    }

    /// Runs `step`, and once more on another disk if this one turns out to have failed.
    async fn attempt<T, F>(self: &Arc<Self>, step: impl Fn(Content) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let disk = self.account.disk();
        let fault = match async { step(self.load_content().await?).await }.await {
            Err(fault) if !matches!(fault.cause, Cause::Changed | Cause::Full) && !disk.is_stalled() => fault,
            result => return result,
        };
        let (resource, threads) = (self.clone(), disk.threads.clone());
        let move_if_failed = move || {
            Ok(!disk.check() && resource.account.cache.upgrade().is_some_and(|cache| resource.relocate(&cache)))
        };
        if threads.write(move_if_failed).await? { step(self.content()?).await } else { Err(fault) }
    }

    /// As [`Self::attempt`], for a reader who waits.
    async fn serve<T, F: Future<Output = Result<T>>>(self: &Arc<Self>, step: impl Fn(Content) -> F) -> Result<T> {
        let _open = self.open_reads.begin();
        self.attempt(step).await
    }

    /// Returns the cache file if it is whole.
    pub async fn open(self: &Arc<Self>) -> Result<Option<File>> {
        self.account.take_siblings().iter().for_each(|siblings| siblings.note_open(self));
        self.serve(|content| async move { content.into_file()?.open().await }).await
    }

    pub async fn read(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<u8>> {
        let clipped = &clip(range, self.record.size);
        self.serve(|content| async move { content.into_file()?.read(clipped.clone()).await }).await
    }

    pub async fn tree(self: &Arc<Self>) -> Result<Arc<Tree>> {
        self.serve(|content| async move { content.into_archive()?.tree().await }).await
    }

    /// Whether the member's bytes would be served although their checksum has not passed yet.
    /// It reads the table, so it belongs inside a [`Tree::query`].
    pub fn is_unchecked(&self, tree: &Tree, member: &Node) -> Result<bool> {
        let Body::File(Data::InPlace(span)) = member.body else { return self.is_unchecked_in_directory(member) };
        self.content()?.into_archive()?.is_unchecked(tree, span)
    }

    /// Makes the check that [`Self::is_unchecked`] tells of, if all of the member has arrived or is waited for.
    /// Returns whether the member has now passed it.
    pub async fn check_member(self: &Arc<Self>, node: u32, awaiting: Awaiting) -> Result<bool> {
        if !self.record.is_tree() {
            return self.check_stated(0..self.record.size, awaiting).await;
        }
        let archive = self.load_content().await?.into_archive()?;
        let tree = match archive.loaded_tree() {
            None => self.read_disk(|it| it.content()?.into_archive()?.cached_tree()).await?,
            loaded => loaded,
        };
        let Some(tree) = tree else { return Ok(false) };
        let member = tree.query(move |tree| tree.node(node)).await?;
        match (super::stated::place_of(&member), member.body) {
            (_, Body::File(Data::InPlace(span))) => archive.check_member(&tree, span, awaiting).await,
            (Some(place), _) => self.check_stated(place, awaiting).await,
            _ => Ok(true),
        }
    }

    /// Reads a member's content or link target.
    pub async fn read_member(self: &Arc<Self>, node: u32, range: Range<u64>) -> Result<Vec<u8>> {
        let (wanted, purpose) = (&range, self.warming.purpose_of_read(node));
        let read = |content: Content| async move {
            let archive = content.into_archive()?;
            let tree = archive.tree().await?;
            match read_node(&archive, &tree, node, wanted, purpose).await {
                // Asking for the table again has it made anew.
                Err(_) if tree.is_damaged() => read_node(&archive, &archive.tree().await?, node, wanted, purpose).await,
                result => result,
            }
        };
        self.serve(read).await
    }

    /// What was read of an archive since the last call, or `None` if this is the first.
    pub fn record_reads(&self) -> Result<Option<Profile>> {
        Ok(self.content()?.into_archive()?.record_reads())
    }

    /// Starts fetching in the background.
    pub fn touch(&self) {
        self.content().iter().for_each(Content::touch);
    }

    /// Waits until the source is no longer needed.
    pub async fn finish(self: &Arc<Self>) -> Result<()> {
        self.attempt(Content::finish).await
    }

    pub fn is_whole(&self) -> bool {
        self.content().is_ok_and(|content| content.is_whole())
    }

    /// Whether a later request can be given this resource.
    pub(super) fn is_reusable(&self) -> bool {
        self.record.validated || self.record.sha256.is_some() && self.is_whole()
    }

    pub(super) async fn is_usable(self: &Arc<Self>) -> bool {
        let was_misread = |resource: &Self| resource.content()?.into_archive()?.was_misread();
        match self.load_content().await {
            _ if self.account.disk().has_failed() => false,
            Ok(content) if content.remote().source.states_digests() && self.has_wrong_file(content.remote()).await => {
                false
            }
            Ok(Content::Archive(archive)) => archive.is_read_right() || self.read_disk(was_misread).await == Ok(false),
            loaded => loaded.is_ok(),
        }
    }

    async fn has_wrong_file(self: &Arc<Self>, remote: &RemoteFile) -> bool {
        let is_marked = |it: &Self| Ok(it.account.disk().resource_file(&it.record.id, WRONG).try_exists()?);
        self.settle_loss(remote).await.is_err() || self.read_disk(is_marked).await != Ok(false)
    }

    pub fn fetched_bytes(&self) -> u64 {
        match self.content() {
            Ok(_) if self.is_whole() => self.record.total_size(),
            content => {
                content.map_or(0, |content| content.remotes().iter().map(|remote| remote.cached.written_bytes()).sum())
            }
        }
    }

    /// The size of the source, or of each file in it if it is a directory.
    pub async fn file_sizes(self: &Arc<Self>) -> Result<Vec<u64>> {
        match self.load_content().await?.remote().listing().await? {
            Some(listing) => tokio::task::spawn_blocking(move || listing.collect(|item| item.file_size())).await?,
            None => Ok(vec![self.record.total_size()]),
        }
    }

    /// What stands in the way of fetching it now.
    pub fn fault(&self) -> Option<Fault> {
        self.content().map_or_else(Some, |content| content.fault())
    }

    pub fn state(&self) -> State {
        match self.fetched_bytes() {
            _ if self.fault().is_some() => State::Failed,
            _ if self.is_whole() => State::Complete,
            0 => State::Lazy,
            _ => State::Partial,
        }
    }

    fn with_declarers<T>(&self, action: impl FnOnce(&mut Vec<u32>) -> T) -> T {
        action(self.declarers.lock().get_or_insert_with(|| {
            let stored = std::fs::read_to_string(self.account.disk().resource_file(&self.record.id, "users"));
            stored.unwrap_or_default().lines().filter_map(|line| line.parse().ok()).collect()
        }))
    }

    /// A URL can be a secret, so it is shown only to those who have named it themselves.
    pub fn was_declared_by(&self, uid: u32) -> bool {
        self.record.uid == uid
            || self.record.namespace.owner().is_none() && self.with_declarers(|uids| uids.contains(&uid))
    }

    pub(super) async fn note_declarer(self: &Arc<Self>, uid: u32) -> Result<()> {
        let load = |resource: &Self| {
            resource.with_declarers(|_| ());
            Ok(())
        };
        if self.record.uid != uid && self.declarers.try_lock().is_none_or(|uids| uids.is_none()) {
            self.read_disk(load).await?;
        }
        if !self.was_declared_by(uid) {
            self.with_declarers(|uids| uids.push(uid));
            let id = self.record.id.clone();
            // Only the next server's listings depend on the file.
            self.account.disk().in_background(move |disk| {
                let file = File::options().append(true).create(true).open(disk.resource_file(&id, "users"));
                let _ = file.and_then(|mut file| file.write_all(format!("{uid}\n").as_bytes()));
            });
        }
        Ok(())
    }

    /// The last holder has gone.
    pub(super) fn release(&self) {
        self.warming.stop();
        self.loaded().iter().for_each(Content::release);
    }

    /// Frees an idle member table or listing, and gives a fill that has failed another try.
    pub(super) fn maintain(&self) {
        let Some(content) = self.loaded() else { return };
        if let Content::Archive(archive) = &content {
            archive.unload_if_idle();
        }
        if !self.account.is_held() {
            content.remote().unload_listing();
        } else if !self.is_whole() {
            content.remotes().into_iter().for_each(RemoteFile::resume);
        }
    }

    pub(super) fn commit(&self, even_if_busy: bool) -> Result<()> {
        let Some(content) = self.loaded() else { return Ok(()) };
        if self.is_fetching() && !even_if_busy || !content.cache_files().iter().any(|file| file.needs_sync()) {
            return Ok(());
        }
        let disk = self.account.disk();
        content.cache_files().into_iter().try_for_each(SparseFile::sync)?;
        let descriptions = ["json", "list"].map(|extension| disk.resource_file(&self.record.id, extension));
        for path in descriptions.into_iter().filter(|path| path.exists()).chain([disk.resources()]) {
            fs_err::File::open(path)?.sync_all()?;
        }
        Ok(())
    }

    pub(super) fn restore_record(&self) -> Result<()> {
        let disk = self.account.disk();
        if disk.has_failed() || disk.resource_file(&self.record.id, "json").try_exists()? {
            return Ok(());
        }
        let content = self.content()?;
        content.remotes().iter().for_each(|remote| remote.store_was_whole());
        self.write_descriptions(&disk, Some(&content))
    }

    fn write_descriptions(&self, disk: &Disk, content: Option<&Content>) -> Result<()> {
        if let Some(listing) = content.map(|content| content.remote().read_listing()).transpose()?.flatten() {
            fs_err::write(disk.resource_file(&self.record.id, "list"), listing_json(&listing.collect(Some)?)?)?;
        }
        self.record.write(disk)
    }

    /// Starts afresh on a healthy disk, under the same id. False if there is none.
    pub(super) fn relocate(&self, cache: &Cache) -> bool {
        let _loading = self.loading.lock();
        if !self.account.disk().has_failed() {
            return true;
        }
        let content = self.loaded();
        let moved = cache.on_some_disk(self.record.total_size(), |disk| {
            self.write_descriptions(disk, content.as_ref())?;
            Ok((self.load(disk)?, disk.clone()))
        });
        let Ok((fresh, disk)) = moved else { return false };
        fresh.remotes().iter().for_each(|remote| remote.mark_once_whole());
        self.account.move_to(disk);
        if fresh.remote().source.states_digests() {
            // Only the old content has the member table that says what was served.
            self.recall_unfinished(content.as_ref().map(|old| old.remote().cached.with_written(Clone::clone)).as_ref());
        }
        *self.content.lock() = Some(fresh);
        content.iter().flat_map(Content::cache_files).for_each(SparseFile::close);
        true
    }

    /// Deletes its files. Returns whether it still had a record.
    pub(super) fn close(&self) -> bool {
        // The record goes first: without it, whatever a crash leaves is swept away.
        let removed = std::fs::remove_file(self.account.disk().resource_file(&self.record.id, "json"));
        self.content().iter().flat_map(Content::cache_files).for_each(SparseFile::close);
        self.account.close();
        removed.is_ok()
    }
}

async fn read_node(
    archive: &Arc<Archive>,
    tree: &Arc<Tree>,
    node: u32,
    range: &Range<u64>,
    purpose: Purpose,
) -> Result<Vec<u8>> {
    let Node { body, size, .. } = tree.query(move |tree| tree.node(node)).await?;
    let (Body::File(data) | Body::Symlink(data)) = body else { return Err(Fault::other("the member has no content")) };
    archive.read(tree, data, clip(range.clone(), size), purpose).await
}

fn clip(range: Range<u64>, size: u64) -> Range<u64> {
    range.start.min(size)..range.end.min(size)
}

pub(super) fn listing_json(items: &[Listed]) -> Result<Vec<u8>> {
    serde_json::to_vec(items).map_err(Fault::other)
}
