//! The sandbox's Landlock ruleset. It repeats the mounts' restrictions as a second defence, and adds some of its own.
//!
//! It keeps a step from reopening its stdio with more access, and from reaching the host's sockets and processes. The
//! kernel enforces as much of it as its version of Landlock supports.

use std::cell::RefCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope,
};
use nix::errno::Errno;
use rustix::fs::{FileType, OFlags};
use serde::{Deserialize, Serialize};

use super::isolation::Isolation;
use crate::error::Result;
use crate::process::child::failure::{Failure, Stage};
use crate::sys::isolation;

const KNOWN: ABI = ABI::V9;

/// Why a place may be written to, or connected to.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grant {
    Layer,
    Throwaway,
    /// The user asked for it, so the host's sockets in it can be reached too.
    Host,
    Devices,
    /// It holds the socket for checkpoints.
    Channel,
}

impl Grant {
    fn access(self, is_shared: bool) -> BitFlags<AccessFs> {
        match self {
            // No socket there can be the host's: a layer shows those as files that connect to nothing.
            Self::Layer | Self::Throwaway if is_shared => AccessFs::from_all(KNOWN),
            // A step needs no right to reach the sockets that it made itself.
            Self::Layer | Self::Throwaway => AccessFs::from_all(KNOWN) & !AccessFs::ResolveUnix,
            Self::Host => AccessFs::from_all(KNOWN),
            Self::Devices => AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev,
            Self::Channel => AccessFs::ReadDir | AccessFs::ResolveUnix,
        }
    }
}

/// Fails if the kernel has Landlock but we may not use it. The `landlock` crate would take any refusal to mean that the
/// kernel lacks it, and silently enforce nothing.
pub fn check_not_forbidden() -> Result<()> {
    match isolation::probe_landlock() {
        Ok(()) | Err(Errno::ENOSYS | Errno::EOPNOTSUPP) => Ok(()),
        Err(errno) => Err(Failure::new(Stage::Landlock, errno).explain(Path::new("/"))),
    }
}

/// Whether the kernel can keep a step's signals within the step.
pub fn scopes_signals() -> bool {
    strict().scope(Scope::Signal).is_ok()
}

/// `None` where the kernel has no Landlock, or only the first version, which forbids every rename between directories.
pub fn prepare<'a>(
    root: BorrowedFd<'a>,
    grants: impl Iterator<Item = (BorrowedFd<'a>, Grant)>,
    stdio: [BorrowedFd<'_>; 3],
    Isolation { net, is_shared, .. }: Isolation,
) -> io::Result<Option<StepRuleset<'a>>> {
    if strict().handle_access(AccessFs::Refer).is_err() {
        return Ok(None);
    }
    let handled = Ruleset::default().handle_access(AccessFs::from_all(KNOWN));
    // Each command has a Landlock domain of its own, and a scope would keep it from the others. In a shared sandbox
    // the namespaces and the seccomp filter keep it from the host instead.
    let scoped = handled.and_then(|handled| match (is_shared, net) {
        (false, _) => handled.scope(Scope::from_all(KNOWN)),
        (true, true) => handled.scope(Scope::AbstractUnixSocket),
        (true, false) => Ok(handled),
    });
    let mut ruleset = scoped.and_then(Ruleset::create).map_err(io::Error::other)?;
    for (fd, access) in stdio.into_iter().filter_map(|fd| Some((fd, access_of(fd)?))) {
        // Lets the step reopen `/dev/stdout` and the like. A pipe or a socket can have no rule, and needs none.
        let _ = (&mut ruleset).add_rule(PathBeneath::new(fd, access));
    }
    let Some(fd) = ruleset.try_clone()?.into() else { return Ok(None) };
    let granted = grants.map(|(place, grant)| (place, grant.access(is_shared)));
    let rules = [(root, AccessFs::from_read(KNOWN))].into_iter().chain(granted).collect();
    Ok(Some(StepRuleset { fd, ruleset: ruleset.into(), rules }))
}

/// A ruleset whose rules for the sandbox's places are yet to be added.
pub struct StepRuleset<'a> {
    pub fd: OwnedFd,
    /// Refers to the same ruleset in the kernel.
    ruleset: RefCell<RulesetCreated>,
    rules: Vec<(BorrowedFd<'a>, BitFlags<AccessFs>)>,
}

impl StepRuleset<'_> {
    /// Runs in the launcher, because adding a rule stats its path, which may be in the host's own mount.
    pub fn add_rules(&self) -> Result<(), Failure> {
        let mut ruleset = self.ruleset.borrow_mut();
        self.rules.iter().try_for_each(|&(place, access)| {
            let added = (&mut *ruleset).add_rule(PathBeneath::new(place, access));
            added.map(drop).map_err(|_| Failure::new(Stage::Landlock, Errno::last()))
        })
    }
}

pub fn is_directory(fd: BorrowedFd<'_>) -> bool {
    rustix::fs::fstat(fd).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory)
}

/// The access that `fd` was opened with, as Landlock rights.
fn access_of(fd: BorrowedFd<'_>) -> Option<BitFlags<AccessFs>> {
    let flags = rustix::fs::fcntl_getfl(fd).ok().filter(|flags| !flags.contains(OFlags::PATH))?;
    let (read, write) = (AccessFs::ReadFile | AccessFs::IoctlDev, Grant::Devices.access(false));
    Some(match flags & OFlags::RWMODE {
        OFlags::RDWR => read | write,
        OFlags::WRONLY => write,
        _ => read,
    })
}

fn strict() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}
