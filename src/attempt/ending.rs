//! The ways to end an attempt: commit it, keep it or roll it back.

use super::Attempt;
use super::commit::CommitOptions;
use crate::error::Result;
use crate::report::{Outcome, Report};

/// What to do with an attempt once there is a verdict on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Ending {
    /// Land its changes.
    Commit(CommitOptions),
    /// Store it.
    Keep,
    /// Discard what this run did.
    RollBack,
}

impl Attempt {
    /// Lands its changes in the tree, whole or not at all. If they cannot land, the attempt is kept.
    pub fn commit(mut self) -> Result<Report> {
        let mut report = self.report_of_steps(Outcome::Committed);
        self.land(&CommitOptions::default(), &mut report)?;
        Ok(self.close(report))
    }

    /// Stores it under its name, to be continued, committed or discarded later.
    pub fn keep(mut self) -> Result<Report> {
        let mut report = self.report_of_steps(Outcome::Kept);
        self.describe_and_save(&mut report)?;
        Ok(self.close(report))
    }

    /// Discards what it did since it was begun or opened. What was kept before that stays kept.
    pub fn roll_back(self) -> Result<()> {
        drop(self.mounted);
        self.attempt_lock.release()
    }

    /// Ends the attempt as `ending` says. Whatever goes wrong is in the report.
    pub fn end(mut self, ending: Ending) -> Report {
        let mut report = self.report_of_steps(match ending {
            Ending::Commit(_) => Outcome::Committed,
            Ending::Keep => Outcome::Kept,
            Ending::RollBack => Outcome::RolledBack,
        });
        let ended = match &ending {
            Ending::Commit(options) => self.land(options, &mut report),
            Ending::Keep => self.describe_and_save(&mut report),
            // Any error here is already in the verdict.
            Ending::RollBack => self.describe(&mut report).or(Ok(())),
        };
        if let Err(error) = ended {
            report.fail(if self.is_saved { Outcome::Kept } else { Outcome::RolledBack }, &error);
        }
        self.close(report)
    }

    /// Releases the mount and the attempt's lock, and prunes the tree's stored state.
    fn close(mut self, mut report: Report) -> Report {
        report.warnings.append(&mut self.notes);
        let tree = self.tree.clone();
        drop(self);
        report.warnings.extend(tree.prune());
        report
    }
}
