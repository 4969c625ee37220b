//! Inode numbers under `files/` and `archives/`.
//!
//! A resource lies at `NAMESPACE/ID/NAME`. The number of anything from `ID` down is the resource's serial number in the
//! high bits, and an index in the low ones: zero for the directory `ID`, and otherwise one more than a node's number in
//! the member table. The numbers derive from durable facts alone and are never reused, so a restarted server can answer
//! for its predecessor.

use fuser::INodeNo;

use crate::cache::{DIRECTORY_TAG, INDEX_BITS, directory_inode};
use crate::resource::Namespace;

/// What an inode number names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inode {
    /// A namespace's directory, or one above it.
    Namespace,
    /// The directory named by a resource's id.
    IdDirectory { serial: u64 },
    /// A node of the resource's tree. Zero is the resource itself.
    Member { serial: u64, node: u32 },
}

impl Inode {
    pub fn of(number: INodeNo) -> Self {
        let (serial, index) = (number.0 >> INDEX_BITS, (number.0 & ((1 << INDEX_BITS) - 1)) as u32);
        match index {
            _ if number == INodeNo::ROOT || number.0 & DIRECTORY_TAG != 0 => Self::Namespace,
            0 => Self::IdDirectory { serial },
            _ => Self::Member { serial, node: index - 1 },
        }
    }

    pub fn serial(self) -> Option<u64> {
        match self {
            Self::Namespace => None,
            Self::IdDirectory { serial } | Self::Member { serial, .. } => Some(serial),
        }
    }
}

pub fn id_directory_inode(serial: u64) -> INodeNo {
    INodeNo(serial << INDEX_BITS)
}

/// `node` must be below [`crate::archive::Tree::MAX_NODES`], or the number would name another resource.
pub fn member_inode(serial: u64, node: u32) -> INodeNo {
    INodeNo(serial << INDEX_BITS | u64::from(node + 1))
}

pub fn namespace_inode(namespace: &Namespace) -> INodeNo {
    INodeNo(directory_inode(&namespace.path()))
}

/// The directories whose listings may change when a resource comes or goes.
pub fn listings_above(namespace: &Namespace) -> Vec<INodeNo> {
    namespace.path().ancestors().map(directory_inode).map(INodeNo).collect()
}
