//! Carries `object_store`'s requests to a bucket.
//!
//! The library's own transport drops the headers of an error, which name a bucket's region, and asks a cloud's
//! metadata service when it has no credentials. So it is given neither an address nor credentials, and this transport
//! addresses, signs and judges each request.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body_util::BodyExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsAuthorizer, AwsCredential};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, StaticCredentialProvider};
use reqwest::Response;
use url::Url;

use super::bucket::Bucket;
use super::credentials::Login;
use super::options::Options;
use super::rejection::{Rejection, library_fault};
use crate::error::{Cause, Fault, Result};
use crate::source::http::{Route, transport_fault};
use crate::source::uploading::note_activity;

/// A body is handed over in pieces of this size, each of which shows that the store is taking it.
const PIECE_BYTES: usize = 64 << 10;

/// One endpoint for the whole of an operation, even if the settings change meanwhile.
#[derive(Clone)]
pub struct Connection {
    bucket: Arc<Bucket>,
    options: Arc<Options>,
    unsigned: bool,
    replaces: bool,
}

#[derive(Clone)]
struct Request {
    method: Method,
    /// The encoded path and query, from the bucket's root.
    target: String,
    headers: HeaderMap,
    body: Bytes,
}

impl Request {
    /// It makes an object appear: the PUT of a whole one, or the end of a multipart upload.
    fn completes_an_object(&self) -> bool {
        self.method == if self.target.contains("uploadId=") { Method::POST } else { Method::PUT }
    }

    /// It decides how an object is stored: the PUT of a whole one, or the start of a multipart upload.
    fn begins_an_object(&self) -> bool {
        matches!(self.method, Method::PUT | Method::POST) && !self.target.contains("uploadId=")
    }
}

impl Connection {
    pub fn new(bucket: Arc<Bucket>, options: Arc<Options>) -> Self {
        Self { bucket, options, unsigned: false, replaces: true }
    }

    /// The same bucket, as anyone sees it.
    pub fn without_credentials(&self) -> Self {
        Self { unsigned: true, ..self.clone() }
    }

    /// The same bucket, where a write fails if its key is taken.
    pub fn without_replacing(&self) -> Self {
        Self { replaces: false, ..self.clone() }
    }

    pub fn signs(&self) -> bool {
        !matches!(self.login(), Login::Unsigned(_))
    }

    pub fn location(&self) -> String {
        self.options.endpoint.location()
    }

    pub fn store(&self) -> Result<AmazonS3> {
        let nobody = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
        AmazonS3Builder::new()
            .with_bucket_name(&self.bucket.name)
            .with_endpoint("https://bucket.invalid")
            .with_virtual_hosted_style_request(true)
            .with_credentials(Arc::new(StaticCredentialProvider::new(nobody)))
            .with_skip_signature(true)
            .with_retry(super::no_retries())
            .with_http_connector(self.clone())
            .build()
            .map_err(library_fault)
    }

    /// Sends a GET to the bucket itself.
    pub async fn query(&self, query: &str) -> Result<Response> {
        let target = format!("/?{query}");
        self.send(Request { method: Method::GET, target, headers: HeaderMap::new(), body: Bytes::new() }).await
    }

    fn login(&self) -> Login {
        if self.unsigned { Login::Unsigned("it is not public".to_owned()) } else { self.options.login.clone() }
    }

    /// Tries again once in the region that the store names, and once with credentials that were renewed on disk.
    async fn send(&self, mut request: Request) -> Result<Response> {
        if !self.replaces && request.completes_an_object() {
            request.headers.insert(header::IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        if request.begins_an_object() {
            request.headers.extend(self.options.encryption.headers()?);
        }
        let (mut login, mut region) = (self.login(), self.bucket.region(&self.options));
        let (mut may_move, mut may_renew) = (true, !self.unsigned);
        loop {
            let response = self.send_once(&request, &login, &region).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            // Some stores have no conditional writes, and say so.
            if response.status() == StatusCode::NOT_IMPLEMENTED
                && request.headers.remove(header::IF_NONE_MATCH).is_some()
            {
                continue;
            }
            let rejection = self.explain(response, &request, &login, &region).await?;
            let moved = rejection.status.is_redirection() || rejection.status == StatusCode::BAD_REQUEST;
            if let Some(actual) = rejection.region.as_ref().filter(|actual| moved && may_move && **actual != region) {
                self.bucket.learn_region(&self.options, actual);
                (region, may_move) = (actual.clone(), false);
                continue;
            }
            let fault = rejection.fault(&login);
            if fault.cause != Cause::Refused || !std::mem::take(&mut may_renew) {
                return Err(fault);
            }
            let current = self.bucket.current_options().await?;
            if current.login == login || current.endpoint.location() != self.location() {
                return Err(fault);
            }
            login = current.login.clone();
        }
    }

    /// The answer to HEAD has no body, so the error's code takes a one-byte GET.
    async fn explain(&self, response: Response, request: &Request, login: &Login, region: &str) -> Result<Rejection> {
        let rejection = Rejection::read(response).await;
        let unclear = match rejection.status.as_u16() {
            301 | 400 => rejection.region.as_ref().is_none_or(|named| named == region),
            401 | 403 => !matches!(login, Login::Unsigned(_)),
            _ => false,
        };
        if request.method != Method::HEAD || !unclear {
            return Ok(rejection);
        }
        let mut get = Request { method: Method::GET, ..request.clone() };
        get.headers.insert(header::RANGE, HeaderValue::from_static("bytes=0-0"));
        let response = self.send_once(&get, login, region).await?;
        Ok(if response.status() == rejection.status { Rejection::read(response).await } else { rejection })
    }

    async fn send_once(&self, request: &Request, login: &Login, region: &str) -> Result<Response> {
        let address = self.options.endpoint.bucket_url(&self.bucket.name, region) + &request.target;
        let url = Url::parse(&address).map_err(Fault::other)?;
        let mut signed = HttpRequest::new(request.body.clone().into());
        *signed.method_mut() = request.method.clone();
        *signed.uri_mut() = url.as_str().parse().map_err(Fault::other)?;
        *signed.headers_mut() = request.headers.clone();
        if let Some(credential) = login.credential().await? {
            AwsAuthorizer::new(&credential, "s3", region).try_authorize(&mut signed, None).map_err(library_fault)?;
        }
        let client = self.bucket.clients.for_url(&url, Route::Usual, self.options.ca_bundle.as_deref())?;
        let builder = client.request(request.method.clone(), url);
        let mut headers = signed.into_parts().0.headers;
        let builder = if request.method.is_safe() {
            builder
        } else {
            headers.insert(header::CONTENT_LENGTH, request.body.len().into());
            builder.body(in_pieces(request.body.clone()))
        };
        self.bucket.clients.send(builder.headers(headers)).await.inspect(|_| note_activity()).map_err(|fault| {
            let fault = fault.during(format!("the endpoint `{}`", self.location()));
            // Only a certificate's fault has a hint.
            if fault.hint.is_some() { fault.hint("Name the server's CA in `AWS_CA_BUNDLE`") } else { fault }
        })
    }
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
        let response = self.send(Request { method: parts.method, target, headers: parts.headers, body }).await;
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
