//! Probes a file or a directory: its version, its listing, and whether everyone could read it.

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{FileSystem, Kind, Status, ancestors, join};
use crate::error::{Cause, Fault, Result, printable};
use crate::resource::encode_name;
use crate::source::{Listed, ListedKind, MAX_LISTED, Probe, listing_etag};
use crate::text;

const PARALLEL_LISTINGS: usize = 8;
const PARALLEL_CHECKS: usize = 16;

pub async fn probe(system: &impl FileSystem, path: &str) -> Result<Probe> {
    let status = system.status(path).await?;
    let (readable, finished, closed_ancestor) =
        tokio::join!(system.check_readable(path), check_finished(system, path, &status), closed_ancestor(system, path));
    // Not every gateway has this operation, so only a refusal counts.
    readable.or_else(|fault| if fault.cause == Cause::Refused { Err(fault) } else { Ok(()) })?;
    finished?;
    if is_encrypted_file(&status) {
        system.check_decryptable(path).await?;
    }
    let mut probe = Probe {
        version: status.version(),
        validated: true,
        ranges: true,
        listing: None,
        private_because: closed(path, &status).or(closed_ancestor?),
        ..Probe::default()
    };
    if listed_kind(path, &status)? == ListedKind::Directory {
        let listing = descend(system, path, &mut probe.private_because).await?;
        let files = listing.iter().filter(|listed| listed.kind == ListedKind::File);
        probe.version.size = Some(files.filter_map(|listed| listed.version.size).sum());
        probe.version.etag = Some(listing_etag(&listing)?);
        probe.version.stamp = Some(format!("listing {}", text::fingerprint(&listing)?));
        probe.listing = Some(listing);
    }
    Ok(probe)
}

/// All pages of one directory.
pub async fn entries(system: &impl FileSystem, path: &str) -> Result<Vec<Status>> {
    let mut entries: Vec<Status> = Vec::new();
    loop {
        let after = entries.last().map_or("", |last| &last.name);
        let page = system.list(path, after).await?;
        // A file lists as itself, with no name.
        if page.entries.iter().any(|entry| matches!(&*entry.name, "" | "." | "..") || entry.name.contains('/')) {
            return Err(Fault::other(format!("`{}` is not a directory", printable(path))));
        }
        if page.entries.iter().any(|entry| entry.name == after) {
            return Err(Fault::other(format!("the server repeats itself in listing `{}`", printable(path))));
        }
        let more = page.more && !page.entries.is_empty();
        entries.extend(page.entries);
        check_count(entries.len())?;
        if !more {
            return Ok(entries);
        }
    }
}

/// Lists a level at a time, which puts parents first and lets round trips overlap.
async fn descend(system: &impl FileSystem, root: &str, private_because: &mut Option<String>) -> Result<Vec<Listed>> {
    let (mut listing, mut level) = (Vec::new(), vec![(root.to_owned(), String::new())]);
    while !level.is_empty() {
        let list = |(path, prefix): (String, String)| async move {
            match entries(system, &path).await {
                // The source itself may well still be there.
                Err(fault) if fault.cause == Cause::Missing => {
                    Err(Cause::Transient.fault(format!("`{}` vanished while it was listed", printable(&path))))
                }
                entries => Ok((entries?, path, prefix)),
            }
        };
        let mut directories = stream::iter(std::mem::take(&mut level)).map(list).buffered(PARALLEL_LISTINGS);
        while let Some((entries, directory, prefix)) = directories.try_next().await? {
            check_count(listing.len() + entries.len())?;
            let (statuses, parent) = (&entries, &directory);
            let check = |index: usize| async move {
                check_finished(system, &join(parent, &statuses[index].name), &statuses[index]).await
            };
            stream::iter(0..entries.len()).map(check).buffer_unordered(PARALLEL_CHECKS).try_collect::<()>().await?;
            // The files of one directory are in one zone.
            if let Some(file) = entries.iter().find(|status| is_encrypted_file(status)) {
                system.check_decryptable(&join(&directory, &file.name)).await?;
            }
            for status in entries {
                let path = join(&directory, &status.name);
                let encoded = format!("{prefix}{}", encode_name(status.name.as_bytes()));
                let kind = listed_kind(&path, &status)?;
                *private_because = private_because.take().or_else(|| closed(&path, &status));
                if kind == ListedKind::Directory {
                    level.push((path, format!("{encoded}/")));
                }
                listing.push(Listed { path: encoded, kind, version: status.version() });
            }
        }
    }
    Ok(listing)
}

