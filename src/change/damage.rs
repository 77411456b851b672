//! The reasons why a path of an attempt may not hold what its steps wrote.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a path is damaged. A commit refuses such a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Damage {
    /// A limit refused a write to it, or its creation.
    Limit,
    /// A write to it failed, as when the disk was full or the file changed outside.
    LostWrite,
    /// Its stored bytes were truncated, altered or removed. It cannot land even by force.
    Corrupt,
    /// A write to any path may have been lost. This is reported for the top of the tree.
    Unknown,
}

impl fmt::Display for Damage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Limit => "a limit refused a write",
            Self::LostWrite => "a write was lost",
            Self::Corrupt => "its stored bytes were truncated or altered",
            Self::Unknown => "a write to any path may have been lost",
        })
    }
}
