//! The compression formats around a tar or a lone file.

use std::io::{self, BufRead, Read};

use sirocco::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

/// What `zstd --long=30` needs; it bounds a decoder's memory.
const MAX_WINDOW_LOG: u32 = 30;

/// The blocks that `xz -T` writes are decoded at once, as far as this much memory goes.
const XZ_THREADS_BYTES: u64 = 256 << 20;

impl Codec {
    /// The compression around a file that starts with `head`.
    pub fn around(head: &[u8]) -> Option<Self> {
        match head {
            // A member's name can look like any magic.
            _ if super::tar::has_header(head) => None,
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            // `pzstd` starts with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Gzip => ".gz",
            Self::Bzip2 => ".bz2",
            Self::Xz => ".xz",
            Self::Zstd => ".zst",
        }
    }

    /// Decodes every stream in `input`, since parallel writers make several, and hands each to `consume`.
    pub fn decode_all(
        self,
        input: &mut impl BufRead,
        mut consume: impl FnMut(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            match self {
                Self::Gzip => consume(&mut sirocco::inflate::Reader::new(Format::Gzip, &mut *input))?,
                Self::Bzip2 => consume(&mut bzip2::bufread::BzDecoder::new(&mut *input))?,
                Self::Xz => {
                    let threads = std::thread::available_parallelism()?.get() as u32;
                    let mut builder = liblzma::stream::MtStreamBuilder::new();
                    builder.threads(threads).memlimit_threading(XZ_THREADS_BYTES).memlimit_stop(2 << MAX_WINDOW_LOG);
                    let stream = builder.decoder()?;
                    consume(&mut liblzma::bufread::XzDecoder::new_stream(&mut *input, stream))?;
                }
                Self::Zstd => {
                    let mut decoder = zstd::Decoder::with_buffer(&mut *input)?;
                    decoder.window_log_max(MAX_WINDOW_LOG)?;
                    consume(&mut decoder)?;
                }
            }
            if !skip_padding(input)? {
                return Ok(());
            }
        }
    }
}

/// Skips the zeros with which `tar` fills its last record. True if something follows them.
pub fn skip_padding(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let buffer = input.fill_buf()?;
        let (zeros, available) = (buffer.iter().take_while(|byte| **byte == 0).count(), buffer.len());
        input.consume(zeros);
        if zeros < available || available == 0 {
            return Ok(available > 0);
        }
    }
}
