//! Starting a node in the background.

use std::os::unix::net::UnixStream;
use std::process::Stdio;

use super::{Settings, supervisor};
use crate::error::{Fault, Result};
use crate::{sys, wire};

/// Returns once the node serves, or has failed to.
pub fn launch(settings: &Settings) -> Result<()> {
    let (link, theirs) = UnixStream::pair()?;
    let mut starter = sys::own_program("node", theirs).stderr(Stdio::null()).spawn()?;
    wire::send(&link, settings, &[])?;
    let answer = wire::receive::<Result<()>>(&link);
    starter.wait()?;
    answer.map_err(|_| Fault::other("The node ended before it was ready"))?.0
}

/// The other side of [`launch`].
pub fn serve_launched() -> Result<()> {
    sys::close_inherited_descriptors();
    let link = wire::parent_link()?;
    let (settings, _) = wire::receive(&link)?;
    // Detached, it is no child of a task or a `run`, which might wait for it.
    nix::unistd::daemon(false, true).map_err(Fault::other)?;
    let report = |result: Result<()>| drop(wire::send(&link, &result, &[]));
    supervisor::run(settings, true, || report(Ok(()))).inspect_err(|fault| report(Err(fault.clone())))
}
