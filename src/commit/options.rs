//! What a caller passes to a commit, and what it gets back.

use super::records::part::Part;
use crate::error::Result;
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
    /// Gives what else goes in the undo record. It may run on another thread, while conflicts are looked for.
    pub annotate: Option<&'a (dyn Fn() -> Result<Annotations> + Sync)>,
    /// Called after staging, before the tree or the attempt's folder changes. The commit waits for it to return.
    pub before_swapping: Option<&'a (dyn Fn() + Sync)>,
    /// Called with the amount of work done and the total.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
}

/// What a caller stores in an undo record.
#[derive(Default)]
pub struct Annotations {
    /// Opaque bytes.
    pub note: Vec<u8>,
    /// Files, by name. They are not synced, and a failure to write them is ignored.
    pub attachments: Vec<(&'static str, Vec<u8>)>,
}

/// A commit that landed.
#[derive(Debug)]
pub struct Receipt {
    /// The number of its undo record. There is none if nothing had to change.
    pub id: Option<u64>,
    /// Describes clean-up that failed, worded to follow "but". The next recovery completes what it can.
    pub unfinished: Option<String>,
}
