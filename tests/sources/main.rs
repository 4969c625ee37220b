//! Each kind of source, read through the real binary from a real server.
#![allow(clippy::unwrap_used)]

mod cloud_credentials;
mod cloud_mocks;
mod cloud_tests;
mod conformance;
mod emulators;
mod hadoop_cluster;
mod hadoop_federation;
mod hadoop_secure_tests;
mod hadoop_site_files;
mod hadoop_tests;
mod http_overwrites;
mod http_replicas;
mod http_tests;
mod hub_mock;
mod hub_tests;
mod oci_helpers;
mod oci_registry;
mod oci_tests;
mod output;
mod policy;
mod s3_credentials;
mod s3_encryption;
mod s3_faults;
mod s3_mock;
mod s3_server;
mod s3_tests;
#[path = "../support/mod.rs"]
mod support;
