//! Changes to names: create, link, remove and rename. Each checks all that can fail before it changes anything.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

use crate::change::MAX_DEPTH;
use crate::layer::attribution::SharedAuthors;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::node::{Attr, Body, Entry, Id, Name, Node, ROOT};
use crate::layer::{Layer, Process};
use crate::sys::stat::{Kind, Stat, Time};

/// A node to create.
#[derive(Clone, Copy, Debug, Default)]
pub struct NewNode<'a> {
    /// The type and the permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    /// For a symlink.
    pub target: &'a [u8],
}

/// What a rename does if the new name already exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

impl Layer {
    /// Creates a node in `dir`. This counts as a lookup. A node with no name (`O_TMPFILE`) is freed when it is
    /// forgotten, unless it was linked.
    pub fn create(&self, dir: Id, name: Option<&[u8]>, new: NewNode<'_>, process: &Process) -> io::Result<Attr> {
        let dir = self.table.get(dir)?;
        let mut tracker = self.tracker.lock();
        if let Some(name) = name {
            self.check_free(&dir, name)?;
            if Kind::of(new.mode) == Kind::Dir && self.ancestors(&dir).count() >= MAX_DEPTH {
                return Err(Errno::NAMETOOLONG.into());
            }
            let quota = &self.contents.quota;
            let admitted = quota.files.admit(1).and_then(|()| quota.size.spend(new.target.len() as u64));
            admitted.inspect_err(|_| self.note_refused_name(&mut tracker, &dir, name))?;
            self.prepare_change(&mut tracker, &dir)?;
        }
        let (parent, now) = (dir.state.read().stat, self.clock.now());
        let mut stat = Stat { mode: new.mode, uid: new.uid, gid: new.gid, mount: parent.mount, ..Stat::default() };
        (stat.rdev, stat.atime, stat.mtime, stat.ctime) = (new.rdev, now, now, now);
        if parent.mode & libc::S_ISGID != 0 {
            stat.gid = parent.gid;
            stat.mode |= if stat.kind() == Kind::Dir { libc::S_ISGID } else { 0 };
        }
        let body = match stat.kind() {
            Kind::File => Body::File(Arc::new(self.contents.empty())),
            Kind::Dir => Body::Dir,
            Kind::Symlink => Body::Symlink(new.target.into()),
            Kind::Special => Body::Special,
        };
        let node = self.create_node(&mut tracker, sized(stat, &body), body);
        if let Some(name) = name {
            let by = tracker.attribution.writer(process);
            self.attach(&mut tracker, &dir, name, &node, &by)?;
        }
        Ok(node.add_lookup())
    }

