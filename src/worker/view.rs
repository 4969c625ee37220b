//! Points the libraries of a worker at the files of a requester with another root directory.
//!
//! They open files by the paths in variables, so those are replaced with [`user_files::stand_in`]s.

use std::ffi::OsString;
use std::hash::{Hash, Hasher};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Result;
use crate::sys::by_descriptor;
use crate::user_files::{self, Root};

const TICKET_VARIABLE: &str = "KRB5CCNAME";

/// A requester's root directory. Those of the processes of one job are equal, so that they share a worker.
#[derive(Clone)]
pub struct View {
    pub root: Arc<OwnedFd>,
    /// What `/proc` says of it, which includes its mount. Asking the file system itself could block.
    place: (Vec<u8>, PathBuf),
}

impl View {
    pub fn of(root: &Arc<OwnedFd>) -> std::io::Result<Self> {
        let details = std::fs::read(format!("/proc/self/fdinfo/{}", root.as_raw_fd()))?;
        Ok(Self { root: root.clone(), place: (details, std::fs::read_link(by_descriptor(root))?) })
    }
}

impl PartialEq for View {
    fn eq(&self, other: &Self) -> bool {
        self.place == other.place
    }
}

impl Eq for View {}

impl Hash for View {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.place.hash(state);
    }
}

/// The variables that this process must set once it has adopted `root`. Call it as the requester.
pub fn variables(root: &Root, uid: u32) -> Result<Vec<(&'static str, OsString)>> {
    let value_of = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    // The node's way to a file outlasts the requester's mounts, and a program can take it too.
    let lead = |path: &str, may_be_nodes: bool| -> Result<String> {
        let is_kept = may_be_nodes && Path::new(path).exists() && !user_files::differs(path.as_ref());
        Ok(if is_kept { path.to_owned() } else { user_files::stand_in(path.as_ref())?.0 })
    };
    let mut variables = Vec::new();
    for name in ["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "HADOOP_TOKEN_FILE_LOCATION"]
    {
        if let Some(path) = value_of(name) {
            variables.push((name, lead(&path, !root.is_confined)?));
        }
    }
    // Certificates are sent nowhere, so the node's will do.
    for (name, is_harmless) in [("SSL_CERT_FILE", true), ("SSL_CERT_DIR", true), ("KRB5_CONFIG", false)] {
        let Some(paths) = value_of(name) else { continue };
        let each = |path| if is_harmless || !root.is_confined { lead(path, true) } else { administrators_config(path) };
        variables.push((name, paths.split(':').map(each).collect::<Result<Vec<_>>>()?.join(":")));
    }
    let usual_ticket = || Some(format!("/tmp/krb5cc_{uid}")).filter(|path| user_files::differs(path.as_ref()));
    if let Some(path) = value_of(TICKET_VARIABLE).or_else(usual_ticket).and_then(|name| ticket_file(&name)) {
        variables.push((TICKET_VARIABLE, format!("FILE:{}", lead(&path, !root.is_confined)?)));
    }
    Ok(variables.into_iter().map(|(name, value)| (name, value.into())).collect())
}

/// Kerberos's settings name further files and plugins, which its library opens on the node. So they count only if they
/// are root's, and the node has them too. The node's usual ones take the place of any others.
fn administrators_config(path: &str) -> Result<String> {
    let (stand_in, found) = user_files::stand_in(path.as_ref())?;
    let file = std::fs::metadata(&stand_in)?;
    let is_roots = file.uid() == 0 && file.mode() & 0o022 == 0 && user_files::is_at(&file, path.as_ref());
    Ok(if found.is_ok() && is_roots { stand_in } else { "/etc/krb5.conf".to_owned() })
}

/// The file behind the name of a ticket cache, unless it is of a kind that has none.
fn ticket_file(name: &str) -> Option<String> {
    match name.split_once(':').unwrap_or(("FILE", name)) {
        ("FILE", path) => Some(path.to_owned()),
        ("DIR", rest) => Some(rest.strip_prefix(':').map(str::to_owned).unwrap_or_else(|| {
            let primary = user_files::read(&Path::new(rest).join("primary"));
            format!("{rest}/{}", primary.as_deref().map_or("tkt", str::trim))
        })),
        ("KCM" | "KEYRING" | "MEMORY", _) => None,
        _ => Some(name.to_owned()),
    }
}
