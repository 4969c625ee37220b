use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::pages::Pages;
use super::*;
use crate::archive::{Builder, Coding, Member};
use crate::fuzz::{BINARY_TOKENS, check, fuzz};

fn extent(file_offset: u64, store_offset: u64, length: u64) -> Extent {
    Extent { file_offset, store_offset, length }
}

fn span(pack: Range<u64>, coding: Coding) -> Span {
    Span { raw: pack.start + 1..pack.end + 2, pack, crc32: 7, coding }
}

/// Has one of everything that a table can hold.
fn sample() -> Table {
    let (mut builder, time) = (Builder::default(), Some(Time { seconds: -5, nanoseconds: 6 }));
    let members = [
        ("d/e/replaced", Member::Fifo),
        ("d/e/replaced", Member::File { size: 10, data: Data::Flat(Store::Pack, 0) }),
        ("d/hard", Member::HardLink(b"d/e/replaced")),
        ("huge", Member::File { size: 1 << 30, data: Data::InPlace(1) }),
        ("link", Member::Symlink(b"d/e")),
        (
            "sparse",
            Member::Sparse { size: 99, store: Store::Raw, extents: [extent(0, 9, 5), extent(50, 14, 5)].into() },
        ),
    ];
    members.into_iter().for_each(|(path, member)| builder.add(path.as_bytes(), time, member).unwrap());
    let spans = vec![
        span(0..10, Coding::Member { compressed_size: 3, method: 8 }),
        span(10..11, Coding::InPlace { size: 1 << 30 }),
        span(11..20, Coding::Deflate { bit: 7, window: 4..8 }),
    ];
    let (digests, profile) = (Some(Digests::new(9, vec![[3; 16]])), vec![(Store::Pack, 1..2), (Store::Raw, 3..4)]);
    Table { spans, pack_size: 20, whole_pack_crc: Some(0), digests, profile, ..builder.finish() }
}

/// A table that is too large for the cache of pages, with one span of ten bytes for each file.
fn large() -> (Table, File) {
    let mut builder = Builder::default();
    for number in 0..20_000 {
        let member = Member::File { size: 10, data: Data::Flat(Store::Pack, number * 10) };
        builder.add(format!("{}/{number}", number % 3).as_bytes(), None, member).unwrap();
    }
    let spans = (0..20_000).map(|number| span(number * 10..number * 10 + 10, Coding::InPlace { size: number }));
    let table = Table { spans: spans.collect(), pack_size: 200_000, ..builder.finish() };
    let file = stored(&table);
    (table, file)
}

fn stored(table: &Table) -> File {
    let file = tempfile::tempfile().unwrap();
    let crc = table.write(&file).unwrap();
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    assert_eq!((bytes.len() as u64, crc32fast::hash(&bytes)), (table.file_bytes(), crc));
    file
}

#[track_caller]
fn assert_same(tree: &Tree, table: &Table) {
    let nodes: Vec<Node> = (0..tree.node_count() as u32).map(|index| tree.node(index).unwrap()).collect();
    assert_eq!(nodes, table.nodes);
    assert_eq!(tree.spans(0..tree.span_count()).unwrap(), table.spans);
    assert_eq!((tree.pack_size, tree.whole_pack_crc), (table.pack_size, table.whole_pack_crc));
    assert_eq!((tree.digests.as_deref(), &*tree.profile), (table.digests.as_ref(), &table.profile));
    assert_eq!(tree.walk().map(Result::unwrap).count(), table.links.len());
    for link in table.links.iter().step_by(table.links.len().div_ceil(500)) {
        assert_eq!(tree.lookup(link.directory, table.text(&link.name)).unwrap().unwrap().0, link.node);
    }
    assert!(!tree.is_damaged());
}

#[test]
fn a_table_reads_back_as_it_was_written() {
    let table = sample();
    assert_same(&Tree::of(&table).unwrap(), &table);
    assert_same(&Tree::open(stored(&table)).unwrap(), &table);
    let (table, file) = large();
    let tree = Tree::open(file).unwrap();
    assert_same(&tree, &table);
    for (range, spans) in [(0..1, 0..1), (9..11, 0..2), (10..20, 1..2), (15..1234, 1..124), (5..1 << 40, 0..20_000)] {
        assert_eq!(tree.spans_in(&range).unwrap(), spans);
    }
    assert!(tree.spans_in(&(200_000..200_001)).unwrap().is_empty());
}

#[test]
fn nodes_know_their_places_and_paths() {
    let tree = Tree::of(&sample()).unwrap();
    let children: Vec<Child> = tree.walk().map(Result::unwrap).collect();
    let names: Vec<_> = children.iter().map(|child| String::from_utf8_lossy(&child.name)).collect();
    assert_eq!(names, ["d", "e", "replaced", "hard", "huge", "link", "sparse"]);
    assert_eq!(tree.path(children[1].index).unwrap().unwrap(), b"d/e");
    assert_eq!(tree.place(children[5].index).unwrap(), Some((Tree::ROOT, 2)));
    let replaced = children[2].index - 1;
    assert_eq!((tree.place(replaced).unwrap(), tree.path(replaced).unwrap()), (None, None));
    assert_eq!(tree.member_in(&tree.span(1).unwrap()), "huge");
    assert!([&b"a"[..], b"e", b"z"].iter().all(|name| tree.lookup(Tree::ROOT, name).unwrap().is_none()));
    let Body::File(Data::Sparse(_, extents)) = &children[6].node.body else { panic!() };
    assert_eq!(tree.extents_in(extents, &(5..51)).unwrap(), [extent(50, 14, 5)]);
    assert_eq!(tree.extents_in(extents, &(4..50)).unwrap(), [extent(0, 9, 5)]);
}

