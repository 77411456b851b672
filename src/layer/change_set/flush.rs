//! Describes what has changed since the last flush, while steps go on changing the layer.
//!
//! Changes wait only while the dirty slots are copied. Describing them, which reads and writes files, comes after.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use parking_lot::MutexGuard;

use super::slot::{Described, Slot, SlotName, Unstored};
use crate::change::{Damage, Known, RelPath};
use crate::error::Result;
use crate::layer::Layer;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::dirty::{DirtySet, DirtyState, Waker};
use crate::layer::node::{Id, Name, ROOT};
use crate::layer::storage::version::Sealed;
use crate::store::{Delta, Scope};

/// A larger file is compared with the tree's only once it has been left alone for a whole flush.
const COMPARED_AT_ONCE: u64 = 1 << 20;

/// A layer in which no change can finish.
pub struct Paused<'a> {
    layer: &'a Layer,
    tracker: MutexGuard<'a, ChangeTracker>,
    dirty: MutexGuard<'a, DirtyState>,
}

/// The slots that were dirty at one moment.
#[derive(Default)]
pub struct Captured {
    slots: Vec<Slot>,
    before: Scope,
    after: Scope,
    /// The files that were not written since the flush before.
    quiet: HashSet<Id>,
    damaged: BTreeMap<RelPath, Damage>,
}

/// What a flush is to log.
pub struct Flush {
    pub delta: Delta,
    sealed: Vec<(RelPath, Sealed)>,
}

/// Holds the versions of files that the log names. Dropping it keeps them for good.
#[derive(Default)]
pub struct Logged {
    versions: BTreeMap<RelPath, Sealed>,
    /// The paths among those that were logged since [`Self::keep`] was last called.
    new: HashSet<RelPath>,
    /// The content files of the bases that were logged since then.
    files_of_bases: HashSet<RelPath>,
}

impl Logged {
    /// Call this once `flush` is in the log. It releases the versions that `flush` supersedes.
    pub fn update(&mut self, Flush { delta, sealed }: Flush) {
        for path in Vec::from_iter(delta.after.keys_in(&self.versions).cloned()) {
            self.versions.remove(&path);
            self.new.remove(&path);
        }
        self.new.extend(sealed.iter().map(|(path, _)| path.clone()));
        self.versions.extend(sealed);
        for base in delta.set.before.values() {
            if let Known::Bytes(content) = &base.known {
                self.files_of_bases.extend(content.files().iter().cloned());
            }
        }
    }

    /// Keeps the versions for good. Returns the content files of all that was logged since the last call.
    pub fn keep(&mut self) -> HashSet<RelPath> {
        let mut files = std::mem::take(&mut self.files_of_bases);
        for version in std::mem::take(&mut self.new).iter().filter_map(|path| self.versions.get(path)) {
            version.keep();
            files.extend(version.content().iter().flat_map(|content| content.files()).cloned());
        }
        files
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        self.versions.values().for_each(Sealed::keep);
    }
}

impl Layer {
    /// Starts tracking changes. If the log `has_changes` or the layer does, the first flush covers everything.
    pub fn track_changes(&self, waker: Waker, has_changes: bool) {
        self.dirty.start(waker, has_changes || !self.tracker.lock().taken.is_empty());
    }

    pub fn stop_tracking_changes(&self) {
        self.dirty.stop();
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty.lock().is_dirty
    }

    /// Call this if a flush did not reach the log. The next one then covers everything.
    pub fn flush_failed(&self) {
        self.dirty.note(|set| set.everything = true);
    }

