//! Pins on web servers whose answers differ although their files do not.

use super::asking::Need;
use super::check::Proof;
use super::{Cache, Requester};
use crate::error::Result;
use crate::resource::{Declaration, Version, is_web};
use crate::source::Probe;
use crate::worker::{Access, Job};

impl Cache {
    /// The probe, with the pinned version in place of another if some replica still has the pinned one.
    pub(super) async fn of_pinned_replica(
        &self,
        probe: Probe,
        declaration: &Declaration,
        requester: &Requester,
        access: &Access,
    ) -> Probe {
        let (url, pin) = (&declaration.uri.url, declaration.file_pin());
        if !is_web(url) || !pin.names_a_version() || probe.version.check_pin(&pin).is_ok() {
            return probe;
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
