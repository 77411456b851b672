//! Ends the mounts after the caller has gone on. Unmounting, and freeing the layers, take time in proportion to their size.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use super::{Mounted, Mounts};
use crate::fuse::Server;
use crate::process::EndingNamespace;
use crate::sys::linger::Lingerer;
use crate::sys::threads::detach;

/// How long the background work waits. A process that is about to exit never begins it, which saves it about a
/// millisecond.
const DELAY: Duration = Duration::from_millis(100);

/// Mounts that are being ended, and whose layers no longer change. Dropping it waits until they are gone.
pub struct Unmounting {
    _parts: (EndingNamespace, Mounted),
}

impl Mounted {
    /// As dropping it, but the caller can do other work while the kernel takes the mounts down.
    pub fn begin_to_unmount(mut self) -> Option<Unmounting> {
        // The others must still be served, or have files in the attempt's folder, until they are gone.
        let is_plain = self.lease.is_none() && self.throwaway.is_none();
        let can_begin = |mounts: &mut Mounts| is_plain && matches!(mounts, Mounts::InPlace(it) if it.can_abort());
        (self.socket_thread, self.flusher) = (None, None);
        let Some(Mounts::InPlace(namespace)) = self.mounts.take_if(can_begin) else { return None };
        self.layers.iter().for_each(|layer| layer.stop_watching());
        self.servers.iter().for_each(|server| server.gate().shut());
        self.servers.iter().for_each(Server::wait_for_helpers);
        Some(Unmounting { _parts: (namespace.begin_to_end(), self) })
    }

    /// As dropping it, but what is slow happens on another thread, or after this process has exited. On return nothing
    /// is written any more to the attempt's log, or to what that names.
    pub fn end_in_background(mut self) {
        // Parking must be done before the next run looks for the mount, and a home must be kept before its folder moves.
        if self.lease.is_some() || self.throwaway.iter().any(|throwaway| throwaway.home().is_some()) {
            return;
        }
        // The other kinds leave a mount point behind if this process exits first.
        let (Some(Mounts::InPlace(namespace)), Some(flusher)) = (&self.mounts, &self.flusher) else { return };
        let mut slow: Vec<OwnedFd> = (0..).map_while(|index| namespace.open_mount(index).ok()).collect();
        let throwaway = self.throwaway.iter().flat_map(|throwaway| throwaway.servers());
        slow.extend(self.servers.iter().chain(throwaway).filter_map(|server| server.inotify()));
        slow.extend(self.layers.iter().filter_map(|layer| layer.inotify()));
        self.servers.iter().for_each(|server| server.gate().shut());
        flusher.stop();
        // An outside edit would otherwise give the flusher something to log when it is dropped.
        self.layers.iter().for_each(|layer| layer.stop_tracking_changes());
        self.contents.freeze();
        (self.socket_thread, self.step_socket, self.proxy) = (None, None, None);
        let lingerer = Lingerer::start(&Vec::from_iter(slow.iter().map(AsFd::as_fd)));
        detach("unmount", move || {
            std::thread::sleep(DELAY);
            drop((slow, self, lingerer));
        });
    }
}
