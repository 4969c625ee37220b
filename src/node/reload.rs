//! Changing the server's binary and config. The candidate vets both, and the stored records, while the old server still
//! runs.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use super::link::{LINK_VERSION, Notice, SHARING_LINK_VERSION, ServerSpec, SupervisorLink};
use super::{Settings, caches, server};
use crate::cache;
use crate::config::Config;
use crate::error::{During, Fault, Result};
use crate::{container, sys, wire};

const VETTING_TIMEOUT: Duration = Duration::from_secs(60);

/// Run by the old server. If the candidate agrees, this process ends and the supervisor answers `client`.
pub(super) fn hand_over(
    supervisor: &SupervisorLink,
    current: &ServerSpec,
    version: u32,
    binary: Option<PathBuf>,
    client: &UnixStream,
) -> Result<Infallible> {
    let path = binary.unwrap_or_else(|| current.installed.clone());
    let binary = fs_err::File::open(&path)?;
    let (link, theirs) = UnixStream::pair()?;
    link.set_read_timeout(Some(VETTING_TIMEOUT))?;
    let candidate = sys::other_program(binary.as_fd(), "vet", theirs).stderr(Stdio::null()).spawn();
    let mut candidate = candidate.during(|| format!("cannot run `{}`", path.display()))?;
    let answer = wire::send(&link, &(version, &current.settings), &[]).and_then(|()| wire::receive::<Result<_>>(&link));
    let _ = (candidate.kill(), candidate.wait());
    let (settings, _) = answer
        .map_err(|_| Fault::other(format!("`{}` is not a sidefs that can take over this node", path.display())))?;
    supervisor.tell(
        &Notice::Reloading(ServerSpec { binary: path, settings: settings?, ..current.clone() }),
        &[binary.as_fd(), client.as_fd()],
    );
    std::process::exit(0)
}

/// Run by the candidate: answers with the settings that it would serve with.
pub fn vet() -> Result<()> {
    let link = wire::parent_link()?;
    let ((version, settings), _): ((u32, serde_json::Value), _) = wire::receive(&link)?;
    let answer = if (LINK_VERSION..=SHARING_LINK_VERSION).contains(&version) {
        serde_json::from_value(settings).map_err(Fault::other).and_then(reread)
    } else {
        Err(Fault::other("the new binary cannot work with this node's supervisor")
            .hint("Unmount the node, and mount it again"))
    };
    Ok(wire::send(&link, &answer, &[])?)
}

fn reread(mut settings: Settings) -> Result<Settings> {
    if let Some(path) = &settings.config_file {
        let (old, mut new) = (&settings.config, Config::load(path)?);
        // The supervisor holds the disks, and keeps working directories above their floor.
        let fixed = [
            ("cache_dirs", new.cache_dirs != settings.cache_dirs_in_file),
            ("min_free", new.min_free != old.min_free),
            ("scratch_memory", new.scratch_memory != old.scratch_memory),
        ];
        if let Some((key, _)) = fixed.iter().find(|(_, changed)| *changed) {
            return Err(
                Fault::other(format!("`{key}` cannot change in a reload")).hint("Unmount the node, and mount it again")
            );
        }
        new.cache_dirs.clone_from(&old.cache_dirs);
        new.target_size = settings.target_size.map_or(new.target_size, bytesize::ByteSize);
        settings.config = new;
    }
    server::accounts(&settings)?;
    // A disk that cannot be read is dropped by the server, and must not stand in the way of a reload.
    let disks = caches::open_to_look(&settings);
    for disk in disks.filter(|disk| [disk.resources(), disk.containers()].iter().all(|area| area.read_dir().is_ok())) {
        cache::check_formats(&disk)?;
        container::check_formats(&disk)?;
    }
    Ok(settings)
}
