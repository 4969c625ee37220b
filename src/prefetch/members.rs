//! Which other members of an archive a task will read: those in the same directory, or all of them.

use std::collections::HashMap;

use crate::archive::{Body, Data, Node, Tree};
use crate::error::Result;

/// After every so many reads in one directory, its small members are predicted.
const SIBLING_READS: u32 = 2;
const MAX_SIBLING_BYTES: u64 = 128 << 10;
const MAX_SIBLINGS: usize = 128;
/// A task that has covered a sixth of the members, and at least 256, is taken to be reading all of them.
const SCAN_SHARE: usize = 6;
const MIN_SCAN_READS: usize = 256;
/// The kernel's own read-ahead serves a larger member well.
const MAX_SCANNED_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub node: u32,
    pub size: u64,
}

/// What a read suggests. Both may hold.
#[derive(Default)]
pub struct Pattern {
    pub is_scan: bool,
    pub reads_siblings: bool,
}

/// Follows the reads of one archive's members.
pub struct Members {
    /// Whether each member has been read or predicted.
    is_covered: Vec<bool>,
    covered: usize,
    reads_by_directory: HashMap<u32, u32>,
    has_scanned: bool,
}

impl Members {
    pub fn new(count: usize) -> Self {
        Self { is_covered: vec![false; count], covered: 0, reads_by_directory: HashMap::new(), has_scanned: false }
    }

    /// Marks a member as read or predicted. Returns false if it was already.
    pub fn cover(&mut self, node: u32) -> bool {
        let is_new = self.is_covered.get_mut(node as usize).is_some_and(|it| !std::mem::replace(it, true));
        self.covered += usize::from(is_new);
        is_new
    }

    /// How many members have been read or predicted.
    pub fn covered(&self) -> usize {
        self.covered
    }

    /// A task has read a member in `directory` that was not covered.
    pub fn after_read(&mut self, directory: u32) -> Pattern {
        let is_scan = !self.has_scanned && self.covered >= MIN_SCAN_READS.max(self.is_covered.len() / SCAN_SHARE);
        self.has_scanned |= is_scan;
        let reads = self.reads_by_directory.entry(directory).or_default();
        *reads += 1;
        Pattern { is_scan, reads_siblings: reads.is_multiple_of(SIBLING_READS) }
    }
}

/// The member, if it is an ordinary file of up to `limit` bytes.
fn ordinary(index: u32, node: &Node, limit: u64) -> Option<Member> {
    let is_ordinary = matches!(node.body, Body::File(Data::Flat(..))) && (1..=limit).contains(&node.size);
    is_ordinary.then_some(Member { node: index, size: node.size })
}

/// The small members after the one at `position` in `directory`, and then those before it.
pub fn siblings(tree: &Tree, directory: u32, position: usize) -> Result<Vec<Member>> {
    let from = |skip: usize| tree.children(directory, skip).take(MAX_SIBLINGS);
    let around = from(position).chain(from(position.saturating_sub(MAX_SIBLINGS)));
    let small = around.filter_map(|child| child.map(|it| ordinary(it.index, &it.node, MAX_SIBLING_BYTES)).transpose());
    small.take(MAX_SIBLINGS).collect()
}

/// All members in the order of `find`, from `first` to the end and then from the start. There are none if they would
/// take more than `memory` bytes of the page cache.
pub fn all_from(tree: &Tree, first: u32, memory: u64) -> Result<Vec<Member>> {
    let (mut members, mut start) = (Vec::new(), 0);
    for child in tree.walk() {
        let child = child?;
        if child.index == first {
            start = members.len();
        }
        members.extend(ordinary(child.index, &child.node, MAX_SCANNED_BYTES));
    }
    if members.iter().map(|member| member.size.next_multiple_of(4096)).sum::<u64>() > memory {
        return Ok(Vec::new());
    }
    members.rotate_left(start);
    Ok(members)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_is_seen_once_and_siblings_at_every_second_read() {
        let mut policy = Members::new(3000);
        let mut read = |node: u32| policy.cover(node).then(|| policy.after_read(node / 10)).unwrap();
        let patterns: Vec<Pattern> = (0..3000).map(&mut read).collect();
        let scans: Vec<usize> = (0..3000).filter(|node| patterns[*node].is_scan).collect();
        assert_eq!(scans, [499]);
        assert!((0..3000).all(|node| patterns[node].reads_siblings == (node % 2 == 1)));
        assert!(!policy.cover(7) && !policy.cover(3000));
    }
}
