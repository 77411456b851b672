//! Ranks the files that an undo record saved by how much their loss would cost. A file in doubt is the user's.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::written;
use crate::change::{Body, Node, RelPath};
use crate::commit::journal::TreePath;
use crate::commit::records::Record;
use crate::store::Store;

/// The cheapest loss comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tier {
    /// It lay in an ignored directory.
    Ignored,
    /// Git has it, an attempt wrote it, or an undo has given it back.
    Replaceable,
    /// The only copy of a file that was the user's.
    OnlyCopy,
}

/// Answers the questions about a record that need git.
pub trait Classifier {
    /// The outermost directories of the tree that were ignored when the commit landed, among those that it changed.
    fn ignored_dirs(&self, record: &Record) -> BTreeSet<RelPath>;

    /// For each of `files`, which `record` saved from its root numbered `root`, whether git can do without it.
    fn is_in_git(&self, record: &Record, root: usize, files: &[(&RelPath, &Node)]) -> Vec<bool>;
}

/// A file or symlink that a record saved.
pub struct Saved<'a> {
    pub root: usize,
    pub path: &'a RelPath,
    pub node: &'a Node,
    pub tier: Tier,
}

impl Saved<'_> {
    pub fn tree_path(&self) -> TreePath {
        TreePath { root: self.root, path: self.path.clone() }
    }

    /// Its content file in the record.
    pub fn file(&self) -> Option<&RelPath> {
        if let Body::File { content, .. } = &self.node.body { content.files().first() } else { None }
    }
}

/// The member of `tops` that is `path` or lies above it. No member may lie above another.
pub fn top_of<'a>(tops: &'a BTreeSet<RelPath>, path: &RelPath) -> Option<&'a RelPath> {
    tops.range(..=path).next_back().filter(|top| path.is_within(top))
}

/// Drops the paths that lie beneath another.
pub fn outermost(paths: impl IntoIterator<Item = RelPath>) -> BTreeSet<RelPath> {
    let mut paths = Vec::from_iter(paths);
    paths.sort();
    paths.dedup_by(|later, earlier| later.is_within(earlier));
    paths.into_iter().collect()
}

/// The files that `record` saved. Those that it has lost, or that lie in `ignored`, have the lowest tier. The others
/// have the highest, until [`mark_replaceable`] has looked at them.
pub fn saved<'a>(record: &'a Record, ignored: &BTreeSet<RelPath>) -> Vec<Saved<'a>> {
    let mut saved = Vec::new();
    for (root, changes) in record.changes.roots.iter().enumerate() {
        let lost = record.info.losses.lost.iter().filter(|lost| lost.root == root).map(|lost| lost.path.clone());
        let lost = outermost(lost);
        // A file that had the name of an ignored directory was not in it.
        let is_ignored = |path: &RelPath| root == 0 && top_of(ignored, path).is_some_and(|dir| dir != path);
        let files =
            changes.after.iter().filter(|(_, node)| matches!(node.body, Body::File { .. } | Body::Symlink { .. }));
        saved.extend(files.map(|(path, node)| {
            let tier = if top_of(&lost, path).is_some() || is_ignored(path) { Tier::Ignored } else { Tier::OnlyCopy };
            Saved { root, path, node, tier }
        }));
    }
    saved
}

/// Lowers the tier of the files that are no only copies. The cheapest test comes first, and git is asked last.
pub fn mark_replaceable(store: &Store, record: &Record, classifier: &dyn Classifier, saved: &mut [Saved]) {
    let given_back = outermost(record.info.undone_parts.iter().flat_map(|(_, part)| part.paths.iter().cloned()));
    for file in saved.iter_mut().filter(|file| file.tier == Tier::OnlyCopy) {
        if record.info.undone || (file.root == 0 && top_of(&given_back, file.path).is_some()) {
            file.tier = Tier::Replaceable;
        }
    }
    lower(saved, 0, |files| written::find(store, record, files).unwrap_or_default());
    for root in 0..record.changes.roots.len() {
        lower(saved, root, |files| classifier.is_in_git(record, root, files));
    }
}

fn lower(saved: &mut [Saved], root: usize, is_replaceable: impl FnOnce(&[(&RelPath, &Node)]) -> Vec<bool>) {
    let open: Vec<_> = saved.iter_mut().filter(|file| file.root == root && file.tier == Tier::OnlyCopy).collect();
    if !open.is_empty() {
        let answers = is_replaceable(&Vec::from_iter(open.iter().map(|file| (file.path, file.node))));
        open.into_iter().zip(answers).filter(|(_, yes)| *yes).for_each(|(file, _)| file.tier = Tier::Replaceable);
    }
}
