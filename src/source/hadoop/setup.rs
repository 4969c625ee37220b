//! Everything that a connection to a cluster depends on. When it changes, the connection is made again.

use std::collections::BTreeMap;
use std::net::ToSocketAddrs;
use std::path::Path;
use std::sync::Arc;

use hdfs_native::Token;
use url::Url;

use super::names::NameNodes;
use crate::error::{Cause, Result};
use crate::source::Settings;
use crate::user_files;

#[derive(Clone, PartialEq, Eq)]
pub struct Setup {
    pub scheme: String,
    pub properties: Arc<BTreeMap<String, String>>,
    pub nodes: NameNodes,
    /// Who to claim to be, on a cluster that takes one's word.
    pub user: String,
    pub anonymous: bool,
    tokens: Vec<Token>,
}

impl Setup {
    pub fn new(url: &Url, properties: Arc<BTreeMap<String, String>>, settings: &Settings) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty() && !settings.anonymous);
        // Few clusters need a ticket, and the library says so if it lacks one.
        let _ = user_files::renew("KRB5CCNAME");
        let tokens = variable("HADOOP_TOKEN_FILE_LOCATION").map(|path| {
            user_files::renew("HADOOP_TOKEN_FILE_LOCATION")?;
            let unreadable = |error| Cause::Refused.fault(format!("cannot read the token file `{path}`: {error}"));
            Token::read_token_file(Path::new(&path)).map_err(unreadable)
        });
        Ok(Self {
            scheme: url.scheme().to_owned(),
            nodes: NameNodes::resolve(url, &properties)?,
            properties,
            user: variable("HADOOP_USER_NAME").unwrap_or_else(|| settings.user.clone()),
            anonymous: settings.anonymous,
            tokens: tokens.transpose()?.unwrap_or_default(),
        })
    }

    /// A copy for one connection. Routers share the load only if their clients start at different ones.
    pub fn in_order_of_asking(&self) -> Self {
        let (mut copy, key) = (self.clone(), "dfs.client.failover.random.order");
        let own = self.nodes.service.as_ref().and_then(|service| self.properties.get(&format!("{key}.{service}")));
        if own.or(self.properties.get(key)).is_none_or(|value| !value.eq_ignore_ascii_case("false")) {
            fastrand::shuffle(&mut copy.nodes.addresses);
        }
        copy
    }

    /// The delegation token that was issued for this cluster, if any. May block on DNS.
    pub fn token(&self) -> Option<&Token> {
        if self.tokens.is_empty() {
            return None;
        }
        let own_kind = format!("{} delegation", self.scheme.to_uppercase());
        let mut services = Vec::new();
        if let Some(service) = &self.nodes.service {
            services.extend([format!("ha-{}:{service}", self.scheme), format!("ha-hdfs:{service}")]);
        }
        for address in &self.nodes.addresses {
            services.push(address.to_ascii_lowercase());
            services.extend(address.to_socket_addrs().into_iter().flatten().map(|numeric| numeric.to_string()));
        }
        let usable = self.tokens.iter().filter(|token| [&own_kind, "HDFS_DELEGATION_TOKEN"].contains(&token.kind()));
        services.iter().find_map(|service| usable.clone().find(|token| token.covers_service(service)))
    }
}
