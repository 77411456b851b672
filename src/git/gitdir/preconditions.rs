//! Preconditions for landing changes to git's files: `HEAD`, its branch, the index's entries and the other refs must
//! not have changed outside.
//!
//! Each is stored as a fingerprint of its parsed value, so rewriting a file with the same value is no conflict.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::context::{GitFiles, locate};
use super::discover::discover;
use super::edit::{changed_beneath, is_changed, lock, mark_conflict, rebase};
use super::refs::updates::{GitDirChanges, Updates};
use super::refs::{Checkout, Head};
use super::view::{View, walk};
use crate::change::{ChangeSet, Known, Opened, RelPath, RootChanges, Version, digest};
use crate::git::index::entries_digest;
use crate::git::layout::Repository;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Time};

/// What must still hold for some changes to land. It is stored as JSON, to which fields can be added.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preconditions {
    #[serde(rename = "marks")]
    conditions: Vec<Condition>,
    /// The roots that could not be opened when a run ended, each with the start time of the first such run.
    missed: BTreeMap<usize, Time>,
    /// Ref updates by value. A git directory that has these needs no condition on `packed-refs` or on all loose refs.
    updates: Vec<Updates>,
}

/// The value that one part of a repository's state must still have.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Condition {
    root: usize,
    checkout: Checkout,
    #[serde(rename = "watch")]
    state: State,
    /// The expected fingerprint. `None` if the state had already changed when it was recorded, which always conflicts.
    #[serde(rename = "print")]
    fingerprint: Option<String>,
}

/// A part of a repository's state that a condition can be about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Branch,
    Commit,
    Index,
    PackedRefs,
    LooseRefs,
}

impl State {
    fn fingerprint(self, checkout: &Checkout, view: &View) -> String {
        match self {
            Self::Branch | Self::Commit => self.fingerprint_of_head(checkout.head(view)),
            Self::Index => fingerprint_of_index(view.read(&checkout.index()), checkout, view),
            Self::PackedRefs => format!("{:x}", digest(&view.read(&checkout.packed_refs()).unwrap_or_default())),
            Self::LooseRefs => {
                let paths = view.paths_beneath(&checkout.common.join(b"refs"));
                let refs =
                    paths.iter().filter_map(|path| Some(digest(&[&path[..], b"\0", &view.read(path)?].concat())));
                format!("{:x}", refs.fold(0, u128::wrapping_add))
            }
        }
    }

    fn fingerprint_of_head(self, Head { branch, commit }: Head) -> String {
        if self == Self::Branch { branch.map(|name| name.escape_ascii().to_string()) } else { commit }
            .unwrap_or_default()
    }

    /// The paths that it is read from. The first is named in a conflict.
    fn paths(self, checkout: &Checkout, tree: &Dir) -> Vec<RelPath> {
        match self {
            Self::Branch => vec![checkout.head_file(&View::now(tree))],
            Self::Commit => checkout.branch_files(&View::now(tree)),
            Self::Index => vec![checkout.index()],
            Self::PackedRefs => vec![checkout.packed_refs()],
            Self::LooseRefs => walk(tree, &checkout.common.join(b"refs")).into_iter().map(|(path, _)| path).collect(),
        }
    }

    /// Its fingerprint at `time`, if none of its files is newer.
    fn fingerprint_since(self, time: Time, checkout: &Checkout, tree: &Dir) -> Option<String> {
        let fingerprint = self.fingerprint(checkout, &View::now(tree));
        let is_newer = |path: &RelPath| tree.stat(path).ok().flatten().is_some_and(|found| found.ctime > time);
        (!self.paths(checkout, tree).iter().any(is_newer)).then_some(fingerprint)
    }

    /// The states that must not change for `changes` to the refs to land, if refs cannot be compared by value.
    fn for_refs(changes: &RootChanges, checkout: &Checkout) -> impl Iterator<Item = Self> {
        let is_shared = checkout.own == checkout.common;
        let loose = changed_beneath(changes, &checkout.common.join(b"refs")).any(|path| !path.ends_with(b".lock"));
        let packed = is_changed(changes, &checkout.packed_refs());
        let states = [(loose && !packed).then_some(Self::PackedRefs), packed.then_some(Self::LooseRefs)];
        states.into_iter().flatten().filter(move |_| is_shared)
    }
}

