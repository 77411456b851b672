//! Prefetches whole directories for a program that looks up their files one by one, as `git status` does.
//!
//! One `readdirplus` reply gives the kernel dozens of entries, but the kernel sends that request only when a process
//! reads the directory. So during a burst of lookups, a [`HelperPool`] reads each directory that they fall in, through the
//! mount. The reply to the lookup that triggered this is delayed until the listing arrives. Otherwise the program would
//! outrun the prefetch.
//!
//! A run with few lookups prefetches nothing. A directory is prefetched before it is entered only if the program is
//! walking the tree.
//!
//! A delayed lookup holds the kernel's locks on its directory and its name, and a listing can need either. To avoid a
//! deadlock, lookups are answered as soon as the listing begins, or after [`MAX_WAIT`] at the latest.
//!
//! A lookup for `open` with `O_CREAT`, as by `>>`, locks its directory exclusively. Its listing can never begin, and the
//! request does not say so. So after a listing has been blocked, the lookups in the next directories are not delayed.

mod lookup_rate;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};
use rustix::fs::{Mode, OFlags, RawDir, ResolveFlags};
use rustix::io::Errno;

use self::lookup_rate::LookupRate;
use crate::layer::{Id, Layer};
use crate::process::{self, HelperPool};
use crate::sys::threads::spawn;

const MAX_WAIT: Duration = Duration::from_millis(100);
/// A listing that a helper has asked for, and that has not begun after this long, counts as blocked.
const BLOCKED_AFTER: Duration = Duration::from_millis(10);
/// How many directories are listed with no delay after a listing was blocked. It doubles each time, up to the end.
const UNDELAYED: RangeInclusive<u32> = 32..=1024;
/// A program that enters this many directories while lookups are dense is taken to be walking the tree.
const WALK: u32 = 48;
/// For each directory that a walk enters, up to this many of those that follow are listed too.
const BATCH: usize = 48;
/// How many of those a helper lists in one call. A call costs about as much as listing a small directory.
const DIRS_PER_CALL: usize = 8;
/// A directory is prefetched after one lookup per this many bytes of its size. So a few lookups in a huge directory do
/// not list all of it.
const BYTES_PER_LOOKUP: u64 = 16 * 1024;

type DeferredReply = Box<dyn FnOnce() + Send>;

pub struct Prefetcher {
    layer: Arc<Layer>,
    listers: usize,
    /// Gives the time of a lookup.
    clock: fn() -> Instant,
    state: Mutex<State>,
    queued: Condvar,
    stopped: Condvar,
    /// Ends the helpers of the last step. That is slow, since each frees its copy of this process's memory.
    reaper: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    /// Lists paths beneath the mount's root, while a step runs.
    root: Option<Arc<HelperPool>>,
    threads: Vec<JoinHandle<()>>,
    rate: LookupRate,
    /// How many directories were listed for a lookup since lookups became dense.
    entered: u32,
    /// Lookup counts of the large directories that have had too few to be prefetched.
    lookups: HashMap<Id, u64>,
    listed: HashSet<Id>,
    /// Those of `listed` that a walk is expected to enter, and whose listing has not begun.
    claimed: HashSet<Id>,
    queue: VecDeque<Id>,
    waiting: HashMap<Id, Waiting>,
    is_timing: bool,
    /// How many more directories are listed with no delay, and how many that began with.
    undelayed: u32,
    last_undelayed: u32,
}

/// The delayed lookups in one directory.
struct Waiting {
    until: Instant,
    /// A helper has been asked to list it.
    is_asked: bool,
    answers: Vec<DeferredReply>,
}

/// Keeps prefetching enabled until it is dropped.
#[must_use]
pub struct PrefetchGuard {
    prefetcher: Arc<Prefetcher>,
}

impl Prefetcher {
    pub fn new(layer: Arc<Layer>, listers: usize, clock: fn() -> Instant) -> Self {
        let (state, queued, stopped, reaper) = Default::default();
        Self { layer, listers, clock, state, queued, stopped, reaper }
    }

    /// Enables prefetching. `root` is the root directory of the mount.
    pub fn begin(self: &Arc<Self>, root: OwnedFd) -> PrefetchGuard {
        *self.state.lock() =
            State { root: Some(Arc::new(HelperPool::new(root, read_directories))), ..State::default() };
        PrefetchGuard { prefetcher: self.clone() }
    }

    /// Waits until no helper of an ended step holds the mount.
    pub fn wait_for_helpers(&self) {
        self.reaper.lock().take().into_iter().for_each(|thread| _ = thread.join());
    }

    fn end_in_background(&self, helpers: Arc<HelperPool>) {
        self.wait_for_helpers();
        *self.reaper.lock() = spawn("reaper", move || drop(helpers)).ok();
    }

    /// Whether lookups are dense, so that a directory which is listed now will probably be entered.
    pub fn is_dense(&self) -> bool {
        self.state.lock().rate.is_dense((self.clock)())
    }

    /// Handles a lookup that found a file in `dir`. Calls `answer` now, or once the directory is being listed.
    pub fn found_file(self: &Arc<Self>, dir: Id, answer: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if let Some(waiting) = state.waiting.get_mut(&dir) {
            return waiting.answers.push(Box::new(answer));
        }
        let is_dense = state.root.is_some() && state.count((self.clock)());
        let is_claimed = state.claimed.remove(&dir);
        if !is_claimed {
            if !is_dense || !self.is_worth_listing(&mut state, dir) || !self.has_threads(&mut state) {
                drop(state);
                return answer();
            }
            state.listed.insert(dir);
            state.entered += 1;
            state.queue.push_back(dir);
            self.queued.notify_one();
        }
        if let Some(left) = state.undelayed.checked_sub(1) {
            state.undelayed = left;
            drop(state);
            return answer();
        }
        let until = Instant::now() + if is_claimed { BLOCKED_AFTER } else { MAX_WAIT };
        state.waiting.insert(dir, Waiting { until, is_asked: is_claimed, answers: vec![Box::new(answer)] });
        if !std::mem::replace(&mut state.is_timing, true) {
            self.stopped.notify_one();
        }
    }

