//! One command inside an attempt, and the record of how it went.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::process::Exit;

/// A command to run inside an attempt. Unless told otherwise it has this process's environment, stdio and terminal.
#[derive(Debug)]
pub struct Step {
    pub(super) id: String,
    pub(super) argv: Vec<OsString>,
    pub(super) env: Vec<(OsString, OsString)>,
    pub(super) stdio: [Option<OwnedFd>; 3],
    pub(super) timeout: Option<Duration>,
    pub(super) foreground: bool,
}

impl Step {
    /// A program and its arguments. Changes are credited to `id`.
    pub fn new(id: impl Into<String>, argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        Self { id: id.into(), argv, env: Vec::new(), stdio: Default::default(), timeout: None, foreground: true }
    }

    /// A command for `sh -c`.
    pub fn shell(id: impl Into<String>, command: impl Into<OsString>) -> Self {
        Self::new(id, ["sh".into(), "-c".into(), command.into()])
    }

    /// Adds a variable to its environment.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Gives it this stdin.
    #[must_use]
    pub fn stdin(self, fd: impl Into<OwnedFd>) -> Self {
        self.with_stdio(0, fd.into())
    }

    /// Gives it this stdout.
    #[must_use]
    pub fn stdout(self, fd: impl Into<OwnedFd>) -> Self {
        self.with_stdio(1, fd.into())
    }

    /// Gives it this stderr.
    #[must_use]
    pub fn stderr(self, fd: impl Into<OwnedFd>) -> Self {
        self.with_stdio(2, fd.into())
    }

    fn with_stdio(mut self, number: usize, fd: OwnedFd) -> Self {
        self.stdio[number] = Some(fd);
        self
    }

    pub(super) fn without_stdin(self) -> Result<Self> {
        Ok(self.stdin(std::fs::File::open("/dev/null").context(|| "cannot open /dev/null")?))
    }

    /// Gives it a session of its own, with no terminal. That suits steps which run beside others.
    #[must_use]
    pub fn detached(self) -> Self {
        Self { foreground: false, ..self }
    }

    /// Ends the step after this long: with `SIGTERM`, then `SIGKILL`.
    #[must_use]
    pub fn timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        Self { timeout: limit.into(), ..self }
    }
}

/// How a step went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// The step's id.
    pub id: String,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Its exit status, as a shell would give it: 128+N for signal N, and 124 if it timed out.
    pub exit_code: i32,
    /// The signal that ended it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// Whether it was ended for taking too long.
    pub timed_out: bool,
    /// How long it took.
    pub seconds: f64,
    /// The try that it belongs to, from 1; 0 for the scorer's run before the builder.
    #[serde(rename = "try", default)]
    pub try_number: u32,
    /// The number that a scorer printed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    /// Whether its writes were discarded by a return to a savepoint.
    #[serde(default)]
    pub rolled_back: bool,
}

impl StepRecord {
    pub(super) fn new(id: String, argv: &[OsString], try_number: u32, exit: Exit, took: Duration) -> Self {
        let (exit_code, signal) = match exit {
            Exit::Code(code) => (code, None),
            Exit::Signal(signal) => (128 + signal, Some(signal)),
            Exit::TimedOut => (super::report::TIMED_OUT, None),
        };
        let command = argv.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let seconds = took.as_micros() as f64 / 1e6;
        Self {
            id,
            command,
            exit_code,
            signal,
            timed_out: exit == Exit::TimedOut,
            seconds,
            try_number,
            score: None,
            rolled_back: false,
        }
    }

    /// Whether it exited with 0.
    pub fn succeeded(&self) -> bool {
        self.exit_code == 0
    }

    /// How it failed, in words.
    pub(super) fn failure(&self) -> String {
        let command = match &self.command[..] {
            [shell, flag, script] if shell == "sh" && flag == "-c" => script.clone(),
            words => words.join(" "),
        };
        let first_line: String = command.trim_start().chars().take_while(|&letter| letter != '\n').take(60).collect();
        let more = if first_line.len() < command.trim().len() { "…" } else { "" };
        match self.signal {
            _ if self.timed_out => format!("`{first_line}{more}` timed out"),
            Some(signal) => format!("`{first_line}{more}` was killed by {}", signal_name(signal)),
            None => format!("`{first_line}{more}` exited {}", self.exit_code),
        }
    }
}

pub(super) fn signal_name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
