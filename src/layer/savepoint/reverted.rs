//! Cleans up after a return to a savepoint. It forgets what the discarded steps read, finds the files whose contents
//! were reverted, and gives them new mtimes on request.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::reverted_file::Reverted;
use crate::change::RelPath;
use crate::layer::Layer;
use crate::layer::attribution::SharedAuthors;
use crate::layer::node::{Body, Id, Name, Node, ROOT, State};
use crate::layer::stale::Stale;
use crate::sys::dir::is_absent;
use crate::sys::stat::{Kind, Stat, Time};

/// What the discarded steps left under each name that they changed.
pub type Discarded = HashMap<(Id, Name), DiscardedEntry>;

#[derive(Clone, Default)]
pub struct DiscardedEntry {
    /// The node that had the name. `None` if the discarded steps removed the name.
    pub node: Option<(Id, Stat)>,
    pub by: SharedAuthors,
    /// The discarded steps modified the existing node, as opposed to replacing it.
    pub is_edited: bool,
}

impl DiscardedEntry {
    pub fn of(id: Id, state: &State) -> Self {
        let by = state.own.as_ref().map(|own| own.by.clone()).unwrap_or_default();
        Self { node: Some((id, state.stat)), by, is_edited: false }
    }
}

impl Layer {
    /// Forgets the reads that first happened after `epoch`. The kernel must drop those pages, or it would serve a later
    /// read without the layer noticing.
    pub(in crate::layer) fn forget_reads_after(&self, epoch: u32, stale: &mut Vec<Stale>) {
        self.tracker.lock().first_step.take_if(|first| *first > epoch);
        self.cached_reads.get().inspect(|reads| reads.forget_after(epoch));
        self.first_reads.retain(|_, read| read.epoch <= epoch);
        for node in self.table.all() {
            let mut state = node.state.write();
            if state.first_read_epoch.take_if(|first| *first > epoch).is_some() {
                stale.push(Stale::Bytes(node.id));
            }
            // An empty file counts as read for as long as the kernel has it cached.
            let is_empty = state.stat.kind() == Kind::File && state.stat.size == 0;
            if let Some(origin) = node.origin.as_ref().filter(|_| is_empty && state.seen > epoch) {
                stale.push(Stale::Entry(origin.parent, origin.name.clone()));
            }
        }
    }

    /// Forgets the reads of the chosen paths whose version the kernel no longer has, so that it cannot serve them again.
    pub fn forget_outdated_reads(&self, is_chosen: impl Fn(&RelPath) -> bool) {
        self.first_reads.retain(|path, _| !is_chosen(path));
    }

    /// Returns the files that the latest return to a savepoint changed. A second call returns none.
    pub fn take_reverted(&self) -> io::Result<Vec<Reverted>> {
        self.tracker.lock().reverted.take().unwrap_or_else(|| Ok(Vec::new()))
    }

    /// Call this before the kernel's caches are invalidated, because the kernel then forgets the directories.
    pub(in crate::layer) fn find_reverted(&self, discarded: Discarded) -> io::Result<Vec<Reverted>> {
        let mut waiting = Vec::from_iter(discarded);
        let mut reverted = HashMap::default();
        while let Some(((dir, name), left)) = waiting.pop() {
            let Ok(dir) = self.table.get(dir) else { continue };
            let Some(node) = self.child(&dir, &name)? else { continue };
            if !left.is_edited && left.node.is_some_and(|(id, _)| id == node.id) {
                continue;
            }
            if node.kind() != Kind::Dir {
                reverted.extend(self.describe_reverted(&dir, &name, &node, &left)?.map(|file| (node.id, file)));
            } else if left.node.is_some() {
                // This directory replaces another one, so any file beneath it may have different contents.
                waiting.extend(self.names(&node)?.into_iter().map(|name| ((node.id, name), left.clone())));
            }
        }
        Ok(reverted.into_values().collect())
    }

    fn describe_reverted(
        &self,
        dir: &Node,
        name: &[u8],
        node: &Arc<Node>,
        left: &DiscardedEntry,
    ) -> io::Result<Option<Reverted>> {
        let path = self.path_of(dir.id)?.join(name);
        let state = node.state.read();
        let is_tree_backed = matches!(state.body(), Body::Tree);
        // Skip hard-linked files. A new mtime would be committed as a copy, which breaks the link.
        let is_shared = is_tree_backed && state.source().nlink > 1;
        Ok((!is_shared).then(|| Reverted {
            path,
            stat: state.stat,
            is_retimed: state.own.as_ref().is_some_and(|own| own.retimed) || !is_tree_backed,
            replaced: left.node.map(|(_, stat)| stat),
            by: left.by.authors(),
        }))
    }

    /// Gives a reverted file a new mtime, without crediting any step. Nothing may be using the layer.
    pub fn refresh(&self, path: &RelPath, mtime: Time, stale: &mut Vec<Stale>) -> io::Result<()> {
        // The lookups keep the nodes from being dropped meanwhile.
        let mut held = Vec::new();
        let found = path.names().try_fold(ROOT, |dir, name| {
            let id = self.lookup(dir, name)?.ok_or(rustix::io::Errno::NOENT)?.id;
            held.push(id);
            Ok(id)
        });
        let refreshed = found.and_then(|id| self.refresh_node(id, mtime, stale));
        held.into_iter().rev().for_each(|id| self.forget(id, 1));
        refreshed.or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
    }

    fn refresh_node(&self, id: Id, mtime: Time, stale: &mut Vec<Stale>) -> io::Result<()> {
        let node = self.table.get(id)?;
        self.prepare_change(&mut self.tracker.lock(), &node)?;
        let (mut state, epoch) = (node.state.write(), self.epoch.load(Relaxed));
        // The kernel keeps its cached mtime until the generation changes.
        (state.stat.mtime, state.stat.ctime, state.generation) = (mtime, mtime, epoch);
        let own = state.own_mut()?;
        (own.retimed, own.refreshed) = (true, epoch);
        stale.extend(own.links.iter().map(|(dir, name)| Stale::Entry(*dir, name.clone())));
        Ok(())
    }
}
