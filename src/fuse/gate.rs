//! Lets a savepoint be taken, or returned to, while processes are using the mount.
//!
//! Every request holds the gate open, so closing it waits for those under way and holds back the others.
//!
//! A process may hold a file open across a return, with pages of the discarded version in the kernel's cache. So each
//! file that a return changes gets a new *number*, by which the kernel knows it from then on. Requests under the old
//! number fail with `ESTALE`. Until then, a node's number is its id.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::layer::Id;

/// No node has this id, so the layer answers `ESTALE` for it.
const VOID: Id = 0;

#[derive(Default)]
pub struct Gate {
    requests: RwLock<()>,
    is_shut: AtomicBool,
    /// Spares the lock in a mount that never had a return.
    has_renumbered: AtomicBool,
    numbers: RwLock<Numbers>,
}

#[derive(Default)]
struct Numbers {
    current: HashMap<Id, u64>,
    /// Has the void numbers too, until the kernel forgets them.
    nodes: HashMap<u64, Id>,
}

impl Gate {
    pub fn enter(&self) -> RwLockReadGuard<'_, ()> {
        self.requests.read()
    }

    /// Nothing that waits for the kernel may be called until the result is dropped.
    pub fn close(&self) -> RwLockWriteGuard<'_, ()> {
        self.requests.write()
    }

    /// Fails every later request, so that none is acknowledged and then left out of the changes.
    pub fn shut(&self) {
        let _closed = self.close();
        self.is_shut.store(true, Relaxed);
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut.load(Relaxed)
    }

    /// Call this while the gate is closed.
    pub fn renumber(&self, renumbered: impl Iterator<Item = (Id, u64)>) {
        self.has_renumbered.store(true, Relaxed);
        let numbers = &mut *self.numbers.write();
        for (id, number) in renumbered {
            numbers.current.insert(id, number);
            numbers.nodes.insert(number, id);
        }
    }

    pub fn number_of(&self, id: Id) -> u64 {
        if self.has_renumbered.load(Relaxed) { self.numbers.read().current.get(&id).copied().unwrap_or(id) } else { id }
    }

    /// The node that a request is for. If `number` is void, that is a node that does not exist.
    pub fn node(&self, number: u64) -> Id {
        Some(self.node_even_if_void(number)).filter(|&id| self.number_of(id) == number).unwrap_or(VOID)
    }

    pub fn node_even_if_void(&self, number: u64) -> Id {
        let find = || self.numbers.read().nodes.get(&number).copied();
        self.has_renumbered.load(Relaxed).then(find).flatten().unwrap_or(number)
    }

    /// Call this when the kernel has forgotten `number`. `is_dropped` says whether the layer has dropped its node.
    pub fn forgotten(&self, number: u64, is_dropped: impl FnOnce(Id) -> bool) {
        if !self.has_renumbered.load(Relaxed) {
            return;
        }
        let Numbers { current, nodes } = &mut *self.numbers.write();
        let id = nodes.get(&number).copied().unwrap_or(number);
        if current.get(&id) != Some(&number) {
            nodes.remove(&number);
        }
        if is_dropped(id) {
            current.remove(&id).map(|number| nodes.remove(&number));
        }
    }
}
