//! Who is asking, and what they may see and do.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{AtFlags, StatxFlags};

use super::Owner;
use crate::cache::{Requester, Resource};
use crate::container::{Container, Process};
use crate::error::{Cause, Fault, Result};
use crate::resource::{Namespace, encode_name, name};
use crate::worker::{Access, Identity};
use crate::{procfs, sys, users};

pub struct Caller {
    pub uid: u32,
    /// Zero if the node cannot see the process.
    pub pid: i32,
    gid: u32,
    groups: Vec<u32>,
    /// Root, or the user whose node this is.
    pub is_administrator: bool,
    is_service: bool,
    shared: bool,
    root: Option<Arc<OwnedFd>>,
    has_our_root: bool,
}

impl Caller {
    pub fn of(connection: &UnixStream, service_uids: &[u32], shared: bool) -> Result<Self> {
        let peer = getsockopt(connection, PeerCredentials).map_err(Fault::other)?;
        let (uid, gid, pid, groups) = (peer.uid(), peer.gid(), peer.pid(), sys::peer_groups(connection)?);
        let is_administrator = uid == 0 || uid == rustix::process::geteuid().as_raw();
        if !shared && !is_administrator {
            return Err(Cause::Refused.fault("This node serves only its owner"));
        }
        Ok(Self {
            uid,
            pid,
            gid,
            groups,
            is_administrator,
            is_service: service_uids.contains(&uid),
            shared,
            root: None,
            has_our_root: false,
        })
    }

    /// Notes the caller's root directory if it is not ours. Any directory will do, since only the user's own rights
    /// walk it.
    pub fn set_root(&mut self, root: Option<OwnedFd>) {
        // What `/proc` says of another kind of descriptor can be of any length.
        let root = root.filter(|root| {
            let found = rustix::fs::statx(root, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE);
            !found.is_ok_and(|found| !rustix::fs::FileType::from_raw_mode(found.stx_mode.into()).is_dir())
        });
        // A caller does not get ours by sending none.
        let root = root.or_else(|| Process::find(self.pid)?.root());
        self.has_our_root = root.as_ref().is_some_and(is_our_root);
        self.root = root.filter(|_| !self.has_our_root).map(Arc::new);
    }

    /// Whether the caller's root directory or network is not known to be ours. The kernel is asked, since a caller
    /// may send any root.
    fn is_confined(&self) -> bool {
        let network = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
        let root = Process::find(self.pid).and_then(|process| process.root());
        self.root.is_some()
            || !root.is_some_and(|root| is_our_root(&root))
            || network(&self.pid.to_string()) != network("self")
    }

    /// The account that `--user` names, unless that is the caller's own.
    pub fn acting_for(&self, user: Option<&str>) -> Result<Option<users::Account>> {
        let Some(account) = user.map(users::find).transpose()?.filter(|account| account.uid != self.uid) else {
            return Ok(None);
        };
        let refused = |reason: &str| Err(Cause::Refused.fault(format!("Cannot act for `{}`: {reason}", account.name)));
        if !self.shared {
            refused("only a node mounted by root serves other users")
        } else if !self.is_administrator && !self.is_service {
            refused("only root and the config's `service_users` may use `--user`")
        } else if account.uid == 0 || !self.is_administrator && account.groups.contains(&0) {
            refused("`--user` never grants root")
        } else {
            Ok(Some(account))
        }
    }

