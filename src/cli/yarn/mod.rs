//! `sidefs yarn`: what the NodeManager's listener, in `integrations/yarn`, runs.

mod entry;
mod launch;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::doctor;
use crate::control::Client;
use crate::error::Result;

#[derive(Subcommand)]
pub enum YarnCommand {
    /// Fail unless the node could serve a new container now
    Ready,
    /// Link a container's resources into the current directory, and run its command
    Launch(Launch),
}

#[derive(Args)]
pub struct Launch {
    /// The container's id
    #[arg(long)]
    id: String,
    /// The application's id
    #[arg(long)]
    app: String,
    /// The job's user, form-encoded
    #[arg(long)]
    job_user: String,
    /// The NodeManager's settings, with which YARN would have read the sources
    #[arg(long, value_name = "DIR")]
    hadoop_conf: Option<PathBuf>,
    /// The container's command and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// Returns the exit status.
pub fn dispatch(client: &Client, command: YarnCommand) -> Result<u8> {
    match command {
        YarnCommand::Ready => doctor::require_ready(client).map(|()| 0),
        YarnCommand::Launch(arguments) => launch::run(client, arguments),
    }
}
