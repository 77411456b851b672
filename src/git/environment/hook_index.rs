//! Lets steps that run in a commit hook use the hook's temporary index. `git commit -a` and `git commit PATH` pass such
//! an index in `GIT_INDEX_FILE`.
//!
//! The variable cannot be passed to steps: a test that runs `git init` elsewhere would stage its files in that index.
//! Instead, the mount shows the temporary index at the usual index path. The change set records what steps staged under
//! the temporary file's real path. It marks that change by listing git's lock for the path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::change::{Altered, Base, Body, ChangeSet, Known, Meta, Node, RelPath, RootChanges};
use crate::git::index::entries_digest;
use crate::git::layout::{Layout, common_dir};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};

/// A temporary index in one of the roots.
#[derive(Serialize, Deserialize)]
pub struct HookIndex {
    root: usize,
    path: RelPath,
    /// The usual index path, at which the mount shows it.
    index: RelPath,
    /// The attempt's earlier changes at the paths that `show` overrode. `None` if `show` overrode nothing.
    set_aside: Option<RootChanges>,
}

impl HookIndex {
    /// Finds the index named by `GIT_INDEX_FILE`, if it is in a git directory that `changes` do not move or remove.
    pub fn find(layout: &Layout, changes: &ChangeSet) -> Option<Self> {
        let file = named_index(layout)?;
        common_dir(file.parent()?)?;
        let mut roots = changes.roots.iter().enumerate();
        let (root, changes, path) =
            roots.find_map(|(root, changes)| Some((root, changes, RelPath::within(changes.root.path(), &file)?)))?;
        let index = path.parent()?.join(b"index");
        (path != index && is_dir_in_place(changes, &path)).then_some(Self { root, path, index, set_aside: None })
    }

    /// A warning, if the environment names an index that is in no git directory, which steps therefore cannot see.
    pub fn warning(layout: &Layout) -> Option<String> {
        let file = named_index(layout).filter(|file| file.parent().and_then(common_dir).is_none())?;
        let file = file.display();
        Some(format!(
            "steps saw the usual index, not {file}, which GIT_INDEX_FILE names; --keep-git-env passes that on"
        ))
    }

    /// Edits a layer's initial changes so that the mount shows this file as the index, with no `index.lock`.
    pub fn show(&mut self, changes: &mut RootChanges, tree: &Dir) {
        let stat = |path: &RelPath| tree.stat(path).ok().flatten().filter(|found| found.kind() == Kind::File);
        let Some(found) = stat(&self.path) else { return };
        let mut set_aside = RootChanges::default();
        for path in self.covered() {
            set_aside.before.extend(changes.before.get(&path).map(|base| (path.clone(), base.clone())));
            set_aside.after.extend(changes.after.remove_entry(&path));
            if let Some(found) = stat(&path) {
                changes.before.entry(path).or_insert_with(|| base(&found));
            }
        }
        let staged_earlier = changes.after.remove(&self.path);
        let as_it_is = (!changes.before.contains_key(&self.path)).then(|| Node {
            body: Body::Existing { altered: Altered::default() },
            meta: Meta::new(&found, BTreeMap::new()),
            from: Some(self.path.clone()),
            link: None,
            by: Default::default(),
        });
        changes.before.entry(self.path.clone()).or_insert_with(|| base(&found));
        changes.after.extend(staged_earlier.or(as_it_is).map(|node| (self.index.clone(), node)));
        self.set_aside = Some(set_aside);
    }

    /// Whether it lies in the root with this number.
    pub fn is_in(&self, root: usize) -> bool {
        self.root == root
    }

    /// Reverses `show`: moves what steps staged back to the temporary index's real path.
    pub fn restate(&self, changes: &mut ChangeSet, contents: &Dir) {
        let changes = changes.roots.get_mut(self.root).filter(|changes| is_dir_in_place(changes, &self.path));
        let Some(changes) = changes else { return };
        if let Some(set_aside) = &self.set_aside {
            let staged = changes.after.remove(&self.index);
            for path in self.covered() {
                changes.before.remove(&path);
                changes.after.remove(&path);
            }
            changes.after.remove(&self.path);
            changes.before.extend(set_aside.before.clone());
            changes.after.extend(set_aside.after.clone());
            let from = |node: &Node| node.existing().cloned();
            changes.after.extend(staged.map(|node| (self.path.clone(), Node { from: from(&node), ..node })));
        }
        if self.has_the_same_entries(changes, contents) {
            changes.before.remove(&self.path);
            changes.after.remove(&self.path);
        } else if changes.before.contains_key(&self.path) {
            changes.rules.locks.extend(lock_on(&self.path));
        }
    }

