//! `manifest --stage`: copies of local files, named by their digests, where other nodes can reach them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use url::Url;

use super::resources::own_settings;
use crate::archive::index::Header;
use crate::container::Job;
use crate::control::{Client, Owner, Request};
use crate::error::{Cause, During, Fault, Result};
use crate::resource::hadoop::Properties;
use crate::resource::{
    DIRECTORY_DIGEST_PREFIX, Declaration, Pin, Selector, Uri, Version, Visibility, check_digest, child_url,
    encode_name, sibling_url, source_name,
};
use crate::source::uploading::{Acquaintance, note_activity, persist};
use crate::source::{Listed, ListedKind, Source, Sources};
use crate::text;
use crate::worker::{EMPTY_DIRECTORY_MARKER, directory_digest};

const PARALLEL_UPLOADS: usize = 8;

struct Upload {
    local: PathBuf,
    digest: String,
    target: Url,
}

/// The job with each local source replaced by its staged copy.
pub fn stage(client: &Client, mut job: Job, owner: &Owner, directory: &str, checksum: bool) -> Result<Job> {
    let (mut directory, _) = Uri::parse(directory, Path::new(".")).during(|| "In `--stage`")?;
    Properties::from_pairs(&owner.properties).qualify(&mut directory)?;
    let (mut declarations, mut uploads) = (Vec::new(), Vec::new());
    for declaration in std::mem::take(&mut job.declarations) {
        if declaration.uri.url.scheme() != "file" {
            declarations.push(declaration);
            continue;
        }
        // The node expands wildcards and checks the pins that the job came with.
        let alone = vec![Declaration { visibility: Some(Visibility::Private), ..declaration.clone() }];
        let (job, owner) = (Job { declarations: alone, ..Job::default() }, owner.clone());
        let request = Request::Pin { job, owner, checksum: declaration.pin.sha256.is_some() };
        for local in client.ask::<Vec<Declaration>>(&request)? {
            let (url, digest) = plan(&local.uri, &local.filter.selector()?, &directory.url, &mut uploads)
                .during(|| format!("Cannot stage `{}`", local.uri))?;
            let is_file = !digest.starts_with(DIRECTORY_DIGEST_PREFIX);
            if local.names_an_index() && is_file {
                uploads.push(archive_of(&local.uri, &url).during(|| format!("Cannot stage `{}`", local.uri))?);
            }
            // A directory's copy has files where it has symlinks, and so another digest.
            if let Some(expected) = local.pin.sha256.as_ref().filter(|_| is_file) {
                check_digest(expected, &digest).during(|| format!("Cannot stage `{}`", local.uri))?;
            }
            let pin = Pin { sha256: (checksum || local.pin.sha256.is_some()).then_some(digest), ..Pin::default() };
            let visibility = declaration.visibility.or(Some(Visibility::Private));
            declarations.push(Declaration {
                uri: Uri { url, bare: false },
                pin,
                visibility,
                from_hadoop: false,
                ..local
            });
        }
    }
    uploads.sort_by(|left, right| left.target.cmp(&right.target));
    uploads.dedup_by(|left, right| left.target == right.target);

    let sources = Sources::new(own_settings(client, &owner.properties)?);
    let send = async |upload: &Upload| {
        let sent = upload.send(&sources).await;
        sent.during(|| format!("Cannot stage `{}` in `{directory}`", upload.local.display()))
    };
    let all = stream::iter(&uploads).map(send).buffer_unordered(PARALLEL_UPLOADS).try_collect::<()>();
    tokio::runtime::Runtime::new()?.block_on(all)?;
    Ok(Job { declarations, ..job })
}

