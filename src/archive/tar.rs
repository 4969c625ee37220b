//! Reads a tar stream into a member table, noting where each member's bytes lie.

use std::io::{BufRead, Read};

use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, Header, PaxExtensions, SparseEntry};

use super::{Builder, Data, Extent, Member, Store, Time, cut_off, damaged, decoding_fault, refused_member};
use crate::error::Result;

pub const BLOCK: usize = 512;
const LIMITS: Limits =
    Limits { max_metadata_size: 16 << 20, max_path_len: None, max_pending_entries: 16, max_sparse_entries: 1 << 20 };

/// V7 headers have no magic, so the checksum decides.
pub fn has_header(head: &[u8]) -> bool {
    head.first_chunk::<BLOCK>().is_some_and(|block| Header::from_bytes(block).verify_checksum().is_ok())
}

/// An empty tar is only its end marker.
pub fn may_be_empty(head: &[u8]) -> bool {
    head.len() >= BLOCK && is_zero(head)
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| *byte == 0)
}

/// Reads `input` to its very end, so that the checksums of a compressed stream are checked.
pub fn index(input: impl BufRead, store: Store) -> Result<Builder> {
    let mut stream = Stream { input, position: 0 };
    let mut parser = Parser::new(LIMITS);
    // The parser takes fractional and negative times for errors; `pax_time` reads them.
    parser.set_ignore_pax_errors(true);
    parser.set_allow_empty_path(true);
    let (mut builder, mut headers, mut global_mtime) = (Builder::default(), Vec::new(), None);
    loop {
        let start = stream.position;
        headers.clear();
        stream.read_up_to(&mut headers, BLOCK)?;
        if is_zero(&headers) {
            stream.finish(builder.tree.nodes.len() > 1)?;
            return Ok(builder);
        }
        let stored = loop {
            let (consumed, entry, sparse) = match parser.parse(&headers).map_err(damaged)? {
                ParseEvent::NeedData { min_bytes } => {
                    let wanted = min_bytes.max(headers.len() + 1).next_multiple_of(BLOCK);
                    stream.read_up_to(&mut headers, wanted)?;
                    continue;
                }
                ParseEvent::GlobalExtensions { consumed, pax_data } => {
                    global_mtime = pax_time(pax_data).or(global_mtime);
                    break consumed as u64;
                }
                ParseEvent::End { .. } => return Err(damaged("an extended header has no member")),
                ParseEvent::Entry { consumed, entry } => (consumed, entry, None),
                ParseEvent::SparseEntry { consumed, entry, sparse_map, real_size } => {
                    (consumed, entry, Some((sparse_map, real_size)))
                }
            };
            let mtime = entry.pax.and_then(pax_time).or(global_mtime).unwrap_or(Time::from_seconds(entry.mtime as i64));
            if let Some(member) = member(&entry, sparse, store, start + consumed as u64)? {
                builder.add(&entry.path, Some(mtime), member)?;
            }
            // As in GNU tar, these two have no content whatever their size says.
            let empty = matches!(entry.entry_type, EntryType::Directory | EntryType::Link);
            break (consumed as u64).saturating_add(if empty { 0 } else { entry.padded_size() });
        };
        stream.skip_to(start.saturating_add(stored))?;
    }
}

