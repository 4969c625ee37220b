//! The schemes that a URI may have, and the protocol of each.

#[derive(Clone, Copy)]
pub enum Protocol {
    Local,
    Web,
    Hdfs,
    WebHdfs,
    Hub,
    Registry,
    S3,
    Google,
    Azure,
}

/// Schemes, how a hint writes them, and their protocol.
const SCHEMES: &[(&[&str], &str, Protocol)] = &[
    (&["file"], "file", Protocol::Local),
    (&["http", "https"], "http(s)", Protocol::Web),
    (&["hdfs"], "hdfs", Protocol::Hdfs),
    (&["webhdfs", "swebhdfs"], "(s)webhdfs", Protocol::WebHdfs),
    (&["hf"], "hf", Protocol::Hub),
    (&["oci"], "oci", Protocol::Registry),
    (&["s3", "s3a", "s3n"], "s3", Protocol::S3),
    (&["gs"], "gs", Protocol::Google),
    (&["abfs", "abfss"], "abfs(s)", Protocol::Azure),
    (&["az"], "az", Protocol::Azure),
];

impl Protocol {
    pub fn of(scheme: &str) -> Option<Self> {
        SCHEMES.iter().find(|(schemes, ..)| schemes.contains(&scheme)).map(|(.., protocol)| *protocol)
    }

    pub fn is_writable(self) -> bool {
        !matches!(self, Self::Web | Self::Hub | Self::Registry)
    }

    /// Tells the user to take one of the protocols that fit.
    pub fn hint(fits: fn(Self) -> bool) -> String {
        let fitting = SCHEMES.iter().filter(|(.., protocol)| fits(*protocol));
        let mut names: Vec<_> = fitting.map(|(_, name, _)| format!("`{name}`")).collect();
        let last = names.pop().unwrap_or_default();
        format!("Use a local path, or one of {} and {last}", names.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_for_a_destination_lists_only_what_can_be_written() {
        let expected = "Use a local path, or one of `file`, `hdfs`, `(s)webhdfs`, `s3`, `gs`, `abfs(s)` and `az`";
        assert_eq!(Protocol::hint(Protocol::is_writable), expected);
    }
}
