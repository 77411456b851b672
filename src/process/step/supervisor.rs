//! The supervisor: starts a step's command, reaps orphans, carries out the host's orders, and kills what is left.
//!
//! Every signal stays blocked, so those that the terminal sends to the process group have no effect here.

use std::os::fd::{AsFd, AsRawFd};

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::SIGCHLD;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, set_parent_process_death_signal, waitid};

use super::descendants::Descendants;
use super::program::Program;
use crate::process::child::channel::{Channel, Order, Report};
use crate::process::child::descriptors::Descriptors;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::sandbox::Confiner;
use crate::sys::{fork, signal};

/// How often [`Report::Wake`] is repeated. One that comes just before the host stops does not wake it.
const WAKE_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// Returns the command's wait status, once no process of the step is left. The step ends if `parent` does.
pub fn supervise(
    channel: &Channel,
    program: &Program,
    descriptors: &Descriptors,
    confiner: Option<&Confiner<'_>>,
    parent: Option<Pid>,
    descendants: Descendants,
) -> Result<i32, Failure> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = SignalFd::with_flags(&SigSet::from(SIGCHLD), flags).at(Stage::Supervise)?;
    if !descendants.die_with_this_process() {
        // A subreaper has to outlive its parent to end the step, so the parent's death only wakes it.
        set_parent_process_death_signal(Some(Signal::CHILD)).at(Stage::Supervise)?;
    }
    if let Some(signal) = early_signal(channel) {
        return Ok(signal);
    }
    let supervisor = getpid();
    let command = fork::spawn_watched(&mut || {
        // For when the supervisor and the launcher are killed together, and nobody is left to end the step.
        if set_parent_process_death_signal(Some(Signal::KILL)).is_ok() && getppid() != Some(supervisor) {
            return;
        }
        let Err(failure) = program.exec(descriptors, confiner);
        channel.send(Report::Failed(failure));
    })
    .at(Stage::Fork)?;

    let mut own = [channel.as_fd().as_raw_fd(), signals.as_raw_fd()];
    own.sort_unstable();
    fork::close_all_but(&own);

    let mut step = Running {
        channel,
        command,
        descendants,
        is_stop_reported: false,
        host: Host::Running,
        status: None,
        terminating: false,
    };
    while (step.reap() || step.host != Host::Running) && getppid() == parent {
        let must_wake = step.host == Host::NeedsWaking;
        if must_wake {
            channel.send(Report::Wake);
        }
        let mut events = [channel.as_fd(), signals.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut events, must_wake.then_some(&WAKE_INTERVAL));
        let _ = signals.read_signal();
        let [orders, _] = events;
        if !orders.revents().is_empty() && !step.handle_order(channel.receive().unwrap_or(Order::Kill)) {
            break;
        }
    }
    descendants.kill_and_reap(|pid, status| step.record_status(pid, status));
    Ok(step.status.unwrap_or(libc::SIGKILL))
}

/// The signal that ends the step before it starts, if the host has sent one already. Its number is also the wait status
/// of a process that it killed.
fn early_signal(channel: &Channel) -> Option<i32> {
    while poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) {
        match channel.receive() {
            Some(Order::Suspend) => {}
            Some(Order::Signal(signal) | Order::TerminalSignal(signal)) => return Some(signal),
            _ => return Some(libc::SIGKILL),
        }
    }
    None
}

/// The host's job-control state. It stops when the command does, because the user's shell watches the host.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Host {
    Running,
    /// It has been told that the command is stopped, and has not answered yet.
    Stopped,
    /// Meanwhile the command was continued or has ended, so the host must run again.
    NeedsWaking,
}

struct Running<'a> {
    channel: &'a Channel,
    command: Pid,
    descendants: Descendants,
    host: Host,
    /// Whether the host has yet to confirm the last [`Report::Stopped`].
    is_stop_reported: bool,
    status: Option<i32>,
    /// Once asked to end, the command's children get the same time to tidy up as it does.
    terminating: bool,
}

impl Running<'_> {
    fn record_status(&mut self, pid: Pid, status: i32) {
        if pid != self.command || self.status.is_some() {
            return;
        }
        self.wake_host_if_stopped();
        if !libc::WIFCONTINUED(status) {
            self.status = Some(status);
        }
    }

    fn wake_host_if_stopped(&mut self) {
        if self.host == Host::Stopped {
            self.host = Host::NeedsWaking;
        }
    }

    /// Reaps the processes that have ended, and reports a new stop. Returns whether the step goes on.
    fn reap(&mut self) -> bool {
        let has_children = loop {
            match fork::wait_any(libc::WNOHANG | libc::WCONTINUED) {
                Ok(Some((pid, status))) => self.record_status(pid, status),
                other => break other.is_ok(),
            }
        };
        if !self.is_stop_reported && self.stopped_by(WaitIdOptions::NOWAIT).is_some() {
            self.is_stop_reported = true;
            self.wake_host_if_stopped();
            self.channel.send(Report::Stopped);
        }
        has_children && (self.status.is_none() || self.terminating)
    }

    /// The signal that has stopped the command, if it is stopped now. `waitid` keeps reporting a stop until it is
    /// called without `NOWAIT`.
    fn stopped_by(&self, options: WaitIdOptions) -> Option<i32> {
        let command = self.status.is_none().then_some(self.command)?;
        waitid(WaitId::Pid(command), options | WaitIdOptions::STOPPED | WaitIdOptions::NOHANG).ok()??.stopping_signal()
    }

    /// Returns whether the step goes on.
    fn handle_order(&mut self, order: Order) -> bool {
        match order {
            Order::Kill => return false,
            Order::Resume { continues_command } => {
                // The command may have been continued with the host, and have stopped anew.
                self.reap();
                if std::mem::replace(&mut self.host, Host::Running) == Host::Stopped && continues_command {
                    signal::send(self.command, libc::SIGCONT);
                    self.signal_its_group(libc::SIGCONT);
                }
            }
            // Once the command is reaped its pid may be someone else's.
            _ if self.status.is_some() => {}
            Order::Signal(number) => signal::send(self.command, number),
            Order::TerminalSignal(number) => self.signal_its_group(number),
            Order::Suspend => self.signal_its_group(libc::SIGTSTP),
            Order::ConfirmStop => {
                self.is_stop_reported = false;
                if self.host == Host::Running
                    && let Some(number) = self.stopped_by(WaitIdOptions::empty())
                {
                    self.host = Host::Stopped;
                    self.channel.send(Report::StillStopped(number));
                }
            }
            Order::Terminate => {
                self.terminating = true;
                self.descendants.signal(libc::SIGTERM);
                self.descendants.signal(libc::SIGCONT);
            }
        }
        true
    }

    /// Does nothing unless the command leads a process group, as `timeout` and every detached step do.
    fn signal_its_group(&self, number: i32) {
        signal::send_to_group(self.command, number);
    }
}
