//! Forking from a threaded program, and the descriptor housekeeping of a forked child.
//!
//! A child is a copy of one thread, in which every lock may be held for good. What it runs must not allocate, free,
//! lock, log or print. Everything in this file is fit to be called there.

use std::os::fd::{BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::{Pid, Resource, Signal};

/// Ends the child if its body unwinds, so that it never returns into the parent's code.
struct ExitOnUnwind;

impl Drop for ExitOnUnwind {
    fn drop(&mut self) {
        exit(125)
    }
}

/// Runs `body` in a child process with new `namespaces`, every signal blocked, and exits when it returns.
///
/// Unless it executes a program, the child sends no `SIGCHLD`, and only [`reap`] collects it: a host that ignores that
/// signal or waits for any child does not interfere. `pthread_atfork` handlers do not run.
pub fn spawn(namespaces: CloneFlags, body: &mut dyn FnMut()) -> nix::Result<Pid> {
    clone(namespaces.bits(), body)
}

/// As [`spawn`], for an ordinary child that always sends `SIGCHLD`.
pub fn spawn_watched(body: &mut dyn FnMut()) -> nix::Result<Pid> {
    clone(libc::SIGCHLD, body)
}

fn clone(flags: libc::c_int, body: &mut dyn FnMut()) -> nix::Result<Pid> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let flags = (flags & !libc::CLONE_VM) as libc::c_ulong;
    let (first, second) = if cfg!(target_arch = "s390x") { (0, flags) } else { (flags, 0) };
    // SAFETY: without CLONE_VM or a new stack this is fork: the child has its own copy of all memory.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone, first, second, 0usize, 0usize, 0usize) });
    if pid == Ok(0) {
        let _guard = ExitOnUnwind;
        body();
        exit(0)
    }
    // Setting a mask that the kernel just gave us cannot fail.
    let _ = mask.thread_set_mask();
    // Only the child sees 0, and it has exited above.
    Pid::from_raw(pid? as libc::pid_t).ok_or(Errno::ESRCH)
}

/// Goes on in a child that is in a session of its own, while this process exits. So nobody has to reap it. It keeps only
/// descriptors 0, 1 and 2. Call it first in `main`: the process must have one thread, and own no other descriptor.
pub fn daemonize() -> nix::Result<()> {
    // SAFETY: a process with one thread holds no lock that its child could not release.
    if Errno::result(unsafe { libc::fork() })? != 0 {
        exit(0)
    }
    close_all_but(&[0, 1, 2]);
    rustix::process::setsid().map(drop).map_err(|errno| Errno::from_raw(errno.raw_os_error()))
}

fn exit(code: i32) -> ! {
    // SAFETY: _exit runs no handlers and touches no memory.
    unsafe { libc::_exit(code) }
}

/// Waits for the child `pid` to end, and continues it if it is stopped. A child that got `SIGSTOP` just as it left our
/// process group would miss the group's `SIGCONT`.
pub fn reap(pid: Pid) {
    while matches!(wait(pid.as_raw_pid(), libc::WUNTRACED), Ok(Some((_, status))) if libc::WIFSTOPPED(status)) {
        let _ = rustix::process::kill_process(pid, Signal::CONT);
    }
}

/// The next child to change state, with its raw wait status; `None` if `WNOHANG` found none. Unlike nix's wrapper, this
/// copes with real-time signals.
pub fn wait_any(flags: libc::c_int) -> nix::Result<Option<(Pid, i32)>> {
    wait(-1, flags)
}

fn wait(pid: libc::pid_t, flags: libc::c_int) -> nix::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    loop {
        // SAFETY: `status` is a valid place for the result.
        match Errno::result(unsafe { libc::waitpid(pid, &mut status, flags | libc::__WALL) }) {
            Err(Errno::EINTR) => {}
            result => return result.map(|pid| Pid::from_raw(pid).map(|pid| (pid, status))),
        }
    }
}

/// Closes every descriptor but `keep`, which is in ascending order. Only for a child of [`spawn`], which never returns
/// to the owners of the others.
pub fn close_all_but(keep: &[RawFd]) {
    let mut first = 0;
    for fd in keep.iter().filter_map(|&fd| u32::try_from(fd).ok()) {
        if fd > first {
            close_range(first, fd - 1);
        }
        first = fd + 1;
    }
    close_range(first, u32::MAX);
}

fn close_range(first: u32, last: u32) {
    // SAFETY: the caller is a forked child, in which nothing uses these descriptors again.
    if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0u32) } == 0 {
        return;
    }
    // Before Linux 5.9, or under a seccomp filter as old.
    let limit = super::rlimit::get(Resource::Nofile).map_or(1024, |(soft, _)| soft.min(1 << 20) as u32);
    (first..=last.min(limit)).for_each(|fd| close(fd as RawFd));
}

/// Closes `fd`, whoever owns it. Only for a child of [`spawn`].
pub fn close(fd: RawFd) {
    // SAFETY: the caller is a forked child, in which nothing uses this descriptor again.
    unsafe { libc::close(fd) };
}

/// Makes `number` a copy of `fd` that survives exec. Only for a child of [`spawn`].
pub fn install(fd: BorrowedFd<'_>, number: RawFd) -> nix::Result<()> {
    // SAFETY: the caller is a forked child, in which the earlier owner of `number` never runs.
    Errno::result(unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&fd), number) }).map(drop)
}

/// Makes `number` refer to what `to` does. The caller must keep `number` open, and its owner must expect the change.
pub fn redirect(number: RawFd, to: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: no memory is involved, and `number` is never closed in between, so it keeps its one owner.
    Errno::result(unsafe { libc::dup3(std::os::fd::AsRawFd::as_raw_fd(&to), number, libc::O_CLOEXEC) }).map(drop)
}

/// The status flags of `fd`, if it is open and survives exec.
pub fn inheritable_flags(fd: RawFd) -> Option<libc::c_int> {
    // SAFETY: both requests only read flags, and fail on a number that is not open.
    let flags = |request| Some(unsafe { libc::fcntl(fd, request) }).filter(|&flags| flags >= 0);
    flags(libc::F_GETFD).filter(|own| own & libc::FD_CLOEXEC == 0).and_then(|_| flags(libc::F_GETFL))
}
