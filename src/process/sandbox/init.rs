//! The init of a live attempt's sandbox. All commands join its namespaces, so they share a loopback and see each other's
//! processes. The kernel ends them all when it exits.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::{CloneFlags, setns};
use rustix::fs::{Mode, OFlags};
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior, set_parent_process_death_signal};

use super::isolation::Isolation;
use crate::error::{Context, Result};
use crate::process::child::channel::{Channel, Report};
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::namespace_fds::NamespaceFds;
use crate::process::mount_holder::{MountHolderHandle, out_of_descriptors};
use crate::sys::{fork, signal, title};

/// The namespaces that a command joins besides its [`NamespaceFds`].
pub struct SharedNamespaces {
    pub pids: OwnedFd,
    pub ipc: OwnedFd,
    pub uts: OwnedFd,
    /// `None` if the sandbox shares the host's network.
    pub net: Option<OwnedFd>,
}

impl SharedNamespaces {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.pids, &self.ipc, &self.uts].into_iter().chain(&self.net).map(AsFd::as_fd)
    }

    /// Runs in a launcher. Its children are then in the sandbox, where commands can see but not trace them.
    pub fn join(&self) -> Result<(), Failure> {
        let kinds = [CloneFlags::CLONE_NEWPID, CloneFlags::CLONE_NEWIPC, CloneFlags::CLONE_NEWUTS];
        for (namespace, kind) in self.descriptors().zip(kinds.into_iter().chain([CloneFlags::CLONE_NEWNET])) {
            setns(namespace, kind).at(Stage::Join)?;
        }
        set_dumpable_behavior(DumpableBehavior::NotDumpable).at(Stage::Privileges)
    }
}

/// A running init. Dropping it ends every process in the sandbox, and waits for that.
pub struct SharedInit {
    pub namespaces: NamespaceFds,
    pub shared: SharedNamespaces,
    _process: MountHolderHandle,
}

impl SharedInit {
    /// `sandbox` has the sandbox's root directory.
    pub fn start(sandbox: &NamespaceFds, isolation: Isolation) -> Result<Self> {
        let copy = |fd: &OwnedFd| fd.try_clone().context(|| "cannot open a descriptor");
        let users = || sandbox.users.as_ref().map(copy).transpose();
        let net = sandbox.net.as_ref().map(copy).transpose()?;
        let outer = NamespaceFds { users: users()?, mounts: copy(&sandbox.mounts)?, root: copy(&sandbox.root)?, net };
        let (channel, inits_end) = Channel::pair().context(|| "cannot create a socket")?;
        let fork = move || {
            let mut kept = Vec::from_iter(outer.descriptors().chain([inits_end.as_fd()]).map(|fd| fd.as_raw_fd()));
            kept.sort_unstable();
            let mut run_in_child = || {
                fork::close_all_but(&kept);
                title::set(c"overlay-init");
                if let Err(failure) = launch(&outer, isolation, &inits_end) {
                    inits_end.send(Report::Failed(failure));
                }
            };
            Ok((fork::spawn(CloneFlags::empty(), &mut run_in_child).at(Stage::Fork)?, ()))
        };
        let (process, ()) = MountHolderHandle::start(channel, fork)?;
        let (mounts, root, pids) = process.receive(Path::new("/"))?;
        let (ipc, uts, net) = process.receive(Path::new("/"))?;
        let (pids, net) = pids.zip(net).ok_or_else(out_of_descriptors)?;
        let shared = SharedNamespaces { pids, ipc, uts, net: (!isolation.net).then_some(net) };
        Ok(Self { namespaces: NamespaceFds { users: users()?, mounts, root, net: None }, shared, _process: process })
    }
}

/// Runs in the parent of init, which must be in the sandbox's user namespace to make the others.
fn launch(outer: &NamespaceFds, isolation: Isolation, channel: &Channel) -> Result<(), Failure> {
    outer.join()?;
    set_parent_process_death_signal(Some(Signal::KILL)).at(Stage::Supervise)?;
    let mut init = || match set_up(isolation, channel) {
        Ok(()) => {
            fork::close_all_but(&[channel.as_fd().as_raw_fd()]);
            // The kernel then reaps the orphans.
            signal::set_ignored(libc::SIGCHLD, true);
            let _ = channel.receive::<()>();
        }
        Err(failure) => channel.send(Report::Failed(failure)),
    };
    let init = fork::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, &mut init).at(Stage::Isolate)?;
    fork::close_all_but(&[]);
    fork::reap(init);
    Ok(())
}

fn set_up(isolation: Isolation, channel: &Channel) -> Result<(), Failure> {
    set_parent_process_death_signal(Some(Signal::KILL)).at(Stage::Supervise)?;
    isolation.set_up()?;
    let open = |path: &CStr, flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).at(Stage::Handover);
    let namespace = |path| open(path, OFlags::RDONLY);
    let reports = [
        [namespace(c"/proc/self/ns/mnt")?, open(c"/", OFlags::PATH)?, namespace(c"/proc/self/ns/pid")?],
        [namespace(c"/proc/self/ns/ipc")?, namespace(c"/proc/self/ns/uts")?, namespace(c"/proc/self/ns/net")?],
    ];
    set_dumpable_behavior(DumpableBehavior::NotDumpable).at(Stage::Privileges)?;
    reports
        .iter()
        .try_for_each(|fds| channel.send_with(Report::Namespaces, &fds.each_ref().map(AsFd::as_fd)))
        .at(Stage::Handover)
}
