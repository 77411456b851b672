//! Letting job control stop this process only while none of its threads waits for another.
//!
//! A thread that waits in the kernel on our own mount cannot stop, and gets no answer once the server's threads have.
//! The stop would never be complete, and the user's shell would never take the terminal back.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use parking_lot::Mutex;

use super::signal::{disposition, set_ignored};

/// A thread that serves a mount must have these blocked.
pub const SIGNALS: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];
const STOPPING: u32 = 1 << 31;
const NAP: Duration = Duration::from_millis(1);
/// The handler may have interrupted the holder of a lock that the others need, so it does not wait for ever.
const MOST_NAPS: u32 = 5000;
/// How long after a stop a thread may still run the handler for a signal that it took before it.
const AFTERMATH_MS: i64 = 100;

/// How many threads hold a stop off, and [`STOPPING`].
static STATE: AtomicU32 = AtomicU32::new(0);
/// When the last stop ended, in milliseconds.
static ENDED: AtomicI64 = AtomicI64::new(i64::MIN);
static GUARDS: Mutex<usize> = Mutex::new(0);

/// Does `work` with no stop in the middle of it.
pub fn hold_off<T>(work: impl FnOnce() -> T) -> T {
    // While one thread holds a stop off, others may join it, since it could be waiting for them.
    while STATE.fetch_update(SeqCst, SeqCst, |state| (state != STOPPING).then_some(state + 1)).is_err() {
        std::thread::sleep(NAP);
    }
    let result = work();
    STATE.fetch_sub(1, SeqCst);
    result
}

/// When the last orderly stop ended, once any that is under way is over.
pub fn last_end() -> i64 {
    while is_under_way() {
        std::thread::sleep(NAP);
    }
    ENDED.load(SeqCst)
}

fn is_under_way() -> bool {
    STATE.load(SeqCst) & STOPPING != 0 || now().saturating_sub(ENDED.load(SeqCst)) < AFTERMATH_MS
}

fn now() -> i64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}

/// While one lives, [`hold_off`] has its effect. A signal that the program handles or ignores is left alone.
#[must_use]
pub struct Orderly(());

impl Orderly {
    pub fn begin() -> Self {
        let mut guards = GUARDS.lock();
        *guards += 1;
        SIGNALS.into_iter().filter(|&signal| disposition(signal as c_int) == libc::SIG_DFL).for_each(catch);
        Self(())
    }
}

impl Drop for Orderly {
    fn drop(&mut self) {
        let mut guards = GUARDS.lock();
        *guards -= 1;
        let is_ours = |&signal: &c_int| disposition(signal) == on_stop as *const () as libc::sighandler_t;
        if *guards == 0 {
            SIGNALS.map(|signal| signal as c_int).into_iter().filter(is_ours).for_each(|ours| set_ignored(ours, false));
        }
    }
}

fn catch(signal: Signal) {
    let action = SigAction::new(SigHandler::Handler(on_stop), SaFlags::SA_RESTART, SigSet::from_iter(SIGNALS));
    // SAFETY: the handler uses only atomics and async-signal-safe calls, and preserves errno.
    let _ = unsafe { sigaction(signal, &action) };
}

extern "C" fn on_stop(number: c_int) {
    let Ok(signal) = Signal::try_from(number) else { return };
    let errno = Errno::last_raw();
    // One Ctrl-Z can arrive twice: from the terminal, and passed on from the step. A new one that is dropped here has
    // stopped the step too, and so is passed on later.
    if signal == Signal::SIGTSTP && is_under_way() {
        while STATE.load(SeqCst) & STOPPING != 0 {
            std::thread::sleep(NAP);
        }
        return Errno::set_raw(errno);
    }
    // Pending from now on, so that a `SIGCONT` during the wait cancels it.
    let _ = raise(signal);
    while STATE.fetch_or(STOPPING, SeqCst) & STOPPING != 0 {
        std::thread::sleep(NAP);
    }
    (0..MOST_NAPS).take_while(|_| STATE.load(SeqCst) != STOPPING).for_each(|_| std::thread::sleep(NAP));
    set_ignored(number, false);
    let _ = SigSet::from(signal).thread_unblock();
    // Blocked again, or a second handler on this thread would wait for this one.
    let _ = SigSet::from(signal).thread_block();
    catch(signal);
    ENDED.store(now(), SeqCst);
    STATE.fetch_and(!STOPPING, SeqCst);
    Errno::set_raw(errno);
}
