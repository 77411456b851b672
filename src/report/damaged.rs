//! A damaged path, as a report names it.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::json::lossy;
use crate::change::{ChangeSet, Damage, RelPath, Root};

/// A path that does not hold what the steps wrote. A commit refuses it: see [`crate::CommitOptions::skip_damaged`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Damaged {
    /// Relative to the tree, or absolute if it lies outside.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// What happened to it.
    pub cause: Damage,
}

impl Damaged {
    pub(crate) fn new(tree: &Path, root: &Root, path: &RelPath, cause: Damage) -> Self {
        let whole = root.join(path);
        let path = whole.strip_prefix(tree).unwrap_or(&whole);
        Self { path: if whole == tree { ".".into() } else { path.into() }, cause }
    }

    pub(crate) fn all(tree: &Path, changes: &ChangeSet) -> Vec<Self> {
        let marks = changes.roots.iter().flat_map(|root| root.rules.damaged.iter().map(move |mark| (&root.root, mark)));
        marks.map(|(root, (path, &cause))| Self::new(tree, root, path, cause)).collect()
    }
}
