//! Records an attempt's ref changes as old and new values, so that they still land after `git gc` has run outside.
//!
//! `git gc` packs refs, rewrites reflogs and merges reftables without changing any ref's value. If it has rewritten the
//! files that an attempt changed, those file changes are dropped. The recorded updates are then applied to the current
//! files.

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
    /// Records the updates of an attempt whose latest run began at `start`. Old values from an `earlier` run are kept.
    /// Returns `None` if there are no updates, or if they cannot be expressed as values.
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

    /// Records the updates that would undo changes which are about to land.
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

    /// Forgets the old value of the ref `name`, so that it is recorded again.
    pub fn forget(&mut self, name: &[u8]) {
        match &mut self.storage {
            Storage::Files(updates) => updates.refs.remove(name),
            Storage::Tables(updates) => updates.refs.remove(name),
        };
    }

    /// Adapts the changes to the current refs. A ref with neither its old nor its new value conflicts, unless `force`
    /// is set.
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
