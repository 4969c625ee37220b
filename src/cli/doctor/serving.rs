//! The mounts, disks and fast paths of a node that answers.

use std::path::Path;
use std::process::Command;

use super::{Finding, Level, TIMEOUT, output_within};
use crate::control::Status;
use crate::error::{Fault, Result};
use crate::fs::Area;
use crate::text;

const KERNEL_READAHEAD_KB: u64 = 128;

pub fn check(status: &Status) -> Vec<Finding> {
    let directory = status.mount.display();
    let containers = text::count(status.containers, "container");
    let mut findings = vec![Finding::fine("node", format!("sidefs {} at `{directory}`, {containers}", status.version))];
    if status.draining {
        let (message, hint) =
            ("It is being unmounted, and takes no new containers", "Stop `sidefs unmount --drain` to undo that");
        findings.push(Finding::problem(Level::Error, "node", message, hint));
    }
    for area in Area::ALL {
        let (place, subject) = (status.mount.join(area.to_string()), area.to_string());
        findings.push(match reach_mount(&place) {
            Ok(()) => Finding::fine(&subject, "The mount answers"),
            Err(fault) => {
                let hint = format!(
                    "Run `sidefs unmount --force {directory}` and mount it again; \
                     in a container, bind the directory with the mounts under it"
                );
                Finding::problem(Level::Error, &subject, fault.message, hint)
            }
        });
    }
    findings.extend(disks(status));
    findings.extend(status.resends.map(resend));
    findings.push(passthrough(status));
    findings.extend(read_ahead(&status.mount.join(Area::Files.to_string())));
    findings
}

/// `statfs` always reaches the server. Another process makes the call, since not even `SIGKILL` ends the wait for a
/// request that a stuck server has already read, and this one must be able to exit.
fn reach_mount(place: &Path) -> Result<()> {
    let mut command = Command::new("stat");
    command.args(["-f", "-c", "%t", "--"]).arg(place).env("LC_ALL", "C");
    let place = place.display();
    let Some(output) = output_within(command, TIMEOUT)? else {
        return Err(Fault::other(format!("`{place}` did not answer within {TIMEOUT:?}")));
    };
    match String::from_utf8_lossy(&output.stdout).split_whitespace().collect::<Vec<_>>()[..] {
        [kind] if kind == format!("{:x}", libc::FUSE_SUPER_MAGIC) => Ok(()),
        [_, ..] => Err(Fault::other(format!("`{place}` is not mounted here"))),
        [] => {
            let complaint = String::from_utf8_lossy(&output.stderr);
            let reason = complaint.rsplit(": ").next().unwrap_or_default().trim();
            Err(Fault::other(format!("Cannot reach `{place}`: {reason}")))
        }
    }
}

/// A bad disk is an error only if no good one is left.
fn disks(status: &Status) -> Vec<Finding> {
    let mut findings: Vec<Finding> =
        status.cache_dirs.iter().zip(&status.room_bytes).map(|(path, room)| disk(path, *room)).collect();
    findings.extend(status.failed_cache_dirs.iter().map(|path| {
        let message = format!("`{}` has failed, and is no longer used", path.display());
        Finding::problem(
            Level::Warning,
            "disk",
            message,
            "Repair or replace the disk, then unmount the node and mount it again",
        )
    }));
    if findings.iter().all(|finding| finding.level != Level::Fine) {
        let hint = "Fix one of the disks, or add another to `cache_dirs` and mount the node again";
        findings.push(Finding::problem(Level::Error, "disks", "No cache directory can be written", hint));
    }
    findings
}

fn disk(directory: &Path, room: u64) -> Finding {
    let place = directory.display();
    if room > 0 {
        return Finding::fine("disk", format!("`{place}` has {} above the free-space floor", text::size(room)));
    }
    let hint = "Remove containers, free some of the disk, or lower `min_free` in the node's config";
    Finding::problem(
        Level::Warning,
        "disk",
        format!("`{place}` is at or below the free-space floor, in blocks or inodes"),
        hint,
    )
}

fn resend(is_on: bool) -> Finding {
    if is_on {
        return Finding::fine("resend", "On: tasks carry on through a crash or reload of the server");
    }
    let hint = "Unmount the node, and mount it again with this version";
    Finding::problem(Level::Warning, "resend", "Off: a crash of the server ends the node", hint)
}

fn passthrough(status: &Status) -> Finding {
    if status.passthrough {
        return Finding::fine("passthrough", "On: the kernel reads whole files straight from the cache's disk");
    }
    let hint = "Use Linux 6.9 or later, built with `CONFIG_FUSE_PASSTHROUGH`, and mount the node as root";
    Finding::problem(Level::Warning, "passthrough", "Off: first reads go through the server", hint)
}

/// Reports the read-ahead of the `files` mount, if sysfs shows it.
fn read_ahead(files: &Path) -> Option<Finding> {
    let setting = crate::node::read_ahead_setting(files)?;
    let kilobytes: u64 = std::fs::read_to_string(&setting).ok()?.trim().parse().ok()?;
    let size = text::size(kilobytes << 10);
    Some(if kilobytes > KERNEL_READAHEAD_KB {
        Finding::fine("read-ahead", size)
    } else {
        let hint = format!("Mount the node as root, or have root write 4096 to `{setting}`");
        Finding::problem(
            Level::Warning,
            "read-ahead",
            format!("Only {size}, which slows a first pass over a file"),
            hint,
        )
    })
}
