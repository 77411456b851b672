//! One root's changes, resolved against the tree as it is now. The invariants of a change set still hold.
//!
//! A "path in the tree" is a path before the commit, and a "final path" is one after it. They differ only beneath a
//! renamed directory.

pub mod directory_moves;
pub mod movable;
pub mod path_map;
pub mod reused_directories;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use rustix::io::Errno;

use self::path_map::PathMap;
use crate::change::{Meta, Node, Phase, Policy, RelPath, RootChanges, beneath};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};
use crate::sys::xattr::{self, Xattrs};

/// Identifies a set of directories between which renames work: the mount, and the quota project and encryption policy.
pub type RenameDomain = (u64, u64);

pub struct ResolvedRoot<'a> {
    /// The unresolved changes, which supply the root and the rules.
    pub given: &'a RootChanges,
    pub dir: Arc<Dir>,
    pub before: PathMap<Stat>,
    pub after: PathMap<Node>,
    /// The final path of each node of `before` that is not removed.
    pub survivors: BTreeMap<RelPath, RelPath>,
    /// Files of `after` whose stored content is a path in the root, instead of a content file.
    pub copies: HashSet<RelPath>,
    /// The tree's directories that hold a changed path, by their paths in the tree.
    pub parents: HashMap<RelPath, Stat>,
    /// Directories that are in neither map, and are removed once the commit has landed and left them empty.
    pub emptied: BTreeMap<RelPath, Stat>,
    /// The inode flags of the displaced nodes that have any, by their paths in the tree.
    pub flags: HashMap<RelPath, u32>,
    /// The displaced files that have no extended attribute, by mount and inode. Setting one would change the version.
    pub without_xattrs: HashSet<(u64, u64)>,
    /// The [`xattr::policy_of`] those of `parents` that have one.
    policies: HashMap<RelPath, u64>,
    /// Caches [`Self::anchor`] for the entries of new directories, by directory.
    anchors: Mutex<HashMap<RelPath, RelPath>>,
}

