//! Workers: the processes that read sources and parse archives, each with one requester's rights and credentials.
//!
//! A worker keeps no state that matters. It writes to descriptors that come with each job, and may die at any time.

mod identity;
mod jobs;
mod link;
mod process;
mod protocol;
mod transfer;
mod warm;

pub use identity::{Access, Identity, credential_environment};
pub use link::{Call, Workers};
pub use process::serve;
pub use protocol::{Event, Job, Outcome, Part, Piece, Question};
