//! Starts a server on a connection that was parked, and stops one so that its connection can be parked.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::{Connection, Server};
use crate::error::{Context, Error, Result};
use crate::fuse::callers::Identity;
use crate::fuse::counts::Counts;
use crate::fuse::handover::has_requests;
use crate::fuse::invalidate::Invalidator;
use crate::fuse::watch::{Event, Watches};
use crate::layer::{Id, Layer, ROOT, Stale};
use crate::process;
use crate::sys::opens::fanotify;
use crate::sys::threads::detach;

/// The most bytes of events that are worth reading, and that one [`Watches::drain`] is sure to read.
const MAX_BACKLOG: u64 = 1 << 20;
/// How long the threads may take to read which nodes the kernel has forgotten.
const MAX_WAIT_FOR_FORGETS: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_micros(100);

/// What the next server needs besides the device.
pub struct ParkedServer {
    pub saved: SavedServer,
    /// The kernel goes on queueing the watches' events here.
    pub inotify: OwnedFd,
    /// The fanotify group for [`Layer::inherit`].
    pub opens: Option<OwnedFd>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedServer {
    init: Vec<u8>,
    watches: Vec<(Id, i32)>,
}

impl SavedServer {
    pub fn watched_dirs(&self) -> HashSet<Id> {
        self.watches.iter().map(|(dir, _)| *dir).collect()
    }

    pub fn watch_count(&self) -> usize {
        self.watches.len()
    }
}

impl Server {
    /// As [`Self::start`], for a mount that is to be parked. If it was `parked` before, `layer` must have inherited its
    /// nodes. On return the mount shows the layer over the tree as it is now.
    pub fn start_warm(
        layer: Arc<Layer>,
        device: OwnedFd,
        identity: Identity,
        counts: Arc<Counts>,
        parked: Option<ParkedServer>,
    ) -> Result<Self> {
        let (init, watches) = parked
            .map(|ParkedServer { saved, inotify, .. }| (saved.init, Watches::inherit(inotify, &saved.watches)))
            .unzip();
        let backlog = watches.as_ref().map(read_backlog).transpose()?;
        let invalidator = Invalidator::warm(layer.clone(), watches).context(|| "cannot watch the tree")?;
        let server =
            Self::start_on(Connection::Warm(init), invalidator, layer, device, identity, counts, Instant::now)?;
        if let Some(backlog) = backlog {
            server.invalidator.handle(|_| backlog);
            server.layer.observe_loaded_dirs();
            // The kernel has not seen the changes of a kept attempt.
            server.invalidate(&server.layer.evictions(|_| true));
        }
        // If this fails, `catch_up` still handles the events, before each step.
        let _ = server.invalidator.start_thread();
        Ok(server)
    }

    /// Makes the kernel forget what the attempt changed, and stops the threads. Returns the device, whose connection
    /// stays open. Nothing may be using the mount, whose root is `root`.
    pub fn park(mut self, root: &OwnedFd) -> io::Result<(OwnedFd, ParkedServer)> {
        // A run that never looked into the root has not watched it.
        if self.invalidator.watches().is_some_and(|watches| watches.is_watched(ROOT).is_none()) {
            self.invalidator.watch_root();
            self.invalidate(&[Stale::Dir(ROOT)]);
        }
        self.invalidator.stop();
        self.evict();
        let opens = self.mark_dirs(root).inspect_err(|error| tracing::debug!("cached files count as read: {error}"));
        // Marking has walked through the attempt's directories, and the kernel has cached their attributes again.
        self.evict();
        let handover = self.handover.take().ok_or(io::ErrorKind::Unsupported.into());
        let init = match handover.and_then(|handover| handover.end(&self.device, root)) {
            Ok(init) => init,
            Err(error) => {
                self.abandon();
                return Err(error);
            }
        };
        let Self { session, device, invalidator, layer, .. } = self;
        let _ = session.join();
        let watches = invalidator.watches().ok_or(io::ErrorKind::Unsupported)?;
        if watches.is_watched(ROOT) != Some(true) {
            return Err(io::Error::other("the tree cannot be watched"));
        }
        layer.dropped(watches.dirs())?.into_iter().for_each(|dir| watches.remove(dir));
        // A thread may have been handling the news that a marked directory was evicted.
        let opens = opens.ok().filter(|_| layer.dirs_to_mark().is_empty());
        let saved = SavedServer { init, watches: watches.all() };
        Ok((device, ParkedServer { saved, inotify: watches.as_fd().try_clone_to_owned()?, opens }))
    }

    /// For a mount that cannot be parked, and may not have been aborted. The threads end when the last use of it does.
    pub fn abandon(self) {
        self.gate.shut();
        self.layer.contents().freeze();
        detach("fuse-end", || self.join());
    }

    /// Returns the fanotify group that reports the opens of cached files.
    fn mark_dirs(&self, root: &OwnedFd) -> io::Result<OwnedFd> {
        let group = match self.layer.inherited_opens() {
            Some(group) => group.ok_or(io::ErrorKind::Unsupported)?.try_clone_to_owned()?,
            None => fanotify::init()?,
        };
        let paths = self.layer.dirs_to_mark().into_iter().map(|path| CString::new([&b"./"[..], &path].concat()));
        let paths = paths.collect::<Result<Vec<_>, _>>()?;
        if !paths.is_empty() {
            process::mark_dirs(group.as_fd(), root.as_fd(), &paths)?;
        }
        Ok(group)
    }

    fn evict(&self) {
        self.catch_up();
        let watches = self.invalidator.watches();
        self.invalidate(&self.layer.evictions(|dir| watches.and_then(|watches| watches.is_watched(dir)) == Some(true)));
        let started = Instant::now();
        while has_requests(&self.device) && self.check().is_ok() && started.elapsed() < MAX_WAIT_FOR_FORGETS {
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

/// The events since the mount was parked. Fails if they do not tell all that has changed.
fn read_backlog(watches: &Watches) -> Result<Vec<Event>> {
    let is_short = rustix::io::ioctl_fionread(watches).is_ok_and(|bytes| bytes <= MAX_BACKLOG);
    let events = is_short.then(|| watches.drain()).filter(|events| !events.contains(&Event::Overflow));
    let events = events.ok_or_else(|| Error::failed("too much has changed in the tree"))?;
    if events.contains(&Event::Lost(ROOT)) {
        Err(Error::failed("the tree has been moved or replaced"))
    } else {
        Ok(events)
    }
}
