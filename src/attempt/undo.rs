//! A tree's past commits: listing and undoing them.

use std::path::PathBuf;

use super::commit::{TRIES, is_retryable_conflict, unfinished};
use super::mtimes;
use super::past_commit::PastCommit;
use super::retention::classifier::note_for_undo;
use super::tree::Tree;
use super::undo_selection::{Selection, expand_globs, select};
use super::work::Work;
use crate::commit;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{self, Baseline};
use crate::report::{GitSummary, Outcome, Report};

/// How to undo.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UndoOptions {
    /// Overwrite what was edited since. That can in turn be undone.
    pub force: bool,
    /// Reverse only the changes at or beneath these paths, and those that they depend on. The rest can be undone later.
    /// Each path is absolute, or relative to the directory from which the tree was found.
    pub paths: Vec<PathBuf>,
    /// Change nothing, and report what the undo would do. The outcome is then [`Outcome::Conflict`] if it would meet a
    /// conflict, and otherwise [`Outcome::RolledBack`].
    pub dry_run: bool,
}

impl Tree {
    /// The commits that can be undone, newest first.
    pub fn log(&self) -> Result<Vec<PastCommit>> {
        self.recover()?;
        Ok(commit::log(&self.store)?.into_iter().map(PastCommit::from).collect())
    }

    /// Reverses the commit numbered `id` by making a new commit. The report lists what that changed. A git commit made
    /// since is a conflict.
    pub fn undo(&self, id: u64, options: &UndoOptions) -> Result<Report> {
        self.recover()?;
        let mut record = commit::record(&self.store, id)?;
        if record.info.undone && !options.force {
            return Err(Error::failed(format!("commit {id} has been undone already"))
                .with_hint("to have it back, undo the commit that undid it; `overlay-run log` shows which"));
        }
        let mut work = Work::default().with_changes(std::mem::take(&mut record.changes));
        git::hook_index::leave_out_ended_hooks(&mut work.changes);
        if options.force {
            work.changes.accept_replaced_roots();
        }
        let mut notes: git::Preconditions = match serde_json::from_slice(&record.note) {
            Err(_) if record.note.is_empty() || options.force => git::Preconditions::default(),
            notes => notes.context(|| format!("the record of commit {id} cannot be read"))?,
        };
        let wanted = expand_globs(self, &work.changes, &options.paths)?;
        let Selection { part, warning } =
            select(self, &record.info, (&mut work.changes, &mut notes), wanted, options.force)?;
        super::covered::follow_unchanged_roots(&mut work.changes);
        let outcome = if options.dry_run { Outcome::RolledBack } else { Outcome::Committed };
        let mut report = work.report(&record.info.name, self, outcome);
        report.warnings.extend(warning);
        work.list(self, &Baseline::take(&self.layout), &record.contents, &mut report)?;
        let roots: Vec<_> = work.changes.roots.iter().map(|changes| changes.root.clone()).collect();
        mtimes::accept_mtimes_of_later_undos(self, id, &mut work.changes);
        let (locked, recovery) = self.lock(&roots)?;
        report.warnings.extend(recovery.map(|recovery| recovery.to_string()));
        mtimes::before_undo(self, &mut work.changes, &record.contents);
        let (git_files, mut tries) = (git::GitFiles { layout: &self.layout, contents: &record.contents }, 1);
        let receipt = loop {
            let mut changes = work.changes.clone();
            let reconciled = git_files.reconcile_undo(&mut changes, &notes, options.force);
            let summary = git_files.summary_if_forced(&changes);
            report.git = GitSummary { head: summary.head, refs: summary.refs, index: summary.index };
            if options.dry_run {
                match reconciled.and_then(|()| commit::check_undo(&self.store, &record, &changes, options.force)) {
                    Err(error) if error.kind() == ErrorKind::Conflict => report.fail(outcome, &error),
                    checked => checked?,
                }
                return Ok(report);
            }
            reconciled?;
            let annotate =
                || Ok(commit::Annotations { note: note_for_undo(git_files, &changes, &report)?, ..Default::default() });
            let (force, part) = (options.force, part.as_ref());
            let how = commit::Options { force, annotate: Some(&annotate), part, ..Default::default() };
            match locked.undo(&record, &changes, how) {
                Err(error) if tries < TRIES && is_retryable_conflict(&error, &changes) => tries += 1,
                result => break result?,
            }
        };
        report.warnings.extend(receipt.unfinished.map(unfinished));
        Ok(report)
    }
}
