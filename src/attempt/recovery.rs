//! Recovers from an interrupted commit, and reports the result.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::tree::Tree;
use crate::commit::{self, Recovered};
use crate::error::Result;
use crate::report::all_lossy;

/// How many paths of each kind the message names.
const NAMED: usize = 20;

/// How an interrupted commit was finished.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recovery {
    /// The attempt that was being committed.
    pub attempt: String,
    /// Whether the tree is now the new one. If not, it is the old one and the attempt is still kept.
    pub landed: bool,
    /// Paths that were left as they are. If the commit landed, these are leftovers that could not be removed. Otherwise
    /// they were edited since the interruption.
    #[serde(serialize_with = "all_lossy")]
    pub left: Vec<PathBuf>,
    /// Paths that could not be put back, because something removed their files since the interruption.
    #[serde(serialize_with = "all_lossy", skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<PathBuf>,
    /// The folder that holds the versions that could not be restored to those paths. If the commit landed, it holds the
    /// files written into a removed directory since the interruption.
    pub rescued: Option<PathBuf>,
}

impl Tree {
    /// Finishes an interrupted commit, if there is one. Every other call on the tree does this first, without reporting
    /// it.
    pub fn recover(&self) -> Result<Option<Recovery>> {
        Ok(commit::recover(&self.store)?.map(Recovery::from))
    }
}

impl From<Recovered> for Recovery {
    fn from(Recovered { attempt, landed, left, missing, rescued }: Recovered) -> Self {
        Self { attempt, landed, left, missing, rescued }
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of = if self.attempt.is_empty() { String::new() } else { format!(" of {}", self.attempt) };
        let is_whole = self.left.is_empty() && self.missing.is_empty() && self.rescued.is_none();
        match self.landed {
            true => write!(out, "finished an interrupted commit{of}: it has landed whole")?,
            false if is_whole => {
                write!(out, "reversed an interrupted commit{of}: the tree is as it was before, and nothing is lost")?
            }
            false if self.missing.is_empty() => write!(out, "reversed an interrupted commit{of}")?,
            false => write!(out, "could reverse only part of an interrupted commit{of}")?,
        }
        let why = if self.landed { "Could not be removed" } else { "Edited since, and left alone" };
        for (why, paths) in [(why, &self.left), ("Missing, so not put back", &self.missing)] {
            let named: Vec<_> = paths.iter().take(NAMED).map(|path| path.display().to_string()).collect();
            if !named.is_empty() {
                write!(out, ". {why}: {}", named.join(", "))?;
            }
            if paths.len() > NAMED {
                write!(out, " and {} more", paths.len() - NAMED)?;
            }
        }
        let what = if self.landed { "Files written into a removed directory" } else { "The earlier versions" };
        let what = if self.missing.is_empty() { what } else { "The earlier versions that could be saved" };
        self.rescued.as_ref().map_or(Ok(()), |folder| write!(out, ". {what} are in {}", folder.display()))
    }
}
