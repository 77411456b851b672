//! Finds an attempt in whatever state it is, and reads it.

use std::path::PathBuf;
use std::time::SystemTime;

use super::committed::Committed;
use super::reference::Reference;
use super::stored_report::StoredReport;
use crate::attempt::PastCommit;
use crate::attempt::kept::KeptView;
use crate::attempt::tree::Tree;
use crate::error::{Error, Result};
use crate::report::{AttemptState, FileDiff, Outcome, Report};
use crate::store::{Name, Trashed, format};

/// A read-only view of an attempt in any state.
pub struct AttemptView {
    tree: Tree,
    reference: String,
    state: AttemptState,
    at: SystemTime,
    source: Source,
}

enum Source {
    /// An attempt's folder, and what it says of the last ending.
    Folder(Box<KeptView>, Option<Box<StoredReport>>),
    Record(Box<Committed>, PastCommit),
    /// An attempt without changes.
    Report(Box<Report>),
}

impl Tree {
    /// Reads the attempt that `reference` names:
    ///
    /// - `NAME` is the running, live or kept attempt of that name, or else the one that was last committed or discarded.
    /// - `NAME~N` is the Nth latest of that name in the trash.
    /// - `@N` is that commit.
    pub fn show(&self, reference: &str) -> Result<AttemptView> {
        let parsed = Reference::parse(reference)?;
        self.recover()?;
        let missing = || {
            Error::failed(format!("this tree has no kept attempt named {reference}, and its history has none"))
                .with_hint("`overlay-run log --all` shows the attempts that have ended")
        };
        let found = match parsed {
            Reference::Commit(id) => {
                self.log()?.into_iter().find(|commit| commit.id == id).map(|it| self.show_commit(it))
            }
            Reference::Trashed(name, newer) => {
                self.trashed(&name)?.get(newer).map(|it| AttemptView::of_trashed(self, it))
            }
            Reference::Name(name) => self.show_open(&name).transpose().or_else(|| self.show_ended(&name).transpose()),
        };
        let view = found.ok_or_else(missing)??;
        Ok(AttemptView { reference: reference.into(), ..view })
    }

    /// The trash's entries named `name`, newest first.
    pub(super) fn trashed(&self, name: &Name) -> Result<Vec<Trashed>> {
        self.fill_trash();
        Ok(self.store.trash()?.into_iter().filter(|entry| entry.name == *name).collect())
    }

    /// As [`Self::view`].
    pub(super) fn show_kept(&self, name: &str) -> Result<AttemptView> {
        let (source, at) = (Source::Folder(Box::new(self.view(name)?), None), SystemTime::now());
        Ok(AttemptView { tree: self.clone(), reference: name.into(), state: AttemptState::Kept, at, source })
    }

    fn show_open(&self, name: &Name) -> Result<Option<AttemptView>> {
        let Some(listed) = self.attempts()?.into_iter().find(|listed| listed.name == name.as_str()) else {
            return Ok(None);
        };
        let folder = self.store.attempts_dir().join(name.as_str());
        let stored = StoredReport::in_folder(&folder).map(Box::new);
        let view = match listed.in_use {
            true => KeptView::of_open(self, name, false)?,
            false => KeptView::new(self, name.clone(), self.store.peek(name)?, false)?,
        };
        let source = Source::Folder(Box::new(view), stored.filter(|_| !listed.in_use));
        Ok(Some(AttemptView {
            tree: self.clone(),
            reference: listed.name,
            state: listed.state,
            at: listed.kept_at,
            source,
        }))
    }

    fn show_ended(&self, name: &Name) -> Result<Option<AttemptView>> {
        let commit = self.log()?.into_iter().find(|commit| commit.attempt == name.as_str() && commit.undoes.is_none());
        let is_later = |entry: &Trashed| commit.as_ref().is_none_or(|commit| commit.at < entry.at.into());
        match self.trashed(name)?.into_iter().next().filter(is_later) {
            Some(entry) => AttemptView::of_trashed(self, &entry).map(Some),
            None => commit.map(|commit| self.show_commit(commit)).transpose(),
        }
    }

