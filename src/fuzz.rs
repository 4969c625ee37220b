//! Seeded mutation of valid input, for the parsers written here: none may panic or hang. `FUZZ_ROUNDS` makes it longer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::archive::{self, Present, Table, Tree, index};
use crate::error::Result;
use crate::resource::hadoop::Properties;
use crate::resource::{Declaration, Kind, manifest};

/// Calls `parse` on mutations of `sample`, and checks that they reach both outcomes.
pub fn fuzz(sample: &[u8], tokens: &[&[u8]], parse: impl Fn(&mut Vec<u8>) -> bool) {
    assert!(parse(&mut sample.to_vec()), "the sample itself must be valid");
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap());
    let occupied: Vec<usize> = (0..sample.len()).filter(|at| sample[*at] != 0).collect();
    let mut accepted = 0;
    for seed in 0..rounds {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), sample.to_vec());
        for _ in 0..random.usize(1..4) {
            let (at, token) = (
                (random.choice(&occupied).unwrap() + random.usize(..3)).min(bytes.len()),
                random.choice(tokens).unwrap(),
            );
            let end = bytes.len().min(at + token.len());
            match random.u8(..16) {
                0 => bytes.truncate(at),
                1..4 => drop(bytes.splice(at..at, token.iter().copied())),
                4..9 => drop(bytes.splice(at..end, token.iter().copied())),
                _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte = random.u8(..)),
            }
        }
        accepted += u64::from(parse(&mut bytes));
    }
    assert!(accepted > 0 && accepted < rounds, "{accepted} of {rounds} were accepted");
}

fn file_of(bytes: &[u8]) -> File {
    let file = File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn unpack(bytes: &[u8]) -> Result<Table> {
    let (raw, pack) = (file_of(bytes), file_of(&[]));
    let table = archive::unpack(&Present(&raw, bytes.len() as u64), Some(&pack), "a", None)?;
    table.spans.iter().try_for_each(|span| span.extract(&raw, None, &pack, || Ok(())).map(drop))?;
    Ok(table)
}

/// Reads all of a tree, and returns whether it is sound. Every name that is listed must be a single part of a path.
pub fn check(tree: &Tree) -> bool {
    for child in tree.walk().flatten() {
        let name = &child.name[..];
        assert!(![&b""[..], b".", b".."].contains(&name) && !name.contains(&b'/') && !name.contains(&0));
        if let Ok(Some((directory, _))) = tree.place(child.index) {
            let _ = (tree.lookup(directory, name), tree.path(child.index));
        }
    }
    tree.spans_in(&(0..tree.pack_size)).and_then(|numbers| tree.spans(numbers)).is_ok() && !tree.is_damaged()
}

/// A table that was made here must be sound, and each of its names must lead to its own node.
fn check_made(table: &Table) {
    let tree = Tree::of(table).unwrap();
    assert!(check(&tree));
    for directory in tree.walk().map(|child| child.unwrap().index).chain([Tree::ROOT]) {
        for child in tree.children(directory, 0).map(Result::unwrap) {
            assert_eq!(tree.lookup(directory, &child.name).unwrap(), Some((child.index, child.node)));
        }
    }
}

pub const BINARY_TOKENS: &[&[u8]] =
    &[b"../", b"/", b"77777777777", &[0xff; 4], &[0xff; 8], &[0; 4], b"99999999999999999999", b"-1"];

fn sample_tar() -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let header = |kind, size| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header
    };
    let sparse: [(&str, &[u8]); 3] =
        [("mtime", b"-1.5"), ("GNU.sparse.size", b"100"), ("GNU.sparse.map", b"10,2,90,2")];
    builder.append_pax_extensions(sparse).unwrap();
    builder.append_data(&mut header(tar::EntryType::Regular, 4), "d/sparse", &b"abcd"[..]).unwrap();
    builder.append_pax_extensions([("GNU.sparse.major", &b"1"[..]), ("GNU.sparse.realsize", b"100")]).unwrap();
    let mut map = b"2\n10\n2\n90\n2\n".to_vec();
    map.resize(516, 0);
    builder.append_data(&mut header(tar::EntryType::Regular, 516), "d/lines", &map[..]).unwrap();
    let mut old_sparse = header(tar::EntryType::GNUSparse, 2);
    let fields = old_sparse.as_gnu_mut().unwrap();
    fields.set_real_size(100);
    fields.sparse[0].set_offset(10);
    fields.sparse[0].set_length(2);
    builder.append_data(&mut old_sparse, "d/old", &b"ab"[..]).unwrap();
    builder.append_data(&mut header(tar::EntryType::Char, 0), "d/device", &b""[..]).unwrap();
    builder.append_link(&mut header(tar::EntryType::Symlink, 0), "link", "d").unwrap();
    builder.append_link(&mut header(tar::EntryType::Link, 0), "hard", "link/sparse").unwrap();
    builder
        .append_data(&mut header(tar::EntryType::Regular, 1), format!("link/{}", "n".repeat(120)), &b"x"[..])
        .unwrap();
    builder.into_inner().unwrap()
}

