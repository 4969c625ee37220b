//! `sidefs index`, and archives that are read through one.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use rustix::process::Signal;

use crate::support::*;

const MIB: usize = 1 << 20;

/// Makes `a.tgz`, `a.tar` and `a.zip` of one member `data`, each with its index. Returns the member.
fn indexed(node: &Node, size: usize) -> Vec<u8> {
    let data = random_text(size, 1);
    node.write("data", &data);
    node.sh("tar cf a.tar data; gzip -1 < a.tar > a.tgz; zip -1q a.zip data; for a in a.*; do sidefs index $a; done")
        .ok();
    data
}

fn read_at(path: &Path, offset: usize, length: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    File::open(path)?.read_exact_at(&mut bytes, offset as u64).map(|()| bytes)
}

fn flip(path: &Path, offset: u64) {
    let byte = read_at(path, offset as usize, 1).unwrap()[0];
    File::options().write(true).open(path).unwrap().write_all_at(&[!byte], offset).unwrap();
}

#[test]
fn any_range_of_any_deflate_stream_reads_right() {
    if !needs(&["python3"]) {
        return;
    }
    let (node, mut random) = (Node::start(), fastrand::Rng::with_seed(1));
    let part = |seed| [random_text(300_000, seed), random_bytes(100_000, seed), vec![0; 2 * MIB]].concat();
    let data: Vec<u8> = (0..4).flat_map(part).collect();
    node.write("data", &data);
    // Dynamic, fixed and stored blocks; tiny blocks; flushes; many streams, some empty, with names and padding.
    let script = "import gzip, zlib
tar = open('a.tar', 'rb').read()
def pack(level=6, memory=8, strategy=0, step=1 << 30):
    z = zlib.compressobj(level, 8, 31, memory, strategy)
    parts = (z.compress(tar[at:at + step]) + z.flush(zlib.Z_SYNC_FLUSH) for at in range(0, len(tar), step))
    return b''.join(parts) + z.flush()
many = b''.join(gzip.compress(tar[at:at + 700001]) + gzip.compress(b'') for at in range(0, len(tar), 700001))
for n, packed in enumerate([pack(), pack(0), pack(memory=1), pack(strategy=zlib.Z_FIXED), pack(step=70001), many + bytes(900)]):
    open(f'{n}.tgz', 'wb').write(packed)";
    node.write("pack.py", script);
    node.sh("tar cf a.tar data; python3 pack.py; gzip -c a.tar > 6.tgz").ok();
    for number in 0..7 {
        node.sh(&format!("sidefs index {number}.tgz")).ok();
        let member = node.create(&format!("--fetch demand --archives {number}.tgz.sidefs#e")).join("e/data");
        for _ in 0..20 {
            let (offset, length) = (random.usize(..data.len() - 9000), random.usize(1..9000));
            assert!(read_at(&member, offset, length).unwrap() == data[offset..][..length], "{number} at {offset}");
        }
        assert!(fs::read(member).unwrap() == data, "{number}");
    }
}

#[test]
fn a_deep_read_fetches_little_and_the_index_is_small() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    let data = indexed(&node, 16 * MIB);
    for archive in ["a.tgz", "a.tar", "a.zip"] {
        let index = format!("{archive}.sidefs");
        let size = |name: &str| node.path(name).metadata().unwrap().len();
        assert!(size(&index) * 100 <= size(archive) * 3, "{index}: {}", size(&index));
        origin.copy(&node, &[archive, &index]);
        let mut workdir = Default::default();
        let (_, created) =
            origin.traffic(|| workdir = node.create(&format!("--fetch demand --archives {}#e", origin.url(&index))));
        assert!(created <= 4200, "{created}");
        let offset = 13 * MIB + 5;
        let read = || assert!(read_at(&workdir.join("e/data"), offset, 100).unwrap() == data[offset..][..100]);
        let (requests, bytes) = origin.traffic(read);
        assert!(requests <= 12 && bytes < 1_500_000, "{archive}: {requests} requests, {bytes} bytes");
    }
}

