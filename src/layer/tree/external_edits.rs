//! Updates the layer after another program edits the tree. An external edit is visible wherever the attempt has changed
//! nothing.

use std::io;
use std::sync::Arc;

use crate::layer::Layer;
use crate::layer::node::{Body, Id, Name, Node};
use crate::layer::stale::Stale;
use crate::sys::stat::{Kind, Stat, Time};

impl Layer {
    /// Compares the entry `name` of `dir` with the tree, and adds whatever the kernel must drop to `stale`.
    pub fn recheck(&self, dir: Id, name: &[u8], stale: &mut Vec<Stale>) -> io::Result<()> {
        let now = self.stat_in(dir, name)?;
        self.compare_entry(dir, name, now, stale)?;
        // No watch reports that a file has got another name, or was written through it.
        let linked = now.filter(|now| now.kind() != Kind::Dir && now.nlink > 1).and_then(|now| self.origin_of(now.ino));
        match linked.filter(|other| (other.0, &other.1[..]) != (dir, name)) {
            Some((dir, name)) => self.compare_entry(dir, &name, self.stat_in(dir, &name)?, stale),
            None => Ok(()),
        }
    }

    fn stat_in(&self, dir: Id, name: &[u8]) -> io::Result<Option<Stat>> {
        self.source_of(dir).map_or(Ok(None), |path| self.stat_entry(&path, None, name))
    }

    fn compare_entry(&self, dir: Id, name: &[u8], now: Option<Stat>, stale: &mut Vec<Stale>) -> io::Result<()> {
        let dir = self.table.get(dir)?;
        if self.source_of(dir.id).is_none() {
            return Ok(());
        }
        let entry = Stale::Entry(dir.id, name.into());
        let (owned, seen) = {
            let mut state = dir.state.write();
            let entries = state.entries_mut()?;
            let owned = entries.own.get(name).filter(|entry| entry.overrides_tree()).map(|entry| entry.node);
            let was = entries.seen.get(name).and_then(|id| self.attr_in_tree(*id));
            (owned, was.zip(self.keep_if_current(entries, name, now.as_ref())))
        };
        let (was, node) = match (owned, seen) {
            (Some(None), _) => return Ok(()),
            (Some(Some(id)), _) => {
                let node = self.table.get(id)?;
                if node.origin.as_ref().is_none_or(|origin| (origin.parent, &origin.name[..]) != (dir.id, name)) {
                    self.tracker.lock().masked.insert((dir.id, name.into()));
                    return Ok(());
                }
                (*node.clone().state.read().source(), node)
            }
            (None, Some(seen)) => seen,
            (None, None) => {
                stale.push(entry);
                return Ok(());
            }
        };
        if was.kind() == Kind::Dir {
            self.recheck_dir(node.id)?;
            stale.push(Stale::Dir(node.id));
            if now.is_none_or(|now| (now.ino, now.mount) != (was.ino, was.mount)) {
                stale.push(entry);
            }
        } else if owned.is_some() && self.release_if_only_retimed(&dir, name, &node, now.as_ref())? {
            stale.push(entry);
        } else if was.kind() == Kind::File && matches!(node.state.read().body(), Body::Tree) {
            // A write through `mmap`, or within one clock tick, may leave the version unchanged. So drop the pages
            // anyway.
            stale.push(Stale::Bytes(node.id));
        }
        Ok(())
    }

    /// Updates a directory's attributes from the tree, except those that the attempt has changed.
    pub fn recheck_dir(&self, id: Id) -> io::Result<()> {
        let Some(path) = self.source_of(id) else { return Ok(()) };
        let Some(now) = self.tree.stat(&path)?.filter(|now| now.kind() == Kind::Dir) else { return Ok(()) };
        self.update_dir(id, now)
    }

