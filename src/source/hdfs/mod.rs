//! `hdfs:`, over Hadoop's own protocols. `hdfs-native` moves the bytes.

mod fault;
mod kms;
mod namenode;
mod unanswered;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use hdfs_native::acl::FsAction;
use hdfs_native::file::{FileReader, FileWriter};
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use tokio::sync::Mutex;
use url::Url;

use self::fault::{fault, key_fault};
use self::namenode::NameNodes;
use self::unanswered::Unanswered;
use super::hadoop::{self, Blocks, Chunks, FileSystem, Page, Setup, Status};
use super::{Policy, Settings, Source, proxy_variables};
use crate::error::{Cause, During, Result, printable};

/// The libraries must not read the site files themselves: they would not expand `${...}`.
const NO_CONF_DIR: &str = "/dev/null";
/// Shorter than Hadoop's, so that another node is tried before the source counts as silent.
const TIMEOUTS_MS: [(&str, &str); 3] = [
    ("ipc.client.connect.timeout", "5000"),
    ("ipc.client.rpc-timeout.ms", "15000"),
    ("dfs.client.socket-timeout", "10000"),
];

pub type Clusters = hadoop::Clusters<Hdfs>;

impl Clusters {
    pub fn open(&self, url: &Url, settings: &Arc<Settings>) -> Result<Arc<dyn Source>> {
        self.open_with(url, settings, |setup| Hdfs::new(setup, &settings.policy))
    }
}

pub struct Hdfs {
    url: String,
    properties: HashMap<String, String>,
    /// Absent under Kerberos, where a name would ask to impersonate.
    user: Option<String>,
    /// The libraries present whatever credentials they find, so an anonymous reader must stop short of them.
    would_log_in: bool,
    /// Why no file in an encryption zone can be read or written, if so.
    keys_allowed: Result<()>,
    names: NameNodes,
    client: Mutex<Option<Arc<Client>>>,
}

impl Hdfs {
    fn new(setup: &Setup, policy: &Policy) -> Result<Self> {
        let mut properties = client_properties(setup);
        let keys_allowed = kms::choose(&mut properties, policy).and_then(|()| check_no_proxy());
        let secure = properties.get("hadoop.security.authentication").is_some_and(|method| method != "simple");
        let has_tokens = std::env::var_os("HADOOP_TOKEN_FILE_LOCATION").is_some();
        let user = (!secure).then(|| setup.user.clone());
        Ok(Self {
            url: format!("hdfs://{}", setup.nodes.service.as_ref().unwrap_or(&setup.nodes.addresses[0])),
            names: NameNodes::new(setup, properties.clone(), user.clone())?,
            would_log_in: setup.anonymous && (secure || has_tokens),
            client: Mutex::default(),
            keys_allowed,
            properties,
            user,
        })
    }

    fn check_anonymous(&self) -> Result<()> {
        if self.would_log_in { Err(Cause::Refused.fault("the cluster asks for credentials")) } else { Ok(()) }
    }

    async fn check_key_allowed(&self, path: &str) -> Result<()> {
        if self.keys_allowed.is_ok() || !self.status(path).await?.encrypted {
            return Ok(());
        }
        self.keys_allowed.clone().during(|| format!("`{}` is in an encryption zone", printable(path)))
    }

    async fn client(&self) -> Result<Arc<Client>> {
        self.check_anonymous()?;
        let mut slot = self.client.lock().await;
        if let Some(client) = &*slot {
            return Ok(client.clone());
        }
        let mut builder = ClientBuilder::new().with_url(&self.url).with_config_dir(NO_CONF_DIR);
        if let Some(user) = &self.user {
            builder = builder.with_user(user);
        }
        let client = builder.with_config(self.properties.clone()).build_async().await.map_err(fault)?;
        Ok(slot.insert(Arc::new(client)).clone())
    }

    /// Waits for a call that the client makes to a name node.
    async fn answer<T>(&self, call: impl Future<Output = Result<T, HdfsError>>) -> Result<T> {
        Unanswered::guard(&self.client, call).await.map_err(fault)
    }
}

/// Fails if keys would go through a proxy in clear. Workers have no proxy, so only a command can.
fn check_no_proxy() -> Result<()> {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let Some(name) = proxy_variables("http").into_iter().find(is_set) else { return Ok(()) };
    Err(Cause::Refused
        .fault(format!("`{name}` would see its keys"))
        .hint(format!("Use a `webhdfs:` URI, or unset `{name}` for this command")))
}