    /// The other paths that `show` overrides: the usual index and its lock, which `git commit PATH` also holds.
    fn covered(&self) -> impl Iterator<Item = RelPath> {
        [Some(self.index.clone()), lock_on(&self.index)].into_iter().flatten().filter(|path| *path != self.path)
    }

    /// Whether steps only refreshed the cached file status, as `git diff` does.
    fn has_the_same_entries(&self, changes: &RootChanges, contents: &Dir) -> bool {
        let new = match changes.after.get(&self.path) {
            Some(Node { body: Body::File { content, .. }, .. }) => content,
            node => return node.and_then(Node::existing) == Some(&self.path),
        };
        let Some(Base { known: Known::Bytes(old), .. }) = changes.before.get(&self.path) else { return false };
        let shared = |name: &str| std::fs::read(changes.root.join(&self.path).with_file_name(name)).ok();
        let [old, new] = [old, new].map(|side| entries_digest(&side.open(contents).ok()?.read().ok()?, shared).ok());
        old.is_some() && old == new
    }
}

/// Whether the change at `path` is one to a temporary index, rather than a lock that a killed git left behind.
pub fn is_staged_for_hook(changes: &RootChanges, path: &RelPath) -> bool {
    lock_on(path).is_some_and(|lock| changes.rules.locks.contains(&lock))
}

/// After `part` is split from `whole`, marks the temporary indexes in `part` as they were marked in `whole`.
pub fn carry_marks(whole: &RootChanges, part: &mut RootChanges) {
    let staged = part.before.keys().filter(|path| is_staged_for_hook(whole, path));
    part.rules.locks.extend(staged.filter_map(lock_on));
}

/// Redirects what a kept attempt staged in a hook to the real index, once that `git commit` has ended.
///
/// The change lands if the real index has the entries that the temporary one had. Otherwise it is a conflict.
pub fn retarget_after_hook(changes: &mut ChangeSet) {
    for changes in &mut changes.roots {
        for path in of_ended_hooks(changes) {
            let Some(index) = path.parent().map(|dir| dir.join(b"index")) else { continue };
            if let (Some(base), Some(node)) = take(changes, &path) {
                changes.before.insert(index.clone(), base);
                changes.after.insert(index, Node { from: None, ..node });
            }
        }
    }
}

/// Removes from an undo the temporary indexes that no longer exist. Restoring one would leave a stale lock.
pub fn leave_out_ended_hooks(changes: &mut ChangeSet) {
    for changes in &mut changes.roots {
        for path in of_ended_hooks(changes) {
            take(changes, &path);
        }
    }
}

/// The changed temporary indexes that no longer exist.
fn of_ended_hooks(changes: &RootChanges) -> Vec<RelPath> {
    let locked = changes.rules.locks.iter().filter_map(|lock| RelPath::new(lock.strip_suffix(b".lock")?));
    let is_rewritten = |path: &RelPath| changes.after.get(path).is_some_and(|node| node.kind() == Kind::File);
    let temporary = locked.filter(|path| path.ends_with(b".lock") && is_rewritten(path));
    temporary.filter(|path| !changes.root.join(path).exists()).collect()
}

fn take(changes: &mut RootChanges, path: &RelPath) -> (Option<Base>, Option<Node>) {
    let lock = lock_on(path);
    changes.rules.locks.retain(|other| Some(other) != lock.as_ref());
    changes.rules.treatments.remove(path);
    (changes.before.remove(path), changes.after.remove(path))
}

/// The file that `GIT_INDEX_FILE` names. Git resolves a relative path from the top of the work tree.
fn named_index(layout: &Layout) -> Option<PathBuf> {
    let named = std::env::var_os("GIT_INDEX_FILE")?;
    let top: &Path = layout.started_in.as_ref().map_or(&layout.tree, |repository| &repository.work_tree);
    top.join(named).canonicalize().ok().filter(|file| file.is_file())
}

/// Whether no ancestor of `path` was created, moved or removed.
fn is_dir_in_place(changes: &RootChanges, path: &RelPath) -> bool {
    path.ancestors().all(|dir| match changes.after.get(&dir) {
        Some(node) => node.existing() == Some(&dir),
        None => !changes.before.contains_key(&dir),
    })
}

fn lock_on(path: &RelPath) -> Option<RelPath> {
    RelPath::new([path, &b".lock"[..]].concat())
}

fn base(found: &Stat) -> Base {
    Base { version: found.into(), known: Known::Nothing, since: Time::now(), by: Default::default() }
}
