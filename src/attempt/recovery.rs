//! Recovers from an interrupted commit, and reports the result.

use std::cell::Cell;
use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::tree::Tree;
use crate::change::{ChangeSet, Root};
use crate::commit::{self, Locked, Recovered};
use crate::error::Result;
use crate::git::{self, ReversalCheck};
use crate::report::all_lossy;
use crate::sys::dir::Dir;

/// How many paths of each kind the message names.
const NAMED: usize = 20;

/// How an interrupted commit was finished.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recovery {
    /// The attempt that was being committed.
    pub attempt: String,
    /// Whether the tree is now the new one. If not, it is the old one and the attempt is still kept.
    pub landed: bool,
    /// Paths that were left as they are. If the commit landed, these are leftovers that could not be removed. Otherwise
    /// they were edited since the interruption.
    #[serde(serialize_with = "all_lossy")]
    pub left: Vec<PathBuf>,
    /// Paths that could not be put back, because something removed their files since the interruption.
    #[serde(serialize_with = "all_lossy", skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<PathBuf>,
    /// The folder that holds the versions that could not be restored to those paths. If the commit landed, it holds the
    /// files written into a removed directory since the interruption.
    pub rescued: Option<PathBuf>,
    /// Git directories that were not reversed, because git has since pruned objects that their earlier files refer to.
    #[serde(serialize_with = "all_lossy", skip_serializing_if = "Vec::is_empty")]
    pub pruned: Vec<PathBuf>,
    /// Git directories that were reversed, but may lack objects.
    #[serde(serialize_with = "all_lossy", skip_serializing_if = "Vec::is_empty")]
    pub unverified: Vec<PathBuf>,
}

impl Tree {
    /// Finishes an interrupted commit, if there is one. It also keeps each run whose process died, or puts it in the
    /// trash. Every other call on the tree does this first, without reporting it.
    pub fn recover(&self) -> Result<Option<Recovery>> {
        let recovery = if commit::is_pending(&self.store) { self.lock(&[])?.1 } else { None };
        self.recover_dead_runs().map(|_| recovery)
    }

    /// Waits for the commit lock of the tree and of `roots`, then finishes an interrupted commit, if there is one.
    pub(super) fn lock(&self, roots: &[Root]) -> Result<(Locked, Option<Recovery>)> {
        let checked = Cell::new(ReversalCheck::default());
        let exempt = |reversal: ChangeSet, contents: &Dir| {
            let check = git::check_reversal(reversal, contents);
            let pruned = check.pruned.iter().cloned().collect();
            checked.set(check);
            pruned
        };
        let locked = commit::lock(&self.store, roots, &exempt)?;
        let recovery = locked.recovered().cloned().map(|Recovered { attempt, landed, left, missing, rescued }| {
            let ReversalCheck { pruned, unverified } = checked.take();
            let [pruned, unverified] = [pruned, unverified].map(Vec::from_iter);
            Recovery { attempt, landed, left, missing, rescued, pruned, unverified }
        });
        Ok((locked, recovery))
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of = if self.attempt.is_empty() { String::new() } else { format!(" of {}", self.attempt) };
        let is_reversed = self.missing.is_empty() && self.pruned.is_empty();
        let is_whole = is_reversed && self.left.is_empty() && self.unverified.is_empty() && self.rescued.is_none();
        match self.landed {
            true => write!(out, "finished an interrupted commit{of}: it has landed whole")?,
            false if is_whole => {
                write!(out, "reversed an interrupted commit{of}: the tree is as it was before, and nothing is lost")?
            }
            false if is_reversed => write!(out, "reversed an interrupted commit{of}")?,
            false => write!(out, "could reverse only part of an interrupted commit{of}")?,
        }
        for dir in &self.pruned {
            write!(
                out,
                ". {} stays as the commit left it, because git has since pruned objects that its earlier state needs. \
                 To finish, repeat the `overlay-run commit` or `overlay-run undo` with `--force`",
                dir.display()
            )?;
        }
        for dir in &self.unverified {
            write!(out, ". Git may have pruned objects that {} needs: run `git fsck` there", dir.display())?;
        }
        let why = if self.landed { "Could not be removed" } else { "Edited since, and left alone" };
        for (why, paths) in [(why, &self.left), ("Missing, so not put back", &self.missing)] {
            let named: Vec<_> = paths.iter().take(NAMED).map(|path| path.display().to_string()).collect();
            if !named.is_empty() {
                write!(out, ". {why}: {}", named.join(", "))?;
            }
            if paths.len() > NAMED {
                write!(out, " and {} more", paths.len() - NAMED)?;
            }
        }
        let what = if self.landed { "Files written into a removed directory" } else { "The earlier versions" };
        let what = if self.missing.is_empty() { what } else { "The earlier versions that could be saved" };
        self.rescued.as_ref().map_or(Ok(()), |folder| write!(out, ". {what} are in {}", folder.display()))
    }
}