const CHECKED_OUT: [State; 3] = [State::Branch, State::Commit, State::Index];

/// Fingerprints an index by its entries. A missing index counts as empty, and an invalid one is hashed as bytes.
fn fingerprint_of_index(bytes: Option<Vec<u8>>, checkout: &Checkout, view: &View) -> String {
    let shared = |name: &str| view.read(&checkout.own.join(name.as_bytes()));
    format!("{:x}", bytes.map_or(0, |bytes| entries_digest(&bytes, shared).unwrap_or_else(|_| digest(&bytes))))
}

impl GitFiles<'_> {
    /// Records the preconditions of `changes` in `notes`, keeping the values from earlier runs. Also drops the change
    /// to any index that was only refreshed.
    pub fn observe(&self, changes: &mut ChangeSet, notes: &mut Preconditions, baseline: &Baseline) {
        let (start, index) = (&baseline.start, baseline.index.as_ref().map(|index| &index.file));
        let (earlier, ours) = (std::mem::take(&mut notes.conditions), self.checkout(changes));
        let earlier_updates = std::mem::take(&mut notes.updates);
        for (root, given) in changes.roots.iter_mut().enumerate() {
            let Ok(tree) = Dir::open(given.root.path()) else {
                notes.conditions.extend(earlier.iter().filter(|condition| condition.root == root).cloned());
                notes.updates.extend(earlier_updates.iter().filter(|updates| updates.root == root).cloned());
                notes.missed.entry(root).or_insert(start.time);
                continue;
            };
            let missed = notes.missed.remove(&root);
            let ours = ours.as_ref().filter(|(number, _)| *number == root).map(|(_, checkout)| checkout);
            for checkout in self.checkouts(given, &tree, ours) {
                let (now, is_ours) = (View::now(&tree), ours == Some(&checkout));
                let saved = given.before.get(&checkout.index()).and_then(|base| match &base.known {
                    Known::Bytes(content) => Some(content.clone()),
                    _ => None,
                });
                let noted = earlier_updates.iter().find(|noted| (noted.root, &noted.git_dir) == (root, &checkout.own));
                let input = GitDirChanges {
                    root,
                    git_dir: &checkout.own,
                    changes: given,
                    tree: &tree,
                    contents: self.contents,
                };
                // An earlier run may have recorded only a fingerprint of `packed-refs`. If the file has changed since,
                // the old values are lost.
                let is_stale = earlier.iter().any(|condition| {
                    (condition.root, &condition.checkout, condition.state) == (root, &checkout, State::PackedRefs)
                        && condition.fingerprint != Some(condition.state.fingerprint(&checkout, &now))
                });
                let since = if is_stale { Time::default() } else { missed.unwrap_or(start.time) };
                let updates = Updates::observe(input, noted, since);
                let by_value = updates.is_some();
                notes.updates.extend(updates);
                let old_commit = || {
                    let branch = checkout.head(&View::before(&tree, given, self.contents)).branch?;
                    let updates =
                        notes.updates.iter().find(|noted| (noted.root, &noted.git_dir) == (root, &checkout.common));
                    String::from_utf8(updates?.old_value(&branch)?.to_vec()).ok()
                };
                let first_seen = |state: State| match (state, &saved) {
                    (State::Index, Some(saved)) => {
                        Some(fingerprint_of_index(Some(saved.open(self.contents).ok()?.read().ok()?), &checkout, &now))
                    }
                    _ if missed.is_some() => state.fingerprint_since(missed?, &checkout, &tree),
                    (State::Index, None) if is_ours => {
                        let bytes = index.map(|file| Opened::File(file.try_clone()?).read()).transpose().ok()?;
                        Some(fingerprint_of_index(bytes, &checkout, &now))
                    }
                    (State::Branch | State::Commit, _) if is_ours => {
                        Some(state.fingerprint_of_head(start.head.clone()))
                    }
                    (State::Commit, _) => state.fingerprint_since(start.time, &checkout, &tree).or_else(old_commit),
                    _ => state.fingerprint_since(start.time, &checkout, &tree),
                };
                let condition = |state: State| {
                    let noted = earlier.iter().find(|condition| {
                        (condition.root, &condition.checkout, condition.state) == (root, &checkout, state)
                    });
                    noted.cloned().unwrap_or_else(|| Condition {
                        root,
                        checkout: checkout.clone(),
                        state,
                        fingerprint: first_seen(state),
                    })
                };
                notes.conditions.extend(State::for_refs(given, &checkout).filter(|_| !by_value).map(condition));

                let views = [View::before(&tree, given, self.contents), View::after(&tree, given, self.contents)];
                let (moves_head, path) = (checkout.moves_head(given, &views), checkout.index());
                if !moves_head && !is_changed(given, &path) {
                    continue;
                }
                let base = condition(State::Index);
                let is_refresh = is_rewritten(given, &path) && {
                    let fingerprint = State::Index.fingerprint(&checkout, &views[1]);
                    base.fingerprint.as_ref() == Some(&fingerprint)
                        || (!moves_head && fingerprint == State::Index.fingerprint(&checkout, &now))
                };
                if moves_head || !is_refresh {
                    notes.conditions.extend([condition(State::Branch), condition(State::Commit), base]);
                }
                if is_refresh {
                    given.before.remove(&path);
                    given.after.remove(&path);
                }
            }
        }
    }

    /// Drops the preconditions on `HEAD`, its branch and the index of the tree's repository, so that they are recorded
    /// again.
    pub fn forget_head(&self, changes: &ChangeSet, notes: &mut Preconditions) {
        let Some((root, checkout)) = self.checkout(changes) else { return };
        notes.conditions.retain(|condition| {
            (condition.root, &condition.checkout) != (root, &checkout) || !CHECKED_OUT.contains(&condition.state)
        });
        let tree = Dir::open(changes.roots[root].root.path()).ok();
        let branch = tree.and_then(|tree| checkout.head(&View::now(&tree)).branch);
        for updates in notes.updates.iter_mut().filter(|updates| updates.root == root) {
            if [&checkout.own, &checkout.common].contains(&&updates.git_dir) {
                updates.forget(branch.as_deref().unwrap_or(b"HEAD"));
            }
        }
    }

    /// Returns the preconditions for undoing `changes`, which are about to land.
    pub fn notes_for_undo(&self, changes: &ChangeSet) -> Preconditions {
        let mut checked_out: BTreeSet<_> = self.checkout(changes).into_iter().collect();
        checked_out.extend(nested_repositories(changes).iter().filter_map(|repository| locate(changes, repository)));
        let (mut conditions, mut updates) = (Vec::new(), Vec::new());
        for (root, given) in changes.roots.iter().enumerate() {
            let Ok(tree) = Dir::open(given.root.path()) else { continue };
            let views = [View::before(&tree, given, self.contents), View::after(&tree, given, self.contents)];
            let here =
                || checked_out.iter().filter(|(number, _)| *number == root).map(|(_, checkout)| checkout.clone());
            let touched = discover(given, &tree, self.contents);
            for git_dir in touched.iter().filter(|git_dir| git_dir.stays()).map(|git_dir| &git_dir.at) {
                updates.extend(Updates::for_undo(GitDirChanges {
                    root,
                    git_dir,
                    changes: given,
                    tree: &tree,
                    contents: self.contents,
                }));
            }
            let touched = touched.iter().map(|git_dir| git_dir.checkout(given.root.path(), &views[1]));
            for checkout in touched.chain(here()).collect::<BTreeSet<_>>() {
                let by_value = updates.iter().any(|noted| (noted.root, &noted.git_dir) == (root, &checkout.own));
                let mut states: Vec<_> = State::for_refs(given, &checkout).filter(|_| !by_value).collect();
                if checkout.moves_head(given, &views) || is_changed(given, &checkout.index()) {
                    states.extend(CHECKED_OUT);
                } else if here().any(|other| other == checkout) {
                    states.push(State::Commit);
                }
                for state in states {
                    let fingerprint = Some(state.fingerprint(&checkout, &views[1]));
                    conditions.push(Condition { root, checkout: checkout.clone(), state, fingerprint });
                }
            }
        }
        Preconditions { conditions, updates, ..Preconditions::default() }
    }

    /// The checkouts whose git directories are changed but not moved. `ours` is included if only its common directory
    /// changed.
    fn checkouts(&self, changes: &RootChanges, tree: &Dir, ours: Option<&Checkout>) -> BTreeSet<Checkout> {
        let existing = discover(changes, tree, self.contents).into_iter().filter(|git_dir| git_dir.stays());
        let mut found: BTreeSet<_> =
            existing.map(|git_dir| git_dir.checkout(changes.root.path(), &View::now(tree))).collect();
        let ours = ours.filter(|ours| !changes.before.contains_key(&ours.own));
        found.extend(ours.filter(|ours| found.iter().any(|other| other.own == ours.common)).cloned());
        found
    }
}

