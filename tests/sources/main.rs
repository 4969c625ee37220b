//! Each kind of source, read through the real binary from a real server.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod s3_faults;
mod s3_mock;
mod s3_server;
mod s3_tests;
