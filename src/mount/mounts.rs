//! The two places where an attempt's mounts can be: over the roots in a private namespace, or at a private path.

use std::os::fd::OwnedFd;

use crate::error::Result;
use crate::process::{Control, Elsewhere, Exit, Launch, Namespace};
use crate::runner::FAILURE_LOG;

pub(super) enum Mounts {
    InPlace(Namespace),
    Elsewhere(Elsewhere),
}

impl Mounts {
    pub fn is_rootless(&self) -> bool {
        match self {
            Self::InPlace(namespace) => namespace.is_rootless(),
            Self::Elsewhere(mounts) => mounts.is_rootless(),
        }
    }

    /// Whether dropping the mounts ends them, even while a process outside the attempt holds one.
    pub fn can_abort(&self) -> bool {
        match self {
            Self::InPlace(namespace) => namespace.can_abort(),
            Self::Elsewhere(mounts) => mounts.can_abort(),
        }
    }

    pub fn open_mount(&self, index: usize) -> std::io::Result<OwnedFd> {
        match self {
            Self::InPlace(namespace) => namespace.open_mount(index),
            Self::Elsewhere(mounts) => mounts.open_mount(index),
        }
    }

    pub fn run(&self, mut launch: Launch, control: &Control) -> Result<Exit> {
        match self {
            Self::InPlace(namespace) => {
                for (_, log) in launch.env.iter_mut().filter(|(name, _)| name == FAILURE_LOG) {
                    *log = namespace.share_file(log.as_ref())?.into();
                }
                namespace.run(launch, control)
            }
            Self::Elsewhere(mounts) => mounts.run(launch, control),
        }
    }
}