    pub fn requester(&self, owner: Owner, default_app: &str) -> Result<Requester> {
        let Owner { user, label, app, mut environment, properties, is_unattended } = owner;
        let app = app.unwrap_or_else(|| default_app.to_owned());
        name::check_id("application", &app)?;
        let node_uid = rustix::process::geteuid().as_raw();
        let (mut identity, root) = match self.acting_for(user.as_deref())? {
            Some(account) => {
                environment.insert("HOME".to_owned(), account.home.to_string_lossy().into_owned());
                (Identity::new(account.uid, account.gid, account.groups, environment), self.root.clone())
            }
            None if node_uid != 0 && self.uid != node_uid => {
                return Err(Cause::Refused.fault("This node serves only its owner"));
            }
            None => (Identity::new(self.uid, self.gid, self.groups.clone(), environment), self.root.clone()),
        };
        identity.properties = properties;
        if self.shared && self.is_confined() {
            identity.confine();
            if !self.has_our_root {
                identity.confine_files(identity.uid != self.uid);
            }
        }
        let (user, awaited) = (namespace_name(identity.uid, label.as_deref())?, Arc::default());
        let access = Access { identity: Arc::new(identity), root };
        Ok(Requester { user, app, awaited, access, is_unattended, contacts: Default::default() })
    }

    pub fn process(&self) -> Option<Process> {
        if self.pid == 0 { Some(Process::UNSEEN) } else { Process::find(self.pid) }
    }

    /// The caller or an ancestor of the same user, by its id in the caller's PID namespace.
    pub fn ancestor(&self, inner_pid: i32) -> Result<Process> {
        if self.pid == 0 {
            return Ok(Process::UNSEEN);
        }
        let lineage = procfs::lineage(self.pid);
        let found = lineage.iter().find(|it| it.inner_pid() == Some(inner_pid) && it.real_uid() == Some(self.uid));
        found.and_then(|status| Process::find(status.pid()?)).ok_or_else(|| {
            Fault::other(format!("The process {inner_pid} is neither the caller nor an ancestor of the same user"))
        })
    }

    pub fn may_manage(&self, container: &Container) -> bool {
        self.is_administrator || self.uid == container.uid || self.uid == container.creator
    }

    pub fn may_see(&self, resource: &Resource) -> bool {
        self.is_administrator || resource.was_declared_by(self.uid)
    }

    pub fn may_enter(&self, namespace: &Namespace) -> bool {
        self.is_administrator || namespace.owner().is_none_or(|uid| uid == self.uid)
    }

    pub fn may_evict(&self, resource: &Resource) -> bool {
        self.is_administrator || resource.record.namespace.owner() == Some(self.uid)
    }

    pub fn may_finish_apps_of(&self, uid: u32) -> bool {
        self.is_administrator || self.uid == uid || self.is_service && uid != 0
    }

    pub fn require_administrator(&self, action: &str) -> Result<()> {
        if self.is_administrator {
            Ok(())
        } else {
            Err(Cause::Refused.fault(format!("Only the node's owner may {action}")))
        }
    }
}

/// The user's own name, and after it any label that differs from it. No other user's can be the same.
fn namespace_name(uid: u32, label: Option<&str>) -> Result<String> {
    let own = users::name_of(uid);
    let Some(label) = label.filter(|label| *label != own) else { return Ok(own) };
    let labelled = format!("{own}{}{}", users::LABEL_SEPARATOR, encode_name(label.as_bytes()));
    name::check_entry(&labelled).map_err(|_| Fault::other(format!("The user name `{label}` is too long")))?;
    Ok(labelled)
}

fn is_our_root(root: &OwnedFd) -> bool {
    let place = |directory: BorrowedFd<'_>| {
        let found = rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::INO).ok()?;
        Some((crate::kernel::mount_id(directory)?, found.stx_ino))
    };
    let ours = || place(crate::tree::Directory::open("/".as_ref()).ok()?.as_fd());
    place(root.as_fd()).is_some_and(|it| Some(it) == ours())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_one_name_under_the_real_user() {
        let name = |label: &str| namespace_name(0, Some(label));
        assert_eq!(name("root").unwrap(), "root");
        assert_eq!(name("alice").unwrap(), "root~alice");
        assert_eq!(name("../a:b").unwrap(), "root~..%2Fa%3Ab");
        assert!(name(&"x".repeat(300)).unwrap_err().message.contains("too long"));
    }
}
