//! [`Tree`] and [`Attempt`], the core of the library: begin an attempt, run steps in it, then commit, keep or roll
//! back.
//!
//! An attempt is mounted when its first step runs. So a kept one can be read or committed with no mount at all.

mod accessors;
mod checkpoints;
mod commit;
mod covered;
mod damage;
mod diff;
mod ending;
pub(crate) mod environment;
#[cfg(test)]
mod exhaustive;
mod history;
mod interruption;
mod kept;
mod mtimes;
mod options;
mod past_commit;
pub(crate) mod protect;
mod publish;
mod recovery;
mod retention;
mod review;
mod savepoint;
mod tree;
mod undo;
mod undo_selection;
mod usage;
mod warm;
mod work;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use tempfile::TempDir;

pub use self::checkpoints::{Comparison, ForkOptions, StopOptions, checkpoint_from_inside};
pub(crate) use self::checkpoints::{Host, HostOptions};
pub use self::ending::Ending;
use self::environment::StepEnvironment;
pub use self::history::{AttemptView, PastAttempt, RestoreOptions, RollbackOptions, RolledBack};
use self::interruption::{LiveRun, RepositoryRecorder};
pub use self::kept::{KeptAttempt, KeptView};
pub use self::options::AttemptOptions;
pub use self::past_commit::PastCommit;
pub use self::recovery::Recovery;
pub use self::retention::GcOptions;
pub use self::retention::collected::{Collected, GcReport, Orphan};
pub use self::retention::limits::Retention;
pub use self::review::{Choice, CommitOptions, Resolution, ResolveOptions, Side};
pub use self::savepoint::Savepoint;
pub use self::tree::{Tree, TreeOptions};
pub use self::undo::UndoOptions;
pub(crate) use self::work::Protection;
use self::work::Work;
use crate::change::ChangeSet;
use crate::error::{Context, Result};
use crate::fuse::Counts;
use crate::git::Baseline;
use crate::git::hook_index::{HookIndex, retarget_after_hook};
use crate::mount::{Flusher, MountOptions, Mounted, Unmounting};
use crate::process::Launch;
use crate::report::{Candidate, Change, Outcome, Reason, Report, StepRecord, Traffic};
use crate::runner::Step;
use crate::sandbox::{SandboxHistory, TrafficLog};
use crate::store::{AttemptLock, HomeLog, Name};
use crate::sys::threads::is_many;

/// One transaction over a tree. Dropping it rolls it back.
#[must_use = "an attempt that is dropped is rolled back"]
pub struct Attempt {
    tree: Tree,
    options: AttemptOptions,
    /// Declared before `attempt_lock` so that it is dropped first. Nothing may still be writing to the attempt's folder when
    /// that folder is cleared.
    mounted: Option<Mounted>,
    attempt_lock: AttemptLock,
    /// What is left of `mounted` after a commit that did not have to wait for it.
    unmounting: Option<Unmounting>,
    baseline: Baseline,
    counts: Arc<Counts>,
    /// The connections that are not in `work` yet.
    traffic: Arc<TrafficLog>,
    work: Work,
    /// The layers may have changes that are not in `work` yet.
    work_is_stale: bool,
    /// `work` is the latest run in the store.
    is_saved: bool,
    /// `work` is only the part that a commit asked for.
    is_part: bool,
    /// It began with the work of earlier runs.
    is_continued: bool,
    /// How many steps those had.
    earlier_steps: usize,
    /// The log has `work` as it is, but for its history.
    is_logged_whole: bool,
    /// The room that those runs take on disk. It is measured only if there is a size limit.
    kept_bytes: u64,
    /// Warnings for the final report.
    notes: Vec<String>,
    /// The parts of repositories outside the roots that changed during its steps.
    changed_outside: BTreeSet<PathBuf>,
    /// The candidates of the race that it ran in, if any.
    candidates: Vec<Candidate>,
    try_number: u32,
    /// Set in the server of a live attempt.
    live: Option<LiveRun>,
    recorder: Option<RepositoryRecorder>,
    /// Holds the failure log if the attempt's own folder is inside a root, where steps cannot see it.
    spare_log_dir: Option<TempDir>,
}

impl Tree {
    /// Begins an attempt, or continues the kept one that `options` names.
    pub fn begin(&self, options: &AttemptOptions) -> Result<Attempt> {
        let name = options.name.as_deref().map(Name::new).transpose()?;
        self.recover()?;
        Attempt::new(self, self.lock_settled(|| self.store.lock_attempt(name.as_ref()))?, options)
    }
}

