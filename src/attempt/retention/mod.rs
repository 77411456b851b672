//! Keeps a tree's undo records and its trash within their limits. `docs/retention.md` has the rules.

pub(super) mod classifier;
pub(super) mod collected;
pub(super) mod limits;
mod orphans;
mod pass;
mod trash;

use std::time::{Duration, SystemTime};

use self::collected::{Collected, GcReport};
use self::limits::Retention;
use self::pass::{Outcome, Pass, WARNED};
use super::past_commit::PastCommit;
use super::tree::Tree;
use crate::error::Result;

/// How long the end of an attempt spares only copies after announcing their removal, unless the age limit is shorter.
const NOTICE: Duration = Duration::from_secs(24 * 60 * 60);

/// What [`Tree::gc`] is to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GcOptions {
    /// The limits for this tree. By default they are those of [`crate::TreeOptions`].
    pub retention: Option<Retention>,
    /// Empty this tree's trash.
    pub trash: bool,
}

impl Tree {
    /// Applies `retention` to this tree, ends the runs that died, and removes their mounts. Kept attempts and
    /// unfinished commits are never touched. It returns once the space is free.
    ///
    /// The only copy of a user's file is removed only if an earlier call marked it as [`PastCommit::expiring`].
    pub fn collect_garbage(&self, retention: &Retention) -> Result<Collected> {
        let report = self.end_dead_runs_and(&Pass::thorough(Some(self), retention));
        self.store.finish_deleting().and(report.into_result()).map(|report| report.collected)
    }

    /// As [`Self::collect_garbage`], but names the only copies, and also looks after the state of trees that are gone.
    pub fn gc(&self, options: &GcOptions) -> Result<GcReport> {
        if options.trash {
            self.fill_trash();
        }
        let pass = Pass {
            empties_trash: options.trash,
            ..Pass::thorough(Some(self), options.retention.as_ref().unwrap_or(&self.retention))
        };
        let mut outcome = self.end_dead_runs_and(&pass);
        match orphans::collect(&self.store, &self.retention) {
            Ok(orphans) => outcome.report.orphans = orphans,
            Err(error) => outcome.fail(error),
        }
        self.store.finish_deleting().and(outcome.into_result())
    }

    /// Dead runs come first, or the next command would fill the trash again. A failure there may only be for lack of
    /// space.
    fn end_dead_runs_and(&self, pass: &Pass) -> Outcome {
        let dead_runs = self.recover_dead_runs().unwrap_or(0);
        let mut outcome = pass.run(&self.store);
        outcome.report.collected.layers += dead_runs;
        outcome
    }

    /// Applies the tree's own retention at the end of an attempt. Returns the warnings for its report.
    pub(super) fn prune(&self) -> Vec<String> {
        let ago = |time| SystemTime::now().checked_sub(time).unwrap_or(SystemTime::UNIX_EPOCH);
        // A race ends several attempts, and must not both announce and remove.
        let announced_before = ago(NOTICE).max(ago(self.retention.age).min(self.found_at));
        let outcome = Pass { announced_before, is_thorough: false, ..Pass::thorough(Some(self), &self.retention) }
            .run(&self.store);
        self.store.start_deleting();
        let GcReport { expiring, expired, .. } = &outcome.report;
        let mut warnings = Vec::from_iter(expired.iter().map(PastCommit::removal_notice));
        let named = expiring.len().min(WARNED.max(outcome.announced));
        warnings.extend(expiring[..named].iter().map(PastCommit::expiry_warning));
        warnings.extend(
            (named < expiring.len())
                .then(|| "`overlay-run log` names more only copies that are about to be removed".into()),
        );
        warnings.extend(outcome.failure.map(|error| error.to_string()));
        warnings
    }
}
