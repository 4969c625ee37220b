//! The keys under a prefix, and the directory that they make.
//!
//! `object_store`'s own listing drops the final slash that tells a directory's marker from an empty file.

use std::collections::BTreeMap;

use http::Method;
use roxmltree::Node;

use super::{Connection, Request, object_path, version};
use crate::error::{Cause, Fault, Result};
use crate::resource::{Version, decode_path, encode_name};
use crate::source::http::transport_fault;
use crate::source::{Children, Listed, ListedKind, MAX_LISTED, listing_etag};
use crate::text;

/// How EMR and the old `s3n` client mark a directory.
const FOLDER_SUFFIX: &str = "_$folder$";

/// A key or a common prefix. One that ends in a slash is a directory.
pub type Key = (String, Version);

/// Asks for one page of a listing.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    prefix: &'a str,
    is_shallow: bool,
    /// One key is enough.
    is_sample: bool,
    token: Option<&'a str>,
}

impl Query<'_> {
    /// The parameters, each after an `&`, given the names that a protocol has for the last two.
    pub fn parameters(&self, limit: &str, token: &str) -> String {
        let all = [
            ("prefix", Some(self.prefix)),
            ("delimiter", self.is_shallow.then_some("/")),
            (limit, self.is_sample.then_some("1")),
            (token, self.token),
        ];
        let encoded = |(name, value): (&str, Option<&str>)| Some(format!("&{name}={}", encode_name(value?.as_bytes())));
        all.into_iter().filter_map(encoded).collect()
    }

    /// The query of S3's `ListObjectsV2`. It asks for encoded keys, since XML cannot carry every character.
    pub fn for_bucket_result(&self) -> String {
        format!("list-type=2&encoding-type=url{}", self.parameters("max-keys", "continuation-token"))
    }
}

pub struct Page {
    pub keys: Vec<Key>,
    /// Asks for the next page.
    pub token: Option<String>,
}

pub async fn tree(connection: &Connection, prefix: &str) -> Result<(Version, Vec<Listed>)> {
    let listing = arrange(prefix, list(connection, prefix, false).await?)?;
    let versions = listing.iter().map(|listed| &listed.version);
    let version = version::of_prefix(&connection.location(), &text::fingerprint(&listing)?, versions);
    Ok((Version { etag: Some(listing_etag(&listing)?), ..version }, listing))
}

pub async fn children(connection: &Connection, prefix: &str) -> Result<Children> {
    let listing = arrange(prefix, list(connection, prefix, true).await?)?;
    let versions = listing.iter().map(|listed| &listed.version);
    let version = version::of_prefix(&connection.location(), &text::fingerprint(&listing)?, versions);
    Ok(Children { version, names: listing.into_iter().map(|listed| listed.path).collect() })
}

/// Whether any key starts with `prefix`.
pub async fn has_keys(connection: &Connection, prefix: &str) -> Result<bool> {
    Ok(!keys(connection, Query { prefix, is_shallow: false, is_sample: true, token: None }).await?.is_empty())
}

/// The keys lose their prefix.
async fn page(connection: &Connection, query: Query<'_>) -> Result<Page> {
    let request = Request::new(Method::GET, connection.service().listing_target(&query));
    let xml = connection.send(request).await?.bytes().await.map_err(transport_fault)?;
    let xml = String::from_utf8_lossy(&xml);
    let document = roxmltree::Document::parse(xml.trim_start()).map_err(|error| invalid(&error.to_string()))?;
    let mut page = connection.service().read_listing(document.root_element())?;
    for (key, _) in &mut page.keys {
        *key = key.strip_prefix(query.prefix).ok_or_else(|| invalid("a key is outside the prefix"))?.to_owned();
    }
    Ok(page)
}

/// Any page may be empty, and yet be followed by another.
async fn keys(connection: &Connection, query: Query<'_>) -> Result<Vec<Key>> {
    let (mut keys, mut token) = (Vec::new(), None);
    loop {
        let page = page(connection, Query { token: token.as_deref(), ..query }).await?;
        keys.extend(page.keys);
        if keys.len() > MAX_LISTED {
            return Err(too_many());
        }
        if page.token.is_none() || query.is_sample && !keys.is_empty() {
            return Ok(keys);
        }
        if std::mem::replace(&mut token, page.token) == token {
            return Err(Fault::other("the store's listing repeats a page"));
        }
    }
}

async fn list(connection: &Connection, prefix: &str, is_shallow: bool) -> Result<Vec<Key>> {
    let keys = keys(connection, Query { prefix, is_shallow, is_sample: false, token: None }).await?;
    if keys.is_empty() && !prefix.is_empty() {
        return Err(Cause::Missing.fault("the source does not exist"));
    }
    Ok(keys)
}

pub fn invalid(why: &str) -> Fault {
    Fault::other(format!("the store's listing is not valid: {why}"))
}

/// The text of the element's first child with this tag.
pub fn field(node: Node, tag: &str) -> Option<String> {
    Some(node.children().find(|it| it.has_tag_name(tag))?.text()?.to_owned())
}

