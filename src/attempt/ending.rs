//! The ways to end an attempt: commit it, keep it or roll it back.

use super::history::stored_report::StoredReport;
use super::history::{record_files, run_ending};
use super::interruption::INDEX_COPY;
use super::review::CommitOptions;
use super::{Attempt, covered};
use crate::error::{Context, Result};
use crate::mount::Mounted;
use crate::report::{Outcome, Report};
use crate::store::Summary;
use crate::sys::threads::{detach, is_many};

/// What to do with an attempt once there is a verdict on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Ending {
    /// Land its changes.
    Commit(CommitOptions),
    /// Store it.
    Keep,
    /// Move what this run did to the trash.
    RollBack,
    /// As `RollBack`, but if more than about this many paths changed, the report may
    /// [omit them](Report::omits_changes). It then returns as quickly as for one, and unmounts in the background.
    Discard(usize),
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

    /// Discards what it did since it was begun or opened. What was kept before that stays kept. Unless
    /// [`no_trash`](super::AttemptOptions::no_trash) is set, [`Tree::restore`](super::Tree::restore) brings it back.
    pub fn roll_back(mut self) -> Result<()> {
        let trashed = self.trash_without_report();
        self.mounted = None;
        self.attempt_lock.clean_up_now().and(trashed)
    }

    /// Ends the attempt as `ending` says. Whatever goes wrong is in the report.
    pub fn end(mut self, ending: Ending) -> Report {
        let mut report = self.report_of_steps(match ending {
            Ending::Commit(_) => Outcome::Committed,
            Ending::Keep => Outcome::Kept,
            Ending::RollBack | Ending::Discard(_) => Outcome::RolledBack,
        });
        let ended = match &ending {
            Ending::Commit(options) => self.land(options, &mut report),
            Ending::Keep => self.describe_and_save(&mut report),
            &Ending::Discard(most) if self.can_trash_as_logged(most) => {
                report.omits_changes = true;
                Ok(())
            }
            // Any error here is already in the verdict.
            Ending::RollBack | Ending::Discard(_) => self.describe(&mut report).or(Ok(())),
        };
        if let Err(error) = ended {
            report.fail(if self.is_saved { Outcome::Kept } else { Outcome::RolledBack }, &error);
        }
        self.close(report)
    }

    /// Rolls it back, and leaves nothing in the trash or the history.
    pub(crate) fn delete(mut self) {
        self.options.no_trash = true;
    }

    /// Enters it in the history, releases the mount and the attempt's lock, and prunes the tree's stored state.
    fn close(mut self, mut report: Report) -> Report {
        report.warnings.append(&mut self.notes);
        // Our own git commands, and their hooks, connect after the steps have ended.
        self.traffic.drain_into(&mut report.network);
        let had_changes = report.omits_changes || !report.changes.is_empty();
        if report.outcome == Outcome::RolledBack && had_changes && self.options.sandbox.is_none() {
            report.warnings.extend(covered::warn_of_outside_build(&self.tree.layout.roots, &self.tree.start));
        }
        report.still_kept |= report.outcome == Outcome::RolledBack && self.is_continued;
        let uses_trash = self.take_use_of_trash();
        let recorded = match (report.outcome, report.commit) {
            (Outcome::RolledBack, _) if report.omits_changes => self.trash_as_logged(&mut report),
            (Outcome::RolledBack, _) if uses_trash && !self.is_saved => self.trash(&mut report),
            (Outcome::Committed, None) if uses_trash => run_ending::note(&self.attempt_lock, &report),
            (Outcome::Committed, Some(id)) if !report.verdict.passed() => {
                record_files::amend(&self.tree.store, id, &report)
            }
            (Outcome::Kept | Outcome::Conflict, _) if !self.is_part => {
                self.summarise(&report);
                Ok(())
            }
            _ => Ok(()),
        };
        let (tree, _unmounting) = (self.tree.clone(), self.unmounting.take());
        // Freeing many changes takes long, and a process that is about to exit need not wait for it.
        if is_many(report.changes.len()) {
            let work = std::mem::take(&mut self.work);
            detach("free", move || drop(work));
        }
        drop(self);
        // Work that did not reach the trash is lost, so that is told as urgently as what retention removes.
        let is_lost = report.outcome == Outcome::RolledBack;
        let warnings = if is_lost { &mut report.retention_warnings } else { &mut report.warnings };
        warnings.extend(recorded.err().map(|error| error.to_string()));
        report.retention_warnings.extend(tree.prune());
        report.warnings.extend_from_slice(&report.retention_warnings);
        report
    }

    /// Whether it may go to the trash. That is true only once, so that dropping it afterwards does nothing more.
    fn take_use_of_trash(&mut self) -> bool {
        !std::mem::replace(&mut self.options.no_trash, true)
    }

    fn trash_without_report(&mut self) -> Result<()> {
        if !self.take_use_of_trash() || self.is_saved {
            return Ok(());
        }
        let mut report = self.report_of_steps(Outcome::RolledBack);
        // The changes go to the trash even if they cannot be described, as when the tree has moved.
        let _ = self.describe(&mut report);
        let trashed = self.trash(&mut report);
        self.tree.prune().into_iter().for_each(|warning| tracing::warn!("{warning}"));
        trashed
    }

    /// Moves this run to the trash. Its changes must have been described, which records what they depend on.
    fn trash(&mut self, report: &mut Report) -> Result<()> {
        // A run that could not be kept is left for the next command to recover.
        if self.attempt_lock.has_abandoned_run() {
            return Ok(());
        }
        let collected = self.collect_changes();
        self.mounted = None;
        let trashed = collected.and_then(|()| run_ending::trash_run(&self.attempt_lock, &mut self.work, report));
        trashed.map_err(|error| error.because("this run cannot be restored"))
    }

    /// Whether more than `most` paths changed, and the log alone is enough to restore the run. It completes the log.
    fn can_trash_as_logged(&mut self, most: usize) -> bool {
        let is_large = self.mounted.as_ref().is_some_and(|mounted| mounted.paths_touched() > most);
        // A continued attempt must first share its kept runs with the trash, file by file.
        let is_alone = !(self.is_continued || self.is_saved || self.options.no_trash);
        is_large && is_alone && self.attempt_lock.has_only_own_run() && self.check().is_ok() && self.log_end_of_run()
    }

    fn trash_as_logged(&mut self, report: &mut Report) -> Result<()> {
        let room = self.mounted.as_ref().map_or(0, Mounted::estimated_room);
        self.mounted.take().into_iter().for_each(Mounted::end_in_background);
        let trashed = self.attempt_lock.trash_unfinished_run(room, INDEX_COPY, StoredReport::brief(report).encode());
        report.in_trash = trashed.is_ok();
        trashed.map_err(|error| error.because("this run cannot be restored"))
    }

    /// Stores the summary of a kept attempt. Without one it is only slower to list and to roll back.
    fn summarise(&mut self, report: &Report) {
        self.mounted = None;
        let written = self.attempt_lock.clean_up_now().and_then(|()| {
            let written = Summary::write(self.attempt_lock.folder(), StoredReport::brief(report).encode());
            written.context(|| "cannot write the attempt's summary")
        });
        if let Err(error) = written {
            tracing::debug!("{error}");
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        // After a panic the run counts as interrupted, and the next command recovers it from its log.
        if !std::thread::panicking()
            && let Err(error) = self.trash_without_report()
        {
            tracing::warn!("{error}");
        }
    }
}
