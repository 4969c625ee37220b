//! `hf://[KIND/]ORG/NAME[@REVISION][/PATH]`, as `huggingface_hub` reads it.

use url::Url;

use super::decode_path;
use crate::error::{Fault, Result, printable};

/// A place in a repository of the Hugging Face Hub. Nothing in it is percent-encoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubAddress {
    /// `models`, `datasets` or `spaces`.
    pub kind: &'static str,
    pub owner: String,
    pub name: String,
    pub revision: Option<String>,
    /// It is empty for the whole repository.
    pub path: Vec<String>,
}

impl HubAddress {
    pub const SCHEME: &str = "hf";

    pub fn parse(url: &Url) -> Result<Self> {
        let invalid = |why: &str| Fault::other(why).hint("Write it as `hf://[datasets/]ORG/NAME[@REVISION][/PATH]`");
        let is_plain = url.username().is_empty() && url.password().or(url.query()).is_none() && url.port().is_none();
        if url.scheme() != Self::SCHEME || !is_plain {
            return Err(invalid("it must be an `hf:` URI without user info, a port or a query"));
        }
        let segments = url.path_segments().into_iter().flatten().filter(|segment| !segment.is_empty());
        let decoded = url.host_str().into_iter().chain(segments).map(|part| String::from_utf8(decode_path(part)));
        let parts = decoded.collect::<Result<Vec<_>, _>>().map_err(|_| invalid("a name on the hub must be UTF-8"))?;
        let mut parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        if let Some(kind @ (&"buckets" | &"kernels")) = parts.first() {
            return Err(Fault::other(format!("the hub's {kind} are not supported")));
        }
        let kind = ["models", "datasets", "spaces"].into_iter().find(|kind| parts.first() == Some(kind));
        parts.drain(..usize::from(kind.is_some()));
        let [owner, name, path @ ..] = parts.as_slice() else { return Err(invalid("it names no repository")) };
        let (name, revision) = name.split_once('@').map_or((*name, None), |(name, revision)| (name, Some(revision)));
        // Only these revisions may be written with plain slashes.
        let (revision, path) = match (revision, path) {
            (Some("refs"), [group @ ("pr" | "convert"), last, path @ ..]) => {
                (Some(format!("refs/{group}/{last}")), path)
            }
            _ => (revision.map(str::to_owned), path),
        };
        // Each of these becomes part of a URL, which it must not lead out of.
        let is_part = |part: &str| !matches!(part, "" | "." | "..");
        let is_id =
            |id: &str| is_part(id) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let wrong = [*owner, name].into_iter().find(|id| !is_id(id));
        let wrong = wrong.or(revision.as_deref().filter(|revision| !revision.split('/').all(is_part)));
        if let Some(wrong) = wrong.or(path.iter().copied().find(|part| !is_part(part) || part.contains('/'))) {
            return Err(invalid(&format!("`{}` is not a valid name on the hub", printable(wrong))));
        }
        let path = path.iter().map(|part| part.to_string()).collect();
        Ok(Self { kind: kind.unwrap_or("models"), owner: owner.to_string(), name: name.to_owned(), revision, path })
    }

    /// The last part of the path, or else the repository's name without its revision.
    pub fn file_name(&self) -> &str {
        self.path.last().unwrap_or(&self.name)
    }

    /// A prefix that names no revision covers them all.
    pub fn is_under(&self, prefix: &Self) -> bool {
        (self.kind, &self.owner, &self.name) == (prefix.kind, &prefix.owner, &prefix.name)
            && (prefix.revision.is_none() || prefix.revision == self.revision)
            && self.path.starts_with(&prefix.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resource::{is_under, source_name};

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn addresses_are_split_as_huggingface_hub_splits_them() {
        for (text, expected, name) in [
            ("hf://Org/m", "models Org m None ", "m"),
            ("hf://models/o/m@v1/", "models o m Some(\"v1\") ", "m"),
            ("hf://datasets/o/d@refs/convert/parquet/a/b", "datasets o d Some(\"refs/convert/parquet\") a/b", "b"),
            ("hf://o/m@refs/pr/3", "models o m Some(\"refs/pr/3\") ", "m"),
            ("hf://spaces/o/s@a%2Fb/c%20d@1", "spaces o s Some(\"a/b\") c d@1", "c d@1"),
        ] {
            let HubAddress { kind, owner, name: repository, revision, path } = HubAddress::parse(&url(text)).unwrap();
            assert_eq!(format!("{kind} {owner} {repository} {revision:?} {}", path.join("/")), expected);
            assert_eq!(source_name(&url(text)).as_deref(), Some(name));
        }
    }

    #[test]
    fn what_names_no_place_in_a_repository_is_refused() {
        for text in ["gpt2", "datasets/o", "t@o/m", "o/m?x", "o/m@", "o/m@..", "o/m/..%2Fx", "o/a%3Fb", "buckets/o/b"] {
            assert!(HubAddress::parse(&url(&format!("hf://{text}"))).is_err(), "{text}");
        }
    }

    #[test]
    fn a_prefix_without_a_revision_covers_them_all() {
        let under = |text: &str, prefix: &str| is_under(&url(&format!("hf://{text}")), &url(&format!("hf://{prefix}")));
        assert!(under("o/m@v1/a/b", "o/m/a") && under("o/m@v1", "o") && under("o/m@v1/a", "o/m@v1"));
        assert!(!under("o/m@v2", "o/m@v1") && !under("o/m2", "o/m") && !under("datasets/o/m", "o/m"));
    }
}
