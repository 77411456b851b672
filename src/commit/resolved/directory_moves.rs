//! Rewrites directory renames as per-file moves, because overlayfs returns `EXDEV` for a directory of a lower layer. In
//! a container, that is every directory that came with the image.
//!
//! A moved directory becomes a new directory, and its entries move into that. A removed directory is emptied entry by
//! entry, and deleted once the commit has landed. Only a directory that is replaced by a file still needs a rename.

use std::io;

use super::ResolvedRoot;
use crate::change::{Altered, Body, MAX_DEPTH, Node, RelPath};
use crate::commit::disk::errors::at;
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

pub fn is_on_overlayfs(dir: &Dir) -> bool {
    rustix::fs::fstatfs(dir).is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}

pub fn is_needed(resolved: &ResolvedRoot) -> bool {
    let mut dirs = resolved.departures().filter(|(_, stat)| stat.kind() == Kind::Dir);
    dirs.any(|(path, _)| resolved.dir.dir(path).is_ok_and(|dir| is_on_overlayfs(&dir)))
}

/// The old and new path of each directory whose path changes.
pub fn moved_directories(resolved: &ResolvedRoot) -> Vec<(RelPath, RelPath)> {
    let is_dir = |path| resolved.before.get(path).is_some_and(|stat| stat.kind() == Kind::Dir);
    let moved = resolved.survivors.iter().filter(|(from, to)| from != to && is_dir(*from));
    moved.map(|(from, to)| (from.clone(), to.clone())).collect()
}

/// Turns the move of a directory into its removal, the making of another, and a move of each entry.
pub fn expand_to_entry_moves(resolved: &mut ResolvedRoot, mut waiting: Vec<(RelPath, RelPath)>) -> io::Result<()> {
    while let Some((from, to)) = waiting.pop() {
        if from.names().count() > MAX_DEPTH {
            return Err(at(&from)(io::Error::other(format!("it lies over {MAX_DEPTH} directories deep"))));
        }
        for name in resolved.dir.list(&from).map_err(at(&from))? {
            let (from, to) = (from.join(&name), to.join(&name));
            if !resolved.before.contains_key(&from)
                && let Some(stat) = resolved.dir.stat(&from).map_err(at(&from))?
            {
                let meta = resolved.meta(&from, &stat).map_err(at(&from))?;
                let body = Body::Existing { altered: Altered::default() };
                let node = Node { body, meta, from: Some(from.clone()), link: None, by: Default::default() };
                resolved.before.insert(from.clone(), stat);
                resolved.after.insert(to.clone(), node);
                resolved.survivors.insert(from.clone(), to.clone());
                waiting.extend((stat.kind() == Kind::Dir).then_some((from, to)));
            }
        }
        if let (Some(stat), Some(node)) = (resolved.before.get(&from), resolved.after.get(&to))
            && let Body::Existing { altered } = node.body
        {
            let old = resolved.meta(&from, stat).map_err(at(&from))?;
            let meta = crate::commit::disk::metadata::merged(&old, &node.meta, altered);
            let made = Node { body: Body::Dir, meta, ..node.clone() };
            resolved.after.insert(to, made);
            resolved.survivors.remove(&from);
        }
    }
    resolved.forget_anchors();
    Ok(())
}

/// Reuses each removed directory as the new directory of the same name, or else leaves it to be deleted after the
/// commit. Moves of directories must have been expanded first.
pub fn leave_directories_in_place(resolved: &mut ResolvedRoot) {
    let is_removed = |path: &RelPath| !resolved.survivors.contains_key(path);
    let removed = resolved.before.iter().filter(|(path, stat)| stat.kind() == Kind::Dir && is_removed(path));
    let removed: Vec<_> = removed.map(|(path, stat)| (path.clone(), *stat)).collect();
    for (path, stat) in removed {
        match resolved.after.get(&path) {
            Some(node) if node.body == Body::Dir => {
                let body = Body::Existing { altered: Altered { mode: true, owner: true, xattrs: true, times: true } };
                let reused = Node { body, from: Some(path.clone()), ..node.clone() };
                resolved.after.insert(path.clone(), reused);
                resolved.survivors.insert(path.clone(), path);
            }
            None if resolved.place_after(&path).is_some() => {
                resolved.before.remove(&path);
                resolved.emptied.insert(path, stat);
            }
            _ => {}
        }
    }
    resolved.forget_anchors();
}
