//! OAuth access tokens, as Google and Microsoft give them out.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Builder;
use serde_json::Value;
use url::form_urlencoded;

use super::{Issuer, Lease, Secret};
use crate::error::{Cause, Result};

/// How long a token is used if its end is not stated. Issuers give out none with less left.
const LEAST_LIFE: Duration = Duration::from_mins(4);

type Form = Vec<(&'static str, String)>;

impl Issuer {
    pub async fn post_for_token(self, url: String, form: Form) -> Result<Lease> {
        self.post_form(http::Request::post(url), form).await
    }

    /// As [`Self::post_for_token`], for a request that has headers of its own.
    pub async fn post_form(&self, request: Builder, form: Form) -> Result<Lease> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        read_token(&self.ask(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded"), body).await?)
    }

    pub async fn get_token(self, url: String, (name, value): (&str, String)) -> Result<Lease> {
        read_token(&self.ask(http::Request::get(url).header(name, value), String::new()).await?)
    }

    /// The body of a successful answer.
    pub async fn ask(&self, request: Builder, body: String) -> Result<Bytes> {
        let invalid = |error| Cause::Refused.fault(format!("its issuer cannot be asked: {error}"));
        Ok(self.exchange(request.body(body.into()).map_err(invalid)?).await?.into_body())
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
    let expires = expires.or_else(|| answer["expireTime"].as_str()?.parse::<jiff::Timestamp>().ok()?.try_into().ok());
    Ok(Lease { secret: Secret::Bearer(token.to_owned()), expires: expires.or(Some(now + LEAST_LIFE)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impersonated_token_ends_at_its_stated_time() {
        let lease = read_token(br#"{"accessToken": "t", "expireTime": "1970-01-01T01:00:00Z"}"#).unwrap();
        assert_eq!(lease.expires, Some(SystemTime::UNIX_EPOCH + Duration::from_hours(1)));
    }
}
