//! What a store's error means.

use std::error::Error;
use std::time::Duration;

use futures_util::StreamExt;
use reqwest::{Response, StatusCode};

use super::login::Signer;
use crate::error::{Cause, Fault};
use crate::source::already_exists;
use crate::source::http::Load;

const MAX_BODY_BYTES: usize = 64 << 10;
const EXPIRED: [&str; 3] = ["ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"];

/// Only the code is kept of the body: the rest may quote the request's token.
pub struct Rejection {
    pub status: StatusCode,
    pub code: Option<String>,
    /// Where the store says that the bucket is.
    pub region: Option<String>,
    load: Load,
}

impl Rejection {
    pub async fn read(response: Response) -> Self {
        let (status, load) = (response.status(), Load::of(&response));
        let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        let (region, code) = (header("x-amz-bucket-region"), header("x-amzn-errortype").or(header("x-ms-error-code")));
        let (mut chunks, mut body) = (response.bytes_stream(), Vec::new());
        while body.len() < MAX_BODY_BYTES
            && let Some(Ok(chunk)) = chunks.next().await
        {
            body.extend_from_slice(&chunk);
        }
        let body = String::from_utf8_lossy(&body);
        let document = roxmltree::Document::parse(body.trim_start()).ok();
        let field = |tag: &str| {
            Some(document.as_ref()?.descendants().find(|node| node.has_tag_name(tag))?.text()?.trim().to_owned())
        };
        let code = code.and_then(|code| Some(code.split(':').next()?.to_owned())).or_else(|| field("Code"));
        let code = code.or_else(|| code_in_json(&body));
        let code =
            code.filter(|code| code.len() < 64 && code.chars().all(|it| it.is_ascii_alphanumeric() || it == '_'));
        let load = match load {
            Load::Unknown if code.as_deref() == Some("SlowDown") => Load::Overloaded(Duration::ZERO),
            load => load,
        };
        Self { status, code, load, region: region.or_else(|| field("Region")).filter(|region| is_region(region)) }
    }

    /// Whether other credentials might have been accepted.
    pub fn is_refusal(&self) -> bool {
        let code = self.code.as_deref().unwrap_or_default();
        matches!(self.status.as_u16(), 401 | 403) && !matches!(code, "RequestTimeTooSkewed" | "InvalidObjectState")
            || matches!(code, "InvalidToken" | "InvalidTokenId")
            // Azure hides a private container from those who do not sign.
            || matches!(code, "PublicAccessNotPermitted" | "ResourceNotFound")
            || EXPIRED.contains(&code)
    }

    fn described(&self, cause: Cause, what: &str) -> Fault {
        let code = self.code.as_ref().map(|code| format!(", {code}")).unwrap_or_default();
        cause.fault(format!("{what} (HTTP {}{code})", self.status.as_u16()))
    }

    /// For the answer of a service that issues credentials.
    pub fn fault_of_issuer(&self) -> Fault {
        let is_passing = matches!(self.status.as_u16(), 408 | 429 | 500..)
            || matches!(self.code.as_deref(), Some("Throttling" | "IDPCommunicationError"));
        match is_passing {
            true => self.described(Cause::Transient, "it failed").for_now(),
            false => self.described(Cause::Refused, "it refused"),
        }
    }

    pub fn fault(&self, signer: &Signer) -> Fault {
        let (code, fault) = (self.code.as_deref().unwrap_or_default(), |cause, what: &str| self.described(cause, what));
        match (self.status.as_u16(), code, signer) {
            (.., Signer::Unsigned(reason)) if self.is_refusal() => {
                // Credentials that could not be had just now may be there at the next try.
                let cause = if reason.may_be_retried() { Cause::Transient } else { Cause::Refused };
                let refusal = fault(cause, "the store refused an unsigned request");
                Fault { cause, ..reason.clone().during(refusal) }
            }
            (.., Signer::Pending) if self.is_refusal() => {
                fault(Cause::Refused, "the store refused an unsigned request")
            }
            (.., Signer::Signed(_, whose)) if EXPIRED.contains(&code) => {
                fault(Cause::Refused, &format!("{whose} have expired"))
                    .hint("Renew them in the file that they came from, or start a container with new ones")
            }
            (.., Signer::Signed(_, whose)) if self.is_refusal() => {
                fault(Cause::Refused, &format!("the store refused access with {whose}"))
            }
            (_, "RequestTimeTooSkewed", _) => fault(Cause::Refused, "this machine's clock is too far from the store's"),
            (_, "InvalidObjectState" | "BlobArchived", _) => {
                fault(Cause::Other, "the object is archived, and must be restored first")
            }
            (_, "NoSuchVersion", _) => fault(Cause::Missing, "the version does not exist"),
            (_, "NoSuchBucket", _) => fault(Cause::Missing, "the bucket does not exist"),
            (_, "ContainerNotFound", _) => fault(Cause::Missing, "the container does not exist"),
            // Only a write has a condition.
            (412, ..) | (_, "BlobAlreadyExists", _) => already_exists(),
            (
                _,
                "RequestTimeout" | "OperationAborted" | "ConditionalRequestConflict" | "NoSuchUpload" | "SlowDown",
                _,
            )
            | (408 | 429 | 500 | 502..=599, ..) => self.load.mark(fault(Cause::Transient, "the store failed")),
            (404 | 410, ..) => fault(Cause::Missing, "the source does not exist"),
            (416, ..) => fault(Cause::Changed, "the source changed: it is shorter than it was"),
            (300..=399, ..) => fault(Cause::Other, "the store says that the bucket is at another endpoint")
                .hint("Check the endpoint in your settings"),
            _ => fault(Cause::Other, "the store rejected the request"),
        }
    }
}

/// The code of an OAuth error, or of one from Google's JSON APIs.
fn code_in_json(body: &str) -> Option<String> {
    let answer: serde_json::Value = serde_json::from_str(body).ok()?;
    let error = &answer["error"];
    [error, &error["errors"][0]["reason"], &error["status"]].into_iter().find_map(|it| it.as_str()).map(str::to_owned)
}

/// A region becomes part of a host name, so nothing else may pass for one.
pub fn is_region(name: &str) -> bool {
    (1..64).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Recovers the fault that a connection handed to the library. Any other error is about a successful answer.
pub fn library_fault(error: object_store::Error) -> Fault {
    let causes = || std::iter::successors(Some(&error as &(dyn Error + 'static)), |error| (*error).source());
    causes().find_map(|cause| cause.downcast_ref::<Fault>().cloned()).unwrap_or_else(|| {
        // The library takes a directory in one of Azure's hierarchical namespaces for a missing file.
        if matches!(error, object_store::Error::NotFound { .. }) {
            return Cause::Missing.fault("the source does not exist");
        }
        let detail = causes().last().map(ToString::to_string).unwrap_or_default();
        // The end of a multipart upload can fail inside a 200.
        if detail.contains("SlowDown") {
            return Cause::Transient.fault("the store failed").overloaded(Duration::ZERO);
        }
        if detail.contains("InternalError") {
            return Cause::Transient.fault("the store failed");
        }
        if detail.contains("PreconditionFailed") {
            return already_exists();
        }
        Fault::other(format!("the store's answer is not valid: {}", detail.lines().next().unwrap_or_default()))
    })
}