    /// Creates a hard link. This counts as a lookup.
    pub fn link(&self, id: Id, dir: Id, name: &[u8], process: &Process) -> io::Result<Attr> {
        let (node, dir) = (self.table.get(id)?, self.table.get(dir)?);
        self.check_free(&dir, name)?;
        if node.kind() == Kind::Dir {
            return Err(Errno::PERM.into());
        }
        if !node.attr().stat.shares_mount_with(&dir.attr().stat) {
            return Err(Errno::XDEV.into());
        }
        // Copy up first. The commit links these names to each other, but not to the other hard links of the tree's
        // file.
        let admitted = self.detach_from_tree(&node, process).and_then(|()| self.contents.quota.files.admit(1));
        let mut tracker = self.tracker.lock();
        if admitted.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSPC)) {
            self.note_refused_name(&mut tracker, &dir, name);
        }
        admitted?;
        self.prepare_change(&mut tracker, &dir)?;
        self.prepare_change(&mut tracker, &node)?;
        let by = tracker.attribution.writer(process);
        self.attach(&mut tracker, &dir, name, &node, &by)?;
        Ok(node.add_lookup())
    }

    /// Removes `name`. It must be an empty directory if `is_dir` is set, and must not be a directory otherwise.
    pub fn remove(&self, dir: Id, name: &[u8], is_dir: bool, process: &Process) -> io::Result<()> {
        let dir = self.table.get(dir)?;
        let mut tracker = self.tracker.lock();
        let node = self.child(&dir, name)?.ok_or(Errno::NOENT)?;
        self.check_removable(&dir, &node, is_dir)?;
        self.prepare_change(&mut tracker, &dir)?;
        self.prepare_change(&mut tracker, &node)?;
        self.before_last_unlink(&node, true);
        let by = tracker.attribution.writer(process);
        self.detach(&mut tracker, &dir, name, &node, &by)
    }

    /// Renames `from` to `to`. Fails with `ESTALE` if a node that would move has not been looked up. The caller then
    /// has an older version cached under that name, and would keep it under the new name.
    pub fn rename(&self, from: (Id, &[u8]), to: (Id, &[u8]), mode: RenameMode, process: &Process) -> io::Result<()> {
        let (from_dir, to_dir) = (self.table.get(from.0)?, self.table.get(to.0)?);
        let mut tracker = self.tracker.lock();
        let node = self.child(&from_dir, from.1)?.ok_or(Errno::NOENT)?;
        let other = self.child(&to_dir, to.1)?;
        let mut moving = std::iter::once(&node).chain(other.as_ref().filter(|_| mode == RenameMode::Exchange));
        if moving.any(|node| node.state.read().lookups == 0) {
            return Err(Errno::STALE.into());
        }
        if !from_dir.attr().stat.shares_mount_with(&to_dir.attr().stat) {
            return Err(Errno::XDEV.into());
        }
        match (&other, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(Errno::EXIST.into()),
            (Some(other), _) if other.id == node.id => return Ok(()),
            (None, RenameMode::Exchange) => return Err(Errno::NOENT.into()),
            _ => self.check_movable(&from_dir, &node, &to_dir)?,
        }
        match &other {
            Some(other) if mode == RenameMode::Exchange => self.check_movable(&to_dir, other, &from_dir)?,
            Some(other) => self.check_removable(&to_dir, other, node.kind() == Kind::Dir)?,
            None => self.check_free(&to_dir, to.1)?,
        }
        for node in [&from_dir, &to_dir, &node].into_iter().chain(&other) {
            self.prepare_change(&mut tracker, node)?;
        }
        let by = tracker.attribution.writer(process);
        self.detach(&mut tracker, &from_dir, from.1, &node, &by)?;
        if let Some(other) = &other {
            self.detach(&mut tracker, &to_dir, to.1, other, &by)?;
            match mode {
                RenameMode::Exchange => self.attach(&mut tracker, &from_dir, from.1, other, &by)?,
                _ => {
                    self.before_last_unlink(other, false);
                    self.note_replacement(&node, other);
                }
            }
        }
        self.attach(&mut tracker, &to_dir, to.1, &node, &by)
    }

    /// Saves the base of `node` and watches it for external readers. Call this when the node loses its last name.
    fn before_last_unlink(&self, node: &Node, deleting: bool) {
        self.save_base(node, deleting);
        if node.kind() == Kind::File && matches!(node.state.read().body(), Body::Tree) {
            self.watch_readers(node);
        }
    }

    /// `dir` and every directory above it, up to the root.
    pub(in crate::layer) fn ancestors(&self, dir: &Arc<Node>) -> impl Iterator<Item = Arc<Node>> {
        std::iter::successors(Some(dir.clone()), |dir| {
            Some(self.parent(dir)).filter(|parent| dir.id != ROOT && parent.id != dir.id)
        })
    }

    fn check_free(&self, dir: &Node, name: &[u8]) -> io::Result<()> {
        if self.child(dir, name)?.is_some() {
            return Err(Errno::EXIST.into());
        }
        let state = dir.state.read();
        if state.is_unlinked() {
            return Err(Errno::NOENT.into());
        }
        match &state.entries()?.source {
            Some(source) if !self.options.can_shadow_hidden && self.is_hidden(source, name) => {
                Err(Errno::ACCESS.into())
            }
            _ => Ok(()),
        }
    }

    fn check_removable(&self, dir: &Node, node: &Node, is_dir: bool) -> io::Result<()> {
        match (is_dir, node.kind() == Kind::Dir) {
            (true, false) => Err(Errno::NOTDIR.into()),
            (false, true) => Err(Errno::ISDIR.into()),
            _ if is_mount_point(dir, node) => Err(Errno::BUSY.into()),
            (true, true) if !self.names(node)?.is_empty() => Err(Errno::NOTEMPTY.into()),
            _ => Ok(()),
        }
    }

    fn check_movable(&self, dir: &Node, node: &Node, to_dir: &Arc<Node>) -> io::Result<()> {
        if node.kind() == Kind::Dir && self.ancestors(to_dir).any(|above| above.id == node.id) {
            return Err(Errno::INVAL.into());
        }
        let source = self.source_of(node.id);
        let holds_hidden = source.is_some_and(|dir| self.options.hidden.iter().any(|hidden| hidden.is_within(&dir)));
        if holds_hidden || is_mount_point(dir, node) { Err(Errno::BUSY.into()) } else { Ok(()) }
    }

    /// Links `node` into `dir` under the unused `name`. Both must have been through [`Self::prepare_change`].
    pub(in crate::layer) fn attach(
        &self,
        tracker: &mut ChangeTracker,
        dir: &Arc<Node>,
        name: &[u8],
        node: &Node,
        by: &SharedAuthors,
    ) -> io::Result<()> {
        self.clear_name_damage(dir, name);
        let name = Name::from(name);
        let was = dir.state.read().entries()?.own.get(&name).cloned().unwrap_or_default();
        tracker.set_entry(
            dir,
            &name,
            Some(Entry { node: Some(node.id), hides_tree_entry: was.hides_tree_entry, by: SharedAuthors::default() }),
        )?;
        self.relink(dir, node, 1, |own| {
            own.links.reserve_exact(usize::from(own.links.is_empty()));
            own.links.push((dir.id, name));
            own.by = was.by.then(&own.by).then(by);
        })
    }

    /// Unlinks `name` in `dir` from `node`. Both must have been through [`Self::prepare_change`].
    pub(in crate::layer) fn detach(
        &self,
        tracker: &mut ChangeTracker,
        dir: &Arc<Node>,
        name: &[u8],
        node: &Node,
        by: &SharedAuthors,
    ) -> io::Result<()> {
        self.clear_name_damage(dir, name);
        let mut left = Entry::default();
        self.relink(dir, node, -1, |own| {
            own.links.retain(|place| (place.0, &place.1[..]) != (dir.id, name));
            own.by = own.by.then(by);
            left.by = own.by.clone();
            if let Some(taken) = &mut own.taken {
                taken.moved.get_or_insert_with(Time::now);
            }
        })?;
        left.hides_tree_entry = dir.state.read().entries()?.own.get(name).is_some_and(|entry| entry.hides_tree_entry);
        let worth_keeping = left.hides_tree_entry || tracker.attribution.credits_another(&left.by);
        tracker.set_entry(dir, &name.into(), worth_keeping.then_some(left))
    }

    /// Applies `change` to the names of `node`, then updates link counts and timestamps.
    fn relink(
        &self,
        dir: &Node,
        node: &Node,
        step: i32,
        change: impl FnOnce(&mut crate::layer::node::OwnedState),
    ) -> io::Result<()> {
        let now = self.clock.now();
        let mut dir = dir.state.write();
        let mut state = node.state.write();
        let own = state.own_mut()?;
        let had = own.links.len() as u64;
        change(own);
        let names = own.links.len() as u32;
        if !matches!(own.body, Body::Tree) {
            self.contents.quota.files.replace(had, names.into());
        }
        if state.dir.is_some() {
            // Some filesystems give every directory a link count of 1, which must not drop to 0.
            if dir.stat.nlink > 1 {
                dir.stat.nlink = dir.stat.nlink.saturating_add_signed(step).max(2);
            }
        } else {
            state.stat.nlink = names;
        }
        (state.stat.ctime, dir.stat.mtime, dir.stat.ctime) = (now, now, now);
        Ok(())
    }
}

/// `stat`, with the size and link count that a new node with `body` has.
pub(in crate::layer) fn sized(stat: Stat, body: &Body) -> Stat {
    match body {
        Body::Dir => Stat { size: 4096, blocks: 8, nlink: 2, ..stat },
        Body::Symlink(target) => Stat { size: target.len() as u64, ..stat },
        _ => stat,
    }
}

fn is_mount_point(dir: &Node, node: &Node) -> bool {
    !node.attr().stat.shares_mount_with(&dir.attr().stat)
}
