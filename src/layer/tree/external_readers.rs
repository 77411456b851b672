//! Detects when another program opens a file in the tree that the attempt has replaced. That program may be building
//! from the old contents. Its output would then be out of date, yet newer than the attempt's file.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::change::RelPath;
use crate::sys::dir::{Dir, path_of};

/// Watching starts only after this delay, because closing an inotify instance takes longer than a whole short run.
const WATCH_AFTER: Duration = Duration::from_millis(30);
/// The most files that are watched. A build reads many files, and one event is enough to detect it.
const MAX_WATCHED: usize = 1024;

pub struct ExternalReaders {
    started: Instant,
    state: Arc<Mutex<State>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    inotify: Option<OwnedFd>,
    replaced: Vec<Replaced>,
    is_closed: bool,
    /// Opens that were read from inotify and not yet returned.
    opened: HashSet<RelPath>,
}

struct Replaced {
    path: RelPath,
    epoch: u32,
    watch: Option<i32>,
}

impl Default for ExternalReaders {
    fn default() -> Self {
        Self { started: Instant::now(), state: Arc::default(), threads: Mutex::default() }
    }
}

impl ExternalReaders {
    /// Watches the tree's file at `path`, which the layer itself no longer needs to open.
    pub fn watch(&self, tree: &Dir, path: RelPath, epoch: u32) {
        let mut state = self.state.lock();
        let count = state.replaced.len();
        if count == MAX_WATCHED {
            return;
        }
        state.replaced.push(Replaced { path, epoch, watch: None });
        let wait = WATCH_AFTER.saturating_sub(self.started.elapsed());
        if wait.is_zero() {
            state.add_watches(tree, count);
        } else if count == 0
            && let Ok(tree) = tree.dir(b"")
        {
            let state = self.state.clone();
            self.spawn(move || {
                std::thread::park_timeout(wait);
                state.lock().add_watches(&tree, 0);
            });
        }
    }

    /// Stops watching permanently. Closing inotify is slow, so it happens on a thread that is joined on drop.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        if let Some(inotify) = state.inotify.take() {
            self.spawn(move || drop(inotify));
        }
    }

    pub fn inotify(&self) -> Option<OwnedFd> {
        self.state.lock().inotify.as_ref()?.try_clone().ok()
    }

    fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        self.threads.lock().extend(std::thread::Builder::new().name("readers".into()).spawn(work));
    }

    /// Stops watching the files that were replaced after `epoch`.
    pub fn forget_after(&self, epoch: u32) {
        let State { inotify, replaced, opened, .. } = &mut *self.state.lock();
        for gone in replaced.extract_if(.., |replaced| replaced.epoch > epoch) {
            opened.remove(&gone.path);
            if let (Some(inotify), Some(watch)) = (&inotify, gone.watch) {
                // This fails if the one-shot watch has fired, because the kernel has then removed it.
                let _ = inotify::remove_watch(inotify, watch);
            }
        }
    }

    /// Returns the watched files that were opened since the last call, and watches them again.
    pub fn take_opened(&self, tree: &Dir) -> Vec<RelPath> {
        let mut state = self.state.lock();
        let State { inotify: Some(inotify), replaced, .. } = &mut *state else { return Vec::new() };
        let (mut buffer, mut opened) = ([MaybeUninit::uninit(); 4096], HashSet::default());
        let mut reader = inotify::Reader::new(&*inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            opened.extend(event.events().contains(ReadFlags::OPEN).then(|| event.wd()));
        }
        let mut paths = Vec::new();
        for replaced in replaced {
            if replaced.watch.take_if(|watch| opened.contains(watch)).is_some() {
                paths.push(replaced.path.clone());
            }
        }
        state.add_watches(tree, 0);
        paths.extend(state.opened.drain());
        paths
    }

    /// Calls `act`, which opens the files at `ours` in the tree. Those opens are not reported.
    pub fn excusing<T>(&self, tree: &Dir, ours: &HashSet<RelPath>, act: impl FnOnce() -> T) -> T {
        if ours.is_empty() {
            return act();
        }
        let (earlier, result) = (self.take_opened(tree), act());
        let meanwhile = self.take_opened(tree).into_iter().filter(|path| !ours.contains(path));
        self.state.lock().opened.extend(meanwhile.chain(earlier));
        result
    }
}

impl State {
    fn add_watches(&mut self, tree: &Dir, from: usize) {
        if self.inotify.is_none() && !self.is_closed {
            self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let Some(inotify) = &self.inotify else { return };
        for replaced in self.replaced.iter_mut().skip(from).filter(|replaced| replaced.watch.is_none()) {
            let Ok(file) = tree.node(&replaced.path) else { continue };
            replaced.watch = inotify::add_watch(inotify, path_of(&file), WatchFlags::OPEN | WatchFlags::ONESHOT).ok();
        }
    }
}

impl Drop for ExternalReaders {
    fn drop(&mut self) {
        self.close();
        for thread in self.threads.get_mut().drain(..) {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
