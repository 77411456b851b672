//! Lets one process serve a FUSE connection that another one opened, and stop without ending it.
//!
//! fuser has no call for either. It begins by reading the kernel's `INIT`, which is sent only once, and its threads end
//! only when a read fails. So it is given a descriptor of its own, and this module changes what that refers to: first
//! a socket with a copy of `INIT`, then the device, and at last a pipe that cannot be read.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use fuser::{Config, Filesystem, Session, SessionACL};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::notify::retrieve_nothing;
use crate::sys::fork;

/// The kernel refuses a read unless the largest request would fit.
const REQUEST_BUFFER: usize = 2 << 20;
const FUSE_NOTIFY_REPLY: u32 = 41;

pub struct Handover {
    /// The kernel's `INIT` request.
    pub init: Vec<u8>,
    /// The descriptor that fuser reads and writes.
    number: RawFd,
    /// Keeps that descriptor open, even after the session has ended.
    _holder: fuser::Notifier,
    threads: usize,
}

/// Receives what the threads write after [`Handover::stop_threads`].
pub struct LateReplies(PipeReader);

impl Handover {
    /// Makes a session on `device`. `init` is the earlier session's, if the connection has had one.
    pub fn begin<F: Filesystem>(
        filesystem: F,
        device: &OwnedFd,
        config: Config,
        init: Option<Vec<u8>>,
    ) -> io::Result<(Session<F>, Self)> {
        let (is_new, threads) = (init.is_none(), config.n_threads.unwrap_or(1));
        let init = init.map_or_else(|| read_message(device), Ok)?;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::write(&ours, &init)?;
        let session = Session::from_fd(filesystem, theirs, SessionACL::All, config)?;
        if is_new {
            rustix::io::write(device, &read_message(&ours)?)?;
        }
        let handover = Self { init, number: session.as_fd().as_raw_fd(), _holder: session.notifier(), threads };
        fork::redirect(handover.number, device.as_fd())?;
        Ok((session, handover))
    }

    /// Makes each thread end after the request that it is serving. Nothing may be using the mount.
    pub fn stop_threads(&self, device: &OwnedFd) -> io::Result<LateReplies> {
        let (reader, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        fork::redirect(self.number, writer.as_fd())?;
        // A thread that is in `read` stays there until it gets a request. The kernel answers this notification with one
        // that needs no reply.
        (0..self.threads).try_for_each(|_| rustix::io::write(device, &retrieve_nothing()).map(drop))?;
        Ok(LateReplies(reader))
    }
}

impl LateReplies {
    /// Call this once the threads have ended. Fails if the kernel has sent any request but those that woke them.
    pub fn check_none_missed(mut self, device: &OwnedFd) -> io::Result<()> {
        let mut replies = Vec::new();
        // It ends with `WouldBlock`.
        let _ = self.0.read_to_end(&mut replies);
        // fuser refuses those with a bare header: its length, the error, and the request's number.
        let refusal = [16u32.to_ne_bytes(), (-libc::ENOSYS).to_ne_bytes()].concat();
        let mut is_quiet = replies.chunks(16).all(|reply| reply.starts_with(&refusal));
        while is_quiet && has_requests(device) {
            is_quiet = read_message(device)?.get(4..8) == Some(&FUSE_NOTIFY_REPLY.to_ne_bytes());
        }
        if is_quiet { Ok(()) } else { Err(io::Error::other("it is still in use")) }
    }
}

/// Whether a read of `device` would return at once.
pub fn has_requests(device: &OwnedFd) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default()))) != Ok(0)
}

fn read_message(from: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut buffer = Vec::with_capacity(REQUEST_BUFFER);
    retry_on_intr(|| rustix::io::read(from, rustix::buffer::spare_capacity(&mut buffer)))?;
    Ok(buffer[..].into())
}
