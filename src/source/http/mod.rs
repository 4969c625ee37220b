//! `http:` and `https:`.
//!
//! No conditional headers are sent: servers may ignore them, so the validators of each response are compared instead.
//! `survey` says what follows if they differ.

mod batch;
mod clients;
mod guard;
mod login;
mod overload;
mod sign_in;
mod survey;
mod way;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder, Response, StatusCode, header};
use url::{Origin, Url};

pub use self::batch::as_batch;
pub use self::clients::{Clients, OriginId, Route, transport_fault};
pub(super) use self::login::challenge;
pub use self::overload::Load;
use self::survey::{Wanted, compare};
use self::way::Way;
pub(super) use self::way::{MAX_REDIRECTS, is_loopback, redirect_target, too_many_redirects};
use super::{Body, Probe, Settings, Source, is_doubt, unproven};
use crate::error::{Cause, Fault, Outlook, Result};
use crate::resource::{Doubt, Pin, Version, Visibility};

/// A whole-second time younger than this could hide a second write.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
/// A bare connection only spares a request, so it is not waited for long.
const REACH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Http {
    url: Url,
    clients: Arc<Clients>,
    settings: Arc<Settings>,
    /// Where the versions that were last asked for have been found.
    ways: Mutex<Vec<(Version, Way)>>,
    /// The origin on the way that has taken the login as a bearer token.
    wants_token: Mutex<Option<Origin>>,
    refuses_head: AtomicBool,
    needs_netrc: AtomicBool,
    /// The server has at some time answered 401.
    has_challenged: AtomicBool,
    /// A redirect has at some time led to another scheme, host or port.
    has_left_origin: AtomicBool,
    /// A pinned version has at some time answered after another.
    has_replicas: AtomicBool,
}

/// What one request asks for, at each URL on its way.
#[derive(Clone, Default)]
struct Ask<'a> {
    method: Method,
    range: Option<&'a Range<u64>>,
    /// Its purpose is to learn the version, so no cache may answer.
    check: bool,
    /// It goes straight to where this version was last found.
    way_to: Option<&'a Version>,
    /// Its connection is not used again, so that the next request may reach another replica.
    closes: bool,
}

impl<'a> Ask<'a> {
    fn by_way_to(version: &'a Version) -> Self {
        Self { way_to: Some(version), ..Self::default() }
    }

    fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        let request = for_bytes(request, self.range);
        let request = if self.closes { request.header(header::CONNECTION, "close") } else { request };
        // A caching proxy must ask the origin.
        if self.check { request.header(header::CACHE_CONTROL, "max-age=0") } else { request }
    }
}

impl Http {
    pub fn new(url: Url, clients: Arc<Clients>, settings: Arc<Settings>) -> Self {
        Self {
            url,
            clients,
            settings,
            ways: Mutex::default(),
            wants_token: Mutex::default(),
            refuses_head: false.into(),
            needs_netrc: false.into(),
            has_challenged: false.into(),
            has_left_origin: false.into(),
            has_replicas: false.into(),
        }
    }

    /// The range that is asked for, or the whole file from a server that cannot send that range.
    async fn get(&self, ask: Ask<'_>) -> Result<Response> {
        let response = self.request(&ask).await?;
        if ask.range.is_none_or(|range| !fails_at_range(&response, range)) {
            return delivered(response);
        }
        drop(response);
        delivered(self.request(&Ask { range: None, ..ask }).await?)
    }

    /// The headers of the resource, from HEAD or, where that is refused as on a presigned URL, a one-byte GET.
    async fn headers(&self, ask: Ask<'_>) -> Result<Response> {
        let ask = Ask { check: true, ..ask };
        if !self.refuses_head.load(Ordering::Relaxed) {
            // A server that compresses may state the length of the body that HEAD does not have.
            let complete = |response: &Response| {
                response.status().is_success()
                    && version_of(response).size.is_some_and(|size| size > 0)
                    && !is_encoded(response)
                    && !sign_in::is_suspect(&self.url, response)
            };
            match self.request(&Ask { method: Method::HEAD, ..ask.clone() }).await {
                Ok(response) if complete(&response) || is_unavailable(&response) => return delivered(response),
                // Some servers hang up on a HEAD, and single sign-on may lead it astray or in circles.
                Err(fault) if fault.outlook == Outlook::Unreachable => return Err(fault),
                _ => {}
            }
        }
        let mut response = self.get(Ask { range: Some(&(0..1)), ..ask.clone() }).await?;
        // One byte does not show whether a page is for signing in.
        if is_partial(&response) && sign_in::is_suspect(&self.url, &response) {
            drop(response);
            response = self.get(ask).await?;
        }
        self.refuses_head.store(true, Ordering::Relaxed);
        Ok(response)
    }

    /// Fails unless `response` has as many bytes as `version`, whatever its validators.
    async fn check_length(&self, version: &Version, response: Response) -> Result<Response> {
        let actual = version_of(&response);
        // Without a length, the bytes may have been compressed on the way.
        if version.size.is_none() || actual.size.map_or(!is_encoded(&response), |size| Some(size) == version.size) {
            return Ok(response);
        }
        drop(response);
        Err(self.wrong_length(version, &actual).await)
    }

