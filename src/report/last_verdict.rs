//! What was last said of an attempt's work.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::verdict::Reason;

/// The verdict of an attempt's latest run. Commands in a live attempt, and a shell, reach none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LastVerdict {
    /// Whether it passed, or why not.
    pub reason: Reason,
    /// What went wrong, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Whether the attempt's files have changed since.
    pub changed_since: bool,
}

impl fmt::Display for LastVerdict {
    /// `passed`, or `rejected`, and whether it has changed since.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = match self.reason {
            Reason::Passed => "passed",
            Reason::Interrupted => "interrupted",
            _ => "rejected",
        };
        write!(out, "{word}{}", if self.changed_since { ", changed since" } else { "" })
    }
}
