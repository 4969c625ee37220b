//! Huge zip members that are stored without compression, and so are read from the source's own bytes.
//!
//! Such a member's CRC cannot be checked until all of it is there. From then on reads wait for the check, so nobody
//! goes through a damaged member without an error, and what was served before is taken back. The verdict on a task
//! that has read of it waits for the check too.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::raw::RawFile;
use super::spans::{Numbered, Spans};
use crate::archive::{Body, Coding, Data, Tree, zip};
use crate::error::{Cause, Fault, Result};
use crate::retry::retrying;
use crate::scheduler::Reader;
use crate::store::Level;
use crate::transfer::FetchContext;
use crate::worker::Call;

/// Whether a check waits for the rest of its member.
#[derive(Clone, Copy)]
pub enum Awaiting {
    Never,
    /// Only if some of it may have been served.
    IfServed,
    Always,
}

/// One such member.
pub struct InPlace<'a> {
    spans: &'a Arc<Spans>,
    tree: &'a Arc<Tree>,
    numbered: Numbered,
}

impl<'a> InPlace<'a> {
    /// The member whose span has this number.
    pub async fn find(spans: &'a Arc<Spans>, tree: &'a Arc<Tree>, number: u32) -> Result<Self> {
        let span = tree.query(move |tree| tree.span(number)).await?;
        Ok(Self { spans, tree, numbered: Numbered { number, span } })
    }

    pub async fn read(&self, raw: &RawFile, range: Range<u64>) -> Result<Vec<u8>> {
        let Numbered { number, span } = &self.numbered;
        let Coding::InPlace { size } = span.coding else { return Err(Call::unexpected()) };
        self.spans.check(*number)?;
        let header = span.raw.start..span.raw.start.saturating_add(zip::LOCAL_HEADER_BYTES as u64);
        // The header is short, so this is nearly the right place, and spares a round trip.
        let nearly = |offset: u64| header.end.saturating_add(offset).min(span.raw.end);
        let (bytes, ()) = tokio::try_join!(
            raw.remote.read(header.clone(), Reader::Task),
            raw.remote.wait(nearly(range.start)..nearly(range.end + 1024), Level::Proven, Reader::Task)
        )?;
        let start = span.raw.start + zip::local_header_length(&bytes)?;
        if start.saturating_add(size) > span.raw.end {
            return Err(Cause::Damaged.fault("the archive is damaged: the member runs into the next"));
        }
        self.spans.note_served(*number);
        let bytes = raw.read(start + range.start..start + range.end).await?;
        self.check_if_arrived().await.map(|()| bytes)
    }

    pub fn has_passed(&self) -> bool {
        self.spans.is_inflated(&self.numbered.span)
    }

    /// Waits for all of the member, if `awaiting` says so and its CRC has not passed.
    pub async fn wait(&self, awaiting: Awaiting) -> Result<()> {
        let Numbered { number, span } = &self.numbered;
        let is_due = match awaiting {
            Awaiting::Never => false,
            Awaiting::IfServed => self.spans.may_have_served(*number),
            Awaiting::Always => true,
        };
        if is_due && !self.has_passed() {
            self.spans.check(*number)?;
            self.spans.wait_for_input(self.tree, span, Reader::Task).await?;
        }
        Ok(())
    }

    /// Checks the member's CRC, if that is still to do and needs no fetch.
    pub async fn check_if_arrived(&self) -> Result<()> {
        let (spans, Numbered { number, span }) = (self.spans, &self.numbered);
        if !self.has_passed() && spans.raw.cached.covers(&span.raw, Level::Written) {
            retrying(|| spans.extract(self.tree, &self.numbered)).await?;
        }
        spans.check(*number)
    }
}

/// Checks the CRC of each member that is read in place.
pub async fn check_all(spans: &Arc<Spans>, tree: &Arc<Tree>) -> Result<()> {
    let find = |tree: &Tree| {
        let all = (0..tree.span_count()).map(|number| Ok(Numbered { number, span: tree.span(number)? }));
        let is_kept =
            |it: &Result<Numbered>| !it.as_ref().is_ok_and(|it| !matches!(it.span.coding, Coding::InPlace { .. }));
        all.filter(is_kept).collect::<Result<Vec<_>>>()
    };
    let searched = tree.clone();
    let members = tokio::task::spawn_blocking(move || find(&searched)).await??;
    try_join_all(members.iter().map(|member| retrying(move || spans.extract(tree, member)))).await.map(drop)
}

/// Takes back what was served of the member whose span has failed its CRC. It does not wait, since dropping the
/// member's pages waits for the very reads that wait for this check.
pub fn recall(context: Arc<dyn FetchContext>, tree: Arc<Tree>, span: u32, fault: Fault) {
    tokio::task::spawn_blocking(move || {
        let is_it = |node: &u32| {
            tree.node(*node).is_ok_and(|node| matches!(node.body, Body::File(Data::InPlace(it)) if it == span))
        };
        (0..tree.node_count() as u32).filter(is_it).for_each(|node| context.recall(node, &fault));
    });
}
