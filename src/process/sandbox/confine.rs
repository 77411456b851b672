//! Confines one step: its init sets up the namespaces, and the command drops its privileges before it executes.
//!
//! Init keeps the namespace's capabilities, the host's memory and the channel. The command has no capability, and init
//! is not dumpable, so the command cannot trace it or read its memory.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::BpfProgramRef;

use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::privileges::limit_bounding_set;
use crate::process::child::stack_string::StackString;
use crate::sys::{fork, isolation, rlimit};

/// How many processes and threads a step may have at once.
const MAX_PROCESSES: u64 = 8192;

/// Files in `/proc` that tell uid 0 about the host, even without capabilities. Each is covered with `/dev/null`.
const MASKED_PROC_FILES: [&CStr; 6] = [
    c"/proc/keys",
    c"/proc/kpagecgroup",
    c"/proc/kpagecount",
    c"/proc/kpageflags",
    c"/proc/timer_list",
    c"/proc/vmallocinfo",
];

/// Devices that behave the same whoever opens them, and so can be reopened inside the sandbox. Uid 0 owns them, and
/// could change their mode through a descriptor inherited from the host, even without capabilities.
const PLAIN_DEVICES: [&CStr; 5] = [c"/dev/null", c"/dev/zero", c"/dev/full", c"/dev/random", c"/dev/urandom"];

/// The namespaces that an init sets up.
#[derive(Clone, Copy)]
pub struct Isolation {
    /// Whether steps use the host's network.
    pub net: bool,
    /// Whether the commands of a live attempt share these namespaces.
    pub is_shared: bool,
    /// Root is exempt from `RLIMIT_NPROC`, so its namespace is given only so many process ids.
    limits_pids: bool,
}

impl Isolation {
    pub fn new(net: bool, is_shared: bool) -> Self {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        Self { net, is_shared, limits_pids: rustix::process::getuid().is_root() && has_own_pid_max(&release) }
    }

    /// Runs in init, which has its own PID and mount namespaces.
    pub fn set_up(self) -> Result<(), Failure> {
        unshare(CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS).at(Stage::Isolate)?;
        if !self.net {
            unshare(CloneFlags::CLONE_NEWNET).and_then(|()| isolation::bring_up_loopback()).at(Stage::Network)?;
        }
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // Landlock keeps one command from tracing another, so `hidepid` would hide them from each other.
        mount(c"proc", c"/proc", c"proc", flags, (!self.is_shared).then_some(c"hidepid=ptraceable")).at(Stage::Proc)?;
        if self.limits_pids {
            limit_pids().at(Stage::ProcessLimit)?;
        }
        // Uid 0 needs no capability to write to most of /proc/sys.
        mount_remount(c"/proc", flags | MountFlags::BIND | MountFlags::RDONLY, c"").at(Stage::Proc)?;
        for path in MASKED_PROC_FILES {
            match mount_bind(c"/dev/null", path) {
                Err(rustix::io::Errno::NOENT) => {}
                result => result.at(Stage::Proc)?,
            }
        }
        Ok(())
    }
}

pub struct Confiner<'a> {
    filter: BpfProgramRef<'a>,
    /// `None` where the kernel has no Landlock.
    ruleset: Option<OwnedFd>,
    isolation: Isolation,
    /// For each of stdio that is a plain device, the path and flags with which to reopen it on the sandbox's read-only
    /// mount.
    devices: [Option<(&'static CStr, OFlags)>; 3],
}

impl<'a> Confiner<'a> {
    pub(super) fn new(
        filter: BpfProgramRef<'a>,
        ruleset: Option<OwnedFd>,
        isolation: Isolation,
        stdio: [BorrowedFd<'_>; 3],
    ) -> Self {
        Self { filter, ruleset, isolation, devices: stdio.map(plain_device) }
    }

    /// The Landlock ruleset, which must stay open until the command executes.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.ruleset.as_ref().map(AsFd::as_fd)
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

/// Whether each PID namespace has its own `pid_max`. In an older kernel, writing it would change the whole machine's.
fn has_own_pid_max(release: &str) -> bool {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6u32), Some(14))
}

fn limit_pids() -> rustix::io::Result<()> {
    let file = rustix::fs::open(c"/proc/sys/kernel/pid_max", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, StackString::new(format_args!("{MAX_PROCESSES}")).as_c_str().to_bytes()).map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn pid_max_is_written_only_where_it_belongs_to_the_namespace() {
        for release in ["6.14.0-1-amd64", "6.14-rc2", "7.0.1", "10.1"] {
            assert!(super::has_own_pid_max(release), "{release}");
        }
        for release in ["6.13.12", "6.8.0-60-generic", "5.15.0", "6", "", "v7.1"] {
            assert!(!super::has_own_pid_max(release), "{release}");
        }
    }
}
