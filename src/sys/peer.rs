//! Who is at the other end of a Unix socket, and what they may send.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rustix::process::Pid;

/// From `<asm-generic/socket.h>`.
const SO_PASSRIGHTS: libc::c_int = 83;

pub struct Peer {
    pub uid: u32,
    /// `None` if it is in a PID namespace that this process cannot see. rustix's own call cannot express that.
    pub pid: Option<Pid>,
}

pub fn of(socket: BorrowedFd<'_>) -> nix::Result<Peer> {
    let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut length) = (socket.as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `found` is a valid place for `length` bytes.
    Errno::result(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut found).cast(), &mut length)
    })?;
    Ok(Peer { uid: found.uid, pid: Pid::from_raw(found.pid.max(0)) })
}

/// Keeps the peers of a listening socket from sending descriptors, on Linux 6.16 and later. The receiver has to close
/// such a descriptor even if it does not take it, and closing some can block.
pub fn refuse_descriptors(socket: BorrowedFd<'_>) {
    let (off, length): (libc::c_int, _) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: `off` is valid for `length` bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_PASSRIGHTS, (&raw const off).cast(), length) };
}
