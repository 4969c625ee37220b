//! Which server holds a bucket, and how it is addressed there.

use url::{Host, Url};

use crate::error::{Fault, Result};
use crate::source::objects::{is_region, parse_endpoint};

pub struct Endpoint {
    url: Url,
    /// One of Amazon's ordinary hosts, whose name follows the bucket's region.
    regional: bool,
    path_style: Option<bool>,
    /// The first guess. The server may know better.
    pub region: String,
}

impl Endpoint {
    pub fn new(address: Option<&str>, region: Option<String>, secure: bool, path_style: Option<bool>) -> Result<Self> {
        let url = parse_endpoint(address.unwrap_or("s3.amazonaws.com"), if secure { "https" } else { "http" });
        let url = url.map_err(|why| {
            Fault::other(format!("the S3 endpoint {why}")).hint("Check `fs.s3a.endpoint` and `AWS_ENDPOINT_URL`")
        })?;
        let named = url.host_str().filter(|_| url.port().is_none() && url.path() == "/").and_then(amazon_region);
        let region = named.flatten().map(str::to_owned).or(region).unwrap_or_else(|| "us-east-1".to_owned());
        if !is_region(&region) {
            return Err(Fault::other(format!("`{region}` is not the name of a region")));
        }
        Ok(Self { regional: named.is_some(), url, path_style, region })
    }

    /// The same for all regions in which a bucket's name means the same bucket.
    pub fn location(&self) -> String {
        match self.regional {
            true if self.region.starts_with("cn-") => "s3.amazonaws.com.cn".to_owned(),
            true if self.region.starts_with("us-gov-") => "s3.us-gov.amazonaws.com".to_owned(),
            true => "s3.amazonaws.com".to_owned(),
            false => self.url.as_str().trim_end_matches('/').to_owned(),
        }
    }

    /// The bucket's URL, without a final slash.
    pub fn bucket_url(&self, bucket: &str, region: &str) -> String {
        let (scheme, path) = (self.url.scheme(), self.url.path().trim_end_matches('/'));
        let authority = match self.regional {
            true => format!("s3.{region}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" }),
            false => self.url.authority().to_owned(),
        };
        // A dot in the bucket's name would not match the server's wildcard certificate.
        let fits_in_host = matches!(self.url.host(), Some(Host::Domain(name)) if name != "localhost")
            && bucket.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        if fits_in_host && !self.path_style.unwrap_or(!self.regional) {
            format!("{scheme}://{bucket}.{authority}{path}")
        } else {
            format!("{scheme}://{authority}{path}/{bucket}")
        }
    }
}

/// For one of Amazon's ordinary hosts, the region in its name if there is one.
fn amazon_region(host: &str) -> Option<Option<&str>> {
    let middle = host.strip_suffix(".cn").unwrap_or(host).strip_suffix(".amazonaws.com")?.strip_prefix("s3")?;
    if middle.is_empty() {
        return Some(None);
    }
    let region = middle.strip_prefix(['.', '-'])?;
    (is_region(region) && region.split('-').next()?.len() == 2).then_some(Some(region))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(address: Option<&str>, path_style: Option<bool>, bucket: &str) -> String {
        Endpoint::new(address, None, true, path_style).unwrap().bucket_url(bucket, "eu-west-1")
    }

    #[test]
    fn a_bucket_is_addressed_as_its_server_expects() {
        assert_eq!(url(None, None, "b"), "https://b.s3.eu-west-1.amazonaws.com");
        assert_eq!(url(None, None, "a.b"), "https://s3.eu-west-1.amazonaws.com/a.b");
        assert_eq!(url(Some("s3.us-east-2.amazonaws.com"), Some(true), "b"), "https://s3.eu-west-1.amazonaws.com/b");
        assert_eq!(url(Some("store.test:9000/s3/"), None, "b"), "https://store.test:9000/s3/b");
        assert_eq!(url(Some("store.test"), Some(false), "b"), "https://b.store.test");
        assert_eq!(url(Some("http://127.0.0.1:1"), Some(false), "b"), "http://127.0.0.1:1/b");
    }

    #[test]
    fn amazons_regions_are_one_location() {
        let location =
            |address, region: &str| Endpoint::new(address, Some(region.into()), true, None).unwrap().location();
        assert_eq!(location(None, "eu-west-1"), location(Some("s3-us-west-2.amazonaws.com"), "us-east-1"));
        assert_ne!(location(None, "eu-west-1"), location(None, "cn-north-1"));
    }

    #[test]
    fn a_bad_endpoint_is_refused_without_being_shown() {
        for address in ["http://me:secret@host", "ftp://secret", "http://secret:port"] {
            let fault = Endpoint::new(Some(address), None, true, None).err().unwrap();
            assert!(!fault.message.contains("secret"), "{fault}");
        }
        assert!(Endpoint::new(None, Some("elsewhere.test/".into()), true, None).is_err());
    }
}
