//! Promise 8: the cache is bounded, and what is held stays.

use std::fs;

use crate::support::*;

fn cached(node: &Node) -> String {
    let name = |resource: &serde_json::Value| resource["uri"].as_str().unwrap().rsplit('/').next().unwrap().to_owned();
    node.resources().iter().map(name).collect::<Vec<_>>().join(" ")
}

fn use_once(node: &Node, name: &str) {
    node.sh(&format!("sidefs run --files {name} -- cat {name} | cmp - {name}")).ok();
}

#[test]
fn the_longest_released_go_first_and_held_ones_never() {
    let node = Node::with_config("target_size = '1MiB'");
    for name in ["a", "b", "c", "d", "e"] {
        node.write(name, random_bytes(300 << 10, 1));
    }
    let held = node.create("--files a --fetch eager");
    ["b", "c", "b", "d"].iter().for_each(|name| use_once(&node, name));
    assert_eq!(cached(&node), "a b d");
    node.remove(&held);
    node.restart();
    use_once(&node, "e");
    assert_eq!(cached(&node), "a d e");
    let on_disk: u64 = node.sh("du -cB1 cache/v1/resources/*.raw | tail -1 | cut -f1").ok().parse().unwrap();
    assert!(node.status()["cache_bytes"] == on_disk && on_disk <= 1 << 20);

    node.sh("head -c 2M /dev/zero > zeros; tar czf small.tgz zeros").ok();
    let workdir = node.create("--archives small.tgz");
    assert_eq!(fs::read(workdir.join("small.tgz/zeros")).unwrap().len(), 2 << 20);
    assert_eq!(cached(&node), "small.tgz");
    node.remove(&workdir);
    assert!(node.cache_files("").is_empty() && node.status()["cache_bytes"] == 0);
}

#[test]
fn the_number_of_resources_is_bounded() {
    let node = Node::with_config("max_resources = 2");
    for name in ["a", "b", "c"] {
        node.write(name, name);
        use_once(&node, name);
    }
    assert_eq!(cached(&node), "b c");
}

#[test]
fn resources_can_be_prefetched_listed_and_evicted() {
    let (node, origin) = (Node::start(), Origin::start());
    node.sh(&format!("sidefs prefetch --files {},{}", origin.put("a", "1"), origin.put("b", "22"))).ok();
    let workdir = node.create(&format!("--files {}", origin.url("b")));
    let find = |name: &str| node.resources().into_iter().find(|resource| resource["uri"] == origin.url(name)).unwrap();
    let [(a, path), (b, _)] =
        ["a", "b"].map(find).map(|it| (it["id"].as_str().unwrap().to_owned(), it["path"].as_str().unwrap().to_owned()));
    assert_eq!((fs::read(&path).unwrap(), origin.bytes_sent()), (b"1".to_vec(), 3));
    node.sidefs(["cache", "evict", &a, &b]).fails(&[&b, "held"]);
    node.sidefs(["cache", "evict", "nothing"]).fails(&["no resource `nothing`"]);
    node.sidefs(["cache", "evict", &a]).ok();
    assert_eq!(errno(fs::metadata(&path)), libc::ENOENT);
    node.sh("sidefs cache clean").ok();
    assert_eq!(fs::read(workdir.join("b")).unwrap(), b"22");
    node.remove(&workdir);
    assert_eq!(node.sh("sidefs cache clean; ls mnt/files/public").ok(), "");
}

#[test]
fn the_free_space_floor_evicts_first_and_then_refuses() {
    if !needs_root() {
        return;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    sandbox.sh("mkdir cache; mount -t tmpfs -o size=20M tmpfs cache").ok();
    let node = Node::start_in(sandbox, "min_free = '10MiB'");
    node.sh(
        "for name in a b; do head -c 6M /dev/urandom > $name; done; head -c 15M /dev/zero > big; tar czf bomb.tgz big",
    )
    .ok();
    use_once(&node, "a");
    use_once(&node, "b");
    assert_eq!(cached(&node), "b");
    node.sh("sidefs run --files big -- true").exits(125).says(&["no space left", "floor is 10.0 MiB"]);
    node.sh("sidefs run --discard -- sh -c 'head -c 8M /dev/zero > scratch'").ok();
    assert!(node.status()["cache_bytes"] == 0);
    node.sh("sidefs run --discard -- sh -c 'head -c 12M /dev/zero > scratch'").fails(&["No space left"]);
    node.sh("sidefs run --archives bomb.tgz -- ls bomb.tgz/").fails(&["No space left", "floor"]);
    use_once(&node, "a");
    node.sh("sidefs unmount mnt; umount -l cache").ok();
}

#[test]
fn a_failed_disk_is_dropped_and_its_resources_fetched_again() {
    let (node, origin) = (Node::with_config("cache_dirs = ['cache', 'second']"), Origin::start());
    let names = ["a", "b", "c", "d"];
    let workdir = node.create(&format!("--fetch eager --files {}", names.map(|name| origin.put(name, name)).join(",")));
    assert_eq!(node.cache_files(".raw").len(), 2);
    node.sh("rm -r second/v1/resources").ok();
    for name in names {
        assert_eq!(fs::read_to_string(workdir.join(name)).unwrap(), name);
    }
    assert_eq!((node.cache_files(".raw").len(), origin.bytes_sent()), (4, 6));
    assert_eq!(node.status()["failed_cache_dirs"][0].as_str(), node.path("second").to_str());
    node.sh(&format!("for i in 1 2; do sidefs run --files {} -- cat e; done", origin.put("e", "e"))).ok();
}
