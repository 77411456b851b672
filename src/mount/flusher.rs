//! Appends the layers' changes to the attempt's log while steps run.
//!
//! Its thread starts at the first change, and sleeps while there is none. Every batch holds all the layers as they were
//! at one moment, with the notes that were current then.

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::change::RelPath;
use crate::error::Result;
use crate::fuse::Gate;
use crate::layer::{Layer, Logged};
use crate::store::{Appender, Delta, MarkKind, Marked, Notes};
use crate::sys::threads::spawn;

/// How long a change waits for its flush. After a slow flush it waits longer, up to `MAX_INTERVAL`.
const INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_millis(300);
/// After each failure the wait doubles, up to this.
const MAX_RETRY: Duration = Duration::from_secs(5);
/// How long the follow-up comes after a flush. Most short runs end before it.
const FOLLOW_UP_DELAY: Duration = Duration::from_millis(400);

/// What the log says of a run besides its changes.
pub struct RunNotes {
    pub notes: Notes,
    /// See [`crate::store::Manifest::unfinished`].
    pub unfinished: Vec<u8>,
}

/// Slower work that the flusher's thread does a while after a flush.
pub trait FollowUp: Send + Sync {
    /// Called at the first change, while the first flush is not yet due.
    fn prepare(&self);

    /// Whether logging `delta` calls for it.
    fn is_needed_after(&self, delta: &Delta) -> bool;

    /// Returns when to call it again, if it has put something off.
    fn run(&self, log: &Appender) -> Result<Option<Instant>>;
}

/// Dropping it stops it.
pub struct Flusher(Arc<Shared>);

/// Lets another thread flush, and mark states in the log.
#[derive(Clone)]
pub struct FlushHandle(Arc<Shared>);

struct Shared {
    layers: Vec<Arc<Layer>>,
    gates: Vec<Arc<Gate>>,
    log: Appender,
    /// Logged with the layers' changes.
    restatement: Notes,
    follow_up: Option<Box<dyn FollowUp>>,
    /// Held for the whole of a flush.
    state: Mutex<State>,
    /// Locked last, and only briefly.
    schedule: Mutex<Schedule>,
    rescheduled: Condvar,
}

#[derive(Default)]
struct State {
    logged: Vec<Logged>,
    /// Notes that wait for the changes that came before them.
    pending: Option<RunNotes>,
    has_flushed: bool,
    /// The content files that the next mark must list.
    unmarked: Vec<RelPath>,
    /// The latest checkpoint or return, until a change is logged.
    number: Option<usize>,
}

impl State {
    fn add(&mut self, mut notes: RunNotes) {
        if let Some(mut earlier) = self.pending.take() {
            earlier.notes.append(&mut notes.notes);
            notes.notes = earlier.notes;
        }
        self.pending = Some(notes);
    }
}

#[derive(Default)]
struct Schedule {
    first_change: Option<Instant>,
    follow_up_at: Option<Instant>,
    is_stopped: bool,
    thread: Option<JoinHandle<()>>,
}

impl Flusher {
    /// `has_changes` says whether the log has any already.
    pub fn new(
        layers: &[Arc<Layer>],
        gates: Vec<Arc<Gate>>,
        log: Appender,
        has_changes: bool,
        restatement: Notes,
        follow_up: Option<Box<dyn FollowUp>>,
    ) -> Self {
        let state = State { logged: layers.iter().map(|_| Logged::default()).collect(), ..State::default() }.into();
        let (schedule, rescheduled) = Default::default();
        let shared = Arc::new(Shared {
            layers: layers.into(),
            gates,
            log,
            restatement,
            follow_up,
            state,
            schedule,
            rescheduled,
        });
        for layer in layers {
            let shared = Arc::downgrade(&shared);
            layer.track_changes(Box::new(move || wake(&shared)), has_changes);
        }
        Self(shared)
    }

    /// Logs `notes` with the next flush, or at once if no change is waiting for one.
    pub fn note(&self, notes: RunNotes) {
        let mut state = self.0.state.lock();
        state.add(notes);
        if !self.0.is_dirty() {
            self.0.flush(&mut state);
        }
    }

    /// Logs `notes`, and every change so far, before it returns.
    pub fn flush_with(&self, notes: RunNotes) {
        let mut state = self.0.state.lock();
        state.add(notes);
        self.0.flush(&mut state);
    }

    /// Keeps flushes out until the result is dropped, for a change that spans several layers.
    pub fn hold(&self) -> impl Sized {
        self.0.state.lock()
    }

    /// Whether the log has every change and every note.
    pub fn is_up_to_date(&self) -> bool {
        let state = self.0.state.lock();
        state.pending.is_none() && !self.0.is_dirty() && !self.0.log.is_void()
    }

    /// Ends its thread.
    pub fn stop(&self) {
        let thread = {
            let mut schedule = self.0.schedule.lock();
            schedule.is_stopped = true;
            schedule.thread.take()
        };
        self.0.rescheduled.notify_all();
        thread.into_iter().for_each(|thread| _ = thread.join());
    }

    pub fn handle(&self) -> FlushHandle {
        FlushHandle(self.0.clone())
    }
}

impl FlushHandle {
    pub fn log(&self) -> &Appender {
        &self.0.log
    }

    /// The number of the latest checkpoint or return, if no change has been logged since.
    pub fn number(&self) -> Option<usize> {
        self.0.state.lock().number
    }

    /// Logs every change so far.
    pub fn flush(&self) -> Result<()> {
        self.0.flush_at(&mut self.0.state.lock(), &[], || {})
    }

