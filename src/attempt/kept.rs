//! Finding, reading, opening and discarding the attempts that a tree keeps.

use std::time::SystemTime;

use serde::Serialize;

use super::history::stored_report::StoredReport;
use super::options::AttemptOptions;
use super::tree::Tree;
use super::work::Work;
use super::{Attempt, damage, mtimes};
use crate::error::Result;
use crate::git::Baseline;
use crate::report::{AttemptState, Checkpoint, LastVerdict, Outcome, Report, timestamp};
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
    /// How many runs and checkpoints it had when it was last kept.
    pub runs: usize,
    /// Whether a process has it open.
    pub in_use: bool,
    /// Live, running if another process has it open, or else kept.
    pub state: AttemptState,
    /// The process id of its server, if it is live.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<u32>,
}

impl KeptAttempt {
    fn of(tree: &Tree, KeptInfo { name, kept_at, bytes, runs, in_use }: KeptInfo) -> Self {
        let live = in_use.then(|| tree.connect_to_live(&name).ok()).flatten().flatten();
        let state = match (&live, in_use) {
            (Some(_), _) => AttemptState::Live,
            (None, true) => AttemptState::Running,
            (None, false) => AttemptState::Kept,
        };
        let server = live.and_then(|live| live.server()).map(|pid| pid.as_raw_pid() as u32);
        Self { name: name.to_string(), kept_at: kept_at.into(), bytes, runs, in_use, state, server }
    }
}

/// A read-only view of a kept attempt after its latest run. It is available even while the attempt is in use.
pub struct KeptView {
    pub(super) tree: Tree,
    name: Name,
    pub(super) work: Work,
    pub(super) contents: Dir,
    is_running: bool,
    checkpoints: Vec<Checkpoint>,
}

impl KeptView {
    pub(super) fn new(
        tree: &Tree,
        name: Name,
        (manifest, contents): (Manifest, Dir),
        is_running: bool,
    ) -> Result<Self> {
        let checkpoints = Checkpoint::all(&manifest.numbered);
        let (mut work, run) = Work::from_logged(manifest, &contents, Time::now())?;
        let running = run.filter(|_| is_running).map_or(0, |run| run.running().count());
        for step in work.history.steps.iter_mut().rev().take(running) {
            (step.running, step.exit_code, step.signal) = (true, 0, None);
        }
        Ok(Self { tree: tree.clone(), name, work, contents, is_running, checkpoints })
    }

    /// Reads an attempt that is running or live, as it is now. With `keeps_bytes`, its contents can be read too.
    pub(super) fn of_open(tree: &Tree, name: &Name, keeps_bytes: bool) -> Result<Self> {
        tree.flush(name, keeps_bytes);
        Self::new(tree, name.clone(), tree.store.peek_running(name)?, true)
    }

    /// Makes sure that its contents can be read.
    pub(super) fn prepare_to_diff(&mut self) -> Result<()> {
        if self.is_running {
            *self = Self::of_open(&self.tree, &self.name, true)?;
        }
        Ok(())
    }

    pub(super) fn checkpoints(&self) -> &[Checkpoint] {
        &self.checkpoints
    }

    /// Its steps, its changes, and the conflicts that a commit would meet.
    pub fn report(&mut self) -> Result<Report> {
        let mut report = self.report_without_conflicts()?;
        self.work.foresee_conflicts(&self.tree, &self.contents, &mut report);
        Ok(report)
    }

    pub(super) fn report_without_conflicts(&mut self) -> Result<Report> {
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
    /// The kept attempts, oldest first, and then the live ones that have not been kept yet.
    pub fn kept(&self) -> Result<Vec<KeptAttempt>> {
        self.list(|never_kept| never_kept.state == AttemptState::Live)
    }

    /// As [`Self::kept`], with the running attempts that have not been kept yet.
    pub fn attempts(&self) -> Result<Vec<KeptAttempt>> {
        self.list(|_| true)
    }

    fn list(&self, is_wanted: impl FnMut(&KeptAttempt) -> bool) -> Result<Vec<KeptAttempt>> {
        self.recover()?;
        let of = |infos: Vec<KeptInfo>| infos.into_iter().map(|info| KeptAttempt::of(self, info));
        Ok(of(self.store.kept()?).chain(of(self.store.running()?).filter(is_wanted)).collect())
    }

    /// Reads the kept attempt `name`. If it is live, it is read as it is now.
    pub fn view(&self, name: &str) -> Result<KeptView> {
        let name = self.recovered(name)?;
        if self.connect_to_live(&name)?.is_some() {
            return KeptView::of_open(self, &name, true);
        }
        KeptView::new(self, name.clone(), self.store.peek(&name)?, false)
    }

    /// What the latest run of the kept, live or running attempt `name` said of its work, if any did.
    pub fn last_verdict(&self, name: &str) -> Result<Option<LastVerdict>> {
        let name = Name::new(name)?;
        let is_open = self.store.is_locked(&name);
        let stored = StoredReport::in_folder(&self.store.attempts_dir().join(name.as_str())).filter(|_| !is_open);
        match stored.and_then(|stored| stored.last_verdict) {
            Some(last) => Ok(Some(last)),
            None if is_open => Ok(KeptView::of_open(self, &name, false)?.work.last_verdict()),
            None => Ok(Work::from_manifest(self.store.peek(&name)?.0)?.last_verdict()),
        }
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

    /// Returns the locked attempt to the run or checkpoint `number`. The options that it was started with stay.
    pub(super) fn rewind_locked(&self, attempt_lock: AttemptLock, number: usize) -> Result<()> {
        let mut replacement = None;
        if let Some(manifest) = attempt_lock.load_run(number)? {
            let (mut work, is_completed) = self.as_if_kept(manifest, &attempt_lock)?;
            let is_retimed =
                mtimes::before_rewind(self, &work.history.periods, &mut work.changes, &attempt_lock, number);
            // Damage to the later runs must not prevent their removal.
            let latest = attempt_lock.load().ok().flatten().and_then(|latest| Work::from_manifest(latest).ok());
            let has_new_options = latest.is_some_and(|latest| work.history.keep_options_of(latest.history));
            replacement = (is_completed || is_retimed || has_new_options).then(|| work.into_manifest()).transpose()?;
        }
        attempt_lock.truncate_runs(number, replacement.as_ref())?;
        attempt_lock.release()
    }

    /// Validates `name`, and recovers any interrupted commit.
    fn recovered(&self, name: &str) -> Result<Name> {
        let name = Name::new(name)?;
        self.recover().map(|_| name)
    }
}