impl Attempt {
    fn new(tree: &Tree, attempt_lock: AttemptLock, options: &AttemptOptions) -> Result<Self> {
        let kept = attempt_lock.load()?;
        let is_as_logged = kept.as_ref().is_some_and(|kept| kept.moved_from.is_none());
        let kept = kept.map(Work::from_manifest).transpose()?;
        let is_saved = kept.is_some();
        let (mut work, mut options) = (kept.map_or_else(|| Work::new(tree), Ok)?, options.clone());
        let has_other_roots = is_saved && covered::follow_unchanged_roots(&mut work.changes);
        let has_other_roots = covered::add_roots(&mut work.changes, &options, tree)? || has_other_roots;
        let folder = attempt_lock.folder();
        let home = || HomeLog::is_in(folder).then(|| Ok(HomeLog::open(folder)?.kept)).transpose();
        let mut notes = SandboxHistory::carry_over(
            &mut work.history.sandbox,
            &work.changes,
            home,
            &mut options.sandbox,
            &tree.start,
        )?;
        if work.history.verdict.reason == Reason::Interrupted {
            notes.push(format!(
                "an earlier run of {} was interrupted, so its work may be half done",
                attempt_lock.name()
            ));
        }
        retarget_after_hook(&mut work.changes);
        notes.extend(HookIndex::warning(&tree.layout).filter(|_| !options.keep_git_env));
        let mut tree = tree.clone();
        tree.layout.roots = work.changes.roots.iter().map(|changes| changes.root.path().into()).collect();
        let mut attempt = Self {
            baseline: Baseline::take(&tree.layout),
            tree,
            options,
            mounted: None,
            unmounting: None,
            attempt_lock,
            counts: Arc::default(),
            traffic: Arc::default(),
            is_saved,
            is_part: false,
            is_continued: is_saved,
            earlier_steps: work.history.steps.len(),
            is_logged_whole: is_as_logged && !has_other_roots && work.has_steps_in_groups(),
            kept_bytes: 0,
            work,
            work_is_stale: false,
            notes,
            changed_outside: BTreeSet::new(),
            candidates: Vec::new(),
            try_number: 1,
            live: None,
            recorder: None,
            spare_log_dir: None,
        };
        attempt.measure_kept_runs().map(|()| attempt)
    }

    fn measure_kept_runs(&mut self) -> Result<()> {
        if self.is_continued && self.kept_bytes == 0 && self.options.limits().size.is_some() {
            self.kept_bytes = usage::on_disk(&self.attempt_lock).context(|| "cannot measure the kept attempt")?;
        }
        Ok(())
    }

    /// The name that it was given, or that was chosen for it.
    pub fn name(&self) -> &str {
        self.attempt_lock.name().as_str()
    }

    /// The absolute path of its tree.
    pub fn tree_path(&self) -> &Path {
        self.tree.path()
    }

    /// Runs a step to its end; no process of it outlives the call. A step that runs and fails is not an error.
    pub fn run(&mut self, step: Step) -> Result<StepRecord> {
        step.check()?;
        let ((id, launch), control) = (self.launch(step), self.options.control.clone());
        let argv = launch.argv.clone();
        self.supersede_verdict()?;
        (self.work_is_stale, self.is_saved) = (true, false);
        self.mount()?;
        self.log_start_of_step(&id, &argv)?;
        let mounted = self.mount()?;
        let started = Instant::now();
        let (exit, took) = (mounted.run(&id, launch, &control), started.elapsed());
        let changed_outside = mounted.changed_outside();
        self.changed_outside.extend(changed_outside);
        self.count_traffic();
        let record = StepRecord::new(id, &argv, self.try_number, exit?, took);
        tracing::debug!(?record, "the step ended");
        self.work.history.steps.push(record.clone());
        let checked = self.check().inspect_err(|error| self.work.history.verdict = error.into());
        self.log_steps().and(checked).map(|()| record)
    }

    /// Its net changes to work-tree paths, in path order.
    pub fn changes(&mut self) -> Result<Vec<Change>> {
        Ok(self.report(Outcome::Kept)?.changes)
    }

    /// The report that keeping it now would give, with the conflicts that a commit would meet.
    pub fn status(&mut self) -> Result<Report> {
        self.collect_changes()?;
        self.verify_contents()?;
        let mut report = self.report(Outcome::Kept)?;
        self.work.foresee_conflicts(&self.tree, self.attempt_lock.contents(), &mut report);
        Ok(report)
    }

    fn mount(&mut self) -> Result<&mut Mounted> {
        let mounted = match self.mounted.take() {
            Some(mounted) => mounted,
            None => {
                let mut mounted = self.mount_with(&self.work.changes, true)?;
                let warnings = self.options.sandbox.iter().flat_map(|sandbox| sandbox.warnings());
                self.notes.extend(Vec::from_iter(warnings.filter(|warning| !self.notes.contains(warning))));
                self.start_logging(&mut mounted).map(|()| mounted)?
            }
        };
        Ok(self.mounted.insert(mounted))
    }

