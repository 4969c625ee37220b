//! Carries `object_store`'s requests to a bucket.
//!
//! The library's own transport drops the headers of an error, which name a bucket's region, and asks a cloud's
//! metadata service when it has no credentials. So it is given neither an address nor credentials. This transport has
//! the [`Service`] address and sign each request, and judges the answer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, GetOptions, GetResult};
use reqwest::Response;
use url::Url;

use super::bucket::Bucket;
use super::login::Signer;
use super::rejection::{Rejection, library_fault};
use super::{Service, Store, object_path};
use crate::error::{Cause, Fault, Result};
use crate::source::http::{Route, transport_fault};
use crate::source::uploading::note_activity;

/// A body is handed over in pieces of this size, each of which shows that the store is taking it.
const PIECE_BYTES: usize = 64 << 10;

/// One endpoint for the whole of an operation, even if the settings change meanwhile.
#[derive(Clone)]
pub struct Connection {
    bucket: Arc<Bucket>,
    service: Arc<dyn Service>,
    unsigned: bool,
    replaces: bool,
    was_readable: bool,
    has_signed: Arc<AtomicBool>,
}

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    /// The encoded path and query, which the [`Service`] puts after its address.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// If it makes an object appear, that may replace another.
    pub replaces: bool,
}

impl Request {
    pub fn new(method: Method, target: String) -> Self {
        Self { method, target, headers: HeaderMap::new(), body: Bytes::new(), replaces: true }
    }

    /// The request as it is sent to `address`, before it is signed.
    pub fn to(&self, address: &str) -> Result<HttpRequest> {
        let url = Url::parse(&format!("{address}{}", self.target)).map_err(Fault::other)?;
        let mut request = HttpRequest::new(self.body.clone().into());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = url.as_str().parse().map_err(Fault::other)?;
        *request.headers_mut() = self.headers.clone();
        if !self.method.is_safe() {
            request.headers_mut().insert(header::CONTENT_LENGTH, self.body.len().into());
        }
        Ok(request)
    }
}

impl Connection {
    pub(super) fn new(bucket: Arc<Bucket>, service: Arc<dyn Service>) -> Self {
        Self { bucket, service, unsigned: false, replaces: true, was_readable: false, has_signed: Arc::default() }
    }

    /// The same bucket, as anyone sees it.
    pub fn without_credentials(&self) -> Self {
        Self { unsigned: true, ..self.clone() }
    }

    /// The same bucket, where a write fails if its key is taken.
    pub fn without_replacing(&self) -> Self {
        Self { replaces: false, ..self.clone() }
    }

    /// The same bucket, for a resource that has been read from it before.
    pub(super) fn for_known_resource(self) -> Self {
        Self { was_readable: true, ..self }
    }

    /// Whether the next read is expected to be signed. A refusal may yet bring credentials to light.
    pub async fn signs(&self) -> bool {
        matches!(self.signer(&Method::GET).await, Signer::Signed(..))
    }

    /// Whether any answer so far took credentials.
    pub fn has_signed(&self) -> bool {
        self.has_signed.load(Ordering::Relaxed)
    }

    pub fn replaces(&self) -> bool {
        self.replaces
    }

    pub fn bucket_name(&self) -> &str {
        &self.bucket.name
    }

    pub fn service(&self) -> &dyn Service {
        &*self.service
    }

    pub fn location(&self) -> String {
        self.service.location()
    }

    pub fn store(&self) -> Result<Box<dyn Store>> {
        self.service.store(self.clone()).map_err(library_fault)
    }

    pub async fn get(&self, key: &str, options: GetOptions) -> Result<GetResult> {
        let answer = self.store()?.get_opts(&object_path(key)?, options).await.map_err(library_fault)?;
        self.service.check_plain(&answer.attributes).map(|()| answer)
    }

    async fn signer(&self, method: &Method) -> Signer {
        match self.unsigned {
            true => Signer::Unsigned(Cause::Refused.fault("it is not public")),
            false if method.is_safe() => self.service.login().signer_for_reading().await,
            false => self.service.login().signer(None).await,
        }
    }

