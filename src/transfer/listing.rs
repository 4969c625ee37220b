//! A directory as a resource: its files laid end to end make one remote file.
//!
//! A listing may have half a million items. So it is in memory only while its resource is held, and then compressed in
//! short runs, of which a request opens only those that it needs.

use std::fmt;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use url::Url;

use crate::archive::{Builder, Data, Member, Store, Time, Tree};
use crate::error::{Fault, Result};
use crate::resource::{child_url, decode_path};
use crate::source::{Listed, ListedKind};
use crate::worker::Part;

const RUN_ITEMS: usize = 64;

/// An item with its place in the remote file, which is empty for all but files.
type Placed = (Range<u64>, Listed);

#[derive(Default)]
pub struct Listing {
    runs: Vec<Run>,
    /// Where each file that has any bytes ends.
    ends: Arc<[u64]>,
}

struct Run {
    place: Range<u64>,
    /// Its items, as JSON in a zstd frame.
    packed: Box<[u8]>,
}

impl Run {
    fn items(&self) -> Result<Vec<Placed>> {
        let items: Vec<Listed> = serde_json::from_slice(&zstd::decode_all(&*self.packed)?).map_err(Fault::other)?;
        let mut end = self.place.start;
        Ok(items.into_iter().map(|item| (place_after(&mut end, &item), item)).collect())
    }
}

/// Returns the place of the item that starts at `end`, and moves `end` past it.
fn place_after(end: &mut u64, item: &Listed) -> Range<u64> {
    let start = *end;
    *end = start.saturating_add(item.file_size().unwrap_or(0));
    start..*end
}

impl Listing {
    /// Reads a JSON array of items, without ever holding many of them.
    pub fn read(json: impl Read) -> Result<Self> {
        serde_json::Deserializer::from_reader(BufReader::new(json)).deserialize_seq(Packer).map_err(Fault::other)
    }

    pub fn memory_bytes(&self) -> u64 {
        let runs: usize = self.runs.iter().map(|run| size_of::<Run>() + run.packed.len()).sum();
        (runs + size_of_val(&*self.ends)) as u64
    }

    fn for_each(&self, mut visit: impl FnMut(Placed) -> Result<()>) -> Result<()> {
        self.runs.iter().try_for_each(|run| run.items()?.into_iter().try_for_each(&mut visit))
    }

    /// What `select` makes of each item, in order.
    pub fn collect<T>(&self, select: impl Fn(Listed) -> Option<T>) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.for_each(|(_, item)| {
            all.extend(select(item));
            Ok(())
        })?;
        Ok(all)
    }

    /// The place of the file that has the byte at `offset`.
    pub fn file_at(&self, offset: u64) -> Option<Range<u64>> {
        let (before, after) = self.ends.split_at(self.ends.partition_point(|end| *end <= offset));
        Some(before.last().copied().unwrap_or(0)..*after.first()?)
    }

    pub(super) fn ends(&self) -> Arc<[u64]> {
        self.ends.clone()
    }

    /// What a worker is to read of each file for `range`.
    pub(super) fn parts(&self, directory: &Url, range: &Range<u64>) -> Result<Vec<Part>> {
        let overlaps = |place: &Range<u64>| place.start.max(range.start) < place.end.min(range.end);
        let first = self.runs.partition_point(|run| run.place.end <= range.start);
        let runs = self.runs[first..].iter().take_while(|run| run.place.start < range.end);
        let mut parts = Vec::new();
        for run in runs.filter(|run| overlaps(&run.place)) {
            for (place, item) in run.items()?.into_iter().filter(|(place, _)| overlaps(place)) {
                let wanted = range.start.max(place.start) - place.start..range.end.min(place.end) - place.start;
                let url = child_url(directory, &item.path);
                parts.push(Part {
                    url,
                    version: item.version,
                    has_digest: false,
                    proves_itself: false,
                    takes_noise: false,
                    base: place.start,
                    ranges: vec![wanted],
                });
            }
        }
        Ok(parts)
    }

    /// Builds the member table. A large one is kept in a nameless file in `scratch`.
    pub fn tree(&self, scratch: &Path) -> Result<Tree> {
        let mut builder = Builder::default();
        self.for_each(|(place, item)| {
            let target;
            let member = match &item.kind {
                ListedKind::Directory => Member::Directory,
                ListedKind::File => {
                    Member::File { size: place.end - place.start, data: Data::Flat(Store::Raw, place.start) }
                }
                ListedKind::Symlink(encoded) => {
                    target = decode_path(encoded);
                    Member::Symlink(&target)
                }
            };
            builder.add(&decode_path(&item.path), item.version.mtime.map(Time::from), member)
        })?;
        Ok(Tree::spilled_to(&builder.finish(), scratch)?)
    }
}

/// Turns items into runs while they are parsed.
struct Packer;

impl<'de> Visitor<'de> for Packer {
    type Value = Listing;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a directory's listing")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Listing, A::Error> {
        let mut compressor = zstd::bulk::Compressor::new(1).map_err(A::Error::custom)?;
        let (mut runs, mut ends, mut end) = (Vec::new(), Vec::new(), 0);
        let mut items = std::iter::from_fn(|| items.next_element::<Listed>().transpose()).fuse();
        loop {
            let (run, start) = (items.by_ref().take(RUN_ITEMS).collect::<Result<Vec<_>, _>>()?, end);
            if run.is_empty() {
                return Ok(Listing { runs, ends: ends.into() });
            }
            let places = run.iter().map(|item| place_after(&mut end, item));
            ends.extend(places.filter(|place| !place.is_empty()).map(|place| place.end));
            let json = serde_json::to_vec(&run).map_err(A::Error::custom)?;
            // Copying gives it an allocation of its own size.
            let packed = compressor.compress(&json).map_err(A::Error::custom)?.as_slice().into();
            runs.push(Run { place: start..end, packed });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resource::Version;

    #[test]
    fn the_parts_of_any_range_cover_it_exactly_and_the_listing_is_small() {
        let mut random = fastrand::Rng::with_seed(1);
        let item = |number: usize| {
            // A long stretch has no bytes at all.
            let size = if (300..600).contains(&number) { 0 } else { random.u64(..3) * random.u64(..1000) };
            let kind = if number.is_multiple_of(7) { ListedKind::Directory } else { ListedKind::File };
            Listed { path: format!("data/{number}"), kind, version: Version { size: Some(size), ..Version::default() } }
        };
        let items: Vec<Listed> = (0..1000).map(item).collect();
        let json = serde_json::to_vec(&items).unwrap();
        let (listing, url) = (Listing::read(&*json).unwrap(), Url::parse("file:///d").unwrap());
        assert_eq!(serde_json::to_vec(&listing.collect(Some).unwrap()).unwrap(), json);
        assert!(listing.memory_bytes() < json.len() as u64 / 3);
        let size: u64 = items.iter().filter_map(Listed::file_size).sum();
        assert_eq!(listing.ends().last(), Some(&size));
        for _ in 0..100 {
            let start = random.u64(..size);
            let (range, mut position) = (start..random.u64(start + 1..=size), start);
            for Part { url, base, ranges, version, .. } in listing.parts(&url, &range).unwrap() {
                let number: usize = url.path().rsplit('/').next().unwrap().parse().unwrap();
                assert_eq!(base, items[..number].iter().filter_map(Listed::file_size).sum::<u64>());
                assert!(base + ranges[0].start == position && Some(ranges[0].end) <= version.size);
                position = base + ranges[0].end;
            }
            assert_eq!(position, range.end);
        }
        assert!(Listing::read(&json[..json.len() - 1]).is_err());
    }
}
