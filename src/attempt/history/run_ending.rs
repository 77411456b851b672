//! Enters a run that was rolled back, or that changed nothing, in the history.

use super::stored_report::StoredReport;
use crate::attempt::work::Work;
use crate::error::{Context, Result};
use crate::report::{Reason, Report};
use crate::store::{AttemptLock, HomeLog};

/// Puts the unfinished run in the trash, and says so in `report`. Of a run that changed nothing, only the report goes
/// there. `work` must have been described, which records what its changes depend on.
pub fn trash_run(attempt_lock: &AttemptLock, work: &mut Work, report: &mut Report) -> Result<()> {
    let kept = attempt_lock.load()?.map(Work::from_manifest).transpose()?;
    report.still_kept = kept.is_some();
    // A kept home is worth restoring by itself, since it may hold an agent's conversation.
    let has_nothing = work.changes.is_empty() && !HomeLog::is_in(attempt_lock.folder());
    if kept.as_ref().map_or(has_nothing, |kept| kept.changes == work.changes) {
        let steps = report.steps.iter().skip(kept.map_or(0, |kept| kept.history.steps.len())).cloned().collect();
        return note(attempt_lock, &Report { steps, changes: Vec::new(), ..report.clone() });
    }
    work.as_manifest(|manifest| attempt_lock.trash_run(manifest, StoredReport::brief(report).encode()))?;
    report.in_trash = true;
    Ok(())
}

/// As [`trash_run`], for a run whose process died. Releasing the lock does not drop such a run, so this always ends it.
pub fn trash_dead_run(attempt_lock: &AttemptLock, work: &mut Work, report: &mut Report) -> Result<()> {
    trash_run(attempt_lock, work, report)?;
    match (report.in_trash, report.still_kept) {
        (true, _) => Ok(()),
        (false, true) => work.as_manifest(|manifest| attempt_lock.save_unsynced(manifest)),
        (false, false) => {
            let deleted = attempt_lock.store().delete_later(attempt_lock.folder());
            deleted.map(drop).context(|| format!("cannot remove the attempt {}", attempt_lock.name()))
        }
    }
}

/// Records how a run that changed nothing ended, unless the attempt was never used.
pub fn note(attempt_lock: &AttemptLock, report: &Report) -> Result<()> {
    let is_wrong_usage = report.verdict.reason == Reason::Error && report.verdict.exit_code == 2;
    if report.steps.is_empty() && (report.verdict.passed() || is_wrong_usage) {
        return Ok(());
    }
    let noted = attempt_lock.store().note_in_trash(attempt_lock.name(), &StoredReport::full(report).encode());
    noted.context(|| "cannot enter the attempt in the history")
}