/// `None` for what is left out: devices and volume labels.
fn member<'a>(
    entry: &'a ParsedEntry<'_>,
    sparse: Option<(Vec<SparseEntry>, u64)>,
    store: Store,
    offset: u64,
) -> Result<Option<Member<'a>>> {
    for record in PaxExtensions::new(entry.pax.unwrap_or_default()) {
        let record = record.map_err(|_| refused_member(&entry.path, "has a damaged extended header"))?;
        if record.key_bytes() == b"size" && !record.value().is_ok_and(|size| size.parse::<u64>().is_ok()) {
            return Err(refused_member(&entry.path, "has an invalid size"));
        }
    }
    let target = entry.link_target.as_deref().unwrap_or_default();
    Ok(Some(match (entry.entry_type, sparse) {
        (EntryType::Char | EntryType::Block | EntryType::Other(b'V'), _) => return Ok(None),
        (EntryType::Other(b'M'), _) => return Err(refused_member(&entry.path, "continues another volume")),
        (EntryType::Directory | EntryType::Other(b'D'), _) => Member::Directory,
        (EntryType::Symlink, _) => Member::Symlink(target),
        (EntryType::Link, _) => Member::HardLink(target),
        (EntryType::Fifo, _) => Member::Fifo,
        (_, Some((map, size))) => {
            let extents = extents(&map, offset, entry.size, size)
                .ok_or_else(|| refused_member(&entry.path, "has a damaged sparse map"))?;
            Member::File { size, data: Data::Sparse(store, extents) }
        }
        _ if entry.path.ends_with(b"/") => Member::Directory,
        _ => Member::File { size: entry.size, data: Data::Flat(store, offset) },
    }))
}

fn extents(map: &[SparseEntry], offset: u64, stored: u64, size: u64) -> Option<Box<[Extent]>> {
    let (mut extents, mut file_end, mut used) = (Vec::new(), 0, 0u64);
    for piece in map.iter().filter(|piece| piece.length > 0) {
        if piece.offset < file_end {
            return None;
        }
        extents.push(Extent {
            file_offset: piece.offset,
            store_offset: offset.checked_add(used)?,
            length: piece.length,
        });
        file_end = piece.offset.checked_add(piece.length)?;
        used = used.checked_add(piece.length)?;
    }
    (file_end <= size && used <= stored).then(|| extents.into())
}

fn pax_time(records: &[u8]) -> Option<Time> {
    let value = PaxExtensions::new(records).get("mtime")?;
    let (whole, fraction) = value.split_once('.').unwrap_or((value, ""));
    let (seconds, nanoseconds): (i64, u32) = (whole.parse().ok()?, format!("{fraction:0<9}").get(..9)?.parse().ok()?);
    if value.starts_with('-') && nanoseconds > 0 {
        return Some(Time { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds });
    }
    Some(Time { seconds, nanoseconds })
}

struct Stream<R> {
    input: R,
    position: u64,
}

impl<R: BufRead> Stream<R> {
    fn read_up_to(&mut self, buffer: &mut Vec<u8>, length: usize) -> Result<()> {
        let missing = (length - buffer.len()) as u64;
        self.position += (&mut self.input).take(missing).read_to_end(buffer).map_err(decoding_fault)? as u64;
        if buffer.len() < length { Err(cut_off()) } else { Ok(()) }
    }

    fn skip_to(&mut self, position: u64) -> Result<()> {
        while self.position < position {
            let available = self.input.fill_buf().map_err(decoding_fault)?.len() as u64;
            let skipped = available.min(position - self.position);
            if skipped == 0 {
                return Err(cut_off());
            }
            self.input.consume(skipped as usize);
            self.position += skipped;
        }
        Ok(())
    }

    /// Called after one zero block. A second ends the archive, and so does the end of the stream.
    fn finish(&mut self, has_members: bool) -> Result<()> {
        let mut next = Vec::new();
        (&mut self.input).take(BLOCK as u64).read_to_end(&mut next).map_err(decoding_fault)?;
        // Some writers put rubbish after one zero block, but members after it mean that a header was wiped.
        let lone = !is_zero(&next);
        while lone && !next.is_empty() {
            if has_header(&next) || !has_members {
                return Err(damaged(format!("the header at byte {} is blank", self.position - BLOCK as u64)));
            }
            next.clear();
            (&mut self.input).take(BLOCK as u64).read_to_end(&mut next).map_err(decoding_fault)?;
        }
        loop {
            let rest = self.input.fill_buf().map_err(decoding_fault)?;
            if !has_members && !is_zero(rest) {
                return Err(damaged("it starts with zeros instead of a header"));
            }
            match rest.len() {
                0 => return Ok(()),
                length => self.input.consume(length),
            }
        }
    }
}
