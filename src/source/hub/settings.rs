//! The endpoint and the token, from where `huggingface_hub` takes them.

use std::path::PathBuf;

use reqwest::header::HeaderValue;
use url::Url;

use crate::error::{Fault, Result};
use crate::user_files;

pub const DEFAULT_ENDPOINT: &str = "https://huggingface.co/";

pub struct Token {
    /// The value of the `Authorization` header.
    pub bearer: HeaderValue,
    /// The variable or the file that it came from, for messages.
    pub origin: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Its path ends in a slash.
pub fn endpoint() -> Result<Url> {
    let text = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.to_owned());
    // It is stored and shown as the source's location, so it must hold no secret.
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
    };
    Url::parse(&format!("{}/", text.trim().trim_end_matches('/'))).ok().filter(is_plain).ok_or_else(|| {
        Fault::other("`HF_ENDPOINT` must be an `http:` or `https:` URL without user info, a query or a fragment")
    })
}

/// The file is read each time, since a login may renew it. One that cannot be read is no token, as in `huggingface_hub`.
pub fn token() -> Result<Option<Token>> {
    let is_true = |value: String| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase());
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true) {
        return Ok(None);
    }
    let named = |name: &str| Some((variable(name)?, name.to_owned()));
    let stored = || token_path().and_then(|path| Some((user_files::read(&path).ok()?, path.display().to_string())));
    let found = named("HF_TOKEN").or_else(|| named("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
    if let Some(path) = variable("HF_TOKEN_PATH").filter(|_| found.is_none() && user_files::is_root_unknown()) {
        user_files::open(path.as_ref())?;
    }
    let Some((secret, origin)) = found.filter(|(secret, _)| !secret.trim().is_empty()) else { return Ok(None) };
    let mut bearer = HeaderValue::try_from(format!("Bearer {}", secret.replace(['\r', '\n'], "").trim()))
        .map_err(|_| Fault::other(format!("the token in `{origin}` has a control character")))?;
    bearer.set_sensitive(true);
    Ok(Some(Token { bearer, origin }))
}

fn token_path() -> Option<PathBuf> {
    let places = [("HF_HOME", "token"), ("XDG_CACHE_HOME", "huggingface/token"), ("HOME", ".cache/huggingface/token")];
    let beneath = |(name, rest): (&str, &str)| Some(PathBuf::from(variable(name)?).join(rest));
    variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| places.into_iter().find_map(beneath))
}
