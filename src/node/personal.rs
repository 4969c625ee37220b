//! The node that is started for a user on demand.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use super::Settings;
use super::local_disk::{self, Medium};
use crate::error::{During, Result};
use crate::text;

const JOB_VARIABLES: [&str; 5] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "CONTAINER_ID"];

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Each host has its own, since home directories are often shared.
fn cache_in_home() -> Option<PathBuf> {
    let base = etcetera::choose_base_strategy().ok()?;
    Some(base.cache_dir().join("sidefs").join(rustix::system::uname().nodename().to_string_lossy().as_ref()))
}

/// The cache directory of a user's own node: in the home directory if that is local, and else on a local disk.
pub fn default_cache_dir() -> Result<PathBuf> {
    if let Some(directory) = variable("SIDEFS_CACHE_DIR") {
        return Ok(std::path::absolute(directory)?);
    }
    // 0.1.0 used the home directory wherever it was, and what it left there may be a task's only output.
    let is_fit = |cache: &PathBuf| Medium::of(cache).is_some_and(|it| it != Medium::Elsewhere || has_been_used(cache));
    cache_in_home().filter(is_fit).map_or_else(|| Ok(local_disk::directory()?.join("cache")), Ok)
}

/// Whether a node has had a resource, a container or a log there. One that could not even lock the directory has not.
fn has_been_used(cache: &Path) -> bool {
    ["v1/serials", "v1/node.log"].iter().any(|name| cache.join(name).exists())
        || cache.join("v1/scratch").read_dir().is_ok_and(|mut containers| containers.next().is_some())
}

/// The cache among these that is used only because an earlier version left it in a shared home directory.
pub fn inherited_cache(settings: &Settings) -> Option<PathBuf> {
    cache_in_home()
        .filter(|cache| settings.config.cache_dirs.contains(cache) && Medium::of(cache) == Some(Medium::Elsewhere))
}

/// The settings of the node that is started on demand at `directory`.
pub fn settings(directory: &Path) -> Result<Settings> {
    let (config, cache_dirs) = (variable("SIDEFS_CONFIG"), Vec::from_iter(variable("SIDEFS_CACHE_DIR")));
    Ok(Settings {
        personal: true,
        ..Settings::new(directory, config.as_deref(), &cache_dirs, None, default_cache_dir)?
    })
}

/// What a node started from here would die with. A scheduler ends a job by its control group or its process tree, so
/// each job has its own node; all the logins of a user count as one.
fn scope() -> impl serde::Serialize {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_slice = format!("/user-{}.slice/", rustix::process::geteuid());
    let groups: Vec<String> =
        groups.lines().filter_map(|line| line.split(&own_slice).next()).map(str::to_owned).collect();
    let mounts = std::fs::metadata("/proc/self/ns/mnt").map(|namespace| namespace.ino()).ok();
    (groups, mounts, JOB_VARIABLES.map(|name| std::env::var(name).ok()))
}

/// Where this user's node for this cache is, or will be.
pub fn directory() -> Result<PathBuf> {
    let parent = local_disk::own_directory_in(Path::new("/tmp"))?;
    // By inode and birth, so that a cache which was deleted and made again gets a new node.
    let cache = settings(&parent)?.config.cache_dirs.swap_remove(0);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&cache)
        .during(|| format!("Cannot make the cache directory `{}`", cache.display()))
        .map_err(|fault| fault.hint("Set `SIDEFS_CACHE_DIR`"))?;
    let found = fs_err::metadata(&cache)?;
    Ok(parent.join(&text::fingerprint(&(found.dev(), found.ino(), found.created().ok(), scope()))?[..12]))
}
