//! The way from a declared URL to its file: through redirects and single sign-on, with cookies and logins.
//!
//! Cookies belong to one way to one URL. A shared jar would let one user's URL choose what the node's own worker is
//! sent for another's, and would make a file that needs a session look open to all.

use std::sync::atomic::Ordering::Relaxed;

use cookie_store::{CookieStore, RawCookie};
use reqwest::{Response, StatusCode, header};
use url::Url;

use super::login::{self, Login, challenge};
use super::{Ask, Http, Load, Route, sign_in, text};
use crate::error::{Cause, During, Fault, Result};
use crate::resource::Version;
use crate::source::proxies::proxy_variables;

/// As many as `curl` follows.
pub const MAX_REDIRECTS: usize = 50;
const MAX_COOKIE_BYTES: usize = 32 << 10;
const MAX_REMEMBERED_WAYS: usize = 4;

/// How far a request has come. Each answer carries its own among its extensions.
#[derive(Clone)]
pub struct Way {
    url: Url,
    cookies: CookieStore,
    /// The last login that was sent.
    login: Option<String>,
}

/// The URLs that redirected a request. Each answer carries its own among its extensions.
#[derive(Clone, Default)]
pub struct Trail(Vec<Url>);

impl Trail {
    pub fn of(response: &Response) -> Self {
        response.extensions().get::<Self>().cloned().unwrap_or_default()
    }

    pub fn is_redirected(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn was_redirected_by(&self, url: &Url) -> bool {
        self.0.contains(url)
    }
}

impl Way {
    fn to(url: &Url) -> Self {
        Self { url: url.clone(), cookies: CookieStore::default(), login: None }
    }

    /// With which login the answer was asked for.
    pub fn login_of(response: &Response) -> String {
        response.extensions().get::<Self>().and_then(|way| way.login.clone()).unwrap_or_else(login::describe_none)
    }

    fn cookie_header(&self) -> Option<String> {
        let pairs = self.cookies.get_request_values(&self.url).map(|(name, value)| format!("{name}={value}"));
        pairs.reduce(|all, pair| format!("{all}; {pair}"))
    }

    fn take_cookies(&mut self, response: &Response) {
        let values = response.headers().get_all(header::SET_COOKIE).into_iter();
        let cookies = values.filter_map(|value| RawCookie::parse(value.to_str().ok()?.to_owned()).ok());
        self.cookies.store_response_cookies(cookies, &self.url);
        if self.cookies.iter_any().map(|cookie| cookie.to_string().len()).sum::<usize>() > MAX_COOKIE_BYTES {
            self.cookies.clear();
        }
    }
}

impl Http {
    /// Asks as a stranger first, since what a stranger is given may be public, and then with the netrc login.
    pub(super) async fn request(&self, ask: &Ask<'_>) -> Result<Response> {
        let with_netrc = self.needs_netrc.load(Relaxed);
        let known = self.ways.lock().iter().find(|(version, _)| Some(version) == ask.way_to).map(|it| it.1.clone());
        if let Some(way) = known {
            // A signed redirect or a session expires, so trouble there sends us back to the start. Overload does not,
            // since the way would lead to the same server, which has just asked to be left alone.
            match self.follow(way, ask, with_netrc, &mut Vec::new()).await {
                Ok(response) if response.status().is_success() || Load::of(&response) != Load::Unknown => {
                    return Ok(response);
                }
                _ => self.ways.lock().retain(|(version, _)| Some(version) != ask.way_to),
            }
        }
        let mut visited = Vec::new();
        let answer = self.follow(Way::to(&self.url), ask, with_netrc, &mut visited).await;
        let is_challenge = |it: &Response| it.status() == StatusCode::UNAUTHORIZED && self.is_own_origin(it.url());
        self.has_challenged.fetch_or(answer.as_ref().is_ok_and(is_challenge), Relaxed);
        if with_netrc || !turns_away(&answer) || !visited.iter().any(|url| self.netrc_login(url).is_some()) {
            return answer;
        }
        drop(answer);
        let response = self.follow(Way::to(&self.url), ask, true, &mut visited).await?;
        self.needs_netrc.fetch_or(response.status().is_success(), Relaxed);
        Ok(response)
    }

    /// Has further requests for `version` go straight to where `response` came from. So each range does not pay for the
    /// redirects again, and a fetch stays with its mirror when a later probe is sent to another. A size
    /// alone fits many versions, so no way is kept for one.
    pub(super) fn remember_way(&self, version: &Version, response: &Response) {
        let is_shortcut = |way: &&Way| way.url != self.url || way.cookies.iter_any().next().is_some();
        let mut ways = self.ways.lock();
        ways.retain(|(known, _)| known != version);
        if let Some(way) = response.extensions().get::<Way>().filter(|way| version.has_validator() && is_shortcut(way))
        {
            ways.insert(0, (version.clone(), way.clone()));
            ways.truncate(MAX_REMEMBERED_WAYS);
        }
    }

