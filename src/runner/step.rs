//! A command to run inside an attempt, with its environment, stdio and time limit.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::error::{Context, Error, Result};

/// The variable that gives a fixer, or a builder that is retried, the path of the failing step's output.
pub const FAILURE_LOG: &str = "OVERLAY_RUN_FAILURE_LOG";

/// The variable that gives a step the name of its attempt.
pub const ATTEMPT_VARIABLE: &str = "OVERLAY_RUN_ATTEMPT";

/// A command to run inside an attempt. Unless told otherwise it has this process's environment, stdio and terminal.
#[derive(Debug)]
pub struct Step {
    pub(crate) id: String,
    pub(crate) argv: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) stdio: [Option<OwnedFd>; 3],
    pub(crate) timeout: Option<Duration>,
    pub(crate) foreground: bool,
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

    pub(crate) fn check(&self) -> Result<()> {
        if self.argv.is_empty() {
            return Err(Error::usage("the step has no command").with_hint("give at least a program to run"));
        }
        Ok(())
    }

    pub(crate) fn without_stdin(self) -> Result<Self> {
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
