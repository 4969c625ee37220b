//! Runs the prefetchers that look across an archive's members: `siblings` and `scan`.
//!
//! A member's first read is a trip from the kernel to the server and back, which takes far longer than a small member
//! does. So a worker has the kernel read, many at once, the members that a task is likely to want next. The server
//! could push them in itself, but it would then wait, unkillably, for pages that wait for it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Resource;
use crate::archive::Tree;
use crate::content::{Archive, Purpose};
use crate::error::Result;
use crate::prefetch::members::{self, Member, Members};
use crate::prefetch::{Prefetcher, Stage, batches};
use crate::resource::encode_name;
use crate::transfer::{FetchContext, Measurement};
use crate::worker::{Job, Work};

/// A scan may fill a quarter of the machine's memory.
const MEMORY_SHARE: u64 = 4;
/// With `--fetch opened`, a task that has read no more of a directory's files than this is choosing them one by one.
const FEW_FILES: usize = 12;
const BATCH_MEMBERS: usize = 64;
const BATCH_BYTES: u64 = 4 << 20;
/// One batch is inflated while another is read and a third is on its way to the worker.
const PARALLEL_BATCHES: usize = 3;

/// The state of these prefetchers for one archive.
#[derive(Default)]
pub(super) struct Warming {
    /// Takes the members that tasks start on. Dropping it ends the task that follows them.
    reads: Mutex<Option<UnboundedSender<u32>>>,
    /// The members that the kernel is being made to read.
    in_flight: Mutex<HashSet<u32>>,
}

impl Warming {
    pub fn purpose_of_read(&self, node: u32) -> Purpose {
        if self.in_flight.lock().contains(&node) { Purpose::Prefetch } else { Purpose::Task }
    }

    pub fn stop(&self) {
        self.reads.lock().take();
    }
}

impl Resource {
    /// A reader has started on a member. `mount` is the node's directory.
    pub fn warm_around(self: &Arc<Self>, node: u32, mount: &Path) {
        let is_wanted = self.account.wants_all() || self.account.wants_opened();
        if is_wanted && self.warming.purpose_of_read(node) == Purpose::Task {
            let start = || {
                let (reads, queue) = unbounded_channel();
                tokio::spawn(follow(Arc::downgrade(self), mount.join(self.record.path()), queue));
                reads
            };
            let _ = self.warming.reads.lock().get_or_insert_with(start).send(node);
        }
    }
}

/// Ends with the first failure, since it only ever saves time.
async fn follow(resource: Weak<Resource>, root: PathBuf, mut reads: UnboundedReceiver<u32>) -> Result<()> {
    let mut policy = None;
    while let Some((node, resource)) = reads.recv().await.filter(|_| !reads.is_closed()).zip(resource.upgrade()) {
        let archive = resource.content()?.into_archive()?;
        let tree = archive.tree().await?;
        let policy = policy.get_or_insert_with(|| Members::new(tree.node_count()));
        let Some((prefetcher, mut guess)) = guess(policy, &archive, &tree, node).await? else { continue };
        guess.retain(|member| policy.cover(member.node));
        let warmer = Warmer { resource: &resource, archive: &archive, tree: &tree, root: &root, prefetcher };
        let batches = batches(guess, |member| member.size, BATCH_BYTES, BATCH_MEMBERS);
        let held = stream::iter(batches).take_while(|_| std::future::ready(!reads.is_closed()));
        let mut results = held.map(|batch| warmer.warm(batch)).buffer_unordered(PARALLEL_BATCHES);
        while results.next().await.transpose()?.is_some() {}
    }
    Ok(())
}

/// The members to read now that a task has read `node`, and the prefetcher that says so.
async fn guess(
    policy: &mut Members,
    archive: &Archive,
    tree: &Arc<Tree>,
    node: u32,
) -> Result<Option<(Prefetcher, Vec<Member>)>> {
    if !policy.cover(node) {
        return Ok(None);
    }
    let (directory, position) = tree.query(move |tree| tree.place(node)).await?.unwrap_or_default();
    let (pattern, fetcher) = (policy.after_read(directory), &archive.remote().fetcher);
    let may_fetch_all = archive.remote().context.wants_all() || archive.is_whole();
    if !may_fetch_all && policy.covered() <= FEW_FILES {
        return Ok(None);
    }
    if pattern.is_scan && may_fetch_all && fetcher.is_on(Prefetcher::Scan) {
        let (tree, system) = (tree.clone(), rustix::system::sysinfo());
        let memory = system.totalram * u64::from(system.mem_unit) / MEMORY_SHARE;
        let all = tokio::task::spawn_blocking(move || members::all_from(&tree, node, memory)).await??;
        return Ok(Some((Prefetcher::Scan, all)));
    }
    if pattern.reads_siblings && fetcher.is_on(Prefetcher::Siblings) && !archive.follows_profile() {
        let siblings = tree.query(move |tree| members::siblings(tree, directory, position as usize)).await?;
        return Ok(Some((Prefetcher::Siblings, siblings)));
    }
    Ok(None)
}

struct Warmer<'a> {
    resource: &'a Resource,
    archive: &'a Archive,
    tree: &'a Arc<Tree>,
    root: &'a Path,
    prefetcher: Prefetcher,
}

impl Warmer<'_> {
    async fn warm(&self, batch: Vec<Member>) -> Result<()> {
        let Self { resource, archive, tree, root, prefetcher } = *self;
        let nodes: Vec<u32> = batch.iter().map(|member| member.node).collect();
        // This comes first, so that a read which the task never made cannot fail and be held against it.
        archive.prepare(tree, nodes.clone(), prefetcher).await?;
        let bytes = batch.iter().map(|member| member.size).sum();
        let members =
            tree.query(move |tree| batch.iter().map(|member| Ok((path(tree, member)?, member.size))).collect());
        let job = Job::Warm { root: root.to_owned(), members: members.await? };
        let (workers, account) = (&archive.remote().fetcher.workers, &resource.account);
        let slot = workers.slot(Work::Mount, || account.users()).await;
        let _in_flight = InFlight::mark(&resource.warming, nodes);
        workers.run(&slot, &account.any_access(), job, Vec::new()).await?;
        account.measure(Measurement::Prefetched(prefetcher, Stage::Memory, bytes));
        Ok(())
    }
}

/// The member's path, percent-encoded.
fn path(tree: &Tree, member: &Member) -> Result<String> {
    let path = tree.path(member.node)?.unwrap_or_default();
    Ok(path.split(|byte| *byte == b'/').map(encode_name).collect::<Vec<_>>().join("/"))
}

/// Keeps reads of some members from counting as a task's, until it is dropped.
struct InFlight<'a>(&'a Warming, Vec<u32>);

impl<'a> InFlight<'a> {
    fn mark(warming: &'a Warming, nodes: Vec<u32>) -> Self {
        warming.in_flight.lock().extend(&nodes);
        Self(warming, nodes)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight.lock().retain(|node| !self.1.contains(node));
    }
}