impl<'a> ResolvedRoot<'a> {
    pub fn new(given: &'a RootChanges, dir: Dir) -> Self {
        let (before, after, survivors, copies, parents, emptied, flags, policies, anchors) = Default::default();
        let (dir, without_xattrs) = (Arc::new(dir), Default::default());
        Self {
            given,
            dir,
            before,
            after,
            survivors,
            copies,
            parents,
            emptied,
            flags,
            without_xattrs,
            policies,
            anchors,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.before.is_empty() && self.after.is_empty() && self.emptied.is_empty()
    }

    /// As [`RootChanges::place_in_tree`].
    pub fn place_in_tree(&self, path: &RelPath) -> Option<RelPath> {
        let Some((dir, node)) = self.after.above(path) else {
            return Some(path.clone());
        };
        Some(node.existing()?.join(path.strip(dir)?))
    }

    /// The final path of the name `path`, after renames of the directories above it; `None` inside a removed directory.
    pub fn place_after(&self, path: &RelPath) -> Option<RelPath> {
        place_after(&self.before, &self.survivors, path)
    }

    /// Where the tree's node at `path` ends up, changed or not; `None` if it is removed.
    pub fn destination(&self, path: &RelPath) -> Option<RelPath> {
        if self.before.contains_key(path) { self.survivors.get(path).cloned() } else { self.place_after(path) }
    }

    /// The path in the tree of the node that ends up at `path`, changed or not; `None` if it is new.
    pub fn origin(&self, path: &RelPath) -> Option<RelPath> {
        self.after.get_dir(path).map_or_else(|| self.place_in_tree(path), |node| node.existing().cloned())
    }

    /// Whether the node at `path` in the tree keeps its name and its directory.
    pub fn stays(&self, path: &RelPath) -> bool {
        !self.before.contains_key(path) || self.survives_in_place(path)
    }

    /// As [`Self::stays`], for a path that is known to be in `before`.
    pub fn survives_in_place(&self, path: &RelPath) -> bool {
        self.survivors.get(path).is_some_and(|to| self.place_after(path).as_ref() == Some(to))
    }

    /// The nodes that are renamed away individually, not as part of a directory. Parents come first.
    pub fn departures(&self) -> impl DoubleEndedIterator<Item = (&RelPath, &Stat)> {
        let leaves_alone = |path| self.survivors.contains_key(path) || self.place_after(path).is_some();
        self.before.iter().filter(move |(path, _)| !self.survives_in_place(path) && leaves_alone(*path))
    }

    /// The nodes that are renamed into place individually, not as part of a directory. Parents come first.
    pub fn arrivals(&self) -> impl Iterator<Item = (&RelPath, &Node)> {
        self.after.iter().filter(|(path, node)| match node.existing() {
            Some(from) => !self.stays(from),
            None => self.place_in_tree(path).is_some(),
        })
    }

    /// The path in the tree of the nearest directory above the final `path` that is not new.
    pub fn anchor(&self, path: &RelPath) -> RelPath {
        let (mut anchors, mut new) = (self.anchors.lock(), Vec::new());
        let anchor = path.ancestors().find_map(|dir| {
            let anchor = anchors.get(&dir).cloned().or_else(|| self.origin(&dir));
            new.extend(anchor.is_none().then_some(dir));
            anchor
        });
        let anchor = anchor.unwrap_or_default();
        anchors.extend(new.into_iter().map(|dir| (dir, anchor.clone())));
        anchor
    }

    /// Clears the cache of [`Self::anchor`]. Call this after changing a directory of `after`.
    pub fn forget_anchors(&mut self) {
        self.anchors.get_mut().clear();
    }

    /// The status of a directory that the check saw holding a changed path.
    pub fn parent(&self, dir: &RelPath) -> io::Result<&Stat> {
        self.parents.get(dir).ok_or_else(|| Errno::NOENT.into())
    }

    /// Stats the directory `dir` of the tree and caches the result; `None` if it is not a directory.
    pub fn visit(&mut self, dir: &RelPath) -> io::Result<Option<Stat>> {
        if let Some(&stat) = self.parents.get(dir) {
            return Ok(Some(stat));
        }
        let found = self.dir.stat(dir)?.filter(|stat| stat.kind() == Kind::Dir);
        self.parents.extend(found.map(|stat| (dir.clone(), stat)));
        let policy = found.map(|_| xattr::policy_of(&self.dir, dir)).filter(|&policy| policy != 0);
        self.policies.extend(policy.map(|policy| (dir.clone(), policy)));
        Ok(found)
    }

    /// The domain of a directory that the check saw holding a changed path.
    pub fn domain(&self, dir: &RelPath) -> io::Result<RenameDomain> {
        Ok((self.parent(dir)?.mount, self.policies.get(dir).copied().unwrap_or_default()))
    }

    /// Whether the node that moves from `from` to `to` leaves its domain.
    pub fn crosses(&self, from: &RelPath, to: &RelPath) -> io::Result<bool> {
        Ok(!self.stays(from) && self.domain(&from.parent().unwrap_or_default())? != self.domain(&self.anchor(to))?)
    }

    /// The tree's earlier version of `node`, which is at the final `path`: the node it began as, or else the one it
    /// replaces.
    pub fn predecessor(&self, path: &RelPath, node: &Node) -> Option<(&RelPath, &Stat)> {
        let find = |path: &RelPath| {
            let is_free = node.existing().is_some() || !self.survivors.contains_key(path);
            self.before.get_key_value(path).filter(|(_, stat)| is_free && stat.kind() == node.kind())
        };
        node.from.as_ref().and_then(find).or_else(|| find(self.place_in_tree(path).as_ref().unwrap_or(path)))
    }

    /// The metadata of the tree's node at `path`, whose status is `stat`.
    pub fn meta(&self, path: &RelPath, stat: &Stat) -> io::Result<Meta> {
        let has_none = self.without_xattrs.contains(&(stat.mount, stat.ino));
        Ok(Meta::new(stat, if has_none { Xattrs::new() } else { xattr::read_all(self.dir.node(path)?)? }))
    }

    pub fn policy(&self, path: &RelPath) -> Policy {
        self.given.rules.treatments.get(path).map(|treatment| treatment.policy).unwrap_or_default()
    }

    /// A directory moves whole, so unless it has a phase of its own it takes the latest of those beneath it.
    pub fn phase(&self, path: &RelPath) -> Phase {
        let treatments = &self.given.rules.treatments;
        let own = treatments.get(path).map(|treatment| treatment.phase);
        own.or_else(|| beneath(treatments, path).map(|(_, treatment)| treatment.phase).max()).unwrap_or_default()
    }

    /// The lock files to take: those whose directory is there and stays, and that are not themselves changed.
    pub fn locks(&self) -> impl Iterator<Item = (&'a RelPath, RelPath)> {
        let mut seen = HashSet::default();
        self.given.rules.locks.iter().filter_map(move |path| {
            let parent = path.parent().filter(|parent| self.parents.contains_key(parent))?;
            let unchanged = !self.before.contains_key(path) && !self.after.contains_key(path);
            (unchanged && path.ancestors().all(|dir| self.stays(&dir)) && seen.insert(path)).then_some((path, parent))
        })
    }
}

/// [`ResolvedRoot::place_after`], for any pair of such maps.
pub fn place_after<T>(before: &PathMap<T>, survivors: &BTreeMap<RelPath, RelPath>, path: &RelPath) -> Option<RelPath> {
    let Some((dir, _)) = before.above(path) else { return Some(path.clone()) };
    Some(survivors.get(dir)?.join(path.strip(dir)?))
}

/// Where each existing node of `after` comes from and goes to.
pub fn survivors(after: &BTreeMap<RelPath, Node>) -> BTreeMap<RelPath, RelPath> {
    after.iter().filter_map(|(path, node)| Some((node.existing()?.clone(), path.clone()))).collect()
}
