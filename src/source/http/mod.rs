//! `http:` and `https:`.
//!
//! No conditional headers are sent: servers may ignore them, so the validators of each response are compared instead.

mod batch;
mod clients;
mod overload;
mod sign_in;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::{Method, Response, StatusCode, header};
use url::Url;

pub use self::batch::as_batch;
pub use self::clients::{Clients, OriginId, Route, transport_fault};
pub use self::overload::Load;
use super::{Body, Probe, Settings, Source};
use crate::error::{Cause, During, Fault, Outlook, Result};
use crate::resource::{Version, decode_path};

const MAX_REDIRECTS: usize = 10;
/// A whole-second time younger than this could hide a second write.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
/// A bare connection only spares a request, so it is not waited for long.
const REACH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Http {
    url: Url,
    clients: Arc<Clients>,
    settings: Arc<Settings>,
    /// Where the redirects last ended, so that each range does not pay for them again.
    target: Mutex<Option<Url>>,
    refuses_head: AtomicBool,
    needs_netrc: AtomicBool,
    /// A redirect has at some time led to another scheme, host or port.
    has_left_origin: AtomicBool,
}

/// What one request asks for, at each URL on its way.
struct Ask<'a> {
    method: Method,
    range: Option<&'a Range<u64>>,
    /// Its purpose is to learn the version, so no cache may answer.
    check: bool,
}

impl Http {
    pub fn new(url: Url, clients: Arc<Clients>, settings: Arc<Settings>) -> Self {
        Self {
            url,
            clients,
            settings,
            target: Mutex::default(),
            refuses_head: false.into(),
            needs_netrc: false.into(),
            has_left_origin: false.into(),
        }
    }

    /// Asks as a stranger first, since what a stranger is given may be public, and then with the netrc login.
    async fn request(&self, ask: &Ask<'_>) -> Result<Response> {
        let (target, with_netrc) = (self.target.lock().clone(), self.needs_netrc.load(Ordering::Relaxed));
        if let Some(target) = target {
            // A signed redirect expires, so trouble there sends us back to the start. Overload does not, since the way
            // would lead to the same server, which has just asked to be left alone.
            match self.follow(target, ask, with_netrc, &mut Vec::new()).await {
                Ok(response) if response.status().is_success() || Load::of(&response) != Load::Unknown => {
                    return Ok(response);
                }
                _ => *self.target.lock() = None,
            }
        }
        let mut visited = Vec::new();
        let mut answer = self.follow(self.url.clone(), ask, with_netrc, &mut visited).await;
        let logs_in = !with_netrc && turns_away(&answer) && visited.iter().any(|url| self.netrc_login(url).is_some());
        if logs_in {
            answer = self.follow(self.url.clone(), ask, true, &mut visited).await;
        }
        if answer.as_ref().is_ok_and(|response| response.status().is_success()) {
            self.needs_netrc.fetch_or(logs_in, Ordering::Relaxed);
            *self.target.lock() = visited.pop().filter(|last| *last != self.url);
        }
        answer
    }

