//! Brings outside edits into a kept attempt, so that it lands without a conflict. The tree is only read.

use std::path::PathBuf;

use super::conflicting_path::Conflict;
use super::conflicts::Located;
use super::markers;
use super::pathspec::Pathspec;
use crate::attempt::tree::Tree;
use crate::attempt::{Attempt, StopOptions, damage};
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::{Context, Error, Result};
use crate::git::{self, GitDirs};
use crate::sys::dir::Dir;

/// One side of a conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Side {
    /// What the attempt has. A later commit then replaces the outside change.
    Attempt,
    /// What the tree has now. The attempt's change goes to the trash.
    Tree,
}

/// How to resolve an attempt's conflicts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ResolveOptions {
    /// Take this side, whole, of each path that does not merge.
    pub take: Option<Side>,
    /// Take it only at these paths. They are as for [`crate::CommitOptions::paths`].
    pub paths: Vec<PathBuf>,
    /// If the attempt is live, end the commands that are attached. By default they make this fail.
    pub stop: bool,
}

/// What [`Tree::resolve`] did. Each path is relative to the tree, or absolute in another root.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Resolution {
    /// These now have the changes of both sides.
    pub merged: Vec<PathBuf>,
    /// Of these, one side was taken.
    pub taken: Vec<PathBuf>,
    /// These have conflict markers, from now or from before.
    pub marked: Vec<PathBuf>,
    /// These still conflict, each for the reason given.
    pub undecided: Vec<(PathBuf, String)>,
    /// What else the user should know.
    pub warnings: Vec<String>,
}

impl Tree {
    /// Merges outside edits into the kept attempt `name`. Where lines overlap, it writes conflict markers in the
    /// attempt's file. A live attempt is stopped first.
    pub fn resolve(&self, name: &str, options: &ResolveOptions) -> Result<Resolution> {
        if options.take.is_none() && !options.paths.is_empty() {
            return Err(
                Error::usage("paths only say where to take one side").with_hint("add --take, or leave them out")
            );
        }
        let stopped = self.stop(name, &StopOptions { unless_attached: !options.stop })?;
        let mut attempt = self.open_to_amend(name)?;
        damage::verify(&mut attempt.work.changes, attempt.attempt_lock.contents())?;
        let (changes, mut resolution) = attempt.resolved(options)?;
        resolution.warnings.extend(stopped.into_iter().flatten());
        if let Some(mut changes) = changes {
            let loses_work = options.take == Some(Side::Tree) && !resolution.taken.is_empty();
            if loses_work {
                attempt.withdraw_git_commits(&mut changes)?;
            }
            resolution.warnings.extend(attempt.amend(changes, loses_work)?.warnings);
        }
        Ok(resolution)
    }
}

impl Attempt {
    /// Its changes with the outside edits brought in; `None` if there are none to bring in.
    fn resolved(&mut self, options: &ResolveOptions) -> Result<(Option<ChangeSet>, Resolution)> {
        let (work, tree, contents) = (&self.work, &self.tree, self.attempt_lock.contents());
        let mut changes = work.changes.clone();
        changes.accept_replaced_roots();
        let all = work.conflicts_of(&changes, tree, contents)?;
        let open = |changes: &RootChanges| Dir::open(changes.root.path()).context(|| "cannot open a root");
        let dirs = changes.roots.iter().map(open).collect::<Result<Vec<_>>>()?;
        for (changes, dir) in changes.roots.iter_mut().zip(&dirs).filter(|_| !all.is_empty()) {
            changes.share_new_dirs(&RelPath::root(), dir);
        }
        git::merge_with_roots(&mut changes, contents)?;
        let unmerged = work.conflicts_of(&changes, tree, contents)?;
        let conflicting = |changes: &RootChanges| {
            let is_its = |(root, _): &&Located| work.changes.roots[*root].root.path() == changes.root.path();
            unmerged.iter().filter(is_its).map(|(_, path)| path.clone()).collect()
        };
        let scope = Pathspec::among(tree, &Vec::from_iter(&changes.roots), &options.paths, conflicting)?;
        scope.check(&format!("`overlay-run status {}` lists its conflicts", self.name()))?;

        let (mut marked, mut taken) = (work.history.marked.clone(), Vec::new());
        let gits = Vec::from_iter(changes.roots.iter().zip(&dirs).map(|(changes, dir)| GitDirs::find(changes, dir)));
        let is_gits = |(root, path): &Located| gits[*root].contains(path) || path.names().any(|name| name == b".git");
        for located @ (root, path) in unmerged.iter().filter(|it| !is_gits(it)) {
            let mut conflict = Conflict::at(path, &mut changes.roots[*root], &dirs[*root], contents);
            let side = options.take.filter(|_| scope.selects(*root, path));
            let resolved = match side {
                Some(Side::Attempt) => conflict.take_attempts_side(),
                Some(Side::Tree) => {
                    taken.extend(conflict.take_trees_side().into_iter().map(|path| (*root, path)));
                    Ok(())
                }
                None => conflict.mark(*root).map(|file| marked.extend(file)),
            };
            resolved.context(|| format!("cannot resolve {path}"))?;
            taken.extend(side.map(|_| located.clone()));
        }

        let left = work.conflicts_of(&changes, tree, contents)?;
        let with_markers = markers::left(&marked, &changes, contents);
        let why = |located @ (root, path): &Located| match is_gits(located) {
            true => "git has moved on outside; commit the files by path, or use --force".into(),
            false => Conflict::at(path, &mut changes.roots[*root], &dirs[*root], contents).explain().into(),
        };
        let undecided = work.shown(&left).into_iter().zip(left.iter().map(why)).collect();
        taken.retain(|it| !left.contains(it));
        taken.sort();
        taken.dedup();
        let is_merged = |it: &&Located| ![&left, &taken, &with_markers].iter().any(|others| others.contains(it));
        let [merged, taken, shown] =
            [&Vec::from_iter(all.iter().filter(is_merged).cloned()), &taken, &with_markers].map(|it| work.shown(it));
        let has_changed = all != left || marked.len() > work.history.marked.len();
        self.work.history.marked = marked;
        Ok((
            has_changed.then_some(changes),
            Resolution { merged, taken, marked: shown, undecided, warnings: Vec::new() },
        ))
    }
}
