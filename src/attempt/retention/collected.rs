//! What a collection of garbage removed, and what it left.

use std::path::PathBuf;

use serde::Serialize;

use crate::attempt::past_commit::PastCommit;
use crate::report::lossy;

/// What [`crate::Tree::collect_garbage`] removed.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// Undo records.
    pub records: usize,
    /// The space that they took.
    pub bytes: u64,
    /// The layers left by runs that crashed or were killed.
    pub layers: usize,
    /// Undo records that stay, but lost a part of their contents.
    pub trimmed: usize,
    /// The space that this freed.
    pub trimmed_bytes: u64,
    /// Attempts in the trash.
    pub trash: usize,
    /// The space that was freed in the trash.
    pub trash_bytes: u64,
}

/// What [`crate::Tree::gc`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct GcReport {
    /// What it removed from the tree's own state.
    #[serde(flatten)]
    pub collected: Collected,
    /// The commits whose undo records are to be removed next time, with the only copies that they hold.
    pub expiring: Vec<PastCommit>,
    /// The commits whose undo records were removed with their only copies, as announced earlier.
    pub expired: Vec<PastCommit>,
    /// The state of other trees, which are not where they were.
    pub orphans: Vec<Orphan>,
}

/// The stored state of a tree that is not at its path.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Orphan {
    /// Where the tree was.
    #[serde(serialize_with = "lossy")]
    pub tree: PathBuf,
    /// Its folder in the state directory.
    #[serde(serialize_with = "lossy")]
    pub folder: PathBuf,
    /// Whether the tree was the mount of another attempt, which has ended.
    pub nested: bool,
    /// Whether the folder was removed.
    pub removed: bool,
    /// The space that the folder takes, or took if it was removed.
    pub bytes: u64,
    /// Its kept attempts.
    pub kept: Vec<String>,
    /// Its commits that still have an undo record, newest first.
    pub commits: Vec<PastCommit>,
    /// Why some of it could not be pruned.
    pub error: Option<String>,
}
