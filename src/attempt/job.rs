//! A whole run: the steps, the verdict on them, and the ending that follows from it.

use std::ffi::OsString;
use std::time::Duration;

use super::report::TIMED_OUT;
use super::{Attempt, CommitOptions, Outcome, Reason, Report, Retention, Step, StepRecord, Verdict};
use crate::error::Result;

/// What to do with an attempt once there is a verdict on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Ending {
    /// Land its changes.
    Commit(CommitOptions),
    /// Store it.
    Keep,
    /// Discard what this run did.
    RollBack,
}

/// A builder, and how to judge its work.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// The program and its arguments.
    pub builder: Vec<OsString>,
    /// The limit for each step.
    pub timeout: Option<Duration>,
    /// Once the attempt has passed, record it as a git commit with this message: see [`Attempt::git_commit`].
    pub git_commit: Option<String>,
    /// Let the hooks and settings that the attempt wrote apply to that commit.
    pub allow_git_config: bool,
}

impl Job {
    /// Runs the steps in `attempt`, and says whether it passed. Follow with [`Attempt::end`].
    pub fn run(&self, attempt: &mut Attempt) -> Verdict {
        let verdict = self.judge(attempt).unwrap_or_else(|error| Verdict::from(&error));
        (attempt.work.history.verdict, attempt.is_saved) = (verdict.clone(), false);
        verdict
    }

    fn judge(&self, attempt: &mut Attempt) -> Result<Verdict> {
        if self.git_commit.is_some() {
            attempt.tree.layout.check_repository()?;
        }
        let built = attempt.run(Step::new("builder", &self.builder).timeout(self.timeout))?;
        let verdict = match attempt.options.control.received() {
            // An interactive builder takes Ctrl-C in its stride, and may well go on to succeed.
            Some(signal) if !built.succeeded() || !matches!(signal, libc::SIGINT | libc::SIGQUIT) => {
                let exit_code = if built.succeeded() { 128 + signal } else { built.exit_code };
                Verdict::failed(Reason::Interrupted, exit_code, format!("interrupted by {}", signal_name(signal)))
            }
            _ if built.timed_out => Verdict::failed(Reason::Timeout, TIMED_OUT, describe(&built)),
            _ if !built.succeeded() => Verdict::failed(Reason::BuilderFailed, built.exit_code, describe(&built)),
            _ => Verdict::default(),
        };
        attempt.catch_up()?;
        if let Some(message) = self.git_commit.as_ref().filter(|_| verdict.passed()) {
            attempt.record(message, self.allow_git_config)?;
        }
        Ok(verdict)
    }
}

impl Attempt {
    /// Ends the attempt as `ending` says. Whatever goes wrong is in the report.
    pub fn end(mut self, ending: Ending) -> Report {
        let mut report = self.report_of_steps(match ending {
            Ending::Commit(_) => Outcome::Committed,
            Ending::Keep => Outcome::Kept,
            Ending::RollBack => Outcome::RolledBack,
        });
        let ended = match &ending {
            Ending::Commit(options) => self.land(options, &mut report),
            Ending::Keep => self.describe(&mut report).and_then(|()| self.save()),
            // Nothing can go wrong that is not in the verdict already.
            Ending::RollBack => self.describe(&mut report).or(Ok(())),
        };
        if let Err(error) = ended {
            report.fail(if self.is_saved { Outcome::Kept } else { Outcome::RolledBack }, &error);
        }
        report.warnings.append(&mut self.notes);
        let tree = self.tree.clone();
        drop(self);
        if let Err(error) = tree.collect_garbage(&Retention::default()) {
            report.warnings.push(error.to_string());
        }
        report
    }
}

/// How a step failed, in words.
fn describe(step: &StepRecord) -> String {
    let command = match &step.command[..] {
        [shell, flag, script] if shell == "sh" && flag == "-c" => script.clone(),
        words => words.join(" "),
    };
    let first_line: String = command.trim_start().chars().take_while(|&letter| letter != '\n').take(60).collect();
    let more = if first_line.len() < command.trim().len() { "…" } else { "" };
    match step.signal {
        _ if step.timed_out => format!("`{first_line}{more}` timed out"),
        Some(signal) => format!("`{first_line}{more}` was killed by {}", signal_name(signal)),
        None => format!("`{first_line}{more}` exited {}", step.exit_code),
    }
}

fn signal_name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
