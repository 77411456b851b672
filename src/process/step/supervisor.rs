//! The supervisor: starts a step's command, reaps orphans, carries out the host's orders, and kills what is left.
//! With a lifeline, what is left runs on until the server says otherwise.
//!
//! Every signal stays blocked, so those that the terminal sends to the process group have no effect here.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::SIGCHLD;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, set_parent_process_death_signal, setsid,
    test_kill_process_group, waitid,
};

use super::descendants::Descendants;
use super::program::Program;
use super::relay::PrivateTerminal;
use crate::process::child::channel::{Channel, Order, Report};
use crate::process::child::descriptors::Descriptors;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::sandbox::Confiner;
use crate::sys::{fork, signal};

/// How often [`Report::Wake`] is repeated. One that comes just before the host stops does not wake it.
const WAKE_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct Supervisor<'a> {
    pub channel: &'a Channel,
    pub lifeline: Option<&'a Channel>,
    /// The mounts to sync once no process is left.
    pub roots: &'a [CString],
    /// The step ends if this process does.
    pub parent: Option<Pid>,
    pub descendants: Descendants,
    /// The command has left the host's process group, so a signal for the host may be meant for all of its own.
    pub relays_to_group: bool,
    /// The terminal of the session that this process then leads.
    pub private: Option<&'a PrivateTerminal>,
}

impl Supervisor<'_> {
    /// Runs the command, and reports how it ended. Returns once no process of the step is left.
    pub fn run(&self, program: &Program, descriptors: &Descriptors, confiner: Option<&Confiner<'_>>) {
        if self.relays_to_group {
            // In a shared sandbox, only this process can end the step once the host's group has been killed.
            let _ = setsid();
        }
        let early_signal = || early_signal(self.channel).or_else(|| early_signal(self.lifeline?));
        let started = self.prepare().and_then(|signals| match early_signal() {
            Some(signal) => Ok(Err(signal)),
            None => self.start(program, descriptors, confiner).map(|command| Ok((signals, command))),
        });
        let (signals, command) = match started {
            Ok(Ok(started)) => started,
            Ok(Err(signal)) => return self.report(Report::Ended(signal)),
            Err(failure) => return self.report(Report::Failed(failure)),
        };
        let lifeline = self.lifeline.unwrap_or(self.channel);
        let terminal =
            self.private.map_or([signals.as_fd(); 2], |private| [private.master.as_fd(), private.slave.as_fd()]);
        let mut own = [self.channel.as_fd(), signals.as_fd(), lifeline.as_fd(), terminal[0], terminal[1]]
            .map(|fd| fd.as_raw_fd());
        own.sort_unstable();
        fork::close_all_but(&own);

        let mut step = Running {
            channel: self.channel,
            command,
            descendants: self.descendants,
            is_stop_reported: false,
            host: Host::Running,
            status: None,
            terminating: false,
            relays_to_group: self.relays_to_group,
            relayed: None,
        };
        let ended_by_itself = self.watch(&mut step, &signals);
        if let (true, Some(lifeline), Some(status)) = (ended_by_itself, self.lifeline, step.status)
            && reap_and_see_if_any_is_left()
        {
            // What the caller does to its process group from now on must not reach this process.
            let _ = setsid();
            self.report(Report::LeavesProcesses);
            self.report(Report::Ended(status));
            self.outlive_command(lifeline, &signals);
            return self.descendants.kill_and_reap(|_, _| {});
        }
        self.descendants.kill_and_reap(|pid, status| step.record_status(pid, status));
        self.roots.iter().for_each(sync);
        self.report(Report::Ended(step.status.unwrap_or(libc::SIGKILL)));
    }

    /// This blocks, since a stopped host may have left the queue full of unread reports.
    fn report(&self, report: Report) {
        let _ = self.channel.send_with(report, &[]);
    }

    /// Returns a signalfd for `SIGCHLD`.
    fn prepare(&self) -> Result<SignalFd, Failure> {
        if let Some(private) = self.private {
            rustix::process::ioctl_tiocsctty(&private.slave).at(Stage::Supervise)?;
        }
        if !self.descendants.die_with_this_process() {
            // A subreaper has to outlive its parent to end the step, so the parent's death only wakes it.
            set_parent_process_death_signal(Some(Signal::CHILD)).at(Stage::Supervise)?;
        }
        SignalFd::with_flags(&SigSet::from(SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            .at(Stage::Supervise)
    }

    fn start(
        &self,
        program: &Program,
        descriptors: &Descriptors,
        confiner: Option<&Confiner<'_>>,
    ) -> Result<Pid, Failure> {
        let supervisor = getpid();
        fork::spawn_watched(&mut || {
            // For when the supervisor and the launcher are killed together, and nobody is left to end the step.
            if set_parent_process_death_signal(Some(Signal::KILL)).is_ok() && getppid() != Some(supervisor) {
                return;
            }
            let Err(failure) = program.exec(descriptors, confiner);
            self.channel.send(Report::Failed(failure));
        })
        .at(Stage::Fork)
    }

    /// Carries out orders while the command runs. Returns whether it ended without being told to.
    fn watch(&self, step: &mut Running, signals: &SignalFd) -> bool {
        while step.reap() || step.host != Host::Running {
            if getppid() != self.parent {
                return false;
            }
            let must_wake = step.host == Host::NeedsWaking;
            if must_wake {
                self.channel.send(Report::Wake);
            }
            let sources = [self.channel, self.lifeline.unwrap_or(self.channel)];
            let mut events = [signals.as_fd(), sources[0].as_fd(), sources[1].as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut events, must_wake.then_some(&WAKE_INTERVAL));
            let _ = signals.read_signal();
            let ready = sources.into_iter().zip(&events[1..]).find(|(_, event)| !event.revents().is_empty());
            if ready.is_some_and(|(source, _)| !step.handle_order(source.receive().unwrap_or(Order::Kill))) {
                return false;
            }
        }
        !step.terminating && !step.was_interrupted()
    }

    /// Reaps the processes that the command left, until there are none or the server wants them killed.
    fn outlive_command(&self, lifeline: &Channel, signals: &SignalFd) {
        // The host reads the private terminal until it hangs up. After that, a full terminal would block its writers.
        let mut drained: Option<&PrivateTerminal> = None;
        while reap_and_see_if_any_is_left() && getppid() == self.parent {
            let mut events = [
                PollFd::new(lifeline, PollFlags::IN),
                PollFd::new(signals, PollFlags::IN),
                drained.map_or(PollFd::new(self.channel, PollFlags::HUP), |private| {
                    PollFd::new(&private.master, PollFlags::IN)
                }),
            ];
            let _ = poll(&mut events[..if self.private.is_some() { 3 } else { 2 }], None);
            let _ = signals.read_signal();
            if !events[2].revents().is_empty() {
                drained = self.private.inspect(|private| private.discard_output());
            }
            if !events[0].revents().is_empty() {
                let Some(Order::Terminate) = lifeline.receive() else { return };
                self.descendants.terminate();
            }
        }
    }
}

/// Closing a file flushes its dirty pages. So this matters only for a file that the kernel itself still holds open.
fn sync(root: &CString) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let _ = rustix::fs::open(&**root, flags, Mode::empty()).and_then(rustix::fs::syncfs);
}

