//! `s3:`, `s3a:` and `s3n:`, which all mean the same.

mod chain;
mod credentials;
mod encryption;
mod endpoint;
mod process;
mod profile;
mod s3a;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use http::{HeaderValue, Method, header};
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::client::HttpRequest;
use object_store::path::Path;
use object_store::{Attributes, StaticCredentialProvider};
use url::Url;

use self::chain::Chain;
use self::encryption::Encryption;
use self::endpoint::Endpoint;
use self::profile::Profile;
use self::s3a::S3a;
use super::objects::listing::Query;
use super::objects::{
    self, Connection, Context, Login, Request, Secret, Service, Store, Vendor, library_fault, variable,
};
use crate::error::{Fault, Result};

pub static VENDOR: Vendor = Vendor { name: "S3", version_parameter: "versionId", bucket_of, load };

fn bucket_of(url: &Url) -> Result<String> {
    let bucket = objects::bucket_in_host(url, "AWS_ENDPOINT_URL")?;
    if bucket.ends_with("--x-s3") {
        return Err(Fault::other("S3 Express directory buckets are not supported"));
    }
    Ok(bucket)
}

pub fn names_a_program() -> bool {
    Profile::load().is_ok_and(|profile| profile.program().is_some())
}

struct S3 {
    bucket: String,
    endpoint: Endpoint,
    ca_bundle: Option<PathBuf>,
    login: Login,
    encryption: Encryption,
    /// The user agrees to be billed for requests, which some buckets demand.
    pays: bool,
}

/// Hadoop's properties win over the variables, and those over the profile.
fn load(bucket: &str, context: &Context) -> Result<Arc<dyn Service>> {
    let (s3a, is_anonymous) = (S3a::load(bucket, &context.settings)?, context.settings.anonymous);
    let profile = match Profile::load() {
        // The node's files may well be closed to its unprivileged user.
        Err(_) if is_anonymous => Profile::default(),
        profile => profile?,
    };
    let address = s3a
        .get("endpoint")
        .or_else(|| variable("AWS_ENDPOINT_URL_S3"))
        .or_else(|| variable("AWS_ENDPOINT_URL"))
        .or_else(|| profile.get("s3.endpoint_url"))
        .or_else(|| profile.get("endpoint_url"));
    let region = s3a
        .get("endpoint.region")
        .or_else(|| variable("AWS_REGION"))
        .or_else(|| variable("AWS_DEFAULT_REGION"))
        .or_else(|| profile.get("region"));
    let style = profile.get("s3.addressing_style").filter(|style| style != "auto");
    let path_style = s3a.flag("path.style.access")?.or(style.map(|style| style == "path"));
    let secure = s3a.flag("connection.ssl.enabled")?.unwrap_or(true);
    let endpoint = Endpoint::new(address.as_deref(), region, secure, path_style)?;
    let ca_bundle = variable("AWS_CA_BUNDLE").or_else(|| profile.get("ca_bundle")).map(PathBuf::from);
    let payer = variable("AWS_REQUEST_PAYER").map(|payer| matches!(&*payer.to_lowercase(), "requester" | "true"));
    let chain = Chain::new(context, &profile, &endpoint.region, ca_bundle.as_deref());
    Ok(Arc::new(S3 {
        bucket: bucket.to_owned(),
        login: if is_anonymous { Login::anonymous() } else { credentials::choose(&s3a, &profile, &chain, context)? },
        endpoint,
        ca_bundle,
        encryption: Encryption::load(&s3a)?,
        pays: s3a.flag("requester.pays.enabled")?.or(payer).unwrap_or(false),
    }))
}

#[async_trait]
impl Service for S3 {
    fn location(&self) -> String {
        self.endpoint.location()
    }

    fn login(&self) -> &Login {
        &self.login
    }

    fn store(&self, connection: Connection) -> object_store::Result<Box<dyn Store>> {
        let nobody = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(&self.bucket)
            .with_endpoint(objects::NOWHERE)
            .with_virtual_hosted_style_request(true)
            .with_credentials(Arc::new(StaticCredentialProvider::new(nobody)))
            .with_skip_signature(true)
            .with_retry(objects::no_retries())
            .with_http_connector(connection);
        Ok(Box::new(builder.build()?))
    }

    fn prepare(&self, request: &Request, secret: Option<&Secret>, region: &str) -> Result<HttpRequest> {
        let mut prepared = request.to(&self.endpoint.bucket_url(&self.bucket, region))?;
        let (headers, is_of_upload) = (prepared.headers_mut(), request.target.contains("uploadId="));
        // The PUT of a whole object makes it appear, and so does the end of a multipart upload.
        if !request.replaces && request.method == if is_of_upload { Method::POST } else { Method::PUT } {
            headers.insert(header::IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        // That PUT decides how it is stored, and so does the start of a multipart upload.
        if matches!(request.method, Method::PUT | Method::POST) && !is_of_upload {
            headers.extend(self.encryption.headers()?);
        }
        if let Some(secret) = secret {
            if self.pays {
                headers.insert("x-amz-request-payer", HeaderValue::from_static("requester"));
            }
            secret.sign(&mut prepared, region)?;
        }
        Ok(prepared)
    }

    fn listing_target(&self, query: &Query) -> String {
        format!("/?{}", query.for_bucket_result())
    }

    fn region(&self) -> &str {
        &self.endpoint.region
    }

    fn ca_bundle(&self) -> Option<&std::path::Path> {
        self.ca_bundle.as_deref()
    }

    fn advise(&self, fault: Fault) -> Fault {
        // Only a certificate's fault has a hint.
        if fault.hint.is_some() { fault.hint("Name the server's CA in `AWS_CA_BUNDLE`") } else { fault }
    }

    fn check_plain(&self, attributes: &Attributes) -> Result<()> {
        objects::refuse_ciphertext(attributes, &encryption::WRAPPED_KEYS)
    }

    /// Begins an upload and aborts it.
    async fn try_writing(&self, connection: &Connection, path: &Path) -> Result<()> {
        let store = connection.store()?;
        let id = store.create_multipart(path).await.map_err(library_fault)?;
        // A policy may allow writes but not this. An upload with no parts is invisible and takes no space.
        let _ = store.abort_multipart(path, &id).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
