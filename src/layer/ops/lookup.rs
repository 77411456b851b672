//! Looks up nodes by name, and frees them when they are forgotten. A name that the layer does not own is checked
//! against the tree at every lookup.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use crate::change::{RelPath, Version};
use crate::layer::Layer;
use crate::layer::node::{Attr, Body, Entries, FirstRead, Id, Name, Node, Origin, ROOT, State};
use crate::layer::node_cache::file::INHERITED;
use crate::layer::tree::pins::Reason;
use crate::sys::dir::{Dir, is_absent};
use crate::sys::stat::{Kind, Stat};

const NAME_MAX: usize = 255;

impl Layer {
    /// Looks up `name` in `dir`. The node stays valid until a matching [`Self::forget`].
    pub fn lookup(&self, dir: Id, name: &[u8]) -> io::Result<Option<Attr>> {
        let dir = self.table.get(dir)?;
        // The node may be owned only because a return to a savepoint gave it a new mtime. That must not hide an
        // external edit that no watch has reported.
        if self.has_refreshed(&dir, name) {
            self.recheck(dir.id, name, &mut Vec::new())?;
        }
        let found = self.find(&dir, name, None, |node| (node.clone(), node.add_lookup()))?;
        Ok(found.map(|(node, attr)| {
            let source =
                Some(node.state.read()).filter(|state| matches!(state.body(), Body::Tree)).map(|state| *state.source());
            if let Some(source) = source.filter(|source| source.kind() == Kind::File) {
                self.pin(&node, &source, Reason::LookedUp, 0);
            }
            attr
        }))
    }

    fn has_refreshed(&self, dir: &Node, name: &[u8]) -> bool {
        let id = dir.state.read().dir.as_ref().and_then(|entries| entries.own.get(name)?.node);
        let node = id.and_then(|id| self.table.get(id).ok());
        node.is_some_and(|node| node.state.read().own.as_ref().is_some_and(|own| own.refreshed != 0))
    }

    /// Subtracts `count` from the lookup count, and frees the node if nothing else needs it.
    pub fn forget(&self, id: Id, count: u64) {
        let Ok(mut node) = self.table.get(id) else { return };
        {
            let mut state = node.state.write();
            state.lookups = state.lookups.saturating_sub(count);
            // The mark goes with the kernel's inode, even if a new lookup has overtaken this.
            state.dir.iter_mut().for_each(|entries| entries.is_marked = false);
            if node.origin.is_none() && state.lookups == 0 && state.is_unlinked() {
                self.table.remove(&node);
            }
        }
        while let Some(parent) = self.drop_if_unused(&node) {
            node = parent;
        }
    }

    /// The directory of the tree whose entries appear in `dir`.
    pub fn source_of(&self, dir: Id) -> Option<Arc<RelPath>> {
        self.table.get(dir).ok()?.state.read().dir.as_ref()?.source.clone()
    }

    /// Whether the layer still has the node.
    pub fn knows(&self, id: Id) -> bool {
        self.table.get(id).is_ok()
    }

    pub(in crate::layer) fn child(&self, dir: &Node, name: &[u8]) -> io::Result<Option<Arc<Node>>> {
        self.find(dir, name, None, Arc::clone)
    }

    /// Finds the node for `name` and calls `then` on it. The directory stays locked, so the node cannot be dropped
    /// meanwhile. `source` is the tree's directory, if the caller already has it open.
    pub(in crate::layer) fn find<T>(
        &self,
        dir: &Node,
        name: &[u8],
        source: Option<&Dir>,
        then: impl FnOnce(&Arc<Node>) -> T,
    ) -> io::Result<Option<T>> {
        check_name(name)?;
        let mut state = dir.state.write();
        let entries = state.entries_mut()?;
        if let Some(entry) = entries.own.get(name).filter(|entry| entry.overrides_tree()) {
            return Ok(entry.node.map(|id| self.table.get(id)).transpose()?.as_ref().map(then));
        }
        let Some(path) = entries.source.clone() else { return Ok(None) };
        let stat = self.stat_entry(&path, source, name)?;
        let node = match (self.keep_if_current(entries, name, stat.as_ref()), stat) {
            (Some(node), _) => node,
            (None, Some(stat)) => self.add_seen_node(dir.id, entries, path, name, stat),
            (None, None) => return Ok(None),
        };
        Ok(Some(then(&node)))
    }

    pub(in crate::layer) fn stat_entry(
        &self,
        dir: &RelPath,
        opened: Option<&Dir>,
        name: &[u8],
    ) -> io::Result<Option<Stat>> {
        let stat = match opened {
            _ if self.is_hidden(dir, name) => None,
            Some(opened) => opened.stat(name)?,
            None => self.tree.stat(&dir.join(name))?,
        };
        Ok(stat.filter(|stat| !self.hidden_inodes.contains(stat)))
    }