/// Whether a file is put at `path`, and nothing else depends on that.
fn is_rewritten(changes: &RootChanges, path: &RelPath) -> bool {
    changes.after.get(path).is_some_and(|node| node.kind() == Kind::File && node.existing().is_none())
        && changes.before.get(path).is_none_or(|base| base.version.kind() == Kind::File)
        && !changes.after.values().any(|node| node.existing() == Some(path))
}

/// The submodules and nested repositories whose work trees hold a change.
fn nested_repositories(changes: &ChangeSet) -> Vec<Repository> {
    let Some(tree) = changes.roots.first() else { return Vec::new() };
    let is_in_tree = |path: &&RelPath| {
        path.parent().is_some_and(|dir| !tree.after.contains_key(&dir) && !tree.before.contains_key(&dir))
    };
    let mut dirs = BTreeSet::new();
    let mut paths: Vec<_> = tree.before.keys().chain(tree.after.keys()).collect();
    paths.dedup_by(|one, other| one.is_beside(other));
    for path in paths.into_iter().filter(is_in_tree) {
        for dir in path.ancestors() {
            if !dirs.insert(dir) {
                break;
            }
        }
    }
    dirs.iter().filter_map(|dir| Repository::at(&tree.root.join(dir))).collect()
}

impl Preconditions {
    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty() && self.updates.is_empty()
    }

    /// Keeps only what concerns the git directories for which `keep` holds. It is given each with its root's number.
    pub fn retain(&mut self, keep: impl Fn(usize, &RelPath) -> bool) {
        self.conditions.retain(|condition| keep(condition.root, &condition.checkout.common));
        self.updates.retain(|updates| keep(updates.root, &updates.git_dir));
    }

    pub(super) fn updates(&self, root: usize) -> impl Iterator<Item = &Updates> {
        self.updates.iter().filter(move |updates| updates.root == root)
    }

    /// Makes `changes` conflict if a precondition fails now. Adds guards for any that fail before git's locks are
    /// taken.
    pub fn enforce(&self, changes: &mut ChangeSet) {
        for Condition { root, checkout, state, fingerprint } in &self.conditions {
            let Some(changes) = changes.roots.get_mut(*root) else { continue };
            let Ok(tree) = Dir::open(changes.root.path()) else { continue };
            // Stat the files before reading them, so that a concurrent edit causes a conflict.
            let paths = state.paths(checkout, &tree);
            let found: Vec<_> = paths.iter().map(|path| (path, tree.stat(path).ok().flatten())).collect();
            if fingerprint.as_ref() != Some(&state.fingerprint(checkout, &View::now(&tree))) {
                mark_conflict(changes, paths.first().unwrap_or(&checkout.common));
                continue;
            }
            for (path, found) in found {
                changes.rules.guards.entry(path.clone()).or_insert(found.as_ref().map(Version::from));
                if *state != State::LooseRefs {
                    lock(changes, path);
                }
                let is_replaced = *state == State::Index && is_changed(changes, path);
                if let Some(found) = found.filter(|found| is_replaced && found.kind() == Kind::File) {
                    rebase(changes, path, &found);
                }
            }
        }
        for changes in &mut changes.roots {
            changes.rules.locks.sort();
            changes.rules.locks.dedup();
        }
    }
}
