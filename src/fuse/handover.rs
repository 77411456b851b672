//! Lets one process serve a FUSE connection that another one opened, and stop without ending it.
//!
//! fuser has no call for either. It begins by reading the kernel's `INIT`, which is sent only once, and its threads end
//! only when a read fails. So it is given a descriptor of its own, and this module changes what that refers to: first
//! a socket with a copy of `INIT`, then the device, and at last a pipe that cannot be read.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use fuser::{Config, Filesystem, Session, SessionACL};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::process::{HelperPool, HelperResult};
use crate::sys::fork;
use crate::sys::threads::spawn;

/// The kernel refuses a read unless the largest request would fit.
const REQUEST_BUFFER: usize = 2 << 20;
const FUSE_STATFS: u32 = 17;
/// How long to wait for a message that is sure to come.
const MAX_WAIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub struct Handover {
    /// The kernel's `INIT` request.
    init: Vec<u8>,
    /// The descriptor that fuser reads and writes.
    number: RawFd,
    /// Keeps that descriptor open, even after the session has ended.
    holder: fuser::Notifier,
    threads: usize,
}

impl Handover {
    /// Makes a session on `device`. `init` is the earlier session's, if the connection has had one.
    pub fn begin<F: Filesystem>(
        filesystem: F,
        device: &OwnedFd,
        config: Config,
        init: Option<Vec<u8>>,
    ) -> io::Result<(Session<F>, Self)> {
        let (is_new, threads) = (init.is_none(), config.n_threads.unwrap_or(1));
        let init = init.map_or_else(|| read_message(device.as_fd()), Ok)?;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::write(&ours, &init)?;
        let session = Session::from_fd(filesystem, theirs, SessionACL::All, config)?;
        if is_new {
            rustix::io::write(device, &read_message(ours.as_fd())?)?;
        }
        let handover = Self { init, number: session.as_fd().as_raw_fd(), holder: session.notifier(), threads };
        fork::redirect(handover.number, device.as_fd())?;
        Ok((session, handover))
    }

    /// Ends the session's threads, and returns the `INIT` request for the next session. Nothing may be using the mount,
    /// whose root is `root`. After a failure the connection is of no further use.
    pub fn end(self, device: &OwnedFd, root: &OwnedFd) -> io::Result<Vec<u8>> {
        let (replies, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        fork::redirect(self.number, writer.as_fd())?;
        drop((writer, self.holder));
        // A thread that is in `read` stays there until it gets a request, so a helper sends one after another.
        let (helper, count) = (HelperPool::new(root.try_clone()?, send_requests), self.threads as u8 + 1);
        let waker = spawn("fuse-wake", move || helper.call(&[count]))?;
        forward_replies(&replies, device)?;
        // No thread is left to take the helper's last request. A request begins with its length, opcode and number.
        let request = read_message(device.as_fd())?;
        let number = request.get(8..16).filter(|_| request[4..8] == FUSE_STATFS.to_ne_bytes()).ok_or_else(in_use)?;
        rustix::io::write(device, &[&16u32.to_ne_bytes(), &(-libc::ECANCELED).to_ne_bytes(), number].concat())?;
        let _ = waker.join();
        if has_requests(device) { Err(in_use()) } else { Ok(self.init) }
    }
}

/// Whether a read of `device` would return at once.
pub fn has_requests(device: &OwnedFd) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default()))) != Ok(0)
}

/// Runs in a helper. The request is the most calls to make.
fn send_requests(root: BorrowedFd<'_>, most: &[u8]) -> HelperResult {
    let _ = (0..most.first().copied().unwrap_or(0)).find(|_| rustix::fs::fstatfs(root).err() == Some(Errno::CANCELED));
    Ok(None)
}

/// Passes on what the threads write, until the last has ended.
fn forward_replies(pipe: &PipeReader, device: &OwnedFd) -> io::Result<()> {
    loop {
        let bytes = read_message(pipe.as_fd())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            // Each begins with its length. A pipe may split a long one, but no request of ours has such a reply.
            let length = rest.first_chunk().map(|length| u32::from_ne_bytes(*length) as usize);
            let length = length.filter(|length| (1..=libc::PIPE_BUF).contains(length));
            let (reply, later) = length.and_then(|length| rest.split_at_checked(length)).ok_or_else(in_use)?;
            rustix::io::write(device, reply)?;
            rest = later;
        }
    }
}

fn read_message(from: BorrowedFd<'_>) -> io::Result<Vec<u8>> {
    if retry_on_intr(|| poll(&mut [PollFd::new(&from, PollFlags::IN)], Some(&MAX_WAIT)))? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let mut buffer = Vec::with_capacity(REQUEST_BUFFER);
    retry_on_intr(|| rustix::io::read(from, rustix::buffer::spare_capacity(&mut buffer)))?;
    Ok(buffer[..].into())
}

fn in_use() -> io::Error {
    io::Error::other("it is still in use")
}
