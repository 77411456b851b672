//! Helper processes that make system calls for the host, when a call could block on the host's own FUSE mounts.
//!
//! A thread that waits for a FUSE reply cannot be stopped. If it belonged to the serving process, `SIGSTOP` would stop
//! the threads that could reply, but never that one. The process would not count as stopped, and the user's shell would
//! not take the terminal back. So the host's thread waits on a socket, and a helper waits on the mount.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::{Pid, setpgid};

use super::child::channel::Channel;
use crate::sys::opens::fanotify;
use crate::sys::{fork, signal};

/// The result of a call in a helper, which may return one descriptor.
pub type HelperResult = rustix::io::Result<Option<OwnedFd>>;

/// A pool of helpers that all call one function on one descriptor. Any number of threads may use it at once.
///
/// Helpers are forked when first needed, and kept for later calls.
pub struct HelperPool {
    subject: OwnedFd,
    act: fn(BorrowedFd<'_>, &[u8]) -> HelperResult,
    idle: Mutex<Vec<Helper>>,
}

impl HelperPool {
    /// The size limit for a request, in bytes.
    pub const LONGEST_REQUEST: usize = 16 << 10;

    /// `act` gets `subject` and a request. It runs in a forked process, so it must not allocate or lock. It must also be
    /// safe to repeat.
    pub fn new(subject: OwnedFd, act: fn(BorrowedFd<'_>, &[u8]) -> HelperResult) -> Self {
        Self { subject, act, idle: Mutex::default() }
    }

    /// `request` must not be empty. If no process can start, or it is killed, this thread makes the call itself.
    pub fn call(&self, request: &[u8]) -> HelperResult {
        if request.len() > Self::LONGEST_REQUEST {
            return Err(Errno::NAMETOOLONG);
        }
        let idle = self.idle.lock().pop();
        if let Some(helper) = idle.or_else(|| Helper::start(&mut |channel| self.serve(channel)).ok())
            && retry_on_intr(|| rustix::net::send(&helper.channel, request, SendFlags::NOSIGNAL)).is_ok()
            && let Some(answer) = helper.answer()
        {
            self.idle.lock().push(helper);
            return answer;
        }
        (self.act)(self.subject.as_fd(), request)
    }

    /// A helper's main loop, which ends when the host hangs up or dies.
    fn serve(&self, channel: &Channel) {
        keep_only(self.subject.as_fd(), channel);
        let mut request = [0; Self::LONGEST_REQUEST];
        while let Ok((length @ 1.., _)) = retry_on_intr(|| rustix::net::recv(channel, &mut request, RecvFlags::empty()))
        {
            reply(channel, (self.act)(self.subject.as_fd(), &request[..length]));
        }
    }
}

/// Calls `act` once in a forked process, so it must not allocate or lock. If it needs `only` one descriptor, the others
/// are closed first.
pub fn once(only: Option<BorrowedFd<'_>>, mut act: impl FnMut() -> rustix::io::Result<()>) -> io::Result<()> {
    let helper = Helper::start(&mut |channel| {
        only.into_iter().for_each(|needed| keep_only(needed, channel));
        reply(channel, act().map(|()| None));
    })?;
    Ok(helper.answer().unwrap_or(Err(Errno::IO)).map(drop)?)
}

/// Marks the directories at `paths` beneath `root` for the fanotify `group`. The kernel asks the mount about each.
pub fn mark_dirs(group: BorrowedFd<'_>, root: BorrowedFd<'_>, paths: &[CString]) -> io::Result<()> {
    let helper = Helper::start(&mut |channel| {
        let mut kept = [group, root, channel.as_fd()].map(|fd| fd.as_raw_fd());
        kept.sort_unstable();
        fork::close_all_but(&kept);
        let marked = paths.iter().try_for_each(|path| fanotify::mark_dir(group, root, path));
        reply(channel, marked.map(|()| None).map_err(|errno| Errno::from_raw_os_error(errno as i32)));
    })?;
    Ok(helper.answer().unwrap_or(Err(Errno::IO)).map(drop)?)
}

/// Sends the dirty pages of the mount at `root` to its server.
pub fn sync(root: BorrowedFd<'_>) -> io::Result<()> {
    once(Some(root), || sync_here(root))
}

fn sync_here(root: BorrowedFd<'_>) -> rustix::io::Result<()> {
    rustix::fs::syncfs(rustix::fs::openat(root, c".", OFlags::RDONLY, Mode::empty())?)
}

/// Does what [`sync`] does, but keeps its helper. A fork takes time in proportion to the host's memory.
pub struct Syncer(HelperPool);

impl Syncer {
    pub fn new(root: OwnedFd) -> Self {
        Self(HelperPool::new(root, |root, _| sync_here(root).map(|()| None)))
    }

    pub fn sync(&self) -> io::Result<()> {
        Ok(self.0.call(b"sync").map(drop)?)
    }
}

/// One forked process, which is reaped when this is dropped.
struct Helper {
    pid: Pid,
    channel: Channel,
}

impl Helper {
    fn start(body: &mut dyn FnMut(&Channel)) -> io::Result<Self> {
        let (channel, helpers_end) = Channel::pair()?;
        let pid = fork::spawn(CloneFlags::empty(), &mut || {
            let _ = rustix::thread::set_name(c"overlay-proxy");
            body(&helpers_end);
        })?;
        // It leaves our process group, so that job control does not concern it. It may have been stopped before that.
        let _ = setpgid(Some(pid), Some(pid));
        signal::send(pid, libc::SIGCONT);
        Ok(Self { pid, channel })
    }

    /// `None` if the process has died.
    fn answer(&self) -> Option<HelperResult> {
        let (result, [fd, ..]) = self.channel.receive_with::<Result<bool, i32>>()?;
        Some(match result {
            // The kernel drops a descriptor that the receiver has no room for.
            Ok(true) if fd.is_none() => Err(Errno::MFILE),
            Ok(_) => Ok(fd),
            Err(errno) => Err(Errno::from_raw_os_error(errno)),
        })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.channel.hang_up();
        fork::reap(self.pid);
    }
}

/// Closes all other descriptors. A helper that held the FUSE device while it waited on the mount would keep the mount
/// alive after the host's death.
fn keep_only(needed: BorrowedFd<'_>, channel: &Channel) {
    let mut kept = [needed.as_raw_fd(), channel.as_fd().as_raw_fd()];
    kept.sort_unstable();
    fork::close_all_but(&kept);
}

fn reply(channel: &Channel, answer: HelperResult) {
    let result = answer.as_ref().map(Option::is_some).map_err(|errno| errno.raw_os_error());
    let fd = answer.ok().flatten();
    if let Err(errno) = channel.send_with(result, fd.as_ref().map(AsFd::as_fd).as_slice()) {
        channel.send(Err::<bool, _>(errno.raw_os_error()));
    }
}
