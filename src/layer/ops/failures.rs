//! Records a change that failed, and says which paths are damaged as a result.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::change::{Damage, RelPath};
use crate::layer::Layer;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::damage::{DamageMark, Subject};
use crate::layer::node::{Node, ROOT};
use crate::layer::storage::faults::DISK_HINT;
use crate::sys::stat::Kind;

/// With this many marks, a refused name gets one only if the tree had that name. No limit bounds the others, and they
/// hold back no change.
const MANY_MARKS: usize = 1000;

impl Layer {
    /// The damaged paths, as they are named now.
    pub fn damaged(&self) -> BTreeMap<RelPath, Damage> {
        let mut damaged = BTreeMap::new();
        let mut is_unknown = self.contents.faults.may_affect_any_path();
        for (subject, DamageMark { damage, node }) in self.damage.all() {
            is_unknown |= damage == Damage::Unknown;
            let paths = match (subject, node.upgrade()) {
                (Subject::Path(path), _) => vec![path],
                (Subject::Node(_), Some(node)) => self.current_paths(&node),
                (Subject::Name(_, name), Some(dir)) => {
                    self.current_paths(&dir).iter().map(|dir| dir.join(&name)).collect()
                }
                (_, None) => continue,
            };
            damaged.extend(paths.into_iter().map(|path| (path, damage)));
        }
        damaged.extend(is_unknown.then(|| (RelPath::root(), Damage::Unknown)));
        damaged
    }

    /// Records that a write to `node` was lost. No lock may be held.
    pub(in crate::layer) fn note_lost_write(&self, node: &Arc<Node>, error: &io::Error) {
        let (message, hint) = match node.tree_path() {
            Ok(path) if error.raw_os_error() == Some(libc::ESTALE) => (
                format!("{path} changed outside while a step was writing to it"),
                "run the command again, and leave that file alone meanwhile",
            ),
            _ => (format!("a write to the layer failed: {error}"), DISK_HINT),
        };
        self.contents.faults.record(message, hint, Some(error));
        let is_limit = error.raw_os_error() == Some(libc::ENOSPC) && self.contents.quota.check().is_err();
        self.mark_node(&mut self.tracker.lock(), node, if is_limit { Damage::Limit } else { Damage::LostWrite });
    }

    /// As [`Self::note_lost_write`], if a limit or the disk caused `error`. Any other is the caller's to handle.
    pub(in crate::layer) fn note_disk_fault(&self, node: &Arc<Node>, error: &io::Error) {
        if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EIO | libc::EROFS)) {
            self.note_lost_write(node, error);
        }
    }

    /// Records that a limit kept `name` from being made in `dir`.
    pub(in crate::layer) fn note_refused_name(&self, tracker: &mut ChangeTracker, dir: &Arc<Node>, name: &[u8]) {
        let was_in_tree = || {
            dir.state.read().entries().is_ok_and(|all| all.own.get(name).is_some_and(|entry| entry.hides_tree_entry))
        };
        if self.damage.count() < MANY_MARKS || was_in_tree() {
            // If this fails, the directory was removed outside, and no change can land at the name.
            let _ = self.mark_name(tracker, dir, name, Damage::Limit);
        }
    }

    /// Drops the mark of a name that was just made or removed.
    pub(in crate::layer) fn clear_name_damage(&self, dir: &Node, name: &[u8]) {
        if self.damage.count() > 0 {
            self.damage.remove(self.epoch.load(Relaxed), Subject::Name(dir.id, name.into()));
        }
    }

    /// Drops the marks of a file that was just truncated to nothing. Its lock may not be held.
    pub(in crate::layer) fn clear_damage(&self, node: &Node) {
        if self.damage.count() > 0 {
            let links = node.state.read().own.iter().flat_map(|own| own.links.clone()).collect::<Vec<_>>();
            let names = links.into_iter().map(|(dir, name)| Subject::Name(dir, name));
            for subject in names.chain([Subject::Node(node.id)]) {
                self.damage.remove(self.epoch.load(Relaxed), subject);
            }
            self.dirty.node(node.id);
        }
    }

    /// Puts back the marks of a kept change set, after its changes.
    pub(in crate::layer) fn resume_damage(&self, damaged: &BTreeMap<RelPath, Damage>) {
        let tracker = &mut *self.tracker.lock();
        let find = |path: &RelPath| {
            path.names().try_fold(self.table.get(ROOT).ok()?, |dir, name| self.child(&dir, name).ok().flatten())
        };
        for (path, &damage) in damaged {
            if let Some(node) = find(path).filter(|_| damage != Damage::Unknown) {
                self.mark_node(tracker, &node, damage);
                continue;
            }
            let place = path.split().and_then(|(dir, name)| Some((find(&dir)?, name)));
            let place = place.filter(|(dir, _)| dir.kind() == Kind::Dir);
            if place.is_none_or(|(dir, name)| self.mark_name(tracker, &dir, name, damage).is_err()) {
                self.add_mark(Subject::Path(path.clone()), Weak::new(), damage);
            }
        }
    }

    fn mark_node(&self, tracker: &mut ChangeTracker, node: &Arc<Node>, damage: Damage) {
        if self.prepare_change(tracker, node).is_ok() {
            return self.add_mark(Subject::Node(node.id), Arc::downgrade(node), damage);
        }
        // An external edit has retired the node, so only the name that it had can be marked.
        let Some(origin) = &node.origin else { return };
        if self.table.get(origin.parent).and_then(|dir| self.mark_name(tracker, &dir, &origin.name, damage)).is_err() {
            self.add_mark(Subject::Path(origin.path()), Weak::new(), damage);
        }
    }

    fn mark_name(&self, tracker: &mut ChangeTracker, dir: &Arc<Node>, name: &[u8], damage: Damage) -> io::Result<()> {
        self.prepare_change(tracker, dir)?;
        self.add_mark(Subject::Name(dir.id, name.into()), Arc::downgrade(dir), damage);
        Ok(())
    }

    fn add_mark(&self, subject: Subject, node: Weak<Node>, damage: Damage) {
        self.damage.add(self.epoch.load(Relaxed), subject, DamageMark { damage, node });
        // Every flush logs all the marks.
        self.dirty.note(|_| {});
    }

    /// The paths of an owned node: one for each of its hard links, and none if it was removed.
    fn current_paths(&self, node: &Node) -> Vec<RelPath> {
        if node.id == ROOT {
            return vec![RelPath::root()];
        }
        let links = |node: &Node| node.state.read().own.as_ref().map(|own| own.links.clone()).unwrap_or_default();
        let path_of = |(mut dir, name)| {
            let mut names = vec![name];
            while dir != ROOT {
                let (parent, name) = links(&*self.table.get(dir).ok()?).pop()?;
                names.push(name);
                dir = parent;
            }
            Some(names.iter().rev().fold(RelPath::root(), |path, name| path.join(name)))
        };
        links(node).into_iter().filter_map(path_of).collect()
    }
}