fn client_properties(setup: &Setup) -> HashMap<String, String> {
    let mut properties: HashMap<_, _> = TIMEOUTS_MS.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    properties.extend(setup.properties.iter().map(|(name, value)| (name.clone(), value.clone())));
    // An observer may lag behind the active name node, which is the one that proves versions.
    properties.retain(|name, _| !name.starts_with("dfs.client.failover."));
    // Hadoop checks a name node's principal against the pattern alone, since one setting cannot fit every cluster.
    properties.remove("dfs.namenode.kerberos.principal");
    // One quick round of the name nodes: the caller backs off and tries again.
    properties.insert("dfs.client.failover.max.attempts".to_owned(), setup.nodes.addresses.len().to_string());
    properties.insert("dfs.client.failover.sleep.base.millis".to_owned(), "1".to_owned());
    if let Some(service) = &setup.nodes.service {
        let ids: Vec<String> = (0..setup.nodes.addresses.len()).map(|index| index.to_string()).collect();
        for (id, address) in ids.iter().zip(&setup.nodes.addresses) {
            properties.insert(format!("dfs.namenode.rpc-address.{service}.{id}"), address.clone());
        }
        properties.insert(format!("dfs.ha.namenodes.{service}"), ids.join(","));
    }
    properties
}

#[async_trait]
impl FileSystem for Hdfs {
    type Opened = FileReader;

    async fn status(&self, path: &str) -> Result<Status> {
        self.check_anonymous()?;
        self.names.status(path).await
    }

    async fn list(&self, path: &str, after: &str) -> Result<Page> {
        self.check_anonymous()?;
        self.names.list(path, after).await
    }

    async fn check_readable(&self, path: &str) -> Result<()> {
        self.answer(self.client().await?.check_access(path, FsAction::Read)).await
    }

    async fn check_decryptable(&self, path: &str) -> Result<()> {
        self.check_key_allowed(path).await?;
        // Opening a file gets its key. Any other fault is for a read to report.
        match Unanswered::guard(&self.client, self.client().await?.read(path)).await {
            // The name node has just answered, so it is the KMS that has found no ticket.
            Err(HdfsError::GSSAPIError(..) | HdfsError::SASLError(_)) => Err(Cause::Refused
                .fault(format!("`{}` is in an encryption zone, whose KMS wants a Kerberos ticket", printable(path)))
                .hint("Run `kinit`, since sidefs cannot show the KMS a token. On YARN, set `SIDEFS_YARN=off`")),
            Err(error) => key_fault(&error).map_or(Ok(()), Err),
            Ok(_) => Ok(()),
        }
    }

    async fn blocks(&self, path: &str, _length: u64) -> Result<Blocks> {
        self.check_anonymous()?;
        self.names.blocks(path).await
    }

    async fn open(&self, path: &str) -> Result<FileReader> {
        self.check_key_allowed(path).await?;
        self.answer(self.client().await?.read(path)).await
    }

    async fn read(&self, file: &FileReader, range: Range<u64>) -> Result<Chunks> {
        // The library would panic. The next try finds out how the file changed.
        if range.end > file.file_length() as u64 {
            return Err(Cause::Transient.fault("the file's blocks are shorter than its stated size"));
        }
        Ok(file.read_range_stream(range.start as usize, (range.end - range.start) as usize).map_err(fault).boxed())
    }

    async fn make_directories(&self, path: &str, mode: u32) -> Result<()> {
        self.answer(self.client().await?.mkdirs(path, mode, true)).await
    }

    async fn create(&self, path: &str, mode: u32, mut content: Chunks) -> Result<()> {
        let directory = path.rsplit_once('/').map(|(directory, _)| directory).filter(|it| !it.is_empty());
        self.check_key_allowed(directory.unwrap_or("/")).await?;
        let options = WriteOptions::default().permission(mode).overwrite(true).create_parent(false);
        let client = self.client().await?;
        let mut writer = client.create(path, options).await.map_err(fault)?;
        let block_bytes = client.get_file_info(path).await.map_err(fault)?.blocksize.filter(|bytes| *bytes > 0);
        let block_bytes = block_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        // DataNodes do not sync a block when it is closed, and a sync reaches only the block that is open.
        let mut room = block_bytes;
        while let Some(mut chunk) = content.try_next().await? {
            while !chunk.is_empty() {
                if room == 0 {
                    sync(&mut writer).await?;
                    room = block_bytes;
                }
                room -= writer.write_bytes(chunk.split_to(room.min(chunk.len()))).await.map_err(fault)?;
            }
        }
        sync(&mut writer).await?;
        writer.close().await.map_err(fault)
    }

    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()> {
        self.answer(self.client().await?.rename(from, to, overwrite)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.answer(self.client().await?.delete(path, false)).await.map(drop)
    }
}

async fn sync(writer: &mut FileWriter) -> Result<()> {
    match writer.hsync().await {
        // HDFS has no way to sync such a file.
        Err(HdfsError::OperationFailed(message)) if message.contains("erasure-coded") => Ok(()),
        synced => synced.map_err(fault),
    }
}
