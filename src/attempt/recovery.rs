//! Finishing a commit that was interrupted, and saying how that went.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::Tree;
use super::report::all_lossy;
use crate::commit::{self, Recovered};
use crate::error::Result;

/// How an interrupted commit was finished.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recovery {
    /// The attempt that was being committed.
    pub attempt: String,
    /// Whether the tree is now the new one. If not, it is the old one and the attempt is still kept.
    pub landed: bool,
    /// Paths that were left as they are: if it landed, leftovers that could not be removed, and otherwise those that
    /// were edited since the interruption.
    #[serde(serialize_with = "all_lossy")]
    pub left: Vec<PathBuf>,
    /// The folder of the versions that could not go back to those paths.
    pub rescued: Option<PathBuf>,
}

impl Tree {
    /// Finishes an interrupted commit, if there is one. Every other call on the tree does this first, in silence.
    pub fn recover(&self) -> Result<Option<Recovery>> {
        Ok(commit::recover(&self.store)?.map(Recovery::from))
    }
}

impl From<Recovered> for Recovery {
    fn from(Recovered { attempt, landed, left, rescued }: Recovered) -> Self {
        Self { attempt, landed, left, rescued }
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of = if self.attempt.is_empty() { String::new() } else { format!(" of {}", self.attempt) };
        match self.landed {
            true => write!(out, "finished an interrupted commit{of}: it has landed whole")?,
            false => {
                write!(out, "reversed an interrupted commit{of}: the tree is as it was before, and nothing is lost")?
            }
        }
        if !self.left.is_empty() {
            let left: Vec<_> = self.left.iter().map(|path| path.display().to_string()).collect();
            let why = if self.landed { "Could not be removed" } else { "Edited since, and left alone" };
            write!(out, ". {why}: {}", left.join(", "))?;
        }
        self.rescued.as_ref().map_or(Ok(()), |folder| write!(out, ". The earlier versions are in {}", folder.display()))
    }
}
