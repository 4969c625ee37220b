//! OAuth access tokens, as Google and Microsoft give them out.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde_json::Value;
use url::form_urlencoded;

use super::{Issuer, Lease, Secret};
use crate::error::{Cause, Result};

/// How long a token is used if its end is not stated. Issuers give out none with less left.
const LEAST_LIFE: Duration = Duration::from_mins(4);

impl Issuer {
    pub async fn post_for_token(self, url: String, form: Vec<(&str, String)>) -> Result<Lease> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let request = http::Request::post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        self.token(request.body(body.into())).await
    }

    pub async fn get_token(self, url: String, (name, value): (&str, String)) -> Result<Lease> {
        self.token(http::Request::get(url).header(name, value).body(Bytes::new())).await
    }

    async fn token(&self, request: http::Result<http::Request<Bytes>>) -> Result<Lease> {
        let request = request.map_err(|error| Cause::Refused.fault(format!("its issuer cannot be asked: {error}")))?;
        read_token(self.exchange(request).await?.body())
    }
}

/// Reads the answer of an issuer, or of `az`.
pub fn read_token(json: &[u8]) -> Result<Lease> {
    let answer: Value = serde_json::from_slice(json).unwrap_or_default();
    let token = answer["access_token"].as_str().or(answer["accessToken"].as_str());
    let token = token.ok_or_else(|| Cause::Refused.fault("the answer holds no token"))?;
    // Microsoft writes some of these numbers as text.
    let seconds = |name: &str| answer[name].as_u64().or_else(|| answer[name].as_str()?.parse().ok());
    let after = |start: SystemTime, name| start.checked_add(Duration::from_secs(seconds(name)?));
    let now = SystemTime::now();
    let expires = after(now, "expires_in").or_else(|| after(SystemTime::UNIX_EPOCH, "expires_on"));
    Ok(Lease { secret: Secret::Bearer(token.to_owned()), expires: expires.or(Some(now + LEAST_LIFE)) })
}
