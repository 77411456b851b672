//! Makes a node the layer's own before its first change, and records how to undo the change.
//!
//! Taking a node over fixes its *base*: the version in the tree that the commit later checks for conflicts.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use crate::change::Version;
use crate::layer::Layer;
use crate::layer::attribution::SharedAuthors;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::node::{Body, Entry, Node, OwnedState, ROOT, Taken};
use crate::layer::savepoint::undo_log::Undo;
use crate::sys::stat::{Stat, Time};

impl Layer {
    /// Adds a new node, which has no name yet.
    pub(in crate::layer) fn create_node(&self, tracker: &mut ChangeTracker, stat: Stat, body: Body) -> Arc<Node> {
        let node = self.table.add_made(stat, OwnedState::new(self.epoch.load(Relaxed), body));
        tracker.undo_log.record(|| Undo::Made(node.id));
        node
    }

    /// Takes `node` over and saves its state in the undo log. Call this before any change to it. Fails with `ESTALE` if
    /// an external edit has retired the node.
    pub(in crate::layer) fn prepare_change(&self, tracker: &mut ChangeTracker, node: &Arc<Node>) -> io::Result<()> {
        self.dirty.node(node.id);
        self.prepare_write(tracker, node)
    }

    /// As [`Self::prepare_change`], for a change of contents. The caller makes the node dirty once that is done, so that
    /// no flush waits for a long copy-up.
    pub(in crate::layer) fn prepare_write(&self, tracker: &mut ChangeTracker, node: &Arc<Node>) -> io::Result<()> {
        self.take_over(tracker, node, false)?;
        let mut state = node.state.write();
        let stat = state.stat;
        let own = state.own_mut()?;
        let epoch = self.epoch.load(Relaxed);
        if own.epoch != epoch {
            tracker.undo_log.record(|| Undo::Changed { node: node.clone(), stat, own: Box::new(own.clone()) });
            own.epoch = epoch;
        }
        Ok(())
    }

    /// Makes `node` and the directories above it owned. If `revive` is set, a node that an external edit has retired
    /// gets its name back, unless another node now has that name.
    pub(in crate::layer) fn take_over(
        &self,
        tracker: &mut ChangeTracker,
        node: &Arc<Node>,
        revive: bool,
    ) -> io::Result<()> {
        let (mut chain, revived) = (Vec::new(), revive.then_some(node.id));
        let mut next = Some(node.clone());
        while let Some(node) = next.take().filter(|node| node.state.read().own.is_none()) {
            if let Some(origin) = node.origin.as_ref().filter(|_| node.id != ROOT) {
                next = Some(self.table.get(origin.parent)?);
            }
            chain.push((node, next.clone()));
        }
        for (node, parent) in chain.into_iter().rev() {
            let origin = node.origin.as_ref().ok_or(Errno::STALE)?;
            let mut parent = parent.as_ref().map(|parent| parent.state.write());
            if let Some(parent) = &mut parent {
                let entries = parent.entries_mut()?;
                let is_free = !entries.own.get(&origin.name).is_some_and(Entry::overrides_tree);
                if entries.seen.get(&origin.name).copied().or(revived.filter(|_| is_free)) != Some(node.id) {
                    return Err(Errno::STALE.into());
                }
                entries.additions += u64::from(entries.seen.remove(&origin.name).is_none());
                entries.own.insert(
                    origin.name.clone(),
                    Entry { node: Some(node.id), hides_tree_entry: true, by: SharedAuthors::default() },
                );
            }
            let mut state = node.state.write();
            let first_read = (state.dir.is_none()).then(|| self.first_read(&origin.path()));
            // Reading an empty file sends no request, so an empty version counts as read once a listing showed it. It is
            // the base only if the file now has contents that no step has read.
            let counts = |read: &Version| read.size > 0 || (state.stat.size > 0 && state.first_read_epoch.is_none());
            let base = first_read.flatten().filter(|read| read.kind() == state.stat.kind() && counts(read));
            let base = base.unwrap_or_else(|| Version::from(&state.stat));
            state.own = Some(Box::new(OwnedState {
                links: vec![(origin.parent, origin.name.clone())],
                taken: Some(Box::new(Taken { source: state.stat, base, saved: None, at: Time::now(), moved: None })),
                ..OwnedState::new(0, Body::Tree)
            }));
            tracker.add_taken(&node);
            tracker.undo_log.record(|| Undo::TookOver(node.clone()));
        }
        Ok(())
    }
}
