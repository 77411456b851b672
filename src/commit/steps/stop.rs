//! The reasons for which a commit stops before its commit point.

use std::io;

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
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}
