//! Chooses the nodes that the next layer inherits, saves them, and gives them to that layer.
//!
//! A node is *reusable* if it still shows the tree's entry at its own path, a watch would report a change to it, and
//! its directory is reusable too. So a directory stays even if the attempt changed its entries, unless it was moved.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use super::cached_reads::CachedReads;
use super::file::{Batch, NodeFile};
use crate::change::RelPath;
use crate::layer::Layer;
use crate::layer::node::{Id, Node, ROOT};
use crate::layer::stale::Stale;
use crate::layer::tree::pins::Reason;
use crate::sys::stat::Kind;

/// The most nodes that are carried over. It bounds the memory of an idle mount, the kernel's included.
const MAX_NODES: usize = 1_000_000;

/// What the next layer needs besides the file of nodes.
#[derive(Serialize, Deserialize)]
pub struct SavedLayer {
    index_at: u64,
    next_high: u64,
    hidden_inodes: Vec<u64>,
    /// The files that the kernel has only in part, and how many bytes of each it lacks.
    partly_read: Vec<(Id, u64)>,
}

/// The loaded nodes, and whether each is reusable.
type Survey = HashMap<Id, (Arc<Node>, bool)>;

impl Layer {
    /// Takes over the nodes that an earlier layer saved. Call this before anything else. `opens` is the fanotify
    /// group that has marked all that [`Self::dirs_to_mark`] has ever returned, if there is one.
    pub fn inherit(&self, saved: SavedLayer, nodes: File, opens: Option<OwnedFd>) -> io::Result<()> {
        if saved.hidden_inodes != self.hidden_inodes.numbers() {
            return Err(io::Error::other("other files are hidden"));
        }
        self.table.inherit(NodeFile::open(nodes, saved.index_at)?, saved.next_high)?;
        self.cached_reads.get_or_init(|| CachedReads::new(opens));
        for (id, unread) in saved.partly_read {
            let Ok(node) = self.table.get(id) else { continue };
            let stat = node.state.read().stat;
            self.pin(&node, &stat, Reason::PartlyRead, stat.size.saturating_sub(unread));
        }
        Ok(())
    }

    /// Shows the observer the inherited directories that have been loaded, since each may have changed meanwhile.
    pub fn observe_loaded_dirs(&self) {
        for node in self.table.all().iter().filter(|node| node.id != ROOT && node.kind() == Kind::Dir) {
            if let (Some(observer), Some(origin)) = (&self.observer, &node.origin) {
                let stat = node.state.read().stat;
                observer(&origin.dir, &origin.name, &stat);
            }
        }
    }

    /// What the kernel must drop to forget every node that is not reusable, and every name that the attempt changed.
    pub fn evictions(&self, is_watched: impl Fn(Id) -> bool) -> Vec<Stale> {
        let survey = self.survey(is_watched);
        let is_reusable = |id| survey.get(&id).is_some_and(|(_, is_reusable)| *is_reusable);
        let masked = self.tracker.lock().masked.clone();
        let mut stale = HashSet::from_iter(masked.into_iter().map(|(dir, name)| Stale::Entry(dir, name)));
        for (node, reusable) in survey.values() {
            let state = node.state.read();
            if let (true, Some(_), Some(entries)) = (reusable, &state.own, &state.dir) {
                let changed = entries.own.iter().filter(|(_, entry)| !entry.node.is_some_and(is_reusable));
                stale.extend(changed.map(|(name, _)| Stale::Entry(node.id, name.clone())));
                stale.insert(Stale::Dir(node.id));
            } else if let Some(origin) = node.origin.as_ref().filter(|origin| !reusable && is_reusable(origin.parent))
                && state.lookups > 0
            {
                // Dropping a directory's name drops everything beneath it. The parent's listing has the old id.
                stale.extend([Stale::Entry(origin.parent, origin.name.clone()), Stale::Dir(origin.parent)]);
            }
        }
        Vec::from_iter(stale)
    }

