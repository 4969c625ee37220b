//! Random trees, packed by the real programs, must come out of the mount as they come out of `tar` and `unzip`.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::support::*;

const PACKERS: [&str; 10] = [
    "tar --format=gnu -cf ../a .",
    "tar --format=pax -czf ../a .",
    "tar --format=pax --sparse --zstd -cf ../a .",
    "tar --format=gnu --sparse -cjf ../a .",
    "tar --format=pax --sparse --sparse-version=0.1 -I 'xz -1' -cf ../a .",
    "tar --format=oldgnu -cf ../a . && echo again > appended && tar -rf ../a ./appended . ",
    "zip -qry ../a.zip . && mv ../a.zip ../a",
    "find . -type l -delete; zip -qr -X - . | cat > ../a",
    "zip -qry -Z bzip2 -D ../a.zip . && mv ../a.zip ../a",
    "zip -qry -0 -fz ../a.zip . && mv ../a.zip ../a",
];

fn random_name(random: &mut fastrand::Rng, any_bytes: bool) -> OsString {
    let length = *random.choice(&[1, 3, 8, 8, 20, 60]).unwrap();
    let text: String =
        (0..length).map(|_| random.choice(['a', 'B', '7', ' ', '.', '-', '%', '#', 'é', '世']).unwrap()).collect();
    let raw = (any_bytes && random.u8(..8) == 0).then_some(0xe9);
    OsString::from_vec(format!("n{text}x").into_bytes().into_iter().chain(raw).collect())
}

fn grow(root: &Path, random: &mut fastrand::Rng, is_tar: bool) {
    let (mut directories, mut files) = (vec![root.to_owned()], Vec::<PathBuf>::new());
    fs::create_dir(root).unwrap();
    fs::write(root.join("first"), "x").unwrap();
    for _ in 0..random.usize(20..60) {
        let path = random.choice(&directories).unwrap().join(random_name(random, is_tar));
        match random.u8(..12) {
            _ if path.symlink_metadata().is_ok() || path.as_os_str().len() > 900 => {}
            0..3 => {
                fs::create_dir(&path).unwrap();
                directories.push(path);
            }
            3 => symlink(Path::new(random.choice(["", "../", "/"]).unwrap()).join(random_name(random, is_tar)), path)
                .unwrap(),
            4 if !files.is_empty() => fs::hard_link(random.choice(&files).unwrap(), path).unwrap(),
            5 if is_tar => rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o644.into()).unwrap(),
            kind => {
                let file = File::create(&path).unwrap();
                let size = *random.choice(&[0, 1, 511, 512, 513, 5000, 140_000]).unwrap();
                for hole in 0..if kind == 6 { 6 } else { 1 } {
                    file.write_all_at(&random_bytes(size, random.u64(..)), hole * 200_000).unwrap();
                }
                let age = Duration::new(random.u64(400_000_000..2_000_000_000), random.u32(..1_000_000_000));
                file.set_modified(SystemTime::UNIX_EPOCH + age).unwrap();
                files.push(path);
            }
        }
    }
}

/// Everything that a program can see of a tree, except modes.
fn describe(root: &Path, is_tar: bool) -> BTreeMap<PathBuf, String> {
    let (mut description, mut first_names) = (BTreeMap::new(), HashMap::new());
    for entry in walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        let (found, name) = (path.symlink_metadata().unwrap(), path.strip_prefix(root).unwrap().to_owned());
        let what = match found.file_type() {
            kind if kind.is_dir() => "directory".to_owned(),
            kind if kind.is_fifo() => "fifo".to_owned(),
            kind if kind.is_symlink() => format!("link of {} to {:?}", found.len(), fs::read_link(&path).unwrap()),
            _ => {
                let (crc, first) = (
                    crc32fast::hash(&fs::read(&path).unwrap()),
                    first_names.entry(found.ino()).or_insert(name.clone()),
                );
                format!("{} bytes, CRC {crc}, {} names, first {first:?}", found.len(), found.nlink())
            }
        };
        // The times of directories depend on the order of extraction, and `unzip` sets none on links.
        let time = (found.is_file() || is_tar && !found.is_dir()).then(|| (found.mtime(), found.mtime_nsec()));
        description.insert(name, format!("{what}, time {time:?}"));
    }
    description
}

#[test]
fn the_tree_equals_what_tar_and_unzip_give() {
    if !needs(&["tar", "zip", "unzip", "bzip2", "xz", "zstd"]) {
        return;
    }
    let node = Node::start();
    for (seed, packer) in (0..20).zip(PACKERS.iter().cycle()) {
        let (is_tar, case) = (packer.starts_with("tar"), node.path(&format!("case{seed}")));
        fs::create_dir(&case).unwrap();
        grow(&case.join("source"), &mut fastrand::Rng::with_seed(seed), is_tar);
        let unpacker = if is_tar { "tar -xf ../a" } else { "unzip -q ../a" };
        node.sh(&format!("cd case{seed}/source; {packer}; mkdir ../expected; cd ../expected; {unpacker}")).ok();
        let (expected, mut index) =
            (describe(&case.join("expected"), is_tar), node.sh(&format!("sidefs index case{seed}/a")));
        assert!(expected.len() > 5);
        let names = if ["--zstd", "-cjf", "xz"].iter().any(|codec| packer.contains(codec)) {
            index.fails(&["cannot be read from its middle"]);
            &["a"][..]
        } else {
            index.ok();
            &["a", "a.sidefs"]
        };
        for name in names {
            let actual = describe(&node.create(&format!("--archives case{seed}/{name}#a")).join("a/"), is_tar);
            let difference = expected.keys().chain(actual.keys()).find(|name| expected.get(*name) != actual.get(*name));
            let difference = difference.map(|path| (path, expected.get(path), actual.get(path)));
            assert_eq!(difference, None, "seed {seed}, {name}: {packer}");
        }
    }
}
