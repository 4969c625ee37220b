//! Zips, jars and wheels: the central directory now, each member when it is read.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use jiff::tz::TimeZone;
use rawzip::extra_fields::ExtraFieldId;
use rawzip::{ReaderAt, ZipFileHeaderRecord, ZipLocator};
use regex_lite::Regex;

use super::inflate::Inflater;
use super::span::Slice;
use super::{Builder, Coding, Data, Input, MAX_UNPACKED_BYTES, Member, Span, Store, Time, Tree};
use super::{cut_off, damaged, decoding_fault, refused_member};
use crate::error::{Cause, Fault, Result};

/// The end record with the longest comment, and room for its zip64 companions.
pub const TAIL_BYTES: u64 = 66 << 10;
pub const LOCAL_HEADER_BYTES: usize = 30;
const BUFFER_BYTES: u64 = 256 << 10;
/// A stored member of this size is read where it lies, without waiting for the rest of it.
const IN_PLACE_BYTES: u64 = 32 << 20;
pub(super) const STORED: u16 = 0;
pub(super) const DEFLATE: u16 = 8;
const DEFLATE64: u16 = 9;
const BZIP2: u16 = 12;
const ZSTD: u16 = 93;
const XZ: u16 = 95;

/// Only a hint, to start fetching the right end.
pub fn is_likely(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    [".zip", ".jar", ".whl", ".war", ".egg"].iter().any(|suffix| name.ends_with(suffix))
}

struct Fetching<'a, I>(&'a I);

impl<I: Input> ReaderAt for Fetching<'_, I> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = self.0.size().saturating_sub(offset).min(buffer.len() as u64);
        if length > 0 {
            self.0.need(offset..offset + length)?;
            FileExt::read_exact_at(self.0.file(), &mut buffer[..length as usize], offset)?;
        }
        Ok(length as usize)
    }
}

pub(super) fn index(input: &impl Input, head: &[u8], name: &str, pattern: Option<&str>) -> Result<Tree> {
    let size = input.size();
    let mut buffer = vec![0; BUFFER_BYTES as usize];
    input.need(size.saturating_sub(TAIL_BYTES)..size)?;
    let locator = ZipLocator::new().max_search_space(TAIL_BYTES);
    let archive = locator
        .locate_in_reader(Fetching(input), &mut buffer[..TAIL_BYTES as usize], size)
        .map_err(|(_, error)| fetch_fault(error).unwrap_or_else(|_| not_a_zip(head)))?;
    if archive.entries_hint() > Tree::MAX_NODES as u64 {
        return Err(super::too_many_members());
    }
    let directory_offset = archive.directory_offset();
    input.expect(directory_offset.min(size)..size)?;

    let wanted = pattern.map(|pattern| Regex::new(&format!("^(?s:{pattern})$"))).transpose().map_err(Fault::other)?;
    let (mut builder, zone, mut starts) = (Builder::default(), TimeZone::system(), vec![directory_offset]);
    builder.expect(archive.entries_hint().min((size - directory_offset.min(size)) / 46) as usize);
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(|error| fetch_fault(error).unwrap_or_else(damaged))? {
        starts.push(record.local_header_offset());
        let raw_path = record.file_path();
        let path = path_of(&record, raw_path.as_bytes());
        if wanted.as_ref().is_none_or(|wanted| wanted.is_match(&path)) {
            add(&mut builder, &record, path.as_bytes(), mtime_of(&record, &zone))?;
        }
    }
    // Writers without zip64 let the count wrap.
    let (found, stated) = (starts.len() as u64 - 1, archive.entries_hint());
    if found != stated && found % 0x1_0000 != stated && !(stated == 0xffff && found > stated) {
        return Err(damaged(format!("its directory lists {found} of {stated} members")));
    }
    if pattern.is_some() {
        builder.add(name.as_bytes(), None, Member::File { size, data: Data::Flat(Store::Raw, 0) })?;
    }
    let mut tree = builder.finish()?;
    starts.sort();
    let mut next = 0;
    for member in &mut tree.spans {
        // Members are mostly listed in the order in which they lie.
        next = if starts[next] == member.raw.start
            && starts.get(next + 1).is_some_and(|start| *start > member.raw.start)
        {
            next + 1
        } else {
            starts.partition_point(|start| *start <= member.raw.start)
        };
        member.raw.end = starts
            .get(next)
            .copied()
            .filter(|end| *end <= size)
            .ok_or_else(|| damaged("a member lies past its end"))?;
    }
    Ok(tree)
}

