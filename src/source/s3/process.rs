//! A profile's `credential_process`. The library's own provider would give it our input, and never kill it.

use std::process::Command;
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_smithy_types::date_time::{DateTime, Format};
use serde_json::Value;

use crate::error::{Cause, Result};
use crate::source::programs;

pub async fn run(command_line: &str) -> Result<Credentials> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", command_line]);
    let printed = programs::output(command, "the program").await?;
    parse(&printed).ok_or_else(|| Cause::Refused.fault("the program did not print credentials in JSON of version 1"))
}

fn parse(json: &[u8]) -> Option<Credentials> {
    let answer: serde_json::Map<String, Value> = serde_json::from_slice(json).ok()?;
    let field = |name: &str| answer.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    let text = |name: &str| field(name)?.as_str();
    let time = |text| SystemTime::try_from(DateTime::from_str(text, Format::DateTimeWithOffset).ok()?).ok();
    let expires = match text("Expiration") {
        Some(end) => Some(time(end)?),
        None => None,
    };
    let (id, secret, token) = (text("AccessKeyId")?, text("SecretAccessKey")?, text("SessionToken").map(Into::into));
    (*field("Version")? == 1).then(|| Credentials::new(id, secret, token, expires, "sidefs"))
}
