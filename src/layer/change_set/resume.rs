//! Rebuilds a layer from a kept change set.
//!
//! The tree may have changed since the attempt was kept. Every base is restored unchanged, so that the commit still
//! detects each conflict. If a node that the changes need is gone from the tree, an unreadable placeholder is used.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use crate::change::{self, Altered, Base, Known, RelPath, RootChanges, Version};
use crate::error::{Context, Result};
use crate::layer::Layer;
use crate::layer::attribution::SharedAuthors;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::node::{Body, Node, OwnedState, ROOT};
use crate::layer::ops::names::sized;
use crate::sys::stat::{Kind, Stat};

impl Layer {
    /// Applies `changes` to a layer that has none.
    pub fn resume(&self, changes: &RootChanges) -> Result<()> {
        self.replay(changes)
            .context(|| format!("cannot continue the kept attempt on {}", self.root.path().display()))?;
        self.resume_damage(&changes.rules.damaged);
        Ok(())
    }

    fn replay(&self, changes: &RootChanges) -> io::Result<()> {
        if !changes.before.is_empty() || !changes.after.is_empty() {
            self.contents.continue_attempt();
        }
        changes.after.values().filter_map(|kept| kept.link).for_each(|link| _ = self.table.reserve_made(link));
        let superseded = self.superseded(changes)?;
        let before = changes.before.iter().filter(|(path, _)| !superseded.contains(path));
        let after =
            changes.after.iter().filter(|(_, kept)| kept.existing().is_none_or(|from| !superseded.contains(from)));
        let tracker = &mut *self.tracker.lock();
        let mut taken = BTreeMap::new();
        for (path, base) in before {
            taken.insert(path, self.take_at(tracker, path, base)?);
        }
        for (node, origin) in taken.values().filter_map(|node| Some((node, node.origin.as_ref()?))) {
            if node.id != ROOT {
                self.detach(tracker, &self.table.get(origin.parent)?, &origin.name, node, &SharedAuthors::default())?;
            }
        }
        let mut links: BTreeMap<u64, Arc<Node>> = BTreeMap::new();
        // Two nodes may both name one path as their origin. The one that still has the tree's contents gets the tree's
        // node.
        let moved: BTreeMap<_, _> =
            changes.after.values().filter_map(|kept| taken.remove_entry(kept.existing()?)).collect();
        let mut placed = Vec::new();
        for (path, kept) in after {
            let node = match kept.link.and_then(|link| links.get(&link)) {
                Some(linked) => linked.clone(),
                None => match kept.existing() {
                    Some(from) => moved.get(from).ok_or(Errno::INVAL)?.clone(),
                    None => self.recreate(tracker, kept, kept.from.as_ref().and_then(|from| taken.remove(from)))?,
                },
            };
            links.extend(kept.link.map(|link| (link, node.clone())));
            if let Some((parent, name)) = path.split() {
                let dir = self.dir_at(tracker, &parent)?;
                self.attach(tracker, &dir, name, &node, &SharedAuthors::default())?;
                if node.origin.is_none() {
                    let mount = dir.attr().stat.mount;
                    node.state.write().stat.mount = mount;
                }
            }
            placed.push((path, node, kept));
        }
        // Restore metadata last, because adding an entry updates its directory's timestamps.
        for (path, node, kept) in placed {
            restore_meta(&node, kept, is_in_place(changes, path, kept))?;
        }
        Ok(())
    }

