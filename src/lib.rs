//! Run commands in a copy-on-write overlay of a working tree, then commit, keep or roll back what they wrote.

mod attempt;
mod change;
mod commit;
mod error;
mod fuse;
mod git;
mod layer;
mod process;
mod store;
#[allow(unsafe_code)]
mod sys;

pub use attempt::{
    Action, Attempt, AttemptOptions, Candidate, Change, Collected, CommitOptions, Ending, FileDiff, FileType,
    GitSummary, Job, KeptAttempt, KeptView, Outcome, PastCommit, Race, Reason, Recovery, Report, Retention, Sandbox,
    Savepoint, Step, StepRecord, Tree, TreeOptions, UndoOptions, Verdict,
};
pub use error::{Error, ErrorKind, Result};
pub use git::{Disposition, GitDamage};
pub use process::{Control, SignalGuard, forward_signals};
