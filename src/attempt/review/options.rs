//! The options of a commit.

use std::path::PathBuf;
use std::time::Duration;

use super::choices::Choice;

/// How to commit.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CommitOptions {
    /// Commit only the changes at or beneath these paths, and those that they depend on, such as a new parent
    /// directory. The rest stays kept. Each path is absolute, or relative to the directory from which the tree was
    /// found. One that names no change is a glob.
    pub paths: Vec<PathBuf>,
    /// Commit only those that are chosen, of what [`crate::Attempt::choices`] gave. The rest stays kept.
    pub choices: Option<Vec<Choice>>,
    /// Commands for `sh -c`, which run on exactly what would land, and must each exit 0. Their own writes do not land.
    pub verify: Vec<String>,
    /// The limit for each of those.
    pub verify_timeout: Option<Duration>,
    /// Merge text files that also changed outside. One that does not merge cleanly is still a conflict.
    pub merge: bool,
    /// Take the attempt's side in a conflict, and land protected files, conflict markers and files that lack a write.
    /// Undoing the commit restores what this overwrites.
    pub force: bool,
    /// Leave out the [damaged](crate::Damaged) paths, and the changes that depend on them. They stay kept.
    pub skip_damaged: bool,
    /// Land git hooks and settings instead of holding them back.
    pub allow_git_config: bool,
    /// First record what lands as a git commit with this message, as [`Attempt::git_commit`] does.
    pub git_commit: Option<String>,
    /// Once it has landed, push the branch, if the attempt moved it.
    pub push: bool,
}
