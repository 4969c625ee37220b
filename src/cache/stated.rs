//! The readers of a file that is served before it has passed the SHA-256 that its source states.
//!
//! Such a file counts as an unchecked member, so a verdict waits for it, and a wrong one fails only those who opened it.
//! Its resource is then left to its holders as it is, and the next container gets a new one.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use super::record::WRONG;
use super::{Cache, Disk, Resource};
use crate::archive::{Body, Data, Node, Store, Tree};
use crate::content::{Archive, Awaiting, Content};
use crate::error::{Cause, Fault, Result};
use crate::scheduler::Reader;
use crate::store::Level;
use crate::transfer::{FetchContext, RemoteFile};

/// Where a directory's file lies in the cache file.
pub(super) fn place_of(member: &Node) -> Option<Range<u64>> {
    let Body::File(Data::Flat(Store::Raw, start)) = member.body else { return None };
    Some(start..start.saturating_add(member.size))
}

/// Keeps new containers from the resource `id`, and every server from the bytes at `place`.
pub(super) fn mark_wrong(disk: &Disk, id: &str, place: &Range<u64>) {
    // The first newline ends whatever a full disk has cut short.
    let line = format!("\n{}..{}\n", place.start, place.end);
    let file = fs_err::OpenOptions::new().append(true).create(true).open(disk.resource_file(id, WRONG));
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
        tracing::warn!(%error, "cannot note that a resource has a wrong file");
    }
}

/// Takes in the places that other servers have marked. An archive and its index fail together.
pub(super) fn load_wrong(disk: &Disk, id: &str, content: &Content) -> Result<()> {
    for remote in content.remotes().into_iter().filter(|remote| remote.source.states_digests()) {
        let marks = match fs_err::read_to_string(disk.resource_file(id, WRONG)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            marks => marks?,
        };
        let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
        for place in marks.lines().filter_map(|line| parse(line.split_once("..")?)) {
            if !place.is_empty() && remote.wrong.check(&place).is_ok() {
                remote.wrong.add(place, found_wrong_elsewhere());
            }
        }
    }
    Ok(())
}

fn found_wrong_elsewhere() -> Fault {
    Cause::Damaged.fault("the source sent a file that failed its own SHA-256, so wrong bytes may have been read")
}

impl Resource {
    /// Whether this is a plain file whose bytes would be served although its stated digest has not passed yet.
    pub fn is_unchecked_file(&self) -> bool {
        self.loaded().is_some_and(|content| content.remote().source.states_digests() && !content.is_whole())
    }

    /// The same for one of a directory's files.
    pub(super) fn is_unchecked_in_directory(&self, member: &Node) -> Result<bool> {
        let is_served_early = self.record.directory && member.size > Archive::SERVED_WHOLE_BYTES;
        let Some(place) = place_of(member).filter(|_| is_served_early) else { return Ok(false) };
        let content = self.content()?;
        Ok(content.remote().source.states_digests() && !content.remote().cached.covers(&place, Level::Written))
    }

    /// Returns whether the file at `place` has passed its digest, which it has once all of it is there.
    pub(super) async fn check_stated(self: &Arc<Self>, place: Range<u64>, awaiting: Awaiting) -> Result<bool> {
        let content = self.load_content().await?;
        let remote = content.remote();
        remote.wrong.check(&place)?;
        let is_due = match awaiting {
            Awaiting::Never => false,
            Awaiting::IfServed => remote.cached.with_written(|written| written.overlaps(&place)),
            Awaiting::Always => true,
        };
        if is_due {
            remote.wait(place.clone(), Level::Written, Reader::Task).await?;
        }
        let has_passed = remote.cached.covers(&place, Level::Written);
        self.settle_loss(remote).await?;
        // Another node may have found it wrong.
        if let Some(cache) = self.account.cache.upgrade() {
            cache.await_news().await?;
        }
        Ok(has_passed)
    }

    /// Waits for the digest of a zip that holders who fetch on demand have looked into.
    pub async fn check_shown_names(&self) -> Result<()> {
        match self.loaded() {
            Some(Content::Archive(archive)) => archive.check_shown_names().await,
            _ => Ok(()),
        }
    }

