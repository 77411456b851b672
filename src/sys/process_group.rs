//! Reads process group and session ids.
//!
//! Inside a PID namespace, a group or session whose leader is outside has the id 0, which is `None` here. rustix's
//! `getpgrp`, `getpgid` and `getsid` assume that the id is never 0, so these calls go through nix.

use std::os::fd::AsFd;

use nix::unistd::{getpgid, getpgrp, getsid};
use rustix::io::Errno;
use rustix::process::Pid;

/// The process group of this process.
pub fn own() -> Option<Pid> {
    Pid::from_raw(getpgrp().as_raw())
}

/// The foreground process group of the terminal `tty`.
pub fn foreground(tty: impl AsFd) -> rustix::io::Result<Option<Pid>> {
    match rustix::termios::tcgetpgrp(tty) {
        // This is how rustix reports the id 0.
        Err(Errno::OPNOTSUPP) => Ok(None),
        group => group.map(Some),
    }
}

/// Whether our parent is in our session but in another process group, as a shell with job control is.
pub fn parent_has_job_control() -> bool {
    let parent = Some(nix::unistd::Pid::from_raw(Pid::as_raw(rustix::process::getppid())));
    getsid(parent) == getsid(None) && getpgid(parent).is_ok_and(|group| group != getpgrp())
}
