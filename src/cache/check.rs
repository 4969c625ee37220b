//! Asking a source what it is now, and deciding who may share it.
//!
//! The requester's worker is the requester's code. Its word can find a public resource, which grants nothing, but all
//! that goes into a public record comes from a probe by the node's own user.
//!
//! So a new public source is usually probed twice, by the requester and then by the node. Where the two would send the
//! very same request to a web server, the node's stands alone. The requester must then still show, with a bare
//! connection, that no firewall keeps them from that server.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use url::Url;

use super::asking::Need;
use super::record::IndexedArchive;
use super::{Cache, Requester, Resource};
use crate::error::{Cause, During, Fault, Result};
use crate::resource::{DIRECTORY_DIGEST_PREFIX, Declaration, Namespace, Pin, Version, Visibility, is_under};
use crate::source::Probe;
use crate::text;
use crate::worker::{Access, Call, Job, Outcome, Work};

pub const BARE_PATH: &str = "it is a bare local path, and only a `file:` URI can be public";

/// A source as it is now, and who may share it.
pub struct Checked {
    pub probe: Probed,
    pub namespace: Namespace,
    pub unproven_because: Option<String>,
    pub archive: Option<Box<IndexedArchive>>,
    /// It is public because the cache has that version so. The probe is then the requester's, and must not be stored.
    pub recalled: bool,
}

/// What shows that a source is public.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// A public copy of the same version will do, which spares a request.
    Recalled,
    /// Only a probe by the node's own user.
    Fresh,
}

/// With the source's location.
pub type Probed = (Probe, String);

pub fn key(declaration: &Declaration, namespace: &Namespace, (probe, location): &Probed) -> Result<String> {
    let Declaration { uri, kind, pattern, pin, .. } = declaration;
    let version = Version { doubt: Default::default(), ..probe.version.clone() };
    text::fingerprint(&(namespace, &uri.url, location, kind, pattern, &pin.sha256, version))
}

impl Cache {
    /// The node's own credentials, if the config says that they make this URL public.
    pub(super) fn trusted(&self, url: &Url) -> Option<&Access> {
        // A query or user info could make the server do something else on the node's authority.
        (is_plain(url) && self.config.public_prefixes.iter().any(|prefix| is_under(url, prefix)))
            .then_some(&self.readers.trusted)
    }

    pub(super) fn reader<'a>(&'a self, url: &Url, requester: &'a Requester) -> &'a Access {
        self.trusted(url).unwrap_or(&requester.access)
    }

    pub(super) async fn locate(&self, url: &Url, requester: &Requester, access: &Access) -> Option<String> {
        if matches!(url.scheme(), "file" | "http" | "https") {
            return Some(String::new());
        }
        let slot = self.fetcher.workers.slot(Work::Other, || vec![requester.uid()]).await;
        match self.fetcher.workers.run(&slot, access, Job::Locate { url: url.clone() }, Vec::new()).await {
            Ok(Outcome::Located(location)) => Some(location),
            _ => None,
        }
    }

    async fn probe(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        access: &Access,
        need: Need,
    ) -> Result<Probed> {
        let url = &declaration.uri.url;
        // What is under `public_prefixes` is public by the config, and needs no proof.
        let visibility = if self.trusted(url).is_some() { Some(Visibility::Private) } else { declaration.visibility };
        let (filter, pin) = (&declaration.filter, directory_pin(declaration));
        let job = || Job::Probe { url: url.clone(), visibility, filter: filter.clone(), pin: pin.clone() };
        match self.ask(url, requester, access, need, job).await? {
            Outcome::Probed(probe, location) => Ok((*probe, location)),
            _ => Err(Call::unexpected()),
        }
    }

