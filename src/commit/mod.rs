//! Applies a change set to its roots atomically. `docs/safety.md` argues every crash case.
//!
//! A commit looks for [`conflicts`], builds new files in [`staging`] areas, and writes a [`journal`] of reversible
//! [`steps`]. Then it carries out the steps. Renaming the journal is the commit point.
//!
//! [`recovery`] cleans up after the commit point, and reverses the steps before it. It reads only what is on disk, so
//! the same code ends a commit that succeeds, one that fails and one that crashed.

mod conflicts;
mod disk;
mod explain;
mod journal;
mod lock;
mod options;
mod preview;
mod prune;
mod records;
mod recovery;
mod resolved;
mod staging;
mod steps;
#[cfg(test)]
mod tests;
mod transaction;

use self::disk::{Disk, RealDisk};
pub use self::lock::{Locked, is_pending, lock};
pub use self::options::{Annotations, Options, Receipt};
pub use self::preview::{check_undo, find_conflicts};
pub use self::prune::tiers::{Classifier, outermost, top_of};
pub use self::prune::{Policy, Pruned};
pub use self::records::losses::RETENTION;
pub use self::records::part::Part;
pub use self::records::{Record, RecordInfo, log, record, stored_root};
pub use self::recovery::Recovered;
use self::transaction::{Source, Transaction};
use crate::change::ChangeSet;
use crate::error::Result;
use crate::store::{AttemptLock, Store};

/// Applies `policy` to the undo records of `store`. Follow with [`Store::start_deleting`] or [`Store::finish_deleting`].
pub fn prune(store: &Store, policy: &Policy) -> Result<Pruned> {
    prune::prune_on(&RealDisk, store, policy)
}

impl Locked {
    /// Commits `changes`, whose content files belong to the locked attempt. The attempt must have been saved, so that
    /// it is still kept after a failure or a crash. A success removes its content files, except those of the remainder.
    pub fn commit(&self, attempt_lock: &AttemptLock, changes: &ChangeSet, options: Options) -> Result<Receipt> {
        self.land(&RealDisk, Source::Attempt(attempt_lock), changes, &options)
    }

    /// Commits `changes`, which are those of `record` or derive from them. The undo gets an undo record of its own.
    pub fn undo(&self, record: &Record, changes: &ChangeSet, options: Options) -> Result<Receipt> {
        self.land(&RealDisk, Source::Record(record), changes, &options)
    }

    fn land(&self, disk: &dyn Disk, source: Source, changes: &ChangeSet, options: &Options) -> Result<Receipt> {
        self.require_covers(changes)?;
        Transaction { store: self.store(), disk, source, options }.run(changes)
    }
}