    fn show_commit(&self, commit: PastCommit) -> Result<AttemptView> {
        let (reference, at) = (format!("@{}", commit.id), commit.at);
        let source = Source::Record(Box::new(Committed::open(self, commit.id)?), commit);
        Ok(AttemptView { tree: self.clone(), reference, state: AttemptState::Committed, at, source })
    }
}

impl AttemptView {
    pub(super) fn of_trashed(tree: &Tree, entry: &Trashed) -> Result<Self> {
        let (source, is_committed) = if entry.has_changes {
            // On a full disk it stays unfinished, and is read as it was logged.
            if let Err(error) = tree.finish_trashed(entry) {
                tracing::debug!("{error}");
            }
            let stored = StoredReport::in_folder(&entry.path).or_else(|| StoredReport::of_unfinished(&entry.path));
            let view = KeptView::new(tree, entry.name.clone(), tree.store.peek_trashed(entry)?, false)?;
            (Source::Folder(Box::new(view), stored.map(Box::new)), false)
        } else {
            let stored = entry.note()?.and_then(|note| StoredReport::decode(&note));
            let stored = stored.ok_or_else(|| format::damaged(&entry.path, "it holds no report"))?;
            let outcome = stored.outcome.unwrap_or(Outcome::RolledBack);
            let report = stored.into_report(entry.name.as_str(), tree.path(), outcome);
            (Source::Report(Box::new(report)), outcome == Outcome::Committed)
        };
        let state = if is_committed { AttemptState::Committed } else { AttemptState::Discarded };
        Ok(Self { tree: tree.clone(), reference: entry.name.to_string(), state, at: entry.at.into(), source })
    }

    /// What it was found by.
    pub fn reference(&self) -> &str {
        &self.reference
    }

    /// Where it is now.
    pub fn state(&self) -> AttemptState {
        self.state
    }

    /// When it ended or, if it is running, when it was last written.
    pub fn at(&self) -> SystemTime {
        self.at
    }

    /// Its undo record, if changes landed.
    pub fn commit(&self) -> Option<&PastCommit> {
        if let Source::Record(_, commit) = &self.source { Some(commit) } else { None }
    }

    /// Its steps and its changes. For a running attempt, it is the report that keeping it now would give.
    pub fn report(&mut self) -> Result<Report> {
        let mut report = match &mut self.source {
            Source::Folder(view, stored) => {
                let is_discarded = self.state == AttemptState::Discarded;
                let mut report = if is_discarded { view.report_without_conflicts() } else { view.report() }?;
                report.checkpoints = view.checkpoints().into();
                stored.iter().for_each(|stored| StoredReport::clone(stored).add_to(&mut report));
                if is_discarded {
                    let still_kept = self.tree.kept()?.iter().any(|kept| kept.name == report.attempt);
                    (report.outcome, report.in_trash, report.still_kept) = (Outcome::RolledBack, true, still_kept);
                }
                report
            }
            Source::Record(committed, _) => committed.report(&self.tree)?,
            Source::Report(report) => Report::clone(report),
        };
        (report.state, report.at) = (Some(self.state), Some(self.at));
        Ok(report)
    }

    /// As [`KeptView::diff`]. If the bytes of some of a commit's files are no longer stored, the others come first,
    /// and then an error that names them.
    pub fn diff(&mut self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        let files: Box<dyn Iterator<Item = Result<FileDiff>>> = match &mut self.source {
            Source::Folder(view, _) => {
                view.prepare_to_diff()?;
                Box::new(view.diff(paths)?)
            }
            Source::Record(committed, _) => Box::new(committed.diff(&self.tree, paths)?),
            Source::Report(_) => Box::new(std::iter::empty()),
        };
        Ok(files)
    }
}
