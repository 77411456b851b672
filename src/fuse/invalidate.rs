//! Chooses how long the kernel may cache each reply (its TTL), and invalidates the kernel's caches when the tree
//! changes.
//!
//! Entries of a watched directory are cached indefinitely, and invalidated when inotify reports a change. Everything
//! else is cached briefly.
//!
//! An invalidation waits for kernel locks that a request may hold. So a request handler must not send one, except
//! through [`Invalidator::expire_attr`].

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::notify::Notifier;
use super::watch::{Event, Watches};
use crate::change::RelPath;
use crate::layer::{Id, Layer, ROOT, Stale};
use crate::sys::stat::{Stat, Time};

const LONG_TTL: Duration = Duration::from_secs(365 * 24 * 3600);
const SHORT_TTL: Duration = Duration::from_millis(100);
/// Watching starts only after this delay, because closing an inotify instance takes longer than a whole short run.
const WATCH_AFTER: Duration = Duration::from_millis(30);

pub struct Invalidator {
    layer: Arc<Layer>,
    watch_from: Instant,
    /// The directories that were read before then, each with the ctime that it had.
    read_early: Mutex<HashMap<Id, Option<Time>>>,
    notifier: OnceLock<Notifier>,
    /// Set on first use. It holds `None` if the system has no inotify instance left.
    watching: OnceLock<Option<Watching>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// Changes that a request discovered before any watch reported them.
    found: Mutex<Vec<Event>>,
    /// Held while events are handled, so that [`Self::catch_up`] cannot overtake the thread.
    handling: Mutex<()>,
    stopping: AtomicBool,
    has_answered: AtomicBool,
}

struct Watching {
    watches: Watches,
    wake: OwnedFd,
}

impl Invalidator {
    pub fn new(layer: Arc<Layer>) -> Self {
        let (read_early, notifier, watching, thread, found, handling, stopping, has_answered) = Default::default();
        let watch_from = Instant::now() + WATCH_AFTER;
        Self { layer, watch_from, read_early, notifier, watching, thread, found, handling, stopping, has_answered }
    }

    /// For a mount that is to be parked. It watches from the start, and goes on with `watches` if it was parked before.
    pub fn warm(layer: Arc<Layer>, watches: Option<Watches>) -> std::io::Result<Self> {
        let has_answered = watches.is_some().into();
        let watching = Some(Watching::new(watches.map_or_else(Watches::new, Ok)?)?).into();
        Ok(Self { watch_from: Instant::now(), watching, has_answered, ..Self::new(layer) })
    }

    /// As [`Self::watch_dir_for_ttl`], once no request is under way.
    pub fn watch_root(self: &Arc<Self>) {
        self.has_answered.store(true, Relaxed);
        self.watch_dir_for_ttl(ROOT);
    }

    pub fn watches(&self) -> Option<&Watches> {
        self.watching().map(|watching| &watching.watches)
    }

    pub fn connect(&self, notifier: Notifier) {
        let _ = self.notifier.set(notifier);
    }

    /// Starts watching `dir`, and returns the TTL for its entries. Call this before reading them, so that no change is
    /// missed.
    pub fn watch_dir_for_ttl(self: &Arc<Self>, dir: Id) -> Duration {
        let watched = self.watching().and_then(|watching| watching.watches.is_watched(dir)).unwrap_or_else(|| {
            let Some(path) = self.layer.source_of(dir) else { return true };
            // Never watch during the first request. The kernel discards a reply that a notification overtakes, and the
            // root has no permissions until its first reply arrives.
            if !self.has_answered.swap(true, Relaxed) || Instant::now() < self.watch_from {
                self.read_early.lock().entry(dir).or_insert_with(|| self.layer.ctime_in_tree(dir));
                return false;
            }
            let Some(watching) = self.watching.get_or_init(|| self.start().ok()) else { return false };
            let Ok(source) = self.layer.tree().dir(&path) else { return false };
            let watched = watching.watches.add(dir, &source);
            // It may have changed while it was not watched.
            let _ = Stat::of(&source).and_then(|now| self.layer.update_dir(dir, now));
            watched
        });
        if watched { LONG_TTL } else { SHORT_TTL }
    }

    /// Brings a node's attributes up to date, and returns their TTL.
    pub fn refresh_attr_for_ttl(self: &Arc<Self>, id: Id, is_dir: bool) -> Duration {
        // A file's cached attributes never go stale, because its next version gets a new node.
        let ttl = if is_dir { self.watch_dir_for_ttl(id) } else { LONG_TTL };
        if ttl == SHORT_TTL {
            let _ = self.layer.recheck_dir(id);
        }
        ttl
    }

    /// The TTL for the attributes of a node that a lookup or a listing found. Does not start watching it.
    pub fn found_attr_ttl(&self, is_dir: bool, id: Id) -> Duration {
        let watched = || self.watching().and_then(|watching| watching.watches.is_watched(id)) == Some(true);
        // The kernel validates a cached listing by the directory's mtime. Only a watch on that directory reports when
        // its entries change.
        if !is_dir || watched() || self.layer.source_of(id).is_none() { LONG_TTL } else { SHORT_TTL }
    }

    /// Removes the watch on a node that the kernel has forgotten, if the layer has dropped it too.
    pub fn forgotten(&self, id: Id) {
        if let Some(watching) = self.watching().filter(|_| !self.layer.knows(id)) {
            watching.watches.remove(id);
        }
    }

