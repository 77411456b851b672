//! The reasons for which a commit stops before its commit point.

use std::io;

use crate::change::RelPath;
use crate::commit::disk::errors::absent_path;
use crate::commit::journal::TreePath;

/// Why a commit stopped short.
pub enum Stop {
    Conflict {
        changed: Vec<TreePath>,
        open: Vec<TreePath>,
    },
    /// A step found the tree changed since the check.
    Changed(TreePath),
    LockHeld(TreePath),
    /// The new versions of these could not be given the owner, group or inode flags of the old.
    Attributes(Vec<TreePath>),
    Failed(io::Error),
}

impl Stop {
    pub fn if_conflicts(changed: Vec<TreePath>, open: Vec<TreePath>) -> Result<(), Self> {
        if changed.is_empty() && open.is_empty() { Ok(()) } else { Err(Self::Conflict { changed, open }) }
    }

    pub fn changed(tree_path: &TreePath) -> Self {
        Self::Changed(tree_path.clone())
    }

    /// Makes a conflict of a failure at a path that another program has just removed, as `git pack-refs` does to a ref.
    /// `removed_from` gives the root that had the path and now lacks it.
    pub fn or_removed(self, removed_from: impl FnOnce(&RelPath) -> Option<usize>) -> Self {
        let Self::Failed(error) = &self else { return self };
        let removed =
            absent_path(error).and_then(|path| Some(TreePath { root: removed_from(path)?, path: path.clone() }));
        removed.map_or(self, Self::Changed)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}
