//! What a change set does to the refs of one git directory, by value.
//!
//! `git gc` moves refs into `packed-refs`, rewrites reflogs and merges reftables, and no ref changes its value by that.
//! So each ref's old and new value is noted beside the changed files. If those files have been rewritten by the time
//! that the changes land, the changes to them are dropped, and the same updates are made to the files as they are now.

mod changes;
mod files;
mod reflog;
mod tables;
mod values;

use serde::{Deserialize, Serialize};

pub use self::changes::GitDirChanges;
use super::stack;
use crate::change::RelPath;
use crate::git::gitdir::edit::{Edit, mark_conflict};
use crate::git::gitdir::view::View;
use crate::sys::stat::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Updates {
    pub root: usize,
    pub git_dir: RelPath,
    storage: Storage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Storage {
    Files(files::Updates),
    Tables(tables::Updates),
}

impl Updates {
    /// Those of an attempt whose latest run began at `start`. The old values that an `earlier` run noted stand.
    /// `None` if there are none, or if only the files can express them.
    pub fn observe(input: GitDirChanges, earlier: Option<&Self>, start: Time) -> Option<Self> {
        let storage = match (input.changes_tables(), input.changes_files(), earlier.map(|earlier| &earlier.storage)) {
            (true, false, None) => Storage::Tables(tables::Updates::between(input.views(), input.git_dir, None)?),
            (true, false, Some(Storage::Tables(earlier))) => {
                Storage::Tables(tables::Updates::between(input.views(), input.git_dir, Some(earlier))?)
            }
            (false, true, None) => Storage::Files(files::Updates::observe(input, None, start)?),
            (false, true, Some(Storage::Files(earlier))) => {
                Storage::Files(files::Updates::observe(input, Some(earlier), start)?)
            }
            _ => return None,
        };
        Some(Self { root: input.root, git_dir: input.git_dir.clone(), storage })
    }

    /// Those that undo changes which are about to land.
    pub fn for_undo(input: GitDirChanges) -> Option<Self> {
        let views = [View::after(input.tree, input.changes, input.contents), View::now(input.tree)];
        let storage = match (input.changes_tables(), input.changes_files()) {
            (true, false) => Storage::Tables(tables::Updates::between(views, input.git_dir, None)?),
            (false, true) => Storage::Files(files::Updates::for_undo(input, views)?),
            _ => return None,
        };
        Some(Self { root: input.root, git_dir: input.git_dir.clone(), storage })
    }

    /// The value that the ref `name` had, if it is one of those updated.
    pub fn old_value(&self, name: &[u8]) -> Option<&[u8]> {
        let refs = match &self.storage {
            Storage::Files(updates) => &updates.refs,
            Storage::Tables(updates) => &updates.refs,
        };
        refs.get(name)?.old.as_deref()
    }

    /// Lets the old value of the ref `name` be noted afresh.
    pub fn forget(&mut self, name: &[u8]) {
        match &mut self.storage {
            Storage::Files(updates) => updates.refs.remove(name),
            Storage::Tables(updates) => updates.refs.remove(name),
        };
    }

    /// Fits the changes to the refs as they are now. A ref that has a third value conflicts, unless `force` is set.
    pub fn apply(&self, edit: &mut Edit, force: bool) {
        let has_tables = stack::tables(&View::now(edit.tree), &self.git_dir).is_some();
        let applied = match &self.storage {
            Storage::Files(updates) if !has_tables => updates.apply(edit, &self.git_dir, force),
            Storage::Tables(updates) if has_tables => updates.apply(edit, &self.git_dir, force),
            _ => None,
        };
        if applied.is_none() {
            mark_conflict(edit.changes, &self.git_dir.join(if has_tables { stack::LIST } else { b"refs" }));
        }
    }
}
