//! Finds the ranges that a rewritten file has in common with its earlier version.

use std::ops::Range;

use foldhash::HashMap;

/// The shortest match that is worth a piece of its own. The old bytes are indexed at multiples of it.
const MIN_MATCH: usize = 64;
/// The search ends after this many bytes without a match.
const MAX_UNMATCHED: usize = 64 * 1024;

/// A stretch of the new bytes.
#[derive(Debug, PartialEq)]
pub enum Part {
    /// The same as this range of the old bytes.
    Old(Range<usize>),
    /// This range of the new bytes.
    New(Range<usize>),
}

/// Describes `new` in order, by ranges of `old` where it can. Returns `None` if less than half of it is found there.
pub fn parts(old: &[u8], new: &[u8]) -> Option<Vec<Part>> {
    let worthwhile = |length: usize| if length >= MIN_MATCH { length } else { 0 };
    let prefix = worthwhile(common_prefix(old, new));
    let suffix = worthwhile(common_suffix(&old[prefix..], &new[prefix..]));
    let end = new.len() - suffix;
    let middle = old[prefix..old.len() - suffix].chunks_exact(MIN_MATCH).zip((prefix..).step_by(MIN_MATCH));
    let mut index: HashMap<&[u8], usize> = HashMap::default();
    for (block, start) in middle.take_while(|_| end - prefix >= MIN_MATCH) {
        index.entry(block).or_insert(start);
    }
    let (mut parts, mut done, mut at) = (vec![Part::Old(0..prefix)], prefix, prefix);
    while !index.is_empty() && at + MIN_MATCH <= end && at - done < MAX_UNMATCHED {
        let Some(&start) = index.get(&new[at..at + MIN_MATCH]) else {
            at += 1;
            continue;
        };
        let (before, after) =
            (common_suffix(&old[..start], &new[done..at]), common_prefix(&old[start..], &new[at..end]));
        parts.extend([Part::New(done..at - before), Part::Old(start - before..start + after)]);
        (done, at) = (at + after, at + after);
    }
    parts.extend([Part::New(done..end), Part::Old(old.len() - suffix..old.len())]);
    parts.retain(|(Part::Old(range) | Part::New(range))| !range.is_empty());
    let shared: usize = parts.iter().map(|part| if let Part::Old(range) = part { range.len() } else { 0 }).sum();
    (shared > 0 && 2 * shared >= new.len()).then_some(parts)
}

fn common_prefix(one: &[u8], other: &[u8]) -> usize {
    let blocks = one.chunks_exact(MIN_MATCH).zip(other.chunks_exact(MIN_MATCH));
    let whole = blocks.take_while(|(one, other)| one == other).count() * MIN_MATCH;
    whole + one[whole..].iter().zip(&other[whole..]).take_while(|(one, other)| one == other).count()
}

fn common_suffix(one: &[u8], other: &[u8]) -> usize {
    let blocks = one.rchunks_exact(MIN_MATCH).zip(other.rchunks_exact(MIN_MATCH));
    let whole = blocks.take_while(|(one, other)| one == other).count() * MIN_MATCH;
    let rest = one.iter().rev().skip(whole).zip(other.iter().rev().skip(whole));
    whole + rest.take_while(|(one, other)| one == other).count()
}
