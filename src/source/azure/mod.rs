//! `abfs:`, `abfss:` and `az:`, which are Azure's blob storage. Accounts with a hierarchical namespace are reached
//! through their blob endpoint too.

mod account;
mod credentials;
mod listing;

use std::sync::Arc;

use async_trait::async_trait;
use http::{HeaderValue, Method, header};
use object_store::azure::{AzureCredential, MicrosoftAzureBuilder};
use object_store::client::HttpRequest;
use object_store::path::Path;
use object_store::{Attribute, Attributes, PutMode, PutPayload, StaticCredentialProvider, UpdateVersion};
use url::Url;

use self::account::Account;
pub use self::credentials::names_a_program;
use super::already_exists;
use super::objects::listing::{Page, Query};
use super::objects::{self, Connection, Context, Login, Request, Secret, Service, Store, Vendor, library_fault};
use crate::error::{Fault, Result};

/// For requests that the library has not made. Without one, the store answers an unsigned request as it did in 2009.
const API_VERSION: HeaderValue = HeaderValue::from_static("2023-11-03");

pub static VENDOR: Vendor = Vendor { name: "Azure", version_parameter: "versionid", bucket_of, load };

/// `container@host`, or the container alone if the settings name the account.
fn bucket_of(url: &Url) -> Result<String> {
    let (container, host) = (url.username(), url.host_str().unwrap_or_default());
    if container.is_empty() && !host.contains('.') || url.password().is_some() || url.port().is_some() {
        return objects::bucket_in_host(url, "AZURE_STORAGE_SERVICE_ENDPOINT");
    }
    // The store's own containers, such as `$web`, begin with a dollar.
    let names = [container.trim_start_matches('$'), host];
    // A host without a dot is a container elsewhere, so `allowed_prefixes` would take this URI for one of that container.
    if url.scheme() == "az" || !host.contains('.') || !names.into_iter().all(objects::is_bucket_name) {
        return Err(Fault::other("the URI does not start with the name of a container")
            .hint("Write it as `abfss://container@account.dfs.core.windows.net/path` or `az://container/path`"));
    }
    Ok(format!("{container}@{}", host.to_ascii_lowercase()))
}

struct Azure {
    container: String,
    account: String,
    /// Without a final slash.
    endpoint: String,
    login: Login,
}

fn load(bucket: &str, context: &Context) -> Result<Arc<dyn Service>> {
    let (container, host) = bucket.split_once('@').map_or((bucket, None), |(container, host)| (container, Some(host)));
    let account = Account::load(host, &context.settings)?;
    let login = if context.settings.anonymous { Login::anonymous() } else { credentials::choose(&account, context)? };
    Ok(Arc::new(Azure { container: container.to_owned(), account: account.name, endpoint: account.endpoint, login }))
}

#[async_trait]
impl Service for Azure {
    fn location(&self) -> String {
        self.endpoint.clone()
    }

    fn login(&self) -> &Login {
        &self.login
    }

    fn store(&self, connection: Connection) -> object_store::Result<Box<dyn Store>> {
        let builder = MicrosoftAzureBuilder::new()
            .with_account(&self.account)
            .with_container_name(&self.container)
            .with_endpoint(objects::NOWHERE.to_owned())
            .with_credentials(Arc::new(StaticCredentialProvider::new(AzureCredential::BearerToken(String::new()))))
            .with_skip_signature(true)
            .with_retry(objects::no_retries())
            .with_http_connector(connection);
        Ok(Box::new(builder.build()?))
    }

    fn prepare(&self, request: &Request, secret: Option<&Secret>, _: &str) -> Result<HttpRequest> {
        let mut prepared = request.to(&self.endpoint)?;
        prepared.headers_mut().entry("x-ms-version").or_insert(API_VERSION);
        // Every PUT makes a blob appear, except that of one block.
        if !request.replaces && request.method == Method::PUT && !request.target.contains("?comp=block&") {
            prepared.headers_mut().insert(header::IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        if let Some(secret) = secret {
            secret.sign(&mut prepared, &self.account)?;
        }
        Ok(prepared)
    }

    fn listing_target(&self, query: &Query) -> String {
        let parameters = query.parameters("maxresults", "marker");
        format!("/{}?restype=container&comp=list&include=metadata{parameters}", self.container)
    }

    fn read_listing(&self, root: roxmltree::Node) -> Result<Page> {
        listing::read(root, &self.endpoint)
    }

    fn check_plain(&self, attributes: &Attributes) -> Result<()> {
        objects::refuse_ciphertext(attributes, &["encryptiondata"])
    }

    fn marks_directory(&self, attributes: &Attributes) -> bool {
        attributes
            .get(&Attribute::Metadata(listing::FOLDER_MARK.into()))
            .is_some_and(|it| it.eq_ignore_ascii_case("true"))
    }

    /// A block cannot be taken back, so this writes on a condition that cannot hold. The store checks rights first.
    async fn try_writing(&self, connection: &Connection, path: &Path) -> Result<()> {
        let never = PutMode::Update(UpdateVersion { e_tag: Some("\"0x0\"".to_owned()), version: None });
        match connection.store()?.put_opts(path, PutPayload::new(), never.into()).await.map_err(library_fault) {
            Err(fault) if fault != already_exists() && !fault.message.contains("BlobNotFound") => Err(fault),
            _ => Ok(()),
        }
    }
}
