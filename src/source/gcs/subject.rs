//! The token of another provider, with which an `external_account` proves itself to Google.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::error::{Cause, Result};
use crate::source::Settings;
use crate::source::objects::{Context, Issuer};
use crate::user_files;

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
}

impl Reader {
    pub fn new(context: &Context) -> Self {
        Self { issuer: Issuer::new(context, None), settings: context.settings.clone() }
    }

    /// It is read anew each time, since its provider replaces it now and then.
    pub async fn token_of(&self, subject: &Subject) -> Result<String> {
        let content = match (&subject.file, subject.url.as_deref().map(Url::parse)) {
            (Some(file), _) => {
                let path = file.clone();
                tokio::task::spawn_blocking(move || user_files::read(path.as_ref())).await??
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
        if self.settings.policy.is_confined {
            let reason = "its `url` is not fetched where the node has other mounts or another network than you";
            return Err(Cause::Refused.fault(reason).hint("Put the token in a `file`"));
        }
        // It would choose another site of the same server than the one that is checked.
        if headers.keys().any(|name| name.eq_ignore_ascii_case("host")) {
            return Err(Cause::Refused.fault("its `headers` must not have a `Host`"));
        }
        // The answer goes to whichever server the file names, so this is as good as a fetch.
        self.settings.policy.check(url)?;
        // A proxy would see the token in clear, and a service without TLS is a local one.
        let issuer = if url.scheme() == "http" { self.issuer.clone().without_proxy() } else { self.issuer.clone() };
        let request = http::Request::get(url.as_str());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        Ok(String::from_utf8_lossy(&issuer.ask(request, String::new()).await?).into_owned())
    }
}
