//! The real binary on real mounts.
#![allow(clippy::unwrap_used)]

mod archives;
mod debugging;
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
mod profiles;
mod recovery;
mod reloading;
mod running;
mod scratch;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
mod users;
