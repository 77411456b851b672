//! Applies the limits once to one folder of the state directory.

use std::time::SystemTime;

use super::classifier::GitClassifier;
use super::collected::{Collected, GcReport};
use super::limits::Retention;
use super::trash;
use crate::attempt::past_commit::PastCommit;
use crate::attempt::tree::Tree;
use crate::commit::{self, Policy};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::sys::stat::Time;

/// See [`Policy`] for the fields that it shares.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub retention: &'a Retention,
    pub announced_before: SystemTime,
    pub is_thorough: bool,
    /// `None` if the tree is not at its path.
    pub tree: Option<&'a Tree>,
    pub empties_trash: bool,
}

/// What a pass did. One failure does not keep it from doing the rest.
#[derive(Default)]
pub struct Outcome {
    /// Its expiring commits are in the order of their announcement, the latest first.
    pub report: GcReport,
    /// How many of those this pass announced.
    pub announced: usize,
    pub failure: Option<Error>,
}

impl<'a> Pass<'a> {
    /// A pass that the user asked for.
    pub fn thorough(tree: Option<&'a Tree>, retention: &'a Retention) -> Self {
        let announced_before = SystemTime::now();
        Self { retention, announced_before, is_thorough: true, tree, empties_trash: false }
    }

    pub fn run(&self, store: &Store) -> Outcome {
        let mut outcome = Outcome::default();
        let unmounted = crate::process::sweep_mount_dirs(&store.mounts_dir());
        let swept = store.sweep().map(|layers| outcome.report.collected.layers = layers);
        let pruned = self.prune_records(store, &mut outcome);
        let collected = &mut outcome.report.collected;
        let emptied = match self.empties_trash {
            true => trash::empty(store, collected),
            false => trash::prune(store, self.tree, self.retention, collected),
        };
        [swept, pruned, emptied, unmounted].into_iter().filter_map(Result::err).for_each(|error| outcome.fail(error));
        outcome
    }

    fn prune_records(&self, store: &Store, outcome: &mut Outcome) -> Result<()> {
        let Self { retention: &Retention { count, age, size, .. }, announced_before, is_thorough, tree, .. } = *self;
        let (classifier, started) = (&GitClassifier(store), Time::now());
        let mut pruned = commit::prune(
            store,
            &Policy { count, age, size, announced_before, is_thorough, tree_is_gone: tree.is_none(), classifier },
        )?;
        let commit::Pruned { records, bytes, trimmed, trimmed_bytes, .. } = pruned;
        outcome.report.collected = Collected { records, bytes, trimmed, trimmed_bytes, ..outcome.report.collected };
        outcome.report.expired = pruned.expired.into_iter().map(PastCommit::from).collect();
        pruned.expiring.sort_by_key(|&(id, announced)| std::cmp::Reverse((announced, id)));
        outcome.announced = pruned.expiring.iter().filter(|(_, announced)| *announced >= started).count();
        // One more than a report names, to show that there are more.
        let read = if is_thorough { usize::MAX } else { outcome.announced.max(WARNED) + 1 };
        let infos =
            pruned.expiring.iter().take(read).filter_map(|&(id, _)| commit::RecordInfo::read(store, id).ok()?);
        outcome.report.expiring = infos.map(PastCommit::from).collect();
        pruned.failure.map_or(Ok(()), Err)
    }
}

/// For how many undo records the report of an attempt repeats the announcement.
pub const WARNED: usize = 5;

impl Outcome {
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn into_result(self) -> Result<GcReport> {
        self.failure.map_or(Ok(self.report), Err)
    }
}
