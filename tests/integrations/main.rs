//! sidefs under the real schedulers and runtimes.
#![allow(clippy::unwrap_used)]

mod runtimes;

mod scale;

mod slurm;

#[path = "../support/mod.rs"]
mod support;

mod yarn;