    /// Returns the paths where the attempt changed only timestamps, and that were since edited or removed externally.
    /// The external edit wins.
    fn superseded<'a>(&self, changes: &'a RootChanges) -> io::Result<BTreeSet<&'a RelPath>> {
        let mut superseded = BTreeSet::new();
        for (path, kept) in &changes.after {
            if matches!(kept.body, change::Body::Existing { altered } if !altered.beyond_times())
                && is_in_place(changes, path, kept)
                && let Some((from, base)) = kept.existing().and_then(|from| changes.before.get_key_value(from))
                && !self.tree.stat(from)?.is_some_and(|now| base.version.matches(&now))
            {
                superseded.insert(from);
            }
        }
        Ok(superseded)
    }

    /// Takes over the node at `path` and restores its base. Call this before any name is changed.
    fn take_at(&self, tracker: &mut ChangeTracker, path: &RelPath, base: &Base) -> io::Result<Arc<Node>> {
        let node = match path.split() {
            Some((parent, name)) => {
                let dir = self.dir_at(tracker, &parent)?;
                self.child_or_placeholder(tracker, &dir, name, &base.version)?
            }
            None => self.table.get(ROOT)?,
        };
        self.prepare_change(tracker, &node)?;
        let saved = match &base.known {
            Known::Bytes(content) => Some(content.clone()),
            _ => None,
        };
        let mut state = node.state.write();
        let own = state.own_mut()?;
        own.by = SharedAuthors(Some(Arc::new(base.by.clone())));
        let taken = own.taken.as_mut().ok_or(Errno::INVAL)?;
        (taken.base, taken.saved, taken.at, taken.moved) = (base.version, saved, base.since, Some(base.since));
        drop(state);
        Ok(node)
    }

    fn dir_at(&self, tracker: &mut ChangeTracker, path: &RelPath) -> io::Result<Arc<Node>> {
        let any_dir = Version { mode: libc::S_IFDIR | 0o755, ..Version::default() };
        let mut dir = self.table.get(ROOT)?;
        for name in path.names() {
            dir = self.child_or_placeholder(tracker, &dir, name, &any_dir)?;
        }
        self.prepare_change(tracker, &dir)?;
        Ok(dir)
    }

    fn child_or_placeholder(
        &self,
        tracker: &mut ChangeTracker,
        dir: &Node,
        name: &[u8],
        like: &Version,
    ) -> io::Result<Arc<Node>> {
        if let Some(node) = self.child(dir, name)?.filter(|node| node.kind() == like.kind()) {
            return Ok(node);
        }
        let mut state = dir.state.write();
        let Version { ino, size, mode, mtime, ctime } = *like;
        let stat = Stat { ino, size, mode, mtime, ctime, nlink: 1, ..state.stat };
        let entries = state.entries_mut()?;
        let source = entries.source.clone().ok_or(Errno::INVAL)?;
        let node = self.add_seen_node(dir.id, entries, source, name, stat);
        drop(state);
        // Take it over now. Otherwise the next lookup would drop it, because the tree has no such entry.
        self.prepare_change(tracker, &node)?;
        Ok(node)
    }

    /// Recreates a node that has its own contents. It reuses the tree's node `began_as`, to keep that inode number.
    fn recreate(
        &self,
        tracker: &mut ChangeTracker,
        kept: &change::Node,
        began_as: Option<Arc<Node>>,
    ) -> io::Result<Arc<Node>> {
        let mut stat = Stat { mode: kept.meta.mode, ..Stat::default() };
        let body = match &kept.body {
            change::Body::File { content, size } => {
                let blob = self.contents.adopt(content, *size);
                (stat.size, stat.blocks) = (*size, blob.blocks());
                Body::File(Arc::new(blob))
            }
            change::Body::Symlink { target } => Body::Symlink(target[..].into()),
            change::Body::Special { rdev } => {
                stat.rdev = *rdev;
                Body::Special
            }
            change::Body::Dir | change::Body::Existing { .. } => Body::Dir,
        };
        let stat = sized(stat, &body);
        let Some(node) = began_as.filter(|node| node.kind() == stat.kind() && stat.kind() != Kind::Dir) else {
            // Hard links are told by their node's id. If that changed, every run would log them all again.
            let Some(id) = kept.link.filter(|&link| self.table.reserve_made(link) && self.table.get(link).is_err())
            else {
                return Ok(self.create_node(tracker, stat, body));
            };
            let node = Arc::new(Node::made(id, stat, OwnedState::new(self.epoch.load(Relaxed), body)));
            self.table.put_back(&node);
            return Ok(node);
        };
        let mut state = node.state.write();
        state.stat = Stat { ino: state.stat.ino, mount: state.stat.mount, ..stat };
        state.own_mut()?.body = body;
        drop(state);
        Ok(node)
    }
}

fn is_in_place(changes: &RootChanges, path: &RelPath, kept: &change::Node) -> bool {
    kept.existing().is_some_and(|from| changes.place_in_tree(path).as_ref() == Some(from))
}

fn restore_meta(node: &Node, kept: &change::Node, in_place: bool) -> io::Result<()> {
    let altered = match kept.body {
        change::Body::Existing { altered } => altered,
        _ => Altered { mode: true, owner: true, xattrs: true, times: true },
    };
    let state = &mut *node.state.write();
    let (stat, meta) = (&mut state.stat, &kept.meta);
    let own = state.own.as_deref_mut().ok_or(Errno::INVAL)?;
    own.by = SharedAuthors(Some(Arc::new(kept.by.clone())));
    if let Some(taken) = own.taken.as_mut().filter(|_| in_place) {
        taken.moved = None;
    }
    if altered.mode {
        stat.mode = meta.mode;
    }
    if altered.owner {
        (stat.uid, stat.gid) = (meta.uid, meta.gid);
    }
    if altered.xattrs {
        own.xattrs = Some(Arc::new(meta.xattrs.clone()));
    }
    if altered.times {
        (stat.atime, stat.mtime, own.retimed) = (meta.atime, meta.mtime, true);
    }
    Ok(())
}
