//! The host's side of one step: fork its launcher, keep its time limit, and learn how it ended.

mod descendants;
mod job_control;
mod launcher;
mod program;
mod relay;
mod supervisor;
mod terminal;

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;

use self::job_control::JobControl;
use self::launcher::Launcher;
pub use self::launcher::mount_proc;
use self::program::Program;
pub use self::relay::Relay;
use self::terminal::{Terminal, is_interactive_ash};
use crate::error::{Context, Error, Result};
use crate::process::child::channel::{Channel, Order, Report};
use crate::process::child::descriptors::Descriptors;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::namespace_fds::NamespaceFds;
use crate::process::control::Registration;
use crate::process::sandbox::{Confiner, SharedNamespaces};
use crate::process::{Control, Exit, Launch};
use crate::sys::fork;
use crate::sys::stop::CtrlZ;

/// How long a step that has timed out gets between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(2);

pub struct Step<'a> {
    launcher: Pid,
    channel: Arc<Channel>,
    command: PathBuf,
    cwd: PathBuf,
    deadline: Option<Instant>,
    terminal: Option<Terminal>,
    relay: Option<Relay>,
    is_foreground: bool,
    registration: Registration<'a>,
}

/// Where a step runs, and what confines it.
#[derive(Default)]
pub struct Placement<'a> {
    /// `None` where the mounts are in the host's own namespace.
    pub namespaces: Option<&'a NamespaceFds>,
    /// The paths of the mounts that are to be synced when the step has ended.
    pub roots: &'a [CString],
    pub confiner: Option<&'a Confiner<'a>>,
    /// In a live attempt's sandbox, the namespaces that it shares with the other commands.
    pub shared: Option<&'a SharedNamespaces>,
    /// Protects the real tree from a step that has no `namespaces`.
    pub landlock_ruleset: Option<OwnedFd>,
    /// Lets its processes outlive the command. See [`super::Lifeline`].
    pub lifeline: Option<Channel>,
    /// Gives it a private terminal in place of the host's. Only with `shared`.
    pub relay: Option<Relay>,
}

impl<'a> Step<'a> {
    /// Forks the launcher.
    pub fn start(placement: Placement<'_>, launch: Launch, control: &'a Control) -> Result<Self> {
        let Placement { namespaces, roots, confiner, shared, landlock_ruleset, lifeline, relay } = placement;
        let private = relay.as_ref().map(Relay::terminal);
        let mut program = Program::prepare(&launch, namespaces.is_some_and(|namespaces| namespaces.users.is_some()))?;
        let command = launch.argv.first().map(PathBuf::from).unwrap_or_default();
        let (channel, launchers_end) = Channel::pair().context(|| "cannot create a socket")?;
        let ruleset = confiner.and_then(Confiner::descriptor).or(landlock_ruleset.as_ref().map(AsFd::as_fd));
        let own: Vec<_> = namespaces
            .into_iter()
            .flat_map(NamespaceFds::descriptors)
            .chain(shared.into_iter().flat_map(SharedNamespaces::descriptors))
            .chain([launchers_end.as_fd()])
            .chain(lifeline.as_ref().map(AsFd::as_fd))
            .chain(private.into_iter().flat_map(|private| [private.master.as_fd(), private.slave.as_fd()]))
            .chain(ruleset)
            .collect();
        let mut descriptors = Descriptors::collect(launch.stdio, &own)?;
        let terminal = (launch.foreground && private.is_none()).then(Terminal::save).flatten();
        if confiner.is_some() {
            descriptors.keep_only_stdio(&own);
            // The host's process group has no id in the sandbox's PID namespace, so such a shell gets a group of its
            // own.
            program.takes_terminal = private.is_some()
                || (terminal.as_ref().is_some_and(Terminal::is_ours) && is_interactive_ash(&launch.argv));
        }
        program.landlock_ruleset = landlock_ruleset;

        let channel = Arc::new(channel);
        let registration = control.register(&channel);
        let launcher = Launcher {
            namespaces,
            shared,
            roots,
            channel: launchers_end,
            lifeline,
            program,
            descriptors,
            confiner,
            private,
        };
        let launcher = fork::spawn(CloneFlags::empty(), &mut || launcher.run_in_child()).at(Stage::Fork);
        Ok(Self {
            launcher: launcher.map_err(|failure| failure.explain(&command))?,
            channel,
            command,
            cwd: launch.cwd,
            deadline: launch.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            terminal,
            relay,
            is_foreground: launch.foreground,
            registration,
        })
    }

