//! Ends a run that went to the trash just as it was logged. Its rollback put that off, since it takes long and few
//! discarded runs are ever read.

use super::stored_report::StoredReport;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::error::Result;
use crate::git::Baseline;
use crate::report::Outcome;
use crate::store::{AttemptLock, Summary, Trashed};

impl Tree {
    /// Call this before reading `entry`.
    pub(super) fn finish_trashed(&self, entry: &Trashed) -> Result<()> {
        if !entry.is_unfinished() && StoredReport::of_unfinished(&entry.path).is_none() {
            return Ok(());
        }
        let attempt_lock = self.store.lock_folder_patiently(&entry.path, entry.name.clone())?;
        attempt_lock.map_or(Ok(()), |mut attempt_lock| self.finish_locked(&mut attempt_lock))
    }

    /// It may be interrupted at any point and run again.
    pub(super) fn finish_locked(&self, attempt_lock: &mut AttemptLock) -> Result<()> {
        let (stored, contents) = (StoredReport::of_unfinished(attempt_lock.folder()), attempt_lock.contents());
        let (manifest, ended_at) = match attempt_lock.load_dead_run()? {
            Some((manifest, ended_at)) => (Some(manifest), Some(ended_at)),
            // Only the summary may be left to write.
            None => (stored.as_ref().map(|_| attempt_lock.load()).transpose()?.flatten(), None),
        };
        let Some(manifest) = manifest else { return Ok(()) };
        let (mut work, run) = Work::from_logged(manifest, contents, ended_at.unwrap_or_default())?;
        let mut report = work.report(attempt_lock.name().as_str(), self, Outcome::RolledBack);
        let baseline = run.map_or_else(|| Baseline::take(&self.layout), |run| run.baseline(&self.layout, attempt_lock));
        // Its changes are saved even if they cannot be described.
        if let Err(error) = work.describe_late(self, &baseline, contents, &mut report) {
            tracing::debug!("cannot describe the discarded run: {error}");
        }
        if ended_at.is_some() {
            work.as_manifest(|manifest| attempt_lock.save_unsynced(manifest))?;
        }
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