fn add(builder: &mut Builder, record: &ZipFileHeaderRecord<'_>, path: &[u8], mtime: Option<Time>) -> Result<()> {
    if path.ends_with(b"/") {
        return builder.add(path, mtime, Member::Directory);
    }
    let (size, method) = (record.uncompressed_size_hint(), record.compression_method().as_u16());
    if record.flags().is_encrypted() {
        return Err(refused_member(path, "is encrypted"));
    }
    if ![STORED, DEFLATE, DEFLATE64, BZIP2, ZSTD, XZ].contains(&method) {
        return Err(refused_member(path, format!("uses the unsupported compression method {method}")));
    }
    // Nothing ever reads an empty member, so this is the only chance to check it.
    if size == 0 && record.crc32() != 0 {
        return Err(refused_member(path, "is empty but has the checksum of some content"));
    }
    let (compressed_size, is_link) = (record.compressed_size_hint(), record.mode().is_symlink() && size > 0);
    let tree = &mut builder.tree;
    let (coding, data, length) = match method {
        STORED if size >= IN_PLACE_BYTES && size == compressed_size => {
            (Coding::InPlace { size }, Data::InPlace(tree.spans.len() as u32), 1)
        }
        _ => (Coding::Member { compressed_size, method }, Data::Flat(Store::Pack, tree.pack_size), size),
    };
    let pack = tree.pack_size..tree.pack_size.saturating_add(length);
    if pack.end > MAX_UNPACKED_BYTES {
        return Err(super::too_large());
    }
    tree.pack_size = pack.end;
    tree.spans.extend((size > 0).then(|| Span {
        raw: record.local_header_offset()..0,
        pack,
        crc32: record.crc32(),
        coding,
    }));
    builder.add(path, mtime, if is_link { Member::ZippedSymlink { size, data } } else { Member::File { size, data } })
}

/// The fault of our own reader, if that is what the parser passes on.
fn fetch_fault(error: rawzip::Error) -> Result<Fault, String> {
    let message = error.to_string();
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => error.downcast().map_err(|_| message),
        _ => Err(message),
    }
}

fn not_a_zip(head: &[u8]) -> Fault {
    if head.starts_with(b"PK\x03\x04") {
        return cut_off();
    }
    if head.starts_with(super::index::MAGIC) {
        return Cause::Damaged
            .fault("it is an index, and not the archive itself")
            .hint("The name of an index must end in `.sidefs`");
    }
    let start = String::from_utf8_lossy(&head[..head.len().min(16)]);
    let found = if head.is_empty() { "it is empty".to_owned() } else { format!("it starts with {start:?}") };
    Cause::Damaged
        .fault(format!("it is not an archive: {found}"))
        .hint("Archives are zip, or tar with gzip, bzip2, xz or zstd; ship anything else with `--files`")
}

fn extra_field<'a>(record: &'a ZipFileHeaderRecord<'_>, wanted: ExtraFieldId) -> Option<&'a [u8]> {
    record.extra_fields().find_map(|(id, data)| (id == wanted).then_some(data))
}

