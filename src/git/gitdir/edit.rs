//! Helpers for editing a root's changes without breaking the invariants of a change set.

use std::collections::BTreeMap;
use std::io;

use super::view::{View, walk};
use crate::change::{
    Base, Body, Content, Known, MAX_DEPTH, Meta, Node, Phase, Policy, RelPath, RootChanges, Treatment, Version,
    beneath, digest,
};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr;

pub struct Edit<'a> {
    pub changes: &'a mut RootChanges,
    pub tree: &'a Dir,
    pub contents: &'a Dir,
}

impl Edit<'_> {
    pub fn before(&self) -> View<'_> {
        View::before(self.tree, self.changes, self.contents)
    }

    pub fn after(&self) -> View<'_> {
        View::after(self.tree, self.changes, self.contents)
    }

    /// Rewrites each move for which `matters(from, to)` is true as a removal and a copy, so that either can land alone.
    pub fn split_moves(&mut self, matters: impl Fn(&RelPath, &RelPath) -> bool) -> io::Result<()> {
        loop {
            let moves = self.changes.after.iter().filter_map(|(to, node)| Some((node.existing()?, to)));
            let moves = moves.filter(|(from, to)| matters(from, to) && !is_in_place(self.changes, to));
            let moves: Vec<_> = moves.map(|(_, to)| to.clone()).collect();
            if moves.is_empty() {
                return Ok(());
            }
            moves.iter().try_for_each(|to| self.copy(to))?;
        }
    }

    /// Turns the moved node at `to` into a new copy. If it is a directory, each of its entries becomes a move.
    fn copy(&mut self, to: &RelPath) -> io::Result<()> {
        let Some(mut node) = self.changes.after.get(to).cloned() else { return Ok(()) };
        let Some(from) = node.from.take() else { return Ok(()) };
        let failed = |error: io::Error| io::Error::new(error.kind(), format!("{from:?}: {error}"));
        if to.names().count() > MAX_DEPTH {
            return Err(failed(io::Error::other("it lies too deep")));
        }
        if !matches!(node.body, Body::Existing { altered } if altered.xattrs) {
            node.meta.xattrs = self.tree.node(&from).and_then(xattr::read_all).map_err(failed)?;
        }
        node.body = match node.kind() {
            Kind::File => file(self.tree.read(&from).map_err(failed)?),
            Kind::Symlink => Body::Symlink { target: self.tree.read_link(&from).map_err(failed)? },
            Kind::Special => Body::Special { rdev: self.tree.stat(&from)?.map_or(0, |found| found.rdev) },
            Kind::Dir => Body::Dir,
        };
        let names = if node.kind() == Kind::Dir { self.tree.list(&from).map_err(failed)? } else { Vec::new() };
        for name in names {
            let (was, now) = (from.join(&name), to.join(&name));
            let is_carried = !self.changes.before.contains_key(&was) && !self.changes.after.contains_key(&now);
            if let Some(found) = self.tree.stat(&was)?.filter(|_| is_carried) {
                let (body, meta) = (Body::Existing { altered: Default::default() }, Meta::new(&found, BTreeMap::new()));
                let entry = Node { body, meta, from: Some(was.clone()), link: None, by: node.by.clone() };
                self.changes.after.insert(now, entry);
                rebase(self.changes, &was, &found);
            }
        }
        self.changes.after.insert(to.clone(), node);
        Ok(())
    }

    /// Discards the changes at and beneath `path`, a path after the attempt. No move may lead into or out of it.
    pub fn discard(&mut self, path: &RelPath) {
        if let Some(place) = self.changes.place_in_tree(path) {
            self.discard_removal(&place);
        }
        remove_all(&mut self.changes.after, path);
    }

    /// Discards the removal of the tree's `path` and all beneath it. The caller must keep its ancestors.
    pub fn discard_removal(&mut self, path: &RelPath) {
        remove_all(&mut self.changes.before, path);
    }

    /// Makes the commit conflict if the tree's `path` changes from now on.
    pub fn guard(&mut self, path: &RelPath) {
        let found = self.tree.stat(path).ok().flatten();
        self.changes.rules.guards.entry(path.clone()).or_insert(found.as_ref().map(Version::from));
    }

    /// Whether the tree still has the base of the change at `path`. No ancestor of `path` may be moved.
    pub fn is_unchanged_outside(&self, path: &RelPath) -> bool {
        let (found, now) = (self.tree.stat(path).ok().flatten(), View::now(self.tree));
        match (self.changes.before.get(path), found) {
            (Some(base), Some(found)) if base.version.matches(&found) => true,
            (Some(base), Some(found)) if base.version.mode == found.mode => match &base.known {
                Known::Bytes(_) => now.read(path).is_some_and(|bytes| Some(bytes) == self.before().read(path)),
                Known::Digest(sum) => now.read(path).is_some_and(|bytes| digest(&bytes) == *sum),
                Known::Nothing | Known::Stamp => false,
            },
            (Some(_), _) => false,
            (None, _) if !self.changes.after.contains_key(path) => true,
            (None, found) => {
                let kept = path.ancestors().find(|dir| !self.changes.after.contains_key(dir)).unwrap_or_default();
                found.is_none() && self.tree.stat(&kept).ok().flatten().is_some_and(|dir| dir.kind() == Kind::Dir)
            }
        }
    }

    /// Removes the file that the tree has at `path` now, if any.
    pub fn remove_file(&mut self, path: &RelPath) {
        if let Some(found) = self.tree.stat(path).ok().flatten().filter(|found| found.kind() != Kind::Dir) {
            rebase(self.changes, path, &found);
        }
    }

    /// Adds a change that writes `bytes` to `path`, replacing a file or empty directories there. New nodes take their
    /// owner and permissions from the parent directory, as in a shared repository.
    pub fn write(&mut self, path: &RelPath, bytes: Vec<u8>) -> Option<()> {
        let status = |path: &RelPath| self.tree.stat(path).ok().flatten();
        let is_dir = |dir: &RelPath| status(dir).is_some_and(|found| found.kind() == Kind::Dir);
        let (above, old) = (path.ancestors().find_map(|dir| status(&dir).filter(|_| is_dir(&dir)))?, status(path));
        let now = Time::now();
        let node = |body, like: &Stat, mode| {
            let is_root = rustix::process::geteuid().is_root();
            let uid = if is_root { like.uid } else { rustix::process::geteuid().as_raw() };
            let gid =
                if is_root || above.mode & libc::S_ISGID != 0 { like.gid } else { rustix::process::getegid().as_raw() };
            let meta = Meta { mode, uid, gid, atime: now, mtime: now, ..Meta::default() };
            Node { body, meta, from: None, link: None, by: Default::default() }
        };
        for dir in path.ancestors().take_while(|dir| !is_dir(dir)) {
            self.changes.after.entry(dir).or_insert_with(|| node(Body::Dir, &above, above.mode));
        }
        for (within, found) in walk(self.tree, path) {
            if within == *path || found.kind() == Kind::Dir {
                rebase(self.changes, &within, &found);
            }
        }
        let new = match old.filter(|old| old.kind() == Kind::File) {
            Some(old) => node(file(bytes), &old, old.mode),
            None => node(file(bytes), &above, libc::S_IFREG | above.mode & 0o666),
        };
        self.changes.after.insert(path.clone(), new);
        Some(())
    }

    pub fn set_treatment(&mut self, path: &RelPath, phase: Phase, policy: Policy) {
        self.changes.rules.treatments.insert(path.clone(), Treatment { phase, policy });
    }
}

