//! Finds, before any commit, which paths conflict and which of those would merge. It writes nothing.

use std::path::PathBuf;

use super::markers;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::change::{ChangeSet, RelPath};
use crate::commit;
use crate::error::{Error, Result};
use crate::git::{self, GitFiles};
use crate::report::{Report, sentence};
use crate::sys::dir::Dir;

/// The number of a root, and a path in it.
pub(super) type Located = (usize, RelPath);

impl Work {
    /// Puts the conflicts in `report`. If they cannot be found, a commit fails with the reason.
    pub(in crate::attempt) fn foresee_conflicts(&self, tree: &Tree, contents: &Dir, report: &mut Report) {
        let foresee = || -> Result<_> {
            let (mut all, mut merged) = (self.conflicts_of(&self.changes, tree, contents)?, self.changes.clone());
            let marked = markers::left(&self.history.marked, &self.changes, contents);
            let mut mergeable = Vec::new();
            if !all.is_empty() {
                git::merge_with_roots(&mut merged, contents)?;
                let left = self.conflicts_of(&merged, tree, contents)?;
                mergeable
                    .extend(all.iter().filter(|it| left.binary_search(it).is_err() && !marked.contains(it)).cloned());
            }
            all.extend(marked);
            all.sort();
            all.dedup();
            Ok([all, mergeable].map(|paths| self.shown(&paths)))
        };
        match foresee() {
            Ok([all, mergeable]) => (report.conflicts, report.mergeable) = (all, mergeable),
            Err(error) => tracing::debug!("cannot look for conflicts: {error}"),
        }
    }

    /// The paths at which a commit of `changes` would meet an outside change, in order.
    pub(super) fn conflicts_of(&self, changes: &ChangeSet, tree: &Tree, contents: &Dir) -> Result<Vec<Located>> {
        let git_files = GitFiles { layout: &tree.layout, contents };
        let (mut rewritten, _) = git_files.rewrite(changes, false)?;
        git_files.foresee(&mut rewritten, &self.git);
        let mut found = commit::find_conflicts(&tree.store, &rewritten, contents)?;
        // A commit makes our own git commits again on a branch that has moved.
        let replayed =
            if self.history.recorded.commits.is_empty() { Vec::new() } else { tree.layout.checked_out_dirs() };
        found.retain(|(root, path)| !replayed.iter().any(|dir| changes.roots[*root].root.join(path).starts_with(dir)));
        Ok(found)
    }

    /// Fails if a marker that `resolve` wrote is left in the attempt `name`.
    pub(in crate::attempt) fn refuse_markers(&self, name: &str, contents: &Dir) -> Result<()> {
        let left = markers::left(&self.history.marked, &self.changes, contents);
        let hint = format!("mend them with `overlay-run shell {name}` or `exec`; --force lands them as they are");
        self.refuse("conflict markers are left in", &left).map_err(|error| error.with_hint(hint))
    }

    /// Fails with a conflict at `paths`, if there are any.
    pub(super) fn refuse(&self, why: &str, paths: &[Located]) -> Result<()> {
        let names = self.shown(paths).into_iter().map(|path| path.display().to_string());
        let Some(message) = sentence(why, names) else { return Ok(()) };
        let absolute = paths.iter().filter_map(|(root, path)| Some(self.changes.roots.get(*root)?.root.join(path)));
        Err(Error::conflict(message, absolute.collect()))
    }

    /// As a report has them: relative in the tree, and absolute in another root.
    pub(super) fn shown(&self, paths: &[Located]) -> Vec<PathBuf> {
        let shown = |(root, path): &Located| match root {
            0 => Some(path.as_path().into()),
            _ => Some(self.changes.roots.get(*root)?.root.join(path)),
        };
        paths.iter().filter_map(shown).collect()
    }
}
