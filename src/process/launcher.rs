//! The forked process that joins the attempt's namespaces and sets up one step's own.
//!
//! It is forked from the host for each step, and not from the keeper, so that the step inherits the host as it is now.
//! The thread that forked it waits for the step, so that thread's death is the host's.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{chroot, fchdir};

use super::channel::{Channel, Report};
use super::descendants::Descendants;
use super::descriptors::Descriptors;
use super::failure::{At, Failure, Stage};
use super::program::Program;
use super::sandbox::Cell;
use super::supervisor::supervise;
use crate::sys::{fork, signal};

/// The way into an attempt's namespaces.
pub struct Entrance {
    /// `None` where it is the host's own.
    pub users: Option<OwnedFd>,
    pub mounts: OwnedFd,
    pub root: OwnedFd,
}

impl Entrance {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.users.iter().chain([&self.mounts, &self.root]).map(AsFd::as_fd)
    }

    pub fn join(&self) -> nix::Result<()> {
        if let Some(users) = &self.users {
            setns(users, CloneFlags::CLONE_NEWUSER)?;
        }
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        // Joining moves a process to the namespace's own root, which would take it out of the host's chroot.
        fchdir(&self.root)?;
        chroot(c".")
    }
}

pub struct Launcher<'a> {
    /// `None` where the mounts are in the host's own namespace.
    pub entrance: Option<&'a Entrance>,
    pub channel: Channel,
    pub program: Program,
    pub descriptors: Descriptors,
    pub wants_pid_namespace: bool,
    pub cell: Option<&'a Cell<'a>>,
}

impl Launcher<'_> {
    /// The whole life of the process, which starts with every signal blocked.
    pub fn live(&self) {
        let _ = prctl::set_name(c"overlay-step");
        if let Err(failure) = self.launch() {
            self.channel.send(Report::Failed(failure));
        }
    }

    fn launch(&self) -> Result<(), Failure> {
        self.descriptors.adopt().at(Stage::Descriptors)?;
        self.entrance.map_or(Ok(()), Entrance::join).at(Stage::Join)?;
        signal::set_ignored(libc::SIGCHLD, false);
        // After joining, which may clear it. A death before this shows as the end of the channel.
        prctl::set_pdeathsig(Signal::SIGKILL).at(Stage::Supervise)?;
        if let Some(cell) = self.cell {
            return self.run_init_in(cell);
        }
        if self.wants_pid_namespace && self.run_init()? {
            return Ok(());
        }
        self.supervise(Descendants::of_subreaper().at(Stage::Supervise)?);
        Ok(())
    }

    /// Runs the step in a PID namespace; false if there can be none, or none with a `/proc` to match.
    fn run_init(&self) -> Result<bool, Failure> {
        let (verdict, inits_end) = Channel::pair().at(Stage::Supervise)?;
        let mut init = || {
            let ready = prctl::set_pdeathsig(Signal::SIGKILL).and_then(|()| mount_proc()).is_ok();
            if let Some(descendants) = Descendants::of_init().filter(|_| ready) {
                inits_end.send(true);
                self.supervise(descendants);
            }
        };
        let Ok(init) = fork::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, &mut init) else {
            return Ok(false);
        };
        drop(inits_end);
        let started = verdict.receive() == Some(true);
        drop(verdict);
        if started {
            fork::close_all_but(&[]);
        }
        fork::reap(init);
        Ok(started)
    }

    /// Runs the step in a sandbox, for which nothing less than a PID namespace will do.
    fn run_init_in(&self, cell: &Cell<'_>) -> Result<(), Failure> {
        let furnish = || {
            prctl::set_pdeathsig(Signal::SIGKILL).at(Stage::Supervise)?;
            cell.furnish()?;
            Descendants::of_init().ok_or(Failure::new(Stage::Isolate, nix::Error::ESRCH))
        };
        let mut init = || match furnish() {
            Ok(descendants) => self.supervise(descendants),
            Err(failure) => self.channel.send(Report::Failed(failure)),
        };
        let init = fork::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, &mut init).at(Stage::Isolate)?;
        fork::close_all_but(&[]);
        fork::reap(init);
        Ok(())
    }

    fn supervise(&self, descendants: Descendants) {
        let report = supervise(&self.channel, &self.program, &self.descriptors, self.cell, descendants);
        self.channel.send(report.map_or_else(Report::Failed, Report::Ended));
    }
}

fn mount_proc() -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some(c"proc"), c"/proc", Some(c"proc"), flags, None::<&CStr>)
}
