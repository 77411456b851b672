//! Splits a root's changes for a partial commit: those that land now, and the rest, rebased on the resulting tree.
//!
//! A chosen change also selects the changes that it depends on. Those are its new parent directories, the other end of
//! its rename, the removal of whatever had its name, and its hard links. A removed directory selects all its entries.
//!
//! The mark of a damaged path goes with any change to that path.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Altered, Body, Damage, Node, RelPath, RootChanges, beneath};
use crate::sys::stat::Kind;

/// An entry of one of the two maps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    Before(&'a RelPath),
    After(&'a RelPath),
}

impl RootChanges {
    /// Returns the changes at the paths that are `wanted`, and the rest. A moved node matches by its old or its new
    /// path.
    pub fn split(&self, wanted: impl Fn(&RelPath) -> bool) -> (Self, Self) {
        self.split_around(wanted, &BTreeSet::new())
    }

    /// As [`Self::split`], but the changes at `skipped` stay in the rest, and so do all that depend on them.
    pub fn split_around(&self, wanted: impl Fn(&RelPath) -> bool, skipped: &BTreeSet<RelPath>) -> (Self, Self) {
        let whole = self.with_remade_directories_kept();
        let dependencies = Dependencies::of(&whole);
        let before = whole
            .before
            .keys()
            .filter(|path| wanted(path) || dependencies.place_after(path).is_some_and(|to| wanted(&to)));
        let after = whole.after.keys().filter(|path| wanted(path));
        let blocked = dependencies.blocked_by(skipped);
        let keys = before.map(Key::Before).chain(after.map(Key::After));
        let mut waiting: Vec<_> = keys.filter(|key| !blocked.contains(key)).collect();
        let mut chosen = BTreeSet::new();
        while let Some(key) = waiting.pop() {
            if chosen.insert(key) {
                dependencies.needs(key, &mut waiting);
            }
        }

        let empty = || Self { root: self.root.clone(), ..Self::default() };
        let (mut now, mut rest) = (empty(), empty());
        let is_chosen = |path| chosen.contains(&Key::Before(path));
        let restated = |path: &RelPath| {
            let moved = |dir: RelPath| {
                let (dir, to) = dependencies.survivors.get_key_value(&dir).filter(|(dir, _)| is_chosen(dir))?;
                Some(to.join(path.strip(dir)?))
            };
            path.ancestors().find_map(moved).unwrap_or_else(|| path.clone())
        };
        for (path, base) in &whole.before {
            match is_chosen(path) {
                true => now.before.insert(path.clone(), base.clone()),
                false => rest.before.insert(restated(path), base.clone()),
            };
        }
        for (path, node) in &whole.after {
            let lands = chosen.contains(&Key::After(path));
            let from = node.from.as_ref().filter(|from| is_chosen(from) == lands);
            match lands {
                true => now.after.insert(path.clone(), Node { from: from.cloned(), ..node.clone() }),
                false => rest.after.insert(path.clone(), Node { from: from.map(restated), ..node.clone() }),
            };
        }
        for (path, &damage) in &whole.rules.damaged {
            let is_touched = dependencies.keys_at(path).any(|key| chosen.contains(&key));
            let lands = is_touched || (wanted(path) && !skipped.contains(path));
            if lands || damage == Damage::Unknown {
                now.rules.damaged.insert(path.clone(), damage);
            }
            if !lands || damage == Damage::Unknown {
                rest.rules.damaged.insert(path.clone(), damage);
            }
        }
        (now, rest)
    }

    /// The same changes, but a directory that was removed and made again counts as the same directory. Its entries can
    /// then be committed separately.
    pub fn with_remade_directories_kept(&self) -> Self {
        let mut changes = self.clone();
        let moved: BTreeSet<&RelPath> = self.after.values().filter_map(Node::existing).collect();
        for (path, node) in self.after.iter().filter(|(_, node)| node.body == Body::Dir) {
            let Some(place) = changes.place_in_tree(path).filter(|place| !moved.contains(place)) else { continue };
            let Some(base) = self.before.get(&place).filter(|base| base.version.kind() == Kind::Dir) else { continue };
            let (mode, xattrs) = (node.meta.mode != base.version.mode, !node.meta.xattrs.is_empty());
            let body = Body::Existing { altered: Altered { mode, xattrs, ..Altered::default() } };
            changes.after.insert(path.clone(), Node { body, from: Some(place), ..node.clone() });
        }
        changes
    }
}

/// How the entries depend on one another.
struct Dependencies<'a> {
    changes: &'a RootChanges,
    /// Where each existing node goes.
    survivors: BTreeMap<&'a RelPath, &'a RelPath>,
    /// Where each file went that was renamed and rewritten, if nothing took its old name.
    successors: BTreeMap<&'a RelPath, &'a RelPath>,
    hard_links: HashMap<u64, Vec<&'a RelPath>>,
}

