//! Describes a value by how it differs from its last version. So a line that is added to a small file, or a step to the
//! history, costs the log only its own bytes.

use serde::{Deserialize, Serialize};

/// How many bytes the two versions must share to be aligned there.
const ANCHOR: usize = 24;
/// How far an anchor is sought beyond the places where a single insertion or removal would have put it.
const SLACK: usize = 512;
/// How many times the versions are split at an anchor. It bounds the time that dissimilar versions take.
const DEPTH: u32 = 6;

/// Replaces `removed` bytes at offset `at` of the old version.
#[derive(Debug, Serialize, Deserialize)]
pub struct Splice<'a> {
    at: usize,
    removed: usize,
    #[serde(with = "serde_bytes")]
    pub inserted: &'a [u8],
}

/// The splices that turn `old` into `new`, in the order of their offsets.
pub fn between<'a>(old: &[u8], new: &'a [u8]) -> Vec<Splice<'a>> {
    let mut splices = Vec::new();
    split(old, new, 0, DEPTH, &mut splices);
    splices
}

/// Applies `splices` to `value`. Returns `None` if one does not fit.
pub fn apply(value: &mut Vec<u8>, splices: &[Splice]) -> Option<()> {
    for &Splice { at, removed, inserted } in splices.iter().rev() {
        let (length, end) = (value.len(), at.checked_add(removed).filter(|end| *end <= value.len())?);
        let new_length = length - removed + inserted.len();
        if new_length != length {
            value.resize(length.max(new_length), 0);
            value.copy_within(end..length, at + inserted.len());
            value.truncate(new_length);
        }
        value[at..at + inserted.len()].copy_from_slice(inserted);
    }
    Some(())
}

fn split<'a>(old: &[u8], new: &'a [u8], at: usize, depth: u32, splices: &mut Vec<Splice<'a>>) {
    let same = shared_prefix(old, new);
    let (old, new, at) = (&old[same..], &new[same..], at + same);
    let same = shared_suffix(old, new);
    let (old, new) = (&old[..old.len() - same], &new[..new.len() - same]);
    if let Some((in_old, in_new)) = (depth > 0).then(|| anchor(old, new)).flatten() {
        split(&old[..in_old], &new[..in_new], at, depth - 1, splices);
        split(&old[in_old..], &new[in_new..], at + in_old, depth - 1, splices);
    } else if !old.is_empty() || !new.is_empty() {
        splices.push(Splice { at, removed: old.len(), inserted: new });
    }
}

/// The offsets of some bytes that both have.
fn anchor(old: &[u8], new: &[u8]) -> Option<(usize, usize)> {
    let (last_in_old, last_in_new) = (old.len().checked_sub(ANCHOR)?, new.len().checked_sub(ANCHOR)?);
    [2, 1, 3].map(|quarters| last_in_old * quarters / 4).into_iter().find_map(|in_old| {
        let (sought, from_the_end) = (&old[in_old..in_old + ANCHOR], (in_old + new.len()).saturating_sub(old.len()));
        let near = in_old.min(from_the_end).saturating_sub(SLACK)..=(in_old.max(from_the_end) + SLACK).min(last_in_new);
        let is_there = |&at: &usize| at <= last_in_new && new[at] == sought[0] && new[at..].starts_with(sought);
        Some((in_old, [in_old, from_the_end].into_iter().chain(near).find(is_there)?))
    })
}

fn shared_prefix(one: &[u8], other: &[u8]) -> usize {
    let blocks = one.chunks_exact(256).zip(other.chunks_exact(256)).take_while(|(one, other)| one == other).count();
    let rest = one[blocks * 256..].iter().zip(&other[blocks * 256..]);
    blocks * 256 + rest.take_while(|(one, other)| one == other).count()
}

fn shared_suffix(one: &[u8], other: &[u8]) -> usize {
    let blocks = one.rchunks_exact(256).zip(other.rchunks_exact(256)).take_while(|(one, other)| one == other).count();
    let rest = one.iter().rev().skip(blocks * 256).zip(other.iter().rev().skip(blocks * 256));
    blocks * 256 + rest.take_while(|(one, other)| one == other).count()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 64,
            ..Default::default()
        })]

        #[test]
        fn splices_give_the_new_version_and_hold_little_else(
            old in vec(any::<u8>(), 0..3000),
            edits in vec((0..3000usize, 0..20usize, vec(any::<u8>(), 0..20)), 0..4),
        ) {
            let mut new = old.clone();
            for (at, removed, inserted) in edits {
                new.splice(at.min(new.len())..(at + removed).min(new.len()), inserted);
            }
            let (splices, mut spliced) = (between(&old, &new), old.clone());
            apply(&mut spliced, &splices).unwrap();
            prop_assert!(splices.iter().map(|splice| splice.inserted.len()).sum::<usize>() < 250);
            prop_assert_eq!(&spliced, &new);
        }
    }
}
