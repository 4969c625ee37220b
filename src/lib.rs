//! sidefs gives tasks their side files and archives lazily, from one node-wide cache.
//!
//! The product is the `sidefs` command; this library is its inside, and no stable interface. Each layer knows only
//! those below it: `cli`, `node`, `control`, `fs`, `container`, `cache`, `content`, `transfer`, `store`, `worker`,
//! `scheduler`, `prefetch`, `archive`, `source`, `resource`.

mod archive;
mod bounded;
mod cache;
mod chunks;
pub mod cli;
mod config;
mod container;
mod content;
mod control;
mod error;
mod fs;
#[cfg(test)]
mod fuzz;
mod interrupt;
mod kernel;
mod node;
mod prefetch;
mod procfs;
mod resource;
mod retry;
mod scheduler;
mod source;
mod store;
mod stored;
mod sys;
mod text;
mod transfer;
mod tree;
mod user_files;
mod users;
mod wire;
mod worker;
