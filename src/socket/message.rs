//! What clients ask, and what the process that has the attempt answers.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::process::{EntrancePlan, Exit};

/// The longest label of a checkpoint, in bytes.
const MAX_LABEL: usize = 1024;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Log every change so far.
    Flush,
    /// As `Flush`, and keep those versions, so that the client can read their bytes.
    Snapshot,
    Checkpoint {
        label: Option<String>,
    },
    /// Fill the folder of the attempt `new`, which the client has locked.
    Fork {
        new: String,
        at: Option<usize>,
    },
    /// The client is about to run a command. It stays connected until that has ended.
    Attach {
        id: String,
        command: Vec<String>,
    },
    /// `exit` is `None` if the command did not start.
    Detach {
        exit: Option<Exit>,
        checkpoint: bool,
    },
    /// Unless `stop` is set, this and `Stop` are refused while a command is attached.
    Return {
        to: usize,
        stop: bool,
        no_trash: bool,
    },
    Stop {
        stop: bool,
    },
    /// Put the states that returns have discarded in the trash.
    FillTrash,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done {
        warnings: Vec<String>,
    },
    Number(usize),
    /// It carries the command's lifeline, and then the descriptors of its entrance.
    Attached(Attached),
    Detached(Detached),
    Refused(Refusal),
}

#[derive(Serialize, Deserialize)]
pub struct Attached {
    pub entrance: EntrancePlan,
    /// In a sandbox, the variables that were let in by name or by value.
    pub sandbox: Option<Vec<(OsString, Option<OsString>)>>,
    pub keep_git_env: bool,
    /// The variables that the mounts need.
    pub variables: Vec<(OsString, OsString)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Detached {
    pub checkpoint: Option<usize>,
    pub warnings: Vec<String>,
}

/// An [`Error`] as it is sent.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    is_usage: bool,
    message: String,
    hint: Option<String>,
}

impl Reply {
    pub fn done() -> Self {
        Self::Done { warnings: Vec::new() }
    }
}

impl From<Result<Reply>> for Reply {
    fn from(result: Result<Reply>) -> Self {
        result.unwrap_or_else(|error| Self::Refused((&error).into()))
    }
}

impl From<&Error> for Refusal {
    fn from(error: &Error) -> Self {
        let (message, hint) = (error.to_string(), error.hint().map(str::to_owned));
        Self { is_usage: error.kind() == ErrorKind::Usage, message, hint }
    }
}

impl Refusal {
    pub fn into_error(self) -> Error {
        let error = if self.is_usage { Error::usage(self.message) } else { Error::failed(self.message) };
        self.hint.into_iter().fold(error, Error::with_hint)
    }
}

pub fn check_label(label: Option<&str>) -> Result<()> {
    match label.map(str::len) {
        Some(length) if length > MAX_LABEL => {
            Err(Error::usage(format!("the label has {length} bytes, and the limit is {MAX_LABEL}"))
                .with_hint("give a shorter one"))
        }
        _ => Ok(()),
    }
}