    /// Why GET has sent the `actual` version, whose length is not that of `version`.
    async fn wrong_length(&self, version: &Version, actual: &Version) -> Fault {
        if (Version { size: None, ..version.clone() }).check_same(actual).is_err()
            && let Err(change) = version.check_same(actual)
        {
            return change;
        }
        match self.confirm(version).await {
            Err(fault) if !is_doubt(&fault) => return fault,
            // Nothing else shows a change, so it is HEAD that was wrong.
            _ => self.refuses_head.store(true, Ordering::Relaxed),
        }
        Fault::other("the server sends the file with another length or encoding than it had announced")
            .hint("Declare the resource again")
    }

    /// Which validators of a probe's `response` may be noise.
    ///
    /// A strong ETag beside the present time is asked for once more. Later, nothing could tell a made-up one from that
    /// of a fresh file which has since been replaced, and is being written again and again.
    async fn doubt(&self, response: Response) -> Result<Doubt> {
        let (version, is_stored) = (version_of(&response), is_from_object_store(response.headers()));
        if !is_recent(&response) {
            return Ok(Doubt::None);
        }
        drop(response);
        let is_steady = has_strong_etag(&version)
            && (is_stored || version_of(&self.headers(Ask::by_way_to(&version)).await?).etag == version.etag);
        Ok(if is_steady { Doubt::Time } else { Doubt::All })
    }

    async fn probe_from(&self, response: Response) -> Result<Probe> {
        let version = version_of(&response);
        self.remember_way(&version, &response);
        let private_because = if !self.url.username().is_empty() || self.url.password().is_some() {
            Some("its URL has user info")
        } else if self.url.query().is_some() {
            Some("its URL has a query")
        } else {
            self.needs_netrc.load(Ordering::Relaxed).then_some("the server asks for credentials")
        };
        let mut probe = Probe {
            // A login in netrc is tried on any page, and may get another.
            is_same_for_all: private_because.is_none()
                && !self.has_left_origin.load(Ordering::Relaxed)
                && !sign_in::is_page(&response),
            validated: has_strong_etag(&version) || is_settled(&response),
            ranges: is_partial(&response)
                || text(&response, header::ACCEPT_RANGES).is_some_and(|unit| unit.eq_ignore_ascii_case("bytes")),
            version,
            listing: None,
            private_because: private_because.map(str::to_owned),
        };
        probe.version.doubt = self.doubt(response).await?;
        probe.validated &= probe.version.doubt != Doubt::All;
        Ok(probe)
    }
}

#[async_trait]
impl Source for Http {
    async fn probe(&self) -> Result<Probe> {
        self.probe_from(self.headers(Ask::default()).await?).await
    }

    async fn probe_pinned(&self, _visibility: Option<Visibility>, pin: &Pin) -> Result<Probe> {
        let probe = self.probe().await?;
        let is_other_size = probe.version.check_pin(&Pin { size: pin.size, ..Pin::default() }).is_err();
        if pin.sha256.is_some() || is_other_size || probe.version.check_pin(pin).is_ok() {
            return Ok(probe);
        }
        let mtime = pin.mtime_ms.and_then(|time| jiff::Timestamp::from_second(time.div_euclid(1000)).ok());
        let doubt = if probe.version.doubt == Doubt::All { Doubt::All } else { Doubt::None };
        let pinned = Version { size: pin.size, mtime, etag: pin.etag.clone(), doubt, ..probe.version.clone() };
        match self.find(&pinned, Wanted::Proof).await {
            Ok((response, _)) => self.probe_from(response).await,
            Err(fault) if is_doubt(&fault) => {
                Err(fault.hint("Pin it by its digest, with `sidefs manifest --checksum`"))
            }
            // The caller compares the pin, and names it in its message.
            Err(fault) if fault.cause == Cause::Changed => Ok(probe),
            Err(fault) => Err(fault),
        }
    }

    async fn reach(&self) -> Result<()> {
        tokio::time::timeout(REACH_TIMEOUT, self.clients.connect(&self.url)).await.map_err(Fault::other)??;
        Ok(())
    }

    async fn read(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let (response, is_contested) = self.find(version, Wanted::Bytes(range.as_ref())).await?;
        let response = self.check_length(version, response).await?;
        let is_atomic = has_strong_etag(version) && is_atomic(&response);
        Ok(Body { is_contested, ..body(response, range.as_ref(), is_atomic)? })
    }

    async fn read_any_replica(&self, version: &Version, range: Option<Range<u64>>) -> Result<Body> {
        let response = self.get(Ask { range: range.as_ref(), ..Ask::by_way_to(version) }).await?;
        let response = self.check_length(version, response).await?;
        if compare(version, &response, Wanted::Bytes(None)).is_ok() {
            self.remember_way(version, &response);
        }
        let is_atomic = is_atomic(&response);
        body(response, range.as_ref(), is_atomic)
    }

