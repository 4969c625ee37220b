//! The bodies of WebHDFS's answers.

use futures_util::TryStreamExt;
use reqwest::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Fault, Result};
use crate::source::hadoop::{Blocks, Kind, Page, Status};
use crate::source::http::transport_fault;

/// A page of a listing has a thousand entries by default, of some 300 bytes each.
const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileStatus {
    #[serde(default)]
    path_suffix: String,
    r#type: String,
    length: u64,
    modification_time: i64,
    permission: String,
    file_id: Option<u64>,
    #[serde(default)]
    acl_bit: bool,
    #[serde(default)]
    enc_bit: bool,
}

#[derive(Deserialize)]
pub struct RemoteException {
    pub exception: String,
    pub message: Option<String>,
}

impl From<FileStatus> for Status {
    fn from(status: FileStatus) -> Self {
        Self {
            name: status.path_suffix,
            kind: match &*status.r#type {
                "FILE" => Kind::File,
                "DIRECTORY" => Kind::Directory,
                _ => Kind::Symlink,
            },
            length: status.length,
            mtime_ms: status.modification_time,
            // A mode that cannot be read proves nothing public.
            mode: u32::from_str_radix(&status.permission, 8).unwrap_or_default(),
            file_id: status.file_id.filter(|id| *id != 0),
            has_acl: status.acl_bit,
            encrypted: status.enc_bit,
            blocks: None,
        }
    }
}

pub async fn status(response: Response) -> Result<Status> {
    field::<FileStatus>(&parse(response).await?, "/FileStatus").map(Status::from)
}

pub async fn page(response: Response) -> Result<Page> {
    let body = parse(response).await?;
    let entries: Vec<FileStatus> = field(&body, "/DirectoryListing/partialListing/FileStatuses/FileStatus")?;
    let remaining: u64 = field(&body, "/DirectoryListing/remainingEntries")?;
    Ok(Page { entries: entries.into_iter().map(Status::from).collect(), more: remaining > 0 })
}

/// A listing that is not paged.
pub async fn listing(response: Response) -> Result<Page> {
    let entries: Vec<FileStatus> = field(&parse(response).await?, "/FileStatuses/FileStatus")?;
    Ok(Page { entries: entries.into_iter().map(Status::from).collect(), more: false })
}

pub async fn blocks(response: Response) -> Result<Blocks> {
    let body = parse(response).await?;
    let length = field(&body, "/LocatedBlocks/fileLength")?;
    Ok(Blocks { length, being_written: field(&body, "/LocatedBlocks/isUnderConstruction")? })
}

pub async fn token(response: Response) -> Result<String> {
    field(&parse(response).await?, "/Token/urlString")
}

pub async fn exception(response: Response) -> Option<RemoteException> {
    field(&parse(response).await.ok()?, "/RemoteException").ok()
}

/// Some operations fail with status 200 and `{"boolean": false}`.
pub async fn check_done(response: Response) -> Result<()> {
    if parse(response).await?["boolean"] == false { Err(Fault::other("the server declined")) } else { Ok(()) }
}

/// Null if the body is not JSON.
async fn parse(response: Response) -> Result<Value> {
    let (mut chunks, mut body) = (response.bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await.map_err(transport_fault)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY_BYTES {
            return Err(Fault::other("the server's answer is too long"));
        }
    }
    Ok(serde_json::from_slice(&body).unwrap_or_default())
}

/// The body is never quoted: it may hold a token.
fn field<T: DeserializeOwned>(body: &Value, pointer: &str) -> Result<T> {
    body.pointer(pointer).and_then(|value| T::deserialize(value).ok()).ok_or_else(|| {
        Fault::other(format!("the server's answer has no valid `{pointer}`"))
            .hint("Check that the URI has the name node's HTTP port")
    })
}
