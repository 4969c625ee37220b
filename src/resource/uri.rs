//! `URI#name` as people type it.

use std::borrow::Cow;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use url::Url;

use super::HubAddress;
use crate::error::{During, Fault, Result};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Uri {
    pub url: Url,
    /// Written as a path, without `file:`. Such a source is never public.
    pub bare: bool,
}

impl Uri {
    /// Splits `URI[#name]`. A relative path is taken from `base`.
    pub fn parse(item: &str, base: &Path) -> Result<(Self, Option<String>)> {
        let item = item.trim();
        if item.is_empty() {
            return Err(Fault::other("A resource list has an empty item").hint("Remove the stray comma"));
        }
        let (uri, name) = if Self::has_scheme(item) { Self::parse_url(item)? } else { Self::parse_path(item, base)? };
        if name.as_deref() == Some("") {
            return Err(Fault::other(format!("`{uri}` has no name after its `#`")));
        }
        Ok((uri, name))
    }

    /// Whether `item` is a URI. For example `a:/b.txt` is one, and `a:b.txt` is a file name.
    pub fn has_scheme(item: &str) -> bool {
        item.split_once(":/").is_some_and(|(scheme, _)| {
            scheme.starts_with(|first: char| first.is_ascii_alphabetic())
                && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter))
        })
    }

    fn parse_url(item: &str) -> Result<(Self, Option<String>)> {
        let mut url = Url::parse(item).map_err(|error| {
            // It did not parse, so cut off whatever may be a password or a signature by hand.
            let shown = item.rsplit('@').next().and_then(|rest| rest.split('?').next()).unwrap_or_default();
            Fault::other(format!("`{shown}` is not a valid URI: {error}"))
        })?;
        let name = url.fragment().map(|fragment| percent_decode_str(fragment).decode_utf8_lossy().into_owned());
        url.set_fragment(None);
        Ok((Self { url, bare: false }, name))
    }

    fn parse_path(item: &str, base: &Path) -> Result<(Self, Option<String>)> {
        let (path, name) = item.rsplit_once('#').map_or((item, None), |(path, name)| (path, Some(name.to_owned())));
        if path.is_empty() {
            return Err(Fault::other(format!("`{item}` has no source before its `#`")));
        }
        // A shell expands `~` only at the start of a comma list.
        let path = match path.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None => base.join(path),
        };
        let path = without_dot_dot(&std::path::absolute(path)?).during(|| format!("Cannot find `{item}`"))?;
        let url = Url::from_file_path(&path).map_err(|()| Fault::other(format!("`{item}` is not a valid path")))?;
        Ok((Self { url, bare: true }, name))
    }

    pub fn local_path(&self) -> Option<PathBuf> {
        (self.url.scheme() == "file").then(|| self.url.to_file_path().ok()).flatten()
    }

    /// For `dir/*.jar`, the directory and `*.jar`. Web servers cannot be listed, so there a star is a letter.
    pub fn wildcard(&self) -> Option<(Url, String)> {
        let last = self.url.path_segments()?.next_back()?;
        if !last.contains('*') || self.url.scheme().starts_with("http") {
            return None;
        }
        Some((self.url.join(".").ok()?, percent_decode_str(last).decode_utf8_lossy().into_owned()))
    }
}

impl std::fmt::Display for Uri {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.local_path().filter(|_| self.bare) {
            Some(path) => path.display().fmt(formatter),
            None => redacted(&self.url).fmt(formatter),
        }
    }
}

/// A URL would drop `link/..` as text, where the kernel follows the link first.
fn without_dot_dot(path: &Path) -> std::io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in path.components() {
        resolved.push(component);
        if component == Component::ParentDir {
            resolved = resolved.canonicalize()?;
        }
    }
    Ok(resolved)
}

/// Whether the URL holds a user name or a password. Azure's URLs have their container in the place of a user.
pub fn has_login(url: &Url) -> bool {
    url.password().is_some() || !url.username().is_empty() && container(url).is_none()
}

fn container(url: &Url) -> Option<&str> {
    Some(url.username()).filter(|name| matches!(url.scheme(), "abfs" | "abfss") && !name.is_empty())
}

pub fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// The URL without its user info and query, either of which may be a credential.
pub fn redacted(url: &Url) -> String {
    let mut shown = url.clone();
    if url.password().is_some() {
        let _ = shown.set_password(Some("***"));
    } else if has_login(url) {
        let _ = shown.set_username("***");
    }
    if url.query().is_some() {
        shown.set_query(Some("***"));
    }
    shown.into()
}

