//! The descriptors through which a forked child joins an attempt's namespaces.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::{CloneFlags, setns};
use rustix::process::{chroot, fchdir};

use super::failure::{At, Failure, Stage};

/// An attempt's user namespace, mount namespace and root directory.
pub struct NamespaceFds {
    /// `None` if the attempt uses the host's user namespace.
    pub users: Option<OwnedFd>,
    pub mounts: OwnedFd,
    pub root: OwnedFd,
    /// The network namespace of a sandbox that has a proxy.
    pub net: Option<OwnedFd>,
}

impl NamespaceFds {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.users.iter().chain([&self.mounts, &self.root]).chain(&self.net).map(AsFd::as_fd)
    }

    pub fn join(&self) -> Result<(), Failure> {
        if let Some(users) = &self.users {
            setns(users, CloneFlags::CLONE_NEWUSER).at(Stage::Join)?;
        }
        self.net.iter().try_for_each(|net| setns(net, CloneFlags::CLONE_NEWNET)).at(Stage::Join)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS).at(Stage::Join)?;
        // Joining moves a process to the namespace's own root, which would take it out of the host's chroot.
        fchdir(&self.root).at(Stage::Join)?;
        chroot(c".").at(Stage::Join)
    }
}
