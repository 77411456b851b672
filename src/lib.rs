//! Run commands in a copy-on-write overlay of a working tree, then commit, keep or roll back what they wrote.
//!
//! Find a [`Tree`], begin an [`Attempt`] on it, and run [`Step`]s. Nothing reaches the tree before
//! [`Attempt::commit`], and an attempt that is dropped is rolled back into the trash.
//!
//! ```no_run
//! use overlay_run::{AttemptOptions, Step, Tree, TreeOptions};
//!
//! let tree = Tree::find(".", &TreeOptions::default())?;
//! let mut attempt = tree.begin(&AttemptOptions::default())?;
//! attempt.run(Step::new("builder", ["./improve"]))?;
//!
//! let built = attempt.savepoint()?;
//! if !attempt.run(Step::shell("tidy", "cargo fmt"))?.succeeded() {
//!     attempt.return_to(&built)?;
//! }
//! if attempt.run(Step::shell("verify:1", "cargo test"))?.succeeded() {
//!     println!("{} changes landed", attempt.commit()?.changes.len());
//! }
//! # Ok::<(), overlay_run::Error>(())
//! ```
//!
//! A [`Job`] is the command line's whole loop of verifying, fixing and retrying, and a [`Race`] runs several at once.
//! [`Tree::start`] makes an attempt *live*: a server holds it mounted, and any process can run commands in it.
//! Attempts can run side by side on different threads. The library prints nothing, and passes signals on to steps
//! only if [`forward_signals`] is called.

mod attempt;
mod change;
mod commit;
mod doctor;
mod error;
mod fuse;
mod git;
mod layer;
mod live;
mod mount;
mod process;
mod report;
mod runner;
mod sandbox;
mod socket;
mod store;
#[allow(unsafe_code)]
mod sys;
mod workflow;

pub use attempt::{
    Attempt, AttemptOptions, AttemptView, Choice, Collected, CommitOptions, Comparison, Ending, ForkOptions, GcOptions,
    GcReport, KeptAttempt, KeptView, Orphan, PastAttempt, PastCommit, Recovery, Resolution, ResolveOptions,
    RestoreOptions, Retention, RollbackOptions, RolledBack, Savepoint, Side, StopOptions, Tree, TreeOptions,
    UndoOptions, checkpoint_from_inside,
};
pub use change::Damage;
pub use doctor::{Diagnosis, DoctorOptions, Finding, Health};
pub use error::{Error, ErrorKind, Result};
pub use git::{Disposition, GitDamage};
pub use live::{ExecOptions, Executed, LiveAttempt, StartOptions, serve_if_requested};
pub use process::{Control, SignalGuard, forward_signals};
pub use report::{
    Action, AttemptState, Candidate, Change, Checkpoint, Damaged, FileDiff, FileType, GitSummary, LastVerdict, Outcome,
    Reason, Report, StepRecord, Traffic, Verdict,
};
pub use runner::Step;
pub use sandbox::Sandbox;
pub use workflow::{Job, Race};
