//! From a declaration to a held resource, or to a pin.

use std::sync::Arc;

use super::check::{BARE_PATH, Checked};
use super::metrics::Stage;
use super::{Awaited, Cache, Hold, Record, Resource};
use crate::error::Result;
use crate::resource::{Declaration, Namespace, Pin, Visibility, check_digest};
use crate::worker::{Access, Call, Job, Outcome};

pub struct Requester {
    pub access: Access,
    pub user: String,
    pub app: String,
    pub awaited: Arc<Awaited>,
}

impl Requester {
    pub(super) fn namespace(&self, visibility: Visibility) -> Namespace {
        let (uid, user) = (self.access.identity.uid, self.user.clone());
        match visibility {
            Visibility::Public => Namespace::Public,
            Visibility::Private => Namespace::Private { uid, user },
            Visibility::Application => Namespace::Application { uid, user, app: self.app.clone() },
        }
    }
}

impl Cache {
    pub async fn acquire(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Hold> {
        let asked = jiff::Timestamp::now();
        let hold = self.obtain(declaration, requester).await;
        let hold = hold.inspect_err(|fault| self.metrics.error(Stage::Declare, fault.cause))?;
        let record = &hold.resource.record;
        if record.created < asked && hold.resource.is_whole() {
            self.metrics.hit(record.namespace.visibility(), record.total_size());
        } else {
            self.metrics.miss(record.namespace.visibility());
        }
        if record.url == declaration.uri.url {
            hold.resource.note_declarer(requester.access.identity.uid);
        }
        Ok(hold)
    }

    async fn obtain(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Hold> {
        self.config.policy().check(&declaration.uri.url)?;
        let (mut hold, found_reason) = match self.find_pinned(declaration, requester).await {
            Some(hold) => (hold, None),
            None => {
                let checked = self.check(declaration, requester).await?;
                let reason = checked.probe.0.private_because.clone().or(checked.unproven_because.clone());
                (self.find_or_create(declaration, requester, checked).await?, reason)
            }
        };
        hold.private_because = why_private(declaration, &hold.resource.record, found_reason);
        Ok(hold)
    }

    /// The declaration with its version and visibility filled in, and the sizes of its files.
    pub async fn pin(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        checksum: bool,
    ) -> Result<(Declaration, Vec<u64>)> {
        let Checked { probe: (probe, _), namespace, .. } = self.check(declaration, requester).await?;
        let mut sha256 = declaration.pin.sha256.clone();
        if checksum && probe.listing.is_none() {
            let job = || Job::Checksum { url: declaration.uri.url.clone(), version: probe.version.clone() };
            let Outcome::Digest(actual) = self.ask(self.reader(&declaration.uri.url, requester), job).await? else {
                return Err(Call::unexpected());
            };
            check_digest(sha256.get_or_insert_with(|| actual.clone()), &actual)?;
        }
        let version = probe.version;
        let sizes = match probe.listing {
            Some(listing) => crate::fetch::Listing::new(listing).file_sizes().collect(),
            None => vec![version.size.unwrap_or(0)],
        };
        let pin = Pin { mtime_ms: version.mtime_ms(), size: version.size, etag: version.etag, sha256 };
        let (name, visibility) = (Some(declaration.entry_name()?), Some(namespace.visibility()));
        Ok((Declaration { name, pin, visibility, ..declaration.clone() }, sizes))
    }

    /// Holds the newest usable resource under `alias` that `fits`.
    pub(super) fn find(
        self: &Arc<Self>,
        alias: &str,
        declaration: &Declaration,
        requester: &Requester,
        fits: impl Fn(&Resource) -> bool,
    ) -> Option<Hold> {
        let candidates: Vec<Arc<Resource>> = self.index.lock().by_alias(alias).cloned().collect();
        let mut fitting = candidates.iter().filter(|resource| fits(resource) && resource.is_usable());
        fitting.find_map(|resource| self.hold(resource, &requester.access, declaration.fetch))
    }

    /// A whole copy that the request names exactly, and that the requester may read, needs no word with the source.
    async fn find_pinned(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Option<Hold> {
        let Declaration { uri, pin, visibility, .. } = declaration;
        let same_shape = |record: &Record| record.kind == declaration.kind && record.pattern == declaration.pattern;
        let readable = |record: &Record| record.namespace == requester.namespace(record.namespace.visibility());
        if let Some(digest) = &pin.sha256 {
            return self.find(digest, declaration, requester, |resource| {
                let record = &resource.record;
                let shared_enough = match visibility {
                    Some(Visibility::Public) => record.namespace == Namespace::Public,
                    _ => readable(record),
                };
                let same_size = pin.size.is_none_or(|size| size == record.size);
                // An index's digest says nothing of the archive that lies beside another copy of it.
                let same_archive = record.archive.is_none() && !declaration.names_an_index() || record.url == uri.url;
                same_archive
                    && record.sha256 == pin.sha256
                    && same_shape(record)
                    && shared_enough
                    && same_size
                    && resource.is_whole()
            });
        }
        // The same path is another file in another mount namespace.
        if !pin.names_a_version() || requester.access.root.is_some() && uri.url.scheme() == "file" {
            return None;
        }
        let location = self.locate(&uri.url, self.reader(&uri.url, requester)).await?;
        self.find(uri.url.as_str(), declaration, requester, |resource| {
            let record = &resource.record;
            let as_asked = match (visibility, record.namespace.visibility()) {
                (_, Visibility::Public) if uri.bare => false,
                (None, found) => found != Visibility::Application,
                (Some(asked), found) => *asked == found,
            };
            // A directory's time does not change with its files.
            let pinned = record.validated && !record.directory && record.version.check_pin(pin).is_ok();
            same_shape(record)
                && readable(record)
                && as_asked
                && record.location == location
                && pinned
                && resource.is_whole()
        })
    }
}

/// `found` is what checking the source showed, if it was checked.
fn why_private(declaration: &Declaration, record: &Record, found: Option<String>) -> Option<String> {
    Some(match (record.namespace.visibility(), declaration.visibility) {
        (Visibility::Public, _) => return None,
        (_, Some(asked)) => format!("it was declared with the visibility `{asked}`"),
        _ if declaration.uri.bare => BARE_PATH.to_owned(),
        _ => found.or(record.unproven_because.clone()).unwrap_or("its pin matched a private copy in the cache".into()),
    })
}
