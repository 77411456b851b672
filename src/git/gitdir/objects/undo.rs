//! Keeps an undo from deleting objects, and keeps a split index's shared file in the undo record.

use std::collections::BTreeSet;

use crate::change::{Body, Phase, Policy, RelPath, beneath};
use crate::git::gitdir::discover::GitDir;
use crate::git::gitdir::edit::{Edit, is_changed};
use crate::git::gitdir::role::Role;
use crate::git::gitdir::view::View;
use crate::git::index::shared_file;

/// Drops the removal of objects and packs from an undo, because git may have no other copy by now. Objects that the
/// undo restores are added permanently.
///
/// Records of version 0.1 list a pack as an ordinary file unless it is named `pack-*`.
pub fn keep_objects(edit: &mut Edit, git_dir: &GitDir) {
    let has_role = |path: &RelPath, dir, role| path.strip(dir).is_some_and(|within| Role::of(within) == role);
    let removed = beneath(&edit.changes.before, &git_dir.was).map(|(path, _)| path);
    let removed = removed.filter(|path| has_role(path, &git_dir.was, Role::Object));
    let moved: BTreeSet<_> = edit.changes.after.values().filter_map(|node| node.existing()).collect();
    for path in removed.filter(|path| !moved.contains(path)).cloned().collect::<Vec<_>>() {
        edit.changes.before.remove(&path);
        for dir in path.ancestors().take_while(|dir| has_role(dir, &git_dir.was, Role::ObjectDir)) {
            if !edit.changes.after.contains_key(&dir) {
                edit.changes.before.remove(&dir);
            }
        }
    }
    let restored = beneath(&edit.changes.after, &git_dir.at);
    let restored = restored
        .filter(|(path, node)| matches!(node.body, Body::File { .. }) && has_role(path, &git_dir.at, Role::Object));
    for path in restored.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
        edit.set_treatment(&path, Phase::First, Policy::AddPermanently);
    }
}

/// If a split index is replaced, replaces its shared file with a copy, so that the undo record gets the original. Git
/// deletes a shared file some time after the index has stopped using it.
pub fn keep_shared_index(edit: &mut Edit, git_dir: &RelPath) -> Option<()> {
    let (index, now) = (git_dir.join(b"index"), View::now(edit.tree));
    let shared = git_dir.join(shared_file(&now.read(is_changed(edit.changes, &index).then_some(&index)?)?)?.as_bytes());
    edit.write(&shared, now.read(&shared)?)?;
    edit.set_treatment(&shared, Phase::First, Policy::Overwrite);
    Some(())
}
