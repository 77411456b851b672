//! A tree's past commits: listing and undoing them.

use std::time::SystemTime;

use serde::Serialize;

use super::commit::{TRIES, accept_replaced_roots, is_retryable_conflict, note_for_undo, unfinished};
use super::mtimes;
use super::tree::Tree;
use super::work::Work;
use crate::commit::{self, RecordInfo};
use crate::error::{Context, Error, Result};
use crate::git::{self, Baseline};
use crate::report::{GitSummary, Outcome, Report, timestamp};

/// A commit that can be undone.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PastCommit {
    /// Its number; a tree's commits are numbered in order.
    pub id: u64,
    /// The attempt that it landed, or whose commit it undid.
    pub attempt: String,
    /// When it landed.
    #[serde(serialize_with = "timestamp")]
    pub at: SystemTime,
    /// How many paths it changed.
    pub changes: u64,
    /// The space that its undo record takes.
    pub bytes: u64,
    /// The commit that it undid.
    pub undoes: Option<u64>,
    /// Whether a later commit undid it, and still stands.
    pub undone: bool,
}

/// How to undo.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UndoOptions {
    /// Overwrite what was edited since. That can in turn be undone.
    pub force: bool,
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
            accept_replaced_roots(&mut work.changes);
        }
        let mut report = work.report(&record.info.name, self, Outcome::Committed);
        work.list(self, &Baseline::take(&self.layout), &record.contents, &mut report)?;
        let roots: Vec<_> = work.changes.roots.iter().map(|changes| changes.root.clone()).collect();
        mtimes::accept_mtimes_of_later_undos(self, id, &mut work.changes);
        let (locked, recovery) = self.lock(&roots)?;
        report.warnings.extend(recovery.map(|recovery| recovery.to_string()));
        mtimes::before_undo(self, &mut work.changes, &record.contents);
        let notes: git::Preconditions = match serde_json::from_slice(&record.note) {
            Err(_) if record.note.is_empty() || options.force => git::Preconditions::default(),
            notes => notes.context(|| format!("the record of commit {id} cannot be read"))?,
        };
        let (git_files, mut tries) = (git::GitFiles { layout: &self.layout, contents: &record.contents }, 1);
        let receipt = loop {
            let mut changes = work.changes.clone();
            git_files.reconcile_undo(&mut changes, &notes, options.force)?;
            let summary = git_files.summary_if_forced(&changes);
            report.git = GitSummary { head: summary.head, refs: summary.refs, index: summary.index };
            let how = commit::Options {
                force: options.force,
                note: note_for_undo(git_files, &changes)?,
                ..Default::default()
            };
            match locked.undo(&record, &changes, how) {
                Err(error) if tries < TRIES && is_retryable_conflict(&error, &changes) => tries += 1,
                result => break result?,
            }
        };
        report.warnings.extend(receipt.unfinished.map(unfinished));
        Ok(report)
    }
}

impl From<RecordInfo> for PastCommit {
    fn from(RecordInfo { id, name, at, changes, bytes, undoes, undone }: RecordInfo) -> Self {
        Self { id, attempt: name, at: at.into(), changes, bytes, undoes, undone }
    }
}
