//! Finds out which inherited files a step may have read from the kernel's cache, without any request.
//!
//! That matters once such a file is edited outside: a later change is then based on the old version, and conflicts. So
//! fanotify reports the files that are opened in the mount. Where it cannot, every cached file counts as read.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::file::INHERITED;
use crate::change::{RelPath, Version};
use crate::layer::node::{FirstRead, Id};
use crate::sys::opens::fanotify;

/// No other lock is taken while its own is held.
#[derive(Default)]
pub struct CachedReads {
    /// It has a mark on each directory of the mount that has an inherited file with cached pages.
    group: Option<OwnedFd>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The epoch in which each node was first opened.
    opened: HashMap<Id, u32>,
    /// The epoch in which events were first lost.
    lost: Option<u32>,
    /// The cached versions that have left the tree. A step can open each until the kernel forgets its node.
    outdated: HashMap<RelPath, (Id, Version)>,
}

impl CachedReads {
    /// Ignores what `group` has reported so far.
    pub fn new(group: Option<OwnedFd>) -> Self {
        group.iter().for_each(|group| fanotify::drain(group.as_fd(), |_| {}));
        Self { group, state: Mutex::default() }
    }

    pub fn group(&self) -> Option<BorrowedFd<'_>> {
        self.group.as_ref().map(AsFd::as_fd)
    }

    /// Notes that the inherited node `id` has left the tree, or the kernel's cache.
    pub fn retire(&self, path: RelPath, id: Id, version: Version) {
        self.state.lock().outdated.insert(path, (id, version));
    }

    /// The outdated version at `path`, if a step may have read it. `epoch` is the present one, here and below.
    pub fn get(&self, path: &RelPath, epoch: u32) -> Option<FirstRead> {
        let state = &mut *self.state.lock();
        let &(id, version) = state.outdated.get(path)?;
        self.as_read(state, id, version, epoch)
    }

    /// As [`Self::get`], once the kernel has forgotten the node `id`. Another node may get that id from now on.
    pub fn take(&self, id: Id, path: impl FnOnce() -> RelPath, epoch: u32) -> Option<(RelPath, FirstRead)> {
        let state = &mut *self.state.lock();
        let path = (!state.outdated.is_empty()).then(path)?;
        let &(_, version) = state.outdated.get(&path).filter(|(outdated, _)| *outdated == id)?;
        state.outdated.remove(&path);
        Some((path, self.as_read(state, id, version, epoch)?))
    }

    /// Forgets the outdated versions. Call this before the first step, which cannot read them.
    pub fn clear(&self) {
        self.state.lock().outdated.clear();
    }

    /// Dates the opens so far, before a savepoint.
    pub fn end_epoch(&self, epoch: u32) {
        self.read_events(&mut self.state.lock(), epoch);
    }

    /// Forgets the opens since the savepoint that ended the epoch `last`.
    pub fn forget_after(&self, last: u32) {
        let state = &mut *self.state.lock();
        self.read_events(state, u32::MAX);
        state.opened.retain(|_, epoch| *epoch <= last);
        state.lost.take_if(|epoch| *epoch > last);
    }

    fn as_read(&self, state: &mut State, id: Id, version: Version, epoch: u32) -> Option<FirstRead> {
        // As in a cold mount, looking an empty file up counts as reading it.
        if self.group.is_none() || version.size == 0 {
            return Some(FirstRead { version, epoch: INHERITED });
        }
        self.read_events(state, epoch);
        state.opened.get(&id).copied().into_iter().chain(state.lost).min().map(|epoch| FirstRead { version, epoch })
    }

    fn read_events(&self, state: &mut State, epoch: u32) {
        let Some(group) = self.group() else { return };
        // The handle of a file in a FUSE mount begins with the two halves of its node id.
        fanotify::drain(group, |handle| match handle.map(|handle| handle.as_chunks().0) {
            Some([high, low, ..]) => {
                let [high, low] = [high, low].map(|half| Id::from(u32::from_ne_bytes(*half)));
                state.opened.entry(high << 32 | low).or_insert(epoch);
            }
            _ => _ = state.lost.get_or_insert(epoch),
        });
    }
}
