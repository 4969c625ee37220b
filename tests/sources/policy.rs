//! What a node's config allows, trusts and caps.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::s3_server::S3Server;
use crate::support::*;

#[test]
fn only_allowed_prefixes_are_fetched_also_behind_redirects_and_symlinks() {
    let (sandbox, origin) = (Sandbox::new(), Origin::start());
    let local = sandbox.write("data/f", "local").replace("/f", "");
    let node = Node::start_in(sandbox, &format!("allowed_prefixes = ['{}', '{local}']", origin.url("data")));
    let (inside, outside) = (origin.put("data/f", "remote"), origin.put("database/f", "no"));
    let target = outside.clone();
    origin.intercept(move |request| {
        assert!(!request.target.contains("database"));
        (request.target == "/data/moved").then(|| Trouble::Redirect(target.clone()))
    });
    assert_eq!(
        node.sh(&format!("sidefs run --files {inside}#a,data/f -- cat a f; ln -s ../config.toml data/link")).ok(),
        "remotelocal"
    );
    let climbing = [origin.url("data/../database/f"), origin.url("data/..%2Fdatabase/f")];
    for source in
        [outside, origin.url("data/moved"), "config.toml".into(), "data/link".into()].into_iter().chain(climbing)
    {
        node.sh(&format!("sidefs run --files {source} -- true")).exits(125).says(&["allowed_prefixes"]);
    }
}

#[test]
fn public_prefixes_are_read_with_the_nodes_own_credentials_for_everyone() {
    let (Some(server), true) = (S3Server::get(), needs_root()) else { return };
    let (bucket, mut sandbox) = (server.private(), Sandbox::new());
    bucket.put("policy/shared/f", "for all");
    bucket.put("policy/secret", "for the node");
    sandbox.environment.extend(server.env().into_iter().map(|(name, value)| (name.to_owned(), value)));
    let node = Node::start_in(sandbox, &format!("public_prefixes = ['{}']", bucket.url("policy/shared")));
    let run = |user, key: &str| {
        node.sh_as(
            user,
            &format!(
                "unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY; sidefs run --files {}#f -- cat f",
                bucket.url(key)
            ),
        )
    };
    for user in [User::ALICE, User::BOB] {
        assert_eq!(run(user, "policy/shared/f").ok(), "for all");
    }
    assert_eq!(run(User::ALICE, "policy/secret").exits(125).stdout, "");
    let resources = node.resources();
    assert!(resources.len() == 1 && resources[0]["visibility"] == "public");
}

#[test]
fn connections_and_bandwidth_are_capped_for_the_whole_node() {
    let (node, origin) = (Node::with_config("max_connections = 2\nmax_bandwidth = '8MB'"), Origin::start());
    let urls: Vec<String> =
        (0..4).map(|index| origin.put(&format!("f{index}"), random_bytes(3_000_000, index))).collect();
    let (open, most) = (AtomicU32::new(0), Arc::new(AtomicU32::new(0)));
    let peak = most.clone();
    origin.intercept(move |_| {
        peak.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(Duration::from_millis(20));
        open.fetch_sub(1, SeqCst);
        None
    });
    let started = Instant::now();
    node.sh(&format!("sidefs prefetch --files {}", urls.join(","))).ok();
    // A lower bound holds however busy the machine is.
    assert!(started.elapsed() >= Duration::from_millis(1500), "{:?}", started.elapsed());
    assert_eq!((most.load(SeqCst), origin.bytes_sent()), (2, 12_000_000));
}
