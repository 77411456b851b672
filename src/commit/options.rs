//! What a caller passes to a commit, and what it gets back.

use super::records::part::Part;
use crate::store::Manifest;

/// How many files are worked on between two reports of progress.
pub const BATCH_SIZE: usize = 4096;

/// How to commit.
#[derive(Default)]
pub struct Options<'a> {
    /// Takes the attempt's side in a conflict. What that displaces goes to the undo record.
    pub force: bool,
    /// The uncommitted rest of a partial commit, which becomes the attempt's only run. With `None` the attempt is
    /// removed.
    pub remainder: Option<&'a Manifest>,
    /// What an undo reverses, if that is not a whole commit.
    pub part: Option<&'a Part>,
    /// Opaque bytes to store with the undo record.
    pub note: Vec<u8>,
    /// Files to put in the undo record, by name. They are not synced, and a failure to write them is ignored.
    pub attachments: Vec<(&'static str, Vec<u8>)>,
    /// Called after staging, before the tree or the attempt's folder changes. The commit waits for it to return.
    pub before_swapping: Option<&'a (dyn Fn() + Sync)>,
    /// Called with the amount of work done and the total.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
}

/// A commit that landed.
#[derive(Debug)]
pub struct Receipt {
    /// The number of its undo record. There is none if nothing had to change.
    pub id: Option<u64>,
    /// Describes clean-up that failed, worded to follow "but". The next recovery completes what it can.
    pub unfinished: Option<String>,
}