pub fn file(bytes: Vec<u8>) -> Body {
    Body::File { size: bytes.len() as u64, content: Content::inline(bytes) }
}

/// Makes what was `found` at `path` the base of the change there.
pub fn rebase(changes: &mut RootChanges, path: &RelPath, found: &Stat) {
    let by = changes.before.get(path).map(|base| base.by.clone()).unwrap_or_default();
    changes.before.insert(path.clone(), Base { version: found.into(), known: Known::Nothing, since: found.ctime, by });
}

/// Takes git's lock on `path` for the commit.
pub fn lock(changes: &mut RootChanges, path: &RelPath) {
    changes.rules.locks.extend(RelPath::new([path, &b".lock"[..]].concat()));
}

/// Makes the commit report a conflict at `path`, by adding a guard that no file can satisfy.
pub fn mark_conflict(changes: &mut RootChanges, path: &RelPath) {
    changes.rules.guards.insert(path.clone(), Some(Version::default()));
}

fn is_in_place(changes: &RootChanges, path: &RelPath) -> bool {
    let from = changes.after.get(path).and_then(Node::existing);
    from.is_some() && from == changes.place_in_tree(path).as_ref()
}

/// Whether the only change at `path`, a path after the attempt, is to its timestamps.
pub fn only_times_changed(changes: &RootChanges, path: &RelPath) -> bool {
    let body = changes.after.get(path).map(|node| &node.body);
    matches!(body, Some(Body::Existing { altered }) if !altered.beyond_times()) && is_in_place(changes, path)
}

pub fn is_changed(changes: &RootChanges, path: &RelPath) -> bool {
    (changes.before.contains_key(path) || changes.after.contains_key(path)) && !only_times_changed(changes, path)
}

/// The changed paths beneath `dir`. A path may appear twice.
pub fn changed_beneath<'a>(changes: &'a RootChanges, dir: &'a RelPath) -> impl Iterator<Item = &'a RelPath> {
    let before = beneath(&changes.before, dir).map(|(path, _)| path);
    before.chain(beneath(&changes.after, dir).map(|(path, _)| path)).filter(|path| !only_times_changed(changes, path))
}

fn remove_all<T>(map: &mut BTreeMap<RelPath, T>, top: &RelPath) {
    let paths: Vec<_> = beneath(map, top).map(|(path, _)| path.clone()).collect();
    for path in paths.iter().chain([top]) {
        map.remove(path);
    }
}
