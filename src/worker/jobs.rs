//! What each job does inside a worker.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::budget::window_bytes;
use super::process::{Reporter, cancelled};
use super::transfer::Transfer;
use super::warm::warm;
use super::{Call, Job, Outcome, Piece, Question, directory_digest};
use crate::archive::index::{Header, MAX_HEADER_BYTES};
use crate::archive::{self, Input, Span, Table};
use crate::error::{Fault, Result};
use crate::source::{Listed, ListedKind, MAX_LISTED};
use crate::text;

/// Sources take only files, so a staged directory that is empty gets an empty file of this name, which is never shown.
pub const EMPTY_DIRECTORY_MARKER: &str = ".sidefs-empty-directory";

/// The most room on the disk that unpacking asks for ahead of its need.
const RESERVE_STEP: u64 = 32 << 20;

pub async fn run(
    job: Job,
    mut files: Vec<File>,
    root: Option<Arc<OwnedFd>>,
    reporter: Arc<Reporter>,
    cancel: oneshot::Receiver<()>,
) -> Result<Outcome> {
    // Threads cannot be dropped in mid-write, so these run to their end or to their next question.
    match job {
        Job::Digest { size } => {
            let [raw] = exactly(files)?;
            spawn_blocking(move || Ok(Outcome::Digest(text::sha256(raw.take(size))?))).await?
        }
        Job::DigestDirectory { items } => {
            let [raw] = exactly(files)?;
            let next_file = move |file: &Listed| Ok(text::sha256((&raw).take(file.version.size.unwrap_or(0)))?);
            spawn_blocking(move || directory_digest(&items, next_file).map(Outcome::Digest)).await?
        }
        Job::Unpack { size, name, pattern } => {
            let unpack =
                move |input: &Arriving, pack: &File| archive::unpack(input, Some(pack), &name, pattern.as_deref());
            write_table(files, size, reporter, unpack).await
        }
        Job::ReadIndex { header } => {
            write_table(files, header.table().end, reporter, move |index, _| header.read_table(&index.raw)).await
        }
        Job::Extract { spans } => {
            let index = files.drain(2.min(files.len())..).next();
            let [raw, pack] = exactly(files)?;
            let runtime = Handle::current();
            let extract = move |span: &Span| {
                let may_outgrow = window_bytes(span).is_some_and(|bytes| bytes > reporter.memory.bytes());
                let pause = || if may_outgrow { runtime.block_on(reporter.wait_for_memory()) } else { Ok(()) };
                span.extract(&raw, index.as_ref(), &pack, pause)
            };
            Ok(Outcome::Extracted(spawn_blocking(move || spans.iter().map(extract).collect()).await?))
        }
        job => tokio::select! {
            outcome = read_source(job, files, Transfer { reporter: &reporter, root }) => outcome,
            _ = cancel => Err(cancelled()),
        },
    }
}

async fn write_table(
    files: Vec<File>,
    size: u64,
    reporter: Arc<Reporter>,
    make: impl FnOnce(&Arriving, &File) -> Result<Table> + Send + 'static,
) -> Result<Outcome> {
    let [raw, pack, table] = exactly(files)?;
    let input = Arriving { raw, size, reporter, runtime: Handle::current(), reserved: 0.into() };
    spawn_blocking(move || {
        let made = make(&input, &pack)?;
        input.wait_for_memory()?;
        let length = made.file_bytes();
        input.ask(Question::Reserve(length))?;
        let crc32 = made.write(&table)?;
        // Freeing a large one takes a while, and readers wait.
        input.runtime.spawn_blocking(move || drop(made));
        Ok(Outcome::Filled(Piece { range: 0..length, crc32 }))
    })
    .await?
}