    /// Queues a recheck of a node that a request found to differ from the tree.
    pub fn found_stale(&self, id: Id) {
        if let (Some(watching), Some((dir, name))) = (self.watching(), self.layer.origin_of(id)) {
            self.found.lock().push(Event::Entry(dir, name.to_vec()));
            watching.wake();
        }
    }

    /// Makes all outside edits so far visible.
    pub fn catch_up(&self) {
        self.handle(Watches::drain);
        if Instant::now() < self.watch_from + SHORT_TTL {
            let (dirs, mut stale) = (self.read_early.lock().clone(), Vec::new());
            let _handling = self.handling.lock();
            for (dir, ctime) in dirs {
                if self.layer.ctime_in_tree(dir) != ctime || self.layer.has_outdated_file(dir) {
                    self.recheck_all_of(dir, &mut stale);
                }
            }
            self.invalidate(&stale);
        }
    }

    /// Handles the events that `read` returns.
    pub fn handle(&self, read: impl FnOnce(&Watches) -> Vec<Event>) {
        let Some(Watching { watches, .. }) = self.watching() else { return };
        let _handling = self.handling.lock();
        let mut events = read(watches);
        events.append(&mut self.found.lock());
        let mut stale = Vec::new();
        self.rewatch(watches, &events, &mut stale);
        for event in events {
            match event {
                Event::Entry(dir, name) => self.recheck(dir, &name, &mut stale),
                Event::Dir(dir) => {
                    let _ = self.layer.recheck_dir(dir);
                    stale.push(Stale::Dir(dir));
                }
                Event::Lost(_) | Event::Overflow => {}
            }
        }
        self.invalidate(&stale);
    }

    fn recheck(&self, dir: Id, name: &[u8], stale: &mut Vec<Stale>) {
        // The entry may be unreadable only for now, so the kernel must ask for it again.
        if self.layer.recheck(dir, name, stale).is_err() {
            stale.push(Stale::Entry(dir, name.into()));
        }
    }

    /// Renews the watch on every directory at or beneath one that `events` report as lost, and rechecks its entries. It
    /// takes them all in one pass, since removing a large tree loses every directory in it.
    fn rewatch(&self, watches: &Watches, events: &[Event], stale: &mut Vec<Stale>) {
        let mut tops: HashSet<Arc<RelPath>> = HashSet::default();
        for event in events {
            match *event {
                Event::Lost(dir) if watches.is_watched(dir).is_some() => match self.layer.source_of(dir) {
                    Some(path) => drop(tops.insert(path)),
                    // Its id may be reused by another directory, which must not appear to be watched.
                    None => watches.remove(dir),
                },
                Event::Overflow => drop(tops.insert(Arc::default())),
                _ => {}
            }
        }
        if tops.is_empty() {
            return;
        }
        let is_lost = |path: &Arc<RelPath>| tops.contains(path) || path.ancestors().any(|dir| tops.contains(&dir));
        for dir in watches.dirs() {
            let Some(path) = self.layer.source_of(dir).filter(is_lost) else { continue };
            watches.remove(dir);
            if let Ok(source) = self.layer.tree().dir(&path) {
                watches.add(dir, &source);
            }
            self.recheck_all_of(dir, stale);
        }
    }

    fn recheck_all_of(&self, dir: Id, stale: &mut Vec<Stale>) {
        let _ = self.layer.recheck_dir(dir);
        stale.push(Stale::Dir(dir));
        for name in self.layer.names_to_recheck(dir).unwrap_or_default() {
            self.recheck(dir, &name, stale);
        }
    }

    pub fn invalidate(&self, stale: &[Stale]) {
        if let Some(notifier) = self.notifier.get() {
            notifier.invalidate(stale);
        }
    }

    /// Makes the kernel write back a file's dirty pages, and drop its clean ones.
    pub fn flush(&self, id: Id) {
        self.invalidate(&[Stale::Bytes(id)]);
    }

    /// Makes the kernel request a node's attributes again. This touches no page, so it never blocks.
    pub fn expire_attr(&self, id: Id) {
        if let Some(notifier) = self.notifier.get() {
            notifier.expire_attr(id);
        }
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        // Waits for a start that is in progress, and prevents a later one.
        if let Some(watching) = self.watching.get_or_init(|| None) {
            watching.wake();
        }
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }

    fn watching(&self) -> Option<&Watching> {
        self.watching.get()?.as_ref()
    }

    fn start(self: &Arc<Self>) -> std::io::Result<Watching> {
        let watching = Watching::new(Watches::new()?)?;
        self.start_thread().map(|()| watching)
    }

    pub fn start_thread(self: &Arc<Self>) -> std::io::Result<()> {
        let invalidator = self.clone();
        *self.thread.lock() = Some(std::thread::Builder::new().name("watch".into()).spawn(move || invalidator.run())?);
        Ok(())
    }

    fn run(&self) {
        let Some(Watching { watches, wake }) = self.watching.wait() else { return };
        while !self.stopping.load(Relaxed) {
            let _ =
                rustix::event::poll(&mut [PollFd::new(watches, PollFlags::IN), PollFd::new(wake, PollFlags::IN)], None);
            let _ = rustix::io::read(wake, &mut [0; 8]);
            self.handle(Watches::drain);
        }
    }
}

impl Watching {
    fn new(watches: Watches) -> std::io::Result<Self> {
        Ok(Self { watches, wake: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)? })
    }

    fn wake(&self) {
        // The counter cannot overflow, which is the only way for this to fail.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}
