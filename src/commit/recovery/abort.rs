//! Aborts a commit by reversing its steps, last first. It reads only what is on disk, so it may be interrupted and run
//! again.
//!
//! A step is reversed only if the node that it moved is still at its destination. A node that we made must also be
//! unchanged. So the user's later edits stay in place. Files that cannot go back are rescued, and nothing is deleted.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use super::rescue::Rescue;
use crate::change::{RelPath, Version};
use crate::commit::conflicts::compare::{WriterProbe, changed_nodes};
use crate::commit::conflicts::ctimes::Ctimes;
use crate::commit::disk::Writer;
use crate::commit::journal::{COPIES, Journal, Op, Place, Rename, Slot, TreePath};
use crate::commit::staging::staging_area::{OpenDirs, OpenEntry};
use crate::commit::steps::apply::find;
use crate::commit::steps::undo_plan::numbered_name;
use crate::store::Store;
use crate::sys::dir::Dir;
use crate::sys::stat::Stat;

pub struct Aborter<'a> {
    writer: &'a Writer<'a>,
    open_dirs: &'a OpenDirs,
    journal: &'a Journal,
    /// Directories whose contents stay as they are.
    exempt: &'a [PathBuf],
    writers: WriterProbe,
    /// Places that hold a node displaced by a step that was not reversed. Reversing an earlier step must not move it.
    reserved: HashSet<&'a Place>,
    pub left: BTreeSet<&'a TreePath>,
    /// Steps that cannot be reversed, because the node that they displaced is no longer in its slot.
    emptied: Vec<(Slot, &'a TreePath)>,
}

impl<'a> Aborter<'a> {
    pub fn new(writer: &'a Writer<'a>, open_dirs: &'a OpenDirs, journal: &'a Journal, exempt: &'a [PathBuf]) -> Self {
        let (reserved, left, emptied) = Default::default();
        Self { writer, open_dirs, journal, exempt, writers: WriterProbe::new(), reserved, left, emptied }
    }

    pub fn abort(&mut self) -> io::Result<()> {
        for op in self.journal.ops.iter().rev() {
            match op {
                Op::Rename(step) if self.stands(step) => {}
                Op::Rename(step @ Rename { to: Place::Tree { tree_path, .. }, .. }) => {
                    self.reverse_arrival(step, tree_path)?
                }
                Op::Rename(step @ Rename { from: Place::Tree { tree_path, .. }, .. }) => {
                    self.reverse_departure(step, tree_path)?
                }
                Op::Rename(_) => {}
                Op::Set { tree_path, ino, old, new } => {
                    let Some((node, stat)) = find(self.open_dirs, tree_path, *ino)? else { continue };
                    self.writer.dirtied(&node)?;
                    if new.holds(node.as_fd(), &stat)? {
                        self.writer.set(&node, old)?;
                    }
                }
            }
        }
        self.left = self.left.iter().copied().filter(|tree_path| !self.is_exempt(tree_path)).collect();
        self.open_dirs.areas.iter().flatten().try_for_each(|area| self.writer.dirtied_filesystem(area))
    }

    fn is_exempt(&self, tree_path: &TreePath) -> bool {
        let is_inside = |dir| self.journal.intent.absolute(tree_path).parent().is_some_and(|up| up.starts_with(dir));
        self.exempt.iter().any(is_inside)
    }

    /// Whether `step` is exempt from reversal. A node that made way for one that never arrived goes back all the same.
    fn stands(&self, step: &Rename) -> bool {
        match (&step.from, &step.to) {
            (_, Place::Tree { tree_path, .. }) => self.is_exempt(tree_path),
            (Place::Tree { tree_path, .. }, _) => {
                let undo = self.journal.undo.roots.get(tree_path.root);
                self.is_exempt(tree_path) && !undo.is_some_and(|undo| undo.before.contains_key(&tree_path.path))
            }
            _ => false,
        }
    }

    fn look(&self, place: &Place) -> io::Result<(Option<OpenEntry>, Option<Stat>)> {
        let open_entry = self.open_dirs.place(place)?;
        let stat = open_entry.as_ref().map_or(Ok(None), OpenEntry::stat)?;
        Ok((open_entry, stat))
    }

