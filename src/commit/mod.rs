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
mod options;
mod records;
mod recovery;
mod resolved;
mod staging;
mod steps;
#[cfg(test)]
mod tests;
mod transaction;

use self::disk::{Disk, RealDisk};
pub use self::lock::{Locked, lock, recover};
pub use self::options::{Options, Receipt};
pub use self::records::{Record, RecordInfo, Retention, log, prune, record};
pub use self::recovery::Recovered;
use self::transaction::{Source, Transaction};
use crate::change::ChangeSet;
use crate::error::Result;
use crate::store::Claim;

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
