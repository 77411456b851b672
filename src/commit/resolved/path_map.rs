//! A map keyed by path that finds a path's nearest ancestor in time linear in the path's length.

use std::collections::{BTreeMap, HashSet};
use std::ops::Deref;

use crate::change::RelPath;

pub struct PathMap<T> {
    map: BTreeMap<RelPath, T>,
    /// The hash of every path that the map has held. Only an ancestor with one of these is worth looking up.
    hashes: HashSet<u64, foldhash::fast::FixedState>,
}

impl<T> PathMap<T> {
    pub fn insert(&mut self, path: RelPath, value: T) {
        self.hashes.insert(hash_of(&path));
        self.map.insert(path, value);
    }

    /// As `get`, but quicker for a path that is absent, as most directories are.
    pub fn get_dir(&self, path: &RelPath) -> Option<&T> {
        self.hashes.contains(&hash_of(path)).then(|| self.map.get(path))?
    }

    pub fn remove(&mut self, path: &RelPath) -> Option<T> {
        self.map.remove(path)
    }

    /// The entry of the nearest directory above `path` that has one.
    pub fn above(&self, path: &RelPath) -> Option<(&RelPath, &T)> {
        if self.map.is_empty() {
            return None;
        }
        let (mut hash, mut ends) = (0, Vec::new());
        for (end, &byte) in path.iter().enumerate() {
            if (end == 0 || byte == b'/') && self.hashes.contains(&hash) {
                ends.push(end);
            }
            hash = extend_hash(hash, byte);
        }
        ends.into_iter().rev().find_map(|end| self.map.get_key_value(&RelPath::root().join(&path[..end])))
    }
}

fn hash_of(path: &RelPath) -> u64 {
    path.iter().fold(0, |hash, &byte| extend_hash(hash, byte))
}

/// One step of FNV-1a. Hashing a path byte by byte yields the hash of each ancestor on the way.
fn extend_hash(hash: u64, byte: u8) -> u64 {
    (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
}

impl<T> Default for PathMap<T> {
    fn default() -> Self {
        Self { map: BTreeMap::new(), hashes: HashSet::default() }
    }
}

impl<T> Deref for PathMap<T> {
    type Target = BTreeMap<RelPath, T>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<T> FromIterator<(RelPath, T)> for PathMap<T> {
    fn from_iter<I: IntoIterator<Item = (RelPath, T)>>(entries: I) -> Self {
        let map = BTreeMap::from_iter(entries);
        Self { hashes: map.keys().map(hash_of).collect(), map }
    }
}
