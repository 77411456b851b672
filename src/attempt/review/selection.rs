//! Splits an attempt into the part that a commit asks for, and the rest.

use std::collections::BTreeSet;

use super::choices::{Choice, Chosen, Part, Source};
use super::options::CommitOptions;
use super::pathspec::{Pathspec, is_glob};
use crate::attempt::damage::Skipped;
use crate::attempt::work::Work;
use crate::attempt::{Attempt, covered};
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::{ErrorKind, Result};
use crate::git;
use crate::report::{Change, Outcome};

impl Attempt {
    /// What there is to choose from for [`CommitOptions::choices`], within the paths of `options`. If those ask to
    /// merge, the hunks are against the tree as it is now.
    pub fn choices(&mut self, options: &CommitOptions) -> Result<Vec<Choice>> {
        let listed = self.report(Outcome::Kept)?.changes;
        let (original, tree, contents) = (self.work.in_tree()?, &self.tree.dir()?, self.attempt_lock.contents());
        let (scope, mut merged) = (self.pathspec(&options.paths)?, original.clone());
        if options.merge {
            git::merge_with_tree(&mut merged, tree, contents);
        }
        let is_in_scope = |number: usize, change: &Change| {
            let root = self.work.changes.roots[number].root.path();
            let within = |path| RelPath::within(root, &self.tree.path().join(path));
            let mut ends = change.from.iter().chain([&change.path]).filter_map(within);
            change.path.is_absolute() == (number > 0) && ends.any(|path| scope.selects(number, &path))
        };
        let in_tree = Vec::from_iter(listed.iter().filter(|change| is_in_scope(0, change)));
        let mut choices = Source { original, merged: &merged, tree, contents }.choices(&in_tree);
        let lost = git::lost_repositories(original, tree).into_iter().filter(|dir| scope.selects(0, dir));
        choices.extend(lost.map(Choice::of_git_dir));
        for (number, other) in self.work.changes.roots.iter().enumerate().skip(1) {
            let count = listed.iter().filter(|change| is_in_scope(number, change)).count();
            let in_git = || covered::git_cautions(&self.work.changes, number, &self.tree, contents);
            let has_any = count > 0 || (scope.selects(number, &RelPath::root()) && !in_git().is_empty());
            choices.extend(has_any.then(|| Choice::of_root(number, other.root.path(), count)));
        }
        Ok(choices)
    }

    /// Splits the work into the part that `options` asks for and the rest. Returns `None` if the part is all of it.
    pub(in crate::attempt) fn select(&self, options: &CommitOptions) -> Result<Option<(Work, Work)>> {
        // Released programs rely on this being wrong usage, unless it is for a glob.
        let has_glob = options.paths.iter().any(|path| is_glob(path.as_os_str().as_encoded_bytes()));
        let scope = self.pathspec(&options.paths).map_err(|error| match error.kind() {
            ErrorKind::Failed if !has_glob => error.with_kind(ErrorKind::Usage),
            _ => error,
        })?;
        let choices = options.choices.as_deref().filter(|all| all.is_empty() || all.iter().any(|it| !it.is_chosen));
        let skipped = if options.skip_damaged { Skipped::of(&self.work.changes)? } else { Skipped::default() };
        if scope.is_everything() && choices.is_none() && skipped.is_empty() {
            return Ok(None);
        }
        let (mut part, mut rest) = (ChangeSet::default(), ChangeSet::default());
        for (number, whole) in self.work.changes.roots.iter().enumerate() {
            let is_in_scope = |path: &RelPath| scope.selects(number, path);
            let is_its_choice = |it: &Choice| it.is_chosen && matches!(it.part, Part::Root(root) if root == number);
            let empty = RootChanges { root: whole.root.clone(), ..RootChanges::default() };
            let (mut now, mut later) = match choices {
                Some(choices) if number == 0 => {
                    let chosen = Chosen::of(choices);
                    let declined = BTreeSet::from_iter(chosen.declined.union(&skipped.paths).cloned());
                    let (mut now, mut later) = whole.split_around(|path| chosen.wanted.contains(path), &declined);
                    chosen.divide_files(&mut now, &mut later).map(|()| (now, later))?
                }
                None if number == 0 => whole.split_around(is_in_scope, &skipped.paths),
                _ if skipped.git || choices.is_some_and(|all| !all.iter().any(is_its_choice)) => (empty, whole.clone()),
                _ if is_in_scope(&RelPath::root()) => (whole.clone(), empty),
                _ if scope.is_in(number) => whole.split(is_in_scope),
                _ => (empty, whole.clone()),
            };
            for side in [&mut now, &mut later].into_iter().filter(|_| number == 0) {
                git::hook_index::carry_marks(whole, side);
            }
            part.roots.push(now);
            rest.roots.push(later);
        }
        if rest.roots.iter().all(|changes| changes.only_retimes() && changes.rules.damaged.is_empty()) {
            return Ok(None);
        }
        Ok(Some((self.work.with_changes(part), self.work.with_changes(rest))))
    }

    /// Fails unless each of `paths` matches a change.
    pub(super) fn pathspec(&self, paths: &[std::path::PathBuf]) -> Result<Pathspec> {
        let pathspec = Pathspec::of_changes(&self.tree, &self.work.changes, paths)?;
        pathspec.check(&format!("`overlay-run status {}` lists its changes", self.name())).map(|()| pathspec)
    }
}
