//! Listing directories ahead of a program that asks for their files one by one, as `git status` does.
//!
//! A listing hands the kernel dozens of entries in one round trip, but only a reader of the directory can ask for one.
//! So while lookups are dense, threads of ours read each directory that they fall in, through the mount. The lookup
//! that sets this off is answered only when the listing arrives, or its program would stay ahead of us. A run that
//! looks up little never gets here, and only for one that walks the tree is a directory listed before it is entered.
//!
//! A lookup that waits holds its directory's lock and its own name, and a listing can need either. So none waits once
//! the listing has begun, nor for longer than [`PATIENCE`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};

use crate::layer::{Id, Layer};
use crate::sys::dir::Dir;
use crate::sys::stop::{self, Orderly};

/// Lookups are dense from this many files within [`WINDOW`], until a whole window passes with none.
const DENSE: u32 = 100;
const WINDOW: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_millis(100);
/// A program that enters this many directories while lookups are dense is taken to be walking the tree.
const WALK: u32 = 48;
/// For each directory that a walk enters, up to this many of those that follow are listed too.
const BATCH: usize = 32;
/// A directory is listed after one lookup for each so many bytes of its size, so that a few in a huge one cost little.
const BYTES_PER_LOOKUP: u64 = 16 * 1024;

type Answer = Box<dyn FnOnce() + Send>;

pub struct Ahead {
    layer: Arc<Layer>,
    listers: usize,
    state: Mutex<State>,
    queued: Condvar,
    stopped: Condvar,
}

#[derive(Default)]
struct State {
    /// The mount's root, while a step runs.
    root: Option<Arc<Dir>>,
    threads: Vec<JoinHandle<()>>,
    window_start: Option<Instant>,
    in_window: u32,
    dense_until: Option<Instant>,
    /// How many directories were listed for a lookup since lookups became dense.
    entered: u32,
    /// For large directories that have not earned their listing yet.
    lookups: HashMap<Id, u64>,
    listed: HashSet<Id>,
    queue: VecDeque<Id>,
    waiting: HashMap<Id, (Instant, Vec<Answer>)>,
    is_timing: bool,
}

/// Lists ahead until this is dropped.
#[must_use]
pub struct Listing {
    ahead: Arc<Ahead>,
    _stops: Orderly,
}

impl Ahead {
    pub fn new(layer: Arc<Layer>, listers: usize) -> Self {
        Self { layer, listers, state: Mutex::default(), queued: Condvar::new(), stopped: Condvar::new() }
    }

    /// `root` is that of the mount.
    pub fn begin(self: &Arc<Self>, root: Dir) -> Listing {
        *self.state.lock() = State { root: Some(Arc::new(root)), ..State::default() };
        Listing { ahead: self.clone(), _stops: Orderly::begin() }
    }

    /// Whether lookups are dense, so that a directory which is listed now will probably be entered.
    pub fn is_dense(&self) -> bool {
        self.state.lock().dense_until.is_some_and(|until| Instant::now() < until)
    }

    /// Gives `answer` to a lookup that found a file in `dir`: now, or once the directory is being listed.
    pub fn found_file(self: &Arc<Self>, dir: Id, answer: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if let Some((_, answers)) = state.waiting.get_mut(&dir) {
            return answers.push(Box::new(answer));
        }
        let now = Instant::now();
        if state.root.is_none()
            || !state.count(now)
            || !self.is_worth_listing(&mut state, dir)
            || !self.has_threads(&mut state)
        {
            drop(state);
            return answer();
        }
        state.listed.insert(dir);
        state.entered += 1;
        state.waiting.insert(dir, (now + PATIENCE, vec![Box::new(answer)]));
        state.queue.push_back(dir);
        if !std::mem::replace(&mut state.is_timing, true) {
            self.stopped.notify_one();
        }
        drop(state);
        self.queued.notify_one();
    }

