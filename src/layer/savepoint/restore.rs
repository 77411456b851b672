//! Takes a savepoint, and returns to one by applying the undo log in reverse.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::reverted::{Discarded, DiscardedEntry};
use super::undo_log::Undo;
use crate::layer::Layer;
use crate::layer::node::{Body, Id, Node, ROOT};
use crate::layer::stale::Stale;
use crate::sys::stat::Kind;

/// One layer's part of a savepoint. Returning to it invalidates every later mark.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    log: usize,
    /// The last epoch before the savepoint.
    epoch: u32,
    /// The file count of the quota. It covers all layers that share the contents, and they return to their marks
    /// together.
    files: u64,
}

impl Layer {
    /// Takes a savepoint. Nothing may be changing the layer.
    pub fn mark(&self) -> Mark {
        let mut tracker = self.tracker.lock();
        self.cached_reads.get().inspect(|reads| reads.end_epoch(self.epoch.load(Relaxed)));
        Mark {
            files: self.contents.quota.files.used(),
            epoch: self.epoch.fetch_add(1, Relaxed),
            log: tracker.undo_log.mark(),
        }
    }

    /// Undoes every change since `mark`, forgets what was read since, and returns what the kernel must drop. Nothing may
    /// be using the layer.
    pub fn return_to(&self, mark: Mark) -> io::Result<Vec<Stale>> {
        let mut stale = self.undo_changes(mark)?;
        self.forget_reads_after(mark.epoch, &mut stale);
        Ok(without_repeats(stale))
    }

    /// As [`Self::return_to`], but reads stay known, since a process that made one may still be running. So its time
    /// depends only on what changed.
    pub fn undo_changes(&self, mark: Mark) -> io::Result<Vec<Stale>> {
        let mut tracker = self.tracker.lock();
        let generation = self.epoch.fetch_add(1, Relaxed);
        let (mut stale, mut discarded) = (Vec::new(), Discarded::default());
        while let Some(undo) = tracker.undo_log.pop_after(mark.log) {
            match undo {
                Undo::Made(id) => self.undo_create(id),
                Undo::TookOver(node) => {
                    if let Some(origin) = &node.origin {
                        tracker.taken.remove(&(origin.parent, origin.name.clone()));
                        self.dirty.name(origin.parent, &origin.name);
                        self.dirty.note(|set| set.released.push(origin.path()));
                    }
                    self.undo_take_over(&node, &mut stale)?;
                }
                Undo::Changed { node, stat, own } => {
                    // An external edit may have released it since.
                    tracker.add_taken(&node);
                    self.dirty.node(node.id);
                    let mut state = node.state.write();
                    if stat.kind() == Kind::Dir {
                        stale.push(Stale::Dir(node.id));
                    } else {
                        let now = state.own.as_ref().map(|now| (now.edited, now.refreshed));
                        for place in own.links.iter().filter(|_| now != Some((own.edited, own.refreshed))) {
                            discarded
                                .entry(place.clone())
                                .or_insert_with(|| DiscardedEntry::of(node.id, &state))
                                .is_edited = true;
                        }
                        state.generation = generation;
                        stale.extend(own.links.iter().map(|(dir, name)| Stale::Entry(*dir, name.clone())));
                    }
                    (state.stat, state.own) = (stat, Some(own));
                    self.table.put_back(&node);
                }
                Undo::Entry { dir, name, was } => {
                    self.dirty.name(dir.id, &name);
                    let left = dir.state.write().replace_entry(&name, was)?.unwrap_or_default();
                    discarded.entry((dir.id, name.clone())).or_insert_with(|| {
                        match left.node.and_then(|id| self.table.get(id).ok()) {
                            Some(node) => DiscardedEntry::of(node.id, &node.state.read()),
                            None => DiscardedEntry { by: left.by, ..DiscardedEntry::default() },
                        }
                    });
                    stale.push(Stale::Entry(dir.id, name));
                }
            }
        }
        self.contents.quota.files.replace(self.contents.quota.files.used(), mark.files);
        tracker.reverted = Some(self.find_reverted(discarded));
        self.damage.return_to(mark.epoch);
        self.dirty.note(|_| {});
        self.readers.forget_after(mark.epoch);
        Ok(without_repeats(stale))
    }

    /// What has changed since `mark`: the files, each with an id that no node will have, and what the kernel must drop
    /// if it has not seen those changes. Only files that the kernel knows are included.
    pub fn changed_since(&self, mark: Mark) -> (Vec<(Id, Id)>, Vec<Stale>) {
        let (mut ids, mut stale) = (foldhash::HashSet::default(), Vec::new());
        for undo in self.tracker.lock().undo_log.since(mark.log) {
            match undo {
                Undo::Made(id) => _ = ids.insert(*id),
                Undo::TookOver(node) | Undo::Changed { node, .. } => _ = ids.insert(node.id),
                Undo::Entry { dir, name, .. } => stale.extend([Stale::Dir(dir.id), Stale::Entry(dir.id, name.clone())]),
            }
        }
        let mut files = Vec::new();
        for node in ids.into_iter().filter_map(|id| self.table.get(id).ok()) {
            let state = node.state.read();
            if state.stat.kind() == Kind::Dir {
                stale.push(Stale::Dir(node.id));
            } else if state.lookups > 0 {
                files.push((node.id, self.table.spare_id(node.id)));
                let links = state.own.iter().flat_map(|own| &own.links);
                // A cached listing has the file's old id.
                stale.extend(links.flat_map(|(dir, name)| [Stale::Dir(*dir), Stale::Entry(*dir, name.clone())]));
            }
        }
        (files, without_repeats(stale))
    }

    /// How many files and names are marked as damaged. A return takes back the marks made since.
    pub fn damage_count(&self) -> usize {
        self.damage.count()
    }

    fn undo_create(&self, id: Id) {
        let Ok(node) = self.table.get(id) else { return };
        let mut state = node.state.write();
        if let Some(own) = &mut state.own {
            (own.links, own.body) = (Vec::new(), Body::Special);
        }
        if state.lookups == 0 {
            self.table.remove(&node);
        }
    }

    /// Turns an owned node back into a seen one. All changes to it must have been undone already.
    fn undo_take_over(&self, node: &Arc<Node>, stale: &mut Vec<Stale>) -> io::Result<()> {
        node.state.write().own = None;
        let Some(origin) = node.origin.as_ref().filter(|_| node.id != ROOT) else { return Ok(()) };
        let parent = self.table.get(origin.parent)?;
        let mut parent = parent.state.write();
        let entries = parent.entries_mut()?;
        entries.own.remove(&origin.name);
        entries.additions += 1;
        if let Some(newer) = entries.seen.insert(origin.name.clone(), node.id) {
            self.retire(newer);
        }
        // External edits were ignored while the layer owned the node, so the kernel must look it up again.
        if node.kind() != Kind::Dir {
            stale.push(Stale::Entry(origin.parent, origin.name.clone()));
        }
        Ok(())
    }
}

fn without_repeats(mut stale: Vec<Stale>) -> Vec<Stale> {
    let mut unique = foldhash::HashSet::default();
    stale.retain(|stale| unique.insert(stale.clone()));
    stale
}
