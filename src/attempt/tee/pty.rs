//! The pseudo-terminal that a step writes to in place of our terminal, and that is kept like it.
//!
//! The step still reads its keys from our terminal. So our size is copied to the pseudo-terminal, and the modes that the
//! step sets on the pseudo-terminal, as curses does, are copied to ours.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use nix::sys::termios::{OutputFlags, SetArg, Termios, tcgetattr, tcsetattr};
use rustix::process::{Signal, getpgrp, kill_process_group};
use rustix::pty::OpenptFlags;
use rustix::termios::{Winsize, tcgetpgrp, tcgetwinsize, tcsetwinsize};

/// What the two terminals had when they were last reconciled.
pub struct Pty {
    size: Winsize,
    modes: Termios,
    /// Whether our terminal turns `\n` into `\r\n`. The pseudo-terminal leaves that to it.
    processes_output: bool,
    /// The modes of our terminal before any were copied to it.
    saved: Option<Termios>,
}

impl Pty {
    /// Opens a pseudo-terminal like `ours`, and also returns its master and its slave.
    pub fn like(ours: &File) -> io::Result<(Self, OwnedFd, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        // In the background, the modes of ours are another job's.
        let mut modes = if is_in_foreground(ours) { tcgetattr(ours)? } else { tcgetattr(&slave)? };
        let processes_output = modes.output_flags.contains(OutputFlags::OPOST);
        modes.output_flags.remove(OutputFlags::OPOST);
        tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
        let size = tcgetwinsize(ours)?;
        tcsetwinsize(&slave, size)?;
        Ok((Self { size, modes: tcgetattr(&master)?, processes_output, saved: None }, master, slave))
    }

    /// Copies what has changed on either terminal to the other.
    pub fn reconcile(&mut self, master: &File, ours: &File) {
        if let Some(size) = tcgetwinsize(ours).ok().filter(|&size| size != self.size) {
            self.size = size;
            let _ = tcsetwinsize(master, size);
            // The step has had this signal from our terminal, but may have read the old size then.
            let _ = kill_process_group(tcgetpgrp(ours).unwrap_or(getpgrp()), Signal::WINCH);
        }
        if let Some(mut modes) = tcgetattr(master).ok().filter(|modes| *modes != self.modes && is_in_foreground(ours)) {
            self.modes = modes.clone();
            self.saved = self.saved.take().or_else(|| tcgetattr(ours).ok());
            modes.output_flags.set(OutputFlags::OPOST, self.processes_output);
            let _ = tcsetattr(ours, SetArg::TCSANOW, &modes);
        }
    }

    /// Takes back the modes that were copied to our terminal.
    pub fn restore(self, ours: &File) {
        if let Some(modes) = self.saved.filter(|_| is_in_foreground(ours)) {
            let _ = tcsetattr(ours, SetArg::TCSANOW, &modes);
        }
    }
}

fn is_in_foreground(terminal: &File) -> bool {
    tcgetpgrp(terminal) == Ok(getpgrp())
}
