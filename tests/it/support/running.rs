//! Running a process under a watchdog, so that a hang fails its test instead of blocking the suite.

use std::fmt;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};

/// Generous, since only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Ways to run a [`Command`] under the watchdog. Its stdout and stderr are captured through pipes.
pub trait Run {
    fn start(&mut self) -> Running;

    #[track_caller]
    fn run(&mut self) -> Outcome {
        self.start().finish()
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        let name = format!("{:?} {:?}", self.get_program(), self.get_args().collect::<Vec<_>>());
        let spawned = self.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let exited = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        let (stdout, stderr) = (drain(child.stdout.take().unwrap()), drain(child.stderr.take().unwrap()));
        Running { name, child, exited, stdout, stderr, patience: PATIENCE, reaped: false }
    }
}

/// A process that has started. Dropping it kills it, and the process group that it leads.
pub struct Running {
    name: String,
    pub child: Child,
    exited: OwnedFd,
    stdout: Receiver<Vec<u8>>,
    stderr: Receiver<Vec<u8>>,
    patience: Duration,
    reaped: bool,
}

impl Running {
    /// Changes how long each wait may take.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Signals the process alone, not its group.
    pub fn signal(&self, signal: Signal) {
        rustix::process::pidfd_send_signal(&self.exited, signal).unwrap();
    }

    /// Waits for the process to exit and for everything that holds its pipes to close them.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        if self.first_readable(&[self.exited.as_fd()]).is_none() {
            self.fail("hung");
        }
        let deadline = Instant::now() + self.patience;
        let (Ok(stdout), Ok(stderr)) = (collect(&self.stdout, deadline), collect(&self.stderr, deadline)) else {
            self.fail("exited, but something still holds its pipes");
        };
        self.reaped = true;
        Outcome { status: self.child.wait().unwrap(), stdout, stderr }
    }

    /// Waits until `fd` can be read, and fails if the process exits first.
    #[track_caller]
    pub fn wait_for(&mut self, fd: BorrowedFd<'_>, event: &str) {
        match self.first_readable(&[fd, self.exited.as_fd()]) {
            Some(0) => {}
            Some(_) => self.fail(&format!("exited before {event}")),
            None => self.fail(&format!("hung before {event}")),
        }
    }

    fn first_readable(&self, fds: &[BorrowedFd<'_>]) -> Option<usize> {
        let mut polled: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let limit = Timespec::try_from(self.patience).unwrap();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&limit))).unwrap();
        polled.iter().position(|fd| !fd.revents().is_empty())
    }

    #[track_caller]
    fn fail(&mut self, what: &str) -> ! {
        self.kill();
        let deadline = Instant::now() + Duration::from_secs(1);
        let [stdout, stderr] =
            [&self.stdout, &self.stderr].map(|pipe| collect(pipe, deadline).unwrap_or_else(|so_far| so_far));
        panic!("{} {what}\n--- stdout\n{stdout}\n--- stderr\n{stderr}", self.name);
    }

    fn kill(&mut self) {
        // Until the child is reaped its number cannot be reused, so a group of that number is its own.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = rustix::process::pidfd_send_signal(&self.exited, Signal::KILL);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.reaped && matches!(self.child.try_wait(), Ok(None)) {
            self.kill();
            // A process stuck in a request to a FUSE server may not die at all.
            self.patience = Duration::from_secs(5);
            self.first_readable(&[self.exited.as_fd()]);
            let _ = self.child.try_wait();
        }
    }
}

fn drain(mut pipe: impl Read + Send + 'static) -> Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = pipe.read(&mut buffer) {
            if sender.send(buffer[..length].to_vec()).is_err() {
                break;
            }
        }
    });
    receiver
}

/// Everything up to the end of the pipe; as an error, what had come by the deadline.
fn collect(pipe: &Receiver<Vec<u8>>, deadline: Instant) -> Result<String, String> {
    let mut bytes = Vec::new();
    loop {
        match pipe.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(chunk) => bytes.extend(chunk),
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(String::from_utf8_lossy(&bytes).into()),
            Err(mpsc::RecvTimeoutError::Timeout) => return Err(String::from_utf8_lossy(&bytes).into()),
        }
    }
}

/// How a process ended, and what it printed.
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Asserts that stderr contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "stderr lacks {text:?}: {self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}\n--- stdout\n{}\n--- stderr\n{}", self.status, self.stdout, self.stderr)
    }
}