    /// Makes a new mount of the roots with `changes` on top. Only the steps' own mount has the kept home. In any other,
    /// it would have our git commands read settings that a step wrote.
    fn mount_with(&self, changes: &ChangeSet, has_kept_home: bool) -> Result<Mounted> {
        let options = MountOptions {
            layout: &self.tree.layout,
            store: &self.tree.store,
            start: &self.tree.start,
            sandbox: self.options.sandbox.as_ref(),
            has_kept_home,
            traffic: &self.traffic,
            limits: self.options.limits(),
            stored_bytes: self.kept_bytes.max(usage::in_changes(changes)),
            elsewhere: self.options.elsewhere,
            keep_git_env: self.options.keep_git_env,
            visible_at: self.live.as_ref().and_then(|live| live.mount.as_ref()).map(AsRef::as_ref),
            marks_start: self.live.is_some() && self.is_continued,
            warm: self.options.warm,
        };
        Mounted::new(&self.attempt_lock, changes, &options, &self.counts)
    }

    /// Adds the latest connections to its history, and returns them.
    fn count_traffic(&mut self) -> Vec<Traffic> {
        self.traffic.drain_into(&mut self.work.history.network)
    }

    /// The id of `step`, and what to run for it.
    fn launch(&self, Step { id, argv, env, stdio, timeout, foreground }: Step) -> (String, Launch) {
        let env = self.environment(&argv, env);
        (id, Launch { argv, env, cwd: self.tree.start.clone(), stdio, timeout, foreground })
    }

    fn environment(&self, argv: &[OsString], extra: Vec<(OsString, OsString)>) -> Vec<(OsString, OsString)> {
        let AttemptOptions { ref sandbox, keep_git_env, allow_prompts, .. } = self.options;
        let (tree, attempt, try_number, sandbox) = (&self.tree, self.name(), self.try_number, sandbox.as_ref());
        StepEnvironment { tree, attempt, try_number, sandbox, keep_git_env, allow_prompts }.of(argv, extra)
    }

    /// A folder outside the roots, for files that steps must be able to read. It is removed with the attempt.
    pub(crate) fn log_dir(&mut self) -> Result<PathBuf> {
        let own = self.attempt_lock.scratch()?;
        if !self.tree.layout.roots.iter().any(|root| own.starts_with(root)) {
            return Ok(own);
        }
        let spare = self.spare_log_dir.take().map_or_else(|| TempDir::with_prefix("overlay-run-"), Ok);
        Ok(self.spare_log_dir.insert(spare.context(|| "cannot make a temporary directory")?).path().into())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.mounted.as_ref().map_or(Ok(()), Mounted::check)
    }

    /// Stores the files that are still in memory. If the disk refuses one, [`Self::check`] fails afterwards.
    pub(crate) fn store_changes(&mut self) -> Result<()> {
        // The log takes only what is new. Collecting visits every change, but a run with few may need no flush at all.
        let is_logged = |mounted: &Mounted| is_many(mounted.paths_touched()) && mounted.log_changes();
        if self.mounted.as_ref().is_some_and(is_logged) { Ok(()) } else { self.collect_changes() }
    }

    pub(crate) fn collect_changes(&mut self) -> Result<()> {
        if let Some(mounted) = self.mounted.as_ref().filter(|_| self.work_is_stale) {
            let _held = mounted.flusher().map(Flusher::hold);
            let take_read = || mounted.of_tree().map(|(layer, _)| layer.take_externally_opened()).unwrap_or_default();
            self.work.history.periods.read_outside.extend(take_read());
            self.work.changes = mounted.changes().map_err(|error| self.leave_for_recovery(error))?;
            // Collecting the changes opens the old files. Those reads are ours and not a build tool's, so discard them.
            take_read();
        }
        self.work_is_stale = false;
        Ok(())
    }

    fn report(&mut self, outcome: Outcome) -> Result<Report> {
        let mut report = self.report_of_steps(outcome);
        self.describe(&mut report).map(|()| report)
    }

    /// Puts its changes in `report`.
    fn describe(&mut self, report: &mut Report) -> Result<()> {
        self.collect_changes()?;
        self.work.describe(&self.tree, &self.baseline, self.attempt_lock.contents(), report)
    }

    /// Saves its changes even if they cannot be described, as when the tree has moved.
    fn describe_and_save(&mut self, report: &mut Report) -> Result<()> {
        self.collect_changes()?;
        let described = self.describe(report);
        self.save().and(described)
    }

    fn report_of_steps(&self, outcome: Outcome) -> Report {
        let (requests, candidates) = (self.counts.by_kind().collect(), self.candidates.clone());
        let changed_outside = self.changed_outside.iter().cloned().collect();
        Report { requests, candidates, changed_outside, ..self.work.report(self.name(), &self.tree, outcome) }
    }

    /// Collects the changes and unmounts.
    fn unmount(&mut self) -> Result<()> {
        self.collect_changes()?;
        if self.mounted.take().is_some() {
            self.log_work();
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        self.collect_changes()?;
        self.mounted = None;
        if !self.is_saved {
            self.work.save(&self.attempt_lock).map_err(|error| self.leave_for_recovery(error))?;
            self.is_saved = true;
        }
        Ok(())
    }
}
