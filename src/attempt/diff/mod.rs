//! An attempt's changes as a patch.

mod clean_filter;

use std::path::PathBuf;
use std::rc::Rc;

use self::clean_filter::CleanFilter;
use super::kept::KeptView;
use super::review::pathspec::Pathspec;
use super::tree::Tree;
use super::work::Work;
use super::{Attempt, covered};
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::{Context, Result};
use crate::git::Format;
use crate::report::{FileDiff, Sides, file_diffs};
use crate::sys::dir::Dir;

impl KeptView {
    /// The patch for the files and symlinks at or beneath `paths`, or for all in the tree if there are none. The paths
    /// are as for [`crate::CommitOptions::paths`], but need not match. A covered directory is left out unless it is named.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        diff(&self.tree, &self.work, &self.contents, paths, None)
    }
}

impl Attempt {
    /// As [`KeptView::diff`].
    pub fn diff(&mut self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        self.collect_changes()?;
        diff(&self.tree, &self.work, self.attempt_lock.contents(), paths, None)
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
    diff(tree, to, contents, paths, Some(&from.changes))
}

fn diff<'a>(
    tree: &Tree,
    work: &'a Work,
    contents: &'a Dir,
    paths: &[PathBuf],
    since: Option<&'a ChangeSet>,
) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a>> {
    let (roots, mut all) = (Vec::from_iter(&work.changes.roots), Vec::new());
    let earlier = |changes: &RootChanges| since?.roots.iter().find(|it| it.root.path() == changes.root.path());
    let more =
        |changes: &RootChanges| [Some(changes), earlier(changes)].into_iter().flatten().flat_map(files_of).collect();
    let pathspec = Rc::new(Pathspec::among(tree, &roots, paths, more)?);
    for (number, changes) in roots.into_iter().enumerate().filter(|(number, _)| *number == 0 || pathspec.is_in(*number))
    {
        let (root, pathspec) = (changes.root.path(), pathspec.clone());
        // The filters of another repository are not run.
        let mut filter = (number == 0).then(|| CleanFilter::new(tree, work.history.sandbox.clone()));
        let clean = move |format: &Format, path: &RelPath, bytes| match &mut filter {
            Some(filter) => filter.clean(format, path, bytes),
            None => bytes,
        };
        let layout = if number == 0 { tree.layout.clone() } else { covered::layout_of(root) };
        let dir = Dir::open(root).context(|| format!("cannot open {}", root.display()))?;
        let (wanted, sides) = (
            move |path: &RelPath| pathspec.selects(number, path),
            earlier(changes).map_or(Sides::Forward, Sides::Since),
        );
        let placed = move |path: PathBuf| if number == 0 { path } else { root.join(path) };
        let files = file_diffs(&layout, changes, dir, contents, wanted, sides, clean)?;
        all.push(
            files.map(move |file| file.map(|it| FileDiff { path: placed(it.path), from: it.from.map(placed), ..it })),
        );
    }
    Ok(all.into_iter().flatten())
}

/// Also those that only move with their directory.
fn files_of(changes: &RootChanges) -> Vec<RelPath> {
    Dir::open(changes.root.path()).and_then(|dir| changes.files(&dir)).unwrap_or_default().into_keys().collect()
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

/// Tells whether `paths` select a path of the tree, whose changes are `changes`.
pub(super) fn selection(
    tree: &Tree,
    changes: &RootChanges,
    paths: &[PathBuf],
) -> Result<impl Fn(&RelPath) -> bool + use<>> {
    let pathspec = Pathspec::among(tree, &[changes], paths, files_of)?;
    Ok(move |path: &RelPath| pathspec.selects(0, path))
}
