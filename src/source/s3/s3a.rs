//! The settings of Hadoop's S3A connector.

use std::collections::BTreeMap;

use crate::error::{Fault, Result};
use crate::source::Settings;
use crate::source::objects::variable;

/// The `fs.s3a.*` properties as one bucket sees them.
pub struct S3a<'a> {
    properties: BTreeMap<String, String>,
    bucket: &'a str,
}

impl<'a> S3a<'a> {
    /// Fails if Hadoop would send the bucket's requests another way, or as someone else, than sidefs can.
    pub fn load(bucket: &'a str, settings: &Settings) -> Result<Self> {
        let s3a = Self { properties: settings.hadoop()?, bucket };
        let chooses_route = ["https_proxy", "http_proxy", "all_proxy", "no_proxy"]
            .iter()
            .any(|name| variable(name).or_else(|| variable(&name.to_ascii_uppercase())).is_some());
        let unsupported = [
            (!chooses_route, "proxy.host", "Name the proxy in `https_proxy`, or set `no_proxy='*'` to go without"),
            (true, "accesspoint.arn", "Use the access point's alias as the bucket's name"),
            (true, "delegation.token.binding", "Set it to nothing with `-D`, to use your own credentials"),
        ];
        match unsupported.into_iter().find(|(applies, key, _)| *applies && s3a.get(key).is_some()) {
            Some((_, key, hint)) => Err(Fault::other(format!("`fs.s3a.{key}` is not supported")).hint(hint)),
            None => Ok(s3a),
        }
    }

    /// A property of the connectors that came before S3A.
    pub fn older(&self, key: &str) -> Option<String> {
        let value = ["s3n", "s3"].iter().find_map(|scheme| self.properties.get(&format!("fs.{scheme}.{key}")))?.trim();
        (!value.is_empty()).then(|| value.to_owned())
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.first_of(&[key])
    }

    /// For a property with several names. The bucket's own value under any of them wins over the general one.
    pub fn first_of(&self, keys: &[&str]) -> Option<String> {
        let prefixes = [format!("fs.s3a.bucket.{}.", self.bucket), "fs.s3a.".to_owned()];
        let mut names = prefixes.iter().flat_map(|prefix| keys.iter().map(move |key| format!("{prefix}{key}")));
        let value = names.find_map(|name| self.properties.get(&name))?.trim();
        (!value.is_empty()).then(|| value.to_owned())
    }

    /// Whether Hadoop would also look for secrets in a credential store, which sidefs cannot read.
    pub fn has_credential_store(&self) -> bool {
        self.properties.contains_key("hadoop.security.credential.provider.path")
            || self.get("security.credential.provider.path").is_some()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let invalid = |_| Fault::other(format!("`fs.s3a.{key}` must be `true` or `false`"));
        self.get(key).map(|value| value.to_ascii_lowercase().parse().map_err(invalid)).transpose()
    }
}
