//! Settles one path that both the attempt and the tree changed, by editing the change set.

use std::collections::BTreeSet;
use std::io;

use super::amend::without;
use super::markers::MarkedFile;
use crate::change::{Base, Body, Content, Known, Meta, Node, RelPath, RootChanges, Version, above};
use crate::git;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};

pub struct Conflict<'a> {
    changes: &'a mut RootChanges,
    tree: &'a Dir,
    contents: &'a Dir,
    /// Where the tree has it.
    place: RelPath,
    /// Where the attempt has it, unless that removed it.
    path: Option<RelPath>,
}

impl<'a> Conflict<'a> {
    pub fn at(reported: &RelPath, changes: &'a mut RootChanges, tree: &'a Dir, contents: &'a Dir) -> Self {
        let (place, path) = if changes.after.contains_key(reported) {
            (changes.place_in_tree(reported).unwrap_or_else(|| reported.clone()), Some(reported.clone()))
        } else {
            let successor = changes.after.iter().find(|(_, node)| node.from.as_ref() == Some(reported));
            (reported.clone(), successor.map(|(path, _)| path.clone()))
        };
        Self { changes, tree, contents, place, path }
    }

    pub fn explain(&self) -> &'static str {
        let node = self.path.as_ref().and_then(|path| self.changes.after.get(path));
        let has_no_bytes = node.is_some_and(|node| node.existing().is_some() && node.kind() != Kind::Dir)
            && !self.changes.before.get(&self.place).is_some_and(|base| matches!(base.known, Known::Bytes(_)));
        match (node.map(Node::kind), self.tree.stat(&self.place).ok().flatten().map(|found| found.kind())) {
            (None, _) => "deleted in the attempt, and changed in the tree",
            (_, None) if has_no_bytes => "deleted in the tree, which had its only copy, so take the tree's side",
            (_, None) => "changed in the attempt, and deleted in the tree",
            (Some(Kind::File), Some(Kind::File)) => {
                "changed on both sides, and not as text that can be merged, or in its mode or owner"
            }
            (ours, theirs) if ours == theirs => "changed on both sides",
            _ => "of another type on each side",
        }
    }

    /// Writes markers in the attempt's file, if both sides are text.
    pub fn mark(&mut self, root: usize) -> io::Result<Option<MarkedFile>> {
        let Some(path) = self.path.clone().filter(|path| !self.changes.rules.damaged.contains_key(path)) else {
            return Ok(None);
        };
        let (Some(node), Some(found)) = (self.changes.after.get(&path), self.tree.stat(&self.place)?) else {
            return Ok(None);
        };
        let Node { body: Body::File { content, size }, link: None, .. } = node else { return Ok(None) };
        // If the file at this place was moved away, the attempt's is another one.
        let is_moved_away = self.changes.after.values().any(|other| other.existing() == Some(&self.place));
        if found.kind() != Kind::File || found.size.max(*size) > git::LARGEST_MERGED || is_moved_away {
            return Ok(None);
        }
        let Some(theirs) = git::read_if_unchanged(self.tree, &self.place, &Version::from(&found))? else {
            return Ok(None);
        };
        let old = self.changes.before.get(&self.place);
        let base = match old.map(|base| &base.known) {
            Some(Known::Bytes(saved)) => saved.open(self.contents)?.read()?,
            _ => Vec::new(),
        };
        let ours = content.open(self.contents)?.read()?;
        let Some((text, _)) = git::merge_with_markers(&base, &ours, &theirs) else { return Ok(None) };
        let file = MarkedFile::new(root, [path.clone(), self.place.clone()], [&base, &ours, &theirs]);
        let mut node =
            Node { body: Body::File { size: text.len() as u64, content: Content::inline(text) }, ..node.clone() };
        node.meta.mtime = Time::now();
        node.from.get_or_insert_with(|| self.place.clone());
        let (old_mode, ctime) = (old.map(|base| base.version.mode), old.map(|base| base.version.ctime));
        let has_same_owner = (node.meta.uid, node.meta.gid) == (found.uid, found.gid);
        if !(has_same_owner && git::merge_metadata(&mut node.meta, old_mode, (self.tree, &self.place, &found))?) {
            return Ok(None);
        }
        self.changes.after.insert(path, node);
        // Without its present ctime, the commit compares the other xattrs.
        let found = Stat { ctime: ctime.unwrap_or_default(), ..found };
        self.rebase(self.place.clone(), &found, Known::Bytes(Content::inline(theirs)));
        Ok(Some(file))
    }

    /// Returns the paths of all the changes that went.
    pub fn take_trees_side(&mut self) -> Vec<RelPath> {
        let mut dropped = BTreeSet::from_iter(self.path.iter().chain([&self.place]).cloned());
        // A new entry in a directory that the attempt removed stays only if that directory does.
        let is_removed = |dir: &RelPath| !self.changes.after.values().any(|node| node.existing() == Some(dir));
        let holder = above(&self.changes.before, &self.place).next().map(|(dir, _)| dir);
        dropped.extend(holder.filter(|dir| self.path.is_none() && is_removed(dir)).cloned());
        let mut gone = Vec::from_iter(self.changes.after.keys().cloned());
        without(self.changes, &dropped);
        gone.retain(|path| !self.changes.after.contains_key(path));
        gone
    }

    /// Makes what the tree has now the base of the attempt's change.
    pub fn take_attempts_side(&mut self) -> io::Result<()> {
        let found = self.tree.stat(&self.place)?;
        let moved = self.changes.after.iter_mut().find(|(_, node)| node.existing() == Some(&self.place));
        match (moved, &found) {
            (Some((_, node)), Some(found)) if node.kind() == found.kind() => {
                self.rebase(self.place.clone(), found, Known::Nothing);
                return Ok(());
            }
            (Some((_, node)), None) if node.kind() == Kind::Dir => {
                node.body = Body::Dir;
                self.changes.before.retain(|path, _| !path.is_within(&self.place));
                let is_left = |node: &Node| node.existing().is_none_or(|from| !from.is_within(&self.place));
                self.changes.after.retain(|_, node| is_left(node));
                for node in self.changes.after.values_mut() {
                    node.from.take_if(|from| from.is_within(&self.place));
                }
            }
            // The attempt has no bytes of its own for this node, unless it saved its base.
            (Some((_, node)), _) => match self.changes.before.get(&self.place) {
                Some(Base { known: Known::Bytes(saved), version, .. }) => {
                    node.body = Body::File { content: saved.clone(), size: version.size };
                }
                _ => return Ok(()),
            },
            (None, _) => {}
        }
        let Some(found) = found else { return self.recreate() };
        let mut waiting = vec![(self.place.clone(), found)];
        while let Some((place, found)) = waiting.pop() {
            for name in if found.kind() == Kind::Dir { self.tree.list(&place)? } else { Vec::new() } {
                let entry = place.join(&name);
                let is_new = !self.changes.before.contains_key(&entry);
                waiting.extend(self.tree.stat(&entry)?.filter(|_| is_new).map(|found| (entry, found)));
            }
            self.rebase(place, &found, Known::Nothing);
        }
        Ok(())
    }

    /// Turns the change into an addition, with the directories above it that are gone too.
    fn recreate(&mut self) -> io::Result<()> {
        self.changes.before.remove(&self.place);
        let from_here = self.changes.after.values_mut().filter(|node| node.from.as_ref() == Some(&self.place));
        from_here.for_each(|node| node.from = None);
        let Some((path, node)) = self.path.as_ref().and_then(|path| Some((path, self.changes.after.get(path)?))) else {
            return Ok(());
        };
        let meta = Meta { mode: libc::S_IFDIR | 0o755, xattrs: Default::default(), ..node.meta.clone() };
        let dir = Node { body: Body::Dir, meta, from: None, link: None, by: node.by.clone() };
        for above in path.ancestors() {
            let place = self.changes.place_in_tree(&above).filter(|_| !self.changes.after.contains_key(&above));
            if place.map(|place| self.tree.stat(&place)).transpose()?.is_none_or(|found| found.is_some()) {
                break;
            }
            self.changes.after.insert(above, dir.clone());
        }
        Ok(())
    }

    fn rebase(&mut self, place: RelPath, found: &Stat, known: Known) {
        let by = self.changes.before.get(&place).map(|base| base.by.clone()).unwrap_or_default();
        self.changes.before.insert(place, Base { version: Version::from(found), known, since: Time::now(), by });
    }
}
