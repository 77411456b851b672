//! Knowing a hidden file by its inode, so that neither a hard link nor another spelling of its name shows it.

use std::io;

use crate::change::RelPath;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};

/// By inode number alone, since a bind mount shows the same file under another mount id.
pub struct HiddenInodes(foldhash::HashMap<u64, Stat>);

impl HiddenInodes {
    /// The nodes at `paths`, and those beneath them that have other names.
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

    pub fn contains(&self, stat: &Stat) -> bool {
        // On another mount the number may be a stranger's, which would hardly have the same ctime as well.
        self.0.get(&stat.ino).is_some_and(|secret| secret.mount == stat.mount || secret.ctime == stat.ctime)
    }
}
