//! Workers: the processes that read sources and parse archives, each with one requester's rights and credentials.
//!
//! A worker keeps no state that matters. It writes to descriptors that come with each job, and may die at any time.
//!
//! In the server, a job passes through these modules:
//!
//! 1. `shares` gives it a [`Slot`] out of a user's share, with the memory that `budget` charges for such work.
//! 2. `dispatch` starts it. `role` says which kind of worker does it, and `roster` finds or starts that worker.
//! 3. `link` carries the messages of `protocol`. A worker with a user's settings counts as that user's code, so `vetting`
//!    checks all that a worker says, and `staging` keeps such a worker from the cache's files.
//! 4. `call` hands the job's events to its caller, and preempts a job that has had its `turn` and keeps another out.
//!
//! In the worker, `process` is the main loop, `jobs` does the work, and `meter` keeps its memory within what is charged.
//! `writes` keeps a disk that hangs from stopping the other jobs.
//! `view` leads it to the credential files of a requester who has other mounts.

mod budget;
mod call;
mod digest;
mod dispatch;
mod identity;
mod jobs;
mod link;
mod meter;
mod pace;
mod process;
mod protocol;
mod rereading;
mod role;
mod roster;
mod shares;
mod staging;
mod transfer;
mod turn;
mod vetting;
mod view;
mod warm;
mod writes;

pub use call::Call;
pub use digest::directory_digest;
pub use dispatch::Workers;
pub use identity::{Access, Identity, credential_environment, login_variables, site_variables};
pub use jobs::EMPTY_DIRECTORY_MARKER;
pub use process::serve;
pub use protocol::{Event, Job, MAX_BATCH_SPANS, Outcome, Part, Piece, Question};
pub use shares::{Slot, Work};
pub use turn::{Turn, is_preemption};