/// Reads the answer to [`Query::for_bucket_result`].
pub(super) fn read_bucket_result(root: Node, location: &str) -> Result<Page> {
    if !root.has_tag_name("ListBucketResult") {
        return Err(invalid("it is not a `ListBucketResult`"));
    }
    // Some stores ignore the request for encoded keys.
    let encoded = field(root, "EncodingType").is_some_and(|encoding| encoding == "url");
    let decoded = |key: Option<String>| {
        let key = key.and_then(|key| match encoded {
            true => String::from_utf8(decode_path(&key.replace('+', " "))).ok(),
            false => Some(key),
        });
        key.ok_or_else(|| invalid("a key is missing or not UTF-8"))
    };
    let mut keys = Vec::new();
    for node in root.children() {
        if node.has_tag_name("CommonPrefixes") {
            keys.push((decoded(field(node, "Prefix"))?, Version::default()));
        } else if node.has_tag_name("Contents") {
            let size = field(node, "Size").and_then(|size| size.parse().ok());
            let size = size.ok_or_else(|| invalid("an object has no size"))?;
            let mtime = field(node, "LastModified").and_then(|time| time.parse().ok());
            keys.push((decoded(field(node, "Key"))?, version::of_listed(location, size, mtime, field(node, "ETag"))));
        }
    }
    match (field(root, "IsTruncated").as_deref(), field(root, "NextContinuationToken")) {
        (Some("true"), None) => Err(invalid("it is cut short, with no token for the rest")),
        (Some("false"), _) => Ok(Page { keys, token: None }),
        (_, token) => Ok(Page { keys, token }),
    }
}

/// Sorted, which puts parents first, and with the directories that the keys only imply.
fn arrange(prefix: &str, keys: Vec<Key>) -> Result<Vec<Listed>> {
    let (mut files, mut directories) = (BTreeMap::new(), BTreeMap::new());
    for (key, version) in keys {
        let marked = key.strip_suffix('/').or(key.strip_suffix(FOLDER_SUFFIX).filter(|_| version.size == Some(0)));
        if key.is_empty() || key == FOLDER_SUFFIX {
            continue;
        }
        let path = marked.unwrap_or(&key);
        object_path(&format!("{prefix}{path}"))?;
        let path = path.split('/').map(|name| encode_name(name.as_bytes())).collect::<Vec<_>>().join("/");
        for (end, _) in path.match_indices('/') {
            directories.entry(path[..end].to_owned()).or_insert_with(Version::default);
        }
        if marked.is_some() { &mut directories } else { &mut files }.insert(path, version);
        if files.len() + directories.len() > MAX_LISTED {
            return Err(too_many());
        }
    }
    // An empty object with a directory's name is one more way to mark it.
    files.retain(|path, version| version.size != Some(0) || !directories.contains_key(path));
    if let Some(path) = files.keys().find(|path| directories.contains_key(*path)) {
        let key = String::from_utf8_lossy(&decode_path(path)).into_owned();
        return Err(Fault::other(format!("`{prefix}{key}` is both an object and a directory")));
    }
    let files = files.into_iter().map(|(path, version)| Listed { path, kind: ListedKind::File, version });
    let directories = directories.into_iter().map(|(path, marker)| {
        let version = Version { mtime: marker.mtime, whole_seconds: true, ..Version::default() };
        Listed { path, kind: ListedKind::Directory, version }
    });
    let mut listing: Vec<_> = directories.chain(files).collect();
    listing.sort_by(|left, right| left.path.cmp(&right.path));
    Ok(listing)
}

fn too_many() -> Fault {
    Fault::other(format!("the directory has more than {MAX_LISTED} entries")).hint("Ship it as an archive")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arranged(keys: &[(&str, u64)]) -> Result<Vec<String>> {
        let keys = keys.iter().map(|(key, size)| (key.to_string(), version::of_listed("", *size, None, None)));
        let shown = |listed: Listed| listed.path + if listed.kind == ListedKind::Directory { "/" } else { "" };
        Ok(arrange("top/", keys.collect())?.into_iter().map(shown).collect())
    }

    #[test]
    fn markers_become_directories() {
        let keys = [("", 0), ("a b/c/d", 1), ("e/", 0), ("f", 0), ("g_$folder$", 0), ("h", 0), ("h/i", 1)];
        assert_eq!(arranged(&keys).unwrap(), ["a%20b/", "a%20b/c/", "a%20b/c/d", "e/", "f", "g/", "h/", "h/i"]);
    }

    #[test]
    fn keys_that_make_no_tree_are_named() {
        for key in ["a//b", "/a", "/", "../a", "a/./b", "a//", "file/below"] {
            let fault = arranged(&[("file", 1), (key, 1)]).unwrap_err();
            assert!(fault.message.contains("`top/"), "{key}: {fault}");
        }
    }

    #[test]
    fn a_listing_that_is_cut_short_is_not_taken_for_whole() {
        let page = "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>";
        let document = roxmltree::Document::parse(page).unwrap();
        assert!(read_bucket_result(document.root_element(), "").err().unwrap().message.contains("cut short"));
    }
}
