//! The launcher: a forked process that joins the attempt's namespaces and starts one step's supervisor.
//!
//! The host forks it for each step, so that the step inherits the host's current state and not the mount holder's. The
//! thread that forked it waits for the step, so that thread exits early only if the host dies.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::SIGCHLD;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal, setsid};

use super::descendants::Descendants;
use super::program::Program;
use super::relay::PrivateTerminal;
use super::supervisor::Supervisor;
use crate::process::child::channel::{Channel, Report};
use crate::process::child::descriptors::Descriptors;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::namespace_fds::NamespaceFds;
use crate::process::sandbox::{Confiner, SharedNamespaces};
use crate::sys::{fork, signal, title};

pub struct Launcher<'a> {
    /// `None` where the mounts are in the host's own namespace.
    pub namespaces: Option<&'a NamespaceFds>,
    pub shared: Option<&'a SharedNamespaces>,
    pub roots: &'a [CString],
    pub channel: Channel,
    pub lifeline: Option<Channel>,
    pub program: Program,
    pub descriptors: Descriptors,
    pub confiner: Option<&'a Confiner<'a>>,
    pub private: Option<&'a PrivateTerminal>,
}

impl Launcher<'_> {
    /// The child's main function. It starts with every signal blocked.
    pub fn run_in_child(&self) {
        // `pkill overlay-run` must not match this process, or nothing would be left to end the step.
        title::set(c"overlay-step");
        if let Err(failure) = self.launch() {
            self.channel.send(Report::Failed(failure));
        }
    }

    fn launch(&self) -> Result<(), Failure> {
        self.confiner.map_or(Ok(()), Confiner::add_rules)?;
        self.descriptors.apply().at(Stage::Descriptors)?;
        self.namespaces.map_or(Ok(()), NamespaceFds::join)?;
        signal::set_ignored(libc::SIGCHLD, false);
        // Joining a namespace may clear this setting, so it comes afterwards. If the host died earlier, the channel is
        // closed.
        if self.lifeline.is_none() {
            set_parent_process_death_signal(Some(Signal::KILL)).at(Stage::Supervise)?;
        }
        if let Some(shared) = self.shared {
            return shared.join().and_then(|()| self.run_below_subreaper(None));
        }
        if let Some(confiner) = self.confiner {
            return self.run_with_own_pids(|| confiner.set_up_namespaces());
        }
        match Descendants::of_subreaper() {
            Ok(descendants) => self.run_below_subreaper(Some(descendants)),
            // `/proc` is another PID namespace's, as after `unshare --pid`, so it cannot tell us the step's processes.
            Err(_) if self.namespaces.is_some() => self.run_with_own_pids(|| mount_proc().at(Stage::Proc)),
            Err(errno) => Err(errno).at(Stage::Supervise),
        }
    }

    /// Runs the step below two subreapers, so that if one is killed the other ends the step. In a shared sandbox this
    /// process has no `descendants` to end, since orphans there go to the sandbox's init.
    ///
    /// The supervisor stays in the host's process group, so job control treats the command as the host's own child.
    /// The launcher leaves the session, so it survives a `SIGKILL` to that group. In another group of the same session
    /// it would keep the host's group from counting as orphaned, which changes what Ctrl-Z does.
    fn run_below_subreaper(&self, descendants: Option<Descendants>) -> Result<(), Failure> {
        // With a lifeline it outlives the host. The supervisor still ends a command whose host has died.
        let host = self.lifeline.is_none().then(getppid);
        // A subreaper has to outlive the host to end the step, so the host's death only wakes it.
        set_parent_process_death_signal(Some(Signal::CHILD)).at(Stage::Supervise)?;
        let (ready, supervisors_end) = Channel::pair().at(Stage::Supervise)?;
        // A parent in another PID namespace has no id.
        let launcher = descendants.map(|_| getpid());
        let supervisor = fork::spawn_watched(&mut || {
            fork::close(ready.as_fd().as_raw_fd());
            if supervisors_end.receive() == Some(true) {
                match Descendants::of_subreaper().at(Stage::Supervise) {
                    Ok(descendants) => self.supervise(launcher, descendants),
                    Err(failure) => self.channel.send(Report::Failed(failure)),
                }
            }
        })
        .at(Stage::Fork)?;
        let _ = setsid();
        ready.send(true);
        drop((ready, supervisors_end));
        self.keep_only_lifeline();
        wait_for_either_end(host, supervisor);
        descendants.inspect(|descendants| descendants.kill_and_reap(|_, _| {}));
        Ok(())
    }

    /// Runs the step in a new PID namespace. Its init calls `prepare_init`, and then acts as the supervisor.
    fn run_with_own_pids(&self, prepare_init: impl Fn() -> Result<(), Failure>) -> Result<(), Failure> {
        let set_up = || {
            set_parent_process_death_signal(Some(Signal::KILL)).at(Stage::Supervise)?;
            prepare_init()?;
            Descendants::of_init().ok_or(Failure::new(Stage::Isolate, Errno::ESRCH))
        };
        let mut init = || match set_up() {
            Ok(descendants) => self.supervise(getppid(), descendants),
            Err(failure) => self.channel.send(Report::Failed(failure)),
        };
        let init = fork::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, &mut init).at(Stage::Isolate)?;
        self.keep_only_lifeline();
        fork::reap(init);
        Ok(())
    }

    fn keep_only_lifeline(&self) {
        fork::close_all_but(self.lifeline.as_ref().map(|lifeline| lifeline.as_fd().as_raw_fd()).as_slice());
    }

    fn supervise(&self, parent: Option<Pid>, descendants: Descendants) {
        let (channel, lifeline) = (&self.channel, self.lifeline.as_ref());
        let relays_to_group = self.shared.is_some();
        let supervisor = Supervisor {
            channel,
            lifeline,
            roots: self.roots,
            parent,
            descendants,
            relays_to_group,
            private: self.private,
        };
        supervisor.run(&self.program, &self.descriptors, self.confiner);
    }
}

/// Returns when our parent, the `host`, or our child, the `supervisor`, has ended. Either sends `SIGCHLD`.
/// Without a `host`, it waits for the supervisor alone.
fn wait_for_either_end(host: Option<Option<Pid>>, supervisor: Pid) {
    while host.is_none_or(|host| getppid() == host) {
        match fork::wait_any(libc::WNOHANG | libc::WUNTRACED) {
            Ok(None) => drop(SigSet::from(SIGCHLD).wait()),
            // It was stopped with the host's group, but must go on watching.
            Ok(Some((pid, status))) if pid == supervisor && libc::WIFSTOPPED(status) => {
                signal::send(pid, libc::SIGCONT)
            }
            Ok(Some(_)) | Err(_) => return,
        }
    }
}

/// Mounts a `/proc` for the PID namespace of this process.
pub fn mount_proc() -> rustix::io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount(c"proc", c"/proc", c"proc", flags, None)
}
