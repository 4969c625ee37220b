//! Credentials in the forms that WebHDFS takes.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use hadoop_native::HadoopError;
use hadoop_native::security::gssapi::SpnegoSession;
use hdfs_native::Token;
use tokio::task::spawn_blocking;

use crate::error::Result;
use crate::source::hadoop::no_credentials;

/// The value of `delegation=`: the token as Hadoop's `Writable` writes it.
pub fn encode_token(token: &Token) -> String {
    let mut bytes = Vec::new();
    for field in [token.identifier(), token.password(), token.kind().as_bytes(), token.service().as_bytes()] {
        write_length(&mut bytes, field.len());
        bytes.extend_from_slice(field);
    }
    URL_SAFE_NO_PAD.encode(bytes)
}

/// Hadoop's variable-length integer: small ones as they are, others after a byte that counts theirs.
fn write_length(bytes: &mut Vec<u8>, length: usize) {
    let digits = &(length as u64).to_be_bytes()[(length as u64).leading_zeros() as usize / 8..];
    if length < 128 {
        bytes.push(length as u8);
    } else {
        bytes.push((-112 - digits.len() as i8) as u8);
        bytes.extend_from_slice(digits);
    }
}

/// An `Authorization` header from the Kerberos ticket cache as it is now.
pub async fn negotiate(host: String) -> Result<String> {
    match spawn_blocking(move || SpnegoSession::new("HTTP", &host)?.step(None)).await? {
        Ok(ticket) => Ok(format!("Negotiate {}", STANDARD.encode(ticket))),
        Err(HadoopError::GSSAPIError(_, _, message)) => Err(no_credentials(&message)),
        Err(error) => Err(no_credentials(&error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_are_written_as_hadoop_does() {
        let mut bytes = Vec::new();
        for length in [0, 127, 128, 300] {
            write_length(&mut bytes, length);
        }
        assert_eq!(bytes, [0, 127, 0x8f, 128, 0x8e, 1, 44]);
    }
}
