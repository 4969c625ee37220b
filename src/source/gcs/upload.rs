//! Uploads through the JSON API. The XML API's multipart upload, which `object_store` uses, takes no condition, so it
//! could replace an object.

use http::{HeaderValue, Method, header};
use object_store::path::Path;
use url::Url;

use crate::error::{Cause, Fault, Result};
use crate::resource::encode_name;
use crate::source::objects::upload::{PART_BYTES, turn};
use crate::source::objects::{Connection, Request};
use crate::source::original::Original;

pub async fn send_file(connection: &Connection, bucket: &str, path: &Path, original: Original) -> Result<()> {
    let size = original.version.size;
    if size <= PART_BYTES {
        let (_turn, mut request) = (turn().await, beginning(connection, bucket, path, "media"));
        request.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        return connection.send(Request { body: original.read(0..size).await?, ..request }).await.map(drop);
    }
    let session = open_session(connection, bucket, path).await?;
    let result = send_parts(connection, &session, original).await;
    if result.is_err() {
        cancel(connection, session).await;
    }
    result
}

pub async fn try_writing(connection: &Connection, bucket: &str, path: &Path) -> Result<()> {
    cancel(connection, open_session(connection, bucket, path).await?).await;
    Ok(())
}

fn beginning(connection: &Connection, bucket: &str, path: &Path, kind: &str) -> Request {
    let name = encode_name(path.as_ref().as_bytes());
    let condition = if connection.replaces() { "" } else { "&ifGenerationMatch=0" };
    Request::new(Method::POST, format!("/upload/storage/v1/b/{bucket}/o?uploadType={kind}&name={name}{condition}"))
}

/// Begins a resumable upload, and returns its target. Only the id is taken from the answer, so that no other host gets
/// the user's token.
async fn open_session(connection: &Connection, bucket: &str, path: &Path) -> Result<String> {
    let request = beginning(connection, bucket, path, "resumable");
    let response = connection.send(request.clone()).await.map_err(|fault| match fault.cause {
        Cause::Missing => Cause::Missing.fault("the bucket does not exist"),
        _ => fault,
    })?;
    let location = response.headers().get(header::LOCATION).and_then(|it| Url::parse(it.to_str().ok()?).ok());
    let id = location.and_then(|url| Some(url.query_pairs().find(|(name, _)| name == "upload_id")?.1.into_owned()));
    let id = id.ok_or_else(|| Fault::other("the store's answer is not valid: it names no upload"))?;
    Ok(format!("{}&upload_id={}", request.target, encode_name(id.as_bytes())))
}

/// The parts go one after another, and the last makes the object appear.
async fn send_parts(connection: &Connection, session: &str, original: Original) -> Result<()> {
    let (size, mut start) = (original.version.size, 0);
    loop {
        let (_turn, end) = (turn().await, size.min(start + PART_BYTES));
        let mut request = Request::new(Method::PUT, session.to_owned());
        let range = HeaderValue::try_from(format!("bytes {start}-{}/{size}", end - 1)).map_err(Fault::other)?;
        request.headers.insert(header::CONTENT_RANGE, range);
        // The store then asks for more with a 200 and a header, in place of a 308 that is no redirect.
        request.headers.insert("x-guploader-no-308", HeaderValue::from_static("yes"));
        let response = connection.send(Request { body: original.clone().read(start..end).await?, ..request }).await?;
        if end == size && !response.headers().contains_key("x-http-status-code-override") {
            return Ok(());
        }
        // It may have kept less than it was sent.
        let kept = response.headers().get(header::RANGE).and_then(|it| it.to_str().ok()?.strip_prefix("bytes=0-"));
        let last =
            kept.and_then(|last| last.parse::<u64>().ok()).filter(|last| (start..end.min(size - 1)).contains(last));
        start = 1 + last.ok_or_else(|| Cause::Transient.fault("the store did not keep a part of the upload"))?;
    }
}

/// The store answers with an error even when this works, and forgets a session after a week anyway.
async fn cancel(connection: &Connection, session: String) {
    let _ = connection.send(Request::new(Method::DELETE, session)).await;
}
