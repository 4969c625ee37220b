//! Requests to one repository of a registry, with the tokens that they need.
//!
//! A login goes only to the registry and to the token service that the registry itself names, and a token only to the
//! registry. Neither follows a redirect to another origin.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use docker_credential::DockerCredential;
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder, Response, StatusCode, header};
use serde::Deserialize;
use url::Url;

use super::artifact::Artifact;
use super::login::{self, Login};
use super::reference::Reference;
use crate::error::{Cause, During, Fault, Outlook, Result};
use crate::source::Settings;
use crate::source::http::{self, Clients, Load, Route};

/// The size of a manifest that registries must accept.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
const MAX_REMEMBERED_TARGETS: usize = 64;
const NO_LOGIN: &str = "no login";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// Has at most a token that anyone can get.
    Stranger,
    User,
}

/// Adds something to a request.
pub type Addition<'a> = &'a (dyn Fn(RequestBuilder) -> RequestBuilder + Sync);

/// What the registry is shown. Not `Debug`: it holds a secret.
struct Pass {
    secret: Secret,
    /// The login that it was got with.
    description: String,
}

enum Secret {
    Password(String, String),
    Token(String),
}

/// How the registry asks for a pass.
enum Challenge {
    Basic,
    Bearer { realm: Url, parameters: Vec<(&'static str, String)> },
}

pub struct Repository {
    registry: String,
    name: String,
    settings: Arc<Settings>,
    clients: Arc<Clients>,
    /// The scheme with which the registry has answered.
    scheme: OnceLock<&'static str>,
    /// For each [`Caller`]. One is locked while it is renewed, so that all who need it share that work.
    passes: [tokio::sync::Mutex<Option<Arc<Pass>>>; 2],
    needs_login: AtomicBool,
    /// Where blobs have been redirected to, so that each range does not pay for that again.
    targets: Mutex<HashMap<String, Url>>,
    /// The artifact that was last looked at.
    pub latest: Mutex<Option<Arc<Artifact>>>,
}

impl Repository {
    pub fn new(reference: &Reference, settings: Arc<Settings>, clients: Arc<Clients>) -> Self {
        let (registry, name) = (reference.registry.clone(), reference.name.clone());
        let (scheme, passes, needs_login, targets, latest) = Default::default();
        Self { registry, name, settings, clients, scheme, passes, needs_login, targets, latest }
    }

    pub fn usual_caller(&self) -> Caller {
        if self.needs_login.load(Relaxed) { Caller::User } else { Caller::Stranger }
    }

    pub async fn blob(&self, digest: &str, range: Option<&Range<u64>>) -> Result<Response> {
        let (ask, target) = (|request| http::for_bytes(request, range), self.targets.lock().get(digest).cloned());
        if let Some(target) = target {
            // A signed redirect expires, so trouble there sends us back to the registry. Overload does not.
            match self.follow(Method::GET, target, &ask, &|request| request).await {
                Ok(response) if response.status().is_success() || Load::of(&response) != Load::Unknown => {
                    return http::successful(response);
                }
                _ => drop(self.targets.lock().remove(digest)),
            }
        }
        let (response, _) = self.request(Method::GET, &format!("blobs/{digest}"), &ask, self.usual_caller()).await?;
        if !self.is_registry(response.url()) {
            let mut targets = self.targets.lock();
            if targets.len() >= MAX_REMEMBERED_TARGETS {
                targets.clear();
            }
            targets.insert(digest.to_owned(), response.url().clone());
        }
        Ok(response)
    }

    /// A successful answer, and who got it. The other caller tries if `first` is turned away.
    pub async fn request(
        &self,
        method: Method,
        path: &str,
        ask: Addition<'_>,
        first: Caller,
    ) -> Result<(Response, Caller)> {
        let mut refusal = None;
        let second = if first == Caller::User { Caller::Stranger } else { Caller::User };
        for caller in [first, second].into_iter().filter(|it| *it == Caller::Stranger || !self.settings.anonymous) {
            match self.request_as(caller, &method, path, ask).await {
                Ok(Some(response)) => {
                    self.needs_login.store(caller == Caller::User, Relaxed);
                    return Ok((response, caller));
                }
                Ok(None) => {}
                Err(fault) if !matches!(fault.cause, Cause::Refused | Cause::Missing) => return Err(fault),
                // What the user was told matters more.
                Err(fault) if caller == Caller::User || refusal.is_none() => refusal = Some(fault),
                Err(_) => {}
            }
        }
        Err(refusal.unwrap_or_else(|| refused("the registry asks for credentials", NO_LOGIN)))
    }

    /// `None` if the registry wants a login, and the caller has none.
    async fn request_as(
        &self,
        caller: Caller,
        method: &Method,
        path: &str,
        ask: Addition<'_>,
    ) -> Result<Option<Response>> {
        let slot = &self.passes[caller as usize];
        let mut pass = slot.lock().await.clone();
        let mut response = self.send(method, path, ask, pass.as_deref()).await?;
        // Some registries answer an expired pass so, and say how to get a new one only to those who show none.
        if pass.is_some() && response.status() == StatusCode::FORBIDDEN && Load::of(&response) == Load::Unknown {
            drop(response);
            response = self.send(method, path, ask, None).await?;
        }
        if let Some(challenge) = self.challenge_in(&response)? {
            drop(response);
            let mut current = slot.lock().await;
            if current.is_none() || current.as_ref().map(Arc::as_ptr) == pass.as_ref().map(Arc::as_ptr) {
                *current = self.new_pass(caller, challenge).await?.map(Arc::new);
            }
            let Some(renewed) = current.clone() else { return Ok(None) };
            drop(current);
            response = self.send(method, path, ask, Some(&renewed)).await?;
            pass = Some(renewed);
        }
        accepted(response, pass.as_ref().map_or(NO_LOGIN, |pass| &pass.description)).map(Some)
    }

    /// Only the registry may say where a login is to be sent.
    fn challenge_in(&self, response: &Response) -> Result<Option<Challenge>> {
        if !self.is_registry(response.url()) {
            return Ok(None);
        }
        let Some(bearer) = http::challenge(response, "Bearer") else {
            return Ok(http::challenge(response, "Basic").map(|_| Challenge::Basic));
        };
        let value = |wanted: &str| {
            bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|it| it.1.to_unescaped())
        };
        let realm = value("realm").and_then(|realm| Url::parse(&realm).ok());
        let is_safe =
            |realm: &Url| realm.scheme() == "https" || http::is_loopback(realm) && http::is_loopback(response.url());
        let realm = realm.filter(is_safe).ok_or_else(|| Fault::other("the registry names no `https` token service"))?;
        self.check_allowed(&realm).during(|| "the registry's token service")?;
        let scope = value("scope").unwrap_or_else(|| format!("repository:{}:pull", self.name));
        let scopes = scope.split(' ').map(|scope| ("scope", scope.to_owned()));
        let parameters = scopes.chain(value("service").map(|service| ("service", service))).collect();
        Ok(Some(Challenge::Bearer { realm, parameters }))
    }

    async fn new_pass(&self, caller: Caller, challenge: Challenge) -> Result<Option<Pass>> {
        // The files are read each time, since they may be renewed.
        let login =
            if caller == Caller::User { login::find(&self.registry, &self.settings.policy).await? } else { None };
        let (credential, description) = match login {
            Some(Login { credential, description }) => (Some(credential), description),
            None if caller == Caller::User => return Ok(None),
            None => (None, NO_LOGIN.to_owned()),
        };
        let secret = match (challenge, credential) {
            (Challenge::Bearer { realm, parameters }, credential) => {
                let response = self.ask_for_token(realm, parameters, credential).await?;
                Secret::Token(token_in(response, &description).await.during(|| "the registry's token service")?)
            }
            (Challenge::Basic, Some(DockerCredential::UsernamePassword(user, password))) => {
                Secret::Password(user, password)
            }
            (Challenge::Basic, _) => return Ok(None),
        };
        Ok(Some(Pass { secret, description }))
    }

    async fn ask_for_token(
        &self,
        mut realm: Url,
        parameters: Vec<(&'static str, String)>,
        credential: Option<DockerCredential>,
    ) -> Result<Response> {
        if let Some(DockerCredential::IdentityToken(token)) = &credential {
            let grant = [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "sidefs")];
            let form = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(grant)
                .extend_pairs(parameters)
                .finish();
            let post = |request: RequestBuilder| {
                request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded").body(form.clone())
            };
            return self.follow(Method::POST, realm, &|request| request, &post).await;
        }
        realm.query_pairs_mut().extend_pairs(parameters);
        let log_in = |request: RequestBuilder| match &credential {
            Some(DockerCredential::UsernamePassword(user, password)) => request.basic_auth(user, Some(password)),
            _ => request,
        };
        self.follow(Method::GET, realm, &|request| request, &log_in).await
    }

    /// As with Docker, only a registry on this machine may do without TLS. One that has it rejects a plain request.
    async fn send(&self, method: &Method, path: &str, ask: Addition<'_>, pass: Option<&Pass>) -> Result<Response> {
        let show = |request: RequestBuilder| match pass.map(|pass| &pass.secret) {
            Some(Secret::Password(user, password)) => request.basic_auth(user, Some(password)),
            Some(Secret::Token(token)) => request.bearer_auth(token),
            None => request,
        };
        let scheme = self.scheme.get().copied();
        if scheme.is_none() && http::is_loopback(&self.url("http", path)?) {
            match self.follow(method.clone(), self.url("http", path)?, ask, &show).await {
                Ok(response) if response.status() == StatusCode::BAD_REQUEST => {}
                Err(fault) if fault.cause == Cause::Transient && fault.outlook != Outlook::Unreachable => {}
                answer => return answer.inspect(|_| _ = self.scheme.set("http")),
            }
        }
        let scheme = scheme.unwrap_or("https");
        self.follow(method.clone(), self.url(scheme, path)?, ask, &show).await.inspect(|_| _ = self.scheme.set(scheme))
    }

    /// Follows redirects from `url`. `secret` is added only at that URL's own origin.
    async fn follow(&self, method: Method, mut url: Url, ask: Addition<'_>, secret: Addition<'_>) -> Result<Response> {
        let origin = url.origin();
        for _ in 0..=http::MAX_REDIRECTS {
            let route = if http::is_loopback(&url) { Route::Direct } else { Route::Usual };
            let request = ask(self.clients.for_url(&url, route, None)?.request(method.clone(), url.clone()));
            let response = self.clients.send(if url.origin() == origin { secret(request) } else { request }).await?;
            let Some(next) = http::redirect_target(&url, &response)? else { return Ok(response) };
            self.check_allowed(&next).during(|| "the registry redirects")?;
            url = next;
        }
        Err(http::too_many_redirects())
    }

    fn url(&self, scheme: &str, path: &str) -> Result<Url> {
        Url::parse(&format!("{scheme}://{}/v2/{}/{path}", self.registry, self.name)).map_err(Fault::other)
    }

    fn is_registry(&self, url: &Url) -> bool {
        self.url(url.scheme(), "").is_ok_and(|own| own.origin() == url.origin())
    }

    /// The registry's own host has been allowed with the `oci:` URI.
    fn check_allowed(&self, url: &Url) -> Result<()> {
        if self.is_registry(url) { Ok(()) } else { self.settings.policy.check(url) }
    }
}

fn refused(message: &str, login: &str) -> Fault {
    Cause::Refused
        .fault(format!("{message}, when asked with {login}"))
        .hint("Check the name, and log in with `docker login`, `oras login` or `podman login`")
}

fn accepted(response: Response, login: &str) -> Result<Response> {
    http::successful(response).map_err(|it| if it.cause == Cause::Refused { refused(&it.message, login) } else { it })
}

async fn token_in(response: Response, login: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Answer {
        token: Option<String>,
        access_token: Option<String>,
    }
    // OAuth rejects a refresh token with this status.
    if response.status() == StatusCode::BAD_REQUEST {
        return Err(refused("the server rejected the request (HTTP 400)", login));
    }
    // The parser's message could quote a token.
    let answer = serde_json::from_slice::<Answer>(&document(accepted(response, login)?).await?).ok();
    let token = answer.and_then(|it| it.token.filter(|token| !token.is_empty()).or(it.access_token));
    token.ok_or_else(|| Fault::other("its answer holds no token"))
}

/// A whole body, of a size that is safe to hold.
pub async fn document(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(http::transport_fault)? {
        bytes.extend(chunk);
        if bytes.len() > MAX_DOCUMENT_BYTES {
            return Err(Fault::other("the registry's answer is larger than the limit of 4 MiB"));
        }
    }
    Ok(bytes)
}
