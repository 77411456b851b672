//! The descriptors through which a forked child joins an attempt's namespaces.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::{CloneFlags, setns};
use rustix::process::{chroot, fchdir};

use super::failure::{At, Failure, Stage};

/// The way into an attempt's namespaces.
pub struct NamespaceFds {
    /// `None` where it is the host's own.
    pub users: Option<OwnedFd>,
    pub mounts: OwnedFd,
    pub root: OwnedFd,
}

impl NamespaceFds {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.users.iter().chain([&self.mounts, &self.root]).map(AsFd::as_fd)
    }

    pub fn join(&self) -> Result<(), Failure> {
        if let Some(users) = &self.users {
            setns(users, CloneFlags::CLONE_NEWUSER).at(Stage::Join)?;
        }
        setns(&self.mounts, CloneFlags::CLONE_NEWNS).at(Stage::Join)?;
        // Joining moves a process to the namespace's own root, which would take it out of the host's chroot.
        fchdir(&self.root).at(Stage::Join)?;
        chroot(c".").at(Stage::Join)
    }
}