/// Adds the uploads for one source. Returns the URL and the digest of its copy.
fn plan(source: &Uri, selector: &Selector, directory: &Url, uploads: &mut Vec<Upload>) -> Result<(Url, String)> {
    let root = source.local_path().ok_or_else(|| Fault::other("it is not a local path"))?;
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(&root).follow_links(true).sort_by_file_name() {
        let entry = entry.map_err(Fault::other)?;
        let parts = entry.path().components().skip(root.components().count());
        let relative: String = parts.map(|part| format!("/{}", encode_name(part.as_os_str().as_bytes()))).collect();
        if entry.depth() > 0 && !selector.selects(&relative[1..], entry.file_type().is_dir()) {
            continue;
        }
        if entry.file_type().is_file() {
            files.push((relative, text::sha256(fs_err::File::open(entry.path())?)?, entry.into_path()));
        } else if entry.file_type().is_dir() && entry.depth() > 0 && fs_err::read_dir(entry.path())?.next().is_none() {
            let marker = format!("{relative}/{EMPTY_DIRECTORY_MARKER}");
            files.push((marker, text::sha256(std::io::empty())?, "/dev/null".into()));
        }
    }
    let own_digest = match files.as_slice() {
        [] => return Err(Fault::other("it holds no files")),
        [(relative, digest, _)] if relative.is_empty() => Some(digest.clone()),
        _ => None,
    };
    let listing: String = files.iter().map(|(relative, digest, _)| format!("{digest} {relative}\n")).collect();
    let digest = own_digest.clone().map_or_else(|| text::sha256(listing.as_bytes()), Ok)?;
    let place = format!("{digest}/{}", encode_name(source_name(&source.url).unwrap_or(digest.clone()).as_bytes()));
    let copy_digest = own_digest.map_or_else(|| digest_of_files(&files), Ok)?;
    for (relative, digest, local) in files {
        uploads.push(Upload { local, digest, target: child_url(directory, &format!("{place}{relative}")) });
    }
    Ok((child_url(directory, &place), copy_digest))
}

/// The digest of a directory that holds just these files, each given by its path after a slash and its digest.
fn digest_of_files(files: &[(String, String, PathBuf)]) -> Result<String> {
    let (mut items, mut digests) = (Vec::new(), Vec::new());
    for (path, digest, _) in files {
        let (path, kind) = match path.strip_suffix(&format!("/{EMPTY_DIRECTORY_MARKER}")) {
            Some("") => continue,
            Some(directory) => (directory, ListedKind::Directory),
            None => (path.as_str(), ListedKind::File),
        };
        digests.extend((kind == ListedKind::File).then(|| digest.clone()));
        items.push(Listed { path: path[1..].to_owned(), kind, version: Version::default() });
    }
    let mut digests = digests.into_iter();
    directory_digest(&items, |_| Ok(digests.next().unwrap_or_default()))
}

/// The upload that puts an index's archive beside its `copy`.
fn archive_of(index: &Uri, copy: &Url) -> Result<Upload> {
    let path = index.local_path().ok_or_else(|| Fault::other("it is not a local path"))?;
    let header = Header::of(&fs_err::File::open(path)?.into_file())?;
    let mut places = header.archive_urls(&index.url).into_iter().filter_map(|url| url.to_file_path().ok());
    let local = places.find(|place| place.is_file()).ok_or_else(|| Fault::other("its archive is missing"))?;
    let (digest, target) = (text::sha256(fs_err::File::open(&local)?)?, sibling_url(copy, header.archive_name()));
    Ok(Upload { local, digest, target })
}

impl Upload {
    /// A name and a size prove nothing about a copy that anyone with the right to write there could have made.
    async fn is_copied(&self, target: &dyn Source, version: &Version) -> Result<bool> {
        if version.size != Some(fs_err::metadata(&self.local)?.len()) {
            return Ok(false);
        }
        let (mut chunks, mut hasher) = (target.read(version, None).await?.chunks, Sha256::new());
        while let Some(chunk) = chunks.try_next().await? {
            note_activity();
            hasher.update(chunk);
        }
        Ok(hex::encode(hasher.finalize()) == self.digest)
    }

    async fn send(&self, sources: &Sources) -> Result<()> {
        let target = sources.open(&self.target, None)?;
        let look = async || match target.probe().await {
            Ok(probe) => Ok(self.is_copied(&*target, &probe.version).await.unwrap_or(false)),
            // S3 refuses to say that a key is missing to those who may not list its bucket.
            Err(fault) if matches!(fault.cause, Cause::Missing | Cause::Refused) => Ok(false),
            Err(fault) => Err(fault),
        };
        if persist(&self.target, sources.settings(), Acquaintance::New, look).await? {
            return Ok(());
        }
        // From a snapshot: an edit in mid-upload would leave other bytes under this digest for good.
        let mut snapshot = tempfile::NamedTempFile::new()?;
        std::io::copy(&mut fs_err::File::open(&self.local)?.into_file(), snapshot.as_file_mut())?;
        if text::sha256(snapshot.reopen()?)? != self.digest {
            return Err(Cause::Changed.fault("it changed while it was being staged"));
        }
        persist(&self.target, sources.settings(), Acquaintance::Known, || target.upload(snapshot.path())).await
    }
}
