//! The three FUSE file systems under a node's directory. They translate; the layers below decide.

mod attributes;
mod in_flight;
mod layout;
mod listings;
mod opens;
mod outcomes;
mod resources;
pub mod scratch;
pub mod session;
mod unchecked;
mod view;
mod waiting;

use serde::{Deserialize, Serialize};

pub use layout::{listings_above, member_inode, namespace_inode};
pub use opens::Opens;
pub use outcomes::Outcomes;
pub use resources::{Options, Resources};
pub use unchecked::check_members;

/// Each is its own FUSE connection, because whether `open` reaches the server is a property of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Area {
    Files,
    Archives,
    Containers,
}

impl Area {
    pub const ALL: [Self; 3] = [Self::Files, Self::Archives, Self::Containers];

    pub fn of(record: &crate::cache::Record) -> Self {
        if record.is_tree() { Self::Archives } else { Self::Files }
    }
}

fn errno(fault: &crate::error::Fault) -> fuser::Errno {
    fuser::Errno::from_i32(fault.cause.errno())
}