/// Refuses a file that is still being written, which would otherwise be served short.
async fn check_finished(system: &impl FileSystem, path: &str, status: &Status) -> Result<()> {
    if status.kind != Kind::File {
        return Ok(());
    }
    let changed = || Cause::Transient.fault(format!("`{}` changed while it was looked at", printable(path)));
    let blocks = if let Some(blocks) = status.blocks { Ok(blocks) } else { system.blocks(path, status.length).await };
    match blocks {
        Ok(blocks) if blocks.being_written => {
            Err(Fault::other(format!("`{}` is still being written, so its length is not known", printable(path)))
                .hint("Wait until its writer closes it. If the writer has died, run `hdfs debug recoverLease`"))
        }
        // It was closed just after `status` was taken.
        Ok(blocks) if blocks.length != status.length => Err(changed()),
        Err(fault) if fault.cause == Cause::Missing => Err(changed()),
        // A file that may not be read is refused when it is read, and does not spoil its directory.
        Err(fault) if fault.cause != Cause::Refused => Err(fault),
        _ => Ok(()),
    }
}

fn is_encrypted_file(status: &Status) -> bool {
    status.encrypted && status.kind == Kind::File
}

fn check_count(count: usize) -> Result<()> {
    if count > MAX_LISTED {
        return Err(
            Fault::other(format!("the directory has more than {MAX_LISTED} entries")).hint("Ship it as an archive")
        );
    }
    Ok(())
}

fn listed_kind(path: &str, status: &Status) -> Result<ListedKind> {
    match status.kind {
        Kind::File => Ok(ListedKind::File),
        Kind::Directory => Ok(ListedKind::Directory),
        Kind::Symlink => Err(Fault::other(format!("`{}` is an HDFS symlink, which is not followed", printable(path)))),
    }
}

async fn closed_ancestor(system: &impl FileSystem, path: &str) -> Result<Option<String>> {
    if path.starts_with("/.reserved/") {
        return Ok(Some("a path under `/.reserved` hides its real ancestors".to_owned()));
    }
    let check = |ancestor| async move {
        match system.status(ancestor).await {
            Ok(status) => Ok(lacks(ancestor, &status, 0o001)),
            // A passing fault must not decide a resource's namespace.
            Err(fault) if fault.cause == Cause::Transient => Err(fault),
            Err(fault) => Ok(Some(format!("`{}` cannot be checked: {fault}", printable(ancestor)))),
        }
    };
    let checks: Vec<_> = ancestors(path).map(check).collect();
    join_all(checks).await.into_iter().find_map(Result::transpose).transpose()
}

fn closed(path: &str, status: &Status) -> Option<String> {
    lacks(path, status, if status.kind == Kind::Directory { 0o005 } else { 0o004 })
}

/// Why not everyone has the rights `needed`, given as the mode bits of others.
fn lacks(path: &str, status: &Status, needed: u32) -> Option<String> {
    // The group's bits count too: its members are not "others".
    let reason = if status.mode & needed != needed || status.mode >> 3 & needed != needed {
        format!("has mode {:04o}", status.mode & 0o7777)
    } else if status.has_acl {
        "has an ACL".to_owned()
    } else if status.encrypted {
        "is in an encryption zone".to_owned()
    } else {
        return None;
    };
    Some(format!("`{}` {reason}", printable(path)))
}
