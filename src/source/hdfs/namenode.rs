//! Asks name nodes for file statuses. `hdfs-native` drops the file id, the ACL flag and the encryption flag from its
//! own, and does not say whether a file is open, so these calls are made here, on the RPC layer that it is built on.

use std::collections::HashMap;
use std::sync::Arc;

use hadoop_native::config::Configuration;
use hadoop_native::rpc::{RpcConnection, RpcConnectionSettings};
use hadoop_native::security::KerberosServerPrincipal;
use prost::Message;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::NO_CONF_DIR;
use super::fault::fault;
use super::unanswered::Unanswered;
use crate::error::{Cause, Outlook, Result};
use crate::source::hadoop::{Blocks, Failover, Kind, Page, Setup, Status};

type Connection = Arc<RpcConnection<()>>;

pub struct NameNodes {
    config: Arc<Configuration>,
    service: Option<String>,
    user: Option<String>,
    nodes: Vec<(String, Mutex<Option<Connection>>)>,
    failover: Failover,
}

impl NameNodes {
    pub fn new(setup: &Setup, properties: HashMap<String, String>, user: Option<String>) -> Result<Self> {
        Ok(Self {
            config: Arc::new(Configuration::new(Some(NO_CONF_DIR.to_owned()), Some(properties)).map_err(fault)?),
            service: setup.nodes.service.clone(),
            user,
            nodes: setup.nodes.addresses.iter().map(|address| (address.clone(), Mutex::default())).collect(),
            failover: Failover::new(&setup.nodes),
        })
    }

    pub async fn status(&self, path: &str) -> Result<Status> {
        let response: StatusResponse = self.call("getFileInfo", StatusRequest { path: path.to_owned() }).await?;
        existing(response.status).map(Status::from)
    }

    pub async fn list(&self, path: &str, after: &str) -> Result<Page> {
        let request = ListingRequest { path: path.to_owned(), after: after.into(), with_blocks: true };
        let listing = existing(self.call::<ListingResponse>("getListing", request).await?.listing)?;
        Ok(Page { entries: listing.entries.into_iter().map(Status::from).collect(), more: listing.remaining > 0 })
    }

    pub async fn blocks(&self, path: &str) -> Result<Blocks> {
        let request = BlocksRequest { path: path.to_owned(), offset: 0, length: 1 };
        existing(self.call::<BlocksResponse>("getBlockLocations", request).await?.blocks).map(Blocks::from)
    }

    async fn call<R: Message + Default>(&self, method: &str, request: impl Message) -> Result<R> {
        let request = &request.encode_length_delimited_to_vec();
        let ask = |index| async move {
            let response = match self.connection(index).await?.call(method, request).await {
                // Name nodes close idle connections.
                Err(error) if error.can_retry_after_disconnect(true) => {
                    *self.nodes[index].1.lock().await = None;
                    self.connection(index).await?.call(method, request).await
                }
                response => response,
            };
            R::decode_length_delimited(response.map_err(|error| fault(error.into_error()))?).map_err(fault)
        };
        self.failover.call(|index| Unanswered::guard(&self.nodes[index].1, ask(index))).await
    }

    /// Each new connection reads the token file and the ticket cache again.
    async fn connection(&self, index: usize) -> Result<Connection> {
        let (address, slot) = &self.nodes[index];
        let mut slot = slot.lock().await;
        if let Some(connection) = slot.as_ref().filter(|connection| connection.is_alive()) {
            return Ok(connection.clone());
        }
        let (config, name) = (self.config.clone(), address.clone());
        let aliases = [spawn_blocking(move || config.token_service(&name)).await?, address.clone()];
        let logical = self.service.as_ref().map(|service| format!("ha-hdfs:{service}"));
        let settings = RpcConnectionSettings {
            protocol: "org.apache.hadoop.hdfs.protocol.ClientProtocol",
            token_kind: "HDFS_DELEGATION_TOKEN",
            token_service: logical.as_ref().unwrap_or(&aliases[0]),
            token_service_aliases: &aliases,
            token: None,
            effective_user: self.user.clone(),
            auth: None,
            server_principal: Some(self.server_principal()),
        };
        let connection = RpcConnection::connect(address, settings, None, &self.config, &Handle::current()).await;
        let connection = connection.map_err(|error| match fault(error) {
            fault if fault.cause == Cause::Transient && fault.outlook == Outlook::Unknown => fault.unreachable(),
            fault => fault,
        });
        Ok(slot.insert(Arc::new(connection?)).clone())
    }

