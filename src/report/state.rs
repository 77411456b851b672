//! The states that an attempt can be in.

use std::fmt;

use serde::Serialize;

/// Where an attempt is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AttemptState {
    /// A process has it open.
    Running,
    /// Its own server holds it mounted, and commands come and go.
    Live,
    /// It is stored, and can be continued or committed.
    Kept,
    /// It was rolled back, and is in the trash.
    Discarded,
    /// Its changes landed.
    Committed,
}

impl fmt::Display for AttemptState {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Running => "running",
            Self::Live => "live",
            Self::Kept => "kept",
            Self::Discarded => "discarded",
            Self::Committed => "committed",
        })
    }
}
