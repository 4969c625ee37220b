//! Inode numbers under `files/` and `archives/`.
//!
//! They derive from durable facts alone and are never reused, so a restarted server answers for its predecessor.

use std::collections::BTreeMap;
use std::path::Path;

use fuser::INodeNo;
use sha2::{Digest, Sha256};

use crate::resource::Namespace;

const INDEX_BITS: u32 = 27;
const UPPER_TAG: u64 = 1 << 62;

/// What an inode number names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inode {
    /// A directory above the resources.
    Upper,
    /// The directory named by a resource's id.
    Holder { serial: u64 },
    /// A node of the resource's tree. Zero is the resource itself.
    Member { serial: u64, node: u32 },
}

impl Inode {
    pub fn of(number: INodeNo) -> Self {
        let (serial, index) = (number.0 >> INDEX_BITS, (number.0 & ((1 << INDEX_BITS) - 1)) as u32);
        match index {
            _ if number == INodeNo::ROOT || number.0 & UPPER_TAG != 0 => Self::Upper,
            0 => Self::Holder { serial },
            _ => Self::Member { serial, node: index - 1 },
        }
    }

    pub fn serial(self) -> Option<u64> {
        match self {
            Self::Upper => None,
            Self::Holder { serial } | Self::Member { serial, .. } => Some(serial),
        }
    }
}

pub fn holder_inode(serial: u64) -> INodeNo {
    INodeNo(serial << INDEX_BITS)
}

/// `node` is below [`crate::archive::Tree::MAX_NODES`].
pub fn member_inode(serial: u64, node: u32) -> INodeNo {
    INodeNo(serial << INDEX_BITS | u64::from(node + 1))
}

fn upper_inode(path: &Path) -> INodeNo {
    if path.as_os_str().is_empty() {
        return INodeNo::ROOT;
    }
    let digest = Sha256::digest(path.as_os_str().as_encoded_bytes());
    INodeNo(digest[..8].iter().fold(0, |number, byte| number << 8 | u64::from(*byte)) >> 2 | UPPER_TAG)
}

pub fn namespace_inode(namespace: &Namespace) -> INodeNo {
    upper_inode(&namespace.path())
}

/// The directories whose listings may change when a resource comes or goes.
pub fn listings_above(namespace: &Namespace) -> Vec<INodeNo> {
    namespace.path().ancestors().map(upper_inode).collect()
}

pub struct Upper {
    pub parent: INodeNo,
    pub name: String,
    /// Absent if it belongs to the node.
    pub owner: Option<u32>,
    pub namespace: Option<Namespace>,
}

/// Every directory above the resources, given the namespaces that have any.
pub fn upper_directories(namespaces: Vec<Namespace>) -> BTreeMap<INodeNo, Upper> {
    let mut directories = BTreeMap::new();
    let mut add = |path: &Path, owner: Option<u32>, namespace: Option<Namespace>| {
        let (parent, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        let upper = Upper { parent: upper_inode(parent), name: name.to_string_lossy().into(), owner, namespace };
        directories.insert(upper_inode(path), upper);
    };
    for fixed in ["", "users", "apps"] {
        add(Path::new(fixed), None, None);
    }
    for namespace in namespaces.into_iter().chain([Namespace::Public]) {
        let path = namespace.path();
        if let Some(parent) = path.parent().filter(|_| matches!(namespace, Namespace::Application { .. })) {
            add(parent, namespace.owner(), None);
        }
        add(&path, namespace.owner(), Some(namespace));
    }
    directories
}