/// The Unicode path field if it belongs to this name, else UTF-8 if the name is valid as such, else CP437.
fn path_of<'a>(record: &'a ZipFileHeaderRecord<'_>, raw: &'a [u8]) -> Cow<'a, str> {
    let unicode = extra_field(record, ExtraFieldId::INFO_ZIP_UNICODE_PATH).and_then(|field| {
        let ([1, crc @ ..], name) = field.split_first_chunk::<5>()? else { return None };
        (u32::from_le_bytes(*crc) == crc32fast::hash(raw) && !name.is_empty()).then_some(name)
    });
    let path = match std::str::from_utf8(unicode.unwrap_or(raw)) {
        Ok(path) => Cow::Borrowed(path),
        Err(_) => oem_cp::decode_string_complete_table(raw, &oem_cp::code_table::DECODING_TABLE_CP437).into(),
    };
    // Some Windows programs separate with backslashes, which `unzip` accepts from them alone.
    let from_dos = record.version_made_by().as_u16() >> 8 == 0;
    if from_dos && !path.contains('/') { path.replace('\\', "/").into() } else { path }
}

/// As `unzip` reads it: a Unix time from an extra field, else the DOS time in the local zone.
fn mtime_of(record: &ZipFileHeaderRecord<'_>, zone: &TimeZone) -> Option<Time> {
    let dos = record.last_modified_dos();
    let extended = extra_field(record, ExtraFieldId::EXTENDED_TIMESTAMP)
        .and_then(|field| field.split_first().filter(|(flags, _)| *flags & 1 == 1)?.1.first_chunk::<4>());
    let old = || extra_field(record, ExtraFieldId::INFO_ZIP_UNIX_ORIGINAL)?.get(4..)?.first_chunk::<4>();
    if let Some(&bytes) = extended.or_else(old) {
        // The field is signed, unless the DOS time shows that it is past 2038.
        let seconds =
            if dos.year() >= 2038 { u32::from_le_bytes(bytes).into() } else { i32::from_le_bytes(bytes).into() };
        return Some(Time::from_seconds(seconds));
    }
    let date = jiff::civil::Date::new(dos.year() as i16, dos.month() as i8, dos.day() as i8).ok()?;
    let time = jiff::civil::Time::new(dos.hour() as i8, dos.minute() as i8, dos.second() as i8, 0).ok()?;
    zone.to_timestamp(date.to_datetime(time)).ok().map(Time::from)
}

/// Sizes come from the central directory; the local header only says how long it is itself.
pub fn local_header_length(start: &[u8]) -> Result<u64> {
    let Some(&[b'P', b'K', 3, 4, .., name_low, name_high, extra_low, extra_high]) = start.get(..LOCAL_HEADER_BYTES)
    else {
        return Err(damaged("the member has no local header"));
    };
    let lengths = [[name_low, name_high], [extra_low, extra_high]].map(u16::from_le_bytes).map(u64::from);
    Ok(LOCAL_HEADER_BYTES as u64 + lengths.iter().sum::<u64>())
}

/// Where the compressed bytes lie of the member whose local header starts `member`.
pub(super) fn data_range(raw: &File, member: &Range<u64>, compressed_size: u64) -> Result<Range<u64>> {
    let mut header = [0; LOCAL_HEADER_BYTES];
    Slice::new(raw, member.clone()).read_exact(&mut header).map_err(decoding_fault)?;
    let start = member.start + local_header_length(&header)?;
    Ok(start..member.end.min(start.saturating_add(compressed_size)))
}

pub(super) fn decoder<'a>(method: u16, input: impl BufRead + 'a, size: u64) -> Result<Box<dyn BufRead + 'a>> {
    Ok(match method {
        DEFLATE => Box::new(Inflater::new(input, size)),
        DEFLATE64 => Box::new(buffered(deflate64::Deflate64Decoder::with_buffer(input))),
        BZIP2 => Box::new(buffered(bzip2::bufread::BzDecoder::new(input))),
        ZSTD => Box::new(buffered(zstd::Decoder::with_buffer(input)?)),
        XZ => Box::new(buffered(liblzma::bufread::XzDecoder::new(input))),
        _ => Box::new(input),
    })
}

fn buffered<R: Read>(decoder: R) -> BufReader<R> {
    BufReader::with_capacity(BUFFER_BYTES as usize, decoder)
}
