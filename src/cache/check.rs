//! Asking a source what it is now, and deciding who may share it.

use std::sync::Arc;

use url::Url;

use super::record::IndexedArchive;
use super::{Cache, Requester, Resource};
use crate::error::{Cause, During, Fault, Result};
use crate::fetch::retrying;
use crate::resource::{Declaration, Namespace, Pin, Version, Visibility, is_under};
use crate::source::Probe;
use crate::text;
use crate::worker::{Access, Call, Job, Outcome};

pub const BARE_PATH: &str = "it is a bare local path, and only a `file:` URI can be public";

/// A source as it is now, and who may share it.
pub struct Checked {
    pub probe: Probed,
    pub namespace: Namespace,
    pub unproven_because: Option<String>,
    pub archive: Option<Box<IndexedArchive>>,
}

/// With the source's location.
pub type Probed = (Probe, String);

pub fn key(declaration: &Declaration, namespace: &Namespace, (probe, location): &Probed) -> Result<String> {
    let Declaration { uri, kind, pattern, pin, .. } = declaration;
    text::fingerprint(&(namespace, &uri.url, location, kind, pattern, &pin.sha256, &probe.version))
}

impl Cache {
    pub(super) async fn ask(&self, access: &Access, job: impl Fn() -> Job) -> Result<Outcome> {
        retrying(|| self.fetcher.ask_source(access, job())).await
    }

    /// The node's own credentials, if the config says that they make this URL public.
    pub(super) fn trusted(&self, url: &Url) -> Option<&Access> {
        // A query or user info could make the server do something else on the node's authority.
        let plain = url.query().is_none() && url.username().is_empty() && url.password().is_none();
        (plain && self.config.public_prefixes.iter().any(|prefix| is_under(url, prefix)))
            .then_some(&self.readers.trusted)
    }

    pub(super) fn reader<'a>(&'a self, url: &Url, requester: &'a Requester) -> &'a Access {
        self.trusted(url).unwrap_or(&requester.access)
    }

    pub(super) async fn locate(&self, url: &Url, access: &Access) -> Option<String> {
        if matches!(url.scheme(), "file" | "http" | "https") {
            return Some(String::new());
        }
        match self.fetcher.workers.run(access, Job::Locate { url: url.clone() }, Vec::new()).await {
            Ok(Outcome::Located(location)) => Some(location),
            _ => None,
        }
    }

    async fn probe(&self, url: &Url, access: &Access) -> Result<Probed> {
        match self.ask(access, || Job::Probe { url: url.clone() }).await? {
            Outcome::Probed(probe, location) => Ok((*probe, location)),
            _ => Err(Call::unexpected()),
        }
    }

    pub(super) async fn check(&self, declaration: &Declaration, requester: &Requester) -> Result<Checked> {
        let checked = self.check_source(declaration, requester, None).await?;
        if declaration.names_an_index() && checked.probe.0.listing.is_none() {
            return self.check_archive(declaration, requester, checked).await;
        }
        Ok(checked)
    }

    /// `public` is a version that is already known to be so.
    pub(super) async fn check_source(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        public: Option<&Version>,
    ) -> Result<Checked> {
        let url = &declaration.uri.url;
        let probed = self.probe(url, self.reader(url, requester)).await?;
        let probe = &probed.0;
        if probe.listing.is_some() && declaration.pin.sha256.is_some() {
            return Err(Fault::other("a directory cannot have a `sha256`"));
        }
        probe.version.check_pin(&if probe.listing.is_some() {
            directory_pin(declaration)
        } else {
            declaration.pin.clone()
        })?;
        let bare = declaration.uri.bare.then_some(BARE_PATH);
        let (visibility, unproven_because) = match (declaration.visibility, probe.private_because.as_deref().or(bare)) {
            (Some(visibility @ (Visibility::Private | Visibility::Application)), _) => (visibility, None),
            _ if self.trusted(url).is_some() => (Visibility::Public, None),
            (Some(Visibility::Public), Some(reason)) => return Err(not_public(reason)),
            (None, Some(_)) => (Visibility::Private, None),
            _ if public == Some(&probe.version) && probe.validated => (Visibility::Public, None),
            (asked, None) => match self.prove_public(declaration, requester, &probed).await {
                Ok(()) => (Visibility::Public, None),
                Err(fault) if asked.is_some() => return Err(not_public(&fault.message)),
                Err(fault) => (Visibility::Private, Some(fault.message)),
            },
        };
        Ok(Checked { probe: probed, namespace: requester.namespace(visibility), unproven_because, archive: None })
    }

    /// The node's own user, with the node's settings and mounts, must see the very same version.
    async fn prove_public(&self, declaration: &Declaration, requester: &Requester, probed: &Probed) -> Result<()> {
        let (Some(anonymous), (probe, location)) = (&self.readers.anonymous, probed) else { return Ok(()) };
        let known = |visibility| -> Result<Option<Arc<Resource>>> {
            let key = key(declaration, &requester.namespace(visibility), probed)?;
            Ok(self.index.lock().by_alias(&key).next().filter(|_| probe.validated).cloned())
        };
        if known(Visibility::Public)?.is_some() {
            return Ok(());
        }
        // A source that the node cannot reach would otherwise cost every container the whole timeout.
        let earlier = known(Visibility::Private)?.and_then(|resource| resource.record.unproven_because.clone());
        if let Some(reason) = earlier.filter(|_| declaration.visibility.is_none()) {
            return Err(Fault::other(reason));
        }
        let (url, different) =
            (&declaration.uri.url, || Fault::other("the node's own user sees a different source there"));
        // First, so that the node never asks one store about another's bucket.
        if self.locate(url, anonymous).await.as_ref() != Some(location) {
            return Err(different());
        }
        let (own, _) = self.probe(url, anonymous).await.during(|| "the node's own user cannot read it")?;
        let shape = |probe: &Probe| (probe.listing.is_some(), probe.ranges);
        if own.version != probe.version || shape(&own) != shape(probe) || probe.validated && !own.validated {
            return Err(different());
        }
        own.private_because.map_or(Ok(()), |reason| Err(Fault::other(reason)))
    }
}

fn not_public(reason: &str) -> Fault {
    Cause::Refused
        .fault(format!("it cannot be public: {reason}"))
        .hint("Leave the visibility unstated to keep it private")
}

/// Hadoop records the size of a directory's own inode, and makes up a time for one on S3.
pub fn directory_pin(declaration: &Declaration) -> Pin {
    let Declaration { pin, from_hadoop, uri, .. } = declaration;
    let mtime_ms = pin.mtime_ms.filter(|_| !(*from_hadoop && uri.url.scheme().starts_with("s3")));
    Pin { size: pin.size.filter(|_| !from_hadoop), mtime_ms, ..pin.clone() }
}
