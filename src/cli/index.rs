//! `sidefs index`.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

use super::arguments::IndexArguments;
use super::{profile, terminal};
use crate::archive::index::{Draft, Header};
use crate::control::Client;
use crate::error::{Cause, During, Fault, Result};
use crate::resource::{INDEX_SUFFIX, Uri};
use crate::text;

/// Below this, the size of an index is of no concern.
const SMALL_INDEX_BYTES: u64 = 64 << 10;

pub fn write(client: impl FnOnce() -> Result<Client>, arguments: IndexArguments) -> Result<()> {
    let IndexArguments { archive, output, profile, name, command } = arguments;
    let cannot_index = || format!("Cannot index `{}`", archive.display());
    let (raw, before) = open_archive(&archive).during(cannot_index)?;
    let archive_name = archive.file_name().unwrap_or_default();
    let output = output.unwrap_or_else(|| archive.with_added_extension(&INDEX_SUFFIX[1..]));
    let cannot_write = || format!("Cannot write `{}`", output.display());
    check_output(&output).during(cannot_write)?;
    let directory = real_directory_of(&output).during(cannot_write)?;
    let relative =
        pathdiff::diff_paths(real_directory_of(&archive)?.join(archive_name), &directory).unwrap_or_default();

    let windows = tempfile::tempfile_in(&directory).during(cannot_write)?;
    let mut draft = Draft::new(&raw, &archive_name.to_string_lossy(), windows).during(cannot_index)?;
    let write = |draft: &Draft| -> Result<NamedTempFile> {
        let mut file = tempfile::Builder::new().prefix(".").suffix(INDEX_SUFFIX).tempfile_in(&directory)?;
        admit_readers_of(&raw, file.as_file())?;
        draft.write(relative.as_os_str().as_bytes(), &mut file)?;
        Ok(file)
    };
    let mut delivered = Ok(());
    if profile {
        let name = name.unwrap_or_else(|| output.file_name().unwrap_or_default().to_string_lossy().into_owned());
        let unprofiled = write(&draft).during(cannot_write)?;
        let reads;
        (reads, delivered) = profile::record(&client()?, unprofiled.path(), &name, &command)?;
        if let (Err(_), Err(fault)) = (&reads, &delivered) {
            terminal::error(fault);
        }
        draft.set_profile(reads.during(|| format!("Did not write `{}`", output.display()))?);
    }
    let index = write(&draft).during(cannot_write)?;
    let after = raw.metadata()?;
    if (after.len(), after.modified()?) != (before.len(), before.modified()?) {
        return Err(Cause::Changed.fault("it changed while it was read").during(cannot_index()));
    }
    index.as_file().sync_all().during(cannot_write)?;
    let size = index.persist(&output).map_err(|failure| failure.error).during(cannot_write)?.metadata()?.len();
    let share = size as f64 / before.len() as f64;
    terminal::note(&format!(
        "Wrote `{}` ({}, {:.1}% of the archive)",
        output.display(),
        text::size(size),
        share * 100.0
    ));
    if share > Draft::MAX_SHARE && size > SMALL_INDEX_BYTES {
        terminal::warning(
            "The index is large because the members are so small that their names are much of the archive",
        );
    }
    delivered
}

/// Lets only those read the index who can read the archive, since it shows the members' names.
fn admit_readers_of(archive: &File, index: &File) -> Result<()> {
    let found = archive.metadata()?;
    let same_group = std::os::unix::fs::fchown(index, None, Some(found.gid())).is_ok();
    // The directory may have handed one down.
    let _ = rustix::fs::fremovexattr(index, "system.posix_acl_access");
    let readers = if crate::source::has_acl(archive) {
        0
    } else if same_group || found.mode() & 0o044 == 0o044 {
        0o044
    } else {
        0
    };
    Ok(index.set_permissions(Permissions::from_mode(0o600 | found.mode() & readers))?)
}

fn open_archive(path: &Path) -> Result<(File, Metadata)> {
    if Uri::has_scheme(&path.to_string_lossy()) && !path.exists() {
        return Err(
            Fault::other("it is not a local path").hint("Index a local copy, and upload the index beside the archive")
        );
    }
    if !std::fs::metadata(path)?.is_file() {
        return Err(Fault::other("it is not a regular file"));
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

/// Fails if `output` exists and is not an index, so that no other file is ever overwritten.
fn check_output(output: &Path) -> Result<()> {
    if !output.as_os_str().as_bytes().ends_with(INDEX_SUFFIX.as_bytes()) {
        return Err(Fault::other(format!("an index is known by its name, which must end in `{INDEX_SUFFIX}`")));
    }
    if output.exists() && !(output.is_file() && Header::may_start(&File::open(output)?)?) {
        return Err(Fault::other("it exists, and is not an index"));
    }
    Ok(())
}

fn real_directory_of(file: &Path) -> Result<std::path::PathBuf> {
    Ok(Path::new(".").join(file).with_file_name("").canonicalize()?)
}