#[test]
fn an_archive_that_no_longer_matches_is_an_error() {
    if !needs(&["zip"]) {
        return;
    }
    let node = Node::start();
    let data = indexed(&node, 2 * MIB);
    for archive in ["a.tgz", "a.tar", "a.zip"] {
        let run = |options: &str, task: &str| {
            node.sh(&format!("sidefs run {options} --archives {archive}.sidefs#e -- {task}"))
        };
        run("", "cmp e/data $PWD/data").ok();
        flip(&node.path(archive), 700_000);
        let outcome =
            run("", "sh -c 'cat e/data; true'").exits(125).says(&["no longer matches its index", "sidefs index"]);
        assert!(outcome.stdout.len() < data.len() && data.starts_with(outcome.stdout.as_bytes()));
        run("--fetch background", "sleep 0.5").ok();
        run("--fetch eager", "true").fails(&["no longer matches its index"]);
        node.sh(&format!("echo >> {archive}")).ok();
        run("", "true").exits(125).says(&["no longer matches its index", "bytes instead of"]);
        node.sh(&format!("rm {archive}")).ok();
        run("", "true").exits(125).says(&["its archive", archive, "together"]);
    }
}

#[test]
fn a_damaged_index_never_gives_wrong_bytes() {
    if !needs(&["zip"]) {
        return;
    }
    let node = Node::start();
    indexed(&node, 2 * MIB);
    let good = fs::read(node.path("a.tgz.sidefs")).unwrap();
    let run = || node.sh("sidefs run --archives b.sidefs#e -- cmp e/data $PWD/data");
    for offset in (0..100).step_by(9).chain((100..good.len()).step_by(good.len() / 12)) {
        node.write("b.sidefs", &good);
        flip(&node.path("b.sidefs"), offset as u64);
        let outcome = run().run();
        let refused = outcome.stderr.contains("damaged") || outcome.stderr.contains("named as an index");
        assert!(outcome.stdout.is_empty() && (refused || offset > 100 && outcome.code == 0), "{offset}: {outcome:?}");
    }
    node.write("b.sidefs", &good[..good.len() - 1]);
    run().fails(&["index is damaged", "bytes instead of"]);
    node.write("b.sidefs", [&good[..13], &[2], &good[14..]].concat());
    run().fails(&["format 2", "Upgrade"]);
    node.write("b.sidefs", "");
    run().fails(&["named as an index"]);
    node.write("renamed", &good);
    node.sh("sidefs run --archives renamed -- ls renamed/").fails(&["it is an index", ".sidefs"]);
}