    /// As [`Self::recheck_dir`], where the status of the tree's directory is at hand.
    pub fn update_dir(&self, id: Id, now: Stat) -> io::Result<()> {
        let node = self.table.get(id)?;
        let mut guard = node.state.write();
        let state = &mut *guard;
        let Some(own) = &mut state.own else {
            state.stat = now;
            return Ok(());
        };
        let Some(taken) = own.taken.as_mut().filter(|taken| taken.source.ctime != now.ctime) else { return Ok(()) };
        let (shown, was) = (&mut state.stat, &mut taken.source);
        let follows_tree = (shown.mode, shown.uid, shown.gid) == (was.mode, was.uid, was.gid);
        let is_base_changed = follows_tree && (was.mode, was.uid, was.gid) != (now.mode, now.uid, now.gid);
        if follows_tree {
            (shown.mode, shown.uid, shown.gid) = (now.mode, now.uid, now.gid);
            (was.mode, was.uid, was.gid, taken.base.mode) = (now.mode, now.uid, now.gid, now.mode);
        }
        shown.nlink = shown.nlink.saturating_add(now.nlink).saturating_sub(was.nlink).max(1);
        if !own.retimed {
            shown.mtime = shown.mtime.max(now.mtime);
        }
        (shown.ctime, was.ctime, was.nlink) = (now.ctime, now.ctime, now.nlink);
        drop(guard);
        if is_base_changed {
            self.dirty.node(id);
        }
        Ok(())
    }

    /// The directory and name under which a node was found in the tree.
    pub fn origin_of(&self, id: Id) -> Option<(Id, Name)> {
        self.table.get(id).ok()?.origin.as_ref().map(|origin| (origin.parent, origin.name.clone()))
    }

    /// Returns every name in `dir` that the kernel may have cached as present or absent. Used when events were lost.
    pub fn names_to_recheck(&self, dir: Id) -> io::Result<Vec<Name>> {
        let dir = self.table.get(dir)?;
        let mut names = self.names(&dir)?;
        names.extend(dir.state.read().entries()?.seen.keys().cloned());
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// The ctime that the directory `dir` has in the tree now.
    pub fn ctime_in_tree(&self, dir: Id) -> Option<Time> {
        Some(self.tree.stat(&self.source_of(dir)?).ok()??.ctime)
    }

    /// Whether a file that was seen in `dir` is no longer as it was then.
    pub fn has_outdated_file(&self, dir: Id) -> bool {
        let seen = self.table.get(dir).and_then(|dir| Ok(dir.state.read().entries()?.seen.clone()));
        seen.unwrap_or_default().into_iter().any(|(name, id)| {
            let was = self.attr_in_tree(id).filter(|was| was.kind() != Kind::Dir);
            was.is_some_and(|was| self.stat_in(dir, &name).ok().flatten().is_none_or(|now| now.ctime != was.ctime))
        })
    }

    fn attr_in_tree(&self, id: Id) -> Option<Stat> {
        Some(self.table.get(id).ok()?.state.read().stat)
    }

    /// Releases an owned node if the attempt changed only its timestamps and it was edited externally. New timestamps
    /// alone must not hide an external edit. Returns whether the node was released.
    fn release_if_only_retimed(
        &self,
        dir: &Arc<Node>,
        name: &[u8],
        node: &Arc<Node>,
        now: Option<&Stat>,
    ) -> io::Result<bool> {
        let mut tracker = self.tracker.lock();
        self.prepare_change(&mut tracker, node)?;
        let mut state = node.state.write();
        let (shown, was) = (state.stat, *state.source());
        let own = state.own_mut()?;
        let untouched = matches!(own.body, Body::Tree)
            && own.xattrs.is_none()
            && own.links == [(dir.id, name.into())]
            && own.edited == 0
            && (shown.mode, shown.uid, shown.gid) == (was.mode, was.uid, was.gid);
        if !untouched || now.is_some_and(|now| crate::change::Version::from(&was).matches(now)) {
            return Ok(false);
        }
        self.remember_first_read(node, &state);
        // Retire the node. The extra lookup reserves its id permanently, because a return to a savepoint may restore
        // it.
        (state.own, state.stat) = (None, was);
        state.lookups += 1;
        drop(state);
        tracker.set_entry(dir, &name.into(), None)?;
        Ok(true)
    }
}
