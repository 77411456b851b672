//! Defines [`GitFiles`], the entry point for the operations on git's own files.

use super::refs::Checkout;
use crate::change::{ChangeSet, RootChanges};
use crate::git::layout::{Layout, Repository};
use crate::sys::dir::Dir;

/// The layout and the stored file contents, which together are needed to read git's files from a change set.
#[derive(Clone, Copy)]
pub struct GitFiles<'a> {
    pub layout: &'a Layout,
    pub contents: &'a Dir,
}

impl GitFiles<'_> {
    /// The tree's own repository, with the number of the root that holds it.
    pub(super) fn checkout(&self, changes: &ChangeSet) -> Option<(usize, Checkout)> {
        self.layout.started_in.as_ref().and_then(|repository| locate(changes, repository))
    }
}

/// Finds the root that holds `repository`. Returns its number, and the git directories within it.
pub fn locate(changes: &ChangeSet, repository: &Repository) -> Option<(usize, Checkout)> {
    let within =
        |(number, root): (usize, &RootChanges)| Some((number, Checkout::within(root.root.path(), repository)?));
    changes.roots.iter().enumerate().find_map(within)
}
