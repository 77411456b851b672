//! A run's side of the warm server: borrows the mount, parks it again, and starts or stops the server.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::AtFlags;
use rustix::io::retry_on_intr;

use super::message::{Reply, Request, SERVE_FLAG, SOCKET};
use crate::error::{Context, Error, Result};
use crate::process::own_program;
use crate::socket::packet::{self, Received};
use crate::sys::dir::Dir;

/// How long a run waits for the server's answer before it starts cold.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// How long the server may take to free its mount.
const MAX_WAIT_FOR_STOP: Duration = Duration::from_secs(30);
const BACKLOG: i32 = 128;

/// The right to leave a mount with the tree's warm server.
pub struct Lease {
    /// The tree's folder in the state directory.
    folder: PathBuf,
    key: String,
    idle_for: Duration,
    /// The connection to the server that lent the mount, if one did.
    lender: Option<OwnedFd>,
}

impl Lease {
    /// Also returns the descriptors of the parked mount, if there is one with this `key`. Fails if it is in use.
    pub fn take(folder: &Path, key: String, idle_for: Duration) -> io::Result<(Self, Option<Vec<OwnedFd>>)> {
        let request = Request::Take { key: key.clone() };
        let lease = Self { folder: folder.into(), key, idle_for, lender: None };
        let Some(server) = connect(&Dir::open(folder)?)? else { return Ok((lease, None)) };
        let mut descriptors = Vec::new();
        match ask(&server, &request, &mut descriptors)? {
            Some(Reply::Lent) => Ok((Self { lender: Some(server), ..lease }, Some(descriptors))),
            Some(_) => Err(io::Error::other("another run has the mount")),
            None => Ok((lease, None)),
        }
    }

    /// Leaves `descriptors` with the server. If it lent the mount and has ended since, this fails: it was told to stop.
    pub fn park(self, descriptors: &[BorrowedFd<'_>], roots: &[&Path]) -> io::Result<()> {
        let request = Request::Park { key: self.key, idle_for: self.idle_for };
        if let Some(lender) = self.lender {
            return packet::send(lender, &request, descriptors);
        }
        let folder = Dir::open(&self.folder)?;
        if let Some(server) = connect(&folder)? {
            return packet::send(server, &request, descriptors);
        }
        // A server that was killed leaves its socket behind. One that has only just started ends if it loses its socket.
        let _ = rustix::fs::unlinkat(&folder, SOCKET, AtFlags::empty());
        let listener = packet::new_socket()?;
        rustix::net::bind(&listener, &packet::address(folder.as_fd(), SOCKET)?)?;
        rustix::net::listen(&listener, BACKLOG)?;
        // The request waits in the socket's queue, so this run need not wait for the server to be ready.
        packet::send(connect(&folder)?.ok_or(io::ErrorKind::NotFound)?, &request, descriptors)?;
        let inode = folder.stat(SOCKET.as_bytes())?.ok_or(io::ErrorKind::NotFound)?.ino;
        let mut command = Command::new(if own_program::can_serve() { "/proc/self/exe" } else { "overlay-run" });
        command.arg0("overlay-run").arg(SERVE_FLAG).arg(inode.to_string()).arg(self.folder.join(SOCKET)).args(roots);
        // It exits as soon as the server has forked from it. If this process ignores `SIGCHLD`, waiting fails.
        let _ = command.current_dir("/").stdin(listener).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait();
        Ok(())
    }
}

/// Ends the warm server whose socket is in `folder`, and waits for that. Returns whether there was one.
pub fn stop(folder: &Path) -> Result<bool> {
    let reaching = || "cannot reach the warm mount's server";
    let Some(server) = Dir::open(folder).and_then(|folder| connect(&folder)).context(reaching)? else {
        return Ok(false);
    };
    let has_ended = ask(&server, &Request::Stop, &mut Vec::new())
        .is_ok_and(|reply| reply.is_none() || is_readable_within(&server, MAX_WAIT_FOR_STOP));
    has_ended.then_some(true).ok_or_else(|| {
        Error::failed("the warm mount's server does not answer")
            .with_hint("kill the process `overlay-warm` of this tree, which holds none of your work")
    })
}

/// Returns `None` if nobody listens.
fn connect(folder: &Dir) -> io::Result<Option<OwnedFd>> {
    let socket = packet::new_socket()?;
    match rustix::net::connect(&socket, &packet::address(folder.as_fd(), SOCKET)?) {
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::CONNREFUSED) => Ok(None),
        connected => Ok(connected.map(|()| Some(socket))?),
    }
}

/// Returns `None` if the server ends without an answer.
fn ask(server: &OwnedFd, request: &Request, descriptors: &mut Vec<OwnedFd>) -> io::Result<Option<Reply>> {
    if packet::send(server, request, &[]).is_err() {
        return Ok(None);
    }
    if !is_readable_within(server, MAX_WAIT) {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(if let Received::Message(reply) = packet::receive(server, Some(descriptors)) { Some(reply) } else { None })
}

fn is_readable_within(socket: &OwnedFd, limit: Duration) -> bool {
    let limit = Timespec::try_from(limit).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::IN)], limit.as_ref())) == Ok(1)
}
