//! What the log says of a run until it ends: enough for another process to end it as this one would have.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::attempt::work::Work;
use crate::change::RelPath;
use crate::error::{Context, Error, Result};
use crate::git::{self, Baseline, Layout, SavedBaseline};
use crate::mount::{FollowUp, Restatement};
use crate::report::StepRecord;
use crate::socket::ClientId;
use crate::store::{Appender, AttemptLock, Delta, Manifest, Marked};
use crate::sys::copy::{copy_contents, start_writeback};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;
use crate::sys::threads::detach;

/// The copy, in the attempt's scratch folder, of git's index as it was when the run began.
pub const INDEX_COPY: &str = "index";
/// The index is copied once the run has lasted a second for each so many of its bytes. Writing the copy then takes a
/// small part of the run's time, however large it is.
const INDEX_BYTES_PER_SECOND: u64 = 10 << 20;

/// Stored as JSON, so that fields can be added.
#[derive(Serialize, Deserialize)]
pub struct UnfinishedRun {
    /// Otherwise it goes to the trash.
    pub keep_if_interrupted: bool,
    /// Otherwise, and unless it is to be kept, it is deleted.
    pub uses_trash: bool,
    pub live: Option<LiveRun>,
    pub baseline: SavedBaseline,
    /// The step that is running, as it is to be reported if it never ends, and when it started.
    pub step: Option<(StepRecord, Time)>,
    /// How many steps the history had then. If it has more, a process that was ending the run has added that one.
    pub steps_before: usize,
}

/// What a live attempt has besides.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LiveRun {
    /// The commands that are running, each as for [`UnfinishedRun::step`].
    pub attached: BTreeMap<ClientId, (StepRecord, Time)>,
    /// The states that returns have discarded, and that are not in the trash yet.
    pub returned: Vec<Marked>,
    /// Where it is mounted for editors.
    pub mount: Option<OsString>,
}

impl UnfinishedRun {
    /// The steps that were running.
    pub fn running(&self) -> impl Iterator<Item = &(StepRecord, Time)> {
        self.step.iter().chain(self.live.iter().flat_map(|live| live.attached.values()))
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).context(|| "cannot record the run")
    }

    /// The repository as it was when the run began.
    pub fn baseline(&self, layout: &Layout, attempt_lock: &AttemptLock) -> Baseline {
        let copy = attempt_lock.scratch().ok().and_then(|scratch| File::open(scratch.join(INDEX_COPY)).ok());
        Baseline::restore(layout, &self.baseline, copy)
    }
}

impl Work {
    /// Reads any state in a log, even one of an unfinished run. The step that was running comes last, as if it had been
    /// killed `at` that time.
    pub fn from_logged(mut manifest: Manifest, contents: &Dir, at: Time) -> Result<(Self, Option<UnfinishedRun>)> {
        Restatement::apply_logged(&mut manifest, contents)?;
        let run = manifest.unfinished.take().map(|note| serde_json::from_slice::<UnfinishedRun>(&note));
        let mut run = run.transpose().context(|| "the attempt's unfinished run cannot be read")?;
        let mut work = Self::from_manifest(manifest)?;
        if let Some(run) = &mut run {
            if work.history.steps.len() > run.steps_before {
                run.step = None;
                run.live.iter_mut().for_each(|live| live.attached.clear());
            }
            work.history.periods.extend_last(at);
            work.history.steps.extend(run.running().cloned().map(|(mut step, started)| {
                let whole = at.seconds.saturating_sub(started.seconds) as f64;
                step.seconds = (whole + (f64::from(at.nanos) - f64::from(started.nanos)) / 1e9).max(0.0);
                step
            }));
        }
        Ok((work, run))
    }
}

/// Logs what describing the run would learn from the real repository. Git may change that between the death of a run
/// and its recovery.
#[derive(Clone)]
pub struct RepositoryRecorder(Arc<Recorder>);

struct Recorder {
    layout: Layout,
    /// The repository as the run found it, and the preconditions from before. It is locked while they are in use.
    start: Mutex<(Baseline, git::Preconditions)>,
    contents: Dir,
    scratch: PathBuf,
    started: Instant,
    /// Whether the index was copied, once that has been tried. A second try would fill the disk again for a moment.
    has_index: Mutex<Option<bool>>,
    /// A flush since it last ran may have changed `HEAD`, a ref or an index.
    is_stale: AtomicBool,
}

