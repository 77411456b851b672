//! The list of a tree's attempts that have ended: committed, kept and discarded.

use std::collections::HashMap;
use std::time::SystemTime;

use serde::{Serialize, Serializer};

use super::record_files;
use super::stored_report::StoredReport;
use super::view::AttemptView;
use crate::attempt::PastCommit;
use crate::attempt::kept::KeptAttempt;
use crate::attempt::tree::Tree;
use crate::error::Result;
use crate::report::{AttemptState, Outcome, Reason, timestamp};
use crate::store::Trashed;

/// An attempt that has ended, as listed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PastAttempt {
    /// Its name.
    pub attempt: String,
    /// What [`Tree::show`] takes to find this very one: `@N` for a commit, `NAME~N` in the trash, else the name.
    pub reference: String,
    /// Where it is now.
    pub state: AttemptState,
    /// When it ended.
    pub at: SystemTime,
    /// How it ended.
    pub outcome: Outcome,
    /// Why.
    pub reason: Reason,
    /// The program and arguments of its last builder. It is empty for an undo, and where that was not recorded.
    pub command: Vec<String>,
    /// How many paths it changed.
    pub changes: u64,
    /// The space that it takes.
    pub bytes: u64,
    /// Its undo record, if changes landed.
    pub commit: Option<PastCommit>,
}

impl Tree {
    /// The attempts that ended at or after `since`, newest first. Those that `no_trash` or retention removed are not
    /// among them.
    pub fn history(&self, since: Option<SystemTime>) -> Result<Vec<PastAttempt>> {
        let is_recent = |at: SystemTime| since.is_none_or(|since| at >= since);
        let commits = self.log()?.into_iter().filter(|commit| is_recent(commit.at));
        let mut all = Vec::from_iter(commits.map(|commit| self.past_commit(commit)));
        self.fill_trash();
        let kept = self.kept()?.into_iter().filter(|kept| kept.state != AttemptState::Live);
        all.extend(kept.filter(|kept| is_recent(kept.kept_at)).map(|kept| self.past_kept(kept)));
        let mut seen = HashMap::new();
        for entry in self.store.trash()?.into_iter().filter(|entry| is_recent(entry.at.into())) {
            let number = *seen.entry(entry.name.clone()).and_modify(|number| *number += 1).or_insert(1);
            all.push(self.past_trashed(&entry, number));
        }
        all.sort_by_key(|past| std::cmp::Reverse(past.at));
        Ok(all)
    }

    /// The latest attempt that [`Self::restore`] can bring back.
    pub fn last_discarded(&self) -> Result<Option<PastAttempt>> {
        let trash = self.store.trash()?;
        let Some((index, entry)) = trash.iter().enumerate().find(|(_, entry)| entry.has_changes) else {
            return Ok(None);
        };
        let number = trash[..=index].iter().filter(|other| other.name == entry.name).count();
        Ok(Some(self.past_trashed(entry, number)))
    }

    fn past_commit(&self, commit: PastCommit) -> PastAttempt {
        let stored = record_files::report(&self.store, commit.id).unwrap_or_default();
        PastAttempt {
            attempt: commit.attempt.clone(),
            reference: format!("@{}", commit.id),
            state: AttemptState::Committed,
            at: commit.at,
            outcome: Outcome::Committed,
            reason: stored.verdict.reason,
            command: stored.command,
            changes: commit.changes,
            bytes: commit.bytes,
            commit: Some(commit),
        }
    }

    fn past_kept(&self, kept: KeptAttempt) -> PastAttempt {
        let stored = StoredReport::in_folder(&self.store.attempts_dir().join(&kept.name));
        let stored = stored.unwrap_or_else(|| summarise(self.show_kept(&kept.name)));
        PastAttempt {
            reference: kept.name.clone(),
            attempt: kept.name,
            state: kept.state,
            at: kept.kept_at,
            outcome: stored.outcome.filter(|&outcome| outcome == Outcome::Conflict).unwrap_or(Outcome::Kept),
            reason: stored.verdict.reason,
            command: stored.command,
            changes: stored.changes,
            bytes: kept.bytes,
            commit: None,
        }
    }

    fn past_trashed(&self, entry: &Trashed, number: usize) -> PastAttempt {
        let stored = entry.has_changes.then(|| StoredReport::in_folder(&entry.path)).flatten();
        let stored = stored.filter(|stored| !stored.omits_changes);
        let stored = stored.unwrap_or_else(|| summarise(AttemptView::of_trashed(self, entry)));
        let is_committed = !entry.has_changes && stored.outcome == Some(Outcome::Committed);
        PastAttempt {
            attempt: entry.name.to_string(),
            reference: format!("{}~{number}", entry.name),
            state: if is_committed { AttemptState::Committed } else { AttemptState::Discarded },
            at: entry.at.into(),
            outcome: if is_committed { Outcome::Committed } else { Outcome::RolledBack },
            reason: stored.verdict.reason,
            command: stored.command,
            changes: stored.changes,
            bytes: entry.bytes,
            commit: None,
        }
    }
}

/// Reads an attempt that has no summary. One that cannot be read is still listed.
fn summarise(view: Result<AttemptView>) -> StoredReport {
    let mut failed = StoredReport::default();
    failed.verdict.reason = Reason::Error;
    view.and_then(|mut view| view.report()).map_or(failed, |report| StoredReport::brief(&report))
}

/// It has the fields of [`PastCommit`], with a null `id` if nothing landed.
impl Serialize for PastAttempt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct NoCommit<'a> {
            id: Option<u64>,
            attempt: &'a str,
            #[serde(serialize_with = "timestamp")]
            at: SystemTime,
            changes: u64,
            bytes: u64,
            undoes: Option<u64>,
            undone: bool,
            undoes_part: bool,
            partly_undone: bool,
            lost: [(); 0],
            only_copies: [(); 0],
            expiring: bool,
        }
        #[derive(Serialize)]
        struct Entry<'a> {
            #[serde(flatten)]
            commit: Option<&'a PastCommit>,
            #[serde(flatten)]
            no_commit: Option<NoCommit<'a>>,
            #[serde(rename = "ref")]
            reference: &'a str,
            state: AttemptState,
            outcome: Outcome,
            reason: Reason,
            command: &'a [String],
        }
        let Self { ref attempt, ref reference, state, at, outcome, reason, ref command, changes, bytes, ref commit } =
            *self;
        let no_commit = NoCommit {
            id: None,
            attempt,
            at,
            changes,
            bytes,
            undoes: None,
            undone: false,
            undoes_part: false,
            partly_undone: false,
            lost: [],
            only_copies: [],
            expiring: false,
        };
        let no_commit = commit.is_none().then_some(no_commit);
        Entry { commit: commit.as_ref(), no_commit, reference, state, outcome, reason, command }.serialize(serializer)
    }
}
