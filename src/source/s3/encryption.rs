//! `fs.s3a.encryption.*`. What the store does itself is asked for; what takes a key on this side is refused by name.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderValue};

use super::s3a::S3a;
use crate::error::{Fault, Result, printable};

/// The metadata in which each version of Amazon's encryption clients keeps an object's wrapped key.
pub const WRAPPED_KEYS: [&str; 3] = ["x-amz-key", "x-amz-key-v2", "x-amz-3"];

/// How new objects are to be stored. A fault in it fails only writes, since the store decrypts without being asked.
pub struct Encryption(Result<HeaderMap>);

impl Encryption {
    /// Fails if the bucket's objects could be neither read nor written as Hadoop would.
    pub fn load(s3a: &S3a) -> Result<Self> {
        let Some(algorithm) = s3a.first_of(&["encryption.algorithm", "server-side-encryption-algorithm"]) else {
            return Ok(Self(Ok(HeaderMap::new())));
        };
        let headers = match &*algorithm.to_ascii_uppercase() {
            "AES256" => headers_of([("x-amz-server-side-encryption", Some("AES256".to_owned()))]),
            "SSE-KMS" => with_kms_key(s3a, "aws:kms"),
            "DSSE-KMS" => with_kms_key(s3a, "aws:kms:dsse"),
            _ => {
                let message = format!("`fs.s3a.encryption.algorithm={}` is not supported", printable(&algorithm));
                let hint = "Use `AES256`, `SSE-KMS` or `DSSE-KMS`. `fs.s3a.bucket.NAME.*` sets it for one bucket";
                return Err(Fault::other(message).hint(hint));
            }
        };
        Ok(Self(headers))
    }

    /// For the request that begins an object.
    pub fn headers(&self) -> Result<HeaderMap> {
        self.0.clone()
    }
}

fn with_kms_key(s3a: &S3a, method: &str) -> Result<HeaderMap> {
    let key = s3a.first_of(&["encryption.key", "server-side-encryption.key"]);
    // With no key the store takes the account's default one, which other people may be allowed to use.
    if key.is_none() && s3a.has_credential_store() {
        return Err(Fault::other(
            "`fs.s3a.encryption.key` may be in a Hadoop credential store, which is not supported",
        )
        .hint("Name the key with `-D fs.s3a.encryption.key=...`. The account's default is `alias/aws/s3`"));
    }
    let context = s3a.get("encryption.context").map(|pairs| encode_context(&pairs)).transpose()?;
    headers_of([
        ("x-amz-server-side-encryption", Some(method.to_owned())),
        ("x-amz-server-side-encryption-aws-kms-key-id", key),
        ("x-amz-server-side-encryption-context", context),
    ])
}

/// From Hadoop's `a=1, b=2` to a JSON object in Base64.
fn encode_context(pairs: &str) -> Result<String> {
    let pairs = pairs.split(',').filter(|pair| !pair.trim().is_empty());
    let pairs = pairs.map(|pair| pair.split_once('=').map(|(name, value)| (name.trim(), value.trim())));
    let context: Option<BTreeMap<&str, &str>> = pairs.collect();
    let context = context.ok_or_else(|| Fault::other("`fs.s3a.encryption.context` is not a list of `key=value`"))?;
    Ok(STANDARD.encode(serde_json::to_vec(&context).map_err(Fault::other)?))
}

fn headers_of<const N: usize>(values: [(&'static str, Option<String>); N]) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in values.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        // The signer panics on what is not ASCII. Only the key can be anything else.
        let value = HeaderValue::from_str(&value).ok().filter(|_| value.is_ascii());
        let invalid = || Fault::other("`fs.s3a.encryption.key` has a control character or one that is not ASCII");
        headers.insert(name, value.ok_or_else(invalid)?);
    }
    Ok(headers)
}
