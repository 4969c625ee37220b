//! Whose rights and credentials a source is read with.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::resource::hadoop::Properties;
use crate::source::{Variable, VariableKind, names_credential_program, proxy_variables};

/// Where the programs that issue credentials are found. A worker gets it only once it has dropped its rights.
pub(super) const SEARCH_PATH: &str = "PATH";

/// Equal identities share their workers. Not `Debug`: the environment holds credentials.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    environment: BTreeMap<String, String>,
    /// The job's Hadoop properties that bear on reaching a source.
    pub properties: BTreeMap<String, String>,
    /// Reads public sources, and so must present no credentials.
    pub anonymous: bool,
    /// It is the node's `fetch_user` with the node's own settings, so no user can have it load code.
    #[serde(skip)]
    pub is_fetch_user: bool,
    /// See [`crate::source::Policy::is_confined`].
    #[serde(default)]
    pub(super) is_confined: bool,
    /// It is confined to another root directory than the node's, even while that directory is unknown.
    #[serde(default)]
    pub(super) has_other_root: bool,
    /// The node chose its `HOME`, for a caller that has another root directory.
    #[serde(default)]
    pub(super) is_home_lent: bool,
}

#[derive(Clone)]
pub struct Access {
    pub identity: Arc<Identity>,
    /// The requester's root directory, where that is not the node's.
    pub root: Option<Arc<OwnedFd>>,
}

impl Identity {
    /// Keeps only known variables: a worker starts as root, where the likes of `LD_PRELOAD` would take the node.
    pub fn new(uid: u32, gid: u32, groups: Vec<u32>, mut environment: BTreeMap<String, String>) -> Self {
        environment
            .retain(|name, value| Variable::named(name).is_some() || name == SEARCH_PATH && !value.contains('\0'));
        Self {
            uid,
            gid,
            groups,
            environment,
            properties: BTreeMap::new(),
            anonymous: false,
            is_fetch_user: false,
            is_confined: false,
            has_other_root: false,
            is_home_lent: false,
        }
    }

    /// Has no program run for this identity.
    pub fn confine(&mut self) {
        self.is_confined = true;
        self.environment.remove(SEARCH_PATH);
    }

    /// Has the files that its settings name opened only in the requester's root directory.
    pub fn confine_files(&mut self, is_home_lent: bool) {
        (self.has_other_root, self.is_home_lent) = (true, is_home_lent);
    }

    pub fn is_owners(&self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }

    /// Marks this as one of the identities that read public sources.
    pub fn into_fetch_user(self) -> Self {
        Self { is_fetch_user: true, ..self }
    }

    /// The same user with no credentials or settings, except for the time zone in which a zip's times are read.
    /// Its worker loads no code of theirs, so its word can be believed.
    pub fn without_settings(&self) -> Self {
        let zone = self.environment.get_key_value("TZ").map(|(name, value)| (name.clone(), value.clone()));
        Self::new(self.uid, self.gid, self.groups.clone(), zone.into_iter().collect())
    }

    fn has_proxy_for(&self, scheme: &str) -> bool {
        proxy_variables(scheme).iter().any(|name| self.environment.contains_key(*name))
    }

    pub fn without_proxies(self: &Arc<Self>) -> Arc<Self> {
        let mut direct = self.clone();
        for scheme in ["http", "https"].into_iter().filter(|scheme| self.has_proxy_for(scheme)) {
            Arc::make_mut(&mut direct).environment.retain(|name, _| !proxy_variables(scheme).contains(&&**name));
        }
        direct
    }

    /// Whether both go straight to the host of a web URL with this scheme, and trust the same certificates there.
    pub fn connects_directly_like(&self, other: &Self, scheme: &str) -> bool {
        let agree = |name: &str| self.environment.get(name) == other.environment.get(name);
        !self.has_proxy_for(scheme)
            && !other.has_proxy_for(scheme)
            && (scheme == "http" || agree("SSL_CERT_FILE") && agree("SSL_CERT_DIR"))
    }

    pub(super) fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }
}

impl From<Identity> for Access {
    fn from(identity: Identity) -> Self {
        Self { identity: Arc::new(identity), root: None }
    }
}

/// This process's variables that only some logins need, as far as sources with these schemes do, with paths made
/// absolute. Tasks that differ in them cannot share a worker.
pub fn login_variables<'a>(schemes: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = (String, String)> {
    let schemes: BTreeSet<&str> = schemes.into_iter().collect();
    let for_registries = schemes.contains("oci").then(|| own_variables(|variable| variable.is_for_registries));
    let search_path = std::env::var(SEARCH_PATH).ok().filter(|_| schemes.into_iter().any(names_credential_program));
    for_registries.into_iter().flatten().chain(search_path.map(|path| (SEARCH_PATH.to_owned(), path)))
}

/// This process's variables that bear on reading a source, with paths made absolute.
pub fn credential_environment() -> BTreeMap<String, String> {
    own_variables(|variable| !variable.is_for_registries).collect()
}

fn own_variables(is_wanted: fn(&&Variable) -> bool) -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(move |(name, value)| {
        let name = name.into_string().ok()?;
        let is_path = Variable::named(&name).filter(is_wanted)?.kind == VariableKind::Path;
        let value = if is_path { absolute(value.as_ref())?.into() } else { value };
        Some((name, value.into_string().ok()?))
    })
}

/// Python's libraries expand a `~` that a shell has left alone.
fn absolute(path: &std::path::Path) -> Option<std::path::PathBuf> {
    let expanded = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    std::path::absolute(expanded.as_deref().unwrap_or(path)).ok()
}

/// This process's variables that its settings files refer to. Files that cannot be read are reported by a source that
/// needs them.
pub fn site_variables() -> BTreeMap<String, String> {
    Properties::from_site_files().unwrap_or_default().forwarded_variables()
}
