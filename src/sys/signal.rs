//! Signal dispositions: catching signals into a pipe, and giving a child the dispositions that it would have had
//! without this program in between.

use std::ffi::{c_int, c_void};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{mem, ptr};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, sigaction};
use rustix::process::Pid;

/// Never closed, since a handler may still be running on another thread after it has been removed.
static PIPE: OnceLock<(PipeReader, PipeWriter)> = OnceLock::new();
static LAST_CAUGHT: AtomicI32 = AtomicI32::new(0);
static PIPE_IGNORED_AT_START: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores `SIGPIPE` before `main`, so only a constructor can see what the program was given.
#[used]
// SAFETY: the section holds pointers to functions that the loader calls, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        PIPE_IGNORED_AT_START.store(is_ignored(libc::SIGPIPE), Ordering::Relaxed);
    }
    note_sigpipe
};

pub(super) fn disposition(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeroes is a valid `sigaction`, meaning SIG_DFL, and a null new action changes nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    disposition(signal) == libc::SIG_IGN
}

/// Sets the disposition of `signal` to `SIG_IGN` or `SIG_DFL`.
pub fn set_ignored(signal: c_int, ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Removes every handler, so that none runs in a child between unblocking signals and exec, and undoes the runtime's
/// change to `SIGPIPE`.
pub fn reset_for_exec() {
    for signal in 1..=libc::SIGRTMAX() {
        if ![libc::SIG_IGN, libc::SIG_DFL].contains(&disposition(signal)) {
            set_ignored(signal, false);
        }
    }
    set_ignored(libc::SIGPIPE, PIPE_IGNORED_AT_START.load(Ordering::Relaxed));
}

/// `kill(2)` with any signal number. A target that has gone is no error.
pub fn send(target: Pid, signal: c_int) {
    kill(target.as_raw_pid(), signal);
}

/// As [`send`], to every process in `group`.
pub fn send_to_group(group: Pid, signal: c_int) {
    kill(-group.as_raw_pid(), signal);
}

/// As [`send`], to every other process of this PID namespace. Only for the init of a step's own namespace.
pub fn send_to_all(signal: c_int) {
    kill(-1, signal);
}

fn kill(target: libc::pid_t, signal: c_int) {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(target, signal) };
}

/// A signal that was caught.
#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: c_int,
    /// Raised by the kernel, as the terminal's signals are, and not by `kill(2)`.
    pub by_kernel: bool,
}

/// Restores a signal's earlier disposition when dropped.
pub struct Handler(Signal, SigAction);

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: this action was installed before, by someone who vouched for it.
        let _ = unsafe { sigaction(self.0, &self.1) };
    }
}

fn pipe() -> io::Result<&'static (PipeReader, PipeWriter)> {
    if let Some(pipe) = PIPE.get() {
        return Ok(pipe);
    }
    let pipe = io::pipe()?;
    // A handler must never wait, even in a flood of signals.
    rustix::fs::fcntl_setfl(&pipe.1, rustix::fs::OFlags::NONBLOCK)?;
    Ok(PIPE.get_or_init(|| pipe))
}

fn post(record: [u8; 2]) -> bool {
    PIPE.get().is_some_and(|(_, writer)| rustix::io::write(writer, &record).is_ok())
}

/// Sends a signal that another handler has caught to [`next_caught`].
pub(super) fn post_caught(Caught { signal, by_kernel }: Caught) {
    post([signal as u8, by_kernel.into()]);
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: with SA_SIGINFO the kernel passes a valid `siginfo_t`.
    let by_kernel = unsafe { (*info).si_code } == libc::SI_KERNEL;
    LAST_CAUGHT.store(signal, Ordering::SeqCst);
    post_caught(Caught { signal, by_kernel });
    Errno::set_raw(errno);
}

/// Sends `signal` to [`next_caught`] from now on.
pub fn catch(signal: Signal) -> io::Result<Handler> {
    pipe()?;
    let action = SigAction::new(SigHandler::SigAction(on_signal), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler uses only an atomic and write(2), and preserves errno.
    Ok(Handler(signal, unsafe { sigaction(signal, &action) }?))
}

/// Waits for a signal; `None` once [`end_catching`] has been called.
pub fn next_caught() -> Option<Caught> {
    let mut record = [0; 2];
    (&pipe().ok()?.0).read_exact(&mut record).ok()?;
    let [signal, by_kernel] = record;
    (signal != 0).then_some(Caught { signal: signal.into(), by_kernel: by_kernel != 0 })
}

/// Wakes [`next_caught`] for the last time, and says whether that worked.
pub fn end_catching() -> bool {
    pipe().is_ok() && post([0, 0])
}

/// The latest signal caught, known as soon as its handler has run.
pub fn last_caught() -> Option<c_int> {
    Some(LAST_CAUGHT.load(Ordering::SeqCst)).filter(|&signal| signal != 0)
}

pub fn forget_caught() {
    LAST_CAUGHT.store(0, Ordering::SeqCst);
}

/// Blocks all signals on this thread until dropped. A thread that is started meanwhile keeps them blocked for good.
pub struct DeferredSignals(Option<SigSet>);

impl DeferredSignals {
    pub fn new() -> Self {
        Self(SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK).ok())
    }
}

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        if let Some(mask) = &self.0 {
            // Setting a mask that the kernel gave us cannot fail.
            let _ = mask.thread_set_mask();
        }
    }
}
