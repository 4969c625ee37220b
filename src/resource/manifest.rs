//! The manifest format: a job's resources with their versions, as JSON.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Declaration, FetchMode, Filter, Kind, Pin, Visibility};
use crate::error::{During, Fault, Result};
use crate::text;

const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    version: u64,
    resources: Vec<Item>,
}

// Unknown keys are refused: a misspelt `sha256` would otherwise switch a check off.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Item {
    uri: String,
    name: Option<String>,
    #[serde(rename = "type")]
    kind: Option<Kind>,
    visibility: Option<Visibility>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fetch: Option<FetchMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mtime_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    etag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pattern: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    classpath: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    include: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    exclude: Vec<String>,
}

/// Reads a manifest. Relative paths in it are taken from `base`, as on the command line.
pub fn read(path: &Path, base: &Path) -> Result<Vec<Declaration>> {
    parse(&text::read_file(path)?, base).during(|| format!("Invalid manifest `{}`", path.display()))
}

pub fn parse(json: &str, base: &Path) -> Result<Vec<Declaration>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let Versioned { version } = serde_json::from_str(json).map_err(Fault::other)?;
    if version != FORMAT_VERSION {
        return Err(Fault::other(format!("it has version {version}, and this sidefs reads version {FORMAT_VERSION}")));
    }
    let manifest: Manifest = serde_json::from_str(json).map_err(Fault::other)?;
    manifest.resources.into_iter().map(|item| item.into_declaration(base)).collect()
}

pub fn to_json(declarations: Vec<Declaration>) -> Result<String> {
    let resources = declarations.into_iter().map(Item::from).collect();
    serde_json::to_string_pretty(&Manifest { version: FORMAT_VERSION, resources }).map_err(Fault::other)
}

impl Item {
    fn into_declaration(self, base: &Path) -> Result<Declaration> {
        let Declaration { uri, name, kind, .. } = Declaration::parse(&self.uri, self.kind.unwrap_or_default(), base)?;
        if let Some((fragment, name)) = name.as_ref().zip(self.name.as_ref()).filter(|(left, right)| left != right) {
            return Err(Fault::other(format!("`{uri}` is named both `{fragment}` and `{name}`")));
        }
        let sha256 = self.sha256.map(|digest| digest.to_ascii_lowercase());
        Ok(Declaration {
            uri,
            name: self.name.or(name),
            kind,
            visibility: self.visibility,
            fetch: self.fetch.unwrap_or_default(),
            pin: Pin { mtime_ms: self.mtime_ms, size: self.size, etag: self.etag, sha256 },
            pattern: self.pattern,
            classpath: self.classpath.unwrap_or_default(),
            from_hadoop: false,
            // Without the key it is lazy, as in every manifest of 0.1.0.
            has_default_fetch: false,
            filter: Filter { include: self.include.into(), exclude: self.exclude.into() },
        })
    }
}

impl From<Declaration> for Item {
    fn from(declaration: Declaration) -> Self {
        let Declaration { uri, name, kind, visibility, fetch, pin, pattern, classpath, filter, .. } = declaration;
        let (include, exclude) = (filter.include.to_vec(), filter.exclude.to_vec());
        let Pin { mtime_ms, size, etag, sha256 } = pin;
        let fetch = (fetch != FetchMode::Lazy).then_some(fetch);
        let (uri, kind, classpath) = (uri.url.into(), Some(kind), classpath.then_some(true));
        Self { uri, name, kind, visibility, fetch, mtime_ms, size, etag, sha256, pattern, classpath, include, exclude }
    }
}