    /// Adds each URL that it asks to `visited`.
    async fn follow(&self, mut url: Url, ask: &Ask<'_>, with_netrc: bool, visited: &mut Vec<Url>) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            visited.push(url.clone());
            let response = self.send(&url, ask, with_netrc).await?;
            let Some(location) = text(&response, header::LOCATION).filter(|_| response.status().is_redirection())
            else {
                return sign_in::screen(&self.url, &url, response).await;
            };
            let next = url.join(&location).map_err(|error| Fault::other(format!("an invalid redirect: {error}")))?;
            if next.scheme() != "https" && next.scheme() != url.scheme() {
                let (from, to) = (url.scheme(), next.scheme());
                return Err(Fault::other(format!("the server redirects from `{from}` to `{to}`, which is not safe")));
            }
            self.settings.policy.check(&next).during(|| "the server redirects")?;
            self.has_left_origin.fetch_or(next.origin() != self.url.origin(), Ordering::Relaxed);
            url = next;
        }
        Err(Fault::other(format!("the server redirected more than {MAX_REDIRECTS} times")))
    }

    async fn send(&self, url: &Url, ask: &Ask<'_>, with_netrc: bool) -> Result<Response> {
        let Ask { method, range, check } = ask;
        let mut anonymous = url.clone();
        let _ = (anonymous.set_username(""), anonymous.set_password(None));
        let mut request = self
            .clients
            .for_url(url, Route::Usual, None)?
            .request(method.clone(), anonymous)
            .header(header::ACCEPT_ENCODING, "identity");
        if let Some((user, password)) = self.login(url, with_netrc) {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(range) = range {
            request = request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        }
        if *check {
            // A caching proxy must ask the origin.
            request = request.header(header::CACHE_CONTROL, "max-age=0");
        }
        self.clients.send(request).await
    }

    /// The declared URL's user info goes only to its own origin.
    fn login(&self, url: &Url, with_netrc: bool) -> Option<(String, String)> {
        let decoded = |part: &str| String::from_utf8_lossy(&decode_path(part)).into_owned();
        let upgraded = url.host() == self.url.host() && url.port().or(self.url.port()).is_none();
        let holder = if url.origin() == self.url.origin() || upgraded { &self.url } else { url };
        if !holder.username().is_empty() || holder.password().is_some() {
            return Some((decoded(holder.username()), decoded(holder.password().unwrap_or_default())));
        }
        with_netrc.then(|| self.netrc_login(url)).flatten()
    }

    /// The file is read each time, since it may be renewed.
    fn netrc_login(&self, url: &Url) -> Option<(String, String)> {
        let path = std::env::var_os("NETRC").map(PathBuf::from);
        let path = path.or_else(|| Some(PathBuf::from(std::env::var_os("HOME")?).join(".netrc")));
        let path = path.filter(|_| !self.settings.anonymous)?;
        let login = netrc::Netrc::from_file(&path).ok()?.hosts.remove(url.host_str()?)?;
        Some((login.login, login.password))
    }

    /// The headers of the resource, from HEAD or, where that is refused as on a presigned URL, a one-byte GET.
    async fn headers(&self) -> Result<Response> {
        if !self.refuses_head.load(Ordering::Relaxed) {
            let complete = |response: &Response| {
                response.status().is_success()
                    && version_of(response).size.is_some_and(|size| size > 0)
                    && !sign_in::is_suspect(&self.url, response)
            };
            match self.request(&Ask { method: Method::HEAD, range: None, check: true }).await {
                Ok(response) if complete(&response) || is_unavailable(&response) => return successful(response),
                // Some servers hang up on a HEAD.
                Err(fault) if fault.cause != Cause::Transient || fault.outlook == Outlook::Unreachable => {
                    return Err(fault);
                }
                _ => {}
            }
        }
        let mut response = self.request(&Ask { method: Method::GET, range: Some(&(0..1)), check: true }).await?;
        // An empty file has no first byte, and one byte does not show whether a page is for signing in.
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE
            || response.status() == StatusCode::PARTIAL_CONTENT && sign_in::is_suspect(&self.url, &response)
        {
            response = self.request(&Ask { method: Method::GET, range: None, check: true }).await?;
        }
        self.refuses_head.store(response.status().is_success(), Ordering::Relaxed);
        successful(response)
    }
}

#[async_trait]
impl Source for Http {
    async fn probe(&self) -> Result<Probe> {
        *self.target.lock() = None;
        let response = self.headers().await?;
        let version = version_of(&response);
        let now = date(&response, header::DATE).unwrap_or_else(SystemTime::now);
        let settled = date(&response, header::LAST_MODIFIED)
            .is_some_and(|modified| now.duration_since(modified).is_ok_and(|age| age >= SETTLED_AFTER));
        let private_because = if !self.url.username().is_empty() || self.url.password().is_some() {
            Some("its URL has user info")
        } else if self.url.query().is_some() {
            Some("its URL has a query")
        } else {
            self.needs_netrc.load(Ordering::Relaxed).then_some("the server asks for credentials")
        };
        Ok(Probe {
            // A login in netrc is tried on any page, and may get another.
            is_same_for_all: private_because.is_none()
                && !self.has_left_origin.load(Ordering::Relaxed)
                && !sign_in::is_page(&response),
            validated: has_strong_etag(&version) || settled,
            ranges: response.status() == StatusCode::PARTIAL_CONTENT
                || text(&response, header::ACCEPT_RANGES).is_some_and(|unit| unit.eq_ignore_ascii_case("bytes")),
            version,
            listing: None,
            private_because: private_because.map(str::to_owned),
        })
    }

