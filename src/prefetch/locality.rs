//! What lies near a scattered read. Archivers keep a directory's files together, and programs read them together.

use std::ops::Range;

use crate::archive::{Coding, Span};

/// Each side of a read is predicted in so many steps, so that the nearest bytes come first.
const STEPS: u64 = 8;
/// How many spans before and after a missed one are looked at. Names are mostly read in their order.
const SPANS_AROUND: (u32, u32) = (24, 48);
/// A neighbour is inflated if it is at most four times as long as the missed member, within these bounds.
const NEIGHBOUR_BYTES: (u64, u64) = (256 << 10, 4 << 20);

/// The bytes within `reach` on either side of `read`, nearest first.
pub fn bytes_around(read: &Range<u64>, size: u64, reach: u64) -> Vec<Range<u64>> {
    let sides = |step: u64| {
        let [near, far] = [step, step + 1].map(|steps| reach / STEPS * steps);
        [read.end + near..size.min(read.end + far), read.start.saturating_sub(far)..read.start.saturating_sub(near)]
    };
    (0..STEPS).flat_map(sides).filter(|side| !side.is_empty()).collect()
}

/// The numbers of the spans near the span `missed`, likeliest first.
pub fn spans_around(missed: u32, count: u32) -> impl Iterator<Item = u32> + Clone {
    let (before, after) = SPANS_AROUND;
    (missed + 1..count.min(missed + after)).chain((missed.saturating_sub(before)..missed).rev())
}

/// Those of `candidates` that are worth inflating after a miss of `missed`. A trip to a worker costs more than
/// inflating a small member does.
pub fn worth_inflating<T>(missed: &Span, candidates: Vec<T>, span: impl Fn(&T) -> &Span) -> Vec<T> {
    let limit = (4 * missed.length()).clamp(NEIGHBOUR_BYTES.0, NEIGHBOUR_BYTES.1);
    let mut budget = 3 * limit;
    let is_worth_it = |candidate: &T| {
        let span = span(candidate);
        let is_taken = budget > 0 && span.length() <= limit && !matches!(span.coding, Coding::InPlace { .. });
        budget = budget.saturating_sub(if is_taken { span.length() } else { 0 });
        is_taken
    };
    candidates.into_iter().filter(is_worth_it).collect()
}

#[cfg(test)]
mod tests {
    use rangemap::RangeSet;

    use super::*;

    #[test]
    fn both_sides_are_covered_once_within_the_file() {
        let sides = bytes_around(&(300..310), 1000, 800);
        assert_eq!(sides[..2], [310..410, 200..300]);
        assert_eq!(sides.iter().map(|side| side.end - side.start).sum::<u64>(), 990);
        assert_eq!(sides.into_iter().collect::<RangeSet<u64>>(), [0..300, 310..1000].into_iter().collect());
    }

    #[test]
    fn a_small_miss_does_not_inflate_large_neighbours() {
        let coding = Coding::Member { compressed_size: 0, method: 8 };
        let span = |length: u64| Span { raw: 0..0, pack: 0..length, crc32: 0, coding: coding.clone() };
        let candidates = [30 << 20, 200 << 10, 1 << 20, 200 << 10, 200 << 10, 200 << 10, 1].map(span).to_vec();
        let lengths: Vec<u64> = worth_inflating(&span(100), candidates, |it| it).iter().map(Span::length).collect();
        assert_eq!(lengths, [200 << 10; 4]);
    }
}