fn reap_and_see_if_any_is_left() -> bool {
    loop {
        match fork::wait_any(libc::WNOHANG) {
            Ok(Some(_)) => {}
            other => return other.is_ok(),
        }
    }
}

/// The signal that ends the step before it starts, if `channel` has brought one already. Its number is also the wait status
/// of a process that it killed.
fn early_signal(channel: &Channel) -> Option<i32> {
    while poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) {
        match channel.receive() {
            Some(Order::Suspend) => {}
            Some(Order::Signal(signal) | Order::TerminalSignal(signal)) => return Some(signal),
            Some(Order::Terminate) => return Some(libc::SIGTERM),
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
    relays_to_group: bool,
    /// The last signal that was sent to the host, and passed on.
    relayed: Option<i32>,
}

impl Running<'_> {
    /// Whether the command ended by the signal that was passed on. Its children are then no background processes.
    fn was_interrupted(&self) -> bool {
        self.status.zip(self.relayed).is_some_and(|(status, number)| match libc::WIFEXITED(status) {
            true => libc::WEXITSTATUS(status) - 128 == number,
            false => libc::WTERMSIG(status) == number,
        })
    }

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
            Order::Signal(number) => {
                self.relayed = Some(number);
                // A command that has only just been forked has no group yet.
                match self.relays_to_group && test_kill_process_group(self.command).is_ok() {
                    true => self.signal_its_group(number),
                    false => signal::send(self.command, number),
                }
            }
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
                self.descendants.terminate();
            }
        }
        true
    }

    /// Does nothing unless the command leads a process group, as `timeout` and every detached step do.
    fn signal_its_group(&self, number: i32) {
        signal::send_to_group(self.command, number);
    }
}
