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

/// A URL, and whether only the hub has had a say in it. Once the way has left the hub, a stranger chooses where it
/// leads, so it does not get the token back.
#[derive(Clone, PartialEq)]
pub struct Lead {
    url: Url,
    is_from_hub: bool,
}

impl From<Url> for Lead {
    fn from(url: Url) -> Self {
        Self { url, is_from_hub: true }
    }
}

impl Lead {
    /// Where a redirect or a link to the next page leads from here.
    pub fn next(&self, location: &str) -> Result<Self> {
        Ok(Self { url: next_url(&self.url, location)?, ..*self })
    }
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

    /// The answer, and where it came from.
    pub async fn get(&self, lead: impl Into<Lead>, range: Option<&Range<u64>>) -> Result<(Response, Lead)> {
        self.follow(Method::GET, lead.into(), range).await
    }

    /// The answer that describes a file, and where its content is.
    pub async fn head(&self, url: Url) -> Result<(Response, Lead)> {
        self.follow(Method::HEAD, url.into(), None).await
    }

    async fn follow(&self, method: Method, mut lead: Lead, range: Option<&Range<u64>>) -> Result<(Response, Lead)> {
        for _ in 0..=MAX_REDIRECTS {
            lead.is_from_hub &= lead.url.origin() == self.endpoint.origin();
            let (url, is_at_hub) = (&lead.url, lead.is_from_hub);
            // `allowed_prefixes` with an `hf:` URI allows the real hub and its stores. Any other endpoint is a web
            // server of the user's choice.
            if self.endpoint.as_str() != DEFAULT_ENDPOINT {
                self.settings.policy.check(url).during(|| "by way of `HF_ENDPOINT`")?;
            }
            let client = self.clients.for_url(url, Route::Usual, None)?;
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
                    Ok((response, lead))
                } else {
                    Err(self.fault(&response, is_at_hub))
                };
            };
            lead = lead.next(location)?;
            if method == Method::HEAD && response.headers().contains_key(LINKED_SIZE) {
                return Ok((response, lead));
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

fn next_url(url: &Url, location: &str) -> Result<Url> {
    let next = url.join(location).map_err(|error| Fault::other(format!("the hub names an invalid URL: {error}")))?;
    if next.scheme() != "https" && next.scheme() != url.scheme() {
        let (from, to) = (url.scheme(), next.scheme());
        return Err(Fault::other(format!("the hub leads from `{from}` to `{to}`, which is not safe")));
    }
    Ok(next)
}