/// The last part of the path, if it can be a file name.
pub fn source_name(url: &Url) -> Option<String> {
    let path = with_version_apart(url);
    let is_version = |segment: &str| url.scheme() == "oci" && segment.starts_with([':', '@']);
    let segment = path.rsplit('/').find(|segment| !segment.is_empty() && !is_version(segment))?;
    let on_hub = HubAddress::parse(url).map(|address| address.file_name().to_owned().into());
    let decoded = on_hub.unwrap_or_else(|_| percent_decode_str(segment).decode_utf8_lossy());
    let name = decoded.rsplit('/').next()?;
    super::name::check_entry(name).is_ok().then(|| name.to_owned())
}

/// The path, in which an artifact's tag or digest is a part of its own: `/name/:tag/file`.
fn with_version_apart(url: &Url) -> Cow<'_, str> {
    match url.path().find([':', '@']).filter(|_| url.scheme() == "oci") {
        Some(at) => format!("{}/{}", &url.path()[..at], &url.path()[at..]).into(),
        None => url.path().into(),
    }
}

/// Whether `url` lies under `prefix`. Whole segments are compared, so `/data` is no prefix of `/database`. A prefix
/// without a host matches every host.
pub fn is_under(url: &Url, prefix: &Url) -> bool {
    if let (Ok(address), Ok(prefix)) = (HubAddress::parse(url), HubAddress::parse(prefix)) {
        return address.is_under(&prefix);
    }
    let segments = |url: &Url| -> Vec<Vec<u8>> {
        decode_path(&with_version_apart(url))
            .split(|byte| b"/\\".contains(byte))
            .filter(|part| !part.is_empty())
            .map(<[u8]>::to_vec)
            .collect()
    };
    let scheme = |url: &Url| match url.scheme() {
        "s3a" | "s3n" => "s3".to_owned(),
        "abfss" => "abfs".to_owned(),
        scheme => scheme.to_owned(),
    };
    let place = |url: &Url| (url.host_str().map(str::to_ascii_lowercase), url.port_or_known_default());
    let path = segments(url);
    // A server may decode `%2F` and then climb out with the `..` before it.
    scheme(url) == scheme(prefix)
        && (prefix.host_str().is_none_or(str::is_empty) || place(url) == place(prefix))
        && (container(prefix).is_none() || container(url) == container(prefix))
        && path.starts_with(&segments(prefix))
        && !path.iter().any(|part| part.starts_with(b"..") && matches!(part.get(2), None | Some(b';')))
}

pub fn encode_name(name: &[u8]) -> String {
    percent_encode(name, ESCAPED_IN_NAMES).to_string()
}

pub fn decode_path(encoded: &str) -> Vec<u8> {
    percent_decode_str(encoded).collect()
}

/// `directory` extended by a path made of [`encode_name`] parts.
pub fn child_url(directory: &Url, encoded: &str) -> Url {
    let mut child = directory.clone();
    child.set_path(&format!("{}/{encoded}", directory.path().trim_end_matches('/')));
    child
}

/// Where the relative `path` leads from the directory of `file`: on the same host, and with the same query.
pub fn sibling_url(file: &Url, path: &[u8]) -> Url {
    let parts: Vec<String> = path.split(|byte| *byte == b'/').map(encode_name).collect();
    let (mut sibling, directory) = (file.clone(), file.path().rsplit_once('/').unwrap_or_default().0);
    sibling.set_path(&format!("{directory}/{}", parts.join("/")));
    sibling
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(item: &str) -> (Uri, Option<String>) {
        Uri::parse(item, Path::new("/base")).unwrap()
    }

    #[test]
    fn a_path_keeps_every_character() {
        for name in ["a b.txt", "50%25.txt", "what?.txt", "a:b.txt", "back\\slash", "世界"] {
            let (uri, fragment) = parse(&format!(" {name}#link "));
            let sent: Uri = serde_json::from_str(&serde_json::to_string(&uri).unwrap()).unwrap();
            assert_eq!(sent.local_path().unwrap(), Path::new("/base").join(name));
            assert_eq!(source_name(&sent.url).as_deref(), Some(name));
            assert_eq!(fragment.as_deref(), Some("link"));
        }
    }

    #[test]
    fn a_url_is_named_by_its_path_alone() {
        let (uri, name) = parse("https://host/a/my%20data.csv?signature=x/y");
        assert_eq!((source_name(&uri.url).as_deref(), name), (Some("my data.csv"), None));
        assert_eq!(source_name(&parse("http://host/").0.url), None);
    }

    #[test]
    fn credentials_are_never_displayed() {
        assert_eq!(parse("http://me:secret@host/a?token=secret").0.to_string(), "http://me:***@host/a?***");
        assert_eq!(parse("http://secret@host/a").0.to_string(), "http://***@host/a");
        let error = Uri::parse("http://me:secret@host:port/a?secret", Path::new("/")).unwrap_err();
        assert!(!error.message.contains("secret"), "{error}");
    }
}
