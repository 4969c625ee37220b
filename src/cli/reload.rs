//! `sidefs reload`.

use std::path::PathBuf;

use super::terminal;
use crate::control::{Client, Request};
use crate::error::Result;

pub fn reload(client: &Client, binary: Option<PathBuf>) -> Result<()> {
    let binary = binary.map(std::path::absolute).transpose()?;
    let serving: PathBuf = client.ask(&Request::Reload { binary })?;
    terminal::note(&format!("Reloaded: the node now runs `{}`", serving.display()));
    Ok(())
}
