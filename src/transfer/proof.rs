//! Proving that written bytes are the pinned version, where their own response could not.

use std::sync::Arc;

use super::RemoteFile;
use crate::error::{Cause, Result};
use crate::resource::check_digest;
use crate::retry::{retrying, retrying_for};
use crate::source::is_doubt;
use crate::store::Level;
use crate::worker::{Access, Call, Job, Outcome, Work};

/// Proves all that was written before this call.
pub async fn prove(file: &Arc<RemoteFile>) -> Result<()> {
    let (generation, pieces) = file.cached.unproven();
    match &file.source.sha256 {
        Some(expected) => {
            let Some(actual) = retrying(|| digest(file)).await? else { return Ok(()) };
            if actual != *expected {
                // A source that has changed is the better explanation.
                file.confirm().await?;
            }
            check_digest(expected, &actual)?;
        }
        None => match confirm(file).await {
            Err(fault) if is_doubt(&fault) => return file.fetch_with_own_proof().await,
            result => result?,
        },
    }
    match file.cached.on_disk(move |cached| cached.prove(generation, &pieces)).await {
        // The cache file was replaced, and whoever still waits has its bytes fetched again.
        Err(fault) if fault.cause == Cause::Transient => Ok(()),
        result => result,
    }
}

/// Asks the source whether it is still the pinned version. A directory's files were each asked as they came.
pub async fn confirm(file: &RemoteFile) -> Result<()> {
    let RemoteFile { source, fetcher, context, .. } = file;
    if source.listing.is_some() {
        return Ok(());
    }
    let ask = |access: Access| async move {
        let job = Job::Confirm { url: source.url.clone(), version: source.version.clone() };
        fetcher.ask_source(&source.url, || context.users(), &access, job).await.map(drop)
    };
    // The outer result ends the retries, which nobody would wait for.
    let ask_while_wanted = || async {
        match file.as_some_holder(ask).await {
            Err(fault) if file.is_worth_retrying() => Err(fault),
            result => Ok(result),
        }
    };
    retrying_for(fetcher.retry_for, ask_while_wanted).await?
}

/// The digest of the whole cache file, or `None` if that is no longer there.
async fn digest(file: &Arc<RemoteFile>) -> Result<Option<String>> {
    let RemoteFile { source, cached, fetcher, context, .. } = &**file;
    let slot = fetcher.workers.slot(Work::Other, || context.users()).await;
    let Some(descriptor) = cached.open_at(source.everything(), Level::Written).await? else { return Ok(None) };
    let job = match file.listing().await? {
        Some(listing) => {
            Job::DigestDirectory { items: tokio::task::spawn_blocking(move || listing.collect(Some)).await?? }
        }
        None => Job::Digest { size: source.size },
    };
    match fetcher.workers.run(&slot, &context.any_access(), job, vec![descriptor]).await? {
        Outcome::Digest(digest) => Ok(Some(digest)),
        _ => Err(Call::unexpected()),
    }
}
