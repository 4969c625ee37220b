//! Input past a stated limit is refused without much time or memory, and one user cannot stop another.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::support::*;

#[test]
fn archives_past_a_limit_are_refused_by_their_headers() {
    let node = Node::start();
    let tar = |path: &str, size: u64| {
        let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(size);
        builder.append_data(&mut header, path, &b""[..]).unwrap();
        builder.into_inner().unwrap()
    };
    // Only the end records of a zip64 that claims three million members.
    let numbers = |values: &[u64]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>();
    let zip = [
        &b"PK\x06\x06"[..],
        &numbers(&[44]),
        &[45, 0, 45, 0],
        &numbers(&[0, 3_000_000, 3_000_000, 0, 0]),
        b"PK\x06\x07\0\0\0\0",
        &numbers(&[0]),
        &[1, 0, 0, 0],
        b"PK\x05\x06\0\0\0\0",
        &[0xff; 12],
        &[0, 0],
    ];
    let cases = [
        (tar("huge", 2 << 40), "1 TiB"),
        (tar(&"d/".repeat(3000), 0), "longer than"),
        (zip.concat(), "more than 2097152 members"),
    ];
    for (archive, limit) in cases {
        node.write("a", archive);
        node.sh("sidefs prefetch --archives a").fails(&[limit]);
    }
    assert!(node.peak_mib() < 150.0);
}

#[test]
fn jobs_past_a_limit_are_refused_before_any_source_is_asked() {
    let (node, origin) = (Node::start(), Origin::start());
    node.sh("truncate -s 10G m.json; ulimit -v 1000000; sidefs run --manifest m.json -- true")
        .exits(125)
        .says(&["16.0 MiB"]);
    let items: Vec<String> =
        (0..20_001).map(|index| format!("{{\"uri\": \"{}\"}}", origin.url(&index.to_string()))).collect();
    node.write("m.json", format!("{{\"version\": 1, \"resources\": [{}]}}", items.join(",")));
    node.sh("sidefs run --manifest m.json -- true").exits(125).says(&["at most 20000 entries"]);
    node.sh("truncate -s 2T big; sidefs run --fetch demand --files big -- true").exits(125).says(&["1 TiB"]);
    assert!(origin.requests() == 0 && node.peak_mib() < 150.0);
}

#[test]
fn a_users_flood_of_stalled_clients_stops_nobody_else() {
    if !needs_root() {
        return;
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit, maximum: limit },
    )
    .unwrap();
    let node = Node::start();
    let stall = |_| {
        let mut connection = UnixStream::connect(node.path("mnt/control")).unwrap();
        let _ = connection.write_all(&[0, 0, 1, 0, b'{']);
        connection
    };
    let flood: Vec<UnixStream> = (0..1100).map(stall).collect();
    node.sh("sidefs status").fails(&["at most 1024"]);
    assert_eq!(node.sh_as(User::ALICE, "echo hers > f; sidefs run --files f -- cat f").ok(), "hers");
    drop(flood);
    eventually("the user is served again", || node.sh("sidefs status").run().code == 0);
}
