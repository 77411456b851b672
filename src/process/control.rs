//! Signalling steps from other threads, and passing on the signals that the host itself receives.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::child::channel::{Channel, Order};
use crate::error::{Context, Error, Result};
use crate::sys::signal::{self, Caught, Handler};

const FORWARDED: [Signal; 4] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP];

/// Signal handlers belong to the whole process, so there is one [`SignalGuard`] at a time.
static GUARDED: AtomicBool = AtomicBool::new(false);

/// A handle for interrupting steps from any thread. Clones share their state.
#[derive(Clone, Default)]
pub struct Control(Arc<Mutex<State>>);

/// A callback that blocks until all that a step has printed has been passed on.
type Flush = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct State {
    running: Vec<Arc<Channel>>,
    received: Option<i32>,
    /// A signal that came while no step was running.
    undelivered: Option<i32>,
    killed: bool,
    guarded: bool,
    branches: Vec<Weak<Mutex<State>>>,
    flush: Option<Flush>,
}

impl Control {
    /// Sends `signal` to the command of each running step. If there is none, the next step ends by it without starting.
    pub fn signal(&self, signal: i32) {
        self.deliver(signal, Order::Signal(signal));
    }

    /// The latest signal given to [`Control::signal`] or caught for this handle; else `SIGKILL` after [`Control::kill`].
    pub fn received(&self) -> Option<i32> {
        let state = self.0.lock();
        // Ctrl-C can end a step before the forwarding thread has heard of it.
        signal::last_caught().filter(|_| state.guarded).or(state.received)
    }

    /// Ends the running steps now, and any later one before it starts.
    pub fn kill(&self) {
        let mut state = self.0.lock();
        (state.killed, state.received) = (true, state.received.or(Some(libc::SIGKILL)));
        state.running.iter().for_each(|step| step.send(Order::Kill));
        state.branches().for_each(|branch| branch.kill());
    }

    /// A child handle. It receives every signal that this one does, and can also be signalled on its own.
    pub(crate) fn branch(&self) -> Self {
        let mut state = self.0.lock();
        let State { received, undelivered, killed, .. } = *state;
        let branch = Arc::new(Mutex::new(State { received, undelivered, killed, ..State::default() }));
        state.branches.retain(|branch| branch.strong_count() > 0);
        state.branches.push(Arc::downgrade(&branch));
        Self(branch)
    }

    /// Clears the signals received so far, once a step has dealt with them.
    pub(crate) fn forget(&self) {
        let mut state = self.0.lock();
        (state.received, state.undelivered) = (None, None);
        if state.guarded {
            signal::forget_caught();
        }
    }

    /// Sets what to call before this process stops with its step.
    pub(crate) fn flush_before_stop(&self, flush: Option<Flush>) {
        self.0.lock().flush = flush;
    }

    fn deliver(&self, signal: i32, order: Order) {
        let mut state = self.0.lock();
        state.received = Some(signal);
        state.undelivered = state.running.is_empty().then_some(signal);
        state.running.iter().for_each(|step| step.send(order));
        state.branches().for_each(|branch| branch.deliver(signal, order));
    }

    pub(super) fn register(&self, step: &Arc<Channel>) -> Registration<'_> {
        let mut state = self.0.lock();
        if state.killed {
            step.send(Order::Kill);
        } else if let Some(signal) = state.undelivered.take() {
            step.send(Order::Signal(signal));
        }
        state.running.push(Arc::clone(step));
        Registration { control: self, step: Arc::clone(step) }
    }
}

impl State {
    fn branches(&self) -> impl Iterator<Item = Control> {
        self.branches.iter().filter_map(Weak::upgrade).map(Control)
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Control").field("received", &self.received()).finish_non_exhaustive()
    }
}

/// Keeps a step registered with a [`Control`] until dropped.
pub(super) struct Registration<'a> {
    control: &'a Control,
    step: Arc<Channel>,
}

impl Registration<'_> {
    /// Whether the host has called [`forward_signals`], and so also stops when its command does.
    pub fn host_forwards_signals(&self) -> bool {
        self.control.0.lock().guarded
    }

    pub fn flush_output(&self) {
        let flush = self.control.0.lock().flush.clone();
        flush.into_iter().for_each(|flush| flush());
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.control.0.lock().running.retain(|step| !Arc::ptr_eq(step, &self.step));
    }
}

/// Restores the earlier signal dispositions when dropped.
#[must_use = "signals are forwarded only while the guard lives"]
pub struct SignalGuard {
    control: Control,
    handlers: Vec<Handler>,
    forwarder: Option<JoinHandle<()>>,
}

/// Catches `SIGINT`, `SIGQUIT`, `SIGTERM` and `SIGHUP`, unless they are being ignored, records them in `control`, and
/// passes them on to its steps. A step that the terminal has already signalled is not signalled again.
///
/// While the guard lives, this process stops when a command on its terminal does, and Ctrl-Z is left to that command.
pub fn forward_signals(control: &Control) -> Result<SignalGuard> {
    if GUARDED.swap(true, Ordering::SeqCst) {
        return Err(Error::usage("signals are already being forwarded").with_hint("drop the earlier guard first"));
    }
    let mut guard = SignalGuard { control: control.clone(), handlers: Vec::new(), forwarder: None };
    control.0.lock().guarded = true;
    for signal in FORWARDED.into_iter().filter(|&signal| !signal::is_ignored(signal as i32)) {
        guard.handlers.push(signal::catch(signal).context(|| format!("cannot catch {signal}"))?);
    }
    let control = control.clone();
    let forwarder = thread::Builder::new().name("signals".into()).spawn(move || {
        while let Some(Caught { signal, by_kernel }) = signal::next_caught() {
            if signal == libc::SIGTSTP {
                control.0.lock().running.iter().for_each(|step| step.send(Order::Suspend));
                continue;
            }
            // A hang-up also comes from the kernel, but goes to the session leader alone.
            let typed = by_kernel && signal != libc::SIGHUP;
            control.deliver(signal, if typed { Order::TerminalSignal(signal) } else { Order::Signal(signal) });
        }
    });
    guard.forwarder = Some(forwarder.context(|| "cannot start a thread")?);
    Ok(guard)
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        self.handlers.clear();
        if let Some(forwarder) = self.forwarder.take().filter(|_| signal::end_catching()) {
            let _ = forwarder.join();
        }
        self.control.0.lock().guarded = false;
        signal::forget_caught();
        GUARDED.store(false, Ordering::SeqCst);
    }
}
