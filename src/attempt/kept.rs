//! Finding, reading, opening and discarding the attempts that a tree keeps.

use std::time::SystemTime;

use serde::Serialize;

use super::options::AttemptOptions;
use super::tree::Tree;
use super::work::Work;
use super::{Attempt, damage, mtimes};
use crate::error::Result;
use crate::git::Baseline;
use crate::report::{AttemptState, Outcome, Report, timestamp};
use crate::store::{AttemptLock, KeptInfo, Manifest, Name};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// A kept attempt, as listed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeptAttempt {
    /// Its name.
    pub name: String,
    /// When its latest run ended.
    #[serde(serialize_with = "timestamp")]
    pub kept_at: SystemTime,
    /// The space that it takes on disk.
    pub bytes: u64,
    /// How many runs it has had.
    pub runs: usize,
    /// Whether a process has it open.
    pub in_use: bool,
    /// Running if a process has it open, and otherwise kept.
    pub state: AttemptState,
}

impl KeptAttempt {
    fn of(KeptInfo { name, kept_at, bytes, runs, in_use }: KeptInfo) -> Self {
        let state = if in_use { AttemptState::Running } else { AttemptState::Kept };
        Self { name: name.to_string(), kept_at: kept_at.into(), bytes, runs, in_use, state }
    }
}

/// A read-only view of a kept attempt after its latest run. It is available even while the attempt is in use.
pub struct KeptView {
    pub(super) tree: Tree,
    name: Name,
    pub(super) work: Work,
    pub(super) contents: Dir,
    is_running: bool,
}

impl KeptView {
    pub(super) fn new(
        tree: &Tree,
        name: Name,
        (manifest, contents): (Manifest, Dir),
        is_running: bool,
    ) -> Result<Self> {
        let (mut work, run) = Work::from_logged(manifest, &contents, Time::now())?;
        let has_unfinished_step = run.is_some_and(|run| run.step.is_some());
        if let Some(step) = work.history.steps.last_mut().filter(|_| is_running && has_unfinished_step) {
            (step.running, step.exit_code, step.signal) = (true, 0, None);
        }
        Ok(Self { tree: tree.clone(), name, work, contents, is_running })
    }

    /// Its steps and its changes.
    pub fn report(&mut self) -> Result<Report> {
        // A running attempt reuses the room of the versions that it has replaced since. That is no damage.
        if !self.is_running {
            damage::verify(&mut self.work.changes, &self.contents)?;
        }
        let mut report = self.work.report(self.name.as_str(), &self.tree, Outcome::Kept);
        self.work.describe(&self.tree, &Baseline::take(&self.tree.layout), &self.contents, &mut report)?;
        Ok(report)
    }
}

impl Tree {
    /// The kept attempts, oldest first.
    pub fn kept(&self) -> Result<Vec<KeptAttempt>> {
        self.recover()?;
        Ok(self.store.kept()?.into_iter().map(KeptAttempt::of).collect())
    }

    /// As [`Self::kept`], followed by the running attempts that have not been kept yet.
    pub fn attempts(&self) -> Result<Vec<KeptAttempt>> {
        let (kept, running) = (self.kept()?, self.store.running()?.into_iter().map(KeptAttempt::of));
        Ok(kept.into_iter().chain(running).collect())
    }

    /// Reads the kept attempt `name`.
    pub fn view(&self, name: &str) -> Result<KeptView> {
        let name = self.recovered(name)?;
        KeptView::new(self, name.clone(), self.store.peek(&name)?, false)
    }

    /// As [`Self::begin`], but the attempt that `options` names must have been kept.
    pub fn open(&self, options: &AttemptOptions) -> Result<Attempt> {
        let name = self.recovered(options.name.as_deref().unwrap_or_default())?;
        Attempt::new(self, self.lock_settled(|| self.store.lock_kept_attempt(&name))?, options)
    }

    /// Removes the kept attempt `name` for good, without reading it. [`Self::roll_back`] uses the trash instead.
    pub fn discard(&self, name: &str) -> Result<()> {
        self.store.lock_kept_attempt(&self.recovered(name)?)?.discard()
    }

    /// Returns the locked attempt to the end of its `run`th run, counting from 1.
    pub(super) fn rewind_locked(&self, attempt_lock: AttemptLock, run: usize) -> Result<()> {
        let mut retimed = None;
        if let Some(mut work) = attempt_lock.load_run(run)?.map(Work::from_manifest).transpose()?
            && mtimes::before_rewind(self, &work.history.periods, &mut work.changes, &attempt_lock, run)
        {
            retimed = Some(work.into_manifest()?);
        }
        attempt_lock.truncate_runs(run, retimed.as_ref())?;
        attempt_lock.release()
    }

    /// Validates `name`, and recovers any interrupted commit.
    fn recovered(&self, name: &str) -> Result<Name> {
        let name = Name::new(name)?;
        self.recover().map(|_| name)
    }
}