    /// The `opens` that the layer has inherited. The outer `None` means that it has inherited nothing.
    pub fn inherited_opens(&self) -> Option<Option<BorrowedFd<'_>>> {
        self.cached_reads.get().map(CachedReads::group)
    }

    /// The directories that need a fanotify mark, because the kernel now has pages of a file in them. They count as
    /// marked from now on. Call this once the kernel has forgotten the nodes that are not reusable.
    pub fn dirs_to_mark(&self) -> Vec<Arc<RelPath>> {
        let was_read = |node: &Node| {
            let state = node.state.read();
            let has_pages = state.first_read_epoch.is_some() && state.stat.kind() == Kind::File;
            state.lookups > 0 && has_pages && state.own.is_none()
        };
        let nodes = self.table.all().into_iter().filter(|node| was_read(node));
        let dirs = HashSet::from_iter(nodes.filter_map(|node| Some(node.origin.as_ref()?.parent)));
        let mark = |id| {
            let dir = self.table.get(id).ok()?;
            let mut state = dir.state.write();
            let entries = state.dir.as_mut()?;
            entries.source.clone().filter(|_| !std::mem::replace(&mut entries.is_marked, true))
        };
        dirs.into_iter().filter_map(mark).collect()
    }

    /// Saves the reusable nodes. Fails if the kernel still knows any other. The layer must not be used afterwards.
    pub fn save_nodes(&self, is_watched: impl Fn(Id) -> bool) -> io::Result<(SavedLayer, File)> {
        let (survey, file) = (self.survey(is_watched), self.table.node_file()?);
        let mut kept = HashSet::from_iter([ROOT]);
        for (node, is_reusable) in survey.values() {
            match (node.state.read().lookups, is_reusable) {
                (0, _) => {}
                (_, true) => _ = kept.insert(node.id),
                (_, false) => return Err(io::Error::other("the kernel still holds a file that has changed")),
            }
        }
        if kept.len() + file.count() > MAX_NODES {
            return Err(io::Error::other(format!("it has more than {MAX_NODES} files")));
        }
        let mut batch = Batch::default();
        for (node, _) in survey.values().filter(|(node, _)| kept.contains(&node.id)) {
            let state = node.state.read();
            let children = state.dir.iter().flat_map(|entries| {
                let owned = entries.own.iter().filter_map(|(name, entry)| Some((name, entry.node?)));
                entries.seen.iter().map(|(name, id)| (name, *id)).chain(owned)
            });
            let children = children.filter(|(_, id)| kept.contains(id) || !survey.contains_key(id));
            let stat = match &state.own {
                Some(_) => self.tree.stat(&node.tree_path()?)?.ok_or(io::ErrorKind::NotFound)?,
                None => state.stat,
            };
            batch.add(node, &state, stat, children.map(|(name, id)| (Bytes::new(name), id)).collect())?;
        }
        let partly_read = Vec::from_iter(self.pins.partly_read().into_iter().filter(|(id, _)| kept.contains(id)));
        let (file, index_at) = file.save(batch)?;
        let (next_high, hidden_inodes) = (self.table.next_high(), self.hidden_inodes.numbers());
        Ok((SavedLayer { index_at, next_high, hidden_inodes, partly_read }, file))
    }

    /// Those of `dirs` that the layer has dropped. This loads nothing.
    pub fn dropped(&self, mut dirs: Vec<Id>) -> io::Result<Vec<Id>> {
        self.table.node_file()?.remove_unloaded(&mut dirs);
        dirs.retain(|&dir| self.source_of(dir).is_none());
        Ok(dirs)
    }

    /// It also loads the directories above the loaded nodes.
    fn survey(&self, is_watched: impl Fn(Id) -> bool) -> Survey {
        let nodes = self.table.all();
        let mut survey = Survey::with_capacity_and_hasher(nodes.len(), Default::default());
        let mut chain = Vec::new();
        for node in nodes {
            let mut next = Some(node);
            // Entering each node at once ends the walk even if reused ids have made a loop.
            while let Some(node) = next.take().filter(|node| !survey.contains_key(&node.id)) {
                next = node.origin.as_ref().and_then(|origin| self.table.get(origin.parent).ok());
                survey.insert(node.id, (node.clone(), node.id == ROOT));
                chain.push(node);
            }
            while let Some(node) = chain.pop() {
                let parent = node.origin.as_ref().and_then(|origin| survey.get(&origin.parent));
                if let Some((parent, true)) = parent.filter(|_| node.id != ROOT)
                    && self.is_as_in_tree(parent, &node)
                    && (node.kind() != Kind::Dir || is_watched(node.id))
                {
                    survey.insert(node.id, (node, true));
                }
            }
        }
        survey
    }

    fn is_as_in_tree(&self, parent: &Node, node: &Node) -> bool {
        let Some(origin) = &node.origin else { return false };
        let parent_stat = parent.state.read().stat;
        let (seen, owned) = match &parent.state.read().dir {
            Some(entries) => {
                (entries.seen.get(&origin.name).copied(), entries.own.get(&origin.name).and_then(|entry| entry.node))
            }
            None => return false,
        };
        let state = node.state.read();
        match (&state.own, &state.dir) {
            (None, Some(_)) => seen == Some(node.id),
            // No watch reports a write to a file that is bind-mounted, or through a mapping that is open already.
            (None, None) if state.had_writer || !state.stat.shares_mount_with(&parent_stat) => false,
            // Nor one through another of the file's names. A file whose inode number was taken gets it back in the next
            // run.
            (None, None) => {
                let is_immutable =
                    || self.options.is_immutable.is_some_and(|is_immutable| is_immutable(&origin.path()));
                seen == Some(node.id) && node.id == state.stat.ino && (state.stat.nlink == 1 || is_immutable())
            }
            (Some(_), Some(entries)) => {
                let now = entries.source.as_ref().and_then(|path| self.tree.stat(path).ok()?);
                let was = state.source();
                owned == Some(node.id) && now.is_some_and(|now| (now.kind(), now.ino) == (Kind::Dir, was.ino))
            }
            (Some(_), None) => false,
        }
    }
}
