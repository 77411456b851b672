//! Merges an attempt's change to a reflog file with entries that were added or expired outside.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::change::digest;

/// How one version of a reflog differs from an older one. Entries are known by their [`key`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Difference {
    added: Vec<u64>,
    removed: Vec<u64>,
}

impl Difference {
    pub fn between(old: &[u8], new: &[u8]) -> Self {
        if let Some(appended) = new.strip_prefix(old) {
            return Self { added: lines(appended).map(key).collect(), removed: Vec::new() };
        }
        let only_in = |one, other| {
            let mut other = Multiset::of(lines(other).map(key));
            lines(one).map(key).filter(|key| !other.take(*key)).collect()
        };
        Self { added: only_in(new, old), removed: only_in(old, new) }
    }

    /// Applies this difference to `now`, the current log. `new` is the attempt's version of the log.
    pub fn apply(&self, new: &[u8], now: &[u8]) -> Vec<u8> {
        let (mut added, mut removed) =
            (Multiset::of(self.added.iter().copied()), Multiset::of(self.removed.iter().copied()));
        let mut merged: Vec<_> = lines(new).rev().map(|line| (line, added.take(key(line)))).collect();
        merged.reverse();
        let mut unmatched = Multiset::of(lines(now).map(key));
        merged.retain(|(line, is_added)| *is_added || unmatched.take(key(line)));
        let mut outside: Vec<_> = lines(now).rev().filter(|line| unmatched.take(key(line))).collect();
        outside.retain(|line| !removed.take(key(line)));
        // The newest entry must be the one that gives the ref its value.
        let appended = merged.iter().rposition(|(_, is_added)| !is_added).map_or(0, |last| last + 1);
        merged.splice(appended..appended, outside.into_iter().rev().map(|line| (line, false)));
        merged.into_iter().flat_map(|(line, _)| line).copied().collect()
    }
}

/// The old id of the first entry that `new` adds to `old`, unless that entry created the ref.
pub fn first_old_id(old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let id = new.strip_prefix(old)?.split(|&byte| byte == b' ').next()?;
    id.iter().any(|&digit| digit != b'0').then(|| id.to_vec())
}

fn lines(log: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    log.split_inclusive(|&byte| byte == b'\n')
}

/// Hashes a reflog line without its old id, which `git stash drop` rewrites in the entry after the dropped one.
fn key(line: &[u8]) -> u64 {
    digest(line.splitn(2, |&byte| byte == b' ').last().unwrap_or(line)) as u64
}

/// Counts each key, because a log can have the same entry twice.
struct Multiset(HashMap<u64, usize>);

impl Multiset {
    fn of(keys: impl Iterator<Item = u64>) -> Self {
        let mut counts = HashMap::new();
        keys.for_each(|key| *counts.entry(key).or_default() += 1);
        Self(counts)
    }

    fn take(&mut self, key: u64) -> bool {
        self.0.get_mut(&key).filter(|count| **count > 0).map(|count| *count -= 1).is_some()
    }
}
