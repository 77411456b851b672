//! Probes for what this machine allows: the kernel's calls, `/dev/fuse`, user namespaces and a private `/proc`.

use std::fs;
use std::path::Path;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};

use super::child::channel::Channel;
use super::child::failure::{At, Failure, Stage};
use super::mount_holder::{self, MountHolder, MountHolderHandle};
use super::step::mount_proc;
use crate::error::{Context, Error, Result};
use crate::sys::fork;

/// Fails on a kernel before 5.8, the first whose `statx` tells mounts apart, and where `openat2` is filtered out.
pub fn check_kernel() -> Result<()> {
    let status = rustix::fs::statx(rustix::fs::CWD, c"/", AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
    let opened = rustix::fs::openat2(
        rustix::fs::CWD,
        c"/",
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    );
    let lacking = match opened {
        Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => "openat2",
        _ if !status.is_ok_and(|status| status.stx_mask & StatxFlags::MNT_ID.bits() != 0) => "mount ids in statx",
        _ => return Ok(()),
    };
    Err(Error::failed(format!("the kernel lacks {lacking}"))
        .with_hint("overlay-run needs Linux 5.8 or later, and a container's seccomp profile that is no older"))
}

pub fn try_device() -> Result<()> {
    mount_holder::open_device().map(drop).map_err(|failure| failure.explain(Path::new("/")))
}

/// Fails unless a user namespace can be made and may mount. AppArmor may allow the first without the second.
pub fn try_user_namespace() -> Result<()> {
    let (channel, holders_end) = Channel::pair().context(|| "cannot create a socket")?;
    let (source, points, mounts) = Default::default();
    let (uid, gid) = (geteuid(), getegid());
    let mut holder = MountHolder { channel: holders_end, source, points, bound: None, reuse: None, mounts, uid, gid };
    let (holder, _) = MountHolderHandle::start(channel, move || holder.spawn_rootless())?;
    holder.receive(Path::new("/")).map(drop)
}

/// Fails unless a PID namespace can be given a `/proc` of its own, as a sandbox needs.
pub fn try_fresh_proc() -> Result<()> {
    let (channel, childs_end) = Channel::pair().context(|| "cannot create a socket")?;
    let mut attempt = || {
        let private = mount_change(c"/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE);
        childs_end.send(private.at(Stage::Propagation).and_then(|()| mount_proc().at(Stage::Proc)));
    };
    let namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
    let child = fork::spawn(namespaces, &mut attempt)
        .or_else(|_| fork::spawn(namespaces | CloneFlags::CLONE_NEWUSER, &mut attempt));
    let tried = child.at(Stage::Isolate).and_then(|child| {
        fork::reap(child);
        channel.hang_up();
        channel.receive().unwrap_or(Err(Failure::new(Stage::Proc, Errno::ESRCH)))
    });
    tried.map_err(|failure| failure.explain(Path::new("/")))
}

/// Whether the caller is already in a user namespace of one user, as under `unshare -r`.
pub fn maps_one_user() -> bool {
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().skip(2).eq(["1"]))
}
