//! Small conversions to and from text that several layers share.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::error::{During, Fault, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads a file that a person wrote, in whichever Unicode encoding their editor saved it.
pub fn read_file(path: &Path) -> Result<String> {
    read_encoded(fs_err::File::open(path)?, path, |_| encoding_rs::UTF_8)
}

/// As [`read_file`], for an open file in a format that names its encoding. A byte order mark wins over that.
pub fn read_encoded(
    file: impl Read,
    path: &Path,
    named: impl FnOnce(&[u8]) -> &'static encoding_rs::Encoding,
) -> Result<String> {
    let mut bytes = Vec::new();
    let what = || format!("Cannot read `{}`", path.display());
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).during(what)?;
    let (text, encoding, malformed) = named(&bytes).decode(&bytes);
    let result = if bytes.len() as u64 > MAX_FILE_BYTES {
        Err(Fault::other(format!("it is larger than the limit of {}", size(MAX_FILE_BYTES))))
    } else if malformed || text.contains('\0') {
        Err(Fault::other(format!("it is not {} text", encoding.name())).hint("Save the file as UTF-8"))
    } else {
        Ok(text.into_owned())
    };
    result.during(what)
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// An unguessable name of `2 * N` hexadecimal digits.
pub fn random_id<const N: usize>() -> Result<String> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(Fault::other)?;
    Ok(hex::encode(bytes))
}

/// A digest of any serialisable value, for use as a key.
pub fn fingerprint(value: &impl serde::Serialize) -> Result<String> {
    Ok(hex::encode(&Sha256::digest(serde_json::to_vec(value).map_err(Fault::other)?)[..16]))
}

pub fn sha256(content: impl Read) -> std::io::Result<String> {
    let (mut reader, mut hasher) = (BufReader::with_capacity(256 << 10, content), Sha256::new());
    while let chunk @ [_, ..] = reader.fill_buf()? {
        let length = chunk.len();
        hasher.update(chunk);
        reader.consume(length);
    }
    Ok(hex::encode(hasher.finalize()))
}

/// A number with its noun, such as `1 file` or `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The candidate that `wanted` is most likely a slip for, if any is close.
pub fn nearest<T: AsRef<str>>(wanted: &str, candidates: impl Iterator<Item = T>) -> Option<T> {
    let wanted = wanted.to_lowercase();
    let likeness = |candidate: &T| strsim::jaro_winkler(&wanted, &candidate.as_ref().to_lowercase());
    let close = candidates.map(|candidate| (likeness(&candidate), candidate)).filter(|(score, _)| *score > 0.75);
    close.max_by(|left, right| left.0.total_cmp(&right.0)).map(|(_, candidate)| candidate)
}
