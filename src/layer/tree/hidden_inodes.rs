//! Recognises hidden files by inode, so that a hard link or another spelling of the name does not reveal them.

use std::io;

use crate::change::RelPath;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};

/// The hidden files, keyed by inode number alone, because a bind mount shows the same file under another mount id.
pub struct HiddenInodes(foldhash::HashMap<u64, Stat>);

impl HiddenInodes {
    /// Collects the inodes at `paths`, and those of hard-linked files beneath them.
    pub fn find(tree: &Dir, paths: &[RelPath]) -> io::Result<Self> {
        let mut found = foldhash::HashMap::default();
        let mut waiting: Vec<_> = paths.iter().map(|path| (path.clone(), true)).collect();
        while let Some((path, is_top)) = waiting.pop() {
            let stat = match tree.stat(&path) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
                stat => stat?,
            };
            let Some(stat) = stat else { continue };
            if stat.kind() == Kind::Dir {
                waiting.extend(tree.list(&path).unwrap_or_default().iter().map(|name| (path.join(name), false)));
            }
            if is_top || (stat.kind() != Kind::Dir && stat.nlink > 1) {
                found.insert(stat.ino, stat);
            }
        }
        Ok(Self(found))
    }

    /// Their inode numbers, in order.
    pub fn numbers(&self) -> Vec<u64> {
        std::collections::BTreeSet::from_iter(self.0.keys().copied()).into_iter().collect()
    }

    pub fn contains(&self, stat: &Stat) -> bool {
        // On another mount, an unrelated file may have the same inode number. It is very unlikely to have the same
        // ctime too.
        self.0.get(&stat.ino).is_some_and(|secret| secret.mount == stat.mount || secret.ctime == stat.ctime)
    }
}