    /// Logs every change so far, keeps the versions that this state has, and marks it. It calls `meanwhile` at the moment
    /// of that state, while no request is being served.
    pub fn mark(&self, kind: MarkKind, meanwhile: impl FnOnce()) -> Result<Marked> {
        let state = &mut *self.0.state.lock();
        self.0.flush_at(state, &self.0.gates, meanwhile)?;
        state.unmarked.extend(state.logged.iter_mut().flat_map(Logged::keep));
        let is_numbered = kind != MarkKind::Snapshot;
        let marked = self.0.log.mark(kind, state.unmarked.clone())?;
        state.number = is_numbered.then_some(marked.number).or(state.number);
        state.unmarked.clear();
        Ok(marked)
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        self.stop();
        // Ending a long run can take long too. A short one is logged whole before its changes are a second old.
        let mut state = self.0.state.lock();
        if (state.has_flushed || std::thread::panicking()) && !self.0.log.is_void() {
            self.0.flush(&mut state);
        }
        self.0.layers.iter().for_each(|layer| layer.stop_tracking_changes());
        state.logged.clear();
    }
}

fn wake(shared: &Weak<Shared>) {
    let Some(shared) = shared.upgrade() else { return };
    let mut schedule = shared.schedule.lock();
    schedule.first_change.get_or_insert_with(Instant::now);
    if schedule.thread.is_some() {
        shared.rescheduled.notify_one();
    } else if !schedule.is_stopped {
        let shared = shared.clone();
        let spawned = spawn("flusher", move || shared.run());
        schedule.thread =
            spawned.inspect_err(|error| tracing::warn!("changes are not logged as they happen: {error}")).ok();
    }
}

impl Shared {
    fn run(&self) {
        self.follow_up.iter().for_each(|follow_up| follow_up.prepare());
        let (mut schedule, mut interval, mut rested_at) = (self.schedule.lock(), INTERVAL, Instant::now());
        while !schedule.is_stopped {
            let now = Instant::now();
            let flush_at = schedule.first_change.map(|first| first + interval);
            let follow_up_at = schedule.follow_up_at.map(|at| at.max(rested_at));
            if flush_at.is_some_and(|at| at <= now) {
                schedule.first_change = None;
                interval = match MutexGuard::unlocked(&mut schedule, || self.flush(&mut self.state.lock())) {
                    true => (3 * now.elapsed()).clamp(INTERVAL, MAX_INTERVAL),
                    false => (2 * interval).min(MAX_RETRY),
                };
            } else if follow_up_at.is_some_and(|at| at <= now) {
                schedule.follow_up_at = None;
                let follow_up = || self.follow_up.as_ref().map_or(Ok(None), |follow_up| follow_up.run(&self.log));
                match MutexGuard::unlocked(&mut schedule, follow_up) {
                    Ok(again) => schedule.follow_up_at = schedule.follow_up_at.or(again),
                    Err(error) => tracing::debug!("the follow-up to a flush failed: {error}"),
                }
                rested_at = now + 10 * now.elapsed();
            } else if let Some(next) = flush_at.into_iter().chain(follow_up_at).min() {
                self.rescheduled.wait_until(&mut schedule, next);
            } else {
                self.rescheduled.wait(&mut schedule);
            }
        }
    }

    fn is_dirty(&self) -> bool {
        self.layers.iter().any(|layer| layer.is_dirty())
    }

    /// Says whether it succeeded. If not, the log still has the state of the flush before.
    fn flush(&self, state: &mut State) -> bool {
        self.flush_at(state, &[], || {}).is_ok()
    }

    /// It closes `gates` while it copies the changes, and calls `meanwhile` then.
    fn flush_at(&self, state: &mut State, gates: &[Arc<Gate>], meanwhile: impl FnOnce()) -> Result<()> {
        self.try_flush(state, gates, meanwhile).inspect_err(|error| {
            tracing::debug!("cannot log the changes: {error}");
            self.layers.iter().for_each(|layer| layer.flush_failed());
        })
    }

    fn try_flush(&self, state: &mut State, gates: &[Arc<Gate>], meanwhile: impl FnOnce()) -> Result<()> {
        let closed = Vec::from_iter(gates.iter().map(|gate| gate.close()));
        meanwhile();
        let layers = if self.is_dirty() { &self.layers[..] } else { &[] };
        if (layers.is_empty() && state.pending.is_none()) || self.log.is_void() {
            return Ok(());
        }
        let mut paused = Vec::from_iter(layers.iter().map(|layer| layer.pause()));
        let captured = paused.iter_mut().map(|paused| paused.capture()).collect::<Result<Vec<_>>>();
        drop((paused, closed));
        let flushes = layers.iter().zip(captured?).map(|(layer, captured)| layer.describe_captured(captured));
        let flushes = flushes.collect::<Result<Vec<_>>>()?;
        let is_logged = self.log.append(|batch| {
            if let Some(RunNotes { notes, unfinished }) = &state.pending {
                batch.set_notes(notes).and_then(|()| batch.set_unfinished(unfinished))?;
            }
            if !flushes.is_empty() {
                batch.set_notes(&self.restatement)?;
            }
            flushes.iter().enumerate().try_for_each(|(root, flush)| batch.update_root(root, &flush.delta))
        })?;
        state.pending = None;
        if flushes.iter().any(|flush| self.follow_up.as_ref().is_some_and(|it| it.is_needed_after(&flush.delta))) {
            let (due, schedule) = (Instant::now() + FOLLOW_UP_DELAY, &mut *self.schedule.lock());
            schedule.follow_up_at = Some(schedule.follow_up_at.map_or(due, |at| at.min(due)));
            self.rescheduled.notify_one();
        }
        for (logged, flush) in state.logged.iter_mut().zip(flushes).filter(|_| is_logged) {
            logged.update(flush);
            (state.has_flushed, state.number) = (true, None);
        }
        Ok(())
    }
}
