//! Classifies each path of a change set as one of git's own files or as a work-tree path.
//!
//! A git directory is recognised by its contents, not its name. It has `HEAD`, and either `objects` and `refs` or
//! `commondir`. Only the ancestors of changed paths are examined, each once.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::change::{RelPath, RootChanges, beneath};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// The git directories that one root's changes touch, whether they are there before the attempt, after it, or both.
#[derive(Debug, Default)]
pub struct GitDirs {
    /// A path is classified by the nearest entry at or above it.
    classes: HashMap<Vec<u8>, PathClass>,
    /// Paths that existed before the attempt turned their directory into a git directory. They are still the user's
    /// files, so reports must show them.
    preexisting: HashSet<RelPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PathClass {
    Git,
    /// A worktree inside a git directory, as is usual with a bare repository.
    WorkTree,
}

impl GitDirs {
    /// `root` is the real directory, before the commit.
    pub fn find(changes: &RootChanges, root: &Dir) -> Self {
        let before = |path: &RelPath| Some(root.stat(path).ok()??.kind());
        let after = |path: &RelPath| match changes.after.get(path) {
            Some(node) => Some(node.kind()),
            None => before(&changes.place_in_tree(path).filter(|place| !changes.before.contains_key(place))?),
        };
        let mut found = Self::default();
        for (path, is_dir) in candidates(changes) {
            let class = if !is_dir || is_git_dir(&path, before) {
                PathClass::Git
            } else {
                let made = is_git_dir(&path, after);
                // Only a `.git` in the real tree counts. Otherwise an attempt could disguise `hooks` as a worktree.
                if (made || found.contains(&path)) && before(&path.join(b".git")).is_some() {
                    PathClass::WorkTree
                } else if made && !found.contains(&path) {
                    found.preexisting.extend(beneath(&changes.before, &path).map(|(path, _)| path.clone()));
                    PathClass::Git
                } else {
                    continue;
                }
            };
            found.classes.insert(path.to_vec(), class);
        }
        found
    }

    /// Whether `path`, a path of the change set, is a git directory, lies in one, or is a `.git` file.
    pub fn contains(&self, path: &RelPath) -> bool {
        if self.classes.is_empty() {
            return false;
        }
        let slashes = path.iter().enumerate().rev().filter(|(_, byte)| **byte == b'/').map(|(at, _)| at);
        let mut ends = std::iter::once(path.len()).chain(slashes).chain([0]);
        ends.find_map(|end| self.classes.get(&path[..end])) == Some(&PathClass::Git) && !self.preexisting.contains(path)
    }
}

/// Returns the repositories that `changes` delete or move: the outermost git directories with their own objects.
pub fn lost_repositories<'a>(changes: &'a RootChanges, root: &Dir) -> Vec<&'a RelPath> {
    let mut lost: Vec<&RelPath> = Vec::new();
    for dir in changes.before.iter().filter(|(_, base)| base.version.kind() == Kind::Dir).map(|(path, _)| path) {
        let stays = || changes.after.get(dir).is_some_and(|node| node.existing() == Some(dir));
        let kind_at = |path: &RelPath| Some(root.stat(path).ok()??.kind()).filter(|_| path.name() != b"commondir");
        if lost.last().is_none_or(|outer| !dir.is_within(outer)) && !stays() && is_git_dir(dir, kind_at) {
            lost.push(dir);
        }
    }
    lost
}

/// Every directory that is or holds a changed path, and every changed `.git` file; parents first.
pub(super) fn candidates(changes: &RootChanges) -> BTreeMap<RelPath, bool> {
    let before = changes.before.iter().map(|(path, base)| (path, base.version.kind()));
    let after = changes.after.iter().map(|(path, node)| (path, node.kind()));
    let mut found = BTreeMap::new();
    let mut previous: Option<&RelPath> = None;
    for (path, kind) in before.chain(after) {
        if kind == Kind::Dir || path.name() == b".git" {
            *found.entry(path.clone()).or_default() |= kind == Kind::Dir;
        }
        // Paths are sorted, so most have the same parent as the previous one.
        if previous.replace(path).is_some_and(|previous| previous.is_beside(path)) {
            continue;
        }
        for dir in path.ancestors() {
            if found.insert(dir, true).is_some() {
                break;
            }
        }
    }
    found
}

pub(super) fn is_git_dir(dir: &RelPath, kind_at: impl Fn(&RelPath) -> Option<Kind>) -> bool {
    let has = |name: &[u8], kind| kind_at(&dir.join(name)).is_some_and(|found| found == kind || found == Kind::Symlink);
    has(b"HEAD", Kind::File) && (has(b"objects", Kind::Dir) && has(b"refs", Kind::Dir) || has(b"commondir", Kind::File))
}