impl<'a> Dependencies<'a> {
    fn of(changes: &'a RootChanges) -> Self {
        let survivors = changes.after.iter().filter_map(|(path, node)| Some((node.existing()?, path))).collect();
        let mut dependencies = Self { changes, survivors, successors: BTreeMap::new(), hard_links: HashMap::new() };
        for (path, node) in &changes.after {
            if let Some(link) = node.link {
                dependencies.hard_links.entry(link).or_default().push(path);
            }
            if let Some(from) = node.from.as_ref().filter(|from| changes.before.contains_key(from))
                && dependencies.place_after(from).is_none_or(|place| !changes.after.contains_key(&place))
            {
                dependencies.successors.insert(from, path);
            }
        }
        dependencies
    }

    /// The final path of the name `path`, after renames of the directories above it; `None` inside a removed directory.
    fn place_after(&self, path: &RelPath) -> Option<RelPath> {
        let Some(dir) = path.ancestors().find(|dir| self.changes.before.contains_key(dir)) else {
            return Some(path.clone());
        };
        Some(self.survivors.get(&dir)?.join(path.strip(&dir)?))
    }

    /// The entries that change what is at the final `path`.
    fn keys_at(&self, path: &RelPath) -> impl Iterator<Item = Key<'a>> + use<'a> {
        let RootChanges { before, after, .. } = self.changes;
        let old = self.changes.place_in_tree(path).and_then(|place| before.get_key_value(&place));
        let new = after.get_key_value(path);
        old.map(|(path, _)| Key::Before(path)).into_iter().chain(new.map(|(path, _)| Key::After(path)))
    }

    /// The entries that cannot land unless a change at one of `paths` does.
    fn blocked_by(&self, paths: &BTreeSet<RelPath>) -> BTreeSet<Key<'a>> {
        let mut blocked = BTreeSet::new();
        if paths.is_empty() {
            return blocked;
        }
        let RootChanges { before, after, .. } = self.changes;
        let (mut needed_by, mut needed) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for key in before.keys().map(Key::Before).chain(after.keys().map(Key::After)) {
            self.needs(key, &mut needed);
            needed.drain(..).for_each(|other| needed_by.entry(other).or_default().push(key));
        }
        let mut waiting: Vec<_> = paths.iter().flat_map(|path| self.keys_at(path)).collect();
        while let Some(key) = waiting.pop() {
            if !blocked.insert(key) {
                continue;
            }
            waiting.extend(needed_by.remove(&key).unwrap_or_default());
            // An old file stays for as long as the one that replaces it cannot land, and so does its source.
            if let Key::After(path) = key {
                let source = after.get(path).and_then(|node| before.get_key_value(node.from.as_ref()?));
                waiting.extend(self.keys_at(path).chain(source.map(|(path, _)| Key::Before(path))));
            }
        }
        blocked
    }

    fn stays(&self, path: &RelPath, node: &Node) -> bool {
        node.existing().is_some() && self.changes.place_in_tree(path).as_ref() == node.existing()
    }

    fn needs(&self, key: Key<'a>, needed: &mut Vec<Key<'a>>) {
        let RootChanges { before, after, .. } = self.changes;
        let in_before = |path: &RelPath| before.get_key_value(path).map(|(path, _)| Key::Before(path));
        match key {
            Key::Before(path) => {
                match self.survivors.get(path) {
                    Some(to) => needed.push(Key::After(to)),
                    None => needed.extend(beneath(before, path).map(|(path, _)| Key::Before(path))),
                }
                needed.extend(self.successors.get(path).map(|to| Key::After(to)));
                let mut above = path.ancestors().filter_map(|dir| self.survivors.get(&dir).copied());
                needed.extend(above.find(|to| after.get(to).is_some_and(|node| !self.stays(to, node))).map(Key::After));
            }
            Key::After(path) => {
                let Some(node) = after.get(path) else { return };
                needed.extend(self.changes.place_in_tree(path).as_ref().and_then(in_before));
                let source =
                    node.from.as_ref().filter(|from| node.existing().is_some() || self.successors.contains_key(from));
                needed.extend(source.and_then(in_before));
                if let Some(names) = node.link.and_then(|link| self.hard_links.get(&link)) {
                    // The first name needs all the others, and they need it.
                    let others = if names.first() == Some(&path) { names.len() } else { 1 };
                    needed.extend(names.iter().take(others).map(|name| Key::After(name)));
                }
                let mut above = path.ancestors().filter_map(|dir| after.get_key_value(&dir));
                needed.extend(above.find(|(dir, node)| !self.stays(dir, node)).map(|(dir, _)| Key::After(dir)));
            }
        }
    }
}
