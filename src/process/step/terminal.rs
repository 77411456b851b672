//! Saves and restores the controlling terminal. A step may die while it is in the foreground, or leave raw mode on.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process_group};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr, tcsetpgrp};

use crate::sys::process_group;

pub struct Terminal {
    tty: OwnedFd,
    /// `None` if the step began in the background, where the modes are another job's.
    modes: Option<Termios>,
}

impl Terminal {
    /// `None` where there is no controlling terminal.
    pub fn save() -> Option<Self> {
        let tty =
            rustix::fs::open(c"/dev/tty", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let modes = tcgetattr(&tty).ok().filter(|_| process_group::foreground(&tty) == Ok(process_group::own()));
        Some(Self { tty, modes })
    }

    /// Call once every process of the step is gone. `orderly` means that the command ended by its own choice.
    pub fn restore(&self, orderly: bool) {
        let Ok(foreground_group) = process_group::foreground(&self.tty) else { return };
        let abandoned = foreground_group.is_some_and(|group| test_kill_process_group(group) == Err(Errno::SRCH));
        if foreground_group != process_group::own() && !abandoned {
            return;
        }
        // Taking the terminal from the background would otherwise stop us.
        let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) else { return };
        if abandoned && let Some(own) = process_group::own() {
            let _ = tcsetpgrp(&self.tty, own);
        }
        // In `overlay-run -- make | less` it is the pager that changed the modes, and it still needs them.
        if let Some(modes) = self.modes.as_ref().filter(|_| !(orderly && feeds_a_pipe())) {
            let _ = tcsetattr(&self.tty, OptionalActions::Now, modes);
        }
        let _ = mask.thread_set_mask();
    }

    /// Whether the step begins in the foreground.
    pub fn is_ours(&self) -> bool {
        self.modes.is_some()
    }

    /// The foreground process group, if it has an id in this PID namespace.
    pub fn foreground_group(&self) -> Option<Pid> {
        process_group::foreground(&self.tty).ok().flatten()
    }

    /// Makes `group` the foreground process group, if ours is now.
    pub fn pass_to(&self, group: Pid) {
        if process_group::foreground(&self.tty) == Ok(process_group::own()) {
            let _ = tcsetpgrp(&self.tty, group);
        }
    }
}

/// Makes this forked process the leader of a new foreground process group. `SIGTTOU` must be blocked.
pub fn take() -> rustix::io::Result<()> {
    let tty = rustix::fs::open(c"/dev/tty", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::process::setpgid(None, None)?;
    tcsetpgrp(tty, rustix::process::getpid())
}

/// Whether `argv` is an interactive Almquist shell.
///
/// On exit, such a shell gives the terminal back to the process group that it began in. The host's group has no id
/// inside a PID namespace, so that would fail and turn `exit 0` into status 2.
pub fn is_interactive_ash(argv: &[OsString]) -> bool {
    let Some((program, args)) = argv.split_first() else { return false };
    let is_option = |arg: &OsString| arg.to_str().is_some_and(|arg| arg.starts_with('-') && !arg.contains('c'));
    ["sh", "dash", "ash"].iter().any(|name| Path::new(program).ends_with(name)) && args.iter().all(is_option)
}

fn feeds_a_pipe() -> bool {
    rustix::fs::fstat(std::io::stdout()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}
