//! Relative paths, held as bytes, that cannot point outside their root.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::ops::{Bound, Deref};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// How many directories deep a changed path may lie.
pub const MAX_DEPTH: usize = 512;

/// Names joined by `/`, none of them empty, `.` or `..`. The empty path is the root itself.
///
/// Paths sort name by name, so a directory is followed at once by everything beneath it. A commit keys many maps by
/// the same paths, so a clone shares the bytes.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct RelPath(Arc<[u8]>);

impl RelPath {
    pub fn root() -> Self {
        Self::default()
    }

    /// Returns `None` unless `bytes` is a path of this form.
    pub fn new(bytes: impl AsRef<[u8]>) -> Option<Self> {
        match bytes.as_ref() {
            [] => Some(Self::root()),
            bytes => bytes.split(|&byte| byte == b'/').all(is_name).then(|| Self(bytes.into())),
        }
    }

    /// The path of `path` within the directory `root`; both are absolute and normalised.
    pub fn within(root: &Path, path: &Path) -> Option<Self> {
        Self::new(path.strip_prefix(root).ok()?.as_os_str().as_bytes())
    }

    /// Appends `rest`, which is a directory entry's name or another such path.
    pub fn join(&self, rest: &[u8]) -> Self {
        match (self.is_empty(), rest.is_empty()) {
            (_, true) => self.clone(),
            (true, _) => Self(rest.into()),
            _ => Self([&self.0[..], b"/", rest].concat().into()),
        }
    }

    /// The parent and the last name; `None` for the root.
    pub fn split(&self) -> Option<(Self, &[u8])> {
        match self.iter().rposition(|&byte| byte == b'/') {
            Some(cut) => Some((Self(self[..cut].into()), &self[cut + 1..])),
            None => (!self.is_empty()).then(|| (Self::root(), &self[..])),
        }
    }

    pub fn parent(&self) -> Option<Self> {
        self.split().map(|(parent, _)| parent)
    }

    pub fn name(&self) -> &[u8] {
        self.0.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// Whether the two have the same [`Self::parent`]. It allocates nothing.
    pub fn is_beside(&self, other: &Self) -> bool {
        let ours = &self[..self.len() - self.name().len()];
        self.is_empty() == other.is_empty() && other.0.strip_prefix(ours).is_some_and(|name| !name.contains(&b'/'))
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    /// The parent, its parent, and so on up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(self.parent(), Self::parent)
    }

    /// What follows `dir`, if this is `dir` or lies beneath it.
    pub fn strip(&self, dir: &Self) -> Option<&[u8]> {
        match self.0.strip_prefix(&dir[..])? {
            rest if dir.is_empty() || rest.is_empty() => Some(rest),
            rest => rest.strip_prefix(b"/"),
        }
    }

    /// Whether this is `dir` or lies beneath it.
    pub fn is_within(&self, dir: &Self) -> bool {
        self.strip(dir).is_some()
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(self))
    }
}

/// The entries of `map` that lie strictly beneath `dir`, parents first.
pub fn beneath<'a, T>(map: &'a BTreeMap<RelPath, T>, dir: &'a RelPath) -> impl Iterator<Item = (&'a RelPath, &'a T)> {
    map.range((Bound::Excluded(dir), Bound::Unbounded)).take_while(move |(path, _)| path.is_within(dir))
}

/// The entries of `map` that lie strictly above `path`, nearest first. Directories that are not in it cost nothing.
pub fn above<'a, T>(map: &'a BTreeMap<RelPath, T>, path: &RelPath) -> impl Iterator<Item = (&'a RelPath, &'a T)> {
    let nearest = move |path: &RelPath| {
        let mut dir = path.parent()?;
        loop {
            // Whatever sorts between a directory and a path beneath it is beneath it too.
            let (found, value) = map.range(..=&dir).next_back()?;
            if dir.is_within(found) {
                return Some((found, value));
            }
            let shared = &dir[..shared_length(&dir, found)];
            dir = RelPath(shared[..shared.iter().rposition(|&byte| byte == b'/').unwrap_or(0)].into());
        }
    };
    std::iter::successors(nearest(path), move |(dir, _)| nearest(dir))
}

/// How many bytes two paths begin with in common. Sorting spends its time here, so they are compared in words.
#[inline]
fn shared_length(one: &[u8], other: &[u8]) -> usize {
    const WORD: usize = size_of::<u128>();
    let length = one.len().min(other.len());
    let Some(last) = length.checked_sub(WORD) else {
        // `zip` is not inlined in a build that is optimised for size.
        return (0..length).find(|&at| one[at] != other[at]).unwrap_or(length);
    };
    let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().map_or(0, |word| u128::from_le_bytes(*word));
    let mut at = 0;
    loop {
        let differing = word(one, at) ^ word(other, at);
        if differing != 0 || at == last {
            return at + differing.trailing_zeros() as usize / 8;
        }
        at = last.min(at + WORD);
    }
}

fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&0)
}

impl Deref for RelPath {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Ord for RelPath {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
        let shared = shared_length(&self.0, &other.0);
        match (self.0.get(shared), other.0.get(shared)) {
            (Some(&ours), Some(&theirs)) => rank(ours).cmp(&rank(theirs)),
            _ => self.0.len().cmp(&other.0.len()),
        }
    }
}

impl PartialOrd for RelPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<'de> Deserialize<'de> for RelPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes: Cow<'de, [u8]> = serde_bytes::deserialize(deserializer)?;
        Self::new(bytes).ok_or_else(|| de::Error::custom("a stored path would leave its root"))
    }
}

impl Serialize for RelPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl fmt::Display for RelPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() { out.write_str(".") } else { self.as_path().display().fmt(out) }
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_path().fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn a_path_that_could_leave_the_root_is_refused() {
        for bad in ["/a", "a/", "a//b", "..", "a/../b", "./a", "a\0"] {
            assert_eq!(RelPath::new(bad), None, "{bad:?}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn order_and_ancestry_go_name_by_name(texts in proptest::collection::vec("((a|a-|a{20})(/(a|a-|a{20})){0,4})?", 1..20)) {
            let map: BTreeMap<_, _> = texts.iter().map(|text| (path(text), ())).collect();
            assert!(map.keys().is_sorted_by(|one, other| one.names().lt(other.names())));
            for path in map.keys() {
                assert!(map.keys().all(|other| path.is_beside(other) == (path.parent() == other.parent())));
                let expected: Vec<_> = path.ancestors().filter(|dir| map.contains_key(dir)).collect();
                assert!(above(&map, path).map(|(dir, ())| dir).eq(&expected));
            }
        }
    }

    #[test]
    fn a_directory_is_followed_by_what_is_beneath_it() {
        let map: BTreeMap<_, _> = ["a.b", "a/z", "a", "a-", "a/b/c", "b"].map(|text| (path(text), ())).into();
        let dir = path("a");
        let found: Vec<_> = beneath(&map, &dir).map(|(path, ())| path.to_string()).collect();
        assert_eq!(found, ["a/b/c", "a/z"]);
    }
}