#[test]
fn tars() {
    let sample = sample_tar();
    let headers: Vec<usize> =
        (0..sample.len()).step_by(512).filter(|at| sample[at + 257..].starts_with(b"ustar")).collect();
    fuzz(&sample, BINARY_TOKENS, |bytes| {
        // With true checksums, or hardly any mutation would get past them.
        for block in headers.iter().map(|at| *at..at + 512) {
            if let Some(block) = bytes.get_mut(block) {
                block[148..156].fill(b' ');
                let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
                block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
            }
        }
        unpack(bytes).inspect(check_made).is_ok()
    });
}

#[test]
fn compressed_tars() {
    let tar = sample_tar();
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    std::io::Write::write_all(&mut lz4, &tar).unwrap();
    let skippable_frame = b"\x50\x2a\x4d\x18\x01\0\0\0x";
    for stream in [lz4.finish().unwrap(), zstd::encode_all(&tar[..], 1).unwrap()] {
        let sample = [skippable_frame, &stream[..], b"stray bytes"].concat();
        fuzz(&sample, BINARY_TOKENS, |bytes| unpack(bytes).inspect(check_made).is_ok());
    }
}

#[test]
fn zips() {
    let mut sample = Vec::new();
    let mut writer = rawzip::ZipArchiveWriter::new(&mut sample);
    for name in ["d/one", "d/e/two", "é"] {
        let (mut entry, settings) = writer.new_file(name).start().unwrap();
        let mut data = settings.wrap(&mut entry);
        std::io::Write::write_all(&mut data, name.as_bytes()).unwrap();
        let (_, descriptor) = data.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    writer.finish().unwrap();
    fuzz(&sample, BINARY_TOKENS, |bytes| unpack(bytes).inspect(check_made).is_ok());
}

#[test]
fn index_tables() {
    fuzz(&index::encode_table(&unpack(&sample_tar()).unwrap()).unwrap(), BINARY_TOKENS, |bytes| {
        index::decode_table(bytes, 0, 0).inspect(check_made).is_ok()
    });
}

const TEXT_TOKENS: &[&[u8]] =
    &[b"#", b",", b"*", b"${a}", b"${", b"%2F", b"%00", b"/../", b"://", b"@", "é".as_bytes(), b"-9223372036854775808"];

fn usable(declarations: Result<Vec<Declaration>>) -> bool {
    let names = declarations
        .and_then(|all| all.iter().map(|it| it.check().and_then(|()| it.entry_name())).collect::<Result<Vec<_>>>());
    let inside =
        |name: &String| Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)));
    names.inspect(|names| assert!(names.iter().all(inside), "{names:?}")).is_ok()
}

fn with_path<T>(bytes: &[u8], action: impl FnOnce(&Path) -> T) -> T {
    let file = file_of(bytes);
    action(crate::sys::by_descriptor(&file).as_ref())
}

#[test]
fn resource_lists() {
    fuzz(b"http://me:pw@host:80/a%20b?q#x/y,dir/*.jar,s3a://bucket/key,~/f#n", TEXT_TOKENS, |bytes| {
        usable(
            String::from_utf8_lossy(bytes)
                .split(',')
                .map(|item| Declaration::parse(item, Kind::File, Path::new("/")))
                .collect(),
        )
    });
}

#[test]
fn manifests() {
    let sample = br#"{"version":1,"resources":[{"uri":"file:///some/where/a.jar#name","type":"pattern","pattern":"(a|b).*","mtime_ms":5}]}"#;
    fuzz(sample, TEXT_TOKENS, |bytes| usable(with_path(bytes, |path| manifest::read(path, Path::new("/")))));
}

#[test]
fn job_configurations() {
    let sample = br#"<configuration><property name="a" value="/some/where"/><property name="fs.defaultFS" value="hdfs://host"/>
        <property name="mapred.cache.files" value="${a}/one#1,${a}/two"/><property name="mapred.cache.files.timestamps" value="1,2"/></configuration>"#;
    fuzz(sample, TEXT_TOKENS, |bytes| {
        let mut properties = Properties::default();
        usable(
            with_path(bytes, |path| properties.add_file(path)).and_then(|()| properties.declarations(Path::new("/"))),
        )
    });
}