#[test]
fn a_file_that_is_spoiled_while_it_is_open_gives_errors_and_never_absent_names() {
    let spoilers: [fn(&File, u64); 3] = [
        |file, _| file.set_len(0).unwrap(),
        |file, length| file.set_len(100).and_then(|()| file.set_len(length)).unwrap(),
        |file, length| (50..length).step_by(4096).for_each(|at| file.write_all_at(b"rot", at).unwrap()),
    ];
    let (table, _) = large();
    for spoil in spoilers {
        let file = stored(&table);
        let tree = Tree::open(file.try_clone().unwrap()).unwrap();
        spoil(&file, table.file_bytes());
        assert!(!tree.is_damaged() && tree.lookup(Tree::ROOT, b"1").is_err() && tree.is_damaged());
        assert!(tree.span(9).is_err() && tree.walk().last().unwrap().is_err());
        assert_eq!(Tree::open(file).err().unwrap().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn an_unsound_record_is_refused_when_it_is_read() {
    let lies: [fn(&mut Table); 9] = [
        |table| table.links[0].node = Tree::ROOT,
        |table| table.links[1].node = table.links[0].node,
        |table| table.links[1].node = 1 << 27,
        |table| table.links[1].directory = 1,
        |table| table.links[1].name = 0..0,
        |table| table.text[0] = b'/',
        |table| table.nodes[4].body = Body::File(Data::Flat(Store::Raw, u64::MAX)),
        |table| table.spans[0].pack = 0..21,
        |table| table.digests = Some(Digests::new(1 << 60, Vec::new())),
    ];
    for (number, lie) in lies.iter().enumerate() {
        let mut table = sample();
        lie(&mut table);
        let read_all = |tree: Tree| tree.walk().try_for_each(|child| child.map(drop)).and(tree.spans(0..3));
        let fault = Tree::of(&table).map_err(Into::into).and_then(read_all).unwrap_err();
        assert!(fault.message.contains("not a sound tree"), "lie {number}: {fault}");
    }
}

#[tokio::test]
async fn a_query_is_answered_whether_or_not_its_pages_are_in_memory() {
    let (_, file) = large();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    let tree = Tree::open(file).unwrap();
    // The question hides its errors, so only the tree itself can know that it must be asked again.
    let question = |tree: &Tree| Ok((tree.span(12_345).ok().map(|span| span.pack), std::thread::current().id()));
    assert_eq!(tree.query(question).await.unwrap().0, Some(123_450..123_460));
    assert_eq!(tree.query(question).await.unwrap(), (Some(123_450..123_460), std::thread::current().id()));
}

/// What earlier releases stored for [`sample`].
fn old_sample(magic: &[u8]) -> Vec<u8> {
    let table = sample();
    let mut numbers = vec![table.nodes.len() as u64];
    let (implied, time) = (&[0][..], &[1, 9, 6][..]);
    let nodes: [(&[u64], &[u64]); _] = [
        (implied, &[0, 3, 0, 0, 0, 4]),
        (implied, &[0, 3, 0, 0, 4, 6]),
        (implied, &[0, 2, 0, 1, 6, 7]),
        (time, &[0, 0, 3]),
        (time, &[10, 2, 1, 1, 1, 0]),
        (time, &[1 << 30, 1, 1, 3, 1]),
        (time, &[3, 1, 2, 0, 18, 21]),
        (time, &[99, 1, 1, 2, 0, 2, 0, 9, 5, 50, 14, 5]),
    ];
    numbers.extend(nodes.iter().flat_map(|(mtime, rest)| mtime.iter().chain(*rest)));
    numbers.push(table.links.len() as u64);
    numbers.extend(table.links.iter().flat_map(|link| [link.name.start, link.name.end, link.node].map(u64::from)));
    numbers.push(table.text.len() as u64);
    numbers.extend(table.text.iter().map(|byte| u64::from(*byte)));
    numbers.extend([3, 1, 12, 0, 10, 7, 0, 3, 8, 11, 13, 10, 11, 7, 1, 1 << 30, 12, 22, 11, 20, 7, 2, 7, 4, 8]);
    numbers.extend([20, 1, 0, 1, 9, 1].iter().chain(&[3; 16]).chain(&[2, 1, 1, 2, 0, 3, 4]));
    numbers.iter().fold(magic.to_vec(), |bytes, number| postcard::to_extend(number, bytes).unwrap())
}

#[test]
fn an_old_table_is_converted_with_its_numbers_even_if_nothing_can_be_written() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("table");
    for (magic, scratch) in [(b"table 2\n", directory.path()), (b"table 3\n", &directory.path().join("absent"))] {
        std::fs::write(&path, old_sample(magic)).unwrap();
        let file = File::open(&path).unwrap();
        assert!(legacy::is_old(&file).unwrap());
        assert_same(&legacy::convert(&file, scratch).unwrap(), &sample());
        assert_eq!(std::fs::read(&path).unwrap(), old_sample(magic));
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
    assert!(!legacy::is_old(&stored(&sample())).unwrap());
}

#[test]
fn mutated_tables_neither_panic_nor_hang() {
    let mut payload = Vec::new();
    sample().encode(&mut payload).unwrap();
    fuzz(&payload, BINARY_TOKENS, |bytes| Tree::new(Pages::Memory(bytes.clone())).is_ok_and(|tree| check(&tree)));
    fuzz(&old_sample(b"table 3\n"), BINARY_TOKENS, |bytes| {
        legacy::decode(bytes).is_some_and(|table| Tree::of(&table).is_ok_and(|tree| check(&tree)))
    });
}
