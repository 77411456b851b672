//! Finding, reading, opening and discarding the attempts that a tree keeps.

use std::time::SystemTime;

use serde::Serialize;

use super::options::AttemptOptions;
use super::tree::Tree;
use super::work::Work;
use super::{Attempt, damage, mtimes};
use crate::error::{Error, Result};
use crate::git::Baseline;
use crate::report::{Outcome, Report, timestamp};
use crate::store::Name;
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
}

/// A read-only view of a kept attempt after its latest run. It is available even while the attempt is in use.
pub struct KeptView {
    pub(super) tree: Tree,
    name: Name,
    pub(super) work: Work,
    pub(super) contents: Dir,
}

impl KeptView {
    /// Its steps and its changes.
    pub fn report(&mut self) -> Result<Report> {
        damage::verify(&mut self.work.changes, &self.contents)?;
        let mut report = self.work.report(self.name.as_str(), &self.tree, Outcome::Kept);
        self.work.describe(&self.tree, &Baseline::take(&self.tree.layout), &self.contents, &mut report)?;
        Ok(report)
    }
}

impl Tree {
    /// The kept attempts, oldest first.
    pub fn kept(&self) -> Result<Vec<KeptAttempt>> {
        self.recover()?;
        let kept = self.store.kept()?.into_iter().map(|info| KeptAttempt {
            name: info.name.to_string(),
            kept_at: info.kept_at.into(),
            bytes: info.bytes,
            runs: info.runs,
            in_use: info.in_use,
        });
        Ok(kept.collect())
    }

    /// Reads the kept attempt `name`.
    pub fn view(&self, name: &str) -> Result<KeptView> {
        let name = self.recovered(name)?;
        let (manifest, contents) = self.store.peek(&name)?;
        Ok(KeptView {
            tree: self.clone(),
            name,
            work: Work::from_logged(manifest, &contents, Time::now())?.0,
            contents,
        })
    }

    /// As [`Self::begin`], but the attempt that `options` names must have been kept.
    pub fn open(&self, options: &AttemptOptions) -> Result<Attempt> {
        let name = self.recovered(options.name.as_deref().unwrap_or_default())?;
        Attempt::new(self, self.lock_settled(|| self.store.lock_kept_attempt(&name))?, options)
    }

    /// Removes the kept attempt `name` for good, without reading it.
    pub fn discard(&self, name: &str) -> Result<()> {
        self.store.lock_kept_attempt(&self.recovered(name)?)?.discard()
    }

    /// Returns the kept attempt `name` to the end of its `run`th run, counting from 1.
    pub fn rewind(&self, name: &str, run: usize) -> Result<()> {
        if run == 0 {
            return Err(Error::usage("runs are counted from 1").with_hint("discard the attempt to be rid of them all"));
        }
        let attempt_lock = self.store.lock_kept_attempt(&self.recovered(name)?)?;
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