    pub fn pause(&self) -> Paused<'_> {
        Paused { layer: self, tracker: self.tracker.lock(), dirty: self.dirty.lock() }
    }

    pub fn describe_captured(&self, Captured { slots, before, after, quiet, damaged }: Captured) -> Result<Flush> {
        let mut flush = Flush { delta: Delta { before, after, ..Delta::default() }, sealed: Vec::new() };
        flush.delta.set.root = self.root.clone();
        flush.delta.set.rules.damaged = damaged;
        let compared = slots.iter().filter(|slot| slot.read_from_tree().is_some());
        let compared = HashSet::from_iter(compared.filter_map(|slot| slot.at.place.clone()));
        let describe = |slot: Slot| {
            let is_large = slot.read_from_tree().is_some_and(|size| size > COMPARED_AT_ONCE);
            let put_off = slot.occupant.as_ref().map(|file| file.id).filter(|id| is_large && !quiet.contains(id));
            put_off.inspect(|&id| self.dirty.note(|set| _ = set.uncompared.insert(id)));
            let Described { before, after, sealed, unstored } = self.describe_slot(slot, put_off.is_none())?;
            if let Some(Unstored { id, path, .. }) = unstored {
                // Each flush tries again, and logs the mark until one succeeds.
                self.dirty.node(id);
                flush.delta.set.rules.damaged.entry(path).or_insert(Damage::LostWrite);
            }
            flush.sealed.extend(after.as_ref().zip(sealed).map(|((path, _), sealed)| (path.clone(), sealed)));
            flush.delta.set.before.extend(before);
            flush.delta.set.after.extend(after);
            Ok(())
        };
        self.readers.excusing(&self.tree, &compared, || slots.into_iter().try_for_each(describe))?;
        Ok(flush)
    }
}

impl Paused<'_> {
    /// Copies the dirty slots, which are then clean.
    pub fn capture(&mut self) -> Result<Captured> {
        let DirtySet { everything, nodes, names, released, mut uncompared } = std::mem::take(&mut self.dirty.set);
        self.dirty.is_dirty = false;
        uncompared.retain(|id| !nodes.contains(id));
        let (layer, mut captured) = (self.layer, Captured { damaged: self.layer.damaged(), ..Captured::default() });
        if everything {
            (captured.before, captured.after) = (Scope::all(), Scope::all());
            layer.each_slot(&self.tracker, |slot| {
                captured.slots.push(slot);
                Ok(())
            })?;
            return Ok(Captured { quiet: uncompared, ..captured });
        }
        let (mut dirs, mut seen, mut pending) = (HashMap::default(), HashSet::default(), Vec::new());
        for (dir, name) in names {
            pending.extend(self.locate(dir, name, &mut dirs));
        }
        captured.after.subtrees.extend(pending.iter().filter_map(|at| at.path.clone()));
        while let Some(at) = pending.pop() {
            if seen.insert((at.dir, at.name.clone())) {
                captured.slots.push(layer.slot(&self.tracker, at, Some(&mut pending)));
            }
        }
        for node in nodes.iter().chain(&uncompared).filter_map(|&id| layer.table.get(id).ok()) {
            let links = node.state.read().own.as_ref().map(|own| own.links.clone()).unwrap_or_default();
            let origin = node.origin.as_ref().map(|origin| (origin.parent, origin.name.clone()));
            for (dir, name) in links.into_iter().chain(origin).filter(|slot| seen.insert(slot.clone())) {
                let Some(at) = self.locate(dir, name, &mut dirs) else { continue };
                captured.after.paths.extend(at.path.clone());
                captured.slots.push(layer.slot(&self.tracker, at, None));
            }
        }
        captured.before.paths =
            captured.slots.iter().filter_map(|slot| slot.at.place.clone()).chain(released).collect();
        Ok(Captured { quiet: uncompared, ..captured })
    }

    /// Returns `None` if the directory is gone. `dirs` caches the directories' paths.
    fn locate(&self, dir: Id, name: Name, dirs: &mut HashMap<Id, Option<RelPath>>) -> Option<SlotName> {
        if name.is_empty() {
            return Some(SlotName::root());
        }
        let source = self.layer.table.get(dir).ok()?.state.read().dir.as_ref()?.source.clone();
        let path = dirs.entry(dir).or_insert_with(|| self.path_if_owned(dir)).as_ref().map(|dir| dir.join(&name));
        Some(SlotName { dir, path, place: source.map(|source| source.join(&name)), name })
    }

    fn path_if_owned(&self, mut dir: Id) -> Option<RelPath> {
        let mut names = Vec::new();
        while dir != ROOT {
            let (parent, name) = self.layer.table.get(dir).ok()?.state.read().own.as_ref()?.links.first()?.clone();
            names.push(name);
            dir = parent;
        }
        names.reverse();
        RelPath::new(names.join(&b'/'))
    }
}
