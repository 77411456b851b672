//! Paths within a root: bytes that cannot leave it.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::ops::{Bound, Deref};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// How many directories deep a changed path may lie.
pub const MAX_DEPTH: usize = 512;

/// Names joined by `/`, none of them empty, `.` or `..`. The empty path is the root itself.
///
/// Paths sort name by name, so a directory is followed at once by everything beneath it.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "ByteBuf", into = "ByteBuf")]
pub struct RelPath(Vec<u8>);

impl RelPath {
    pub fn root() -> Self {
        Self::default()
    }

    /// Returns `None` unless `bytes` is a path of this form.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Option<Self> {
        let bytes = bytes.into();
        (bytes.is_empty() || bytes.split(|&byte| byte == b'/').all(is_name)).then_some(Self(bytes))
    }

    /// The path of `path` within the directory `root`; both are absolute and normalised.
    pub fn within(root: &Path, path: &Path) -> Option<Self> {
        Self::new(path.strip_prefix(root).ok()?.as_os_str().as_bytes())
    }

    /// Appends `rest`, which is a directory entry's name or another such path.
    pub fn join(&self, rest: &[u8]) -> Self {
        let separator: &[u8] = if self.is_empty() || rest.is_empty() { b"" } else { b"/" };
        Self([&self.0, separator, rest].concat())
    }

    /// The parent and the last name; `None` for the root.
    pub fn split(&self) -> Option<(Self, &[u8])> {
        match self.iter().rposition(|&byte| byte == b'/') {
            Some(cut) => Some((Self(self[..cut].to_vec()), &self[cut + 1..])),
            None => (!self.is_empty()).then(|| (Self::root(), &self[..])),
        }
    }

    pub fn parent(&self) -> Option<Self> {
        self.split().map(|(parent, _)| parent)
    }

    pub fn name(&self) -> &[u8] {
        self.names().next_back().unwrap_or_default()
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
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
        match self.iter().zip(other.iter()).find(|(ours, theirs)| ours != theirs) {
            Some((&ours, &theirs)) => rank(ours).cmp(&rank(theirs)),
            None => self.len().cmp(&other.len()),
        }
    }
}

impl PartialOrd for RelPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl TryFrom<ByteBuf> for RelPath {
    type Error = &'static str;

    fn try_from(bytes: ByteBuf) -> Result<Self, Self::Error> {
        Self::new(bytes.into_vec()).ok_or("a stored path would leave its root")
    }
}

impl From<RelPath> for ByteBuf {
    fn from(path: RelPath) -> Self {
        Self::from(path.0)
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

    #[test]
    fn a_directory_is_followed_by_what_is_beneath_it() {
        let map: BTreeMap<_, _> = ["a.b", "a/z", "a", "a-", "a/b/c", "b"].map(|text| (path(text), ())).into();
        let dir = path("a");
        let found: Vec<_> = beneath(&map, &dir).map(|(path, ())| path.to_string()).collect();
        assert_eq!(found, ["a/b/c", "a/z"]);
    }
}
