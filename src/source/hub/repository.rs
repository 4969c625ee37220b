//! What the hub says about a repository: its commit, its files and their hashes.

use std::collections::BTreeMap;

use reqwest::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::session::{LINKED_SIZE, Lead, Session, header_of};
use crate::error::{Fault, Result, printable};
use crate::resource::{HubAddress, Version, encode_name};
use crate::source::http::transport_fault;
use crate::source::{Listed, ListedKind, MAX_LISTED};

/// A stamp is this and the commit, and for a large file also its SHA-256.
const STAMP_PREFIX: &str = "commit ";
const COMMIT_DIGITS: usize = 40;

pub struct Repository<'a> {
    pub session: &'a Session,
    pub address: &'a HubAddress,
}

#[derive(Deserialize)]
pub struct Info {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(default)]
    pub private: bool,
    /// It is `false`, or how requests for access are granted.
    #[serde(default)]
    gated: serde_json::Value,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    oid: String,
    size: Option<u64>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl Info {
    pub fn is_gated(&self) -> bool {
        !self.gated.is_null() && self.gated != false
    }
}

impl Repository<'_> {
    pub fn revision(&self) -> &str {
        self.address.revision.as_deref().unwrap_or("main")
    }

    fn api(&self, action: &str, revision: &str, rest: &str) -> Result<Url> {
        let HubAddress { kind, owner, name, .. } = self.address;
        self.session.url(&format!("api/{kind}/{owner}/{name}/{action}/{}{rest}", encode_name(revision.as_bytes())))
    }

    /// The address's own path, percent-encoded, with a slash before each part.
    fn encoded_path(&self) -> String {
        self.address.path.iter().map(|part| format!("/{}", encode_name(part.as_bytes()))).collect()
    }

    /// The URL of the address's own file, or of the one at the percent-encoded path `beneath` it.
    pub fn file_url(&self, revision: &str, beneath: Option<&str>) -> Result<Url> {
        let HubAddress { kind, owner, name, .. } = self.address;
        let kind = if *kind == "models" { String::new() } else { format!("{kind}/") };
        let (revision, beneath) = (encode_name(revision.as_bytes()), beneath.map(|path| format!("/{path}")));
        let path = self.encoded_path() + &beneath.unwrap_or_default();
        self.session.url(&format!("{kind}{owner}/{name}/resolve/{revision}{path}"))
    }

    pub async fn info(&self) -> Result<Info> {
        // The whole answer would also name every file.
        let url = self.api("revision", self.revision(), "?expand=sha&expand=private&expand=gated")?;
        let info: Info = json(self.session.get(url, None).await?.0).await?;
        checked_commit(Some(&info.commit))?;
        Ok(info)
    }

    /// The version of the address's own file at its revision.
    pub async fn file_version(&self) -> Result<Version> {
        let (response, _) = self.session.head(self.file_url(self.revision(), None)?).await?;
        let size = header_of(&response, LINKED_SIZE).or(header_of(&response, "content-length"));
        let size = size.and_then(|size| size.parse().ok()).ok_or_else(|| invalid("a file has no size"))?;
        let hash = hash_in(&response).ok_or_else(|| invalid("a file has no ETag"))?;
        Ok(file_version(checked_commit(header_of(&response, "x-repo-commit"))?, size, hash))
    }

    /// What is under the address at `commit`, sorted, which puts parents first.
    pub async fn list(&self, commit: &str, recursive: bool) -> Result<Vec<Listed>> {
        let first = self.api("tree", commit, &format!("{}?recursive={recursive}", self.encoded_path()))?;
        let (mut page, mut listing) = (Some(Lead::from(first)), BTreeMap::new());
        while let Some(lead) = page {
            let (response, lead) = self.session.get(lead, None).await?;
            page = next_page(&response).map(|link| lead.next(link)).transpose()?;
            for entry in json::<Vec<TreeEntry>>(response).await? {
                let item = self.listed(commit, entry)?;
                if listing.insert(item.path.clone(), item).is_some() {
                    return Err(invalid("its listing repeats a name"));
                }
            }
            if listing.len() > MAX_LISTED {
                return Err(Fault::other(format!("the directory has more than {MAX_LISTED} entries"))
                    .hint("Name a directory within it"));
            }
        }
        Ok(listing.into_values().collect())
    }

    fn listed(&self, commit: &str, entry: TreeEntry) -> Result<Listed> {
        let mut parts = entry.path.split('/');
        let is_under = self.address.path.iter().all(|part| parts.next() == Some(part));
        let parts: Vec<String> = parts.map(|part| encode_name(part.as_bytes())).collect();
        if !is_under || parts.is_empty() || parts.iter().any(|part| matches!(&**part, "" | "." | "..")) {
            return Err(invalid(&format!("`{}` is not in the directory", printable(&entry.path))));
        }
        let path = parts.join("/");
        if entry.kind == "directory" {
            return Ok(Listed { path, kind: ListedKind::Directory, version: Version::default() });
        }
        let size = entry.size.ok_or_else(|| invalid("a file has no size"))?;
        let hash = entry.lfs.map_or(entry.oid, |large| large.oid);
        Ok(Listed { path, kind: ListedKind::File, version: file_version(commit, size, &hash) })
    }
}

/// `hash` is the SHA-256 of a large file, and git's own hash of a small one.
fn file_version(commit: &str, size: u64, hash: &str) -> Version {
    let (etag, stamp) = (Some(hash.to_owned()), Some(format!("{STAMP_PREFIX}{commit}")));
    let version = Version { size: Some(size), etag, stamp, ..Version::default() };
    if is_hex(hash, 64) { version.stating_sha256(hash) } else { version }
}

pub fn directory_version(commit: &str, listing: &[Listed]) -> Version {
    let size = listing.iter().filter_map(Listed::file_size).fold(0, u64::saturating_add);
    Version { size: Some(size), etag: Some(commit.to_owned()), ..Version::default() }
}

/// The commit at which a file has this version.
pub fn commit_of(version: &Version) -> Result<&str> {
    let commit = version.stamp.as_deref().and_then(|stamp| stamp.strip_prefix(STAMP_PREFIX)?.get(..COMMIT_DIGITS));
    commit.ok_or_else(|| Fault::other("it is not a file of a commit"))
}

/// The hash of the file that an answer of the hub is about.
pub fn hash_in(response: &Response) -> Option<&str> {
    let etag = header_of(response, "x-linked-etag").or(header_of(response, "etag"))?;
    Some(etag.trim_start_matches("W/").trim_matches('"'))
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn checked_commit(commit: Option<&str>) -> Result<&str> {
    commit.filter(|commit| is_hex(commit, COMMIT_DIGITS)).ok_or_else(|| invalid("it names no commit"))
}

fn next_page(response: &Response) -> Option<&str> {
    let headers = response.headers().get_all("link").iter().filter_map(|value| value.to_str().ok());
    let mut links = headers.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next")).map(|(url, _)| url)
}

async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = response.bytes().await.map_err(transport_fault)?;
    serde_json::from_slice(&body).map_err(|error| invalid(&error.to_string()))
}

fn invalid(why: &str) -> Fault {
    Fault::other(format!("the hub's answer is not valid: {why}")).hint("Check `HF_ENDPOINT` and any proxy")
}
