//! From a manifest to the files that its layers stand for.

use std::collections::BTreeMap;
use std::sync::Arc;

use reqwest::{Method, RequestBuilder, header};
use serde::Deserialize;

use super::reference::sha256_in;
use super::registry::{Caller, Repository, document};
use crate::error::{Cause, During, Fault, Result, printable};
use crate::resource::{Version, check_digest, encode_name, name};
use crate::source::{Listed, ListedKind, MAX_LISTED};
use crate::text;

const ACCEPTED: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";
/// An index may list indexes.
const MAX_MANIFESTS: usize = 4;

#[derive(Deserialize)]
struct Manifest {
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
    /// Present if it is an index.
    manifests: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    #[serde(default, rename = "mediaType")]
    media_type: String,
    digest: String,
    size: u64,
    annotations: Option<BTreeMap<String, String>>,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

pub struct Artifact {
    /// Of the manifest or index that the tag names.
    digest: String,
    /// Of the manifest that has the layers.
    own_digest: String,
    /// By path. A directory has no version.
    tree: BTreeMap<String, Option<Version>>,
}

impl Artifact {
    /// The artifact that has this tag or digest now, and who could see it.
    pub async fn fetch(repository: &Repository, version: &str, first: Caller) -> Result<(Arc<Self>, Caller)> {
        let accept = |request: RequestBuilder| request.header(header::ACCEPT, ACCEPTED);
        let ask = |method, version: &str, first| {
            let (path, accept) = (format!("manifests/{version}"), &accept);
            async move { repository.request(method, &path, accept, first).await }
        };
        // Registries ration the GETs of manifests, which a node's many tasks would soon use up.
        let latest = repository.latest.lock().clone();
        if let Some(latest) = latest.filter(|it| !version.contains(':') || it.digest == version) {
            match ask(Method::HEAD, version, first).await {
                Ok((it, caller))
                    if it.headers().get("docker-content-digest").is_some_and(|it| *it == *latest.digest) =>
                {
                    return Ok((latest, caller));
                }
                Err(fault) if fault.retry_after.is_some() => return Err(fault),
                _ => {}
            }
        }
        let (mut version, mut caller, mut named) = (version.to_owned(), first, None);
        for _ in 0..MAX_MANIFESTS {
            let (response, answered) = ask(Method::GET, &version, caller).await?;
            caller = if named.is_some() && caller == Caller::User { caller } else { answered };
            let bytes = document(response).await?;
            let own_digest = format!("sha256:{}", text::sha256(&*bytes)?);
            if version.contains(':') {
                check_digest(sha256_in(&version)?, sha256_in(&own_digest)?).during(|| "in its manifest")?;
            }
            let digest = named.get_or_insert_with(|| own_digest.clone()).clone();
            let manifest: Manifest = serde_json::from_slice(&bytes).map_err(|error| {
                Fault::other(format!("its manifest is malformed: {}", printable(&error.to_string())))
            })?;
            if let Some(choices) = manifest.manifests {
                version = for_this_machine(choices)?;
                continue;
            }
            let artifact = Arc::new(Self { digest, own_digest, tree: tree_of(manifest)? });
            *repository.latest.lock() = Some(artifact.clone());
            return Ok((artifact, caller));
        }
        Err(Fault::other("its indexes are nested too deeply"))
    }

