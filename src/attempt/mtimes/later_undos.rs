//! Lets a commit be undone after later commits were undone.
//!
//! An undo record identifies a large or renamed file by its mtime. Undoing a later commit restores that file with a new
//! mtime, which would otherwise look like a conflict.

use std::collections::BTreeMap;

use crate::attempt::tree::Tree;
use crate::change::{ChangeSet, Known, RelPath};
use crate::commit;
use crate::sys::stat::{Kind, Time};

/// Updates `changes`, which undo the commit `id`, to expect the mtimes that later undos gave to the same contents.
pub fn accept_mtimes_of_later_undos(tree: &Tree, id: u64, changes: &mut ChangeSet) {
    let (Some(changes), Ok(dir)) = (changes.roots.first_mut(), tree.dir()) else { return };
    let Ok(mut log) = commit::log(&tree.store) else { return };
    log.retain(|later| later.undoes.is_some_and(|undone| undone > id));
    if log.is_empty() {
        return;
    }
    let stamped =
        changes.before.iter().filter(|(_, base)| base.known == Known::Stamp && base.version.kind() != Kind::Dir);
    // Every mtime that each file has had with these bytes.
    let mut times: BTreeMap<RelPath, Vec<Time>> =
        stamped.map(|(path, base)| (path.clone(), vec![base.version.mtime])).collect();
    if times.is_empty() {
        return;
    }
    // Skip a record that cannot be read. The undo then reports a conflict.
    let load = |id| commit::record(&tree.store, id).ok()?.changes.roots.into_iter().next();
    for undo in log.iter().rev() {
        let (Some(asked), Some(left)) = (undo.undoes.and_then(load), load(undo.id)) else { continue };
        for (path, times) in &mut times {
            let Some(base) = left.before.get(path) else { continue };
            // A file that was restored as part of a directory is listed only in the record of the undo.
            let old = asked.after.get(path).or_else(|| left.after.get(&asked.place_in_tree(path)?));
            if old.is_some_and(|old| times.contains(&old.meta.mtime)) {
                times.push(base.version.mtime);
            }
        }
    }
    for (path, times) in times {
        if let (Some(base), Ok(Some(found))) = (changes.before.get_mut(&path), dir.stat(&path))
            && times.contains(&found.mtime)
        {
            base.version.mtime = found.mtime;
        }
    }
}
