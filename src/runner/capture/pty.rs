//! The pseudo-terminal that a step writes to in place of our terminal. The two are kept in sync.
//!
//! The step still reads keys from our terminal. So our window size is copied to the pseudo-terminal, and the modes that
//! the step sets there, as curses does, are copied to ours. A pager reads keys from stderr instead, so keys are
//! forwarded while a process waits for them on the pseudo-terminal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, read, write};
use rustix::process::{Signal, kill_process_group};
use rustix::pty::OpenptFlags;
use rustix::termios::{
    LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, Winsize, tcgetattr, tcgetwinsize, tcsetattr,
    tcsetwinsize,
};

use crate::sys::process_group;

/// What the two terminals had when they were last reconciled.
pub struct Pty {
    size: Winsize,
    modes: Termios,
    /// Whether our terminal turns `\n` into `\r\n`. The pseudo-terminal leaves that to it.
    processes_output: bool,
    /// The modes of our terminal before any were copied to it.
    saved: Option<Termios>,
    /// The slave and our controlling terminal, each opened anew so that reading does not wait.
    slave: OwnedFd,
    keyboard: Option<OwnedFd>,
}

impl Pty {
    /// Opens a pseudo-terminal like `ours`, and also returns its master and its slave.
    pub fn like(ours: &File) -> io::Result<(Self, OwnedFd, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        // While we are in the background, our terminal's modes belong to another job.
        let mut modes = if is_in_foreground(ours) { tcgetattr(ours)? } else { tcgetattr(&slave)? };
        let processes_output = modes.output_modes.contains(OutputModes::OPOST);
        modes.output_modes.remove(OutputModes::OPOST);
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let size = tcgetwinsize(ours)?;
        tcsetwinsize(&slave, size)?;
        let own_slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        ioctl_fionbio(&own_slave, true)?;
        let keyboard = rustix::fs::open("/dev/tty", OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let (modes, keyboard) = (tcgetattr(&master)?, keyboard.ok());
        Ok((Self { size, modes, processes_output, saved: None, slave: own_slave, keyboard }, master, slave))
    }

    /// Copies what has changed on either terminal to the other.
    pub fn reconcile(&mut self, master: &File, ours: &File) {
        if let Some(size) = tcgetwinsize(ours).ok().filter(|&size| size != self.size) {
            self.size = size;
            let _ = tcsetwinsize(master, size);
            // The step has had this signal from our terminal, but may have read the old size then.
            if let Some(group) = process_group::foreground(ours).ok().flatten().or_else(process_group::own) {
                let _ = kill_process_group(group, Signal::WINCH);
            }
        }
        if let Some(mut modes) =
            tcgetattr(master).ok().filter(|modes| !is_same(modes, &self.modes) && is_in_foreground(ours))
        {
            self.modes = modes.clone();
            self.saved = self.saved.take().or_else(|| tcgetattr(ours).ok());
            modes.output_modes.set(OutputModes::OPOST, self.processes_output);
            modes.local_modes.remove(LocalModes::EXTPROC);
            let _ = tcsetattr(ours, OptionalActions::Now, &modes);
        }
    }

    /// Our terminal's input, if a process is waiting to read from the pseudo-terminal.
    pub fn awaited_keyboard(&self, ours: &File) -> Option<BorrowedFd<'_>> {
        // A terminal admits one reader at a time, so a read of no bytes fails only while another is under way.
        let is_awaited = read(&self.slave, &mut [0u8; 0]) == Err(Errno::AGAIN) && is_in_foreground(ours);
        self.keyboard.as_ref().filter(|_| is_awaited).map(AsFd::as_fd)
    }

    /// Gives what has been typed to a process that waits on the pseudo-terminal.
    pub fn pass_keys(&self, master: &File, ours: &File) {
        let mut keys = [0; 4096];
        let Some(Ok(length)) = self.awaited_keyboard(ours).map(|keyboard| read(keyboard, &mut keys)) else { return };
        let Ok(mut modes) = tcgetattr(master) else { return };
        let reads_lines = modes.local_modes.contains(LocalModes::ICANON);
        if reads_lines || modes.local_modes.contains(LocalModes::ECHO) {
            // Our terminal has echoed and edited them already.
            modes.local_modes.insert(LocalModes::EXTPROC);
            let _ = tcsetattr(master, OptionalActions::Now, &modes);
        }
        let end_of_file = [modes.special_codes[SpecialCodeIndex::VEOF]];
        let _ = write(master, if length == 0 && reads_lines { &end_of_file } else { &keys[..length] });
    }

    /// Restores the modes that our terminal had before any were copied to it.
    pub fn restore(self, ours: &File) {
        if let Some(modes) = self.saved.filter(|_| is_in_foreground(ours)) {
            let _ = tcsetattr(ours, OptionalActions::Now, &modes);
        }
    }
}

fn is_in_foreground(terminal: &File) -> bool {
    process_group::foreground(terminal) == Ok(process_group::own())
}

/// `Termios` has no equality, and its control characters cannot be listed. Its debug form shows all of it.
fn is_same(one: &Termios, other: &Termios) -> bool {
    format!("{one:?}") == format!("{other:?}")
}
