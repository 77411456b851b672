//! Lets this process exit without waiting for the kernel to free its memory and some slow descriptors.
//!
//! Whoever drops the last reference pays for the freeing. So a child shares the memory and keeps those descriptors, and
//! exits just after this process does.

use std::io::{self, PipeWriter};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::Pid;

use super::fork;

const STACK_WORDS: usize = 4096;

/// The child. Dropping this ends it, and waits for that.
pub struct Lingerer {
    pid: Pid,
    release: PipeWriter,
    _stack: Vec<u128>,
}

/// What the child reads before it closes `ready`.
struct Orders {
    /// In ascending order. It has the two below.
    keep: Vec<RawFd>,
    ready: RawFd,
    released: RawFd,
}

impl Lingerer {
    /// On return the child has let go of every other descriptor, the terminal and the working directory.
    pub fn start(descriptors: &[BorrowedFd<'_>]) -> io::Result<Self> {
        let ((is_ready, ready), (released, release)) = (io::pipe()?, io::pipe()?);
        let own = [ready.as_raw_fd(), released.as_raw_fd()];
        let mut keep = Vec::from_iter(descriptors.iter().map(AsRawFd::as_raw_fd).chain(own));
        keep.sort_unstable();
        let (orders, mut stack) = (Orders { keep, ready: own[0], released: own[1] }, vec![0u128; STACK_WORDS]);
        let (top, orders) = (stack.as_mut_ptr_range().end.cast(), (&raw const orders).cast_mut().cast());
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the child has its own stack, which lives until it is reaped, and it handles no signal. It reads `orders`
        // and may set this thread's `errno`, but only until it closes `ready`, and this thread waits for that.
        let pid = nix::errno::Errno::result(unsafe { libc::clone(linger, top, libc::CLONE_VM, orders) });
        drop(ready);
        let _ = rustix::io::retry_on_intr(|| rustix::io::read(&is_ready, &mut [0]));
        let _ = mask.thread_set_mask();
        let pid = Pid::from_raw(pid?).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { pid, release, _stack: stack })
    }
}

impl Drop for Lingerer {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = rustix::io::write(&self.release, b"!");
        fork::reap(self.pid);
    }
}

extern "C" fn linger(orders: *mut libc::c_void) -> libc::c_int {
    // SAFETY: `Lingerer::start` keeps the orders alive and unchanged until `ready` is closed.
    let Orders { keep, ready, released } = unsafe { &*orders.cast::<Orders>() };
    let (ready, released) = (*ready, *released);
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = rustix::thread::set_name(c"overlay-linger");
    fork::close_all_but(keep);
    // SAFETY: both are open in this process, which has its own table. These calls bypass libc, and so its `errno`.
    unsafe {
        rustix::io::close(ready);
        let _ = rustix::io::retry_on_intr(|| rustix::io::read(BorrowedFd::borrow_raw(released), &mut [0]));
    }
    0
}
