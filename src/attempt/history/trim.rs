//! Takes the changes in ignored directories, such as build output, out of an attempt in the trash.

use std::collections::BTreeSet;
use std::path::Path;

use super::stored_report::StoredReport;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::change::RelPath;
use crate::commit::{outermost, top_of};
use crate::error::{Context, Result};
use crate::git::{self, Baseline};
use crate::report::{Action, Change, Outcome};
use crate::store::{AttemptLock, Summary};

impl Tree {
    /// Replaces the attempt's runs by one that lacks those changes and says so. That is one rename, and no file is
    /// deleted before it.
    pub(in crate::attempt) fn drop_ignored_dirs(&self, attempt_lock: &mut AttemptLock) -> Result<()> {
        self.finish_locked(attempt_lock)?;
        let stored = StoredReport::in_folder(attempt_lock.folder());
        let Some(mut work) = attempt_lock.load()?.map(Work::from_manifest).transpose()? else { return Ok(()) };
        let mut report = work.report(attempt_lock.name().as_str(), self, Outcome::RolledBack);
        work.list(self, &Baseline::take(&self.layout), attempt_lock.contents(), &mut report)?;
        let is_cheap = |change: &&Change| change.ignored_dir.is_some() && change.action != Action::Renamed;
        let (cheap, others): (Vec<_>, Vec<_>) = report.changes.iter().partition(is_cheap);
        let relative = |path: &Path| RelPath::new(path.as_os_str().as_encoded_bytes());
        let dirs = outermost(cheap.iter().filter_map(|change| relative(change.ignored_dir.as_ref()?)));
        if dirs.is_empty() {
            // An earlier call may have been killed before it deleted the files.
            return if work.history.lost.is_empty() { Ok(()) } else { attempt_lock.clean_up_now() };
        }
        let spared = BTreeSet::from_iter(others.iter().filter_map(|change| relative(&change.path)));
        let whole = work.in_tree()?;
        let (mut rest, _) = whole.split(|path| top_of(&dirs, path).is_none() || spared.contains(path));
        git::hook_index::carry_marks(whole, &mut rest);
        work.changes.roots[0] = rest;
        work.history.lost.extend(dirs.iter().map(ToString::to_string));
        attempt_lock.truncate_runs(1, Some(&work.into_manifest()?))?;
        attempt_lock.clean_up_now()?;
        let mut stored = stored.unwrap_or_else(|| StoredReport::brief(&report));
        stored.changes = others.len() as u64;
        Summary::write(attempt_lock.folder(), stored.encode()).context(|| "cannot write the attempt's summary")
    }
}
