//! Probes a file or a directory: its version, its listing, and whether everyone could read it.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path};
use std::time::Instant;

use rustix::fs::{FileType, OFlags};

use super::threads::Thread;
use super::trust::Trust;
use super::{Local, entries_of, has_acl, real_path, version_of};
use crate::error::{Fault, Result};
use crate::resource::encode_name;
use crate::source::{Listed, ListedKind, MAX_LISTED, Probe, listing_etag};
use crate::text;

/// `file` is the source itself. The probe may be used from the returned moment on, or at once if there is none.
pub fn probe(
    source: &Local,
    thread: &mut Thread,
    file: &File,
    metadata: &Metadata,
) -> Result<(Probe, Option<Instant>)> {
    let mut walk = Walk {
        source,
        thread,
        listing: Vec::new(),
        ancestors: Vec::new(),
        private_because: None,
        trust: Trust::default(),
    };
    walk.check_open_to_all(&source.path, file, metadata)?;
    let mut version = version_of(metadata);
    if metadata.is_dir() {
        walk.descend(&source.path, "", 0, file, metadata)?;
        let files = walk.listing.iter().filter(|listed| listed.kind == ListedKind::File);
        version.size = Some(files.filter_map(|listed| listed.version.size).sum());
        version.etag = Some(listing_etag(&walk.listing)?);
        version.stamp = Some(format!("listing {}", text::fingerprint(&walk.listing)?));
    } else if metadata.len() == 0 && file.read_at(&mut [0], 0).is_ok_and(|read| read > 0) {
        return Err(Fault::other("the source states no size, as files under `/proc` do").hint("Ship a copy of it"));
    } else {
        walk.trust.examine(&source.path, file, metadata, &mut version, walk.thread)?;
    }
    let Walk { listing, private_because, trust, .. } = walk;
    let listing = metadata.is_dir().then_some(listing);
    trust.apply_to(Probe { version, validated: true, ranges: true, listing, private_because, ..Probe::default() })
}

struct Walk<'a> {
    source: &'a Local,
    thread: &'a mut Thread,
    listing: Vec<Listed>,
    ancestors: Vec<(u64, u64)>,
    private_because: Option<String>,
    trust: Trust,
}

impl Walk<'_> {
    fn check_open_to_all(&mut self, path: &Path, file: &File, metadata: &Metadata) -> Result<()> {
        self.check_mode(path, file, metadata);
        if self.private_because.is_some() {
            return Ok(());
        }
        let place = self.thread.place();
        self.private_because = self.closed_ancestor(path, file);
        self.thread.move_to(&place)
    }

    fn check_mode(&mut self, path: &Path, file: &File, metadata: &Metadata) {
        let needed = if metadata.is_dir() { 0o005 } else { 0o004 };
        self.private_because = self.private_because.take().or_else(|| closed(path, file, metadata, needed));
    }

    /// The first directory on the way to `path` that not everyone may enter, also behind symlinks.
    fn closed_ancestor(&mut self, path: &Path, file: &File) -> Option<String> {
        let Ok(real) = real_path(file) else { return Some("its real path is unknown".to_owned()) };
        let mut ancestors: Vec<&Path> = path.ancestors().skip(1).chain(real.ancestors().skip(1)).collect();
        ancestors.sort();
        ancestors.dedup();
        ancestors.into_iter().find_map(|ancestor| {
            match self.source.go_to(ancestor, self.thread).and_then(|()| self.source.open(ancestor, OFlags::PATH)) {
                Ok((directory, metadata)) => closed(ancestor, &directory, &metadata, 0o001),
                Err(fault) => Some(fault.message),
            }
        })
    }

    /// `depth` counts from the root, or from the last symlink that was followed.
    fn descend(
        &mut self,
        path: &Path,
        prefix: &str,
        depth: usize,
        directory: &File,
        metadata: &Metadata,
    ) -> Result<()> {
        if self.ancestors.contains(&(metadata.dev(), metadata.ino())) {
            return Err(Fault::other(format!("`{}` is a symlink to a directory that contains it", path.display())));
        }
        self.ancestors.push((metadata.dev(), metadata.ino()));
        let place = self.thread.place();
        for (name, file_type) in entries_of(directory)? {
            if self.listing.len() >= MAX_LISTED {
                return Err(Fault::other(format!("the directory has more than {MAX_LISTED} entries"))
                    .hint("Ship it as an archive"));
            }
            let entry = path.join(&name);
            // Another file system may be mounted there.
            if matches!(file_type, FileType::Directory | FileType::Unknown) {
                self.source.go_to(&entry, self.thread)?;
            }
            self.visit(&entry, format!("{prefix}{}", encode_name(name.as_bytes())), depth)?;
            self.thread.move_to(&place)?;
        }
        self.ancestors.pop();
        Ok(())
    }

    fn visit(&mut self, path: &Path, encoded: String, depth: usize) -> Result<()> {
        let (entry, own) = self.source.open(path, OFlags::PATH | OFlags::NOFOLLOW)?;
        if own.is_symlink() {
            // A link that leaves the directory would lead elsewhere from the mount, so its target is shipped.
            let target = OsString::from_vec(rustix::fs::readlinkat(&entry, "", Vec::new())?.into_bytes());
            if stays_inside(&target, depth) || self.dangles(path)? {
                let kind = ListedKind::Symlink(encode_name(target.as_bytes()));
                self.listing.push(Listed { path: encoded, kind, version: version_of(&own) });
                return Ok(());
            }
        } else if !own.is_file() && !own.is_dir() {
            return Ok(());
        }
        let (file, metadata) = self.source.open_to_read(path)?;
        if own.is_symlink() {
            self.check_open_to_all(path, &file, &metadata)?;
        } else {
            self.check_mode(path, &file, &metadata);
        }
        let kind = if metadata.is_dir() { ListedKind::Directory } else { ListedKind::File };
        let prefix = format!("{encoded}/");
        let mut version = version_of(&metadata);
        if !metadata.is_dir() {
            self.trust.examine(path, &file, &metadata, &mut version, self.thread)?;
        }
        self.listing.push(Listed { path: encoded, kind, version });
        if metadata.is_dir() {
            self.descend(path, &prefix, if own.is_symlink() { 0 } else { depth + 1 }, &file, &metadata)?;
        }
        Ok(())
    }

    /// Whether a symlink leads nowhere. If it leads somewhere, the walk is now at that place.
    fn dangles(&mut self, link: &Path) -> Result<bool> {
        self.source.go_to(link, self.thread)?;
        Ok(self.source.open(link, OFlags::PATH).is_err())
    }
}

/// Why not everyone has the rights `needed`, given as the mode bits of others.
fn closed(path: &Path, file: &File, metadata: &Metadata, needed: u32) -> Option<String> {
    // The group's bits count too: its members are not "others".
    if metadata.mode() & needed != needed || metadata.mode() >> 3 & needed != needed {
        return Some(format!("`{}` has mode {:04o}", path.display(), metadata.mode() & 0o7777));
    }
    has_acl(file).then(|| format!("`{}` has an ACL", path.display()))
}

/// A `..` after a name could climb out of wherever that name leads.
fn stays_inside(target: &OsStr, depth: usize) -> bool {
    let mut parts = Path::new(target).components().filter(|part| *part != Component::CurDir).peekable();
    let climbs = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    climbs <= depth && parts.all(|part| matches!(part, Component::Normal(_)))
}
