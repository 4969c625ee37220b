//! Whether a task is reading all of an archive's members, and in which order it will want the rest.

use crate::archive::{Body, Data, Node, Tree};
use crate::error::Result;

/// A task that has read a sixth of the members, and at least 256, is taken to be reading all of them.
const SCAN_SHARE: usize = 6;
const MIN_SCAN_READS: usize = 256;
/// The kernel's own read-ahead serves a larger member well.
const MAX_SCANNED_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub node: u32,
    pub size: u64,
}

/// Follows the reads of one archive's members.
pub struct Members {
    is_read: Vec<bool>,
    read: usize,
}

impl Members {
    pub fn new(count: usize) -> Self {
        Self { is_read: vec![false; count], read: 0 }
    }

    pub fn note_read(&mut self, node: u32) {
        let is_new = self.is_read.get_mut(node as usize).is_some_and(|it| !std::mem::replace(it, true));
        self.read += usize::from(is_new);
    }

    pub fn is_read(&self, node: u32) -> bool {
        self.is_read.get(node as usize) == Some(&true)
    }

    pub fn is_scan(&self) -> bool {
        self.read >= MIN_SCAN_READS.max(self.is_read.len() / SCAN_SHARE)
    }
}

/// The member, if it is an ordinary file that is worth reading ahead.
fn ordinary(index: u32, node: &Node) -> Option<Member> {
    let is_ordinary = matches!(node.body, Body::File(Data::Flat(..))) && (1..=MAX_SCANNED_BYTES).contains(&node.size);
    is_ordinary.then_some(Member { node: index, size: node.size })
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
        members.extend(ordinary(child.index, &child.node));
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
    fn a_scan_is_seen_once_a_sixth_of_the_members_have_been_read() {
        let mut policy = Members::new(3000);
        (0..499).chain(0..499).chain([3000]).for_each(|node| policy.note_read(node));
        assert!(!policy.is_scan() && policy.is_read(498) && !policy.is_read(499));
        policy.note_read(499);
        assert!(policy.is_scan());
    }
}
