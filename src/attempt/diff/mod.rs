//! An attempt's changes as a patch.

mod clean_filter;

use std::path::PathBuf;

use self::clean_filter::CleanFilter;
use super::Attempt;
use super::kept::KeptView;
use super::tree::Tree;
use super::work::Work;
use crate::change::{RelPath, RootChanges};
use crate::error::Result;
use crate::git::Format;
use crate::report::{FileDiff, Sides, file_diffs};
use crate::sys::dir::Dir;

impl KeptView {
    /// The patch for the files and symlinks at or beneath `paths`, or for all of them if there are none. Each path is
    /// absolute, or relative to the directory from which the tree was found.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        diff(&self.tree, &self.work, &self.contents, paths, Sides::Forward)
    }
}

impl Attempt {
    /// As [`KeptView::diff`].
    pub fn diff(&mut self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        self.collect_changes()?;
        diff(&self.tree, &self.work, self.attempt_lock.contents(), paths, Sides::Forward)
    }
}

/// The patch from one state of an attempt to another.
pub(super) fn diff_between<'a>(
    tree: &Tree,
    from: &'a Work,
    to: &'a Work,
    contents: &'a Dir,
    paths: &[PathBuf],
) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a>> {
    diff(tree, to, contents, paths, Sides::Since(from.in_tree()?))
}

fn diff<'a>(
    tree: &Tree,
    work: &'a Work,
    contents: &'a Dir,
    paths: &[PathBuf],
    sides: Sides<'a>,
) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a>> {
    let (wanted, mut filter) = (selection(tree, paths)?, CleanFilter::new(tree, work.history.sandbox.clone()));
    let clean = move |format: &Format, path: &RelPath, bytes| filter.clean(format, path, bytes);
    file_diffs(&tree.layout, work.in_tree()?, tree.dir()?, contents, wanted, sides, clean)
}

/// The patch that takes `changes` back, for the files that are `wanted`.
pub(super) fn reverse_diff<'a, W: Fn(&RelPath) -> bool>(
    tree: &Tree,
    changes: &'a RootChanges,
    contents: &'a Dir,
    wanted: W,
) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a, W>> {
    let mut filter = CleanFilter::new(tree, None);
    let clean = move |format: &Format, path: &RelPath, bytes| filter.clean(format, path, bytes);
    file_diffs(&tree.layout, changes, tree.dir()?, contents, wanted, Sides::Reverse, clean)
}

/// Tells whether a path is at or beneath one of `paths`. If there are none, every path is.
pub(super) fn selection(tree: &Tree, paths: &[PathBuf]) -> Result<impl Fn(&RelPath) -> bool + use<>> {
    let tops = paths.iter().map(|path| tree.locate(path)).collect::<Result<Vec<_>>>()?;
    Ok(move |path: &RelPath| tops.is_empty() || tops.iter().any(|top| path.is_within(top)))
}