    /// Adds each URL that it asks to `visited`.
    async fn follow(&self, mut way: Way, ask: &Ask<'_>, with_netrc: bool, visited: &mut Vec<Url>) -> Result<Response> {
        let mut trail = Trail::default();
        for _ in 0..=MAX_REDIRECTS {
            visited.push(way.url.clone());
            let mut response = self.visit(&mut way, ask, with_netrc).await?;
            let Some(next) = redirect_target(&way.url, &response)? else {
                let reached = way.url.clone();
                response.extensions_mut().insert(way);
                response.extensions_mut().insert(trail);
                return sign_in::screen(&self.url, &reached, response).await;
            };
            self.settings.policy.check(&next).during(|| "the server redirects")?;
            self.has_left_origin.fetch_or(next.origin() != self.url.origin(), Relaxed);
            trail.0.push(response.url().clone());
            way.url = next;
        }
        Err(too_many_redirects())
    }

    /// Asks one URL, and once more with the login in its other form if the first is rejected. Basic comes first, since
    /// servers take it that ask only for a token.
    async fn visit(&self, way: &mut Way, ask: &Ask<'_>, with_netrc: bool) -> Result<Response> {
        let (login, origin) = (self.login(&way.url, with_netrc), way.url.origin());
        let as_token = self.wants_token.lock().as_ref() == Some(&origin);
        let mut first = self.send(way, ask, login.as_ref(), as_token).await?;
        let Some(login) = login.filter(|_| is_rejection(&first)) else { return Ok(first) };
        if first.status() == StatusCode::NOT_FOUND && !as_token && !login.may_be_token() {
            return Ok(first);
        }
        // This frees its connection, which may be the only one that the server allows.
        while let Ok(Some(_)) = first.chunk().await {}
        let second = self.send(way, ask, Some(&login), !as_token).await?;
        if second.status().is_success() {
            *self.wants_token.lock() = (!as_token).then_some(origin);
        }
        // What a server says to a form that it never asked for explains nothing.
        let was_asked_for = challenge(&first, if as_token { "Basic" } else { "Bearer" }).is_some();
        Ok(if is_rejection(&second) && !was_asked_for { first } else { second })
    }

    async fn send(&self, way: &mut Way, ask: &Ask<'_>, login: Option<&Login>, as_token: bool) -> Result<Response> {
        let mut anonymous = way.url.clone();
        let _ = (anonymous.set_username(""), anonymous.set_password(None));
        let client = self.clients.for_url(&way.url, Route::Usual, None)?;
        let mut request = ask.add_to(client.request(ask.method.clone(), anonymous));
        if let Some(login) = login {
            request = login.add_to(request, as_token);
            way.login = Some(login.description.clone());
        }
        if let Some(cookies) = way.cookie_header() {
            request = request.header(header::COOKIE, cookies);
        }
        let response = self.clients.send(request).await?;
        way.take_cookies(&response);
        Ok(response)
    }

    /// Whether it is the declared URL's origin, or that origin's upgrade to `https`.
    fn is_own_origin(&self, url: &Url) -> bool {
        url.origin() == self.url.origin() || url.host() == self.url.host() && url.port().or(self.url.port()).is_none()
    }

    /// The declared URL's user info goes only to its own origin.
    fn login(&self, url: &Url, with_netrc: bool) -> Option<Login> {
        Login::in_url(if self.is_own_origin(url) { &self.url } else { url })
            .or_else(|| with_netrc.then(|| self.netrc_login(url)).flatten())
    }

    /// So does the `default` entry, which a redirect could otherwise lead anywhere. Since it names no host, it also
    /// takes a server that has asked for a login, and a connection that nobody can listen to.
    fn netrc_login(&self, url: &Url) -> Option<Login> {
        let has_proxy = || proxy_variables("http").iter().any(|name| std::env::var_os(name).is_some());
        let is_private = url.scheme() == "https" || is_loopback(url) && !has_proxy();
        let may_use_default = self.is_own_origin(url) && self.has_challenged.load(Relaxed) && is_private;
        (!self.settings.anonymous).then(|| Login::in_netrc(url, may_use_default)).flatten()
    }
}

/// Where the answer from `url` redirects to, if it does.
pub fn redirect_target(url: &Url, response: &Response) -> Result<Option<Url>> {
    let Some(location) = text(response, header::LOCATION).filter(|_| response.status().is_redirection()) else {
        return Ok(None);
    };
    let next = url.join(&location).map_err(|error| Fault::other(format!("an invalid redirect: {error}")))?;
    if next.scheme() != "https" && next.scheme() != url.scheme() {
        let (from, to) = (url.scheme(), next.scheme());
        return Err(Fault::other(format!("the server redirects from `{from}` to `{to}`, which is not safe")));
    }
    Ok(Some(next))
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub fn too_many_redirects() -> Fault {
    Fault::other(format!("the server redirected more than {MAX_REDIRECTS} times"))
}

/// Whether the answer may be to a login in a form that the server does not know.
fn is_rejection(response: &Response) -> bool {
    matches!(response.status().as_u16(), 400 | 401 | 403 | 404) && Load::of(response) == Load::Unknown
}

/// Whether a login might get a better answer. Forges tell strangers that a private file does not exist.
fn turns_away(answer: &Result<Response>) -> bool {
    match answer {
        Ok(response) => matches!(response.status().as_u16(), 401 | 403 | 404) || sign_in::is_page(response),
        // The way to a sign-in page may itself be forbidden, or never end.
        Err(fault) => fault.cause != Cause::Transient,
    }
}
