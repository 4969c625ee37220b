//! Which real file each inode of `containers/` stands for.
//!
//! A node is remembered by its names, not by a descriptor, so a task may have millions of files. Paths are resolved
//! without following symlinks, and the result is checked against the inode that the kernel was told of.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::{BackingId, INodeNo};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::misses::Misses;

#[derive(Default)]
pub struct Nodes {
    nodes: HashMap<INodeNo, Node>,
    by_file: HashMap<(Tenancy, u64), INodeNo>,
    containers: HashMap<OsString, Container>,
    /// By working directory.
    pub misses: HashMap<INodeNo, Misses>,
    last_number: u64,
}

/// One container between two rebinds. Real inode numbers are reused across these, so they are told apart.
type Tenancy = u64;

struct Container {
    root: INodeNo,
    tenancy: Tenancy,
}

pub struct Node {
    pub disk: usize,
    container: INodeNo,
    tenancy: Tenancy,
    real_inode: u64,
    names: Vec<(INodeNo, OsString)>,
    lookups: u64,
    /// Held while the file is open or has no name.
    pinned: Option<Arc<File>>,
    pub opens: usize,
    /// All opens of one inode must use the same backing id, or none.
    pub backing: Option<Arc<BackingId>>,
}

/// A descriptor for `name` itself, even if it is a symlink.
pub fn open_child(directory: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(rustix::fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

impl Nodes {
    pub fn get(&mut self, inode: INodeNo) -> io::Result<&mut Node> {
        self.nodes.get_mut(&inode).ok_or_else(|| Errno::STALE.into())
    }

    pub fn disk_of(&self, inode: INodeNo) -> Option<usize> {
        self.nodes.get(&inode).map(|node| node.disk)
    }

    pub fn parent_of(&self, inode: INodeNo) -> INodeNo {
        self.nodes.get(&inode).and_then(|node| node.names.first()).map_or(INodeNo::ROOT, |(parent, _)| *parent)
    }

    /// The number under which the kernel knows a sibling of `directory`'s, if it does.
    pub fn known(&self, directory: INodeNo, real_inode: u64) -> Option<INodeNo> {
        self.by_file.get(&(self.nodes.get(&directory)?.tenancy, real_inode)).copied()
    }

    pub fn same_container(&self, left: INodeNo, right: INodeNo) -> bool {
        self.nodes.get(&left).zip(self.nodes.get(&right)).is_some_and(|(left, right)| left.tenancy == right.tenancy)
    }

    pub fn open(&self, disks: &[OwnedFd], inode: INodeNo) -> io::Result<Arc<File>> {
        let node = self.nodes.get(&inode).ok_or(Errno::STALE)?;
        if let Some(pinned) = &node.pinned {
            return Ok(pinned.clone());
        }
        if self.nodes.get(&node.container).is_none_or(|root| root.tenancy != node.tenancy) {
            return Err(Errno::NOENT.into());
        }
        let (mut parts, mut current) = (Vec::new(), inode);
        while current != INodeNo::ROOT {
            let (parent, name) = self.nodes.get(&current).and_then(|node| node.names.first()).ok_or(Errno::NOENT)?;
            if parts.len() > self.nodes.len() {
                return Err(Errno::LOOP.into());
            }
            parts.push(name);
            current = *parent;
        }
        parts.reverse();
        // In steps, since the whole path may be longer than the kernel takes at once.
        let mut file: Option<OwnedFd> = None;
        for step in parts.chunks(15) {
            let (start, path) = (file.as_ref().unwrap_or(&disks[node.disk]), step.iter().collect::<PathBuf>());
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            file = Some(rustix::fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
        }
        let file = File::from(file.ok_or(Errno::NOENT)?);
        if inode != node.container && file.metadata()?.ino() != node.real_inode {
            return Err(Errno::STALE.into());
        }
        Ok(Arc::new(file))
    }

    fn add(&mut self, disk: usize, place: Option<(INodeNo, Tenancy)>, real_inode: u64) -> INodeNo {
        self.last_number = self.last_number.max(INodeNo::ROOT.0) + 1;
        let inode = INodeNo(self.last_number);
        let (container, tenancy) = place.unwrap_or((inode, inode.0));
        let (names, lookups, pinned, opens, backing) = Default::default();
        self.nodes.insert(inode, Node { disk, container, tenancy, real_inode, names, lookups, pinned, opens, backing });
        inode
    }

    /// Notes that the kernel is about to be told of a container's directory.
    pub fn remember_container(&mut self, disk: usize, name: &OsStr) -> io::Result<INodeNo> {
        let root = match self.containers.get(name) {
            Some(container) => container.root,
            None => {
                let root = self.add(disk, None, 0);
                self.containers.insert(name.to_owned(), Container { root, tenancy: root.0 });
                root
            }
        };
        self.looked_up(root, INodeNo::ROOT, name)
    }

    /// Notes that the kernel is about to be told of a file.
    pub fn remember(&mut self, parent: INodeNo, name: &OsStr, metadata: &Metadata) -> io::Result<INodeNo> {
        let &mut Node { disk, container, tenancy, .. } = self.get(parent)?;
        // Making a file starts with a lookup that fails.
        if let Some(misses) = self.misses.get_mut(&parent) {
            misses.remove(name);
        }
        let inode = match self.by_file.get(&(tenancy, metadata.ino())) {
            Some(inode) => *inode,
            None => self.add(disk, Some((container, tenancy)), metadata.ino()),
        };
        self.by_file.insert((tenancy, metadata.ino()), inode);
        if metadata.nlink() == 1 || metadata.is_dir() {
            self.get(inode)?.names.clear();
        }
        self.looked_up(inode, parent, name)
    }

    pub fn missed(&mut self, parent: INodeNo, name: &OsStr) {
        if self.nodes.get(&parent).is_some_and(|node| node.container == parent) {
            self.misses.entry(parent).or_default().add(name);
        }
    }

    /// For a file that has no name yet.
    pub fn remember_unnamed(&mut self, parent: INodeNo, file: Arc<File>) -> io::Result<INodeNo> {
        let inode = self.remember(parent, OsStr::new(""), &file.metadata()?)?;
        let node = self.get(inode)?;
        (node.names, node.pinned) = (Vec::new(), Some(file));
        Ok(inode)
    }

    fn looked_up(&mut self, inode: INodeNo, parent: INodeNo, name: &OsStr) -> io::Result<INodeNo> {
        let node = self.get(inode)?;
        node.lookups += 1;
        if !node.names.iter().any(|known| known.0 == parent && known.1 == name) {
            node.names.push((parent, name.to_owned()));
        }
        Ok(inode)
    }

    /// `file` has lost a name, and gained `new` if it was renamed. Without a name it is kept by its descriptor.
    pub fn moved(&mut self, file: File, old: (INodeNo, &OsStr), new: Option<(INodeNo, &OsStr)>) -> io::Result<()> {
        let Some(inode) = self.known(old.0, file.metadata()?.ino()) else { return Ok(()) };
        let node = self.get(inode)?;
        node.names.retain(|known| known.0 != old.0 || known.1 != old.1);
        node.names.extend(new.map(|(parent, name)| (parent, name.to_owned())));
        // Other names may lie under directories that the kernel has forgotten.
        if new.is_none() {
            node.pinned.get_or_insert_with(|| Arc::new(file));
        } else {
            node.names.rotate_right(1);
        }
        Ok(())
    }

    pub fn opened(&mut self, inode: INodeNo, file: &Arc<File>) -> io::Result<&mut Node> {
        let node = self.get(inode)?;
        node.opens += 1;
        if inode != node.container {
            node.pinned.get_or_insert_with(|| file.clone());
        }
        Ok(node)
    }

    pub fn closed(&mut self, inode: INodeNo) {
        let Ok(node) = self.get(inode) else { return };
        node.opens = node.opens.saturating_sub(1);
        if node.opens == 0 {
            node.backing = None;
            // No link is left if the container was removed before this close arrived.
            let sole_name = |file: &mut Arc<File>| file.metadata().is_ok_and(|it| it.nlink() <= 1 || it.is_dir());
            if !node.names.is_empty() {
                node.pinned.take_if(sole_name);
            }
        }
    }

    /// Returns the node if it is gone, so that the caller can free a deleted file outside the lock.
    pub fn forget(&mut self, inode: INodeNo, lookups: u64) -> Option<Node> {
        let node = self.nodes.get_mut(&inode)?;
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return None;
        }
        let node = self.nodes.remove(&inode)?;
        self.misses.remove(&inode);
        self.by_file.remove(&(node.tenancy, node.real_inode));
        if let Some((_, name)) = node.names.first().filter(|_| node.container == inode) {
            self.containers.remove(name);
        }
        Some(node)
    }

    /// Cuts off everything that the kernel knows inside a container. Returns its inode and its known top-level names.
    pub fn evict_tenant(&mut self, name: &OsStr, keep_root: bool) -> Option<(INodeNo, Vec<OsString>)> {
        self.last_number += 1;
        let container = self.containers.get_mut(name)?;
        let (root, old) = (container.root, std::mem::replace(&mut container.tenancy, self.last_number));
        self.misses.remove(&root);
        let node = self.nodes.get_mut(&root)?;
        node.tenancy = self.last_number;
        if !keep_root {
            node.names.clear();
            self.containers.remove(name);
            return Some((root, Vec::new()));
        }
        let names = self.nodes.values().filter(|node| node.tenancy == old).flat_map(|node| &node.names);
        Some((root, names.filter(|(parent, _)| *parent == root).map(|(_, name)| name.clone()).collect()))
    }
}
