//! Spans: the parts of an archive that can be inflated and checked on their own.
//!
//! A span is a zip member, or a stretch of a deflate stream that starts at one of an index's restart points. It has a
//! place in the source's own bytes and a place in the pack, so spans can be inflated in any order.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::inflate::{WINDOW_BYTES, resume};
use super::{damaged, decoding_fault, zip};
use crate::error::{Cause, Fault, Result};

const BUFFER_BYTES: u64 = 128 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub raw: Range<u64>,
    pub pack: Range<u64>,
    /// The CRC of what it inflates to.
    pub crc32: u32,
    pub coding: Coding,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coding {
    /// A zip member, from its local header to the next.
    Member { compressed_size: u64, method: u16 },
    /// A stored zip member that is only checked. One byte in the pack says that it passed.
    InPlace { size: u64 },
    /// Deflate from the start of a block, `bit` bits into the first byte. The index has what came before, at `window`.
    Deflate { bit: u8, window: Range<u64> },
}

impl Span {
    pub fn length(&self) -> u64 {
        self.pack.end.saturating_sub(self.pack.start)
    }

    /// The part of the index that is needed to inflate it.
    pub fn window(&self) -> Range<u64> {
        match &self.coding {
            Coding::Deflate { window, .. } => window.clone(),
            _ => 0..0,
        }
    }

    /// Inflates it to its place in `pack`. Returns the CRC of what it wrote.
    /// It calls `pause` after each piece that it writes.
    pub fn extract(
        &self,
        raw: &File,
        index: Option<&File>,
        pack: &File,
        pause: impl Fn() -> Result<()>,
    ) -> Result<u32> {
        if let Coding::InPlace { .. } = self.coding {
            self.decode(raw, index, |_| Ok(()))?;
            pack.write_all_at(&[1], self.pack.start)?;
            return Ok(crc32fast::hash(&[1]));
        }
        let mut offset = self.pack.start;
        self.decode(raw, index, |bytes| {
            pack.write_all_at(bytes, offset)?;
            offset += bytes.len() as u64;
            pause()
        })?;
        Ok(self.crc32)
    }

    /// Hands its bytes to `consume`, and then checks their size and CRC.
    pub(super) fn decode(
        &self,
        raw: &File,
        index: Option<&File>,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let member = |compressed_size, method| {
            zip::method::decoder(
                method,
                Slice::new(raw, zip::data_range(raw, &self.raw, compressed_size)?).buffered(),
                self.length(),
            )
        };
        let (mut decoder, size): (Box<dyn BufRead>, u64) = match &self.coding {
            Coding::Member { compressed_size, method } => (member(*compressed_size, *method)?, self.length()),
            Coding::InPlace { size } => (member(*size, zip::method::STORED)?, *size),
            Coding::Deflate { bit, window } => {
                let (window, input) = (read_window(index, window)?, Slice::new(raw, self.raw.clone()).buffered());
                (Box::new(resume(&window, *bit, input, self.length())?), self.length())
            }
        };
        let (mut crc, mut decoded) = (crc32fast::Hasher::new(), 0);
        while let bytes @ [_, ..] = decoder.fill_buf().map_err(decoding_fault)? {
            let length = bytes.len();
            decoded += length as u64;
            if decoded > size {
                break;
            }
            crc.update(bytes);
            consume(bytes)?;
            decoder.consume(length);
        }
        match crc.finalize() {
            _ if decoded != size => Err(damaged(format!("the member does not have its stated size of {size} bytes"))),
            actual if actual != self.crc32 => {
                Err(damaged(format!("expected CRC {:08x}, found {actual:08x}", self.crc32)))
            }
            _ => Ok(()),
        }
    }
}

fn read_window(index: Option<&File>, place: &Range<u64>) -> Result<Vec<u8>> {
    let Some(index) = index.filter(|_| !place.is_empty()) else { return Ok(Vec::new()) };
    let mut packed = Vec::new();
    Slice::new(index, place.clone()).take(2 * WINDOW_BYTES as u64).read_to_end(&mut packed)?;
    zstd::bulk::decompress(&packed, WINDOW_BYTES)
        .map_err(|error| Cause::Damaged.fault(format!("the index is damaged: {error}")))
}

pub(super) struct Slice<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl<'a> Slice<'a> {
    pub fn new(file: &'a File, range: Range<u64>) -> Self {
        Self { file, range }
    }

    pub fn buffered(self) -> BufReader<Self> {
        BufReader::with_capacity(self.range.end.saturating_sub(self.range.start).min(BUFFER_BYTES) as usize, self)
    }
}

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.range.end.saturating_sub(self.range.start).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..length], self.range.start).map_err(Fault::from)?;
        self.range.start += length as u64;
        Ok(length)
    }
}
