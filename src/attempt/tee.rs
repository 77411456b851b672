//! Passing a step's output on as it comes, while keeping a bounded copy.
//!
//! A step whose output needs neither a copy nor a label writes straight to ours. Otherwise it gets a pipe, or a
//! pseudo-terminal where ours is a terminal, so that it still prints as it would for a person.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::OptionalActions;

use super::Step;
use crate::error::{Context, Result};

/// How much is kept of the start of the output, and of its end.
const HEAD: usize = 256 << 10;
const TAIL: usize = 764 << 10;
/// A longer line is labelled in pieces.
const LONGEST_LINE: usize = 64 << 10;

/// How a job's steps reach our stdout and stderr.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relay {
    Plain,
    /// Each line follows this label, and the steps have neither stdin nor the terminal.
    Labelled(String),
}

/// What to keep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    Nothing,
    All,
    /// All, and stdout by itself too.
    StdoutApart,
}

/// What was kept, without terminal escapes.
#[derive(Default)]
pub struct Output {
    pub all: Vec<u8>,
    pub stdout: Vec<u8>,
}

impl Relay {
    /// Calls `run` with `step`, its output diverted as need be.
    pub fn around<T>(&self, step: Step, capture: Capture, run: impl FnOnce(Step) -> Result<T>) -> Result<(T, Output)> {
        let (step, label) = match self {
            Self::Plain if capture == Capture::Nothing => return Ok((run(step)?, Output::default())),
            Self::Plain => (step, None),
            Self::Labelled(label) => (step.without_stdin()?.detached(), Some(label.as_str())),
        };
        let cannot = || "cannot pass the step's output on";
        let (streams, [stdout, stderr]) = streams(capture, label).context(cannot)?;
        let (ended, end) = io::pipe().context(cannot)?;
        std::thread::scope(|scope| {
            let copier = std::thread::Builder::new().spawn_scoped(scope, || copy(streams, &ended)).context(cannot)?;
            let result = run(step.stdout(stdout).stderr(stderr));
            let _ = (&end).write_all(b"\n");
            Ok((result?, copier.join().unwrap_or_default()))
        })
    }
}

/// One of the step's outputs, on its way to one of ours.
struct Stream<'a> {
    from: File,
    to: File,
    label: Option<&'a str>,
    unfinished_line: Vec<u8>,
    apart: Option<Bounded>,
}

/// The streams, and their ends for the step's stdout and stderr.
fn streams(capture: Capture, label: Option<&str>) -> io::Result<(Vec<Stream<'_>>, [OwnedFd; 2])> {
    let [stdout, stderr] =
        [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?].map(File::from);
    let identity = |file: &File| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    // One stream keeps the two in order.
    let is_one = capture != Capture::StdoutApart && identity(&stdout) == identity(&stderr);
    let stream = |to: File, is_apart: bool| -> io::Result<_> {
        let terminal = (to.is_terminal() && label.is_none() && !is_apart).then(|| terminal_like(&to).ok()).flatten();
        let (from, end) = terminal.map_or_else(|| io::pipe().map(|(from, end)| (from.into(), end.into())), Ok)?;
        rustix::io::ioctl_fionbio(&from, true)?;
        Ok((
            Stream {
                from: from.into(),
                to,
                label,
                unfinished_line: Vec::new(),
                apart: is_apart.then(Bounded::default),
            },
            end,
        ))
    };
    let (first, out) = stream(stdout, capture == Capture::StdoutApart)?;
    if is_one {
        return Ok((vec![first], [out.try_clone()?, out]));
    }
    let (second, err) = stream(stderr, false)?;
    Ok((vec![first, second], [out, err]))
}

/// Both ends of a pseudo-terminal of the size of `ours`, which leaves line ends to that one.
fn terminal_like(ours: &File) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut modes = rustix::termios::tcgetattr(&slave)?;
    modes.output_modes.remove(rustix::termios::OutputModes::OPOST);
    rustix::termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    rustix::termios::tcsetwinsize(&slave, rustix::termios::tcgetwinsize(ours)?)?;
    Ok((master, slave))
}

/// Copies until `ended` can be read and nothing is left. A process that another thread forked may still hold a
/// stream open, so its end is not waited for.
fn copy(mut streams: Vec<Stream<'_>>, ended: &impl AsFd) -> Output {
    let (mut all, mut stdout, mut buffer) = (Bounded::default(), Vec::new(), vec![0; 64 << 10]);
    while !streams.is_empty() {
        let sources = streams.iter().map(|stream| stream.from.as_fd());
        let mut polled: Vec<_> =
            [ended.as_fd()].into_iter().chain(sources).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let has_ended = rustix::event::poll(&mut polled, None).is_ok() && !polled[0].revents().is_empty();
        streams.retain_mut(|stream| {
            let is_open = match stream.from.read(&mut buffer) {
                Ok(length @ 1..) => {
                    all.push(&buffer[..length]);
                    // If nobody reads ours any more, closing the step's tells it so.
                    stream.pass_on(&buffer[..length]).is_ok()
                }
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    !has_ended
                }
                Ok(0) | Err(_) => false,
            };
            if !is_open {
                let _ = stream.finish_line();
                stdout.extend(stream.apart.take().map(Bounded::finish).unwrap_or_default());
            }
            is_open
        });
    }
    Output { all: all.finish(), stdout }
}

impl Stream<'_> {
    fn pass_on(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(apart) = &mut self.apart {
            apart.push(bytes);
        }
        if self.label.is_none() {
            return write_waiting(&self.to, bytes);
        }
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished_line.extend(piece);
            if piece.ends_with(b"\n") || self.unfinished_line.len() >= LONGEST_LINE {
                self.finish_line()?;
            }
        }
        Ok(())
    }

    fn finish_line(&mut self) -> io::Result<()> {
        let line = std::mem::take(&mut self.unfinished_line);
        let Some(label) = self.label.filter(|_| !line.is_empty()) else { return Ok(()) };
        // Holding the lock keeps the lines of different jobs apart.
        let _turn = io::stdout().lock();
        write_waiting(&self.to, &[label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat())
    }
}

/// Writes all of `bytes`, even if whoever shares `to` has made it non-blocking.
fn write_waiting(mut to: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(length) => bytes = &bytes[length..],
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                let _ = rustix::event::poll(&mut [PollFd::new(&to, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The start and the end of any amount of output.
#[derive(Default)]
struct Bounded {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Bounded {
    fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(TAIL);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    fn finish(mut self) -> Vec<u8> {
        if self.left_out > 0 {
            self.head.extend(format!("\n[overlay-run left out {} bytes here]\n", self.left_out).as_bytes());
        }
        self.head.extend(self.tail);
        if self.head.contains(&0x1b) { anstream::adapter::strip_bytes(&self.head).into_vec() } else { self.head }
    }
}
