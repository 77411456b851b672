//! Tracks what has changed in a layer since its last flush, so that a flush costs only that.
//!
//! A change of names or metadata is noted while the change tracker is locked. A change of contents is noted once it is
//! done, with no lock held, and before it is acknowledged. A flush locks both the tracker and this set. So it sees no
//! half of a rename, and no write without those that were acknowledged before it began.

use foldhash::HashSet;
use parking_lot::{Mutex, MutexGuard};

use super::node::{Id, Name};
use crate::change::RelPath;

/// Called at the first change after a flush. It must not call the layer.
pub type Waker = Box<dyn Fn() + Send + Sync>;

/// Notes nothing until it has a waker.
#[derive(Default)]
pub struct Dirty(Mutex<DirtyState>);

#[derive(Default)]
pub struct DirtyState {
    waker: Option<Waker>,
    /// The waker has been called since the last flush.
    pub is_dirty: bool,
    pub set: DirtySet,
}

#[derive(Default)]
pub struct DirtySet {
    /// The log may differ from the layer anywhere.
    pub everything: bool,
    /// Nodes whose contents or metadata changed.
    pub nodes: HashSet<Id>,
    /// Names that now lead to another node, or to none. Every path beneath them may have changed.
    pub names: HashSet<(Id, Name)>,
    /// The paths in the tree of nodes that the layer no longer owns.
    pub released: Vec<RelPath>,
    /// Large files that the last flush did not compare with their bases, because they were still being written.
    pub uncompared: HashSet<Id>,
}

impl Dirty {
    pub fn start(&self, waker: Waker, everything: bool) {
        let set = DirtySet { everything, ..DirtySet::default() };
        *self.0.lock() = DirtyState { waker: Some(waker), is_dirty: false, set };
    }

    pub fn stop(&self) {
        *self.0.lock() = DirtyState::default();
    }

    pub fn lock(&self) -> MutexGuard<'_, DirtyState> {
        self.0.lock()
    }

    pub fn node(&self, id: Id) {
        self.note(|set| _ = set.nodes.insert(id));
    }

    pub fn name(&self, dir: Id, name: &Name) {
        self.note(|set| _ = set.names.insert((dir, name.clone())));
    }

    pub fn note(&self, add: impl FnOnce(&mut DirtySet)) {
        let DirtyState { waker: Some(waker), is_dirty, set } = &mut *self.0.lock() else { return };
        add(set);
        if !std::mem::replace(is_dirty, true) {
            waker();
        }
    }
}
