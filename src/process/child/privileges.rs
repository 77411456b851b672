//! Drops a forked child's privileges before it executes the command.

use std::os::fd::{AsFd, OwnedFd};

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::failure::{At, Failure, Stage};
use crate::sys::isolation;

/// Drops every capability that the host lacks. For an ordinary user, that is all of them.
pub fn limit_capabilities(host: CapabilitySets) -> rustix::io::Result<()> {
    // Exec gives uid 0 its whole bounding set.
    if geteuid().is_root() {
        limit_bounding_set(host.permitted)?;
    }
    rustix::thread::set_capabilities(None, CapabilitySets { inheritable: CapabilitySet::empty(), ..host })
}

pub fn limit_bounding_set(kept: CapabilitySet) -> rustix::io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|&capability| !kept.contains(capability)) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

/// Restricts this process, and all that it starts, with the Landlock ruleset that protects the real tree.
pub fn enforce_landlock(ruleset: &OwnedFd) -> Result<(), Failure> {
    rustix::thread::set_no_new_privs(true).at(Stage::ProtectTree)?;
    isolation::enforce_ruleset(ruleset.as_fd()).at(Stage::ProtectTree)
}
