//! Confines one step: its init sets up the namespaces, and the command drops its privileges before it executes.
//!
//! Init keeps the namespace's capabilities, the host's memory and the channel. The command has no capability, and init
//! is not dumpable, so the command cannot trace it or read its memory.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::BpfProgramRef;

use super::isolation::{Isolation, MAX_PROCESSES};
use super::landlock::StepRuleset;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::privileges::limit_bounding_set;
use crate::sys::{fork, isolation, rlimit};

/// Devices that behave the same whoever opens them, and so can be reopened inside the sandbox. Uid 0 owns them, and
/// could change their mode through a descriptor inherited from the host, even without capabilities.
const PLAIN_DEVICES: [&CStr; 5] = [c"/dev/null", c"/dev/zero", c"/dev/full", c"/dev/random", c"/dev/urandom"];

pub struct Confiner<'a> {
    filter: BpfProgramRef<'a>,
    /// `None` where the kernel has no Landlock.
    ruleset: Option<StepRuleset<'a>>,
    isolation: Isolation,
    /// For each of stdio that is a plain device, the path and flags with which to reopen it on the sandbox's read-only
    /// mount.
    devices: [Option<(&'static CStr, OFlags)>; 3],
}

impl<'a> Confiner<'a> {
    pub(super) fn new(
        filter: BpfProgramRef<'a>,
        ruleset: Option<StepRuleset<'a>>,
        isolation: Isolation,
        stdio: [BorrowedFd<'_>; 3],
    ) -> Self {
        Self { filter, ruleset, isolation, devices: stdio.map(plain_device) }
    }

    /// The Landlock ruleset, which must stay open until the command executes.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.ruleset.as_ref().map(|ruleset| ruleset.fd.as_fd())
    }

    /// Runs in the launcher, before it closes any descriptor.
    pub fn add_rules(&self) -> Result<(), Failure> {
        self.ruleset.as_ref().map_or(Ok(()), StepRuleset::add_rules)
    }

    /// Runs in the init of a step that has its own.
    pub fn set_up_namespaces(&self) -> Result<(), Failure> {
        self.isolation.set_up()?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable).at(Stage::Privileges)
    }

    /// Runs in the command's process, as the last thing before it executes.
    pub fn confine_command(&self) -> Result<(), Failure> {
        for (number, device) in (0..).zip(self.devices) {
            let Some((path, access)) = device else { continue };
            let own = rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty()).at(Stage::Descriptors)?;
            fork::install(own.as_fd(), number).at(Stage::Descriptors)?;
        }
        let (soft, hard) = rlimit::get(Resource::Nproc).at(Stage::ProcessLimit)?;
        let limit = Rlimit { current: Some(soft.min(MAX_PROCESSES)), maximum: Some(hard.min(MAX_PROCESSES)) };
        setrlimit(Resource::Nproc, limit).at(Stage::ProcessLimit)?;
        let none = CapabilitySet::empty();
        limit_bounding_set(none).at(Stage::Privileges)?;
        rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
            .at(Stage::Privileges)?;
        rustix::thread::set_no_new_privs(true).at(Stage::Privileges)?;
        self.descriptor().map_or(Ok(()), isolation::enforce_ruleset).at(Stage::Landlock)?;
        seccompiler::apply_filter(self.filter).map_err(|_| Failure::new(Stage::Seccomp, Errno::last()))
    }
}

fn plain_device(fd: BorrowedFd<'_>) -> Option<(&'static CStr, OFlags)> {
    let number = |stat: rustix::fs::Stat| {
        (FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice).then_some(stat.st_rdev)
    };
    let given = number(rustix::fs::fstat(fd).ok()?)?;
    let path = PLAIN_DEVICES.into_iter().find(|&path| rustix::fs::stat(path).ok().and_then(number) == Some(given))?;
    Some((path, rustix::fs::fcntl_getfl(fd).ok()? & OFlags::RWMODE))
}
