//! Decides who gets the node's connections, processors and memory next. No I/O happens here, and the time is an
//! argument, so the tests run it against simulated links.
//!
//! Bytes are asked for only by a [`Demand`]: some ranges, a [`Priority`] and a [`Reader`]. The one [`Scheduler`] of the
//! node turns demands into requests:
//!
//! - `backlog` keeps one file's demands, and cuts the next request from the most urgent.
//! - `link` measures an origin, and finds how long requests should be and how many it takes to fill the link.
//! - `origin` shares that among users. A blocked reader with nothing on its way always gets a request at once. The rest
//!   is served by priority, and within a priority the user with the least load goes first.
//! - `throttle` narrows a user's connections when the origin pushes back, and widens them again later.
//!
//! `pool` hands out processors and memory by the same priorities.

mod backlog;
mod demand;
mod link;
mod origin;
pub mod pool;
mod requests;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod throttle;

pub use backlog::Shape;
pub use demand::{Demand, Reader};
pub use requests::{AfterFailure, DemandId, FileId, OriginName, Request, Scheduler};

/// Whose workers fetch a file, and so whose word its measurements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Witness {
    Node,
    User(u32),
}

/// How urgently something is wanted. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A task waits for it.
    Blocking,
    /// A prefetcher expects that a task will want it soon.
    Predicted,
    /// It completes a resource, so that the task stops depending on the source.
    Fill,
}
