//! Lets a worker find credential files as a requester with another root directory sees them.
//!
//! Libraries open those files by the paths in variables, so the paths are led through a descriptor of that root. The
//! worker does not change its own root, since it would then take the requester's resolver and libraries too.

use std::ffi::OsString;
use std::hash::{Hash, Hasher};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::source::VARIABLES;
use crate::sys::by_descriptor;

const TICKET_VARIABLE: &str = "KRB5CCNAME";
/// What is read under the directories that variables name. A job may have mounted just one of these.
const FILES_BENEATH: &[&str] = &[
    "/token",
    "/huggingface/token",
    "/.cache/huggingface/token",
    "/.netrc",
    "/.aws/config",
    "/.aws/credentials",
    "/.aws/sso/cache",
    "/.azure",
    "/.config/gcloud",
    "/core-site.xml",
    "/hdfs-site.xml",
    "/etc/hadoop/core-site.xml",
    "/etc/hadoop/hdfs-site.xml",
    "/.docker/config.json",
    "/config.json",
    "/containers/auth.json",
    "/.config/containers/auth.json",
];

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

/// The variables that this process must set to open its credential files under `root`. Call it as the requester.
pub fn variables(root: &OwnedFd, uid: u32) -> Vec<(&'static str, OsString)> {
    let redirected = |name: &'static str| {
        let parts: Vec<String> = std::env::var(name).ok()?.split(':').map(|part| path_under(root, part)).collect();
        Some((name, parts.join(":").into()))
    };
    let mut variables: Vec<_> =
        VARIABLES.iter().filter(|it| it.holds_paths()).filter_map(|it| redirected(it.name)).collect();
    let usual_ticket = format!("/tmp/krb5cc_{uid}");
    let own_ticket = path_under(root, &usual_ticket);
    if std::env::var_os(TICKET_VARIABLE).is_none() && own_ticket != usual_ticket && file_at(&own_ticket).is_some() {
        variables.push((TICKET_VARIABLE, own_ticket.into()));
    }
    variables
}

/// A path is left alone if the requester sees the same files there, since the node's way to it outlasts the
/// requester's mounts, or if only the node has such a file.
fn path_under(root: &OwnedFd, path: &str) -> String {
    let theirs = format!("{}{path}", by_descriptor(root));
    let is_alike = |name: &&str| {
        file_at(&format!("{theirs}{name}")).is_none_or(|file| Some(file) == file_at(&format!("{path}{name}")))
    };
    if !path.starts_with('/') || file_at(path).is_some() && [""].iter().chain(FILES_BENEATH).all(is_alike) {
        path.to_owned()
    } else {
        theirs
    }
}

fn file_at(path: &str) -> Option<(u64, u64)> {
    std::fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}