    /// Answers the lookups that wait for `dir` to be listed.
    pub fn release(&self, dir: Id) {
        let waiting = {
            let mut state = self.state.lock();
            state.claimed.remove(&dir);
            state.waiting.remove(&dir)
        };
        waiting.into_iter().flat_map(|waiting| waiting.answers).for_each(|answer| answer());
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

    /// Starts the threads if necessary, and returns whether a lister is running. The timeout thread starts first, so
    /// that no lister runs without it.
    fn has_threads(self: &Arc<Self>, state: &mut State) -> bool {
        while state.threads.len() <= self.listers {
            let (prefetcher, job) =
                (self.clone(), if state.threads.is_empty() { Self::end_long_waits } else { Self::list });
            match std::thread::Builder::new().name("prefetch".into()).spawn(move || job(&prefetcher)) {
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
            if let Some(waiting) = self.state.lock().waiting.get_mut(&dir) {
                (waiting.until, waiting.is_asked) = (Instant::now() + BLOCKED_AFTER, true);
            }
            self.list_all(&root, &[dir]);
            state = self.state.lock();
        }
    }

    /// If a directory cannot be listed, its files are simply looked up one by one.
    fn list_all(&self, root: &HelperPool, dirs: &[Id]) {
        let paths = dirs.iter().filter_map(|&dir| self.layer.path_of(dir).ok());
        let _ = root.call(&Vec::from_iter(paths.map(|path| [&b"./"[..], &path, b"\0"].concat())).concat());
        dirs.iter().for_each(|&dir| self.release(dir));
    }

    /// Prefetches the directories that a walk in name order would enter after `dir`, several to a call.
    fn list_following(&self, root: &HelperPool, dir: Id) {
        let Some((parent, name)) = self.layer.origin_of(dir) else { return };
        let mut next: Vec<_> = self.layer.known_dirs(parent, &name).into_iter().take(BATCH).rev().collect();
        for _ in 0..BATCH / DIRS_PER_CALL {
            let mut dirs = Vec::from_iter(std::iter::from_fn(|| next.pop()).take(DIRS_PER_CALL));
            dirs.retain(|&dir| self.lookups_needed(dir) <= 1 && self.state.lock().claim(dir));
            if !dirs.is_empty() {
                self.list_all(root, &dirs);
            }
            next.extend(dirs.iter().rev().flat_map(|&dir| self.layer.known_dirs(dir, b"").into_iter().rev()));
        }
    }

    fn end_long_waits(&self) {
        let mut state = self.state.lock();
        while state.root.is_some() {
            let now = Instant::now();
            match state.waiting.iter().map(|(&dir, waiting)| (waiting.until, dir, waiting.is_asked)).min() {
                Some((until, dir, is_blocked)) if until <= now => {
                    if is_blocked {
                        state.last_undelayed = (2 * state.last_undelayed).clamp(*UNDELAYED.start(), *UNDELAYED.end());
                        state.undelayed = state.last_undelayed;
                    }
                    parking_lot::MutexGuard::unlocked(&mut state, || self.release(dir))
                }
                // A lister may bring a deadline forward meanwhile.
                Some((until, ..)) => _ = self.stopped.wait_until(&mut state, until.min(now + BLOCKED_AFTER)),
                None => {
                    state.is_timing = false;
                    self.stopped.wait(&mut state);
                }
            }
        }
    }
}

/// Reads the directories at `paths`, each of which ends in a NUL, only so that the kernel caches their entries.
fn read_directories(root: BorrowedFd<'_>, paths: &[u8]) -> process::HelperResult {
    paths.split_inclusive(|&byte| byte == 0).for_each(|path| _ = read_directory(root, path));
    Ok(None)
}

fn read_directory(root: BorrowedFd<'_>, path: &[u8]) -> rustix::io::Result<()> {
    let path = CStr::from_bytes_with_nul(path).or(Err(Errno::INVAL))?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let dir = rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)?;
    let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
    let mut entries = RawDir::new(dir, &mut buffer);
    while entries.next().transpose()?.is_some() {}
    Ok(())
}

impl State {
    /// Says whether `dir` is still to be listed. If so, lookups in it wait for that from now on.
    fn claim(&mut self, dir: Id) -> bool {
        let is_new = self.listed.insert(dir);
        self.claimed.extend(is_new.then_some(dir));
        is_new
    }

    /// Counts a lookup, and says whether they are dense.
    fn count(&mut self, now: Instant) -> bool {
        let is_dense = self.rate.count(now);
        self.entered = if is_dense { self.entered } else { 0 };
        is_dense
    }
}

impl Drop for PrefetchGuard {
    fn drop(&mut self) {
        let State { root, threads, waiting, .. } = std::mem::take(&mut *self.prefetcher.state.lock());
        waiting.into_values().flat_map(|waiting| waiting.answers).for_each(|answer| answer());
        self.prefetcher.queued.notify_all();
        self.prefetcher.stopped.notify_all();
        let helpers = root.filter(|_| !threads.is_empty());
        threads.into_iter().for_each(|thread| _ = thread.join());
        helpers.into_iter().for_each(|helpers| self.prefetcher.end_in_background(helpers));
    }
}
