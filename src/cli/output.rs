//! Moving what a task left to where its user wants it. Nothing is ever overwritten.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ResolveFlags};
use walkdir::WalkDir;

use super::terminal;
use crate::container::{Ending, Leftovers, delete_tree};
use crate::control::{Client, Request};
use crate::error::{During, Fault, Result};
use crate::text;

const WRITER_PATIENCE: Duration = Duration::from_secs(5);

/// What to rename to put `paths` from `source` into `output`, merging directories that are in both.
pub fn plan(source: &Path, paths: &[OsString], output: &Path) -> Result<Vec<PathBuf>> {
    std::fs::read_dir(source).during(|| "only the container's user, or root, can read it")?;
    let (mut moves, mut pending) = (Vec::new(), paths.iter().map(PathBuf::from).collect::<Vec<_>>());
    while let Some(path) = pending.pop() {
        let (from, to) = (source.join(&path), output.join(&path));
        match std::fs::symlink_metadata(&to) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => moves.push(path),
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
    move_all(&directory, &ending.leftovers, output).map_err(|fault| {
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

/// A path that `cp` can use too.
fn by_descriptor(directory: &OwnedFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), directory.as_raw_fd()).into()
}

/// Gives `action` a path to `relative` that no process left over from the task can redirect with a symlink.
fn with_fixed_path(source: &OwnedFd, relative: &Path, action: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (parent, flags) = (Path::new(".").join(relative).with_file_name(""), OFlags::PATH | OFlags::CLOEXEC);
    let parent = rustix::fs::openat2(source, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    action(&by_descriptor(&parent).join(relative.file_name().unwrap_or_default()))
}

fn move_all(source: &OwnedFd, paths: &[OsString], output: &Path) -> Result<()> {
    let root = by_descriptor(source);
    for path in plan(&root, paths, output)? {
        let to = output.join(&path);
        fs_err::create_dir_all(to.parent().unwrap_or(output))?;
        with_fixed_path(source, &path, |from| move_one(from, &to))?;
    }
    // What is left of merged directories is empty.
    let merged =
        paths.iter().flat_map(|path| WalkDir::new(root.join(path)).follow_root_links(false).contents_first(true));
    for entry in merged.flatten() {
        let relative = entry.path().strip_prefix(&root).unwrap_or(entry.path());
        let _ = with_fixed_path(source, relative, |directory| Ok(std::fs::remove_dir(directory)?));
    }
    Ok(())
}

/// A copy would miss what a process that outlived the task writes later.
fn wait_for_writers(tree: &Path) -> Result<()> {
    let deadline = Instant::now() + WRITER_PATIENCE;
    for entry in WalkDir::new(tree).follow_root_links(false).into_iter().flatten().filter(|it| it.file_type().is_file())
    {
        while crate::sys::is_open_for_writing(entry.path()) {
            if Instant::now() > deadline {
                return Err(Fault::other(format!("a process is still writing `{}`", entry.file_name().display())));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}

fn move_one(from: &Path, to: &Path) -> Result<()> {
    if rename_new(from, to).is_ok() {
        return Ok(());
    }
    // Another file system, or a read-only directory. `cp` keeps links, modes, times and holes.
    wait_for_writers(from)?;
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
