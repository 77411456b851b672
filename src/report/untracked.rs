//! Finds the untracked files that an attempt overwrites or deletes. Git cannot bring those back.

use std::collections::{BTreeMap, BTreeSet};

use super::listing::{self, Action, Listed, is_unchanged};
use crate::change::{Node, RelPath, RootChanges};
use crate::git::{self, Baseline, Disposition, Layout};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// The untracked files outside ignored directories that `changes` overwrite or delete, by their paths in the tree. A
/// deleted git directory counts as one, since it was the only other copy of the files that it tracked.
pub fn lost_untracked(
    layout: &Layout,
    baseline: &Baseline,
    changes: &RootChanges,
    tree: &Dir,
    contents: &Dir,
) -> BTreeSet<RelPath> {
    let listed = listing::list(changes, tree, contents);
    let mut lost: BTreeSet<_> = listed.iter().flat_map(|one| lost_by(one, changes, tree, contents)).cloned().collect();
    let is_moved = |dir: &RelPath| changes.after.values().any(|node| node.existing() == Some(dir));
    lost.extend(git::lost_repositories(changes, tree).into_iter().filter(|dir| !is_moved(dir)).cloned());

    let dirs: BTreeSet<_> = lost.iter().flat_map(RelPath::ancestors).filter(|dir| !dir.is_empty()).collect();
    let paths: Vec<_> = lost.union(&dirs).map(|path| (path.clone(), true, dirs.contains(path))).collect();
    let labels: BTreeMap<_, _> =
        paths.iter().map(|(path, ..)| path).zip(git::label(layout, baseline, &paths)).collect();
    lost.retain(|path| {
        let is_tracked = labels.get(path).is_some_and(|label| label.disposition == Disposition::Tracked);
        !is_tracked && !path.ancestors().any(|dir| labels.get(&dir).is_some_and(|label| label.ignored))
    });
    lost
}

/// The files whose bytes one change takes away: the one that had its path, and the one that it was renamed from.
fn lost_by<'a>(
    change: &'a Listed<'_>,
    changes: &RootChanges,
    tree: &Dir,
    contents: &Dir,
) -> impl Iterator<Item = &'a RelPath> + use<'a> {
    let node = changes.after.get(&change.path).filter(|_| change.action != Action::Deleted);
    let is_lost = |path: &&RelPath| match changes.before.get(path) {
        Some(base) if base.version.kind() == Kind::Dir => false,
        Some(base) => !node.is_some_and(|node| {
            let with_old_mode = || {
                let mut node = Node::clone(node);
                node.meta.mode = node.meta.mode & libc::S_IFMT | base.version.mode & !libc::S_IFMT;
                node.meta.xattrs.clear();
                node
            };
            node.existing() == Some(path) || is_unchanged(&with_old_mode(), path, base, tree, contents).unwrap_or(false)
        }),
        // Its directory was renamed, and another took that name.
        None => tree.stat(path).is_ok_and(|found| found.is_some_and(|found| found.kind() != Kind::Dir)),
    };
    let lost: Vec<_> = change.existed.then_some(&change.was).into_iter().chain(change.from).filter(is_lost).collect();
    lost.into_iter()
}
