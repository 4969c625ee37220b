//! Cache files, and the journals that say which of their bytes are good.
//!
//! Bytes are *written* when a worker has put them in a cache file, and *proven* once they are known to be the pinned
//! version of their source.

mod checksums;
mod coverage;
mod disk_threads;
mod journal;
mod peers;
pub mod range_lock;
mod sparse_file;
mod table;

pub use checksums::{Checkpoint, looks_rotten};
pub use coverage::{Generation, Level};
pub use disk_threads::DiskThreads;
pub use journal::Epoch;
pub use peers::{Claim, Patience, Peers};
pub use sparse_file::{Condition, Filling, SparseFile, replaced};
pub use table::load_table;
