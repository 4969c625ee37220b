//! `hf:`, the Hugging Face Hub.
//!
//! A probe finds the commit that the revision names, and every read names that commit. A commit never changes, so a
//! read needs no second look at the source, and a branch that moves meanwhile disturbs no task.

mod repository;
mod session;
mod settings;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::{Response, StatusCode};
use url::Url;

use self::repository::{Repository, commit_of, directory_version, hash_in, is_hex};
use self::session::{Lead, Session, header_of};
use super::http::{Clients, transport_fault};
use super::{Body, Children, MAX_REMEMBERED_URLS, Probe, Purpose, Settings, Source};
use crate::error::{Cause, Fault, Result};
use crate::resource::{HubAddress, Version, Visibility};

/// The signed URL at which a large file was last found. It is locked while the hub is asked for one.
type Target = Arc<tokio::sync::Mutex<Option<Lead>>>;

/// The hub limits the rate of requests and its file stores do not, so it is asked once for all of a file's ranges.
#[derive(Clone, Default)]
pub struct Targets(Arc<Mutex<HashMap<Url, Target>>>);

impl Targets {
    fn of(&self, file: &Url) -> Target {
        let mut targets = self.0.lock();
        if targets.len() >= MAX_REMEMBERED_URLS {
            targets.clear();
        }
        targets.entry(file.clone()).or_default().clone()
    }
}

pub struct Hub {
    address: HubAddress,
    session: Session,
    targets: Targets,
}

impl Hub {
    pub fn new(url: &Url, targets: Targets, clients: Arc<Clients>, settings: Arc<Settings>) -> Result<Self> {
        Ok(Self { address: HubAddress::parse(url)?, session: Session::new(clients, settings)?, targets })
    }

    fn repository(&self) -> Repository<'_> {
        Repository { session: &self.session, address: &self.address }
    }

    async fn probe_directory(&self, visibility: Option<Visibility>) -> Result<Probe> {
        let repository = self.repository();
        let info = repository.info().await?;
        let listing = repository.list(&info.commit, true).await?;
        // Anyone may list a gated repository and read its model card, so the largest file speaks for the rest.
        let largest = listing.iter().filter(|item| item.file_size().is_some()).max_by_key(|item| item.version.size);
        let sample = largest.map(|item| repository.file_url(&info.commit, Some(&item.path))).transpose()?;
        let is_closed = [(info.private, "private"), (info.is_gated(), "gated")].into_iter().find(|(is, _)| *is);
        let mut private_because = is_closed.map(|(_, how)| format!("the repository is {how}"));
        if let Some(sample) = sample {
            let own = self.session.head(sample.clone());
            let (own, strangers) = tokio::join!(own, async {
                if private_because.is_some() { Ok(None) } else { self.why_private(sample, visibility).await }
            });
            private_because = own.and(strangers)?.or(private_because);
        }
        let version = directory_version(&info.commit, &listing);
        Ok(Probe {
            version,
            validated: true,
            ranges: true,
            listing: Some(listing),
            private_because,
            ..Probe::default()
        })
    }

    /// Why a stranger could not read `file`, if the answers so far were to a token and the source may be public.
    async fn why_private(&self, file: Url, visibility: Option<Visibility>) -> Result<Option<String>> {
        let may_be_public = matches!(visibility, None | Some(Visibility::Public));
        let Some(stranger) = self.session.as_stranger().filter(|_| may_be_public) else { return Ok(None) };
        match stranger.head(file).await {
            // Strangers have a lower rate limit, which is worth waiting out only if the source must be public.
            Err(fault) if fault.cause == Cause::Transient && visibility.is_some() => Err(fault),
            answer => Ok(answer.err().map(|fault| fault.message)),
        }
    }

    /// Where the content of a large file is, and whether that was remembered.
    async fn find(&self, file: &Url, version: &Version, expired: Option<&Lead>) -> Result<(Lead, bool)> {
        let target = self.targets.of(file);
        let mut target = target.lock().await;
        if let Some(known) = target.as_ref().filter(|known| Some(*known) != expired) {
            return Ok((known.clone(), true));
        }
        // This names no range, since the hub may sign a URL for only the range that was asked for.
        let (response, found) = self.session.head(file.clone()).await?;
        check_hash(version, &response)?;
        Ok((target.insert(found).clone(), false))
    }

    async fn get_large(&self, file: &Url, version: &Version, range: Option<&Range<u64>>) -> Result<Response> {
        let (target, is_remembered) = self.find(file, version, None).await?;
        let (response, _) = match self.session.get(target.clone(), range).await {
            // Stores refuse an expired signature in several ways.
            Err(fault) if is_remembered && fault.cause != Cause::Transient => {
                self.session.get(self.find(file, version, Some(&target)).await?.0, range).await
            }
            answer => answer,
        }?;
        Ok(response)
    }
}

