//! An attempt's changes as a patch.

mod clean_filter;

use std::path::PathBuf;

use self::clean_filter::CleanFilter;
use super::Attempt;
use super::kept::KeptView;
use super::tree::Tree;
use super::work::Work;
use crate::error::Result;
use crate::report::{FileDiff, file_diffs};
use crate::sys::dir::Dir;

impl KeptView {
    /// The patch for the files and symlinks at or beneath `paths`, or for all of them if there are none. Each path is
    /// absolute, or relative to the directory from which the tree was found.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        diff(&self.tree, &self.work, &self.contents, paths)
    }
}

impl Attempt {
    /// As [`KeptView::diff`].
    pub fn diff(&mut self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        self.collect_changes()?;
        diff(&self.tree, &self.work, self.attempt_lock.contents(), paths)
    }
}

fn diff<'a>(
    tree: &Tree,
    work: &'a Work,
    contents: &'a Dir,
    paths: &[PathBuf],
) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a>> {
    let wanted = paths.iter().map(|path| tree.locate(path)).collect::<Result<Vec<_>>>()?;
    let (changes, dir) = (work.in_tree()?, tree.dir()?);
    let mut filter = CleanFilter::new(tree, work.history.sandbox.clone());
    file_diffs(&tree.layout, changes, dir, contents, wanted, move |format, path, bytes| {
        filter.clean(format, path, bytes)
    })
}
