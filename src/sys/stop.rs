//! Job control for this process: stopping it, continuing it when a message comes, and leaving Ctrl-Z to its step.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, raise, sigaction};
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::signal::{Caught, disposition, post_caught, set_ignored};

const F_SETSIG: c_int = 10;

/// How many [`CtrlZ`] guards there are. The signal handler reads it too.
static GUARDS: AtomicUsize = AtomicUsize::new(0);
static CHANGING_GUARDS: Mutex<()> = Mutex::new(());

/// While one lives, Ctrl-Z does not stop this process, but goes to [`super::signal::next_caught`]. A `SIGTSTP` from
/// `kill(2)` stops it as usual. If the program handles or ignores that signal, nothing changes.
#[must_use]
pub struct CtrlZ(());

impl CtrlZ {
    pub fn catch() -> Self {
        let _changing = CHANGING_GUARDS.lock();
        GUARDS.fetch_add(1, SeqCst);
        if disposition(libc::SIGTSTP) == libc::SIG_DFL {
            install_handler();
        }
        Self(())
    }
}

impl Drop for CtrlZ {
    fn drop(&mut self) {
        let _changing = CHANGING_GUARDS.lock();
        if GUARDS.fetch_sub(1, SeqCst) == 1 && has_handler(Signal::SIGTSTP) {
            set_ignored(libc::SIGTSTP, false);
        }
    }
}

fn install_handler() {
    let action = SigAction::new(SigHandler::SigAction(on_suspend), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler uses only atomics and async-signal-safe calls, and preserves errno.
    let _ = unsafe { sigaction(Signal::SIGTSTP, &action) };
}

fn has_handler(signal: Signal) -> bool {
    disposition(signal as c_int) == on_suspend as *const () as libc::sighandler_t
}

extern "C" fn on_suspend(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: with SA_SIGINFO the kernel passes a valid `siginfo_t`.
    let by_kernel = unsafe { (*info).si_code } == libc::SI_KERNEL;
    if by_kernel && GUARDS.load(SeqCst) > 0 {
        post_caught(Caught { signal, by_kernel });
    } else {
        stop(Signal::SIGTSTP);
    }
    Errno::set_raw(errno);
}

/// Stops this process with `signal`, until it is sent `SIGCONT` or something new arrives on `socket`.
///
/// Returns at once if the signal does not stop it. Only `SIGSTOP` stops a process in an orphaned process group.
pub fn stop_until_message(signal: Signal, socket: BorrowedFd<'_>) {
    let Ok(flags) = fcntl_getfl(socket) else { return };
    // SAFETY: the descriptor is open, and both commands take an integer and touch no memory.
    let set = |command, value: c_int| unsafe { libc::fcntl(socket.as_raw_fd(), command, value) } == 0;
    // With `O_ASYNC` the kernel signals the owner when data arrives. The default signal, SIGIO, would end the process.
    if set(F_SETSIG, libc::SIGCONT) && set(libc::F_SETOWN, rustix::process::getpid().as_raw_pid()) {
        let _ = fcntl_setfl(socket, flags | OFlags::ASYNC);
    }
    stop(signal);
    let _ = fcntl_setfl(socket, flags);
}

/// Sends `SIGTSTP` to the other processes of our group, as Ctrl-Z would have.
pub fn suspend_rest_of_group() {
    let _changing = CHANGING_GUARDS.lock();
    let ignore = SigAction::new(SigHandler::SigIgn, SaFlags::empty(), SigSet::empty());
    // SAFETY: ignoring a signal runs no code.
    let Ok(earlier) = (unsafe { sigaction(Signal::SIGTSTP, &ignore) }) else { return };
    let _ = rustix::process::kill_current_process_group(rustix::process::Signal::TSTP);
    // SAFETY: ignoring it again discards it if it is pending. The earlier action was installed by someone who vouched
    // for it.
    let _ = unsafe { sigaction(Signal::SIGTSTP, &ignore).and(sigaction(Signal::SIGTSTP, &earlier)) };
}

fn stop(signal: Signal) {
    let was_caught = has_handler(signal);
    if was_caught {
        set_ignored(signal as c_int, false);
    }
    if let Ok(mask) = SigSet::from(signal).thread_swap_mask(SigmaskHow::SIG_UNBLOCK) {
        let _ = raise(signal);
        let _ = mask.thread_set_mask();
    }
    if was_caught && GUARDS.load(SeqCst) > 0 {
        install_handler();
    }
}
