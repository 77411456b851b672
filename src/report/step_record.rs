//! The record of a finished step: its command, exit status and duration.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::verdict::TIMED_OUT;
use crate::error::signal_name;
use crate::process::Exit;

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
    /// Whether it has not ended yet. Its exit status is then 0, and means nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub running: bool,
    /// For a job's verifier, fixer or scorer that failed: the end of its stdout and stderr, at most 100 lines and
    /// 8 KiB. It has no control character but newline and tab.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

impl StepRecord {
    pub(crate) fn new(id: String, argv: &[OsString], try_number: u32, exit: Exit, took: Duration) -> Self {
        let (exit_code, signal) = match exit {
            Exit::Code(code) => (code, None),
            Exit::Signal(signal) => (signal.saturating_add(128), Some(signal)),
            Exit::TimedOut => (TIMED_OUT, None),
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
            running: false,
            output: None,
        }
    }

    /// Whether it exited with 0.
    pub fn succeeded(&self) -> bool {
        self.exit_code == 0 && !self.running
    }

    /// The start of its command, for a message.
    pub(crate) fn short_command(&self) -> String {
        let command = match &self.command[..] {
            [shell, flag, script] if shell == "sh" && flag == "-c" => script.clone(),
            words => words.join(" "),
        };
        let first_line: String = command.trim_start().chars().take_while(|&letter| letter != '\n').take(60).collect();
        let more = if first_line.len() < command.trim().len() { "…" } else { "" };
        first_line + more
    }

    /// How it failed, in words.
    pub(crate) fn failure(&self) -> String {
        let command = self.short_command();
        match self.signal {
            _ if self.timed_out => format!("`{command}` timed out"),
            Some(signal) => format!("`{command}` was killed by {}", signal_name(signal)),
            None => format!("`{command}` exited {}", self.exit_code),
        }
    }
}