    /// The nodes that may have been served unchecked from the files whose places are `in_doubt`. `None` stands for an
    /// archive's names, whose readers cannot be told from its other holders.
    fn served_of(&self, in_doubt: impl Fn(&Range<u64>) -> bool) -> Vec<Option<u32>> {
        let if_all_in_doubt = |node| Vec::from_iter(in_doubt(&(0..self.record.size)).then_some(node));
        if !self.record.is_tree() {
            return if_all_in_doubt(Some(Tree::ROOT));
        }
        let Some(Content::Archive(archive)) = self.loaded() else { return if_all_in_doubt(None) };
        let has_had_tree = archive.has_had_tree();
        let Ok(Some(tree)) = archive.cached_tree() else {
            return if has_had_tree { if_all_in_doubt(None) } else { Vec::new() };
        };
        if !self.record.directory {
            return if archive.rests_on_stated_digest(&tree) { if_all_in_doubt(None) } else { Vec::new() };
        }
        let is_meant =
            |it: Node| it.size > Archive::SERVED_WHOLE_BYTES && place_of(&it).is_some_and(|it| in_doubt(&it));
        (0..tree.node_count() as u32).filter(|node| tree.node(*node).is_ok_and(is_meant)).map(Some).collect()
    }

    /// Fails the readers of `nodes`, and has the kernel forget them. This waits for the disk.
    fn recall_served(&self, nodes: Vec<Option<u32>>, fault: Fault) {
        let cache = self.account.cache.upgrade();
        let Some(observer) = cache.as_ref().and_then(|cache| cache.observer.get()) else { return };
        nodes.iter().for_each(|node| observer.recall_readers(self, *node, &fault));
        // Dropping pages waits for the reads that are under way.
        let account = self.account.clone();
        std::thread::spawn(move || nodes.into_iter().flatten().for_each(|node| account.recall(node, &fault)));
    }

    /// Notices if the cache file has gone, and waits until the readers of what went unchecked with it have been failed.
    pub(super) async fn settle_loss(self: &Arc<Self>, remote: &RemoteFile) -> Result<()> {
        remote.cached.open_at(0..0, Level::Written).await?;
        let resource = self.clone();
        Ok(tokio::task::spawn_blocking(move || resource.recall_lost()).await?)
    }

    /// Fails the readers of what went unchecked with a cache file. This waits for the disk.
    pub(super) fn recall_lost(&self) {
        let _turn = self.loading.lock();
        let content = self.loaded().filter(|content| content.remote().source.states_digests());
        if let Some(written) = content.and_then(|content| content.remote().cached.take_lost()) {
            self.recall_unfinished(Some(&written));
        }
    }

    /// Fails the readers of the files of which a lost copy had only a part, since another copy's digest says nothing
    /// about what they got. Without `written`, that may be any file.
    pub(super) fn recall_unfinished(&self, written: Option<&RangeSet<u64>>) {
        let nodes = self.served_of(|place| written.is_none_or(|it| it.overlaps(place) && it.gaps(place).count() > 0));
        if !nodes.is_empty() {
            // The files may be fetched again. But a new container must not meet what the kernel still has of them.
            mark_wrong(&self.account.disk(), &self.record.id, &(0..0));
            let message = "its cached copy was lost before its SHA-256 was checked, so wrong bytes may have been read";
            self.recall_served(nodes, Fault::other(message).hint("Run the task again"));
        }
    }

    /// Fails the readers of the wrong file at `offset`. This waits for the disk.
    pub(super) fn recall_wrong_file(&self, offset: u64, fault: Fault) {
        self.recall_served(self.served_of(|place| place.contains(&offset)), fault);
    }
}

impl Cache {
    /// Stops serving a file that another node has found wrong, and fails its readers.
    pub(super) fn take_report_of_wrong_file(&self, resource: &Arc<Resource>, offset: u64) {
        self.catalog.hide(resource.record.serial);
        if let Ok(content) = resource.content() {
            if let Err(fault) = load_wrong(&resource.account.disk(), &resource.record.id, &content) {
                tracing::warn!(error = fault.message, "cannot read which file another node has found wrong");
            }
            content.remotes().into_iter().for_each(RemoteFile::give_up_wrong);
        }
        resource.recall_wrong_file(offset, found_wrong_elsewhere());
    }
}