    /// The node's own probe, if it is worth making before the requester's and it succeeds.
    ///
    /// A URL that is in the cache is left to the requester, whose one probe will usually find that copy.
    async fn probe_as_node_first(&self, declaration: &Declaration, requester: &Requester) -> Result<Option<Probed>> {
        let (url, identity) = (&declaration.uri.url, &requester.access.identity);
        let Some(anonymous) = self.readers.anonymous.as_ref().filter(|anonymous| {
            matches!(url.scheme(), "http" | "https")
                && matches!(declaration.visibility, None | Some(Visibility::Public))
                && is_plain(url)
                && self.trusted(url).is_none()
                && identity.connects_directly_like(&anonymous.identity, url.scheme())
                && self.catalog.by_alias(url.as_str()).is_empty()
        }) else {
            return Ok(None);
        };
        let contact = requester.contacts.with(url);
        let reach = async || {
            let (access, job) = (Access::from(identity.without_settings()), Job::Reach { url: url.clone() });
            self.fetcher.ask_source(url, || vec![requester.uid()], &access, job).await.is_ok()
        };
        if contact.needs_requester.load(Ordering::Relaxed) || !*contact.is_reachable.get_or_init(reach).await {
            return Ok(None);
        }
        let probed = self.probe(declaration, requester, anonymous, Need::Optional).await;
        let is_enough = probed.as_ref().is_ok_and(|(probe, _)| probe.is_same_for_all);
        contact.needs_requester.fetch_or(!is_enough, Ordering::Relaxed);
        match probed {
            // The server has asked this machine to stay away, and the requester's probe would be the same request.
            Err(fault) if fault.retry_after.is_some() => Err(fault),
            probed => Ok(probed.ok()),
        }
    }

    pub(super) async fn check(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        proof: Proof,
    ) -> Result<Checked> {
        let checked = self.check_source(declaration, requester, proof, None).await?;
        if declaration.names_an_index() && checked.probe.0.listing.is_none() {
            return self.check_archive(declaration, requester, proof, checked).await;
        }
        Ok(checked)
    }

    /// `public` is a version that is already known to be so.
    pub(super) async fn check_source(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        proof: Proof,
        public: Option<&Version>,
    ) -> Result<Checked> {
        let url = &declaration.uri.url;
        let bare = declaration.uri.bare.then_some(BARE_PATH);
        let checked = |probe, visibility, unproven_because, recalled| {
            Ok(Checked { probe, namespace: requester.namespace(visibility), unproven_because, archive: None, recalled })
        };
        let own = match self.probe_as_node_first(declaration, requester).await? {
            Some(own) if own.0.is_same_for_all => {
                check_pin(declaration, &own.0)?;
                return checked(own, Visibility::Public, None, false);
            }
            own => own,
        };
        let probed = self.probe(declaration, requester, self.reader(url, requester), Need::Required).await?;
        let probe = &probed.0;
        check_pin(declaration, probe)?;
        let known = || self.known(declaration, requester, &probed, Visibility::Public).is_some();
        let is_recalled = || proof == Proof::Recalled && probe.validated && (public == Some(&probe.version) || known());
        let reason = probe.private_because.as_deref().or(bare);
        match (declaration.visibility, reason, &self.readers.anonymous) {
            (Some(asked @ (Visibility::Private | Visibility::Application)), ..) => checked(probed, asked, None, false),
            _ if self.trusted(url).is_some() => checked(probed, Visibility::Public, None, false),
            (Some(Visibility::Public), Some(reason), _) => Err(not_public(reason)),
            (None, Some(_), _) => checked(probed, Visibility::Private, None, false),
            // The node has one user, whose worker is its own.
            (_, None, None) => checked(probed, Visibility::Public, None, false),
            _ if is_recalled() => checked(probed, Visibility::Public, None, true),
            (asked, None, Some(anonymous)) => {
                match self.own_probe(declaration, requester, anonymous, &probed, own).await {
                    Ok(own) => checked(own, Visibility::Public, None, false),
                    Err(fault) if asked.is_some() => Err(not_public(&fault.message)),
                    Err(fault) => checked(probed, Visibility::Private, Some(fault.message), false),
                }
            }
        }
    }

    /// The cached copy of this version with that visibility, if there is one.
    fn known(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        probed: &Probed,
        visibility: Visibility,
    ) -> Option<Arc<Resource>> {
        let key = key(declaration, &requester.namespace(visibility), probed).ok().filter(|_| probed.0.validated)?;
        self.catalog.by_alias(&key).into_iter().next()
    }

