//! Keeps files of the tree readable after another program removes or replaces them, as an open or mapped file would be
//! on an ordinary filesystem. For example, `git gc` removes packs that a step has mapped.
//!
//! The kernel does not report opens and closes to this filesystem. So the layer *pins* the files that are most likely
//! to be in use, by holding a descriptor on each. The limit on open descriptors bounds how many it pins.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::layer::node::Id;
use crate::sys::dir::path_of;

/// The most files that are pinned merely for having been looked up.
const MAX_LOOKED_UP: usize = 32;
/// How many descriptors are never used for pins, however low the limit is.
const RESERVED: u64 = 128;

/// How many pins all layers of this process may hold together. `HELD` counts those that they do hold.
static BUDGET: LazyLock<usize> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit.saturating_sub(RESERVED) / 4).min(1024) as usize
});
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Why a file is pinned, weakest reason first. When the budget is used up, the oldest pin with the weakest reason is
/// evicted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// It may have been opened.
    LookedUp,
    /// Its reader may want the rest.
    PartlyRead,
    /// It is partly read, and it is a kind of file that is routinely replaced, such as a git pack.
    Immutable,
}

struct Pin {
    id: Id,
    /// How many more bytes must be read for the kernel to have them all.
    unread: u64,
    handle: OwnedFd,
}

impl Drop for Pin {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

/// A queue for each [`Reason`], oldest first.
#[derive(Default)]
pub struct Pins(Mutex<[VecDeque<Pin>; 3]>);

impl Pins {
    /// Records that `read` bytes were read from the node `id`, whose length is `size`. `open` opens the tree's file. It
    /// is called only if a new pin is needed.
    pub fn note(&self, id: Id, reason: Reason, (read, size): (u64, u64), open: impl FnOnce() -> Option<OwnedFd>) {
        let queues = &mut *self.0.lock();
        let found = position(queues, id);
        if reason == Reason::LookedUp && found.is_some() {
            return;
        }
        let pin = found.and_then(|(queue, at)| queues[queue].remove(at)).or_else(|| {
            let handle = (read < size && make_room(queues, reason)).then(open)??;
            HELD.fetch_add(1, Relaxed);
            Some(Pin { id, unread: size, handle })
        });
        let Some(mut pin) = pin else { return };
        pin.unread = pin.unread.saturating_sub(read);
        let reason = if pin.unread == 0 && reason == Reason::PartlyRead { Reason::LookedUp } else { reason };
        queues[reason as usize].push_back(pin);
        if queues[Reason::LookedUp as usize].len() > MAX_LOOKED_UP {
            queues[Reason::LookedUp as usize].pop_front();
        }
    }

    /// Opens the file that is pinned for the node `id`, even if another file now has its path.
    pub fn open(&self, id: Id) -> Option<io::Result<File>> {
        let queues = &*self.0.lock();
        let (queue, at) = position(queues, id)?;
        // Do not block: a named pipe may have replaced the file just before it was pinned.
        Some(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path_of(&queues[queue][at].handle)))
    }

    /// The pinned files that were read in part, each with the number of bytes that are left.
    pub fn partly_read(&self) -> Vec<(Id, u64)> {
        self.0.lock()[Reason::PartlyRead as usize..].iter().flatten().map(|pin| (pin.id, pin.unread)).collect()
    }

    pub fn release(&self, id: Id) {
        let queues = &mut *self.0.lock();
        if let Some((queue, at)) = position(queues, id) {
            queues[queue].remove(at);
        }
    }
}

fn position(queues: &[VecDeque<Pin>], id: Id) -> Option<(usize, usize)> {
    queues.iter().enumerate().find_map(|(queue, pins)| Some((queue, pins.iter().rposition(|pin| pin.id == id)?)))
}

fn make_room(queues: &mut [VecDeque<Pin>], reason: Reason) -> bool {
    HELD.load(Relaxed) < *BUDGET || queues[..=reason as usize].iter_mut().any(|pins| pins.pop_front().is_some())
}
