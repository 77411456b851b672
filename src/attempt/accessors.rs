//! The parts of an attempt's state that a job or a race reads and updates.

use std::collections::{BTreeMap, BTreeSet};

use super::Attempt;
use super::tree::Tree;
use super::work::Work;
use crate::change::{FileChange, RelPath};
use crate::error::{Context, Result};
use crate::process::Control;
use crate::report::{Candidate, StepRecord, Verdict, lost_untracked};

impl Attempt {
    pub(crate) fn tree(&self) -> &Tree {
        &self.tree
    }

    pub(crate) fn control(&self) -> &Control {
        &self.options.control
    }

    pub(crate) fn set_control(&mut self, control: Control) {
        self.options.control = control;
    }

    /// The steps of all its runs, in order.
    pub(crate) fn steps(&self) -> &[StepRecord] {
        &self.work.history.steps
    }

    pub(crate) fn steps_mut(&mut self) -> &mut Vec<StepRecord> {
        &mut self.work.history.steps
    }

    /// The try that the next step belongs to, counting from 1.
    pub(crate) fn try_number(&self) -> u32 {
        self.try_number
    }

    pub(crate) fn set_try_number(&mut self, number: u32) {
        self.try_number = number;
    }

    pub(crate) fn set_verdict(&mut self, verdict: Verdict) {
        (self.work.history.verdict, self.is_saved) = (verdict, false);
        self.work.history.judgement.is_current = true;
    }

    /// Call this before its changes may change, since the verdict does not cover the new ones.
    pub(super) fn supersede_verdict(&mut self) -> Result<()> {
        if self.work.history.judgement.covers(&self.work.history.verdict) {
            self.collect_changes()?;
            let Work { history, changes, .. } = &mut self.work;
            history.judgement.supersede(&mut history.verdict, changes);
        }
        Ok(())
    }

    /// Records the results of the race that it ran in, for the report.
    pub(crate) fn set_candidates(&mut self, candidates: Vec<Candidate>) {
        self.candidates = candidates;
    }

    /// Adds a warning to the final report.
    pub(crate) fn add_warning(&mut self, warning: String) {
        self.notes.push(warning);
    }

    /// Each changed file of the tree, including those inside renamed directories, as last collected from the layers.
    pub(crate) fn changed_files(&self) -> Result<BTreeMap<RelPath, FileChange<'_>>> {
        self.work.in_tree()?.files(&self.tree.dir()?).context(|| "cannot read a renamed directory")
    }

    /// The untracked files, outside ignored directories, that it overwrites or deletes.
    pub(crate) fn lost_untracked(&mut self) -> Result<BTreeSet<RelPath>> {
        self.collect_changes()?;
        let (changes, contents) = (self.work.in_tree()?, self.attempt_lock.contents());
        Ok(lost_untracked(&self.tree.layout, &self.baseline, changes, &self.tree.dir()?, contents))
    }
}
