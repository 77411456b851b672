//! The work of a step's init or subreaper: start the command, reap orphans, obey the host, and leave nothing behind.
//!
//! Every signal stays blocked, so those that the terminal sends to the process group have no effect here.

use std::os::fd::{AsFd, AsRawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getppid, setsid};

use super::channel::{Channel, Order, Report};
use super::descendants::Descendants;
use super::descriptors::Descriptors;
use super::failure::{At, Failure, Stage};
use super::program::Program;
use super::sandbox::Cell;
use crate::sys::{fork, signal};

/// Returns the command's wait status, once no process of the step is left.
pub fn supervise(
    channel: &Channel,
    program: &Program,
    descriptors: &Descriptors,
    cell: Option<&Cell<'_>>,
    descendants: Descendants,
) -> Result<i32, Failure> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags).at(Stage::Supervise)?;
    let parent = getppid();
    if !descendants.die_with_us() {
        // A subreaper has to outlive the host, to end the step. Being woken is enough.
        prctl::set_pdeathsig(Signal::SIGCHLD).at(Stage::Supervise)?;
    }
    if let Some(signal) = early_signal(channel) {
        return Ok(signal);
    }
    let command = fork::spawn_watched(&mut || {
        let Err(failure) = program.exec(descriptors, cell);
        channel.send(Report::Failed(failure));
    })
    .at(Stage::Fork)?;

    let mut own = [channel.as_fd().as_raw_fd(), signals.as_raw_fd()];
    own.sort_unstable();
    fork::close_all_but(&own);
    if !descendants.die_with_us() {
        // It has to survive a SIGKILL to the host's process group too. A new group in the same session would stop that
        // one from ever counting as orphaned, and so change what Ctrl-Z does.
        let _ = setsid();
    }

    let mut step = Running {
        channel,
        command,
        descendants,
        stopped_by: None,
        foreground: program.foreground,
        status: None,
        terminating: false,
    };
    while step.reap() && getppid() == parent {
        let mut events = [channel.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut events, PollTimeout::NONE);
        let _ = signals.read_signal();
        let [orders, _] = events;
        if orders.any() == Some(true) && !step.obey(channel.receive().unwrap_or(Order::Kill)) {
            break;
        }
    }
    descendants.end(|pid, status| step.note(pid, status));
    Ok(step.status.unwrap_or(libc::SIGKILL))
}

/// The signal that ends the step before it starts, if the host has sent one already. Its number is also the wait status
/// of a process that it killed.
fn early_signal(channel: &Channel) -> Option<i32> {
    if poll(&mut [PollFd::new(channel.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(1) {
        return None;
    }
    Some(match channel.receive() {
        Some(Order::Signal(signal) | Order::TerminalSignal(signal)) => signal,
        _ => libc::SIGKILL,
    })
}

struct Running<'a> {
    channel: &'a Channel,
    command: Pid,
    descendants: Descendants,
    foreground: bool,
    stopped_by: Option<i32>,
    status: Option<i32>,
    /// Once asked to end, the command's children get the same time to tidy up as it does.
    terminating: bool,
}

impl Running<'_> {
    fn note(&mut self, pid: Pid, status: i32) {
        if pid != self.command || self.status.is_some() {
            return;
        }
        self.stopped_by = libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status));
        if self.stopped_by.is_some() {
            self.channel.send(Report::Stopped);
        } else if !libc::WIFCONTINUED(status) {
            self.status = Some(status);
        }
    }

    /// Collects the processes that have ended, and says whether the step goes on.
    fn reap(&mut self) -> bool {
        loop {
            match fork::wait_any(libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED) {
                Ok(Some((pid, status))) => self.note(pid, status),
                Ok(None) => return self.status.is_none() || self.terminating,
                Err(_) => return false,
            }
        }
    }

    /// Says whether the step goes on.
    fn obey(&mut self, order: Order) -> bool {
        match order {
            Order::Kill => return false,
            // Once the command is reaped its pid may be someone else's.
            _ if self.status.is_some() => {}
            Order::Signal(number) => signal::send(self.command, number),
            Order::TerminalSignal(_) if self.foreground => {}
            Order::TerminalSignal(number) => signal::send(Pid::from_raw(-self.command.as_raw()), number),
            Order::ConfirmStop => {
                let goes_on = self.reap();
                self.stopped_by.into_iter().for_each(|number| self.channel.send(Report::StillStopped(number)));
                return goes_on;
            }
            Order::Continue => {
                signal::send(self.command, libc::SIGCONT);
                signal::send(Pid::from_raw(-self.command.as_raw()), libc::SIGCONT);
            }
            Order::Terminate => {
                self.terminating = true;
                self.descendants.signal(libc::SIGTERM);
                self.descendants.signal(libc::SIGCONT);
            }
        }
        true
    }
}
