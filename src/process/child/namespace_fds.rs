//! The descriptors through which a forked child joins an attempt's namespaces.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::{CloneFlags, setns};
use nix::unistd::{chroot, fchdir};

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
