//! Pins on web servers whose answers differ although their files do not.

use super::asking::Need;
use super::check::Proof;
use super::{Cache, Record, Requester};
use crate::error::Result;
use crate::resource::{Declaration, Namespace, Version, is_web};
use crate::source::Probe;
use crate::worker::{Access, Job};

impl Cache {
    /// The probe, with the pinned version in place of another if some replica still has the pinned one. With no such
    /// pin, it has the version of a cached copy that differs only in its time.
    pub(super) async fn of_pinned_replica(
        &self,
        probe: Probe,
        declaration: &Declaration,
        requester: &Requester,
        access: &Access,
    ) -> Probe {
        let (url, pin) = (&declaration.uri.url, declaration.file_pin());
        if !is_web(url) {
            return probe;
        }
        if !pin.names_a_version() || probe.version.check_pin(&pin).is_ok() {
            // What the node's own user saw goes into public records, so it takes nothing from a user's.
            let may_lend = |record: &Record| {
                record.namespace == Namespace::Public || !access.identity.is_fetch_user && requester.may_read(record)
            };
            let fits = |version: &Version| version.is_like(&probe.version) && version.check_pin(&pin).is_ok();
            let copies = self.catalog.by_alias(url.as_str());
            let copy = copies.iter().map(|it| &it.record).find(|it| it.validated && may_lend(it) && fits(&it.version));
            return Probe { version: copy.map_or(&probe.version, |copy| &copy.version).clone(), ..probe };
        }
        let version = pin.as_web_version(pin.size.or(probe.version.size));
        let job = || Job::Confirm { url: url.clone(), version: version.clone() };
        match self.ask(url, requester, access, Need::Optional, job).await {
            Ok(_) => Probe { version, ..probe },
            Err(_) => probe,
        }
    }

    /// What a manifest can pin of `version`. Validators that move with the clock would never match again.
    pub(super) async fn without_clock(
        &self,
        version: Version,
        declaration: &Declaration,
        requester: &Requester,
    ) -> Result<Version> {
        if !version.is_unsettled() {
            return Ok(version);
        }
        tokio::time::sleep(Version::TICK).await;
        let later = self.check(declaration, requester, Proof::Recalled).await?.probe.0.version;
        let mtime = version.mtime.filter(|_| later.mtime == version.mtime);
        Ok(Version { mtime, etag: version.etag.filter(|etag| later.etag.as_ref() == Some(etag)), ..version })
    }
}
