//! Lands a change set in its roots, whole or not at all. `docs/safety.md` argues every crash case.
//!
//! A commit checks the changes against the tree, stages what is new, writes a journal of invertible steps, and takes
//! them. Renaming the journal is the commit point. [`recovery`] then clears up, or before that point reverses the steps,
//! going only by what is on disk: so the same code ends a commit that succeeds, one that fails and one that crashed.

mod conflicts;
mod disk;
mod explain;
mod journal;
mod lock;
mod records;
mod recovery;
mod resolved;
mod staging;
mod steps;
#[cfg(test)]
mod tests;
mod transaction;

use std::path::PathBuf;

use self::disk::{Disk, RealDisk};
pub use self::lock::{Locked, lock, recover};
pub use self::records::{Record, RecordInfo, Retention, log, prune, record};
use self::transaction::{Source, Transaction};
use crate::change::ChangeSet;
use crate::error::Result;
use crate::store::{Claim, Manifest};

/// How many files are worked on between two reports of progress.
const AT_ONCE: usize = 4096;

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

/// How an interrupted commit ended.
#[derive(Clone, Debug, Default)]
pub struct Recovered {
    pub attempt: String,
    /// Whether the tree is the new one. If not, it is the old one and the attempt is kept.
    pub landed: bool,
    /// Paths that were left as they are: those changed outside since the commit began, and after a commit that
    /// landed, those that we may not remove.
    pub left: Vec<PathBuf>,
    /// Paths of the old tree whose nodes were found neither in the tree nor in the staging areas.
    pub missing: Vec<PathBuf>,
    /// The folder of what could not go back to those paths. After a commit that landed, it has what was written into a
    /// removed directory at the last moment.
    pub rescued: Option<PathBuf>,
}

impl Locked {
    /// Lands `changes`, whose content files are those of `claim`. The attempt must have been saved, so that it is
    /// still kept after a failure or a crash. After a success its content files are gone, but for the remainder's.
    pub fn commit(&self, claim: &Claim, changes: &ChangeSet, options: Options) -> Result<Receipt> {
        self.land(&RealDisk, Source::Attempt(claim), changes, &options)
    }

    /// Lands `changes`, which are those of `record` or derive from them. This leaves a record of its own.
    pub fn undo(&self, record: &Record, changes: &ChangeSet, options: Options) -> Result<Receipt> {
        self.land(&RealDisk, Source::Record(record), changes, &options)
    }

    fn land(&self, disk: &dyn Disk, source: Source, changes: &ChangeSet, options: &Options) -> Result<Receipt> {
        self.require_covers(changes)?;
        Transaction { store: self.store(), disk, source, options }.run(changes)
    }
}
