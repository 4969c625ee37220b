//! The real binary on real mounts.
#![allow(clippy::unwrap_used)]

mod archives;
mod debugging;
mod dialects;
mod differential;
mod eviction;
mod fetching;
mod indexes;
mod installing;
mod jobs;
mod lifecycle;
mod limits;
mod model;
mod mounting;
mod naming;
mod neighbours;
mod older_kernel;
mod origins;
mod output;
mod patience;
mod prefetching;
mod profiles;
mod recovery;
mod released;
mod reloading;
mod running;
mod scratch;
mod selecting;
mod sharing;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
mod upkeep;
mod users;
mod verdicts;
mod workers;
