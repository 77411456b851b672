//! Whether an attempt passed, and why. This is the one place where a result becomes an exit status.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};

pub const REJECTED: i32 = 121;
pub const TIMED_OUT: i32 = 124;

impl ErrorKind {
    /// The status with which the command line exits for such an error.
    pub fn exit_code(self) -> i32 {
        match self {
            Self::Usage => 2,
            Self::Limit | Self::Protected | Self::Rejected | Self::GitCommit => REJECTED,
            Self::Conflict => 122,
            Self::Push => 123,
            Self::Failed => 125,
            Self::CommandNotRunnable => 126,
            Self::CommandNotFound => 127,
        }
    }
}

/// Why an attempt passed or failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// Nothing was wrong.
    #[default]
    Passed,
    /// The builder did not exit with 0.
    BuilderFailed,
    /// A verifier did not exit with 0.
    VerifyFailed,
    /// The score is higher than it was.
    ScoreWorse,
    /// A protected path changed.
    ProtectedPath,
    /// The attempt went past a limit.
    Limit,
    /// Its changes could not be recorded as a git commit.
    GitCommitFailed,
    /// It was committed, but the branch could not be pushed.
    PushFailed,
    /// A step took too long.
    Timeout,
    /// A signal stopped the run.
    Interrupted,
    /// overlay-run itself failed.
    Error,
}

/// Whether an attempt passed, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The kind of result.
    pub reason: Reason,
    /// The status with which the command line exits.
    pub exit_code: i32,
    /// What went wrong, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// What to do next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Verdict {
    pub(crate) fn failed(reason: Reason, exit_code: i32, message: String) -> Self {
        Self { reason, exit_code, message: Some(message), hint: None }
    }

    pub(crate) fn interrupted(signal: i32, exit_code: i32) -> Self {
        Self::failed(Reason::Interrupted, exit_code, Error::interrupted(signal).to_string())
    }

    /// Whether the attempt passed.
    pub fn passed(&self) -> bool {
        self.reason == Reason::Passed
    }
}

impl From<&Error> for Verdict {
    fn from(error: &Error) -> Self {
        if let Some(signal) = error.signal() {
            let verdict = Self::failed(Reason::Interrupted, 128 + signal, error.to_string());
            return Self { hint: error.hint().map(str::to_owned), ..verdict };
        }
        let reason = match error.kind() {
            ErrorKind::CommandNotFound | ErrorKind::CommandNotRunnable => Reason::BuilderFailed,
            ErrorKind::Limit => Reason::Limit,
            ErrorKind::Protected => Reason::ProtectedPath,
            ErrorKind::Rejected => Reason::VerifyFailed,
            ErrorKind::GitCommit => Reason::GitCommitFailed,
            ErrorKind::Push => Reason::PushFailed,
            // The steps passed. The conflict is reported in the outcome.
            ErrorKind::Conflict => Reason::Passed,
            ErrorKind::Usage | ErrorKind::Failed => Reason::Error,
        };
        Self {
            hint: error.hint().map(str::to_owned),
            ..Self::failed(reason, error.kind().exit_code(), error.to_string())
        }
    }
}
