//! A client's connection to the process that has an attempt.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use super::message::{Reply, Request};
use super::packet::{self, Received};
use crate::error::{Context, Error, Result};
use crate::sys::peer;

/// How often a waiting client asks whether to give up.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Connection {
    socket: OwnedFd,
    /// The attempt's name, for messages.
    name: String,
    /// The server's last reply had another version.
    is_other_version: bool,
    /// The server hung up without an answer.
    has_ended: bool,
}

impl Connection {
    /// Connects to the socket at `path`, which is that of the attempt `name`. Returns `None` if nobody listens there.
    pub fn open(path: &Path, name: &str) -> Result<Option<Self>> {
        let connect = || -> io::Result<OwnedFd> {
            let (dir, file) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
            let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let socket = packet::new_socket()?;
            rustix::net::connect(&socket, &packet::address(dir.as_fd(), &file.to_string_lossy())?)?;
            Ok(socket)
        };
        match connect() {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                Ok(None)
            }
            socket => {
                let socket = socket.context(|| format!("cannot reach the attempt {name}"))?;
                Ok(Some(Self { socket, name: name.into(), is_other_version: false, has_ended: false }))
            }
        }
    }

    /// `None` if the server is in a PID namespace that this process cannot see.
    pub fn server(&self) -> Option<Pid> {
        peer::of(self.socket.as_fd()).ok()?.pid
    }

    pub fn is_other_version(&self) -> bool {
        self.is_other_version
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Sends `request`, and waits for the reply. A refusal is an error.
    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.ask_until(request, || Ok(())).map(|(reply, _)| reply)
    }

    /// As [`Self::ask`], but gives up after `limit`.
    pub fn ask_briefly(&mut self, request: &Request, limit: Duration) -> Result<Reply> {
        let (started, name) = (Instant::now(), self.name.clone());
        let is_late = || match started.elapsed() > limit {
            true => Err(Error::failed(format!("the attempt {name} does not answer"))),
            false => Ok(()),
        };
        self.ask_until(request, is_late).map(|(reply, _)| reply)
    }

    /// As [`Self::ask`], but gives up once `check` fails. Also returns the reply's descriptors.
    pub fn ask_until(&mut self, request: &Request, check: impl Fn() -> Result<()>) -> Result<(Reply, Vec<OwnedFd>)> {
        match packet::send(&self.socket, request, &[]) {
            // The server may have answered before it hung up.
            Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
            sent => sent.context(|| format!("cannot reach the attempt {}", self.name))?,
        }
        let patience = Timespec::try_from(PATIENCE).ok();
        while poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], patience.as_ref()) != Ok(1) {
            check()?;
        }
        let (mut descriptors, name) = (Vec::new(), &self.name);
        let received = packet::receive(&self.socket, Some(&mut descriptors));
        self.has_ended = matches!(received, Received::Closed);
        match received {
            Received::Message(Reply::Refused(refusal)) => Err(refusal.into_error()),
            Received::Message(reply) => Ok((reply, descriptors)),
            Received::Closed => Err(Error::failed(format!("the server of the attempt {name} has ended"))
                .with_hint(format!("its work is not lost: see `overlay-run status {name}`"))),
            Received::OtherVersion | Received::Garbage => {
                self.is_other_version = true;
                Err(self.unexpected())
            }
        }
    }

    /// The error for a reply that does not fit the request.
    pub fn unexpected(&self) -> Error {
        let name = &self.name;
        Error::failed(format!("the attempt {name} is served by another version of overlay-run"))
            .with_hint(format!("`overlay-run stop {name}` keeps it, and the next `exec` starts this version"))
    }
}
