//! Rewrites the moves that `rename` cannot make, as per-file moves or as copies.

use std::collections::BTreeSet;
use std::io;

use super::ResolvedRoot;
use super::directory_moves;
use crate::change::{Altered, Body, Content, Node, RelPath};
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::merged;
use crate::sys::stat::Kind;

pub fn rewrite_for_rename(resolved: &mut ResolvedRoot) -> io::Result<()> {
    let mut moved = directory_moves::moved_directories(resolved);
    if directory_moves::is_needed(resolved) {
        directory_moves::expand_to_entry_moves(resolved, moved)?;
        // This detects mount points among the directories, so it must run while they still count as being removed.
        visit_parents(resolved)?;
        directory_moves::leave_directories_in_place(resolved);
    } else if !moved.is_empty() {
        visit_parents(resolved)?;
        // A directory goes to another quota project or encryption policy entry by entry.
        let mount = |dir: &RelPath| resolved.parent(dir).ok().map(|stat| stat.mount);
        moved.retain(|(from, to)| {
            resolved.crosses(from, to).unwrap_or(false)
                && mount(&from.parent().unwrap_or_default()) == mount(&resolved.anchor(to))
        });
        directory_moves::expand_to_entry_moves(resolved, moved)?;
    }
    visit_parents(resolved)?;
    copy_what_cannot_move(resolved)
}

/// Stats each directory that holds a changed path. Fails if a mount point would be moved or removed.
fn visit_parents(resolved: &mut ResolvedRoot) -> io::Result<()> {
    let ResolvedRoot { before, after, .. } = &*resolved;
    let (mut old, mut new) = (Vec::from_iter(before.keys()), Vec::from_iter(after.keys()));
    [&mut old, &mut new].into_iter().for_each(|paths| paths.dedup_by(|one, other| one.is_beside(other)));
    let mut parents =
        BTreeSet::from_iter(old.into_iter().chain(&resolved.given.rules.locks).filter_map(RelPath::parent));
    parents.extend(new.into_iter().map(|path| resolved.anchor(path)));
    parents.iter().try_for_each(|dir| resolved.visit(dir).map(drop).map_err(at(dir)))?;
    for (path, stat) in resolved.before.iter().filter(|(path, _)| !resolved.survives_in_place(path)) {
        if !stat.shares_mount_with(resolved.parent(&path.parent().unwrap_or_default()).map_err(at(path))?) {
            return Err(at(path)(io::Error::other("it is a mount point, which cannot be moved or removed")));
        }
    }
    Ok(())
}

/// Replaces an existing node by a copy in three cases:
///
/// - it would move to another mount, quota project or encryption policy, which a rename cannot do;
/// - altering it would alter its other hard links;
/// - it replaces a hard link to itself, which recovery could not tell from it.
fn copy_what_cannot_move(resolved: &mut ResolvedRoot) -> io::Result<()> {
    for (from, to) in resolved.survivors.clone() {
        let (Some(stat), Some(node)) = (resolved.before.get(&from), resolved.after.get(&to)) else { continue };
        let Body::Existing { altered } = node.body else { continue };
        let moves = !resolved.stays(&from);
        let crosses = resolved.crosses(&from, &to)?;
        let replaced = resolved.place_in_tree(&to).and_then(|place| resolved.before.get(&place));
        let meets_itself = moves && replaced.is_some_and(|other| other.ino == stat.ino);
        let shared = stat.nlink > 1 && (altered != Altered::default() || meets_itself);
        let body = match stat.kind() {
            Kind::Dir if crosses => return Err(at(&from)(io::Error::other("it cannot move to another mount"))),
            Kind::File if crosses || shared => Body::File { content: Content::Stored(from.clone()), size: stat.size },
            Kind::Symlink if crosses || shared => {
                Body::Symlink { target: resolved.dir.read_link(&from).map_err(at(&from))? }
            }
            Kind::Special if crosses || shared => Body::Special { rdev: stat.rdev },
            _ => continue,
        };
        let old = resolved.meta(&from, stat).map_err(at(&from))?;
        let copy = Node { body, meta: merged(&old, &node.meta, altered), ..node.clone() };
        resolved.survivors.remove(&from);
        resolved.copies.insert(to.clone());
        resolved.after.insert(to, copy);
    }
    Ok(())
}