    fn server_principal(&self) -> KerberosServerPrincipal {
        let pattern = self.config.get("dfs.namenode.kerberos.principal.pattern").unwrap_or("*");
        KerberosServerPrincipal::Pattern(pattern.to_owned())
    }
}

fn existing<T>(found: Option<T>) -> Result<T> {
    found.ok_or_else(|| Cause::Missing.fault("the source does not exist"))
}

// The fields that are needed of the messages in Hadoop's `ClientNamenodeProtocol.proto` and `hdfs.proto`.

#[derive(Message)]
struct StatusRequest {
    #[prost(string, required, tag = "1")]
    path: String,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    status: Option<FileStatus>,
}

#[derive(Message)]
struct ListingRequest {
    #[prost(string, required, tag = "1")]
    path: String,
    #[prost(bytes = "vec", required, tag = "2")]
    after: Vec<u8>,
    #[prost(bool, required, tag = "3")]
    with_blocks: bool,
}

#[derive(Message)]
struct ListingResponse {
    #[prost(message, optional, tag = "1")]
    listing: Option<Listing>,
}

#[derive(Message)]
struct Listing {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<FileStatus>,
    #[prost(uint32, required, tag = "2")]
    remaining: u32,
}

#[derive(Message)]
struct BlocksRequest {
    #[prost(string, required, tag = "1")]
    path: String,
    #[prost(uint64, required, tag = "2")]
    offset: u64,
    #[prost(uint64, required, tag = "3")]
    length: u64,
}

#[derive(Message)]
struct BlocksResponse {
    #[prost(message, optional, tag = "1")]
    blocks: Option<LocatedBlocks>,
}

#[derive(Message)]
struct LocatedBlocks {
    #[prost(uint64, required, tag = "1")]
    length: u64,
    #[prost(bool, required, tag = "3")]
    under_construction: bool,
}

#[derive(Message)]
struct FileStatus {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(string, required, tag = "2")]
    name: String,
    #[prost(uint64, required, tag = "3")]
    length: u64,
    #[prost(message, required, tag = "4")]
    permission: Permission,
    #[prost(int64, required, tag = "7")]
    mtime_ms: i64,
    #[prost(message, optional, tag = "12")]
    blocks: Option<LocatedBlocks>,
    #[prost(uint64, optional, tag = "13")]
    file_id: Option<u64>,
    #[prost(uint32, optional, tag = "18")]
    flags: Option<u32>,
}

#[derive(Message)]
struct Permission {
    #[prost(uint32, required, tag = "1")]
    bits: u32,
}

impl From<FileStatus> for Status {
    fn from(status: FileStatus) -> Self {
        // Hadoop 2 has the same flags above the mode's twelve bits.
        let flags = status.flags.unwrap_or_default() | status.permission.bits >> 12;
        Self {
            name: status.name,
            kind: match status.kind {
                1 => Kind::Directory,
                2 => Kind::File,
                _ => Kind::Symlink,
            },
            length: status.length,
            mtime_ms: status.mtime_ms,
            mode: status.permission.bits & 0o7777,
            file_id: status.file_id.filter(|id| *id != 0),
            has_acl: flags & 1 != 0,
            encrypted: flags & 2 != 0,
            blocks: status.blocks.map(Blocks::from),
        }
    }
}

impl From<LocatedBlocks> for Blocks {
    fn from(blocks: LocatedBlocks) -> Self {
        Self { length: blocks.length, being_written: blocks.under_construction }
    }
}
