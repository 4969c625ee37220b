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

use super::{Builder, Data, Input, MAX_UNPACKED_BYTES, Member, Store, Time, Tree, Zipped};
use super::{cut_off, damaged, decoding_fault, refused_member};
use crate::error::{Cause, Fault, Result};

/// The end record with the longest comment, and room for its zip64 companions.
pub const TAIL_BYTES: u64 = 66 << 10;
const LOCAL_HEADER_BYTES: usize = 30;
const BUFFER_BYTES: u64 = 256 << 10;
const STORED: u16 = 0;
const DEFLATE: u16 = 8;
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
    input.need(directory_offset.min(size)..size)?;

    let wanted = pattern.map(|pattern| Regex::new(&format!("^(?s:{pattern})$"))).transpose().map_err(Fault::other)?;
    let (mut builder, zone, mut starts) = (Builder::default(), TimeZone::system(), vec![directory_offset]);
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(|error| fetch_fault(error).unwrap_or_else(damaged))? {
        starts.push(record.local_header_offset());
        let path = path_of(&record);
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
    starts.sort_unstable();
    for member in &mut tree.zipped {
        let next = starts.get(starts.partition_point(|start| *start <= member.raw.start));
        member.raw.end =
            next.copied().filter(|end| *end <= size).ok_or_else(|| damaged("a member lies past its end"))?;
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
    let pack = builder.tree.pack_size..builder.tree.pack_size.saturating_add(size);
    if pack.end > MAX_UNPACKED_BYTES {
        return Err(Cause::Damaged.fault("the archive unpacks to more than the limit of 1 TiB"));
    }
    builder.tree.pack_size = pack.end;
    let data = Data::Zipped(builder.tree.zipped.len() as u32);
    let member = Zipped {
        raw: record.local_header_offset()..0,
        pack,
        compressed_size: record.compressed_size_hint(),
        method,
        crc32: record.crc32(),
        path: builder.intern(path)?,
    };
    builder.tree.zipped.push(member);
    let is_link = record.mode().is_symlink() && size > 0;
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
fn path_of(record: &ZipFileHeaderRecord<'_>) -> String {
    let raw = record.file_path();
    let raw = raw.as_bytes();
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
    if from_dos && !path.contains('/') { path.replace('\\', "/") } else { path.into_owned() }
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

/// Inflates one member from `raw` to its place in `pack`, and checks its size and CRC.
pub fn extract(raw: &File, pack: &File, member: &Zipped) -> Result<()> {
    let length = member.raw.end.saturating_sub(member.raw.start);
    let slice = Slice { file: raw, range: member.raw.clone() };
    let mut input = BufReader::with_capacity(length.min(BUFFER_BYTES) as usize, slice);
    skip_local_header(&mut input)?;
    let input = input.take(member.compressed_size);
    let mut decoder: Box<dyn Read> = match member.method {
        DEFLATE => Box::new(sirocco::inflate::Reader::new(sirocco::Format::Deflate, input)),
        DEFLATE64 => Box::new(deflate64::Deflate64Decoder::with_buffer(input)),
        BZIP2 => Box::new(bzip2::bufread::BzDecoder::new(input)),
        ZSTD => Box::new(zstd::Decoder::with_buffer(input)?),
        XZ => Box::new(liblzma::bufread::XzDecoder::new(input)),
        _ => Box::new(input),
    };
    let size = member.pack.end.saturating_sub(member.pack.start);
    let mut buffer = vec![0; (size + 1).min(BUFFER_BYTES) as usize];
    let (mut crc, mut written) = (crc32fast::Hasher::new(), 0);
    loop {
        let read = decoder.read(&mut buffer).map_err(decoding_fault)?;
        if read == 0 || written + read as u64 > size {
            if read > 0 || written < size {
                return Err(damaged(format!("the member does not have its stated size of {size} bytes")));
            }
            break;
        }
        crc.update(&buffer[..read]);
        pack.write_all_at(&buffer[..read], member.pack.start + written)?;
        written += read as u64;
    }
    match crc.finalize() {
        actual if actual == member.crc32 => Ok(()),
        actual => Err(damaged(format!("expected CRC {:08x}, found {actual:08x}", member.crc32))),
    }
}

/// Sizes come from the central directory; the local header only says how long it is itself.
fn skip_local_header(input: &mut impl BufRead) -> Result<()> {
    let mut header = [0; LOCAL_HEADER_BYTES];
    input.read_exact(&mut header).map_err(decoding_fault)?;
    let [b'P', b'K', 3, 4, .., name_low, name_high, extra_low, extra_high] = header else {
        return Err(damaged("the member has no local header"));
    };
    let lengths = [[name_low, name_high], [extra_low, extra_high]].map(u16::from_le_bytes).map(u64::from);
    io::copy(&mut input.take(lengths.iter().sum()), &mut io::sink()).map_err(decoding_fault)?;
    Ok(())
}

struct Slice<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.range.end.saturating_sub(self.range.start).min(buffer.len() as u64) as usize;
        FileExt::read_exact_at(self.file, &mut buffer[..length], self.range.start).map_err(Fault::from)?;
        self.range.start += length as u64;
        Ok(length)
    }
}