    /// Answers the lookups that wait for `dir` to be listed.
    pub fn release(&self, dir: Id) {
        let waiting = self.state.lock().waiting.remove(&dir);
        waiting.into_iter().flat_map(|(_, answers)| answers).for_each(|answer| answer());
    }

    fn is_worth_listing(&self, state: &mut State, dir: Id) -> bool {
        if state.listed.contains(&dir) {
            return false;
        }
        let needed = self.lookups_needed(dir);
        needed <= 1 || *state.lookups.entry(dir).and_modify(|count| *count += 1).or_insert(1) >= needed
    }

    fn lookups_needed(&self, dir: Id) -> u64 {
        self.layer.attr(dir).map_or(u64::MAX, |attr| attr.stat.size / BYTES_PER_LOOKUP)
    }

    /// Starts the threads if need be. The one that ends long waits comes first, so there is no lister without it.
    fn has_threads(self: &Arc<Self>, state: &mut State) -> bool {
        while state.threads.len() <= self.listers {
            let (ahead, job) = (self.clone(), if state.threads.is_empty() { Self::end_long_waits } else { Self::list });
            match std::thread::Builder::new().name("ahead".into()).spawn(move || job(&ahead)) {
                Ok(thread) => state.threads.push(thread),
                Err(_) => break,
            }
        }
        state.threads.len() > 1
    }

    fn list(&self) {
        let mut state = self.state.lock();
        while let Some(root) = state.root.clone() {
            let Some(dir) = state.queue.pop_front() else {
                self.queued.wait(&mut state);
                continue;
            };
            let is_walk = state.entered > WALK;
            drop(state);
            if is_walk {
                self.list_following(&root, dir);
            }
            self.list_one(&root, dir);
            state = self.state.lock();
        }
    }

    fn list_one(&self, root: &Dir, dir: Id) {
        // If it cannot be listed, its files are simply looked up one by one.
        let _ = self.layer.path_of(dir).and_then(|path| stop::hold_off(|| root.each_name(&path, |_| {})));
        self.release(dir);
    }

    /// Lists what a walk in order of names enters after it has left `dir`.
    fn list_following(&self, root: &Dir, dir: Id) {
        let Some((parent, name)) = self.layer.origin_of(dir) else { return };
        let mut next: Vec<_> = self.layer.known_dirs(parent, &name).into_iter().take(BATCH).rev().collect();
        for _ in 0..BATCH {
            let Some(dir) = next.pop() else { return };
            if self.lookups_needed(dir) <= 1 && self.state.lock().listed.insert(dir) {
                self.list_one(root, dir);
                next.extend(self.layer.known_dirs(dir, b"").into_iter().rev());
            }
        }
    }

    fn end_long_waits(&self) {
        let mut state = self.state.lock();
        while state.root.is_some() {
            match state.waiting.iter().map(|(&dir, &(until, _))| (until, dir)).min() {
                Some((until, dir)) if until <= Instant::now() => {
                    parking_lot::MutexGuard::unlocked(&mut state, || self.release(dir))
                }
                Some((until, _)) => _ = self.stopped.wait_until(&mut state, until),
                None => {
                    state.is_timing = false;
                    self.stopped.wait(&mut state);
                }
            }
        }
    }
}

impl State {
    /// Counts a lookup, and says whether they are dense.
    fn count(&mut self, now: Instant) -> bool {
        if self.window_start.is_none_or(|start| now - start > WINDOW) {
            (self.window_start, self.in_window) = (Some(now), 0);
        }
        self.in_window += 1;
        let is_dense = self.in_window >= DENSE || self.dense_until.is_some_and(|until| now < until);
        self.entered = if is_dense { self.entered } else { 0 };
        self.dense_until = is_dense.then(|| now + WINDOW);
        is_dense
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let State { threads, waiting, .. } = std::mem::take(&mut *self.ahead.state.lock());
        waiting.into_values().flat_map(|(_, answers)| answers).for_each(|answer| answer());
        self.ahead.queued.notify_all();
        self.ahead.stopped.notify_all();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
