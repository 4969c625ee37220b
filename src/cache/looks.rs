//! Notices a task's first look inside an archive that is only partly cached.
//!
//! That look must start the fill, or the task would go on depending on the source. But the kernel answers by itself for
//! the names and pages that an earlier task has used. So until an archive is whole, the kernel may keep the names at
//! its top for only a moment, and every path into it soon reaches the server again.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Resource;
use crate::archive::Tree;

/// Short enough to wait out when a container is created, and long enough that the lookups cost nothing to speak of.
const NAME_LIFETIME: Duration = Duration::from_millis(20);
/// The kernel counts in ticks, which are at most this long.
const KERNEL_TICK: Duration = Duration::from_millis(10);

/// When the kernel will have forgotten the names at the top of the archive.
#[derive(Default)]
pub(super) struct Looks(Mutex<Option<Instant>>);

impl Resource {
    /// How long the kernel may keep a name in the archive's directory `parent`, if not for ever.
    pub fn name_lifetime(&self, parent: u32) -> Option<Duration> {
        (parent == Tree::ROOT && !self.is_whole()).then(|| {
            *self.looks.0.lock() = Some(Instant::now() + NAME_LIFETIME + 2 * KERNEL_TICK);
            NAME_LIFETIME
        })
    }

    /// Has a new task's first look inside a directory finish the files that earlier tasks have begun.
    pub async fn resume_at_next_look(&self) {
        self.wait_until_looks_show().await;
        if let Some(archive) = self.loaded().and_then(|content| content.into_archive().ok()) {
            archive.resume_at_next_look();
        }
    }

    /// Waits until a new task's first look would be noticed, unless the fill needs no start.
    pub async fn wait_until_looks_show(&self) {
        let needs_a_look = self.loaded().is_some_and(|content| !content.is_whole() && !content.remote().is_filling());
        let forgotten = *self.looks.0.lock();
        if let Some(time) = forgotten.filter(|_| needs_a_look) {
            tokio::time::sleep_until(time).await;
        }
    }
}
