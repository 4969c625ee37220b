//! What the errors of `hdfs-native` mean here.

use hdfs_native::HdfsError;
use regex_lite::Regex;

use crate::error::{Cause, Fault, printable};
use crate::source::hadoop::{exception_fault, no_credentials};

/// How the library's messages begin that quote no answer of a KMS.
const LOCAL_KMS_ERRORS: [&str; 6] =
    ["KMS HTTP error", "KMS URI ", "KMS URL ", "Invalid KMS ", "Unsupported KMS ", "Failed to build KMS "];

pub fn fault(error: impl Into<HdfsError>) -> Fault {
    let error = error.into();
    if let Some(fault) = key_fault(&error) {
        return fault;
    }
    match error {
        HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message) => {
            exception_fault(&class, &message)
        }
        HdfsError::FileNotFound(message) => exception_fault("FileNotFoundException", &message),
        HdfsError::PermissionDenied(message) => exception_fault("AccessControlException", &message),
        HdfsError::NoSASLMechanism => no_credentials("none could be used"),
        HdfsError::GSSAPIError(_, _, message) => no_credentials(&message),
        HdfsError::SASLError(message) => Cause::Refused.fault(format!("cannot log in: {}", printable(&message))),
        HdfsError::IOError(error) => Cause::Transient.fault(format!("the connection failed: {error}")),
        HdfsError::DataTransferError(message) => transfer_fault(&message),
        error @ (HdfsError::ChecksumError
        | HdfsError::BlocksNotFound(_)
        | HdfsError::ErasureCodingError(_)
        | HdfsError::LookupError(_)) => Cause::Transient.fault(printable(&error.to_string())),
        error => Fault::other(printable(&error.to_string())),
    }
}

/// What it means if `error` came from getting a file's key. The library has only words for that.
pub fn key_fault(error: &HdfsError) -> Option<Fault> {
    let HdfsError::OperationFailed(message) = error else { return None };
    // A URL's query may hold the KMS's delegation token.
    let detail = printable(without_answer(message.split('?').next().filter(|detail| detail.contains("KMS"))?));
    let explain = |what: &str| format!("a file is in an encryption zone, and {what}: {detail}");
    Some(if ["KMS HTTP error", "KMS request failed (5"].iter().any(|start| detail.starts_with(start)) {
        Cause::Transient
            .fault(explain("the KMS failed"))
            .hint("Check that it is up, and that this machine can reach it")
    } else if detail.starts_with("KMS request failed (40") || detail.starts_with("KMS rejected") {
        Cause::Refused.fault(explain("the KMS refused its key"))
    } else {
        Fault::other(explain("its key cannot be had"))
    })
}

/// Cuts off what the library quotes of an answer, unless that is one of Hadoop's exceptions. A user can name a KMS of
/// their own, and the library follows its redirects unseen, also to a cloud's metadata service. The parser's complaint
/// about the keys of an AWS role would quote their session token.
fn without_answer(message: &str) -> &str {
    let Some((summary, rest)) = message.split_once(": ") else { return message };
    let is_exception = rest.split(' ').next().is_some_and(|word| word.ends_with("Exception"));
    let is_safe = LOCAL_KMS_ERRORS.iter().any(|start| summary.starts_with(start))
        || summary.starts_with("KMS request failed") && is_exception;
    if is_safe { message } else { summary }
}

/// The library names the nodes that it tried only in a dump of their records.
fn transfer_fault(message: &str) -> Fault {
    let dump = message.strip_prefix("All DataNodes failed");
    let Some((dump, pattern)) = dump.zip(Regex::new(r#"ip_addr: "([^"]*)".*?xfer_port: (\d+)"#).ok()) else {
        return Cause::Transient.fault(format!("the transfer failed: {}", printable(message)));
    };
    let nodes: Vec<_> = pattern.captures_iter(dump).map(|node| format!("{}:{}", &node[1], &node[2])).collect();
    if nodes.is_empty() {
        return Cause::Transient.fault("no live DataNode has one of the file's blocks");
    }
    Cause::Transient
        .fault(format!("no DataNode sent the block (tried {})", printable(&nodes.join(", "))))
        .hint("Check that they are up, and that `dfs.data.transfer.protection` is set as on the cluster")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_request_for_a_key_does_not_show_its_token() {
        let message =
            "KMS HTTP error: error sending request for url (http://kms/v1/k?eek_op=decrypt&delegation=secret)";
        let fault = fault(HdfsError::OperationFailed(message.to_owned()));
        assert!(fault.cause == Cause::Transient && fault.message.ends_with("http://kms/v1/k"), "{fault}");
    }

    #[test]
    fn an_error_that_quotes_no_answer_keeps_its_detail() {
        let shown = |summary| fault(HdfsError::OperationFailed(format!("{summary}: detail"))).message;
        for local in ["KMS URI missing scheme", "Failed to build KMS HTTP client", "Invalid KMS URL `x`"] {
            assert!(shown(local).ends_with(": detail"), "{local}");
        }
        for quoting in ["Failed to decode KMS response", "KMS returned non-base64 material"] {
            assert!(shown(quoting).ends_with(quoting));
        }
    }

    #[test]
    fn of_an_error_page_only_hadoops_exception_is_shown() {
        let shown =
            |page| fault(HdfsError::OperationFailed(format!("KMS request failed (403 Forbidden): {page}"))).message;
        assert!(shown("AuthorizationException User:eve not allowed").ends_with("User:eve not allowed"));
        assert!(shown("<p>secret</p>").ends_with("(403 Forbidden)"));
    }
}
