//! Moving what a task left to where its user wants it. Nothing is ever overwritten.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{CWD, RenameFlags};

use super::terminal;
use crate::container::{Ending, Leftovers, delete_tree};
use crate::control::{Client, Request};
use crate::error::{During, Fault, Result};
use crate::text;

/// The renames that put `paths` from `source` into `output`, merging directories that are in both.
pub fn plan(source: &Path, paths: &[OsString], output: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let (mut moves, mut pending) = (Vec::new(), paths.iter().map(PathBuf::from).collect::<Vec<_>>());
    while let Some(path) = pending.pop() {
        let (from, to) = (source.join(&path), output.join(&path));
        match std::fs::symlink_metadata(&to) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => moves.push((from, to)),
            Ok(existing) if existing.is_dir() && from.symlink_metadata()?.is_dir() => {
                for child in std::fs::read_dir(&from)? {
                    pending.push(path.join(child?.file_name()));
                }
            }
            Ok(_) => return Err(Fault::other(format!("`{}` already exists", to.display()))),
            Err(error) => return Err(Fault::from(error).during(format!("cannot use `{}`", to.display()))),
        }
    }
    Ok(moves)
}

/// Fails if `output` could not take files, without making it.
pub fn check_writable(output: &Path) -> Result<()> {
    let existing =
        std::path::absolute(output)?.ancestors().find(|path| path.exists()).map(Path::to_owned).unwrap_or_default();
    let writable = rustix::fs::access(existing.join("."), rustix::fs::Access::WRITE_OK | rustix::fs::Access::EXEC_OK);
    writable.during(|| format!("Cannot write to `{}`", output.display()))
}

/// Moves the leftovers out of a finished container, which is then removed.
pub fn deliver(client: &Client, ending: &Ending, directory: Option<OwnedFd>, output: &Path) -> Result<()> {
    let Some(directory) = directory else { return Ok(()) };
    let (id, kept_at) = (&ending.holder, ending.before.workdir.with_file_name(&ending.holder));
    let source = PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), directory.as_raw_fd()));
    move_all(&source, &ending.leftovers, output).map_err(|fault| {
        fault.during(format!("Cannot move the task's output to `{}`", output.display())).hint(format!(
            "It is kept in `{}`; fetch it with `sidefs container remove {id} --output DIR`",
            kept_at.display()
        ))
    })?;
    terminal::note(&format!(
        "Moved the task's output ({}) to `{}`",
        text::count(ending.leftovers.len(), "item"),
        output.display()
    ));
    if !ending.lingers {
        // Anything that a stray process wrote since keeps the container, and `container list` shows it.
        let _ = client.ask::<Ending>(&Request::End { id: id.clone(), leftovers: Leftovers::Refuse });
    }
    Ok(())
}

fn move_all(source: &Path, paths: &[OsString], output: &Path) -> Result<()> {
    for (from, to) in plan(source, paths, output)? {
        fs_err::create_dir_all(to.parent().unwrap_or(output))?;
        move_one(&from, &to)?;
    }
    // What is left of merged directories is empty.
    for path in paths.iter().map(|path| source.join(path)).filter(|path| path.symlink_metadata().is_ok()) {
        let directories = walkdir::WalkDir::new(path).follow_root_links(false).contents_first(true);
        directories.into_iter().flatten().for_each(|entry| drop(std::fs::remove_dir(entry.path())));
    }
    Ok(())
}

fn move_one(from: &Path, to: &Path) -> Result<()> {
    if rename_new(from, to).is_ok() {
        return Ok(());
    }
    // Another file system, or a read-only directory. `cp` keeps links, modes, times and holes.
    let partial = to.with_file_name(format!(".sidefs-partial-{}", text::random_id::<4>()?));
    let copy = Command::new("cp").args(["-a", "--"]).args([from, &partial]).stdin(Stdio::null()).output();
    let copy = copy.during(|| "cannot run `cp`")?;
    let placed = if copy.status.success() {
        rename_new(&partial, to).during(|| format!("cannot make `{}`", to.display()))
    } else {
        Err(Fault::other(String::from_utf8_lossy(&copy.stderr).lines().next().unwrap_or("`cp` failed")))
    };
    delete_tree(if placed.is_ok() { from } else { &partial });
    placed
}

fn rename_new(from: &Path, to: &Path) -> std::io::Result<()> {
    match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS knows no flags.
        Err(rustix::io::Errno::INVAL) if to.symlink_metadata().is_err() => std::fs::rename(from, to),
        result => Ok(result?),
    }
}
