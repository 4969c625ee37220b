//! The real binary against real servers.
#![allow(clippy::unwrap_used)]

mod hadoop_cluster;
mod hadoop_secure_tests;
mod hadoop_tests;
#[path = "../support/mod.rs"]
mod support;