    /// The child that the caller must reap.
    pub fn launcher(&self) -> Pid {
        self.launcher
    }

    pub fn finish(self) -> Result<Exit> {
        self.finish_command().0
    }

    /// Also returns whether processes stay in the background, and the launcher with them.
    pub fn finish_command(self) -> (Result<Exit>, bool) {
        let mut leaves_processes = false;
        let exit = self.wait(&mut leaves_processes);
        if let Some(terminal) = &self.terminal {
            terminal.restore(matches!(exit, Ok(Exit::Code(_))));
        }
        if let Some(relay) = self.relay {
            relay.finish(exit.as_ref().ok().copied());
            // From now on the supervisor reads the private terminal.
            self.channel.hang_up();
        }
        tracing::debug!(command = %self.command.display(), ?exit, "step ended");
        (exit, leaves_processes)
    }

    fn wait(&self, leaves_processes: &mut bool) -> Result<Exit> {
        let mut deadline = self.deadline;
        let mut timed_out = false;
        let terminal = self.terminal.as_ref().filter(|_| self.registration.host_forwards_signals());
        let mut job_control = terminal.map(|terminal| (JobControl::begin(), terminal));
        let relay = self.relay.as_ref().filter(|_| self.is_foreground);
        let _ctrl_z = (relay.is_some() && self.registration.host_forwards_signals()).then(CtrlZ::catch);
        loop {
            if !self.has_report_by(deadline) {
                self.channel.send(if timed_out { Order::Kill } else { Order::Terminate });
                deadline = (!timed_out).then(|| Instant::now() + GRACE);
                timed_out = true;
                continue;
            }
            return match self.channel.receive() {
                Some(Report::Failed(failure)) => Err(self.explain(failure)),
                Some(Report::Stopped) if job_control.is_some() || relay.is_some() => {
                    self.registration.flush_output();
                    // If we were stopped and continued meanwhile, so probably was the command.
                    self.channel.send(Order::ConfirmStop);
                    continue;
                }
                Some(Report::StillStopped(signal)) => {
                    if let Some((job_control, terminal)) = &mut job_control {
                        job_control.follow_stop(signal, terminal, self.launcher, &self.channel);
                    } else if let Some(relay) = relay {
                        relay.follow_stop(signal, &self.channel);
                    }
                    continue;
                }
                Some(Report::Stopped | Report::Wake) => continue,
                Some(Report::LeavesProcesses) => {
                    *leaves_processes = true;
                    continue;
                }
                Some(Report::Ended(_)) if timed_out => Ok(Exit::TimedOut),
                Some(Report::Ended(status)) if libc::WIFEXITED(status) => Ok(Exit::Code(libc::WEXITSTATUS(status))),
                Some(Report::Ended(status)) => Ok(Exit::Signal(libc::WTERMSIG(status))),
                _ => {
                    Err(Error::failed(format!("the process that watched over `{}` was killed", self.command.display())))
                }
            };
        }
    }

    fn has_report_by(&self, deadline: Option<Instant>) -> bool {
        let Some(deadline) = deadline else { return true };
        loop {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            if let Ok(ready) = poll(&mut [PollFd::new(&*self.channel, PollFlags::IN)], left.as_ref()) {
                return ready > 0;
            }
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        failure.explain(if failure.stage == Stage::WorkingDirectory { &self.cwd } else { &self.command })
    }
}