async fn read_source(job: Job, files: Vec<File>, transfer: Transfer<'_>) -> Result<Outcome> {
    match job {
        Job::Reach { url } => transfer.open(&url)?.reach().await.map(|()| Outcome::Done),
        Job::Probe { url, visibility, filter, pin } => {
            let source = transfer.open(&url)?;
            let (location, mut probe) = (
                transfer.timed(source.location()).await?,
                transfer.listing(&url, source.probe_pinned(visibility, &pin)).await?,
            );
            probe.listing.iter_mut().for_each(|listing| listing.retain(|item| !is_marker(item)));
            if !filter.is_empty() {
                probe = spawn_blocking(move || probe.select(&filter, &pin)).await??;
            }
            check_count(probe.listing.as_ref().map_or(0, Vec::len))?;
            Ok(Outcome::Probed(Box::new(probe), location))
        }
        Job::Locate { url } => Ok(Outcome::Located(transfer.timed(transfer.open(&url)?.location()).await?)),
        Job::Children { url } => {
            let children = transfer.listing(&url, transfer.open(&url)?.children()).await?;
            check_count(children.names.len()).map(|()| Outcome::Children(children))
        }
        Job::Look { path } => Ok(spawn_blocking(move || path.metadata()).await?.map(|_| Outcome::Done)?),
        Job::Warm { root, members } => spawn_blocking(move || warm(&root, &members)).await?.map(|()| Outcome::Done),
        Job::Confirm { url, version } => transfer.confirm(&url, &version).await.map(|()| Outcome::Done),
        Job::Checksum { url, version } => transfer.checksum(&url, &version).await.map(Outcome::Digest),
        Job::IndexHeader { url, version } => {
            let size = version.size.unwrap_or(0);
            let start = transfer.start_of(&url, &version, size.min(MAX_HEADER_BYTES)).await?;
            Header::parse(&start, size).map(Outcome::IndexHeader)
        }
        Job::Download { url, version } => {
            let [raw] = exactly(files)?;
            transfer.download(&url, &version, &raw).await.map(Outcome::Filled)
        }
        Job::Fetch { parts, stream, confirm } => {
            let [raw] = exactly(files)?;
            transfer.fetch(parts, stream, confirm, &raw).await
        }
        Job::Digest { .. }
        | Job::DigestDirectory { .. }
        | Job::Unpack { .. }
        | Job::ReadIndex { .. }
        | Job::Extract { .. } => Err(Call::unexpected()),
    }
}

fn is_marker(item: &Listed) -> bool {
    item.path.rsplit('/').next() == Some(EMPTY_DIRECTORY_MARKER)
        && item.kind == ListedKind::File
        && item.version.size == Some(0)
}

/// The server would take a longer listing for an attack, and end this worker.
fn check_count(entries: usize) -> Result<()> {
    if entries > MAX_LISTED {
        return Err(
            Fault::other(format!("the directory has more than {MAX_LISTED} entries")).hint("Ship it as an archive")
        );
    }
    Ok(())
}

fn exactly<const N: usize>(files: Vec<File>) -> Result<[File; N]> {
    files.try_into().map_err(|_| Fault::other("the worker has run out of file descriptors"))
}

/// A cache file that is still being fetched. The job asks the server before it reads or grows.
struct Arriving {
    raw: File,
    size: u64,
    reporter: Arc<Reporter>,
    runtime: Handle,
    reserved: AtomicU64,
}

impl Arriving {
    fn ask(&self, question: Question) -> Result<u64> {
        self.runtime.block_on(self.reporter.ask(question))
    }

    fn wait_for_memory(&self) -> Result<()> {
        self.runtime.block_on(self.reporter.wait_for_memory())
    }
}

impl Input for Arriving {
    fn file(&self) -> &File {
        // Every read passes here. This fails only for a cancelled job, which ends at its next question.
        let _ = self.wait_for_memory();
        &self.raw
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn need(&self, range: Range<u64>) -> Result<()> {
        self.ask(Question::Need(range)).map(drop)
    }

    fn expect(&self, range: Range<u64>) -> Result<()> {
        self.ask(Question::Expect(range)).map(drop)
    }

    fn need_from(&self, offset: u64) -> Result<u64> {
        self.ask(Question::NeedFrom(offset))
    }

    fn reserve(&self, size: u64) -> Result<()> {
        self.wait_for_memory()?;
        let reserved = self.reserved.load(Ordering::Relaxed);
        if size > reserved {
            // Growing steps: a small archive must not evict on a large one's account.
            let more = (size - reserved).max((reserved / 8).min(RESERVE_STEP));
            self.ask(Question::Reserve(more))?;
            self.reserved.store(reserved + more, Ordering::Relaxed);
        }
        Ok(())
    }
}
