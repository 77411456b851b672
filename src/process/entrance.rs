//! What a process needs to run a command in mounts that another process serves.
//!
//! The client forks the launcher itself. So the command has the client's terminal, limits and signals, and nothing is
//! relayed. The exception is the terminal of a sandboxed command, which is a private one.

use std::os::fd::{AsFd, OwnedFd};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::child::namespace_fds::NamespaceFds;
use super::elsewhere::Redirection;
use super::sandbox::{Grant, SharedNamespaces, StepPolicy};
use super::step::{Placement, Relay, Step};
use super::{Control, Exit, Launch};
use crate::error::{Context, Error, Result};
use crate::sys::fork;
use crate::sys::threads::detach;

/// Describes the descriptors that are sent with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct EntrancePlan(pub(super) Plan);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Plan {
    /// The descriptors are those of [`NamespaceFds::descriptors`]. In a sandbox, those of
    /// [`SharedNamespaces::descriptors`] follow, and then one for each grant.
    Namespaces {
        has_users: bool,
        sandbox: Option<SandboxPlan>,
    },
    Elsewhere(Redirection),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SandboxPlan {
    pub net: bool,
    pub grants: Vec<Grant>,
}

pub struct Entrance {
    way: Way,
    /// Launchers that are about to exit. Left to init, they would pile up in a container whose init reaps nothing.
    finished: Vec<Pid>,
}

impl Drop for Entrance {
    fn drop(&mut self) {
        self.finished.drain(..).for_each(fork::reap);
    }
}

enum Way {
    Namespaces(NamespaceFds),
    Sandbox { namespaces: NamespaceFds, shared: SharedNamespaces, grants: Vec<(OwnedFd, Grant)> },
    Elsewhere(Redirection),
}

impl Entrance {
    pub fn new(EntrancePlan(plan): EntrancePlan, descriptors: impl IntoIterator<Item = OwnedFd>) -> Result<Self> {
        let mut descriptors = descriptors.into_iter();
        let mut next = || {
            descriptors.next().ok_or_else(|| {
                Error::failed("cannot receive the attempt's descriptors")
                    .with_hint("raise the limit on open files (`ulimit -n`)")
            })
        };
        let by = |way| Ok(Self { way, finished: Vec::new() });
        let (has_users, sandbox) = match plan {
            Plan::Elsewhere(redirection) => return by(Way::Elsewhere(redirection)),
            Plan::Namespaces { has_users, sandbox } => (has_users, sandbox),
        };
        let namespaces =
            NamespaceFds { users: has_users.then(&mut next).transpose()?, mounts: next()?, root: next()?, net: None };
        let Some(SandboxPlan { net, grants }) = sandbox else { return by(Way::Namespaces(namespaces)) };
        let (pids, ipc, uts) = (next()?, next()?, next()?);
        let shared = SharedNamespaces { pids, ipc, uts, net: (!net).then(&mut next).transpose()? };
        let grants = grants.into_iter().map(|grant| Ok((next()?, grant))).collect::<Result<_>>()?;
        by(Way::Sandbox { namespaces, shared, grants })
    }

    /// Runs a command to its end. What it leaves in the background lives as long as the other end of `lifeline`.
    pub fn run(&mut self, mut launch: Launch, lifeline: OwnedFd, control: &Control) -> Result<Exit> {
        let mut placement = Placement { lifeline: Some(lifeline.into()), ..Placement::default() };
        let (policy, confiner);
        match &self.way {
            Way::Namespaces(namespaces) => placement.namespaces = Some(namespaces),
            Way::Sandbox { namespaces, shared, grants } => {
                // What it leaves in the background must keep neither our terminal nor our process group.
                placement.relay = Relay::start(&mut launch).context(|| "cannot give the command a private terminal")?;
                launch.foreground &= placement.relay.is_some();
                policy = StepPolicy::shared(shared.net.is_none())?;
                let grants = grants.iter().map(|(place, grant)| (place.as_fd(), *grant));
                confiner = policy.confiner(namespaces.root.as_fd(), grants, &launch)?;
                (placement.namespaces, placement.shared) = (Some(namespaces), Some(shared));
                placement.confiner = Some(&confiner);
            }
            Way::Elsewhere(redirection) => placement.landlock_ruleset = Some(redirection.apply(&mut launch)?),
        }
        let step = Step::start(placement, launch, control)?;
        let launcher = step.launcher();
        let (exit, leaves_processes) = step.finish_command();
        if leaves_processes {
            // The launcher stays for as long as they do. If this process ends first, it goes to init.
            detach("reap-launcher", move || fork::reap(launcher));
        } else {
            self.finished.push(launcher);
        }
        exit
    }
}
