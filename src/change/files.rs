//! Lists a root's changes file by file, as git does. Directories are left out, and renaming one renames each file in
//! it.

use std::collections::BTreeMap;
use std::io;

use super::{Authors, Base, Body, Content, Known, Node, Opened, RelPath, RootChanges, beneath};
use crate::sys::dir::{Dir, is_absent};
use crate::sys::stat::Kind;

/// What a path holds before and after the changes, where that is a file or a symlink.
#[derive(Debug, Default)]
pub struct FileChange<'a> {
    pub before: Option<Side<'a>>,
    pub after: Option<Side<'a>>,
    /// The path in the tree of the file that `after` began as, if that is another.
    pub from: Option<RelPath>,
}

/// One state of a file or a symlink.
#[derive(Clone, Debug)]
pub struct Side<'a> {
    /// The type and the permission bits.
    pub mode: u32,
    pub source: Source<'a>,
    pub by: &'a Authors,
}

/// Where to find a file's bytes, or a symlink's target.
#[derive(Clone, Debug, PartialEq)]
pub enum Source<'a> {
    Content(&'a Content),
    Target(&'a [u8]),
    /// In the tree, as it is now.
    Tree(RelPath),
}

impl Side<'_> {
    /// `None` if the bytes were to come from the tree, and it no longer has them.
    pub fn open(&self, tree: &Dir, contents: &Dir) -> io::Result<Option<Opened>> {
        let of = |bytes: Vec<u8>| Content::inline(bytes).open(contents).map(Some);
        match &self.source {
            Source::Content(content) => content.open(contents).map(Some),
            Source::Target(target) => of(target.to_vec()),
            Source::Tree(path) => match tree.stat(path)?.map(|found| found.kind()) {
                kind if kind != Some(Kind::of(self.mode)) => Ok(None),
                Some(Kind::Symlink) => of(tree.read_link(path)?),
                _ => tree.file(path).map(|file| Some(Opened::File(file))),
            },
        }
    }
}

impl RootChanges {
    /// Every path at which a file or a symlink may differ. The two sides can still turn out to be equal.
    pub fn files<'a>(&'a self, tree: &Dir) -> io::Result<BTreeMap<RelPath, FileChange<'a>>> {
        let mut files: BTreeMap<RelPath, FileChange<'a>> = BTreeMap::new();
        for (path, base) in self.before.iter().filter(|(_, base)| is_file(base.version.kind())) {
            let before = Side { mode: base.version.mode, source: source_of(path, base), by: &base.by };
            files.entry(path.clone()).or_default().before = Some(before);
        }
        for (path, node) in &self.after {
            if let Some(after) = self.side_of(node) {
                let file = files.entry(path.clone()).or_default();
                (file.after, file.from) = (Some(after), node.from.clone().filter(|from| from != path));
            } else if let Some(from) = node.existing().filter(|from| *from != path && node.kind() == Kind::Dir) {
                for (within, mode) in self.carried_along(from, tree)? {
                    let (was, now) = (from.join(&within), path.join(&within));
                    let side = Side { mode, source: Source::Tree(was.clone()), by: &node.by };
                    files.entry(was.clone()).or_default().before = Some(side.clone());
                    let file = files.entry(now).or_default();
                    (file.after, file.from) = (Some(side), Some(was));
                }
            }
        }
        Ok(files)
    }

    /// Leaves out each new directory at or beneath `top` that has since been made in the `tree` too. In a mount, it
    /// would hide the contents of the real one.
    pub fn share_new_dirs(&mut self, top: &RelPath, tree: &Dir) {
        let is_in_place = |dir: &RelPath| self.after.get(dir).and_then(Node::existing) == Some(dir);
        let is_shared = |path: &RelPath| {
            !self.before.contains_key(path)
                && !path.ancestors().any(|dir| self.before.contains_key(&dir) && !is_in_place(&dir))
                && tree.stat(path).is_ok_and(|found| found.is_some_and(|found| found.kind() == Kind::Dir))
        };
        let made = self.after.get_key_value(top).into_iter().chain(beneath(&self.after, top));
        let made = made.filter(|(path, node)| node.body == Body::Dir && is_shared(path));
        for path in Vec::from_iter(made.map(|(path, _)| path.clone())) {
            self.after.remove(&path);
        }
    }

    fn side_of<'a>(&'a self, node: &'a Node) -> Option<Side<'a>> {
        let source = match &node.body {
            Body::File { content, .. } => Source::Content(content),
            Body::Symlink { target } => Source::Target(target),
            Body::Existing { .. } if is_file(node.kind()) => {
                let from = node.from.as_ref()?;
                source_of(from, self.before.get(from)?)
            }
            _ => return None,
        };
        Some(Side { mode: node.meta.mode, source, by: &node.by })
    }

    /// The files that move along with the tree's directory `top`, with their modes.
    fn carried_along(&self, top: &RelPath, tree: &Dir) -> io::Result<Vec<(RelPath, u32)>> {
        let (mut waiting, mut found) = (vec![RelPath::root()], Vec::new());
        while let Some(dir) = waiting.pop() {
            let names = match tree.list(&top.join(&dir)) {
                Err(error) if is_absent(&error) => continue,
                names => names?,
            };
            for within in names.iter().map(|name| dir.join(name)) {
                let path = top.join(&within);
                match tree.stat(&path)?.filter(|_| !self.before.contains_key(&path)) {
                    Some(stat) if stat.kind() == Kind::Dir => waiting.push(within),
                    Some(stat) if is_file(stat.kind()) => found.push((within, stat.mode)),
                    _ => {}
                }
            }
        }
        Ok(found)
    }
}

fn is_file(kind: Kind) -> bool {
    matches!(kind, Kind::File | Kind::Symlink)
}

fn source_of<'a>(path: &RelPath, base: &'a Base) -> Source<'a> {
    match &base.known {
        Known::Bytes(content) => Source::Content(content),
        _ => Source::Tree(path.clone()),
    }
}
