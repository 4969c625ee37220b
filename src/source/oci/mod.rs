//! `oci:`, the artifacts in a container registry.
//!
//! A probe turns a tag into digests, and each file's version is the digest of its blob. Blobs are read by that alone,
//! so a tag that moves later changes nothing for a running task. Each version also states that digest as its SHA-256,
//! so that the cache checks the blob once all of it has arrived.
//!
//! The `oci-client` crate is not used, since it makes its own connections and follows redirects unseen. These requests
//! must obey `allowed_prefixes`, and take their turns at a server that allows few connections.

mod artifact;
mod login;
mod reference;
mod registry;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use url::Url;

use self::artifact::Artifact;
pub use self::login::names_a_program;
use self::reference::{Reference, sha256_in};
use self::registry::{Caller, Repository};
use super::http::{self, Clients};
use super::{Body, Children, MAX_REMEMBERED_URLS, Probe, Settings, Source, not_a_directory};
use crate::error::{Fault, Result};
use crate::resource::{Version, Visibility};

/// By registry and name, so that all files of an artifact share their tokens.
#[derive(Default)]
pub struct Repositories(Mutex<HashMap<(String, String), Arc<Repository>>>);

impl Repositories {
    pub fn open(&self, url: &Url, settings: &Arc<Settings>, clients: &Arc<Clients>) -> Result<Arc<dyn Source>> {
        let (reference, mut known) = (Reference::parse(url)?, self.0.lock());
        if known.len() >= MAX_REMEMBERED_URLS {
            known.clear();
        }
        let new = || Arc::new(Repository::new(&reference, settings.clone(), clients.clone()));
        let repository = known.entry((reference.registry.clone(), reference.name.clone())).or_insert_with(new).clone();
        Ok(Arc::new(Oci { reference, repository }))
    }
}

struct Oci {
    reference: Reference,
    repository: Arc<Repository>,
}

#[async_trait]
impl Source for Oci {
    async fn probe(&self) -> Result<Probe> {
        self.probe_for(None).await
    }

    async fn probe_for(&self, visibility: Option<Visibility>) -> Result<Probe> {
        let may_be_public = matches!(visibility, None | Some(Visibility::Public));
        let first = if may_be_public { Caller::Stranger } else { self.repository.usual_caller() };
        let (artifact, caller) = Artifact::fetch(&self.repository, &self.reference.version, first).await?;
        let (version, listing) = artifact.select(self.reference.path.as_deref())?;
        let private_because = (caller == Caller::User).then(|| "the registry asks for credentials".to_owned());
        Ok(Probe { version, validated: true, ranges: true, listing, private_because, ..Probe::default() })
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let digest = version.etag.as_deref().unwrap_or_default();
        sha256_in(digest)?;
        let (response, size) = (self.repository.blob(digest, range.as_ref()).await?, version.size.unwrap_or(0));
        if let Some(actual) = http::version_of(&response).size.filter(|actual| *actual != size) {
            // This is not called damage, which would put the artifact's other layers in doubt too.
            return Err(Fault::other(format!("the registry's blob has {actual} bytes instead of {size}")));
        }
        http::body(response, range.as_ref(), true)
    }

    /// A blob never changes.
    async fn confirm(&self, _version: &Version) -> Result<()> {
        Ok(())
    }

    async fn children(&self) -> Result<Children> {
        let Probe { version, listing, .. } = self.probe_for(Some(Visibility::Private)).await?;
        let listing = listing.ok_or_else(|| not_a_directory(self.reference.path.as_deref().unwrap_or_default()))?;
        let names = listing.into_iter().map(|item| item.path).filter(|path| !path.contains('/')).collect();
        Ok(Children { version, names })
    }
}