    /// Tries again once in the region that the store names, and once with renewed credentials.
    pub async fn send(&self, mut request: Request) -> Result<Response> {
        request.replaces = self.replaces;
        let (mut signer, mut region) = (self.signer(&request.method).await, self.bucket.region(self.service()));
        let (mut may_move, mut may_renew) = (true, !self.unsigned);
        loop {
            let response = self.send_once(&request, &signer, &region).await?;
            if response.status().is_success() {
                self.has_signed.fetch_or(matches!(signer, Signer::Signed(..)), Ordering::Relaxed);
                if !is_decompressed(&request, &response) {
                    return Ok(response);
                }
                request.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
                continue;
            }
            // Some stores have no conditional writes, and say so.
            if response.status() == StatusCode::NOT_IMPLEMENTED && !std::mem::replace(&mut request.replaces, true) {
                continue;
            }
            let rejection = self.explain(response, &request, &signer, &region).await?;
            let moved = rejection.status.is_redirection() || rejection.status == StatusCode::BAD_REQUEST;
            if let Some(actual) = rejection.region.as_ref().filter(|actual| moved && may_move && **actual != region) {
                self.bucket.learn_region(self.service(), actual);
                (region, may_move) = (actual.clone(), false);
                continue;
            }
            // A store that is open to strangers may know nothing of the machine's role, or give it no rights.
            let is_unasked_for = matches!(signer, Signer::Signed(..)) && self.service.login().is_the_machines();
            let mut loss = None;
            if is_unasked_for && rejection.is_refusal() && request.method.is_safe() {
                let stranger = self.without_credentials();
                match Box::pin(stranger.send(request.clone())).await {
                    // A store may also hide an object from strangers in this way. So this counts only for one that
                    // was readable, and the role is renewed first.
                    Err(fault) if self.was_readable && matches!(fault.cause, Cause::Missing | Cause::Changed) => {
                        loss = Some(fault.during(format!("{}, and without them", rejection.fault(&signer))));
                    }
                    Err(fault) if !fault.may_be_retried() => {}
                    result => return result,
                }
            }
            let fault = loss.unwrap_or_else(|| rejection.fault(&signer));
            // This is how stores turn down an unsigned read that needs a key of the KMS, or someone to pay for it.
            let may_need_role = signer == Signer::Pending && rejection.status == StatusCode::BAD_REQUEST;
            if !(rejection.is_refusal() || may_need_role) || !std::mem::take(&mut may_renew) {
                return Err(fault);
            }
            let current = self.bucket.current_service().await?;
            let should_have_role = self.was_readable || self.bucket.context.settings.policy.expects_role;
            let renewed = current.login().successor(&signer, should_have_role).await;
            if matches!((&signer, &renewed), (Signer::Pending | Signer::Unsigned(_), Signer::Unsigned(_))) {
                return Err(rejection.fault(&renewed));
            }
            if renewed == signer || current.location() != self.location() {
                return Err(fault);
            }
            signer = renewed;
        }
    }

    /// The answer to HEAD has no body, so the error's code takes a one-byte GET.
    async fn explain(&self, response: Response, request: &Request, signer: &Signer, region: &str) -> Result<Rejection> {
        let rejection = Rejection::read(response).await;
        let unclear = match rejection.status.as_u16() {
            301 | 400 => rejection.region.as_ref().is_none_or(|named| named == region),
            401 | 403 => matches!(signer, Signer::Signed(..)),
            _ => false,
        };
        if request.method != Method::HEAD || rejection.code.is_some() || !unclear {
            return Ok(rejection);
        }
        let mut get = Request { method: Method::GET, ..request.clone() };
        get.headers.insert(header::RANGE, HeaderValue::from_static("bytes=0-0"));
        let response = self.send_once(&get, signer, region).await?;
        Ok(if response.status() == rejection.status { Rejection::read(response).await } else { rejection })
    }

    async fn send_once(&self, request: &Request, signer: &Signer, region: &str) -> Result<Response> {
        let secret = if let Signer::Signed(secret, _) = signer { Some(&**secret) } else { None };
        let mut bare = request.clone();
        // Servers in front of a store rewrite this header, so a signature must not cover it.
        let encoding = bare.headers.remove(header::ACCEPT_ENCODING);
        let mut prepared = self.service.prepare(&bare, secret, region)?.into_parts().0;
        prepared.headers.extend(encoding.map(|encoding| (header::ACCEPT_ENCODING, encoding)));
        let (url, context) = (Url::parse(&prepared.uri.to_string()).map_err(Fault::other)?, &self.bucket.context);
        let client = context.clients.for_url(&url, Route::Usual, self.service.ca_bundle())?;
        let builder = client.request(request.method.clone(), url).headers(prepared.headers);
        let builder = if request.method.is_safe() { builder } else { builder.body(in_pieces(request.body.clone())) };
        let response = context.clients.send(builder).await.inspect(|_| note_activity());
        response.map_err(|fault| self.service.advise(fault.during(format!("the endpoint `{}`", self.location()))))
    }
}

/// Some stores unpack an object that was stored with `Content-Encoding: gzip`, unless the request accepts that. They
/// then ignore ranges, and state no length or another one than a listing does.
fn is_decompressed(request: &Request, response: &Response) -> bool {
    let headers = response.headers();
    let is_stored_packed = headers.get("x-goog-stored-content-encoding").is_some_and(|encoding| encoding == "gzip");
    request.method.is_safe()
        && !request.headers.contains_key(header::ACCEPT_ENCODING)
        && headers.contains_key(header::ETAG)
        && !headers.contains_key(header::CONTENT_ENCODING)
        && (is_stored_packed || !headers.contains_key(header::CONTENT_LENGTH))
}

fn in_pieces(bytes: Bytes) -> reqwest::Body {
    if bytes.len() <= PIECE_BYTES {
        return bytes.into();
    }
    let pieces = (0..bytes.len()).step_by(PIECE_BYTES).map(move |start| {
        note_activity();
        Ok::<_, Fault>(bytes.slice(start..bytes.len().min(start + PIECE_BYTES)))
    });
    reqwest::Body::wrap_stream(futures_util::stream::iter(pieces))
}

#[async_trait]
impl HttpService for Connection {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wrap = |fault: Fault| HttpError::new(HttpErrorKind::Unknown, fault);
        let (parts, body) = request.into_parts();
        let target = parts.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        let body = body.collect().await?.to_bytes();
        let response = self.send(Request { headers: parts.headers, body, ..Request::new(parts.method, target) }).await;
        let response = http::Response::from(response.map_err(wrap)?);
        // S3 sends spaces for as long as it takes to join the parts of an upload.
        let response = response.map(|body| {
            body.map_frame(|frame| {
                note_activity();
                frame
            })
        });
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(move |error| wrap(transport_fault(error))))))
    }
}

impl HttpConnector for Connection {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Connection").field("bucket", &self.bucket.name).finish_non_exhaustive()
    }
}
