//! Stops the host when its command stops.
//!
//! The user's shell watches the host, not the command. So the host mirrors the command: it leaves Ctrl-Z to it, stops
//! with the signal that stopped it, and runs again when either of the two is continued.

use std::os::fd::AsFd;

use nix::sys::signal::Signal;
use rustix::process::Pid;

use super::descendants::descends_from;
use super::terminal::Terminal;
use crate::process::child::channel::{Channel, Order};
use crate::sys::process_group::{self, parent_has_job_control};
use crate::sys::stop::{self, CtrlZ};

pub struct JobControl {
    /// The step's process group that had the terminal when the command last stopped, such as an interactive shell's.
    foreground: Option<Pid>,
    _ctrl_z: CtrlZ,
}

impl JobControl {
    pub fn begin() -> Self {
        Self { foreground: None, _ctrl_z: CtrlZ::catch() }
    }

    /// Stops the host, because `signal` has stopped the command below `launcher`. Returns when the host runs again.
    pub fn follow_stop(&mut self, signal: i32, terminal: &Terminal, launcher: Pid, channel: &Channel) {
        let foreground_group = terminal
            .foreground_group()
            .filter(|&group| Some(group) != process_group::own() && descends_from(launcher, group));
        self.foreground = foreground_group.or(self.foreground);
        let own_signal = match Signal::try_from(signal) {
            Ok(signal) if parent_has_job_control() => Some(signal),
            // Unlike `SIGSTOP`, this has no effect where there is no shell to continue us.
            _ if signal == libc::SIGTSTP || foreground_group.is_some() => Some(Signal::SIGTSTP),
            // No shell would notice a stop. The host keeps running, so that the mount and the time limit still work.
            _ => None,
        };
        if let Some(signal) = own_signal {
            stop::stop_until_message(signal, channel.as_fd());
            // `fg` gives the terminal to our group.
            self.foreground.into_iter().for_each(|group| terminal.pass_to(group));
        }
        channel.send(Order::Resume { continues_command: own_signal.is_some() });
    }
}