    /// Reverses a step that moved a node from the tree to a slot. If a race made it move another node, that goes back
    /// too.
    fn reverse_departure(&mut self, step: &'a Rename, tree_path: &'a TreePath) -> io::Result<()> {
        let ((origin, at_origin), (slot, in_slot)) = (self.look(&step.from)?, self.look(&step.to)?);
        if let Place::Slot(from) = step.to
            && slot.is_none()
            && origin.is_some()
            && !is(at_origin, Some(step.node))
        {
            self.emptied.push((from, tree_path));
        }
        if in_slot.is_none() && (slot.is_some() || at_origin.is_some()) {
            return Ok(());
        }
        let belongs = is(in_slot, Some(step.node)) || !self.reserved.contains(&step.to);
        match slot.zip(origin) {
            Some((slot, origin)) if belongs && self.try_rename(&slot, &origin)? => {}
            _ => drop(self.left.insert(tree_path)),
        }
        Ok(())
    }

    /// Reverses a step that brought a node to `tree_path`.
    fn reverse_arrival(&mut self, step: &'a Rename, tree_path: &'a TreePath) -> io::Result<()> {
        let ((from, at_from), (to, at_to)) = (self.look(&step.from)?, self.look(&step.to)?);
        let made_in = match step.from {
            Place::Slot(slot) => self.made_in(slot).filter(|made| made.ino == step.node.ino).map(|_| slot),
            Place::Tree { .. } => None,
        };
        // Inode numbers are reused, so finding the node at its origin outweighs finding its number at the destination.
        if is(at_from, Some(step.node)) || (is(at_to, step.displaced) && !is(at_from, step.displaced)) {
            return Ok(());
        }
        if let (Place::Slot(slot), Some(_), None) = (&step.from, step.displaced, at_from)
            && !self.reserved.contains(&step.from)
            && (made_in.is_some() || from.is_none() || is(at_to, Some(step.node)))
        {
            self.emptied.push((*slot, tree_path));
        }
        if !is(at_to, Some(step.node)) {
            self.reserved.extend(step.displaced.map(|_| &step.from));
            let area_is_gone = from.is_none() && step.displaced.is_some() && matches!(step.from, Place::Slot(_));
            if area_is_gone
                || is(at_from, step.displaced)
                || (made_in.is_some() && at_from.is_none() && at_to.is_some())
            {
                self.left.insert(tree_path);
            }
            return Ok(());
        }
        let stranger_came_out = matches!(step.from, Place::Slot(_)) && !self.reserved.contains(&step.from);
        let can_return =
            step.displaced.is_none() || is(at_from, step.displaced) || (at_from.is_some() && stranger_came_out);
        let reversed = match from.zip(to) {
            Some((from, to)) if can_return => self.withdraw(step, &from, &to, made_in)?,
            _ => false,
        };
        if !reversed {
            self.reserved.insert(&step.from);
            self.left.insert(tree_path);
        }
        Ok(())
    }

    fn withdraw(&self, step: &Rename, from: &OpenEntry, to: &OpenEntry, made_in: Option<Slot>) -> io::Result<bool> {
        let is_as_brought = |open_entry: &OpenEntry| match made_in {
            Some(slot) => self.is_untouched(slot, open_entry),
            None => Ok(is(open_entry.stat()?, Some(step.node))),
        };
        let carry = |from: &OpenEntry, to: &OpenEntry| match step.displaced {
            Some(_) => self.writer.exchange(from.entry(), to.entry()).map(|()| true),
            None => self.try_rename(from, to),
        };
        if !is_as_brought(to)? || !carry(to, from)? {
            return Ok(false);
        }
        // The user may have saved the file between the check and the rename.
        let confirmed = is_as_brought(from)?;
        if !confirmed {
            carry(from, to)?;
        }
        Ok(confirmed)
    }

    fn try_rename(&self, from: &OpenEntry, to: &OpenEntry) -> io::Result<bool> {
        match self.writer.rename(from.entry(), to.entry()) {
            Err(error) if matches!(error.kind(), io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound) => Ok(false),
            done => done.map(|()| true),
        }
    }

    fn made_in(&self, slot: Slot) -> Option<&Version> {
        self.journal.staged.get(&slot)?.first().map(|(_, version)| version)
    }

