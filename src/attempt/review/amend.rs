//! Changes a kept attempt without running a step. This is how changes are taken out of it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::attempt::options::AttemptOptions;
use crate::attempt::tree::Tree;
use crate::attempt::{Attempt, mtimes};
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::{Error, Result};
use crate::git::GitDirs;
use crate::report::{Outcome, Report};
use crate::sys::dir::Dir;

impl Tree {
    pub(super) fn open_to_amend(&self, name: &str) -> Result<Attempt> {
        self.open(&AttemptOptions { name: Some(name.into()), no_trash: true, ..AttemptOptions::default() })
    }

    /// Takes the changes at `paths` out of the kept attempt `name`, with those that cannot stand without them. Returns
    /// the paths of all of those, and the warnings.
    pub(in crate::attempt) fn take_out(
        &self,
        name: &str,
        paths: &[PathBuf],
        uses_trash: bool,
    ) -> Result<(Vec<PathBuf>, Vec<String>)> {
        let mut attempt = self.open_to_amend(name)?;
        let listed = attempt.report(Outcome::Kept)?.changes;
        let (scope, mut changes) = (attempt.pathspec(paths)?, attempt.work.changes.clone());
        for (number, changes) in changes.roots.iter_mut().enumerate() {
            let gits = Dir::open(changes.root.path()).map(|dir| GitDirs::find(changes, &dir)).unwrap_or_default();
            // The changes to the tree's own git directory go only if that is named.
            let own =
                self.layout.checked_out_dirs().into_iter().filter_map(|dir| RelPath::within(changes.root.path(), dir));
            let own = Vec::from_iter(own.filter(|dir| !scope.names(number, dir)));
            let stays = |path: &RelPath| gits.contains(path) && own.iter().any(|dir| path.is_within(dir));
            let all = changes.before.keys().chain(changes.after.keys()).chain(changes.rules.damaged.keys());
            let dropped = BTreeSet::from_iter(all.filter(|it| scope.selects(number, it) && !stays(it)).cloned());
            without(changes, &dropped);
        }
        if changes == attempt.work.changes {
            return Err(Error::usage("the attempt has changed only git's own files there")
                .with_hint("name the git directory itself to take those out"));
        }
        attempt.withdraw_git_commits(&mut changes)?;
        let report = attempt.amend(changes, uses_trash)?;
        let left = BTreeSet::from_iter(report.changes.iter().map(|change| &change.path));
        Ok((
            listed.into_iter().map(|change| change.path).filter(|path| !left.contains(path)).collect(),
            report.warnings,
        ))
    }
}

/// Leaves out the changes at `paths`, which may be old or new ones, and all that depend on them.
pub(super) fn without(changes: &mut RootChanges, paths: &BTreeSet<RelPath>) {
    if !paths.is_empty() {
        let moved = paths.iter().filter_map(|path| changes.final_path(path));
        let (mut kept, _) = changes.split_around(|_| true, &paths.iter().cloned().chain(moved).collect());
        crate::git::hook_index::carry_marks(changes, &mut kept);
        *changes = kept;
    }
}

impl Attempt {
    /// Keeps the attempt with `changes` in place of its own. That takes no number. With `uses_trash`, the trash gets it
    /// as it was.
    pub(super) fn amend(mut self, mut changes: ChangeSet, uses_trash: bool) -> Result<Report> {
        if uses_trash {
            let or_delete = "the attempt is as it was; --no-trash does without a copy";
            self.attempt_lock.copy_to_trash().map_err(|error| error.with_hint(or_delete))?;
        }
        let (periods, contents) = (&self.work.history.periods, self.attempt_lock.contents());
        mtimes::before_amending(&self.tree, periods, &mut changes, &self.work.changes, contents);
        // An attempt that breaks the rules of a change set could never be opened again.
        crate::store::validate(&changes, self.tree.path())
            .map_err(|why| Error::failed(format!("the attempt is as it was: {why}")))?;
        self.supersede_verdict()?;
        (self.work.changes, self.is_saved) = (changes, false);
        self.attempt_lock.take_no_number();
        self.keep()
    }
}