impl RepositoryRecorder {
    pub fn new(layout: &Layout, baseline: &Baseline, work: &Work, attempt_lock: &AttemptLock) -> Result<Self> {
        Ok(Self(Arc::new(Recorder {
            layout: layout.clone(),
            start: Mutex::new((baseline.clone(), work.git.clone())),
            contents: attempt_lock.contents().dir(b"").context(|| "cannot open the attempt's folder")?,
            scratch: attempt_lock.scratch_path(),
            started: Instant::now(),
            has_index: None.into(),
            is_stale: false.into(),
        })))
    }

    /// Does all its work now.
    pub fn complete(&self, log: &Appender) -> Result<()> {
        let start = &*self.0.start.lock();
        self.0.log_preconditions_if_stale(start, log).and_then(|()| self.0.copy_index_once(&start.0))
    }

    /// Takes the repository as it is now for the start of the run.
    pub fn restart(&self, baseline: &Baseline, work: &Work) {
        let start = &mut *self.0.start.lock();
        *start = (baseline.clone(), work.git.clone());
        let _ = fs::remove_file(self.0.scratch.join(INDEX_COPY));
        *self.0.has_index.lock() = None;
    }
}

impl Recorder {
    fn copy_index_once(&self, baseline: &Baseline) -> Result<()> {
        let tried = *self.has_index.lock();
        let has_index = tried.unwrap_or_else(|| self.copy_index(baseline, &self.scratch.join(INDEX_COPY)).is_ok());
        *self.has_index.lock() = Some(has_index);
        if has_index { Ok(()) } else { Err(Error::failed("cannot copy git's index")) }
    }

    fn copy_index(&self, baseline: &Baseline, to: &Path) -> std::io::Result<()> {
        let Some(index) = &baseline.index else { return Ok(()) };
        crate::store::make_private(&self.scratch)?;
        let unnamed = to.with_extension("new");
        let copy = || {
            let file = File::create(&unnamed)?;
            // Otherwise the commit's sync would have to write it.
            copy_contents(&index.file, &file, index.file.metadata()?.len()).map(|()| start_writeback(&file))
        };
        // The run itself may need the space.
        copy().and_then(|()| fs::rename(&unnamed, to)).inspect_err(|_| drop(fs::remove_file(&unnamed)))
    }

    fn log_preconditions_if_stale(&self, start: &(Baseline, git::Preconditions), log: &Appender) -> Result<()> {
        if !self.is_stale.swap(false, Relaxed) {
            return Ok(());
        }
        self.log_preconditions(start, log).inspect_err(|_| self.is_stale.store(true, Relaxed))
    }

    fn log_preconditions(&self, (baseline, earlier): &(Baseline, git::Preconditions), log: &Appender) -> Result<()> {
        let Some(mut manifest) = log.read(&self.layout.tree)? else { return Ok(()) };
        Restatement::apply_logged(&mut manifest, &self.contents)?;
        let (git_files, mut found) =
            (git::GitFiles { layout: &self.layout, contents: &self.contents }, earlier.clone());
        git_files.observe(&mut manifest.changes, &mut found, baseline);
        let note = Work::git_note(&found)?;
        log.append(|batch| batch.set_notes(&[note].into())).map(drop)
    }
}

impl FollowUp for RepositoryRecorder {
    /// The changes will have to be labelled, which needs git's index. Unmounting must not wait for that to be read.
    fn prepare(&self) {
        let index = self.0.start.lock().0.index.clone();
        index.into_iter().for_each(|index| detach("index", move || index.read_ahead()));
    }

    fn is_needed_after(&self, delta: &Delta) -> bool {
        let is_gits = |path: &RelPath| {
            matches!(path.name(), b"HEAD" | b"packed-refs")
                || path.names().any(|name| matches!(name, b"refs" | b"reftable"))
                || git::is_index(path)
        };
        let touches_git = delta.set.before.keys().chain(delta.set.after.keys()).any(is_gits);
        self.0.is_stale.fetch_or(touches_git, Relaxed);
        touches_git || self.0.has_index.lock().is_none()
    }

    fn run(&self, log: &Appender) -> Result<Option<Instant>> {
        let start = &*self.0.start.lock();
        self.0.log_preconditions_if_stale(start, log)?;
        let size = start.0.index.as_ref().and_then(|index| index.file.metadata().ok()).map_or(0, |found| found.len());
        let due = self.0.started + Duration::from_millis(size / (INDEX_BYTES_PER_SECOND / 1000));
        if Instant::now() < due { Ok(Some(due)) } else { self.0.copy_index_once(&start.0).map(|()| None) }
    }
}