    /// The version of what is at `path`, and its listing if that is a directory. With no path, a lone layer is a file.
    pub fn select(&self, path: Option<&str>) -> Result<(Version, Option<Vec<Listed>>)> {
        let mut files = self.tree.values().flatten();
        let prefix = match (path, files.next(), files.next()) {
            (None, Some(only), None) => return Ok((only.clone(), None)),
            (None | Some(""), ..) => String::new(),
            (Some(path), ..) => match self.tree.get(path) {
                Some(Some(file)) => return Ok((file.clone(), None)),
                Some(None) => format!("{path}/"),
                None => return Err(Cause::Missing.fault(format!("the artifact has no `{}`", printable(path)))),
            },
        };
        let item = |(path, version): (&String, &Option<Version>)| {
            let parts: Vec<_> = path.strip_prefix(&prefix)?.split('/').map(|it| encode_name(it.as_bytes())).collect();
            let kind = if version.is_some() { ListedKind::File } else { ListedKind::Directory };
            Some(Listed { path: parts.join("/"), kind, version: version.clone().unwrap_or_default() })
        };
        let listing: Vec<Listed> = self.tree.iter().filter_map(item).collect();
        let size = listing.iter().filter_map(Listed::file_size).fold(0, u64::saturating_add);
        Ok((Version { size: Some(size), etag: Some(self.own_digest.clone()), ..Version::default() }, Some(listing)))
    }
}

/// The digest of an index's only manifest, or of the first for this machine.
fn for_this_machine(choices: Vec<Descriptor>) -> Result<String> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let fits = |platform: &Platform| platform.os == "linux" && platform.architecture == architecture;
    let mut neutral = choices.iter().filter(|choice| choice.platform.is_none());
    let chosen = choices.iter().find(|choice| choice.platform.as_ref().is_some_and(fits));
    let Some(chosen) = chosen.or(neutral.next().filter(|_| neutral.next().is_none())) else {
        return Err(Fault::other(format!("it is an index, and no one of its manifests is for linux/{architecture}"))
            .hint("Name the one that you want by its digest"));
    };
    sha256_in(&chosen.digest).map(|_| chosen.digest.clone())
}

fn tree_of(Manifest { config, layers, .. }: Manifest) -> Result<BTreeMap<String, Option<Version>>> {
    let layers = layers.ok_or_else(|| Fault::other("its manifest has no layers, as those of Docker's schema 1"))?;
    let is_image = |config: Descriptor| {
        ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"]
            .contains(&&*config.media_type)
    };
    let is_stacked = |layer: &Descriptor| layer.title().is_none() && layer.media_type.contains(".tar");
    if config.is_some_and(is_image) && layers.len() > 1 && layers.iter().all(is_stacked) {
        return Err(Fault::other("it is a container image of several layers, which are not merged")
            .hint("Push its files with `oras push`, as they are or as one archive"));
    }
    let mut tree = BTreeMap::new();
    for layer in layers {
        let (path, version) = (layer.path()?, layer.version()?);
        for (path, version) in name::parents(&path).map(|parent| (parent, None)).chain([(&*path, Some(version))]) {
            if *tree.entry(path.to_owned()).or_insert_with(|| version.clone()) != version {
                return Err(Fault::other(format!("two of its layers claim the name `{}`", printable(path))));
            }
        }
        if tree.len() > MAX_LISTED {
            return Err(Fault::other(format!("it has more than {MAX_LISTED} entries")));
        }
    }
    Ok(tree)
}

impl Descriptor {
    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn title(&self) -> Option<&str> {
        self.annotation("org.cncf.model.filepath").or(self.annotation("org.opencontainers.image.title"))
    }

    fn version(&self) -> Result<Version> {
        let (size, etag, stamp) = (Some(self.size), Some(self.digest.clone()), Some("a blob".to_owned()));
        Ok(Version { size, etag, stamp, ..Version::default() }.stating_sha256(sha256_in(&self.digest)?))
    }

    /// A layer that is an archive of what its title names gets a suffix, so that it is not taken for that itself.
    fn path(&self) -> Result<String> {
        let hex = sha256_in(&self.digest)?;
        let Some(title) = self.title() else { return Ok(format!("sha256-{hex}")) };
        let suffix =
            match self.media_type.strip_prefix("application/vnd.cncf.model.").and_then(|it| it.rsplit('.').next()) {
                Some("tar") => ".tar",
                Some("tar+gzip") => ".tar.gz",
                Some("tar+zstd") => ".tar.zst",
                _ if self.annotation("io.deis.oras.content.unpack") == Some("true") => ".tar.gz",
                _ => "",
            };
        let path = format!("{}{suffix}", name::tidy_entry(title));
        name::check_entry(&path)
            .map_err(|fault| Fault::other(format!("in its manifest: {}", printable(&fault.message))))?;
        Ok(path)
    }
}
