//! Edits a change set by absolute path. This controls which changes our git commands see, and which of their writes are
//! kept.

use std::path::{Path, PathBuf};

use crate::change::{ChangeSet, Node, RelPath};
use crate::error::{Error, Result};
use crate::sys::dir::Dir;

/// Whether `changes` put something at `file`, or take it away.
pub fn is_changed(changes: &ChangeSet, file: &Path) -> bool {
    changes.roots.iter().any(|changes| {
        RelPath::within(changes.root.path(), file)
            .is_some_and(|path| changes.before.contains_key(&path) || changes.after.contains_key(&path))
    })
}

/// Removes from `changes` each new directory for objects or refs in `git_dirs` that has since been created outside too.
pub fn share_new_dirs(git_dirs: &[&Path], changes: &mut ChangeSet) {
    let tops = git_dirs.iter().flat_map(|dir| ["objects", "lfs", "refs", "logs"].map(|name| dir.join(name)));
    for top in tops {
        for changes in &mut changes.roots {
            let Some(top) = RelPath::within(changes.root.path(), &top) else { continue };
            let Ok(tree) = Dir::open(changes.root.path()) else { continue };
            changes.share_new_dirs(&top, &tree);
        }
    }
}

/// Replaces the changes of `to` at and beneath `places` with those of `from`.
pub fn copy_changes_at(places: &[PathBuf], from: &ChangeSet, to: &mut ChangeSet) -> Result<()> {
    for (index, to) in to.roots.iter_mut().enumerate() {
        let places: Vec<_> = places.iter().filter_map(|place| RelPath::within(to.root.path(), place)).collect();
        let is_there = |path: &RelPath| places.iter().any(|place| path.is_within(place));
        let crosses =
            |(path, node): (&RelPath, &Node)| node.existing().is_some_and(|was| is_there(was) != is_there(path));
        let has_left =
            |dir: RelPath| to.before.contains_key(&dir) && to.after.get(&dir).and_then(Node::existing) != Some(&dir);
        if to.after.iter().any(crosses) || places.iter().flat_map(RelPath::ancestors).any(has_left) {
            return Err(Error::failed(
                "the attempt moved or replaced the git directory, or something that is held back",
            )
            .with_hint("land the attempt without a git commit, and make that yourself"));
        }
        to.before.retain(|path, _| !is_there(path));
        to.after.retain(|path, _| !is_there(path));
        if let Some(from) = from.roots.get(index) {
            to.before.extend(
                from.before.iter().filter(|(path, _)| is_there(path)).map(|(path, base)| (path.clone(), base.clone())),
            );
            // Hard-link numbers are valid only within their own change set.
            let there = from.after.iter().filter(|(path, _)| is_there(path));
            to.after.extend(there.map(|(path, node)| (path.clone(), Node { link: None, ..node.clone() })));
        }
    }
    Ok(())
}
