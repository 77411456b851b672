//! What a caller passes to a commit, and what it gets back.

use crate::store::Manifest;

/// How many files are worked on between two reports of progress.
pub const BATCH_SIZE: usize = 4096;

/// How to commit.
#[derive(Default)]
pub struct Options<'a> {
    /// Takes the attempt's side in a conflict. What that displaces goes to the undo record.
    pub force: bool,
    /// Stays kept, as the attempt's only run, once the commit lands. With `None` the attempt is removed.
    pub remainder: Option<&'a Manifest>,
    /// Kept with the undo record; means nothing here.
    pub note: Vec<u8>,
    /// Waited for once all is staged, before the tree or the attempt's folder changes.
    pub before_swapping: Option<&'a (dyn Fn() + Sync)>,
    /// Told how much is done, and of how much.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
}

/// A commit that landed.
#[derive(Debug)]
pub struct Receipt {
    /// What is amiss all the same, worded to follow "but". The next recovery completes whatever can be completed.
    pub unfinished: Option<String>,
}
