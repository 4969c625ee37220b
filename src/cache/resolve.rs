//! From a declaration to a held resource, or to a pin.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use url::Url;

use super::asking::{Contacts, Need};
use super::check::{BARE_PATH, Checked, Proof};
use super::metrics::Stage;
use super::{Awaited, Cache, Hold, Record};
use crate::error::{Cause, During, Result};
use crate::resource::{Declaration, Namespace, Pin, Version, Visibility, check_digest, child_url, redacted};
use crate::source::{Listed, ListedKind};
use crate::worker::{Access, Call, Job, Outcome, directory_digest};

/// How many of a directory's files are hashed at once.
const PARALLEL_CHECKSUMS: usize = 16;

/// How much of a resource must be cached for it to be found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Any,
    Whole,
}

/// On whose behalf one request declares its entries.
pub struct Requester {
    pub access: Access,
    pub user: String,
    pub app: String,
    pub awaited: Arc<Awaited>,
    /// A scheduler launches the task, so nobody is there to correct a mistyped name.
    pub is_unattended: bool,
    pub contacts: Contacts,
}

impl Requester {
    pub(super) fn uid(&self) -> u32 {
        self.access.identity.uid
    }

    pub(super) fn may_read(&self, record: &Record) -> bool {
        record.namespace == self.namespace(record.namespace.visibility())
    }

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
        // From here on, questions about the resource are answered from memory. A failure shows again when it is read.
        let content = hold.resource.load_content().await;
        if let Ok(content) = &content {
            // A new listing that does not fit in the memory budget is refused now, and not under a running task.
            content.remote().listing().await?;
        }
        let is_whole = content.is_ok_and(|content| content.is_whole());
        let record = &hold.resource.record;
        if record.created < asked && is_whole {
            self.metrics.hit(record.namespace.visibility(), record.total_size());
        } else {
            self.metrics.miss(record.namespace.visibility());
        }
        if record.url == declaration.uri.url {
            hold.resource.note_declarer(requester.access.identity.uid).await?;
        }
        Ok(hold)
    }

    async fn obtain(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Hold> {
        self.config.policy().check(&declaration.uri.url)?;
        self.check_resource_count(requester.uid())?;
        let (mut found, mut found_reason) = (self.find_pinned(declaration, requester).await?, None);
        // The second round is for a public copy that was recalled, and has gone since.
        for proof in [Proof::Recalled, Proof::Fresh] {
            if found.is_none() {
                let checked = self.check(declaration, requester, proof).await?;
                found_reason = checked.probe.0.private_because.clone().or(checked.unproven_because.clone());
                found = self.find_or_create(declaration, requester, checked).await?;
            }
        }
        let mut hold = found.ok_or_else(Call::unexpected)?;
        hold.private_because = why_private(declaration, &hold.resource.record, found_reason);
        Ok(hold)
    }

    /// The declaration with its version, visibility and fetch mode filled in, and the sizes of its files.
    pub async fn pin(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        checksum: bool,
    ) -> Result<(Declaration, Vec<u64>)> {
        let Checked { probe: (probe, _), namespace, .. } = self.check(declaration, requester, Proof::Recalled).await?;
        let mut sha256 = declaration.pin.sha256.clone();
        if checksum {
            let url = &declaration.uri.url;
            let actual = match &probe.listing {
                Some(items) => self.checksum_directory(url, items, requester).await?,
                None => self.checksum(url.clone(), &probe.version, requester).await?,
            };
            check_digest(sha256.get_or_insert_with(|| actual.clone()), &actual)?;
        }
        let version = probe.version;
        let mut pinned = declaration.clone();
        let is_divisible = probe.listing.is_some() && probe.validated && sha256.is_none();
        if pinned.has_default_fetch {
            pinned.state_fetch(Some(declaration.fetch_mode(version.size.filter(|_| is_divisible))));
        }
        if probe.listing.is_none() {
            pinned.filter = Default::default();
        }
        let sizes = match probe.listing {
            Some(listing) => listing.iter().filter_map(Listed::file_size).collect(),
            None => vec![version.size.unwrap_or(0)],
        };
        let pin = Pin { mtime_ms: version.mtime_ms(), size: version.size, etag: version.etag, sha256 };
        let (name, visibility) = (Some(declaration.entry_name()?), Some(namespace.visibility()));
        Ok((Declaration { name, pin, visibility, ..pinned }, sizes))
    }

    async fn checksum(&self, url: Url, version: &Version, requester: &Requester) -> Result<String> {
        let job = || Job::Checksum { url: url.clone(), version: version.clone() };
        match self.ask(&url, requester, self.reader(&url, requester), Need::Required, job).await? {
            Outcome::Digest(digest) => {
                let verdict = version.stated_sha256().map_or(Ok(()), |stated| check_digest(stated, &digest));
                verdict.map(|()| digest).during(|| format!("in `{}`", redacted(&url)))
            }
            _ => Err(Call::unexpected()),
        }
    }

    async fn checksum_directory(&self, url: &Url, items: &[Listed], requester: &Requester) -> Result<String> {
        let files: Vec<&Listed> = items.iter().filter(|item| item.kind == ListedKind::File).collect();
        let checksum = |at: usize| self.checksum(child_url(url, &files[at].path), &files[at].version, requester);
        let checksums = stream::iter(0..files.len()).map(checksum).buffered(PARALLEL_CHECKSUMS);
        let mut digests = checksums.try_collect::<Vec<String>>().await?.into_iter();
        directory_digest(items, |_| digests.next().ok_or_else(Call::unexpected))
    }

    /// Holds the newest usable resource under `alias` whose record `fits`. Fails if its listing does not fit in the
    /// memory budget.
    pub(super) async fn find(
        self: &Arc<Self>,
        alias: &str,
        declaration: &Declaration,
        requester: &Requester,
        extent: Extent,
        fits: impl Fn(&Record) -> bool,
    ) -> Result<Option<Hold>> {
        self.await_news().await?;
        for resource in self.catalog.by_alias(alias) {
            let fetch = declaration.fetch_mode(resource.record.divisible_bytes());
            if fits(&resource.record)
                && resource.is_usable().await
                && (extent == Extent::Any || resource.is_whole())
                && let Some(hold) = self.hold(&resource, &requester.access, fetch)
            {
                // A listing is charged to a holder, so it is read only now.
                match resource.load_content().await?.remote().listing().await {
                    // It is missing or torn, as after a power loss.
                    Err(fault) if fault.cause == Cause::Damaged => {}
                    listing => return listing.map(|_| Some(hold)),
                }
            }
        }
        Ok(None)
    }

    /// A whole copy that the request names exactly, and that the requester may read, needs no word with the source.
    async fn find_pinned(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Option<Hold>> {
        let Declaration { uri, pin, visibility, .. } = declaration;
        let same_shape = |record: &Record| record.kind == declaration.kind && record.pattern == declaration.pattern;
        if let Some(digest) = &pin.sha256 {
            return self.find_by_digest(digest, declaration, requester).await;
        }
        // The same path is another file in another mount namespace.
        if !pin.names_a_version() || requester.access.root.is_some() && uri.url.scheme() == "file" {
            return Ok(None);
        }
        let Some(location) = self.locate(&uri.url, requester, self.reader(&uri.url, requester)).await else {
            return Ok(None);
        };
        self.find(uri.url.as_str(), declaration, requester, Extent::Whole, |record| {
            let as_asked = match (visibility, record.namespace.visibility()) {
                (_, Visibility::Public) if uri.bare => false,
                (None, found) => found != Visibility::Application,
                (Some(asked), found) => *asked == found,
            };
            // A directory's time does not change with its files.
            let pinned = record.validated && !record.directory && record.version.check_pin(pin).is_ok();
            // The digest of a web file proves its bytes, which may be from another replica than its version is.
            let is_of_any_replica = record.sha256.is_some() && crate::resource::is_web(&record.url);
            same_shape(record)
                && !is_of_any_replica
                && requester.may_read(record)
                && record.renamed.is_none()
                && as_asked
                && record.location == location
                && pinned
        })
        .await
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