    async fn reach(&self) -> Result<()> {
        let port = self.url.port_or_known_default().unwrap_or_default();
        let connecting = tokio::net::TcpStream::connect(format!("{}:{port}", self.url.host_str().unwrap_or_default()));
        tokio::time::timeout(REACH_TIMEOUT, connecting).await.map_err(Fault::other)??;
        Ok(())
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let response = self.request(&Ask { method: Method::GET, range: range.as_ref(), check: false }).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            self.confirm(version).await?;
        }
        let response = successful(response)?;
        let actual = version_of(&response);
        version.check_same(&actual)?;
        let is_atomic =
            has_strong_etag(version) && has_strong_etag(&actual) && is_from_object_store(response.headers());
        let whole = response.status() != StatusCode::PARTIAL_CONTENT;
        let start = if whole { Some(0) } else { content_range(&response).map(|(start, _)| start) };
        let Some(start) = start.filter(|start| *start <= range.map_or(0, |range| range.start)) else {
            return Err(Fault::other("the server sent a different range than was asked for"));
        };
        Ok(Body { start, whole, is_atomic, chunks: response.bytes_stream().map_err(transport_fault).boxed() })
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        version.check_proven(&version_of(&self.headers().await?))
    }
}

/// Whether the answer is about the server and not about the request, so that another method would fare no better.
fn is_unavailable(response: &Response) -> bool {
    matches!(response.status().as_u16(), 408 | 502 | 504) || Load::of(response) != Load::Unknown
}

/// Whether S3, Google Cloud Storage or Azure sent this. They replace an object whole and never change one in place,
/// whereas an ordinary server's file can be overwritten in mid-response. Azure's other kinds of blob can be too.
fn is_from_object_store(headers: &header::HeaderMap) -> bool {
    headers.contains_key("x-amz-request-id")
        || headers.contains_key("x-goog-generation")
        || headers.get("x-ms-blob-type").is_some_and(|kind| kind == "BlockBlob")
}

/// Whether a login might get a better answer. Forges tell strangers that a private file does not exist.
fn turns_away(answer: &Result<Response>) -> bool {
    match answer {
        Ok(response) => matches!(response.status().as_u16(), 401 | 403 | 404) || sign_in::is_page(response),
        // The way to a sign-in page may itself be forbidden, or never end.
        Err(fault) => fault.cause != Cause::Transient,
    }
}

/// Whether the ETag says more than the time and size do. A weak one promises the same meaning but not the same bytes,
/// and nginx makes its own from the time in whole seconds and the size.
fn has_strong_etag(version: &Version) -> bool {
    let of_nginx = version.mtime.zip(version.size).map(|(mtime, size)| format!("\"{:x}-{size:x}\"", mtime.as_second()));
    version.etag.as_ref().is_some_and(|etag| !etag.starts_with("W/")) && version.etag != of_nginx
}

fn text(response: &Response, name: header::HeaderName) -> Option<String> {
    response.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

fn date(response: &Response, name: header::HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(&text(response, name)?).ok()
}

/// The first byte of a partial response, and the size of the whole if it is stated.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let value = text(response, header::CONTENT_RANGE)?;
    let (range, size) = value.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.trim().parse().ok()?, size.trim().parse().ok()))
}

fn version_of(response: &Response) -> Version {
    let size = match response.status() {
        StatusCode::PARTIAL_CONTENT => content_range(response).and_then(|(_, size)| size),
        _ => text(response, header::CONTENT_LENGTH).and_then(|length| length.parse().ok()),
    };
    let mtime = date(response, header::LAST_MODIFIED).and_then(|time| time.try_into().ok());
    Version { size, mtime, whole_seconds: true, etag: text(response, header::ETAG), stamp: None }
}

fn successful(response: Response) -> Result<Response> {
    let status = response.status();
    let (cause, what) = match status.as_u16() {
        200 | 203 | 206 => return Ok(response),
        401 | 403 | 407 => (Cause::Refused, "the server refused access"),
        404 | 410 => (Cause::Missing, "the source does not exist"),
        408 | 425 | 429 | 500 | 502..=599 => (Cause::Transient, "the server failed"),
        _ => (Cause::Other, "the server did not send the file"),
    };
    let fault = Load::of(&response).mark(cause.fault(format!("{what} (HTTP {status})")));
    Err(if status == 401 { fault.hint("Put the login in `~/.netrc`, or in the URL") } else { fault })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_store_that_replaces_objects_whole_is_atomic() {
        let is_store = |name: &'static str, value: &'static str| {
            is_from_object_store(
                &[(header::HeaderName::from_static(name), header::HeaderValue::from_static(value))]
                    .into_iter()
                    .collect(),
            )
        };
        assert!(
            is_store("x-amz-request-id", "1")
                && is_store("x-goog-generation", "1")
                && is_store("x-ms-blob-type", "BlockBlob")
        );
        assert!(
            !is_store("x-ms-blob-type", "PageBlob") && !is_store("server", "nginx") && !is_store("x-amz-cf-id", "1")
        );
    }
}
