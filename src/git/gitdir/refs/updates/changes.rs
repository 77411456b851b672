//! Defines the input from which ref updates are recorded: one git directory and the changes to its root.

use crate::change::{RelPath, RootChanges};
use crate::git::gitdir::edit::{changed_beneath, is_changed};
use crate::git::gitdir::view::View;
use crate::sys::dir::Dir;

/// A git directory that the attempt did not move, with the changes to its root.
#[derive(Clone, Copy)]
pub struct GitDirChanges<'a> {
    pub root: usize,
    pub git_dir: &'a RelPath,
    pub changes: &'a RootChanges,
    pub tree: &'a Dir,
    pub contents: &'a Dir,
}

impl GitDirChanges<'_> {
    pub(super) fn views(&self) -> [View<'_>; 2] {
        [View::base(self.tree, self.changes, self.contents), View::after(self.tree, self.changes, self.contents)]
    }

    pub(super) fn changes_tables(&self) -> bool {
        changed_beneath(self.changes, &self.git_dir.join(b"reftable")).next().is_some()
    }

    pub(super) fn changes_files(&self) -> bool {
        let is_touched = |name: &[u8]| changed_beneath(self.changes, &self.git_dir.join(name)).next().is_some();
        is_touched(b"refs") || is_touched(b"logs") || is_changed(self.changes, &self.git_dir.join(b"packed-refs"))
    }
}
