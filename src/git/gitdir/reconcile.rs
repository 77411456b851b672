//! Adapts changes to the current state of the repositories. This is the last stage before landing, and runs under the
//! commit's lock.

use std::borrow::Cow;

use super::context::GitFiles;
use super::discover::discover;
use super::edit::Edit;
use super::objects;
use super::objects::undo;
use super::preconditions::Preconditions;
use crate::change::ChangeSet;
use crate::error::Result;
use crate::sys::dir::Dir;

impl GitFiles<'_> {
    /// Adapts an attempt's `changes`, which [`Self::rewrite`] has rewritten. A ref that also changed outside is a
    /// conflict, unless `force` is set. Fails if a needed object is gone.
    pub fn reconcile(&self, changes: &mut Cow<ChangeSet>, notes: &Preconditions, force: bool) -> Result<()> {
        // Changes that touch a git directory were copied when they were rewritten, so borrowed ones touch none.
        if matches!(changes, Cow::Borrowed(_)) && notes.is_empty() {
            return Ok(());
        }
        self.fit(changes.to_mut(), notes, force).map_err(|error| error.because("not committed"))
    }

    /// The same for the changes of an undo record.
    pub fn reconcile_undo(&self, changes: &mut ChangeSet, notes: &Preconditions, force: bool) -> Result<()> {
        for changes in &mut changes.roots {
            let Ok(tree) = Dir::open(changes.root.path()) else { continue };
            for git_dir in discover(changes, &tree, self.contents).iter().filter(|git_dir| git_dir.persists) {
                undo::keep_objects(&mut Edit { changes, tree: &tree, contents: self.contents }, git_dir);
            }
        }
        self.fit(changes, notes, force).map_err(|error| error.because("not undone"))
    }

    /// Adapts `changes` only so far that their conflicts can be found. It writes nothing, not even an mtime.
    pub fn foresee(&self, changes: &mut Cow<ChangeSet>, notes: &Preconditions) {
        if matches!(changes, Cow::Owned(_)) || !notes.is_empty() {
            self.fit_refs(changes.to_mut(), notes, false);
        }
    }

    fn fit_refs(&self, changes: &mut ChangeSet, notes: &Preconditions, force: bool) {
        for root in 0..changes.roots.len() {
            // The commit reports a missing root.
            let Ok(tree) = Dir::open(changes.roots[root].root.path()) else { continue };
            let mut edit = Edit { changes: &mut changes.roots[root], tree: &tree, contents: self.contents };
            notes.updates(root).for_each(|updates| updates.apply(&mut edit, force));
        }
        notes.enforce(changes);
    }

    fn fit(&self, changes: &mut ChangeSet, notes: &Preconditions, force: bool) -> Result<()> {
        self.fit_refs(changes, notes, force);
        for root in 0..changes.roots.len() {
            let Ok(tree) = Dir::open(changes.roots[root].root.path()) else { continue };
            for git_dir in discover(&changes.roots[root], &tree, self.contents) {
                let mut edit = Edit { changes: &mut changes.roots[root], tree: &tree, contents: self.contents };
                if git_dir.stays() {
                    undo::keep_shared_index(&mut edit, &git_dir.at);
                    objects::freshen_new(edit.changes, &git_dir);
                }
                objects::check(changes, root, &tree, self.contents, &git_dir)?;
            }
        }
        Ok(())
    }
}
