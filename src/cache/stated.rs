//! The readers of a file that is served before it has passed the SHA-256 that its source states.
//!
//! Such a file counts as an unchecked member, so a verdict waits for it, and a wrong one fails only those who opened it.
//! Its resource is then left to its holders as it is, and the next container gets a new one.

use std::ops::Range;
use std::sync::Arc;

use super::{Cache, Resource};
use crate::archive::{Body, Data, Node, Store, Tree};
use crate::content::{Archive, Awaiting};
use crate::error::{Cause, Fault, Result};
use crate::resource::Kind;
use crate::scheduler::Reader;
use crate::store::Level;
use crate::transfer::FetchContext;

/// Where a directory's file lies in the cache file.
pub(super) fn place_of(member: &Node) -> Option<Range<u64>> {
    let Body::File(Data::Flat(Store::Raw, start)) = member.body else { return None };
    Some(start..start.saturating_add(member.size))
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
        // Another node may have found it wrong.
        if let Some(cache) = self.account.cache.upgrade() {
            cache.await_news().await?;
        }
        Ok(has_passed)
    }

    /// The node whose readers have used the file at `offset`. An archive has none, since its members are checked.
    fn node_at(&self, offset: u64) -> Option<u32> {
        if self.record.kind == Kind::File && !self.record.directory {
            return Some(Tree::ROOT);
        }
        let tree = self.content().ok().filter(|_| self.record.directory)?.into_archive().ok()?.cached_tree().ok()??;
        let has_offset = |node: Node| place_of(&node).is_some_and(|place| place.contains(&offset));
        (0..tree.node_count() as u32).find(|node| tree.node(*node).is_ok_and(has_offset))
    }
}

impl Cache {
    /// Fails the readers of the wrong file at `offset`, and has the kernel forget it. This waits for the disk.
    pub(super) fn recall_wrong_file(&self, resource: &Arc<Resource>, offset: u64, fault: Fault) {
        let Some((node, observer)) = resource.node_at(offset).zip(self.observer.get()) else { return };
        observer.recall_readers(resource, Some(node), &fault);
        // Dropping pages waits for the reads that are under way.
        let account = resource.account.clone();
        tokio::task::spawn_blocking(move || account.recall(node, &fault));
    }

    /// The same for a file that another node has found wrong.
    pub(super) fn take_report_of_wrong_file(&self, resource: &Arc<Resource>, offset: u64) {
        self.catalog.hide(resource.record.serial);
        let message = "the source sent a file that failed its own SHA-256, so wrong bytes may have been read";
        self.recall_wrong_file(resource, offset, Cause::Damaged.fault(message));
    }
}