    async fn confirm(&self, version: &Version) -> Result<()> {
        let (_, has_seen_others) = self.find(version, Wanted::Proof).await?;
        // Replicas may share validators. The one that sent the bytes may have been overwritten, and its twin not yet.
        if has_seen_others { Err(unproven()) } else { Ok(()) }
    }
}

/// Whether the body cannot be of another version than the headers name.
fn is_atomic(response: &Response) -> bool {
    has_strong_etag(&version_of(response)) && is_from_object_store(response.headers())
}

/// Asks for `range` of the bytes as they are stored, or for all of them.
pub(super) fn for_bytes(request: RequestBuilder, range: Option<&Range<u64>>) -> RequestBuilder {
    let request = request.header(header::ACCEPT_ENCODING, "identity");
    match range {
        Some(range) => request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1)),
        None => request,
    }
}

/// The bytes of a successful answer to a request for `range`.
pub(super) fn body(response: Response, range: Option<&Range<u64>>, is_atomic: bool) -> Result<Body> {
    let Some(start) = first_byte(&response).filter(|start| *start <= range.map_or(0, |range| range.start)) else {
        return Err(Fault::other("the server sent a different range than was asked for"));
    };
    let whole = !is_partial(&response);
    let chunks = response.bytes_stream().map_err(transport_fault).boxed();
    Ok(Body { start, whole, is_atomic, is_contested: false, chunks })
}

/// Whether the server rejects the range or sends another, so that a request without one may fare better. An empty file
/// has no first byte, and some servers take none of the ranges that they advertise.
fn fails_at_range(response: &Response, range: &Range<u64>) -> bool {
    matches!(response.status().as_u16(), 400 | 405 | 406 | 416 | 501)
        || response.status().is_success() && first_byte(response).is_none_or(|start| start > range.start)
}

fn first_byte(response: &Response) -> Option<u64> {
    if is_partial(response) { content_range(response).map(|(start, _)| start) } else { Some(0) }
}

/// Some proxies and scripts send a range with the status 200. Others leave its header on the whole file.
fn is_partial(response: &Response) -> bool {
    let is_less =
        |(_, size): (u64, Option<u64>)| stated_length(response).zip(size).is_some_and(|(sent, all)| sent < all);
    response.status() == StatusCode::PARTIAL_CONTENT || content_range(response).is_some_and(is_less)
}

fn stated_length(response: &Response) -> Option<u64> {
    text(response, header::CONTENT_LENGTH)?.parse().ok()
}

fn is_encoded(response: &Response) -> bool {
    let is_compression = |name: &str| ["gzip", "x-gzip", "br", "zstd", "deflate"].contains(&name.trim());
    text(response, header::CONTENT_ENCODING).is_some_and(|names| names.to_lowercase().split(',').any(is_compression))
}

/// Whether the answer states a time that a further write would change.
fn is_settled(response: &Response) -> bool {
    let now = date(response, header::DATE).unwrap_or_else(SystemTime::now);
    date(response, header::LAST_MODIFIED)
        .is_some_and(|modified| now.duration_since(modified).is_ok_and(|age| age >= SETTLED_AFTER))
}

/// Whether the answer states about the present as the file's time.
fn is_recent(response: &Response) -> bool {
    let now = date(response, header::DATE).unwrap_or_else(SystemTime::now);
    date(response, header::LAST_MODIFIED)
        .is_some_and(|modified| now.duration_since(modified).unwrap_or_else(|ahead| ahead.duration()) < SETTLED_AFTER)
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
    // Some servers leave out the unit, or write it as in a request.
    let (range, size) = value.trim_start_matches("bytes").trim_start_matches([' ', '=']).split_once('/')?;
    Some((range.split_once('-')?.0.trim().parse().ok()?, size.trim().parse().ok()))
}

pub(super) fn version_of(response: &Response) -> Version {
    let size =
        if is_partial(response) { content_range(response).and_then(|(_, size)| size) } else { stated_length(response) };
    let mtime = date(response, header::LAST_MODIFIED).and_then(|time| time.try_into().ok());
    Version { size, mtime, whole_seconds: true, etag: text(response, header::ETAG), ..Version::default() }
}

/// As [`successful`], and a refusal names the login that was tried.
fn delivered(response: Response) -> Result<Response> {
    let login = matches!(response.status().as_u16(), 401 | 403).then(|| Way::login_of(&response));
    successful(response).map_err(|fault| match login {
        Some(login) => Fault { message: format!("{fault}, when asked with {login}"), ..fault },
        None => fault,
    })
}

pub(super) fn successful(response: Response) -> Result<Response> {
    let status = response.status();
    let (cause, what) = match status.as_u16() {
        200 | 203 | 206 => return Ok(response),
        202 => (Cause::Transient, "the server is still preparing the file"),
        403 if Load::of(&response) != Load::Unknown => (Cause::Transient, "the server's rate limit is used up"),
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