    /// Whether `open_entry` holds nothing but what we made in `slot`, as we made it.
    fn is_untouched(&self, slot: Slot, open_entry: &OpenEntry) -> io::Result<bool> {
        let Some(made) = self.journal.staged.get(&slot) else { return Ok(false) };
        let expected = |within: &RelPath| Some(made[made.binary_search_by(|(path, _)| path.cmp(within)).ok()?].1);
        match changed_nodes(open_entry.entry(), expected, Some(&self.writers)) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
            found => Ok(found?.is_empty()),
        }
    }

    /// Records the ctimes that the steps and their reversal changed, on nodes that are otherwise unchanged.
    pub fn record_ctimes(&self, store: &Store) -> io::Result<()> {
        let mut moved = Vec::new();
        for (tree_path, version) in &self.journal.touched {
            let found = self.open_dirs.root(tree_path).and_then(|root| root.stat(&tree_path.path).ok()?);
            let found = found.filter(|found| version.matches_but_for_ctime(found) && found.ctime != version.ctime);
            moved.extend(found.map(|found| (found, version.ctime)));
        }
        Ctimes::record(store, self.writer, &moved)
    }

    /// The paths of the old tree whose nodes are neither back, nor about to be rescued.
    pub fn missing(&self, rescue: &Rescue) -> io::Result<BTreeSet<TreePath>> {
        // An earlier recovery may have emptied a slot.
        let rescued = rescue.folder().map_or(Ok(Vec::new()), |folder| Dir::open(&folder)?.list(b""))?;
        let rescued: HashSet<_> = rescued.into_iter().collect();
        let lost = self
            .emptied
            .iter()
            .filter(|(slot, tree_path)| !rescued.contains(&numbered_name(slot.number, &tree_path.path)));
        let mut missing: BTreeSet<TreePath> = lost.map(|(_, tree_path)| (*tree_path).clone()).collect();
        let rescued_names: HashSet<_> =
            rescued.iter().filter_map(|name| name.splitn(2, |&byte| byte == b'-').nth(1)).collect();
        for (root, (undo, dir)) in self.journal.undo.roots.iter().zip(&self.open_dirs.roots).enumerate() {
            let is_absent = |path: &RelPath| dir.as_ref().is_some_and(|dir| matches!(dir.stat(path), Ok(None)));
            let is_named = |path: RelPath| {
                let was_rescued = rescued_names.contains(path.name());
                let tree_path = TreePath { root, path };
                was_rescued || self.left.contains(&tree_path)
            };
            for (path, node) in &undo.after {
                if is_absent(path)
                    && node.existing().is_none_or(is_absent)
                    && !std::iter::once(path.clone()).chain(path.ancestors()).any(is_named)
                {
                    missing.insert(TreePath { root, path: path.clone() });
                }
            }
        }
        missing.retain(|tree_path| !self.is_exempt(tree_path));
        Ok(missing)
    }

    /// Moves everything that we did not make from the slots to the rescue folder. With `copies`, the copies of
    /// displaced files go there too.
    pub fn rescue(&self, rescue: &Rescue, pending: &Dir, copies: bool) -> io::Result<()> {
        for (slot, tree_path) in self.slots_used_by_steps() {
            let Some(open_entry) = self.open_dirs.slot(slot) else { continue };
            if open_entry.stat()?.is_some() && !self.is_untouched(slot, &open_entry)? {
                rescue.take(slot.area, open_entry.entry(), &numbered_name(slot.number, &tree_path.path))?;
            }
        }
        if copies && pending.stat(COPIES.as_bytes())?.is_some() {
            rescue.take(0, (pending, COPIES.as_bytes()), COPIES.as_bytes())?;
        }
        Ok(())
    }

    /// Each slot that a step uses, with the path whose node it most likely holds.
    fn slots_used_by_steps(&self) -> HashMap<Slot, &'a TreePath> {
        let mut slots = HashMap::new();
        for op in &self.journal.ops {
            let Op::Rename(step) = op else { continue };
            let ((Place::Slot(slot), Place::Tree { tree_path, .. })
            | (Place::Tree { tree_path, .. }, Place::Slot(slot))) = (&step.from, &step.to)
            else {
                continue;
            };
            let in_slot = self.open_dirs.slot(*slot).and_then(|open_entry| open_entry.stat().ok()?);
            if !slots.contains_key(slot) || is(in_slot, step.displaced) {
                slots.insert(*slot, tree_path);
            }
        }
        slots
    }
}

fn is(found: Option<Stat>, node: Option<Version>) -> bool {
    found.zip(node).is_some_and(|(found, node)| found.ino == node.ino && found.kind() == node.kind())
}
