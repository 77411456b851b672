//! Reads a root's files at one of three times: now, before the attempt, or after its changes land.

use crate::change::{Body, Known, Opened, RelPath, RootChanges, beneath};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};

/// The size limit for a read. None of the git files that are read here is larger.
const LARGEST: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct View<'a> {
    tree: &'a Dir,
    when: When<'a>,
}

#[derive(Clone, Copy)]
enum When<'a> {
    Now,
    Before(&'a RootChanges, &'a Dir),
    Base(&'a RootChanges, &'a Dir),
    After(&'a RootChanges, &'a Dir),
}

impl<'a> View<'a> {
    pub fn now(tree: &'a Dir) -> Self {
        Self { tree, when: When::Now }
    }

    /// The files before the attempt. If a file's old contents were not saved, its current contents are used.
    pub fn before(tree: &'a Dir, changes: &'a RootChanges, contents: &'a Dir) -> Self {
        Self { tree, when: When::Before(changes, contents) }
    }

    /// As [`Self::before`], but the current contents are used only if the file has not changed since.
    pub fn base(tree: &'a Dir, changes: &'a RootChanges, contents: &'a Dir) -> Self {
        Self { tree, when: When::Base(changes, contents) }
    }

    pub fn after(tree: &'a Dir, changes: &'a RootChanges, contents: &'a Dir) -> Self {
        Self { tree, when: When::After(changes, contents) }
    }

    /// `None` unless `path` is a file that can be read.
    pub fn read(&self, path: &RelPath) -> Option<Vec<u8>> {
        self.open(path).filter(|file| file.size().is_ok_and(|size| size <= LARGEST))?.read().ok()
    }

    pub fn open(&self, path: &RelPath) -> Option<Opened> {
        let in_tree = |path: &RelPath| {
            self.tree.stat(path).ok()?.filter(|found| found.kind() == Kind::File)?;
            self.tree.file(path).ok().map(Opened::File)
        };
        match self.when {
            When::Now => in_tree(path),
            When::Before(changes, contents) => match changes.before.get(path).map(|base| &base.known) {
                Some(Known::Bytes(content)) => content.open(contents).ok(),
                None if changes.after.contains_key(path) => None,
                _ => in_tree(path),
            },
            When::Base(changes, contents) => {
                let is_unknown = changes.before.get(path).is_some_and(|base| {
                    let is_as_it_was =
                        || self.tree.stat(path).ok().flatten().is_some_and(|now| base.version.matches(&now));
                    !matches!(base.known, Known::Bytes(_)) && !is_as_it_was()
                });
                Self::before(self.tree, changes, contents).open(path).filter(|_| !is_unknown)
            }
            When::After(changes, contents) => match changes.after.get(path).map(|node| &node.body) {
                Some(Body::File { content, .. }) => content.open(contents).ok(),
                _ => in_tree(&origin(changes, path)?),
            },
        }
    }

    /// Every path beneath `dir` that may be a file, in order.
    pub fn paths_beneath(&self, dir: &RelPath) -> Vec<RelPath> {
        let mut paths: Vec<_> = walk(self.tree, dir).into_iter().map(|(path, _)| path).collect();
        if let When::After(changes, _) = self.when {
            paths.extend(beneath(&changes.after, dir).map(|(path, _)| path.clone()));
        }
        paths.sort();
        paths.dedup();
        paths
    }
}

/// Maps a path after the attempt to the same node's path in the tree. `None` if the node is new or there is none.
pub fn origin(changes: &RootChanges, path: &RelPath) -> Option<RelPath> {
    match changes.after.get(path) {
        Some(node) => node.existing().cloned(),
        None => changes.place_in_tree(path).filter(|place| !changes.before.contains_key(place)),
    }
}

/// The node at `top` and all that can be seen beneath it.
pub fn walk(tree: &Dir, top: &RelPath) -> Vec<(RelPath, Stat)> {
    let (mut waiting, mut found) = (vec![top.clone()], Vec::new());
    while let Some(path) = waiting.pop() {
        let Ok(Some(stat)) = tree.stat(&path) else { continue };
        if stat.kind() == Kind::Dir {
            waiting.extend(tree.list(&path).unwrap_or_default().iter().map(|name| path.join(name)));
        }
        found.push((path, stat));
    }
    found
}
