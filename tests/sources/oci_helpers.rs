//! Docker's credential helpers, when they misbehave or have no login.

use std::process::Command;

use serde_json::json;

use crate::oci_registry::Registry;
use crate::support::*;

/// A node whose user has `script` as the helper for all registries, and a command that needs the login `me:secret`.
fn with_helper(config: &str, script: &str) -> Option<(Registry, Node, Command)> {
    let mut registry = Registry::start()?;
    registry.push("m", "1", &[("f", b"private")]);
    let (address, node) = (registry.serve_with_password(""), Node::with_config(config));
    node.write(".docker/config.json", json!({"credsStore": "test"}).to_string());
    node.write("bin/docker-credential-test", format!("#!/bin/sh\n{script}"));
    let run = node.sh(&format!("chmod +x bin/docker-*; sidefs run --files oci://{address}/m:1#f -- cat f"));
    Some((registry, node, run))
}

/// Has a helper and its children hold a lock for as long as any of them lives.
const HOLD_LOCK: &str = "exec 3> $HOME/lock; flock -s 3";

fn assert_killed(node: &Node) {
    assert!(node.path("lock").exists());
    eventually("the helper and its children end", || node.sh("flock -n lock true").run().code == 0);
}

/// This waits for the whole minute.
#[test]
fn a_helper_that_hangs_is_named_and_killed_with_its_children() {
    let script = format!("{HOLD_LOCK}; sleep 600 & wait");
    let Some((_registry, node, mut run)) = with_helper("retry_for = '0s'", &script) else { return };
    run.exits(125).says(&["`docker-credential-test` gave no answer for 60s"]);
    assert_killed(&node);
}

#[test]
fn a_helper_that_floods_is_named_and_killed_with_its_children() {
    // It outlives the closing of its output.
    let script = format!("{HOLD_LOCK}; yes hidden | head -c 50M; sleep 100 & wait");
    let Some((_registry, node, mut run)) = with_helper("", &script) else { return };
    let outcome = run.exits(125).says(&["`docker-credential-test` printed more than 1.0 MiB"]);
    assert!(!outcome.stderr.contains("hidden"), "{outcome:#?}");
    assert_killed(&node);
}

#[test]
fn a_helper_that_has_no_login_leaves_it_to_the_next_file() {
    let script = "echo credentials not found in native keychain; exit 1";
    let Some((mut registry, node, mut run)) = with_helper("", script) else { return };
    run.exits(125).says(&["no login"]);
    let address = registry.serve_with_password("");
    let auths = json!({"auths": {&address: {"username": "me", "password": "secret"}}});
    node.write(".config/containers/auth.json", auths.to_string());
    assert_eq!(node.sh(&format!("sidefs run --files oci://{address}/m:1#f -- cat f")).ok(), "private");
}
