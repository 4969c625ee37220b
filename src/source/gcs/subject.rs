//! The token of another provider, with which an `external_account` proves itself to Google.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::error::{Cause, Result};
use crate::source::Settings;
use crate::source::objects::{Context, Issuer};
use crate::text;

/// Where the token is. Not `Debug`: a header may hold a secret.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Subject {
    file: Option<String>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
    format: Value,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Subject {
    /// The key that shows it to be of a kind that cannot be read. The first is AWS's.
    pub fn unsupported(&self) -> Option<&'static str> {
        ["environment_id", "executable", "certificate"].into_iter().find(|key| self.others.contains_key(*key))
    }
}

/// Reaches the files and the services that one file of credentials names.
pub struct Reader {
    pub issuer: Issuer,
    settings: Arc<Settings>,
    /// What comes before the requester's paths, which is nothing unless they have another root directory.
    root: PathBuf,
}

impl Reader {
    /// A worker finds a file that only the requester has under `/proc/self/fd/N`, and so the files that it names too.
    pub fn new(context: &Context, credentials: &Path) -> Self {
        let root = credentials.ancestors().find(|path| path.parent() == Some("/proc/self/fd".as_ref()));
        let root = root.map(Path::to_owned).unwrap_or_default();
        Self { issuer: Issuer::new(context, None), settings: context.settings.clone(), root }
    }

    /// It is read anew each time, since its provider replaces it now and then.
    pub async fn token_of(&self, subject: &Subject) -> Result<String> {
        let content = match (&subject.file, subject.url.as_deref().map(Url::parse)) {
            (Some(file), _) => {
                let path = format!("{}{file}", self.root.display());
                tokio::task::spawn_blocking(move || text::read_file(path.as_ref())).await??
            }
            (None, Some(Ok(url))) => self.fetch(&url, &subject.headers).await?,
            _ => return Err(Cause::Refused.fault("it has neither a `file` nor a valid `url`")),
        };
        let token = match subject.format["subject_token_field_name"].as_str() {
            Some(name) if subject.format["type"] == "json" => {
                let fields: Value = serde_json::from_str(&content).unwrap_or_default();
                fields[name].as_str().unwrap_or_default().to_owned()
            }
            _ => content.trim().to_owned(),
        };
        if token.is_empty() { Err(Cause::Refused.fault("it holds no token")) } else { Ok(token) }
    }

    async fn fetch(&self, url: &Url, headers: &BTreeMap<String, String>) -> Result<String> {
        // The answer goes to whichever server the file names, so this is as good as a fetch.
        self.settings.policy.check(url)?;
        // A proxy would see the token in clear, and a service without TLS is a local one.
        let issuer = if url.scheme() == "http" { self.issuer.clone().without_proxy() } else { self.issuer.clone() };
        let request = http::Request::get(url.as_str());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        Ok(String::from_utf8_lossy(&issuer.ask(request, String::new()).await?).into_owned())
    }
}
