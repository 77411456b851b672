//! Finds the git directories that a root's changes touch, with their paths before and after. A removed git directory is
//! not listed, because its removal lands unfiltered.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::refs::Checkout;
use super::resolve::resolve;
use super::role::fold_case;
use super::view::{View, origin};
use crate::change::{Body, RelPath, RootChanges, above};
use crate::git::dirs::{candidates, is_git_dir};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

pub struct GitDir {
    /// Its path once the changes have landed.
    pub at: RelPath,
    /// Its path before the attempt. For a new git directory, the path of whatever it replaces.
    pub was: RelPath,
    /// Whether it is a git directory both before and after. If not, only its hooks and config are filtered.
    pub persists: bool,
}

impl GitDir {
    pub fn stays(&self) -> bool {
        self.persists && self.at == self.was
    }

    /// Locates its own and its common directory, by reading `commondir` from `view`.
    pub fn checkout(&self, root: &Path, view: &View) -> Checkout {
        let common = view.read(&self.at.join(b"commondir")).and_then(|text| resolve(root, &self.at, &text));
        Checkout { common: common.unwrap_or_else(|| self.at.clone()), own: self.at.clone() }
    }
}

/// Whether git might ever read hooks and config from `dir`. `git init` adopts those in an existing `.git`, and git does
/// not check the file types of `objects` and `refs`.
fn may_serve_git(dir: &RelPath, kind_at: impl Fn(&RelPath) -> Option<Kind>, respelled: &BTreeSet<RelPath>) -> bool {
    let has = |name: &str| {
        let path = dir.join(name.as_bytes());
        respelled.contains(&path) || kind_at(&path).is_some()
    };
    (*fold_case(dir.name()) == *b".git" && kind_at(dir) == Some(Kind::Dir))
        || (has("HEAD") && (has("objects") && has("refs") || has("commondir")))
}

/// The changed paths named `HEAD`, `objects`, `refs` or `commondir` in any letter case, in their usual spelling.
fn respelled(changes: &RootChanges) -> BTreeSet<RelPath> {
    let usual = |path: &RelPath| {
        let given = fold_case(path.name());
        let name = ["HEAD", "objects", "refs", "commondir"]
            .into_iter()
            .map(str::as_bytes)
            .find(|name| name.eq_ignore_ascii_case(&given))?;
        Some(path.parent()?.join(name))
    };
    changes.after.keys().filter_map(usual).collect()
}

/// Returns the git directories that `changes` touch, outer ones first.
pub fn discover(changes: &RootChanges, tree: &Dir, contents: &Dir) -> Vec<GitDir> {
    let before = |path: &RelPath| Some(tree.stat(path).ok()??.kind());
    let after = |path: &RelPath| match changes.after.get(path) {
        Some(node) => Some(node.kind()),
        None => before(&origin(changes, path)?),
    };
    let survivors: BTreeMap<_, _> =
        changes.after.iter().filter_map(|(to, node)| Some((node.existing()?, to))).collect();
    let destination = |path: &RelPath| {
        let mut upwards = std::iter::once(path.clone()).chain(path.ancestors());
        let Some(dir) = upwards.find(|dir| changes.before.contains_key(dir)) else { return Some(path.clone()) };
        Some(survivors.get(&dir)?.join(path.strip(&dir)?))
    };
    let made = |at: &RelPath| {
        let moved = above(&changes.after, at).find_map(|(dir, node)| Some(node.existing()?.join(at.strip(dir)?)));
        GitDir { at: at.clone(), was: moved.unwrap_or_else(|| at.clone()), persists: false }
    };

    let (mut found, respelled) = (BTreeMap::new(), respelled(changes));
    for (path, _) in candidates(changes).into_iter().filter(|(_, is_dir)| *is_dir) {
        let is_new = changes.after.get(&path).is_some_and(|node| node.body == Body::Dir);
        if let Some(at) = destination(&path).filter(|at| !(is_new && *at == path) && is_git_dir(&path, before)) {
            found.insert(at.clone(), GitDir { persists: is_git_dir(&at, after), at, was: path.clone() });
        }
        if !found.contains_key(&path) && may_serve_git(&path, after, &respelled) {
            let was = origin(changes, &path).filter(|was| is_git_dir(was, before) && is_git_dir(&path, after));
            let git_dir = was.map_or_else(|| made(&path), |was| GitDir { at: path.clone(), was, persists: true });
            found.insert(path, git_dir);
        }
    }
    // Git takes hooks and config from a common directory even if that has no `HEAD`.
    let view = View::after(tree, changes, contents);
    let fresh = found.values().filter(|git_dir| !git_dir.persists);
    for common in fresh.map(|git_dir| git_dir.checkout(changes.root.path(), &view).common).collect::<Vec<_>>() {
        found.entry(common).or_insert_with_key(made);
    }
    found.into_values().collect()
}
