//! The Landlock ruleset that keeps a step from writing to the real roots and the state directory.
//!
//! Landlock has no deny rules, and a grant covers everything beneath it. So the ancestors of a protected directory get
//! no grant, and each of their other entries gets a full one.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr,
};
use nix::errno::Errno;
use nix::sched::CloneFlags;
use rustix::fs::{FileType, Mode, OFlags};

use crate::error::{Context, Error, Result};
use crate::process::Launch;
use crate::process::child::channel::Channel;
use crate::process::child::descriptors::above_stdio;
use crate::process::child::privileges::enforce_landlock;
use crate::sys::{fork, isolation, mounts};

/// The first version that can refuse truncation.
const NEEDED: ABI = ABI::V3;
const PREPARING: &str = "cannot prepare the Landlock rules that protect the real tree";

pub fn check_supported() -> Result<()> {
    let probed = isolation::probe_landlock();
    let (why, remedy) = match probed {
        Ok(()) if empty_ruleset().is_ok() => return Ok(()),
        Ok(()) => ("this kernel's cannot refuse truncation".into(), "use Linux 6.2 or later"),
        Err(Errno::EOPNOTSUPP) => ("it is switched off".into(), "add `landlock` to the kernel's `lsm=` boot parameter"),
        Err(errno) => (
            format!("it is missing or forbidden ({})", errno.desc()),
            "use Linux 6.2 or later with CONFIG_SECURITY_LANDLOCK; a container's seccomp profile must allow it",
        ),
    };
    let error =
        Error::failed(format!("--elsewhere needs Landlock to protect the real tree, and {why}")).with_hint(remedy);
    Err(match probed {
        Ok(()) => error,
        Err(errno) => error.with_source(errno),
    })
}

/// Fails unless a process under a ruleset that grants nothing is refused a write.
pub fn try_landlock() -> Result<()> {
    check_supported()?;
    let ruleset = finish(empty_ruleset().context(|| PREPARING)?)?;
    let (channel, childs_end) = Channel::pair().context(|| "cannot create a socket")?;
    let mut write = || {
        let opened = enforce_landlock(&ruleset).map(|()| rustix::fs::open(c"/dev/null", OFlags::WRONLY, Mode::empty()));
        childs_end.send(matches!(opened, Ok(Err(rustix::io::Errno::ACCESS))));
    };
    fork::reap(fork::spawn(CloneFlags::empty(), &mut write).context(|| "cannot start a process")?);
    channel.hang_up();
    if channel.receive() == Some(true) {
        return Ok(());
    }
    Err(Error::failed("Landlock's rules cannot be enforced")
        .with_hint("check whether a container or another sandbox around this one forbids it"))
}

/// A ruleset that allows writes to `mount_dir`, to the step's own stdio, and to all that exists outside `protected`.
pub fn prepare(protected: &[PathBuf], mount_dir: &Path, launch: &Launch) -> Result<OwnedFd> {
    let mounts = mounts::list().context(|| "cannot list the mounts")?;
    let protected: Vec<_> = protected.iter().flat_map(|dir| mounts::paths_to(dir, &mounts)).collect();
    let is_protected = |path: &Path| protected.iter().any(|dir| path.starts_with(dir));
    let above: BTreeSet<_> =
        protected.iter().flat_map(|dir| dir.ancestors()).filter(|dir| !is_protected(dir)).collect();
    let entries = above.iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten().map(|entry| entry.path());
    let beside = entries.filter(|path| !above.contains(path.as_path()) && !is_protected(path));

    let mut ruleset = empty_ruleset().context(|| PREPARING)?;
    for (place, access) in beside.chain([mount_dir.into()]).filter_map(|path| grant(&path)) {
        // If a rule cannot be added, writes to that path stay denied.
        let _ = (&mut ruleset).add_rule(PathBeneath::new(place, access));
    }
    let inherited = (io::stdin(), io::stdout(), io::stderr());
    for (given, inherited) in launch.stdio.iter().zip([inherited.0.as_fd(), inherited.1.as_fd(), inherited.2.as_fd()]) {
        let fd = given.as_ref().map_or(inherited, AsFd::as_fd);
        // Lets the step reopen `/dev/stdout` and the like.
        if rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR)) {
            let _ = (&mut ruleset).add_rule(PathBeneath::new(fd, AccessFs::WriteFile | AccessFs::Truncate));
        }
    }
    finish(ruleset)
}

fn grant(path: &Path) -> Option<(OwnedFd, BitFlags<AccessFs>)> {
    let place = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let stat = rustix::fs::fstat(&place).ok()?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Some((place, AccessFs::from_write(NEEDED))),
        FileType::Symlink => None,
        // A rule applies to the inode, so a file with hard links gets none: one of them may be in a root.
        _ => (stat.st_nlink == 1).then_some((place, AccessFs::WriteFile | AccessFs::Truncate)),
    }
}

fn empty_ruleset() -> Result<RulesetCreated, landlock::RulesetError> {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::from_write(NEEDED))?.create()
}

fn finish(ruleset: RulesetCreated) -> Result<OwnedFd> {
    above_stdio(Option::<OwnedFd>::from(ruleset).ok_or_else(|| Error::failed(PREPARING))?).context(|| PREPARING)
}