    /// What the node's own user sees, with the node's settings and mounts. Fails unless that is open to all, and the
    /// very version that the requester saw. `own` is that probe, if it has been made already.
    async fn own_probe(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        anonymous: &Access,
        probed: &Probed,
        own: Option<Probed>,
    ) -> Result<Probed> {
        let (probe, location) = probed;
        // A source that the node cannot reach would otherwise cost every container the whole timeout.
        let earlier = self
            .known(declaration, requester, probed, Visibility::Private)
            .and_then(|resource| resource.record.unproven_because.clone());
        if let Some(reason) = earlier.filter(|_| declaration.visibility.is_none()) {
            return Err(Fault::other(reason));
        }
        let (url, different) =
            (&declaration.uri.url, || Fault::other("the node's own user sees a different source there"));
        // First, so that the node never asks one store about another's bucket.
        if self.locate(url, requester, anonymous).await.as_ref() != Some(location) {
            return Err(different());
        }
        let need = if declaration.visibility.is_some() { Need::Required } else { Need::Optional };
        // Of a web server's replicas, the node looks for the one that the requester saw. A digest fits them all.
        let (mut seen, is_web) = (declaration.clone(), crate::resource::is_web(url));
        let is_by_digest = is_web && seen.pin.sha256.is_some() && probe.version.size.is_some();
        if is_web {
            (seen.pin.mtime_ms, seen.pin.size) = (probe.version.mtime_ms(), probe.version.size);
            seen.pin.etag.clone_from(&probe.version.etag);
        }
        let is_same = |own: &Probe| match is_by_digest {
            true => own.version.size == probe.version.size,
            false => own.version == probe.version && (own.validated || !probe.validated),
        };
        let (own, own_location) = match own.filter(|own| is_same(&own.0)) {
            Some(own) => own,
            None => {
                self.probe(&seen, requester, anonymous, need).await.during(|| "the node's own user cannot read it")?
            }
        };
        let shape = |probe: &Probe| (probe.listing.is_some(), probe.ranges);
        if !is_same(&own) || shape(&own) != shape(probe) {
            return Err(different());
        }
        match own.private_because {
            Some(reason) => Err(Fault::other(reason)),
            // Only a file's owner can see that it is open for writing. A false doubt only costs the requester a copy.
            None => Ok((Probe { validated: probe.validated && own.validated, ..own }, own_location)),
        }
    }
}

fn is_plain(url: &Url) -> bool {
    url.query().is_none() && !crate::resource::has_login(url)
}

/// Fails unless the source is what the declaration's pin says.
fn check_pin(declaration: &Declaration, probe: &Probe) -> Result<()> {
    check_digest_form(declaration, probe)?;
    match probe.listing {
        Some(_) => {
            // With a filter the pinned size may be that of the whole, so the worker has compared it.
            let pin = directory_pin(declaration);
            probe.version.check_pin(&Pin { size: pin.size.filter(|_| declaration.filter.is_empty()), ..pin })
        }
        None => declaration.check_file(&probe.version),
    }
}

fn check_digest_form(declaration: &Declaration, probe: &Probe) -> Result<()> {
    let kind = |is_directory| if is_directory { "directory" } else { "file" };
    let stated = declaration.pin.sha256.as_ref().map(|digest| kind(digest.starts_with(DIRECTORY_DIGEST_PREFIX)));
    match (stated, kind(probe.listing.is_some())) {
        (Some(stated), found) if stated != found => {
            Err(Fault::other(format!("it is a {found}, and its `sha256` is that of a {stated}"))
                .hint("`sidefs manifest --checksum` computes the right one"))
        }
        _ => Ok(()),
    }
}

fn not_public(reason: &str) -> Fault {
    Cause::Refused
        .fault(format!("it cannot be public: {reason}"))
        .hint("Leave the visibility unstated to keep it private")
}

/// Hadoop records the size of a directory's own inode, and makes up a time for one in an object store.
pub fn directory_pin(declaration: &Declaration) -> Pin {
    let Declaration { pin, from_hadoop, uri, .. } = declaration;
    let is_prefix = matches!(uri.url.scheme(), "s3" | "s3a" | "s3n" | "gs" | "abfs" | "abfss");
    let mtime_ms = pin.mtime_ms.filter(|_| !(*from_hadoop && is_prefix));
    Pin { size: pin.size.filter(|_| !from_hadoop), mtime_ms, ..pin.clone() }
}
