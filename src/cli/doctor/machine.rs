//! What a node needs of the machine.
//!
//! But for a kernel that is too old, these are only warnings: whether a node can serve is decided by trying it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use rustix::fs::ResolveFlags;

use super::{Finding, Level};
use crate::kernel;
use crate::procfs::Exit;

/// Checks the machine. With `personal`, it also checks that this user can mount.
pub fn check(personal: bool) -> Vec<Finding> {
    let is_root = rustix::process::geteuid().is_root();
    let mut findings = kernel();
    if personal || is_root {
        findings.push(device());
    }
    if personal && !is_root {
        findings.push(fusermount());
    }
    findings
}

/// The kernel's version, and what its age costs. Passthrough is left to the node, which knows whether it has it.
fn kernel() -> Vec<Finding> {
    if let Err(fault) = kernel::require_supported() {
        return vec![Finding::problem(Level::Error, "kernel", fault.message, fault.hint.unwrap_or_default())];
    }
    // Only a mount can ask what FUSE has, so the first two go by the version.
    let costs = [
        (kernel::is_before((4, 20)), "4.20", "Unless its vendor has updated FUSE, no listing or symlink is cached"),
        (kernel::is_before((5, 1)), "5.1", "Unless its vendor has updated FUSE, opening a directory calls the server"),
        (
            matches!(Exit::of(1), Ok(Exit::Polled(_))),
            "5.3",
            "No `pidfd_open`: a killed `run` is noticed up to 1 s late",
        ),
        (!kernel::can_resolve(ResolveFlags::empty()), "5.6", "No `openat2`: paths are followed one name at a time"),
        (!kernel::can_resolve(ResolveFlags::CACHED), "5.12", "No `RESOLVE_CACHED`: each read changes threads"),
    ];
    let costs = costs.into_iter().filter(|(applies, ..)| *applies).map(|(_, version, cost)| {
        Finding::problem(Level::Warning, "kernel", cost, format!("This only costs time. Linux {version} has it"))
    });
    let version = Finding::fine("kernel", format!("Linux {}", kernel::release()));
    [version].into_iter().chain(costs).collect()
}

fn device() -> Finding {
    let Err(error) = File::options().read(true).write(true).open("/dev/fuse") else {
        return Finding::fine("fuse", "This user may open `/dev/fuse`");
    };
    let hint = match error.kind() {
        ErrorKind::PermissionDenied => "Run `chmod 666 /dev/fuse` as root",
        _ => "Run `modprobe fuse` as root; a container needs `--device /dev/fuse`",
    };
    Finding::problem(Level::Warning, "fuse", format!("Cannot open `/dev/fuse`: {error}"), hint)
}

fn fusermount() -> Finding {
    let problem = |message: String, hint: &str| Finding::problem(Level::Warning, "fusermount3", message, hint);
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders)
        .map(|folder| folder.join("fusermount3"))
        .find_map(|path| Some((path.metadata().ok()?, path.display().to_string())));
    match found {
        None => problem("It is not on the `PATH`".into(), "Install the package `fuse3`"),
        Some((file, path)) if file.uid() != 0 || file.mode() & libc::S_ISUID == 0 => {
            problem(format!("`{path}` is not setuid root"), "Install the system's own package `fuse3`")
        }
        Some((_, path)) if rustix::thread::no_new_privs() == Ok(true) => problem(
            format!("`{path}` cannot gain root here, since `no_new_privs` is set"),
            "Start a node outside this sandbox with `sidefs mount`, and set `SIDEFS_MOUNT`",
        ),
        Some((_, path)) => Finding::fine("fusermount3", format!("`{path}` is setuid root")),
    }
}
