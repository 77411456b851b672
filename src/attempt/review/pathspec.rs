//! The paths that a user gives after `--`. Each is a literal path if one matches, and otherwise a glob.
//!
//! As in git, a glob is relative to the starting directory, and its `*` matches slashes too. It never matches git's own
//! files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gix_ignore::glob::wildmatch::Mode;

use crate::attempt::tree::Tree;
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::commit::{outermost, top_of};
use crate::error::{Error, Result};
use crate::git::GitDirs;
use crate::sys::dir::Dir;

pub struct Pathspec {
    /// For each root, the paths at and beneath which it selects. `None` selects everything.
    tops: Option<Vec<BTreeSet<RelPath>>>,
    /// The paths that match no change, each as it is shown and as it lies in its root.
    unmatched: Vec<(String, RelPath)>,
    /// Those that lie within a git directory.
    in_git: Vec<RelPath>,
}

impl Pathspec {
    /// No path, or the tree's own, selects everything.
    pub fn of_changes(tree: &Tree, changes: &ChangeSet, paths: &[PathBuf]) -> Result<Self> {
        Self::among(tree, &Vec::from_iter(&changes.roots), paths, |_| Vec::new())
    }

    /// As [`Self::of_changes`], but it can also match the paths that `more` gives for a root. The tree's comes first.
    pub fn among(
        tree: &Tree,
        roots: &[&RootChanges],
        paths: &[PathBuf],
        more: impl Fn(&RootChanges) -> Vec<RelPath>,
    ) -> Result<Self> {
        let mut pathspec = Self { tops: None, unmatched: Vec::new(), in_git: Vec::new() };
        let places = Vec::from_iter(roots.iter().map(|changes| changes.root.path()));
        let located = paths.iter().map(|path| tree.locate_in(&places, path)).collect::<Result<Vec<_>>>()?;
        if located.is_empty() || located.contains(&(0, RelPath::root())) {
            return Ok(pathspec);
        }
        let mut tops = vec![BTreeSet::new(); roots.len()];
        for (number, changes) in roots.iter().enumerate().filter(|(it, _)| located.iter().any(|(root, _)| root == it)) {
            let keys = changes.before.keys().chain(changes.after.keys()).chain(changes.rules.damaged.keys());
            let changed = BTreeSet::from_iter(keys.cloned().chain(more(changes)));
            let gits = Dir::open(changes.root.path()).map(|dir| GitDirs::find(changes, &dir)).unwrap_or_default();
            let mut found = Vec::new();
            for (given, (_, path)) in paths.iter().zip(&located).filter(|(_, (root, _))| *root == number) {
                let count = found.len();
                if changed.range(path..).next().is_some_and(|first| first.is_within(path)) {
                    found.push(path.clone());
                    let is_inside = gits.contains(path) && path.parent().is_some_and(|dir| gits.contains(&dir));
                    pathspec.in_git.extend(is_inside.then(|| path.clone()));
                } else if let Some(glob) = Glob::new(path, RelPath::within(places[number], &tree.start)) {
                    found.extend(changed.iter().filter(|it| !gits.contains(it) && glob.matches(it)).cloned());
                }
                pathspec.unmatched.extend((found.len() == count).then(|| (shown(number, path, given), path.clone())));
            }
            tops[number] = outermost(found);
        }
        Ok(Self { tops: Some(tops), ..pathspec })
    }

    /// Fails, with this `hint`, if a path matches nothing. Also fails for a part of a git directory.
    pub fn check(&self, hint: &str) -> Result<()> {
        if let Some((path, _)) = self.unmatched.first() {
            return Err(Error::failed(format!("the attempt has no change at {path}")).with_hint(hint));
        }
        // A ref or an index without its objects would leave the repository corrupt.
        self.in_git.first().map_or(Ok(()), |inside| {
            Err(Error::usage(format!("{inside} is part of a git directory, whose changes land together"))
                .with_hint("name the git directory itself"))
        })
    }

    pub fn is_everything(&self) -> bool {
        self.tops.is_none()
    }

    /// Whether a path was given that selects something in the root `number`.
    pub fn is_in(&self, number: usize) -> bool {
        self.tops.iter().filter_map(|tops| tops.get(number)).any(|tops| !tops.is_empty())
    }

    pub fn selects(&self, number: usize, path: &RelPath) -> bool {
        self.tops.as_ref().is_none_or(|tops| tops.get(number).is_some_and(|tops| top_of(tops, path).is_some()))
    }

    /// Whether `path` itself was given.
    pub fn names(&self, number: usize, path: &RelPath) -> bool {
        self.tops.iter().filter_map(|tops| tops.get(number)).any(|tops| tops.contains(path))
    }

    /// What it selects in its first root, unless that is everything, and then the paths that match nothing.
    pub fn in_tree(&self) -> impl Iterator<Item = &RelPath> {
        self.tops.iter().filter_map(|tops| tops.first()).flatten().chain(self.unmatched.iter().map(|(_, path)| path))
    }
}

fn shown(root: usize, path: &RelPath, given: &Path) -> String {
    if root == 0 { path.to_string() } else { given.display().to_string() }
}

pub fn is_glob(text: &[u8]) -> bool {
    text.iter().any(|byte| b"*?[".contains(byte))
}

struct Glob<'a> {
    /// The part of the starting directory that the pattern goes through. Its names are literal.
    dir: RelPath,
    pattern: &'a [u8],
}

impl<'a> Glob<'a> {
    fn new(path: &'a RelPath, start: Option<RelPath>) -> Option<Self> {
        let mut above = start.into_iter().flat_map(|start| start.ancestors().chain([start]));
        let shared = above.by_ref().filter(|dir| path.is_within(dir)).max_by_key(|dir| dir.len());
        let dir = shared.unwrap_or_else(RelPath::root);
        let pattern = path.strip(&dir).filter(|pattern| is_glob(pattern))?;
        Some(Self { dir, pattern })
    }

    /// Whether it matches `path`, or a directory above it.
    fn matches(&self, path: &RelPath) -> bool {
        let Some(rest) = path.strip(&self.dir).filter(|rest| !rest.is_empty()) else { return false };
        let ends = rest.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(end, _)| end);
        // In the second mode, `a/**/b` also matches `a/b`.
        let is_match = |text: &[u8]| {
            let matches = |mode| gix_ignore::glob::wildmatch(self.pattern.into(), text.into(), mode);
            matches(Mode::empty()) || matches(Mode::NO_MATCH_SLASH_LITERAL)
        };
        ends.chain([rest.len()]).any(|end| is_match(&rest[..end]))
    }
}
