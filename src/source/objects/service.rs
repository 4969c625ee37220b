//! What differs from one vendor's object store to another's.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::client::HttpRequest;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{Attribute, Attributes, ObjectStore};
use url::Url;

use super::listing::{self, Page, Query};
use super::{Connection, Login, Logins, Request, Secret, upload};
use crate::error::{Fault, Result};
use crate::source::Settings;
use crate::source::http::Clients;
use crate::source::original::Original;

pub struct Vendor {
    pub name: &'static str,
    /// The query parameter by which a URL names one version of an object.
    pub version_parameter: &'static str,
    /// The part of a URL that tells one bucket from another.
    pub bucket_of: fn(&Url) -> Result<String>,
    /// Reads the user's settings for a bucket. It may block on files, and contacts nothing.
    pub load: fn(&str, &Context) -> Result<Arc<dyn Service>>,
}

/// What all the buckets of one user share.
pub struct Context {
    pub settings: Arc<Settings>,
    pub clients: Arc<Clients>,
    pub logins: Logins,
}

pub trait Store: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Store for T {}

/// One bucket, as the user's settings described it at one moment.
#[async_trait]
pub trait Service: Send + Sync {
    /// See [`crate::source::Source::location`].
    fn location(&self) -> String;

    fn login(&self) -> &Login;

    /// The library's client for this protocol, with neither an address nor credentials, sending through `connection`.
    fn store(&self, connection: Connection) -> object_store::Result<Box<dyn Store>>;

    /// Addresses and signs a request.
    fn prepare(&self, request: &Request, secret: Option<&Secret>, region: &str) -> Result<HttpRequest>;

    /// The target of the request for one page of a listing.
    fn listing_target(&self, query: &Query) -> String;

    fn read_listing(&self, root: roxmltree::Node) -> Result<Page> {
        listing::read_bucket_result(root, &self.location())
    }

    /// The first guess, for a store whose requests name a region.
    fn region(&self) -> &str {
        ""
    }

    /// The only CAs to trust, if not the system's.
    fn ca_bundle(&self) -> Option<&std::path::Path> {
        None
    }

    /// Makes a fault in reaching the endpoint point to this vendor's settings.
    fn advise(&self, fault: Fault) -> Fault {
        fault
    }

    /// Fails if an object's metadata shows that it holds ciphertext, whatever this user's settings say.
    fn check_plain(&self, _: &Attributes) -> Result<()> {
        Ok(())
    }

    /// Whether an empty object with these attributes stands for a directory.
    fn marks_directory(&self, attributes: &Attributes) -> bool {
        attributes.get(&Attribute::ContentType).is_some_and(|name| name.starts_with("application/x-directory"))
    }

    /// Makes the object appear once it is whole.
    async fn send_file(&self, connection: &Connection, path: &Path, original: Original) -> Result<()> {
        upload::send_in_parts(&*connection.store()?, path, original).await
    }

    /// Fails unless an object could be written at `path`. None appears, and it takes no right to delete.
    async fn try_writing(&self, connection: &Connection, path: &Path) -> Result<()>;
}

/// Fails if an object has any of the metadata in which a vendor's encryption clients keep its wrapped key.
pub fn refuse_ciphertext(attributes: &Attributes, names: &[&'static str]) -> Result<()> {
    if names.iter().any(|name| attributes.get(&Attribute::Metadata((*name).into())).is_some()) {
        return Err(Fault::other("the object has client-side encryption, which is not supported")
            .hint("Copy it with a client that has the key, to an object with server-side encryption"));
    }
    Ok(())
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The URL of a server, with `scheme` if it has none. A fault is a sentence without its subject, and does not show the
/// address, which may hold a password.
pub fn parse_endpoint(address: &str, scheme: &str) -> Result<Url, String> {
    let address = if address.contains("://") { address.to_owned() } else { format!("{scheme}://{address}") };
    let url = Url::parse(&address).map_err(|error| format!("is not a valid URL: {error}"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err("must be an `http` or `https` URL".to_owned());
    }
    if !url.username().is_empty() || url.password().is_some() || url.query().or(url.fragment()).is_some() {
        return Err("cannot have user info, a query or a fragment".to_owned());
    }
    Ok(url)
}
