//! The directories above the resources, such as `apps/alice/job`, by inode number.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::resource::Namespace;

pub const ROOT_INODE: u64 = 1;
/// Set in the inode number of each of these directories but the root, and in no resource's.
pub const DIRECTORY_TAG: u64 = 1 << 62;
/// The inode numbers of a resource have its serial above this many bits.
pub const INDEX_BITS: u32 = 27;

#[derive(Clone)]
pub struct Directory {
    pub path: PathBuf,
    pub parent: u64,
    /// Absent if it belongs to the node.
    pub owner: Option<u32>,
    /// Present if resources lie directly in it.
    pub namespace: Option<Namespace>,
}

pub struct Directories(HashMap<u64, (Directory, BTreeSet<u64>)>);

/// It derives from the path alone, so a restarted server answers for its predecessor.
pub fn directory_inode(path: &Path) -> u64 {
    if path.as_os_str().is_empty() {
        return ROOT_INODE;
    }
    let digest = Sha256::digest(path.as_os_str().as_encoded_bytes());
    digest[..8].iter().fold(0, |number, byte| number << 8 | u64::from(*byte)) >> 2 | DIRECTORY_TAG
}

impl Default for Directories {
    fn default() -> Self {
        let mut directories = Self(HashMap::new());
        ["", "users", "apps"].into_iter().for_each(|fixed| directories.insert(Path::new(fixed), None, None));
        directories.add(&Namespace::Public);
        directories
    }
}

impl Directories {
    fn insert(&mut self, path: &Path, owner: Option<u32>, namespace: Option<Namespace>) {
        let (inode, parent) = (directory_inode(path), directory_inode(path.parent().unwrap_or(path)));
        if let Some((_, siblings)) = self.0.get_mut(&parent) {
            siblings.insert(inode);
        }
        self.0.entry(inode).or_insert((Directory { path: path.to_owned(), parent, owner, namespace }, BTreeSet::new()));
    }

    pub fn add(&mut self, namespace: &Namespace) {
        let path = namespace.path();
        if let Some(parent) = path.parent().filter(|_| matches!(namespace, Namespace::Application { .. })) {
            self.insert(parent, namespace.owner(), None);
        }
        self.insert(&path, namespace.owner(), Some(namespace.clone()));
    }

    /// Removes a namespace that has no more resources, and the user's directory above it if that is then empty.
    pub fn remove(&mut self, namespace: &Namespace) {
        for inode in namespace.path().ancestors().map(directory_inode) {
            let unused = self.0.get(&inode).filter(|(it, children)| it.owner.is_some() && children.is_empty());
            let Some(parent) = unused.map(|(directory, _)| directory.parent) else { return };
            self.0.remove(&inode);
            self.0.entry(parent).and_modify(|(_, siblings)| _ = siblings.remove(&inode));
        }
    }

    pub fn get(&self, inode: u64) -> Option<&Directory> {
        self.0.get(&inode).map(|(directory, _)| directory)
    }

    /// In order of their inode numbers, from `first` on.
    pub fn children(&self, inode: u64, first: u64) -> impl Iterator<Item = (u64, &Directory)> {
        let children = self.0.get(&inode).into_iter().flat_map(move |(_, children)| children.range(first..));
        children.filter_map(|child| Some((*child, self.get(*child)?)))
    }
}
