//! The description of a job: a builder, and the commands that verify, fix and score its work.

use std::ffi::OsString;
use std::time::Duration;

/// A builder, and how to judge its work. Every command but the builder is run with `sh -c`, and has no stdin.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// The program and its arguments.
    pub builder: Vec<OsString>,
    /// The builder's exit statuses that count as success. If there are none, 0 does.
    pub ok_exit: Vec<u8>,
    /// Each must exit 0.
    pub verify: Vec<String>,
    /// Tried in order for as long as the attempt does not pass. One that times out or dies by a signal is rolled back.
    pub fix: Vec<String>,
    /// Prints a number as its last line. The attempt passes only if that is no higher than it was before the builder.
    pub score: Option<String>,
    /// How many more times to start over after a failure.
    pub retries: u32,
    /// An attempt that changes a path matching these fails. They are in the syntax of a `.gitignore` at the tree's top.
    pub protect: Vec<String>,
    /// An attempt fails if it overwrites or deletes an untracked file that is not in an ignored directory.
    pub protect_untracked: bool,
    /// The limit for each step.
    pub timeout: Option<Duration>,
    /// Once the attempt has passed, record it as a git commit with this message: see [`crate::Attempt::git_commit`].
    pub git_commit: Option<String>,
    /// Let the hooks and settings that the attempt wrote apply to that commit.
    pub allow_git_config: bool,
}
