//! Checks the objects of the refs, stashes and indexes that reversing an interrupted commit would put back.
//!
//! Git cannot see those files while they are displaced, so it may have pruned what only they refer to. It has seen the
//! files that are in place now, and has kept their objects. So a git directory that fails the check is left as it is.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::discover::discover;
use super::objects;
use super::view::View;
use crate::change::ChangeSet;
use crate::error::ErrorKind;
use crate::sys::dir::Dir;

/// The git directories that cannot simply be put back.
#[derive(Debug, Default)]
pub struct ReversalCheck {
    /// Those whose old files refer to a missing object. Their contents must stay as they are.
    pub pruned: BTreeSet<PathBuf>,
    /// Those that go back, but are not known to have all their objects.
    pub unverified: BTreeSet<PathBuf>,
}

/// Checks every git directory that `reversal` touches. Its content files are in `contents`.
pub fn check_reversal(mut reversal: ChangeSet, contents: &Dir) -> ReversalCheck {
    let mut found = ReversalCheck::default();
    for root in 0..reversal.roots.len() {
        let Ok(tree) = Dir::open(reversal.roots[root].root.path()) else { continue };
        for git_dir in discover(&reversal.roots[root], &tree, contents) {
            let Err(error) = objects::check(&mut reversal, root, &tree, contents, &git_dir) else { continue };
            let changes = &reversal.roots[root];
            // A linked worktree's git directory is inside the common one.
            let common = git_dir.checkout(changes.root.path(), &View::after(&tree, changes, contents)).common;
            let dir = changes.root.join(&common);
            // If the commit moved or removed the whole repository, there is nothing at that path to leave as it is.
            let can_stay = error.kind() == ErrorKind::Conflict && dir.join("objects").is_dir();
            if can_stay { &mut found.pruned } else { &mut found.unverified }.insert(dir);
        }
    }
    found
}
