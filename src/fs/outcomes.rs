//! Booking each request's success or failure with the reader's container, before the reader is answered.
//!
//! The kernel's caches stand between a task and the server, which matters twice. A read-ahead that fails is no
//! failure, since the kernel asks again for the one page that a task really wants. And what one task reads is cached
//! for all, so another that failed there would never be seen to succeed, unless the kernel is made to forget it again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fuser::{Errno, INodeNo};
use parking_lot::Mutex;

use super::layout::Inode;
use super::view::Denial;
use super::{Area, errno};
use crate::cache::{Cache, Stage};
use crate::container::{Action, Attempt, Containers, Process, Reader, await_kill};
use crate::error::Fault;

/// Time for a reader to take its bytes from the page cache before they are dropped. It also bounds what a standing
/// failure costs the other readers of that page: one trip to the server in each such interval.
const DROP_DELAY: Duration = Duration::from_millis(5);
/// The least that the kernel caches at a time. Where its pages are larger, a second try at one is recognised as such.
const PAGE_BYTES: u64 = 4096;
const MAX_FAILED_READ_AHEADS: usize = 4096;

/// Makes the kernel forget a range of a file, or the listing of a directory. An empty range means all of it.
pub type DropPages = Box<dyn Fn(Area, INodeNo, Range<u64>) + Send + Sync>;

pub struct Outcomes {
    cache: Arc<Cache>,
    pub(super) containers: Arc<Containers>,
    pub(super) drop_pages: DropPages,
    /// Booking may wait for a user's disk or process, so each user gets one thread for it at a time.
    turns: Mutex<HashMap<Option<u32>, Arc<tokio::sync::Mutex<()>>>>,
    failed_read_aheads: Mutex<VecDeque<(i32, Attempt)>>,
}

/// One request to be booked.
pub(super) struct Call {
    pub reader: Reader,
    pub attempt: Attempt,
    /// The kernel may have made it with nobody waiting.
    pub may_be_ahead: bool,
}

impl Outcomes {
    pub fn new(cache: Arc<Cache>, containers: Arc<Containers>, drop_pages: DropPages) -> Arc<Self> {
        Arc::new(Self { cache, containers, drop_pages, turns: Mutex::default(), failed_read_aheads: Mutex::default() })
    }

    /// Runs `step`, which may block, with the id of the resource that `inode` lies in.
    pub(super) async fn book<T: Default + Send + 'static>(
        &self,
        reader: Reader,
        inode: u64,
        step: impl FnOnce(&Containers, &str) -> T + Send + 'static,
    ) -> T {
        let resource = Inode::of(INodeNo(inode)).serial().and_then(|serial| self.cache.by_serial(serial));
        let Some(resource) = resource else { return T::default() };
        let turn = self.turns.lock().entry(reader.uid).or_default().clone();
        let (turn, containers) = (turn.lock_owned().await, self.containers.clone());
        let booking = tokio::task::spawn_blocking(move || (step(&containers, &resource.record.id), turn).0);
        booking.await.unwrap_or_default()
    }

    pub(super) async fn settle<T>(
        self: Arc<Self>,
        area: Area,
        call: Call,
        result: Result<T, Denial>,
    ) -> Result<T, Errno> {
        match result {
            Ok(value) => {
                if self.containers.outstanding.any(call.attempt.inode, |_, failed| call.attempt.repeats(failed)) {
                    self.make_good(area, call).await;
                }
                Ok(value)
            }
            Err(Denial::Answer(errno)) => Err(errno),
            Err(Denial::Failure(fault)) => {
                let errno = errno(&fault);
                if !call.may_be_ahead || self.is_asked_again(&call) {
                    self.charge(call, fault).await;
                }
                Err(errno)
            }
        }
    }

    /// A read-ahead over a page that failed would make the failure good although no task has read that page. So it is
    /// declined, and the kernel asks for each page that is really wanted, as that failure has shown it to do.
    pub(super) fn declines(&self, Call { reader, attempt, may_be_ahead }: &Call) -> bool {
        let is_page = |failed: &Attempt| matches!(&failed.action, Action::Read(range) if is_one_page(range));
        let is_covered = |uid, failed: &Attempt| reader.uid == Some(uid) && is_page(failed) && attempt.repeats(failed);
        *may_be_ahead && self.containers.outstanding.any(attempt.inode, is_covered)
    }

    /// A kernel that caches in units of several pages asks again for a whole unit, which looks like a read-ahead.
    fn is_asked_again(&self, Call { reader, attempt, .. }: &Call) -> bool {
        let mut failed = self.failed_read_aheads.lock();
        if failed.iter().any(|(thread, earlier)| *thread == reader.thread && earlier.repeats(attempt)) {
            return true;
        } else if failed.len() == MAX_FAILED_READ_AHEADS {
            failed.pop_front();
        }
        failed.push_back((reader.thread, attempt.clone()));
        false
    }

    async fn charge(&self, Call { reader, attempt, .. }: Call, fault: Fault) {
        self.cache.metrics.error(Stage::Read, fault.cause);
        let inode = attempt.inode;
        self.failed_read_aheads.lock().retain(|(thread, earlier)| (*thread, earlier.inode) != (reader.thread, inode));
        let charge = move |containers: &Containers, id: &str| {
            tracing::warn!(id, error = fault.message, "a read failed");
            containers.charge(reader, id, &attempt, &fault)
        };
        if self.book(reader, inode, charge).await {
            // A task that saw the error could report success before its guard has acted.
            let thread = if reader.thread == 0 { Some(Process::UNSEEN) } else { Process::find(reader.thread) };
            await_kill(thread.as_slice()).await;
        }
    }

    async fn make_good(self: Arc<Self>, area: Area, Call { reader, attempt, .. }: Call) {
        let success = attempt.clone();
        self.book(reader, attempt.inode, move |containers, id| containers.make_good(reader, id, &success)).await;
        let cached = |failed: Attempt| match failed.action {
            Action::Read(range) => Some(range),
            Action::List => Some(0..0),
            Action::Open | Action::Stat | Action::Lookup(_) => None,
        };
        let ranges: HashSet<_> =
            self.containers.outstanding.repeated_by(&attempt).into_iter().filter_map(cached).collect();
        if !ranges.is_empty() {
            tokio::spawn(async move {
                tokio::time::sleep(DROP_DELAY).await;
                let (this, inode) = (self.clone(), INodeNo(attempt.inode));
                let drop_all =
                    move |_: &_, _: &_| ranges.into_iter().for_each(|range| (this.drop_pages)(area, inode, range));
                self.book(reader, inode.0, drop_all).await;
            });
        }
    }

    /// Whether some container failed to look `name` up. The kernel must then not remember the answer.
    pub(super) fn awaits_lookup(&self, parent: INodeNo, name: &[u8]) -> bool {
        let is_of_name = |_, failed: &Attempt| matches!(&failed.action, Action::Lookup(failed) if failed == name);
        self.containers.outstanding.any(parent.0, is_of_name)
    }

    /// Whether some container, or one of `user`'s, failed to read the file. Its reads must then reach the server.
    pub(super) fn awaits_read(&self, inode: INodeNo, user: Option<u32>) -> bool {
        let is_read =
            |uid, failed: &Attempt| user.is_none_or(|user| user == uid) && matches!(failed.action, Action::Read(_));
        self.containers.outstanding.any(inode.0, is_read)
    }
}

pub(super) fn is_one_page(range: &Range<u64>) -> bool {
    range.end - range.start <= PAGE_BYTES
}