    /// Opens the tree's directory at `path`. Returns `None` if it no longer exists.
    pub(in crate::layer) fn open_source(&self, path: &RelPath) -> io::Result<Option<Dir>> {
        match self.tree.dir(path) {
            Err(error) if is_absent(&error) => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub(in crate::layer) fn add_seen_node(
        &self,
        dir: Id,
        entries: &mut Entries,
        path: Arc<RelPath>,
        name: &[u8],
        stat: Stat,
    ) -> Arc<Node> {
        self.observer.iter().for_each(|observer| observer(&path, name, &stat));
        let name = Name::from(name);
        let node = self.table.add_seen(Origin { parent: dir, dir: path, name: name.clone() }, stat);
        node.state.write().seen = self.epoch.load(Relaxed);
        if let Some(older) = entries.seen.insert(name, node.id) {
            self.retire(older);
        }
        node
    }

    /// Returns the seen node for `name` if it still matches the tree. Otherwise the node is retired. The kernel may
    /// have cached its size or pages, so another version of the file must never appear under the same id.
    pub(in crate::layer) fn keep_if_current(
        &self,
        entries: &mut Entries,
        name: &[u8],
        now: Option<&Stat>,
    ) -> Option<Arc<Node>> {
        let id = *entries.seen.get(name)?;
        if let (Ok(node), Some(now)) = (self.table.get(id), now) {
            let mut state = node.state.write();
            // A directory is identified by its path alone, so it stays current even if it was replaced.
            if (state.dir.is_some() && now.kind() == Kind::Dir) || Version::from(&state.stat).matches(now) {
                state.stat = *now;
                drop(state);
                return Some(node);
            }
        }
        entries.seen.remove(name);
        self.retire(id);
        None
    }

    /// Retires a seen node that has lost its name. It stays in the table while it is still in use.
    pub(in crate::layer) fn retire(&self, id: Id) {
        let Ok(node) = self.table.get(id) else { return };
        let state = node.state.read();
        self.remember_first_read(&node, &state);
        let mut beneath = seen_in(&state);
        if is_unused(&state) {
            self.remove_seen(&node);
        }
        drop(state);
        // The directory is gone. A file that was read beneath it is still the base for the next file at that path.
        while let Some(id) = beneath.pop() {
            let Ok(node) = self.table.get(id) else { continue };
            let state = node.state.read();
            self.remember_first_read(&node, &state);
            beneath.extend(seen_in(&state));
        }
    }

    /// The version at `path` that was read first, if its node has been retired or dropped since.
    pub(in crate::layer) fn first_read(&self, path: &RelPath) -> Option<Version> {
        let cached = self.cached_reads.get().and_then(|reads| reads.get(path, self.epoch.load(Relaxed)));
        let (cached, served) = (cached.map(|read| read.version), self.first_reads.get(path).map(|read| read.version));
        cached.filter(|version| version.size > 0).or(served).or(cached)
    }

    pub(in crate::layer) fn remember_first_read(&self, node: &Node, state: &State) {
        if let (Some(reads), Some(origin)) = (self.cached_reads.get(), &node.origin)
            && state.is_cached.swap(false, Relaxed)
        {
            reads.retire(origin.path(), node.id, Version::from(state.source()));
        }
        // The kernel sends no read request for an empty file. So any empty file that it has looked up may have been
        // read.
        let maybe_read = state.lookups > 0 && state.stat.kind() == Kind::File && state.source().size == 0;
        let maybe_read = maybe_read && state.seen != INHERITED;
        if let (Some(origin), Some(epoch)) = (&node.origin, state.first_read_epoch.or(maybe_read.then_some(state.seen)))
        {
            let version = Version::from(state.source());
            let mut first = self.first_reads.entry(origin.path()).or_insert(FirstRead { version, epoch });
            if first.version.size == 0 {
                first.version = version;
            }
        }
    }

    /// Drops `node` if it is unused. Then returns its parent, which may have become unused too.
    fn drop_if_unused(&self, node: &Arc<Node>) -> Option<Arc<Node>> {
        let origin = node.origin.as_ref().filter(|_| node.id != ROOT)?;
        // Check before locking the parent. Renames can move an owned directory above its original parent, which
        // reverses their lock order.
        if !is_unused(&node.state.read()) {
            return None;
        }
        let parent = self.table.get(origin.parent).ok().filter(|parent| !Arc::ptr_eq(parent, node));
        let mut parent_state = parent.as_ref().map(|parent| parent.state.write());
        let state = node.state.read();
        if !is_unused(&state) {
            return None;
        }
        if let Some(entries) = parent_state.as_mut().and_then(|parent| parent.dir.as_mut())
            && entries.seen.get(&origin.name) == Some(&node.id)
        {
            entries.seen.remove(&origin.name);
            if entries.seen.is_empty() {
                entries.seen.shrink_to_fit();
            }
            self.remember_first_read(node, &state);
        }
        self.remove_seen(node);
        drop(parent_state);
        parent
    }

    fn remove_seen(&self, node: &Arc<Node>) {
        if let (Some(reads), Some(origin)) = (self.cached_reads.get(), &node.origin)
            && let Some((path, cached)) = reads.take(node.id, || origin.path(), self.epoch.load(Relaxed))
        {
            // The inherited version is the oldest. As with any other, a later one takes the place of an empty one.
            let mut first = self.first_reads.entry(path).or_insert(cached);
            if cached.version.size > 0 {
                *first = FirstRead { epoch: cached.epoch.min(first.epoch), ..cached };
            }
        }
        self.pins.release(node.id);
        self.table.remove(node);
    }
}

fn seen_in(state: &State) -> Vec<Id> {
    state.dir.iter().flat_map(|entries| entries.seen.values().copied()).collect()
}

fn is_unused(state: &State) -> bool {
    state.lookups == 0 && state.own.is_none() && state.dir.as_ref().is_none_or(|entries| entries.seen.is_empty())
}

fn check_name(name: &[u8]) -> io::Result<()> {
    if name.len() > NAME_MAX {
        return Err(Errno::NAMETOOLONG.into());
    }
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        return Err(Errno::INVAL.into());
    }
    Ok(())
}
