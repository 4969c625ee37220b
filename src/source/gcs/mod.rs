//! `gs:`, which is Google Cloud Storage. It is read and listed through the XML API, which is close to S3's.

mod account;
mod credentials;
mod subject;
mod upload;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use http::HeaderValue;
use object_store::StaticCredentialProvider;
use object_store::client::HttpRequest;
use object_store::gcp::{GcpCredential, GcpSigningCredential, GoogleCloudStorageBuilder};
use object_store::path::Path;

use super::objects::listing::Query;
use super::objects::{self, Connection, Context, Login, Request, Secret, Service, Store, Vendor, variable};
use super::original::Original;
use crate::error::{Cause, Fault, Result};

const EMULATOR: &str = "STORAGE_EMULATOR_HOST";
const ROOT_URL: &str = "fs.gs.storage.root.url";

pub static VENDOR: Vendor = Vendor {
    name: "Google Cloud Storage",
    version_parameter: "generation",
    bucket_of: |url| objects::bucket_in_host(url, EMULATOR),
    load,
};

struct Gcs {
    bucket: String,
    /// Without a final slash.
    endpoint: String,
    login: Login,
    /// The project that is billed for requests, which some buckets demand.
    payer: Option<HeaderValue>,
}

fn property(properties: &BTreeMap<String, String>, name: &str) -> Option<String> {
    properties.get(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn load(bucket: &str, context: &Context) -> Result<Arc<dyn Service>> {
    let properties = context.settings.hadoop()?;
    let unsupported = ["fs.gs.encryption.key", "fs.gs.auth.impersonation.service.account"];
    if let Some(name) = unsupported.into_iter().find(|name| property(&properties, name).is_some()) {
        return Err(Fault::other(format!("`{name}` is not supported")));
    }
    let (name, address, scheme) = match (property(&properties, ROOT_URL), variable(EMULATOR)) {
        (None, Some(emulator)) => (EMULATOR, emulator, "http"),
        (root, _) => (ROOT_URL, root.unwrap_or_else(|| "storage.googleapis.com".to_owned()), "https"),
    };
    let endpoint = objects::parse_endpoint(&address, scheme).map_err(|why| Fault::other(format!("`{name}` {why}")))?;
    let login = match name {
        _ if context.settings.anonymous => Login::anonymous(),
        // Google's own clients keep credentials from an emulator too.
        EMULATOR => Login::unsigned(Cause::Refused.fault(format!("no credentials are sent to `{EMULATOR}`"))),
        _ => credentials::choose(&properties, context)?,
    };
    let pays =
        property(&properties, "fs.gs.requester.pays.mode").is_some_and(|it| !it.eq_ignore_ascii_case("disabled"));
    let payer = ["fs.gs.requester.pays.project.id", "fs.gs.project.id"]
        .iter()
        .find_map(|name| property(&properties, name).filter(|_| pays))
        .or_else(|| variable("CLOUDSDK_BILLING_QUOTA_PROJECT"));
    let payer = payer.map(HeaderValue::try_from).transpose();
    Ok(Arc::new(Gcs {
        bucket: bucket.to_owned(),
        endpoint: endpoint.as_str().trim_end_matches('/').to_owned(),
        login,
        payer: payer.map_err(|_| Fault::other("the name of the project that pays has a control character"))?,
    }))
}

#[async_trait]
impl Service for Gcs {
    fn location(&self) -> String {
        self.endpoint.clone()
    }

    fn login(&self) -> &Login {
        &self.login
    }

    fn store(&self, connection: Connection) -> object_store::Result<Box<dyn Store>> {
        let nobody = GcpSigningCredential { email: String::new(), private_key: None };
        let builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(&self.bucket)
            .with_base_url(objects::NOWHERE)
            .with_credentials(Arc::new(StaticCredentialProvider::new(GcpCredential { bearer: String::new() })))
            .with_signing_credentials(Arc::new(StaticCredentialProvider::new(nobody)))
            .with_skip_signature(true)
            .with_retry(objects::no_retries())
            .with_http_connector(connection);
        Ok(Box::new(builder.build()?))
    }

    fn prepare(&self, request: &Request, secret: Option<&Secret>, _: &str) -> Result<HttpRequest> {
        let mut prepared = request.to(&self.endpoint)?;
        if let Some(secret) = secret {
            if let Some(payer) = &self.payer {
                prepared.headers_mut().insert("x-goog-user-project", payer.clone());
            }
            secret.sign(&mut prepared, "")?;
        }
        Ok(prepared)
    }

    fn listing_target(&self, query: &Query) -> String {
        format!("/{}?{}", self.bucket, query.for_bucket_result())
    }

    async fn send_file(&self, connection: &Connection, path: &Path, original: Original) -> Result<()> {
        upload::send_file(connection, &self.bucket, path, original).await
    }

    async fn try_writing(&self, connection: &Connection, path: &Path) -> Result<()> {
        upload::try_writing(connection, &self.bucket, path).await
    }
}
