//! `oci://REGISTRY/NAME:TAG[/PATH]` and `oci://REGISTRY/NAME@DIGEST[/PATH]`.

use url::{Position, Url};

use crate::error::{Fault, Result, printable};
use crate::resource::decode_path;

pub const DOCKER_HUB: &str = "registry-1.docker.io";

#[derive(Debug, PartialEq, Eq)]
pub struct Reference {
    /// The host that answers, with its port.
    pub registry: String,
    pub name: String,
    /// A tag or a digest.
    pub version: String,
    /// Within the artifact. It is empty after a final `/`, which asks for a directory.
    pub path: Option<String>,
}

impl Reference {
    pub fn parse(url: &Url) -> Result<Self> {
        let invalid = |problem: &str| {
            Fault::other(problem).hint("Write it as `oci://REGISTRY/NAME:TAG` or `oci://REGISTRY/NAME@sha256:DIGEST`")
        };
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(Fault::other("an `oci:` URI takes no user info or query").hint("Log in with `docker login`"));
        }
        let whole = url.path().trim_start_matches('/');
        let (name, rest) = whole.split_at(whole.find([':', '@']).ok_or_else(|| invalid("it has no tag or digest"))?);
        let (version, path) = rest.split_once('/').map_or((rest, None), |(version, path)| (version, Some(path)));
        // Both go into the paths of requests, so neither may hold anything that a server would decode or resolve.
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        let version = match version.split_once('@') {
            // As with Docker, a tag before a digest is only a comment.
            Some((_, digest)) => sha256_in(digest).map(|_| digest)?,
            None => Some(&version[1..]).filter(|tag| is_word(tag)).ok_or_else(|| invalid("its tag is not valid"))?,
        };
        if url.host_str().is_none_or(str::is_empty) || !name.split('/').all(is_word) {
            return Err(invalid("its registry or name is not valid"));
        }
        let (registry, name) = match &*url[Position::BeforeHost..Position::AfterPort].to_ascii_lowercase() {
            "docker.io" | "index.docker.io" if !name.contains('/') => (DOCKER_HUB.into(), format!("library/{name}")),
            "docker.io" | "index.docker.io" => (DOCKER_HUB.into(), name.into()),
            registry => (registry.into(), name.into()),
        };
        let path = path.map(|path| String::from_utf8_lossy(&decode_path(path.trim_end_matches('/'))).into_owned());
        Ok(Self { registry, name, version: version.into(), path })
    }
}

/// The hexadecimal part of a digest.
pub fn sha256_in(digest: &str) -> Result<&str> {
    let is_valid = |hex: &&str| hex.len() == 64 && hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").filter(is_valid).ok_or_else(|| {
        Fault::other(format!("the digest `{}` is not `sha256:` and 64 hexadecimal digits", printable(digest)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(uri: &str) -> Result<String> {
        let Reference { registry, name, version, path } = Reference::parse(&uri.parse().unwrap())?;
        Ok(format!("{registry} {name} {version} {path:?}"))
    }

    #[test]
    fn each_form_is_split_into_its_parts() {
        let digest = format!("sha256:{}", "a".repeat(64));
        assert_eq!(parse("oci://Host:5000/a/b:v1.0").unwrap(), "host:5000 a/b v1.0 None");
        assert_eq!(parse("oci://host/a:1/").unwrap(), "host a 1 Some(\"\")");
        assert_eq!(
            parse("oci://docker.io/a:1/d/b%20c:x").unwrap(),
            "registry-1.docker.io library/a 1 Some(\"d/b c:x\")"
        );
        for tag in ["", ":1"] {
            assert_eq!(parse(&format!("oci://host/a{tag}@{digest}")).unwrap(), format!("host a {digest} None"));
        }
    }

    #[test]
    fn what_could_lead_to_another_path_is_refused() {
        for rest in
            ["host/a", "host/a:", "host/a:..", "host/a%2Fb:1", "host/:1", "host/a@sha256:0", "/a:1", "host/a:1?x"]
        {
            assert!(parse(&format!("oci://{rest}")).is_err(), "{rest}");
        }
    }
}
