//! Shows the caller what reversing an interrupted commit would change, so that it can exempt some directories.
//!
//! Other programs have used the tree since the interruption, and may have deleted something that an old file needs.

use std::collections::HashSet;
use std::path::PathBuf;

use crate::change::{ChangeSet, RelPath};
use crate::commit::journal::{Journal, Op, Place, Rename};
use crate::sys::dir::Dir;

/// Takes the changes that a reversal would make, and the folder of their content files. Returns the directories whose
/// contents must stay as they are. What would have gone back into those is rescued.
pub type Exempt<'a> = &'a dyn Fn(ChangeSet, &Dir) -> Vec<PathBuf>;

/// The journal's undo changes, without the paths that the commit never reached and those that were replaced since.
pub fn changes(journal: &Journal) -> ChangeSet {
    let exchanged = journal.ops.iter().filter_map(|op| match op {
        Op::Rename(Rename { to: Place::Tree { tree_path, .. }, displaced: Some(_), .. }) => {
            Some((tree_path.root, &tree_path.path))
        }
        _ => None,
    });
    let exchanged: HashSet<_> = exchanged.collect();
    let mut reversal = journal.undo.clone();
    for (root, changes) in reversal.roots.iter_mut().enumerate() {
        let Ok(tree) = Dir::open(changes.root.path()) else { continue };
        let inode = |path: &RelPath| Some(tree.stat(path).ok()??.ino);
        changes.before.retain(|path, base| inode(path) == Some(base.version.ino));
        // An exchange leaves no gap, so such a path was deleted since. It stays deleted.
        let was_vacated = |path: &RelPath| inode(path).is_none() && !exchanged.contains(&(root, path));
        changes.after.retain(|path, node| match node.existing() {
            Some(from) => changes.before.contains_key(from),
            None => changes.before.contains_key(path) || was_vacated(path),
        });
    }
    reversal
}
