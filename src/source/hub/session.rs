//! Requests to the hub as one identity: where the token may go, and what a refusal means.

use std::ops::Range;
use std::sync::Arc;

use reqwest::{Method, Response, header};
use url::Url;

use super::settings::{self, DEFAULT_ENDPOINT, Token};
use crate::error::{Cause, During, Fault, Result, printable};
use crate::source::Settings;
use crate::source::http::{Clients, Load, Route};

const MAX_REDIRECTS: usize = 10;
/// The hub's redirect to a large file describes that file in headers, of which this is one.
pub const LINKED_SIZE: &str = "x-linked-size";

pub struct Session {
    pub endpoint: Url,
    token: Option<Token>,
    clients: Arc<Clients>,
    settings: Arc<Settings>,
}

pub fn header_of<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Session {
    pub fn new(clients: Arc<Clients>, settings: Arc<Settings>) -> Result<Self> {
        let token = if settings.anonymous { None } else { settings::token()? };
        Ok(Self { endpoint: settings::endpoint()?, token, clients, settings })
    }

    /// The same without the token, if this has one.
    pub fn as_stranger(&self) -> Option<Self> {
        let (endpoint, clients, settings) = (self.endpoint.clone(), self.clients.clone(), self.settings.clone());
        self.token.as_ref().map(|_| Self { endpoint, token: None, clients, settings })
    }

    /// `path` is percent-encoded, and may have a query.
    pub fn url(&self, path: &str) -> Result<Url> {
        Url::parse(&format!("{}{path}", self.endpoint)).map_err(Fault::other)
    }

    pub async fn get(&self, url: Url, range: Option<&Range<u64>>) -> Result<Response> {
        self.follow(Method::GET, url, range).await.map(|(response, _)| response)
    }

    /// The answer that describes a file, and the URL that has its content.
    pub async fn head(&self, url: Url) -> Result<(Response, Url)> {
        self.follow(Method::HEAD, url, None).await
    }

    async fn follow(&self, method: Method, mut url: Url, range: Option<&Range<u64>>) -> Result<(Response, Url)> {
        let mut is_at_hub = true;
        for _ in 0..=MAX_REDIRECTS {
            // `allowed_prefixes` with an `hf:` URI allows the real hub and its stores. Any other endpoint is a web
            // server of the user's choice.
            if self.endpoint.as_str() != DEFAULT_ENDPOINT {
                self.settings.policy.check(&url).during(|| "by way of `HF_ENDPOINT`")?;
            }
            // Once the way has left the hub, a stranger chooses where it leads, so it does not get the token back.
            is_at_hub &= url.origin() == self.endpoint.origin();
            let client = self.clients.for_url(&url, Route::Usual, None)?;
            let mut request = client.request(method.clone(), url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.as_ref().filter(|_| is_at_hub) {
                request = request.header(header::AUTHORIZATION, token.bearer.clone());
            }
            if let Some(range) = range {
                request = request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = self.clients.send(request).await?;
            let Some(location) = header_of(&response, "location").filter(|_| response.status().is_redirection()) else {
                return if response.status().is_success() {
                    Ok((response, url))
                } else {
                    Err(self.fault(&response, is_at_hub))
                };
            };
            url = next_url(&url, location)?;
            if method == Method::HEAD && response.headers().contains_key(LINKED_SIZE) {
                return Ok((response, url));
            }
        }
        Err(Fault::other(format!("the hub redirected more than {MAX_REDIRECTS} times")))
    }

    fn fault(&self, response: &Response, is_at_hub: bool) -> Fault {
        let status = response.status();
        let server = if is_at_hub { "the hub" } else { "the hub's file store" };
        let identity = match &self.token {
            Some(token) => format!("with the token from `{}`", token.origin),
            None => "without a token".to_owned(),
        };
        let log_in = "Check the name. For a private repository, set `HF_TOKEN` or run `hf auth login`";
        let fault = match (header_of(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => Cause::Refused
                .fault(format!("the repository is gated, and the hub refused access {identity}"))
                .hint("Accept its terms on the hub, and set `HF_TOKEN` or run `hf auth login`"),
            (Some("RevisionNotFound"), _) => Cause::Missing.fault("the revision does not exist"),
            (Some("RepoNotFound"), 404) => {
                Cause::Missing.fault(format!("the repository does not exist, or is hidden {identity}")).hint(log_in)
            }
            // The hub gives strangers this answer for a repository that does not exist too.
            (_, 401 | 403) if is_at_hub => {
                Cause::Refused.fault(format!("the hub refused access {identity}")).hint(log_in)
            }
            (_, 401 | 403 | 407) => Cause::Refused.fault(format!("{server} refused access")),
            (_, 404 | 410) => Cause::Missing.fault("the source does not exist"),
            (_, 429) => Cause::Transient.fault(format!("the hub limits the rate of requests {identity}")),
            (_, 408 | 425 | 500 | 502..=599) => Cause::Transient.fault(format!("{server} failed")),
            _ => Fault::other(format!("{server} did not send the file")),
        };
        let reason = header_of(response, "x-error-message").map(|words| format!(": {}", printable(words)));
        let message = format!("{fault} (HTTP {status}{})", reason.unwrap_or_default());
        Load::of(response).mark(Fault { message, ..fault })
    }
}

/// Where a redirect or a link to the next page leads from `url`.
pub fn next_url(url: &Url, location: &str) -> Result<Url> {
    let next = url.join(location).map_err(|error| Fault::other(format!("the hub names an invalid URL: {error}")))?;
    if next.scheme() != "https" && next.scheme() != url.scheme() {
        let (from, to) = (url.scheme(), next.scheme());
        return Err(Fault::other(format!("the hub leads from `{from}` to `{to}`, which is not safe")));
    }
    Ok(next)
}
