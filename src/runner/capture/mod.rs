//! Forwards a step's output as it arrives, and captures a copy of bounded size.
//!
//! If the output needs neither a copy nor a label, the step writes straight to our stdout and stderr. Otherwise it gets
//! a pipe. If our output is a terminal it gets a pseudo-terminal instead, so that it still prints as it would for a
//! person.

mod pty;
mod shell;
mod tail;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use self::pty::Pty;
use super::step::Step;
use crate::error::{Context, Result};
use crate::process::Control;

/// How much is kept of the start of the output, and of its end.
const HEAD: usize = 256 << 10;
const TAIL: usize = 764 << 10;
/// A longer line is labelled in pieces.
const LONGEST_LINE: usize = 64 << 10;
/// How often to compare the pseudo-terminal with our terminal. Polling is needed because no signal reports a change of
/// modes, or a resize while another process group is in the foreground.
const COMPARE_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// The longest wait for a stopped step's output. Its other processes may go on printing.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// How a job's steps reach our stdout and stderr.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OutputMode {
    Plain,
    /// Each line follows this label, and the steps have neither stdin nor the terminal.
    Labelled(String),
}

/// Which output to capture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    Nothing,
    All,
    /// All, and stdout by itself too.
    StdoutApart,
}

/// The captured output, without terminal escape sequences.
#[derive(Default)]
pub struct Output {
    pub all: Vec<u8>,
    pub stdout: Vec<u8>,
}

impl Output {
    /// The end of it as text that is safe to print; `None` if that is blank.
    pub fn tail(&self) -> Option<String> {
        Some(tail::printable(&self.all)).filter(|text| !text.is_empty())
    }
}

impl OutputMode {
    /// Calls `run` with `step`, redirecting its output if it must be captured or labelled.
    pub fn run_step<T>(
        &self,
        step: Step,
        capture: Capture,
        control: &Control,
        run: impl FnOnce(Step) -> Result<T>,
    ) -> Result<(T, Output)> {
        let (step, label) = match self {
            Self::Plain if capture == Capture::Nothing || is_interactive_shell(&step) => {
                return Ok((run(step)?, Output::default()));
            }
            Self::Plain => (step, None),
            Self::Labelled(label) => (step.without_stdin()?.detached(), Some(label.as_str())),
        };
        let cannot = || "cannot pass the step's output on";
        let (streams, [stdout, stderr]) = streams(capture, label).context(cannot)?;
        let (ended, end) = io::pipe().context(cannot)?;
        let (asker, flushes) = UnixStream::pair().context(cannot)?;
        asker.set_read_timeout(Some(FLUSH_TIMEOUT)).context(cannot)?;
        let asker = Arc::new(asker);
        std::thread::scope(|scope| {
            let copier =
                std::thread::Builder::new().spawn_scoped(scope, || copy(streams, &ended, flushes)).context(cannot)?;
            let asker = Arc::clone(&asker);
            control.flush_before_stop(Some(Arc::new(move || ask_for_flush(&asker))));
            let result = run(step.stdout(stdout).stderr(stderr));
            control.flush_before_stop(None);
            let _ = (&end).write_all(b"\n");
            Ok((result?, copier.join().unwrap_or_default()))
        })
    }
}

/// Whether the step runs a shell that prompts on our terminal. It has job control only if its stderr is that terminal.
fn is_interactive_shell(step: &Step) -> bool {
    step.stdio[0].is_none() && io::stdin().is_terminal() && shell::is_started_by(&step.argv)
}

/// Waits until [`copy`] has passed on all that the step has printed so far.
fn ask_for_flush(mut copier: &UnixStream) {
    if rustix::net::send(copier, b"?", rustix::net::SendFlags::NOSIGNAL).is_ok() {
        let _ = copier.read(&mut [0; 64]);
    }
}

/// The step's stdout or stderr, and the file of ours that it is copied to.
struct Stream<'a> {
    from: File,
    to: File,
    /// Set if `from` is the master of a pseudo-terminal.
    pty: Option<Pty>,
    label: Option<&'a str>,
    unfinished_line: Vec<u8>,
    apart: Option<BoundedOutput>,
}

/// The streams, and their ends for the step's stdout and stderr.
fn streams(capture: Capture, label: Option<&str>) -> io::Result<(Vec<Stream<'_>>, [OwnedFd; 2])> {
    let [stdout, stderr] =
        [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?].map(File::from);
    let identity = |file: &File| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    // If our stdout and stderr are the same file, use one stream for both, to keep their order.
    let is_one = capture != Capture::StdoutApart && identity(&stdout) == identity(&stderr);
    let stream = |to: File, is_apart: bool| -> io::Result<_> {
        let terminal = (to.is_terminal() && label.is_none() && !is_apart).then(|| Pty::like(&to).ok()).flatten();
        let pipe = || io::pipe().map(|(from, end)| (None, from.into(), end.into()));
        let (pty, from, end) = terminal.map_or_else(pipe, |(pty, master, slave)| Ok((Some(pty), master, slave)))?;
        rustix::io::ioctl_fionbio(&from, true)?;
        Ok((
            Stream {
                from: from.into(),
                to,
                pty,
                label,
                unfinished_line: Vec::new(),
                apart: is_apart.then(BoundedOutput::default),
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

/// Copies until `ended` is readable and no output is left. It does not wait for end of file, because a process that
/// another thread forked may still hold a stream open. Each request on `flushes` is answered once no output is left.
fn copy(mut streams: Vec<Stream<'_>>, ended: &impl AsFd, mut flushes: UnixStream) -> Output {
    let (mut all, mut stdout, mut buffer) = (BoundedOutput::default(), Vec::new(), vec![0; 64 << 10]);
    while !streams.is_empty() {
        let sources = streams.iter().map(|stream| stream.from.as_fd());
        let keyboards = streams.iter().filter_map(|stream| stream.pty.as_ref()?.awaited_keyboard(&stream.to));
        let mut polled: Vec<_> = [ended.as_fd(), flushes.as_fd()]
            .into_iter()
            .chain(sources)
            .chain(keyboards)
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let limit = streams.iter().any(|stream| stream.pty.is_some()).then_some(&COMPARE_EVERY);
        let _ = rustix::event::poll(&mut polled, limit);
        let is_ready = |fd: &PollFd<'_>| !fd.revents().is_empty();
        let has_output = polled[2..][..streams.len()].iter().any(is_ready);
        let (has_ended, is_flushed) = (is_ready(&polled[0]), is_ready(&polled[1]) && !has_output);
        for Stream { from, to, pty, .. } in &mut streams {
            if let Some(pty) = pty {
                pty.reconcile(from, to);
                pty.pass_keys(from, to);
            }
        }
        if is_flushed && flushes.read(&mut [0]).is_ok() {
            let _ = flushes.write(b"!");
        }
        streams.retain_mut(|stream| {
            let is_open = match stream.from.read(&mut buffer) {
                Ok(length @ 1..) => {
                    all.push(&buffer[..length]);
                    // If our reader has gone, close the step's stream too, so that the step finds out.
                    stream.pass_on(&buffer[..length]).is_ok()
                }
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    !has_ended
                }
                Ok(0) | Err(_) => false,
            };
            if !is_open {
                let _ = stream.finish_line();
                stream.pty.take().into_iter().for_each(|pty| pty.restore(&stream.to));
                stdout.extend(stream.apart.take().map(BoundedOutput::finish).unwrap_or_default());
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
struct BoundedOutput {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl BoundedOutput {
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