#[test]
fn an_index_of_format_1_stays_readable() {
    let (node, fixtures) = (Node::start(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats"));
    for archive in ["sample.tgz", "sample.zip"] {
        let task = "cd e; readlink link; stat -c %Y dir/small; cat dir/small; cksum < large";
        let output =
            node.sidefs(["run", "--archives", &format!("{fixtures}/{archive}.sidefs#e"), "sh", "-ec", task]).ok();
        let large = shell("seq 70000 | cksum").ok();
        assert_eq!(output, format!("dir/small\n1700000000\nsmall\n{large}"));
    }
}

#[test]
fn the_pair_is_public_only_if_both_files_are() {
    if !needs_root() || !needs(&["zip"]) {
        return;
    }
    let node = Node::start();
    indexed(&node, 1000);
    let uri = format!("file://{}", node.path("a.tgz.sidefs").display());
    for (modes, expected) in
        [("644 644", "public"), ("600 644", "private"), ("644 600", "private"), ("644 644", "public")]
    {
        node.sh(&format!("set {modes}; chmod $1 a.tgz; chmod $2 a.tgz.sidefs")).ok();
        let workdir = node.create(&format!("--archives {uri}#e"));
        assert_eq!(node.entry(&workdir, "e")["visibility"], expected, "{modes}");
        let mut other = node.sh_as(User::BOB, &format!("sidefs run --archives {uri}#e -- wc -c e/data"));
        assert_eq!(other.run().code == 0, expected == "public", "{modes}");
    }
    node.sh(&format!("chmod 600 a.tgz; sidefs run --visibility public --archives {uri} true"))
        .fails(&["its archive", "public"]);
    node.sh("sidefs index a.tgz").ok();
    assert_eq!(node.path("a.tgz.sidefs").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn the_pair_can_be_moved_staged_and_pinned() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    indexed(&node, MIB);
    node.sh("mkdir indexes; mv a.tgz 'ä b%20?.tgz'; sidefs index ä* --output indexes/x.sidefs").ok();
    let compare = "-- cmp e/data $PWD/data";
    node.sh(&format!("sidefs run --archives indexes/x.sidefs#e {compare}")).ok();
    node.sh("sidefs manifest --archives indexes/x.sidefs#e --checksum --stage staged > staged.json").ok();
    origin.put("deep/x.sidefs", fs::read(node.path("indexes/x.sidefs")).unwrap());
    origin.put("deep/ä b%20?.tgz", fs::read(node.path("ä b%20?.tgz")).unwrap());
    node.sh(&format!("rm -r indexes ä*; sidefs run --manifest staged.json {compare}")).ok();
    node.sh(&format!(
        "sidefs manifest --archives {}#e > job.json; sidefs prefetch --manifest job.json",
        origin.url("deep/x.sidefs")
    ))
    .ok();
    node.restart();
    assert_eq!(origin.traffic(|| drop(node.sh(&format!("sidefs run --manifest job.json {compare}")).ok())), (0, 0));
    node.sh("sidefs cache verify").ok();
    node.sh("mv a.zip v2.zip; mv a.zip.sidefs v2.zip.sidefs").ok();
    node.sh(&format!("sidefs run --archives v2.zip.sidefs#e {compare}")).ok();
}

#[test]
fn nothing_is_discovered_and_nothing_but_an_index_is_replaced() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin) = (Node::start(), Origin::start());
    indexed(&node, 200_000);
    origin.copy(&node, &["a.tgz", "a.tgz.sidefs"]);
    origin.intercept(|request| request.target.ends_with(".sidefs").then_some(Trouble::Stall));
    node.sh(&format!("sidefs run --archives {}#e -- cmp e/data $PWD/data", origin.url("a.tgz"))).ok();
    let before = node
        .sh("echo notes > notes.sidefs; head -c 5000 a.tgz > cut.tgz; cp a.zip bad.zip; cksum * 2> /dev/null; ls -A")
        .run()
        .stdout;
    let refusals = [
        ("a.tgz --output a.tgz", "must end in `.sidefs`"),
        ("a.tgz --output notes.sidefs", "is not an index"),
        ("a.tgz --output absent/a.sidefs", "No such file"),
        ("absent.tgz", "No such file"),
        ("data", "not an archive"),
        ("cut.tgz", "cut off"),
        ("bin", "not a regular file"),
        ("http://127.0.0.1/a.tgz", "not a local path"),
    ];
    for (arguments, cause) in refusals {
        node.sh(&format!("sidefs index {arguments}")).fails(&[cause]);
    }
    assert_eq!(node.sh("true; cksum * 2> /dev/null; ls -A").run().stdout, before);
    flip(&node.path("bad.zip"), 5000);
    node.sh("sidefs index bad.zip").fails(&["the member `data`", "damaged"]);
}

#[test]
fn reads_outlast_kills_and_lost_cache_files() {
    if !needs(&["zip"]) {
        return;
    }
    let node = Node::start();
    let data = indexed(&node, 8 * MIB);
    let member = node.create("--archives a.tgz.sidefs#e").join("e/data");
    for (step, lost) in [".raw", ".index", ".pack", ".table", ".log"].into_iter().enumerate() {
        let offset = step * 3 * MIB / 2;
        assert!(read_at(&member, offset, 5000).unwrap() == data[offset..][..5000]);
        node.cache_files(lost).iter().for_each(|file| drop(fs::remove_file(file)));
        if step % 2 == 1 {
            signal(node.server_pid(), Signal::KILL);
        }
    }
    assert!(fs::read(member).unwrap() == data);
}

#[test]
fn a_huge_stored_zip_member_is_read_in_place_and_still_checked() {
    if !needs(&["zip"]) {
        return;
    }
    let (node, origin, data) = (Node::start(), Origin::start(), random_bytes(40 * MIB, 1));
    node.write("model", &data);
    node.sh("zip -0q m.zip model").ok();
    origin.copy(&node, &["m.zip"]);
    let model = node.create(&format!("--fetch demand --archives {}#e", origin.url("m.zip"))).join("e/model");
    let (_, bytes) = origin.traffic(|| assert!(read_at(&model, 30 * MIB, 100).unwrap() == data[30 * MIB..][..100]));
    assert!(bytes < MIB as u64, "{bytes}");
    assert!(fs::read(model).unwrap() == data);
    assert!(node.resources()[0]["disk_bytes"].as_u64().unwrap() < 41 * MIB as u64);

    flip(&node.path("m.zip"), 20 << 20);
    let damage = ["the member `model`", "expected CRC"];
    node.sh("sidefs run --archives m.zip#e -- sh -c 'cat e/model > /dev/null; true'").exits(125).says(&damage);
    node.sh("sidefs cache clean").ok();
    for _ in 0..2 {
        node.sh("sidefs prefetch --archives m.zip").fails(&damage);
    }
    node.sh("sidefs run --archives m.zip#e -- head -c 1 e/model").fails(&damage);
}

#[test]
fn a_bad_copy_of_the_archive_does_not_spoil_the_digest_of_its_index() {
    if !needs(&["zip"]) {
        return;
    }
    let node = Node::start();
    indexed(&node, MIB);
    node.sh("mkdir mirror; cp a.tar* mirror").ok();
    flip(&node.path("mirror/a.tar"), 5000);
    node.sh("for d in . mirror; do sidefs manifest --checksum --archives $d/a.tar.sidefs#e > $d/m.json; done").ok();
    let spoilt = node.create("--manifest mirror/m.json --fetch background");
    eventually("the mirror is fetched", || node.entry(&spoilt, "e")["state"] == "complete");
    node.sh("sidefs run --manifest m.json -- cmp e/data $PWD/data").ok();
}

#[test]
fn a_large_member_among_very_many_tiny_ones_still_has_restart_points() {
    let (node, origin, mut tar) = (Node::start(), Origin::start(), tar::Builder::new(Vec::new()));
    let tiny = (0..20_000).map(|seed| (hex::encode(random_bytes(8, seed)), Vec::new()));
    for (name, content) in tiny.chain([("model".into(), random_bytes(4 * MIB, 1))]) {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, name, &content[..]).unwrap();
    }
    node.write("a.tar", tar.into_inner().unwrap());
    node.sh("gzip -1 a.tar; sidefs index a.tar.gz").exits(0).says(&["The index is large"]);
    origin.copy(&node, &["a.tar.gz", "a.tar.gz.sidefs"]);
    let read =
        format!("sidefs run --fetch demand --archives {}#e -- tail -c 10 e/model", origin.url("a.tar.gz.sidefs"));
    let (_, bytes) = origin.traffic(|| drop(node.sh(&read).ok()));
    assert!(bytes < MIB as u64, "{bytes}");
}

#[test]
fn a_member_that_claims_more_than_the_disk_evicts_nothing() {
    if !needs(&["python3"]) {
        return;
    }
    let node = Node::start();
    let pack = "import zipfile\nwith zipfile.ZipFile('a.zip', 'w', 8) as z: z.writestr('m', 'x'); z.filelist[0].file_size = 2**40 - 1";
    node.write("pack.py", pack);
    node.sh("python3 pack.py; sidefs prefetch --files pack.py").ok();
    node.sh("sidefs run --archives a.zip#e -- cat e/m").fails(&[]);
    assert_eq!(node.resources().len(), 2);
}
