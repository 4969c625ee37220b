//! What a fetch needs to know of the cache: whose credentials to use, and whose disk space.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::error::{Cause, Fault, Result};
use crate::prefetch::{Prefetcher, Stage};
use crate::worker::Access;

/// What a fetch tells its context, to be counted.
#[derive(Clone, Copy)]
pub enum Measurement {
    /// From a request to the first of its bytes in the cache file.
    FirstBytes(Duration),
    Fetched(u64),
    Failed(Cause),
    /// A prefetcher has had so many bytes fetched, inflated or read into memory.
    Prefetched(Prefetcher, Stage, u64),
    /// A task has read so many bytes that the prefetcher had made ready.
    PrefetchUsed(Prefetcher, Stage, u64),
}

/// On whose behalf and at whose cost a resource is fetched.
#[async_trait]
pub trait FetchContext: Send + Sync {
    /// Ways to read the source, the most promising first.
    fn accesses(&self) -> Vec<Access>;
    /// For work on what is already cached.
    fn any_access(&self) -> Access;
    /// Those out of whose shares its jobs may come. There is always one.
    fn users(&self) -> Vec<u32>;
    fn is_held(&self) -> bool;
    /// Whether some holder wants the whole resource.
    fn wants_all(&self) -> bool;
    /// Whether some holder wants the rest of each file of a directory that is read.
    fn wants_opened(&self) -> bool {
        false
    }
    /// Makes room on the disk, and counts it as used until [`Self::unreserve`].
    async fn reserve(&self, bytes: u64) -> Result<()>;
    /// Gives back reserved room, and counts what the resource's files take instead.
    fn unreserve(&self, bytes: u64);
    /// Counts what the resource's files take now.
    fn recount(&self) {
        self.unreserve(0);
    }
    /// Queues a small job on the resource's disk, and does not wait for it.
    fn in_background(&self, job: Box<dyn FnOnce() + Send>);
    fn measure(&self, _measurement: Measurement) {}
    /// Bytes of the member `node` were served, and have now failed their checksum. This may block.
    fn recall(&self, node: u32, fault: &Fault);
    /// Tells later servers and other nodes that the file at `place` has failed its stated digest. This may block.
    fn report_wrong(&self, _place: Range<u64>) {}
    /// Fails those who may have been served bytes of that file.
    async fn recall_wrong(&self, _offset: u64, _fault: Fault) {}
    /// Fails those who may have been served bytes that were lost before their digest's check. This does not block.
    fn recall_lost(&self) {}
}

/// Room on the disk for bytes that are about to be written.
pub struct Reservation {
    context: Arc<dyn FetchContext>,
    bytes: u64,
}

impl Reservation {
    pub fn empty(context: Arc<dyn FetchContext>) -> Self {
        Self { context, bytes: 0 }
    }

    /// Replaces what was reserved, which has been written by now, with room for `bytes` more.
    pub async fn renew(&mut self, bytes: u64) -> Result<()> {
        self.release(self.bytes);
        self.context.reserve(bytes).await?;
        self.bytes = bytes;
        Ok(())
    }

    pub(super) fn release(&mut self, bytes: u64) {
        let bytes = bytes.min(self.bytes);
        if bytes > 0 {
            self.bytes -= bytes;
            self.context.unreserve(bytes);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release(self.bytes);
    }
}
