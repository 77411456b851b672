//! Keeps a tree's state when the tree is moved.
//!
//! The tree's folder is named after its path. A symlink named after its inode and birth time records that path. The
//! first command at the new path follows the symlink and renames the folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::{Store, key_of, make_private};
use crate::change::Root;

impl Store {
    /// Takes over the folder that the tree had at its last path, if that path is gone and this one has stored nothing.
    pub(super) fn follow_move(&self) -> io::Result<()> {
        let root = Root::at(&self.tree)?;
        let Some(link) = self.identity_link(&root) else { return Ok(()) };
        let Some(last) = fs::read_link(&link).ok().filter(|last| *last != self.tree && !last.exists()) else {
            return Ok(());
        };
        let key = key_of(last.as_os_str().as_encoded_bytes());
        let old = Self { folder: self.state_dir.join(&key), state_dir: self.state_dir.clone(), tree: last };
        // Take every lock first: a process that still uses the old folder would lose track of its files.
        let attempts = fs::read_dir(old.attempts_dir())?.filter_map(|entry| Some(entry.ok()?.path()));
        let locks = attempts.chain([self.state_dir.join("locks").join(key)]).filter_map(|path| File::open(path).ok());
        let _held = locks.map(|lock| lock.try_lock().map(|()| lock)).collect::<Result<Vec<_>, _>>()?;
        fs::remove_dir(self.attempts_dir())?;
        let moved = fs::rename(&old.folder, &self.folder);
        make_private(&self.attempts_dir()).and(moved)?;
        self.remember_path(&root)
    }

    /// Records the tree's present path. Call this before storing anything that should follow a move of `root`.
    pub(super) fn remember_path(&self, root: &Root) -> io::Result<()> {
        let Some(link) = self.identity_link(root) else { return Ok(()) };
        if fs::read_link(&link).is_ok_and(|last| last == self.tree) {
            return Ok(());
        }
        link.parent().map(make_private).transpose()?;
        let _ = fs::remove_file(&link);
        symlink(&self.tree, link)
    }

    /// `None` where the filesystem records no birth times, since an inode number alone is soon reused.
    fn identity_link(&self, Root { ino, born, .. }: &Root) -> Option<PathBuf> {
        let is_plain = self.folder.ends_with(key_of(self.tree.as_os_str().as_encoded_bytes()));
        born.filter(|_| is_plain)
            .map(|born| self.state_dir.join(format!("trees/{ino}-{}.{}", born.seconds, born.nanos)))
    }
}
