//! `--link-into`: a container's entries, linked into a directory that belongs to someone else.
//!
//! The links lead through the working directory, so they die with the container and can be told from any other.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::container::{ContainerView, Job, LinkInto};
use crate::error::{Fault, Result};
use crate::resource::{Kind, name};

enum Place {
    Free,
    /// The name already is the source, or is this container's own link.
    Served,
    DeadLink,
}

/// Finds clashes before anything is made or fetched. `workdir` is the container's, if it exists already.
pub fn plan(directory: &Path, job: &Job, workdir: Option<&Path>) -> Result<LinkInto> {
    let directory = fs_err::canonicalize(directory)?;
    if !directory.is_dir() {
        return Err(Fault::other(format!("`{}` is not a directory", directory.display())));
    }
    let mut made: Vec<String> = Vec::new();
    for declaration in job.declarations.iter().filter(|declaration| declaration.uri.wildcard().is_none()) {
        let name = declaration.entry_name()?;
        inspect(&directory, &name, declaration.uri.local_path().filter(|_| declaration.kind == Kind::File), workdir)?;
        for parent in name::parents(&name) {
            if directory.join(parent).symlink_metadata().is_err() && !made.iter().any(|known| known == parent) {
                made.push(parent.to_owned());
            }
        }
    }
    Ok(LinkInto { directory, made })
}

fn inspect(directory: &Path, name: &str, source: Option<PathBuf>, workdir: Option<&Path>) -> Result<Place> {
    let path = directory.join(name);
    if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
        return Ok(Place::Free);
    }
    let target = std::fs::read_link(&path).ok();
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let is_own = target.is_some() && target == workdir.map(|workdir| workdir.join(name));
    if is_own || source.is_some_and(|source| identity(&source).is_some_and(|source| Some(source) == identity(&path))) {
        return Ok(Place::Served);
    }
    let in_a_container = |target: &PathBuf| {
        let above = target.ancestors().nth(Path::new(name).components().count() + 1);
        target.is_absolute() && target.ends_with(name) && above.is_some_and(|above| above.ends_with("containers"))
    };
    let is_dead =
        |target: &PathBuf| target.metadata().is_err_and(|error| error.kind() != std::io::ErrorKind::PermissionDenied);
    if target.filter(in_a_container).as_ref().is_some_and(is_dead) {
        return Ok(Place::DeadLink);
    }
    Err(Fault::other(format!("`{}` already exists, so the entry `{name}` cannot be linked there", path.display()))
        .hint("Move it away, or give the entry another name with `#name`"))
}

pub fn add(container: &ContainerView) -> Result<()> {
    let Some(LinkInto { directory, .. }) = &container.link_into else { return Ok(()) };
    for entry in &container.entries {
        let source = url::Url::parse(&entry.uri).ok().filter(|url| url.scheme() == "file" && entry.kind == Kind::File);
        let (path, source) = (directory.join(&entry.name), source.and_then(|url| url.to_file_path().ok()));
        match inspect(directory, &entry.name, source, Some(&container.workdir))? {
            Place::Served => continue,
            Place::DeadLink => fs_err::remove_file(&path)?,
            Place::Free => fs_err::create_dir_all(path.parent().unwrap_or(directory))?,
        }
        fs_err::os::unix::fs::symlink(container.workdir.join(&entry.name), path)?;
    }
    Ok(())
}

/// Removes only what [`add`] made and is still as it made it.
pub fn remove(container: &ContainerView) {
    let Some(LinkInto { directory, made }) = &container.link_into else { return };
    for entry in &container.entries {
        let path = directory.join(&entry.name);
        if std::fs::read_link(&path).is_ok_and(|target| target == container.workdir.join(&entry.name)) {
            let _ = std::fs::remove_file(path);
        }
    }
    made.iter().rev().for_each(|parent| drop(std::fs::remove_dir(directory.join(parent))));
}
