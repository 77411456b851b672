//! Keeps files of the tree readable after they are removed or replaced outside, as an open or mapped file stays in a
//! plain directory. `git gc` does that to packs that a step has mapped.
//!
//! The kernel does not tell us when a file is opened or closed. So we hold a descriptor on the files that are most
//! likely to be in use, as many as the limit on descriptors leaves room for.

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
/// The descriptors that are left alone, however low the limit is.
const RESERVED: u64 = 128;

/// How many pins all the layers of this process may hold, and how many they do.
static BUDGET: LazyLock<usize> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit.saturating_sub(RESERVED) / 4).min(1024) as usize
});
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Why a file is pinned. When there is no room, the oldest pin with the weakest reason goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// It may have been opened.
    LookedUp,
    /// Its reader may want the rest.
    PartlyRead,
    /// Likewise, and such files are replaced as a matter of routine.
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
    /// Notes that `read` bytes of the node `id`, which has `size`, were read. `open` gives a handle on the tree's file,
    /// and is called only if that is to be pinned and is not yet.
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

    /// Opens the file that is pinned for the node `id`, whatever has its path now.
    pub fn open(&self, id: Id) -> Option<io::Result<File>> {
        let queues = &*self.0.lock();
        let (queue, at) = position(queues, id)?;
        // A named pipe may have taken the file's place just before it was pinned.
        Some(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path_of(&queues[queue][at].handle)))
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
