//! The part of a directory that a filter selects, as a source of its own.
//!
//! Its version is made from the selected files alone. So a change elsewhere in the directory is no change, and two
//! filters share a cached copy exactly if they select the same files.

use std::collections::{BTreeMap, HashSet};

use super::{Listed, ListedKind, Probe, listing_etag};
use crate::error::{Fault, Result, printable};
use crate::resource::{Filter, Pin, Selector, Version, decode_path, name};
use crate::text;

/// As many as the kernel follows in one path.
const MAX_LINKS: usize = 40;
/// Tells the pin of a selection from that of its whole directory.
const ETAG_PREFIX: &str = "selection-";

impl Probe {
    /// Leaves only what `filter` selects, if this is a directory. A `pin` that fits the whole also fits the part.
    /// Fails unless `pin` fits the one that it was made of.
    pub fn select(mut self, filter: &Filter, pin: &Pin) -> Result<Self> {
        let Some(listing) = self.listing.as_mut().filter(|_| !filter.is_empty()) else { return Ok(self) };
        let selected = with_targets(listing, &filter.selector()?);
        if selected.is_empty() && !listing.is_empty() {
            let options = [("include", &filter.include), ("exclude", &filter.exclude)].into_iter();
            let shown = options.flat_map(|(option, globs)| globs.iter().map(move |it| format!("--{option} {it}")));
            let message = format!("`{}` selects nothing in it", printable(&shown.collect::<Vec<_>>().join(" ")));
            return Err(Fault::other(message).hint("Globs match the paths in a directory, and follow no symlink"));
        }
        let kept: HashSet<String> =
            selected.into_iter().flat_map(|path| name::parents(path).chain([path])).map(str::to_owned).collect();
        listing.retain(|item| kept.contains(&item.path));
        // A directory's own times change with the files that are left out.
        for directory in listing.iter_mut().filter(|item| item.kind == ListedKind::Directory) {
            directory.version = Version::default();
        }
        let bytes = listing.iter().filter_map(Listed::file_size).fold(0, u64::saturating_add);
        let (size, stamp) = (Some(bytes), Some(format!("selection {}", text::fingerprint(listing)?)));
        let mut version =
            Version { size, etag: Some(ETAG_PREFIX.to_owned() + &listing_etag(listing)?), ..Version::default() };
        if pin.etag.as_ref().is_some_and(|etag| etag.starts_with(ETAG_PREFIX)) {
            version.check_pin(pin)?;
        } else {
            // Such a pin's size may still be that of the selection.
            let pin = Pin { size: pin.size.filter(|pinned| *pinned != bytes), ..pin.clone() };
            let with_selected =
                |it: Fault| Fault { message: format!("{}, of which {bytes} bytes are selected", it.message), ..it };
            self.version.check_pin(&pin).map_err(with_selected)?;
            if pin.names_a_version() {
                version = Version { size, ..self.version };
            }
        }
        self.version = Version { stamp, ..version };
        Ok(self)
    }
}

/// A listing by its decoded paths.
type Paths<'a> = BTreeMap<Vec<u8>, &'a Listed>;

/// The paths that `selector` selects, and all that their symlinks lead to unless it is excluded.
fn with_targets<'a>(listing: &'a [Listed], selector: &Selector) -> HashSet<&'a str> {
    let is_directory = |item: &Listed| item.kind == ListedKind::Directory;
    let is_link = |item: &&Listed| matches!(item.kind, ListedKind::Symlink(_));
    let selected: Vec<_> = listing.iter().filter(|item| selector.selects(&item.path, is_directory(item))).collect();
    let mut kept: HashSet<&str> = selected.iter().map(|item| &*item.path).collect();
    let mut links: Vec<_> = selected.into_iter().filter(is_link).collect();
    if links.is_empty() {
        return kept;
    }
    let paths: Paths = listing.iter().map(|item| (decode_path(&item.path), item)).collect();
    let (mut followed, mut targets) = (HashSet::new(), HashSet::new());
    while let Some(link) = links.pop() {
        if !followed.insert(&link.path) {
            continue;
        }
        let Some((mut needed, target)) = follow(&paths, link) else { continue };
        if targets.insert(target.clone()) {
            let prefix = if target.is_empty() { Vec::new() } else { [&target[..], b"/"].concat() };
            let beneath = paths.range(prefix.clone()..).take_while(|(path, _)| path.starts_with(&prefix));
            let beneath: Vec<_> = beneath.map(|(_, item)| *item).collect();
            links.extend(beneath.iter().copied().filter(is_link).filter(|it| !selector.excludes(&it.path, false)));
            needed.extend(beneath);
        }
        needed.retain(|item| !selector.excludes(&item.path, is_directory(item)));
        kept.extend(needed.into_iter().map(|item| &*item.path));
    }
    kept
}

/// The items that the kernel passes on its way from `link`, and the path where that ends, if it is in the directory.
fn follow<'a>(paths: &Paths<'a>, link: &Listed) -> Option<(Vec<&'a Listed>, Vec<u8>)> {
    let backwards =
        |encoded: &str| decode_path(encoded).rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
    let (mut ahead, mut at, mut passed, mut links) = (backwards(&link.path), Vec::new(), Vec::new(), 0);
    while let Some(part) = ahead.pop() {
        match &part[..] {
            b"" | b"." => {}
            b".." => drop(at.pop()?),
            _ => {
                at.push(part);
                // A listing may leave out a directory that only leads to others.
                let Some(item) = paths.get(&at.join(&b'/')) else { continue };
                passed.push(*item);
                if let ListedKind::Symlink(target) = &item.kind {
                    links += 1;
                    if links > MAX_LINKS || decode_path(target).starts_with(b"/") {
                        return None;
                    }
                    at.pop();
                    ahead.extend(backwards(target));
                }
            }
        }
    }
    Some((passed, at.join(&b'/')))
}
