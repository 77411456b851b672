//! The result of one of the doctor's checks.

use serde::Serialize;

use crate::error::Result;

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was tried, such as `mount`.
    pub check: &'static str,
    /// How it went.
    pub status: Health,
    /// What was found.
    pub message: String,
    /// The remedy, unless all is well.
    pub hint: Option<String>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It works.
    Ok,
    /// Attempts work without it, but more slowly or without some option.
    Warning,
    /// Attempts do not work until it is put right.
    Failed,
}

impl Finding {
    /// `lack` is the status to report if the check failed.
    pub(super) fn of(check: &'static str, lack: Health, tried: Result<impl Into<String>>) -> Self {
        match tried {
            Ok(message) => Self { check, status: Health::Ok, message: message.into(), hint: None },
            Err(error) => {
                let hint = error.hint().unwrap_or("OVERLAY_RUN_LOG=debug shows more");
                Self { check, status: lack, message: error.to_string(), hint: Some(hint.into()) }
            }
        }
    }
}
