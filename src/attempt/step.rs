//! One command inside an attempt, and the record of how it went.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::process::Exit;

/// A command to run inside an attempt. Unless told otherwise it has this process's environment, stdio and terminal.
#[derive(Debug)]
pub struct Step {
    pub(super) id: String,
    pub(super) argv: Vec<OsString>,
    pub(super) env: Vec<(OsString, OsString)>,
    pub(super) stdio: [Option<OwnedFd>; 3],
    pub(super) timeout: Option<Duration>,
}

impl Step {
    /// A program and its arguments. Changes are credited to `id`.
    pub fn new(id: impl Into<String>, argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        Self { id: id.into(), argv, env: Vec::new(), stdio: Default::default(), timeout: None }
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
}

impl StepRecord {
    pub(super) fn new(id: String, argv: &[OsString], exit: Exit, took: Duration) -> Self {
        let (exit_code, signal) = match exit {
            Exit::Code(code) => (code, None),
            Exit::Signal(signal) => (128 + signal, Some(signal)),
            Exit::TimedOut => (super::report::TIMED_OUT, None),
        };
        let command = argv.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let seconds = took.as_micros() as f64 / 1e6;
        Self { id, command, exit_code, signal, timed_out: exit == Exit::TimedOut, seconds }
    }

    /// Whether it exited with 0.
    pub fn succeeded(&self) -> bool {
        self.exit_code == 0
    }
}
