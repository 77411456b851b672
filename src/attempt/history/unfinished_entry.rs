//! Ends a run that went to the trash just as it was logged. Its rollback put that off, since it takes long and few
//! discarded runs are ever read.

use super::stored_report::StoredReport;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::error::Result;
use crate::report::Outcome;
use crate::store::{AttemptLock, Summary, Trashed};

impl Tree {
    /// Call this before reading `entry`.
    pub(super) fn finish_trashed(&self, entry: &Trashed) -> Result<()> {
        if !entry.is_unfinished() {
            return Ok(());
        }
        let attempt_lock = self.store.lock_folder_patiently(&entry.path, entry.name.clone())?;
        attempt_lock.map_or(Ok(()), |mut attempt_lock| self.finish_locked(&mut attempt_lock))
    }

    /// It may be interrupted at any point and run again.
    pub(super) fn finish_locked(&self, attempt_lock: &mut AttemptLock) -> Result<()> {
        let stored = StoredReport::in_folder(attempt_lock.folder());
        let Some((manifest, ended_at)) = attempt_lock.load_dead_run()? else { return Ok(()) };
        let (mut work, run) = Work::from_logged(manifest, attempt_lock.contents(), ended_at)?;
        let mut report = work.report(attempt_lock.name().as_str(), self, Outcome::RolledBack);
        // Its changes are saved even if they cannot be described.
        if let Some(baseline) = run.map(|run| run.baseline(&self.layout, attempt_lock))
            && let Err(error) = work.describe(self, &baseline, attempt_lock.contents(), &mut report)
        {
            tracing::debug!("cannot describe the discarded run: {error}");
        }
        work.as_manifest(|manifest| attempt_lock.save_unsynced(manifest))?;
        let mut stored = stored.unwrap_or_else(|| StoredReport::brief(&report));
        (stored.changes, stored.omits_changes) = (report.changes.len() as u64, false);
        if let Err(error) = attempt_lock.clean_up_now() {
            tracing::debug!("{error}");
        }
        if let Err(error) = Summary::write(attempt_lock.folder(), stored.encode()) {
            tracing::debug!("the trash's entry has no summary: {error}");
        }
        Ok(())
    }
}
