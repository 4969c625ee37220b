use crate::control::Client;
use crate::error::Result;

pub fn show(client: &Client, json: bool, _watch: bool) -> Result<()> {
    super::report::status(client, json)
}

pub fn metrics(_client: &Client) -> Result<()> {
    Ok(())
}