#[async_trait]
impl Source for Hub {
    async fn probe(&self) -> Result<Probe> {
        self.probe_for(None).await
    }

    async fn probe_for(&self, visibility: Option<Visibility>) -> Result<Probe> {
        if self.address.path.is_empty() {
            return self.probe_directory(visibility).await;
        }
        let version = match self.repository().file_version().await {
            Err(fault) if fault.cause == Cause::Missing => return self.probe_directory(visibility).await,
            version => version?,
        };
        let file = self.repository().file_url(commit_of(&version)?, None)?;
        let private_because = self.why_private(file, visibility).await?;
        Ok(Probe { version, validated: true, ranges: true, private_because, ..Probe::default() })
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let file = self.repository().file_url(commit_of(version)?, None)?;
        let response = match version.stated_sha256() {
            Some(_) => self.get_large(&file, version, range.as_ref()).await?,
            None => self.session.get(file, range.as_ref()).await?.0,
        };
        // A file store has ETags of its own.
        if response.headers().contains_key("x-repo-commit") {
            check_hash(version, &response)?;
        }
        let whole = response.status() != StatusCode::PARTIAL_CONTENT;
        let (start, size) = if whole { Some((0, response.content_length())) } else { content_range(&response) }
            .filter(|(start, _)| *start <= range.map_or(0, |range| range.start))
            .ok_or_else(|| Fault::other("the hub sent a different range than was asked for"))?;
        version.check_same(&Version { size, ..version.clone() })?;
        let chunks = response.bytes_stream().map_err(transport_fault).boxed();
        Ok(Body { start, whole, is_atomic: true, is_contested: false, chunks })
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        let (response, _) = self.session.head(self.repository().file_url(commit_of(version)?, None)?).await?;
        check_hash(version, &response)
    }

    async fn children(&self) -> Result<Children> {
        let commit = self.repository().info().await?.commit;
        let listing = self.repository().list(&commit, false).await?;
        let version = directory_version(&commit, &listing);
        Ok(Children { version, names: listing.into_iter().map(|item| item.path).collect() })
    }

    async fn location(&self) -> Result<String> {
        Ok(self.session.endpoint.to_string())
    }

    async fn write(&self, _local: &std::path::Path, _purpose: Purpose) -> Result<()> {
        self.check_writable().await
    }

    async fn check_writable(&self) -> Result<()> {
        Err(Fault::other("files cannot be staged on or written to the Hugging Face Hub").hint("Use `hf upload`"))
    }
}

/// Catches a mirror that ignores the commit. An ETag of another form than the hub's is the mirror's own.
fn check_hash(version: &Version, response: &Response) -> Result<()> {
    let digits = version.etag.as_ref().map_or(0, String::len);
    let etag = hash_in(response).filter(|hash| is_hex(hash, digits)).map(str::to_owned);
    version.check_same(&Version { etag, ..version.clone() })
}

/// The first byte of a partial response, and the size of the whole if it is stated.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let (range, size) = header_of(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()))
}
