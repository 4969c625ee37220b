//! `webhdfs:` and `swebhdfs:`, Hadoop's REST protocol.

mod json;
mod login;
mod session;
mod umask;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use reqwest::Method;
use url::Url;

use self::session::{Request, Session};
use super::hadoop::{self, Blocks, Chunks, FileSystem, Page, Status};
use super::http::{Clients, transport_fault};
use super::{Settings, Source};
use crate::error::{Cause, Fault, Result};

const MAX_DATANODES_TRIED: usize = 3;

pub type Clusters = hadoop::Clusters<WebHdfs>;

impl Clusters {
    pub fn open(&self, url: &Url, settings: &Arc<Settings>, clients: &Arc<Clients>) -> Result<Arc<dyn Source>> {
        self.open_with(url, settings, |setup| Ok(WebHdfs(Session::new(setup, &settings.policy, clients))))
    }
}

pub struct WebHdfs(Session);

impl WebHdfs {
    /// Whether a read with no end gives more than `length`. It starts at the last byte, since the end is no valid offset.
    async fn goes_on_after(&self, path: &str, length: u64) -> Result<bool> {
        let mut position = length.saturating_sub(1);
        let mut response = self.0.ask(&Request::new(Method::GET, path, "OPEN").with("offset", position)).await?;
        if let Some(target) = self.0.redirect(&response)? {
            response = self.0.follow(Method::GET, &target, None).await?;
        }
        while position <= length
            && let Some(chunk) = response.chunk().await.map_err(transport_fault)?
        {
            position = position.saturating_add(chunk.len() as u64);
        }
        Ok(position > length)
    }
}

#[async_trait]
impl FileSystem for WebHdfs {
    type Opened = String;

    async fn status(&self, path: &str) -> Result<Status> {
        json::status(self.0.ask(&Request::new(Method::GET, path, "GETFILESTATUS")).await?).await
    }

    async fn list(&self, path: &str, after: &str) -> Result<Page> {
        let request = Request::new(Method::GET, path, "LISTSTATUS_BATCH");
        let request = if after.is_empty() { request } else { request.with("startafter", after) };
        match self.0.ask(&request).await {
            // A router lacks this operation, and lists a directory only as a whole.
            Err(fault) if fault.cause == Cause::Other && after.is_empty() => {
                json::listing(self.0.ask(&Request::new(Method::GET, path, "LISTSTATUS")).await?).await
            }
            response => json::page(response?).await,
        }
    }

    async fn check_readable(&self, path: &str) -> Result<()> {
        self.0.ask(&Request::new(Method::GET, path, "CHECKACCESS").with("fsaction", "r--")).await.map(drop)
    }

    async fn blocks(&self, path: &str, length: u64) -> Result<Blocks> {
        let request = Request::new(Method::GET, path, "GET_BLOCK_LOCATIONS").with("offset", 0).with("length", 1);
        let blocks = async { json::blocks(self.0.ask(&request).await?).await };
        match blocks.await {
            // Name nodes and routers have this operation, but not every gateway does.
            Err(fault) if fault.cause == Cause::Other => {
                Ok(Blocks { length, being_written: self.goes_on_after(path, length).await? })
            }
            blocks => blocks,
        }
    }

    async fn open(&self, path: &str) -> Result<String> {
        Ok(path.to_owned())
    }

    async fn read(&self, path: &String, range: Range<u64>) -> Result<Chunks> {
        let (mut failures, mut excluded) = (Vec::new(), Vec::new());
        for _ in 0..MAX_DATANODES_TRIED {
            let request = Request::new(Method::GET, path, "OPEN").with("offset", range.start);
            let mut request = request.with("length", range.end - range.start).with("buffersize", 128 << 10);
            if !excluded.is_empty() {
                request = request.with("excludedatanodes", excluded.join(","));
            }
            let mut response = match self.0.ask(&request).await {
                // The name node has no other replica to offer.
                Err(fault)
                    if fault.cause == Cause::Transient && fault.retry_after.is_none() && !failures.is_empty() =>
                {
                    break;
                }
                response => response?,
            };
            // A gateway such as HttpFS sends the bytes itself.
            if let Some(target) = self.0.redirect(&response)? {
                response = match self.0.follow(Method::GET, &target, None).await {
                    // One that is overloaded is not followed by a request that might lead to it again.
                    Err(fault) if fault.cause == Cause::Transient && fault.retry_after.is_none() => {
                        add_new(&mut failures, format!("DataNode {}: {fault}", target.authority()));
                        add_new(&mut excluded, target.host_str().unwrap_or_default().to_owned());
                        continue;
                    }
                    response => response?,
                };
            }
            if response.content_length().is_some_and(|length| length != range.end - range.start) {
                // The next try finds out whether the file changed.
                return Err(Cause::Transient.fault("the server sent a different range than was asked for"));
            }
            return Ok(response.bytes_stream().map_err(transport_fault).boxed());
        }
        Err(Cause::Transient.fault(failures.join("; ")))
    }

    async fn make_directories(&self, path: &str, mode: u32) -> Result<()> {
        self.0.ask(&self.0.with_mode(Request::new(Method::PUT, path, "MKDIRS"), mode)?).await.map(drop)
    }

    async fn create(&self, path: &str, mode: u32, content: Chunks) -> Result<()> {
        let request = Request::new(Method::PUT, path, "CREATE").with("overwrite", true);
        let request = self.0.with_mode(request.with("createflag", "create,sync_block"), mode)?;
        let target = self.0.redirect(&self.0.ask(&request).await?)?;
        let target = target.ok_or_else(|| Fault::other("the server did not say where to send the file"))?;
        self.0.follow(Method::PUT, &target, Some(content)).await.map(drop)
    }

    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()> {
        let request = Request::new(Method::PUT, from, "RENAME").with("destination", to);
        let options = if overwrite { "OVERWRITE" } else { "NONE" };
        json::check_done(self.0.ask(&request.with("renameoptions", options)).await?).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.0.ask(&Request::new(Method::DELETE, path, "DELETE")).await.map(drop)
    }
}

fn add_new(list: &mut Vec<String>, item: String) {
    if !list.contains(&item) {
        list.push(item);
    }
}
