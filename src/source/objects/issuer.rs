//! Carries requests to the services that issue credentials.
//!
//! A library's own errors quote the service's answer, which may hold a token. So every failure is turned into a
//! fault here, with no more of the answer than its status and code.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use url::Url;

use super::Context;
use super::rejection::Rejection;
use crate::error::{Cause, Result};
use crate::source::http::{Clients, Route, transport_fault};

/// The metadata service is on the same machine, if it is there at all.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Issuer {
    clients: Arc<Clients>,
    ca_bundle: Option<PathBuf>,
    route: Route,
    is_metadata: bool,
}

impl Issuer {
    /// For services that take the user's own credentials.
    pub fn new(context: &Context, ca_bundle: Option<&Path>) -> Self {
        let (clients, ca_bundle) = (context.clients.clone(), ca_bundle.map(Path::to_owned));
        Self { clients, ca_bundle, route: Route::Usual, is_metadata: false }
    }

    pub fn without_proxy(self) -> Self {
        Self { route: Route::Direct, ..self }
    }

    /// For the service that gives out the machine's or the container's role. This is the only way to it. It fails with
    /// the reason if the node does not allow that, or if the user has switched it off with the variable `disabled_by`.
    pub fn of_metadata(context: &Context, disabled_by: Option<&str>) -> Result<Self> {
        match (context.settings.policy.instance_credentials, disabled_by) {
            (false, _) => Err(Cause::Refused.fault("the node's `instance_credentials` is off")),
            (true, Some(name)) => Err(Cause::Refused.fault(format!("`{name}` keeps the metadata service out"))),
            (true, None) => Ok(Self { is_metadata: true, ..Self::new(context, None) }),
        }
    }

    pub async fn exchange(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let request = reqwest::Request::try_from(request).map_err(transport_fault)?;
        let service = format!("`{}`", request.url().origin().ascii_serialization());
        let answer = async {
            let response = self.client(request.url())?.execute(request).await.map_err(transport_fault)?;
            if !response.status().is_success() {
                return Err(Rejection::read(response).await.fault_of_issuer());
            }
            let (parts, body) = http::Response::from(response).into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
            let body = body.map_err(|_| Cause::Transient.fault("its answer is cut short or too long"))?;
            Ok(http::Response::from_parts(parts, body.to_bytes()))
        };
        answer.await.map_err(|fault| fault.during(service))
    }

    fn client(&self, url: &Url) -> Result<reqwest::Client> {
        if !self.is_metadata {
            return self.clients.for_url(url, self.route, self.ca_bundle.as_deref());
        }
        // A proxy would see the credentials in clear, or answer with its own.
        let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
        builder.connect_timeout(METADATA_CONNECT_TIMEOUT).timeout(METADATA_TIMEOUT).build().map_err(transport_fault)
    }
}

impl fmt::Debug for Issuer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Issuer").finish_non_exhaustive()
    }
}
