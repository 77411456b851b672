//! Keeps the attempt's log up to date while a run goes on, so that the run outlives this process.
//!
//! Other processes read a running attempt from that log too, and reach it through its socket.

use std::ffi::OsString;
use std::time::Duration;

use super::unfinished::{RepositoryRecorder, UnfinishedRun};
use crate::attempt::Attempt;
use crate::error::{Error, Result};
use crate::mount::{Checkpointer, Mounted, RunNotes};
use crate::process::Exit;
use crate::report::StepRecord;
use crate::store::RUN_SOCKET;
use crate::sys::stat::Time;

/// How many of the topmost directories are labelled when a run ends without being described.
const LABELLED_DIRS: usize = 48;

impl Attempt {
    /// Logs the attempt, its sandbox included, and has `mounted` log its changes from now on. Only a run that was
    /// promised to be kept is refused if that fails.
    pub(in crate::attempt) fn start_logging(&mut self, mounted: &mut Mounted) -> Result<()> {
        if self.options.keep_if_interrupted {
            self.attempt_lock.reserve_room();
        }
        let begun = if self.is_logged_whole { self.log_start_of_run() } else { self.try_to_log_work() };
        self.is_logged_whole = false;
        let started = begun.and_then(|()| {
            let recorder = RepositoryRecorder::new(&self.tree.layout, &self.baseline, &self.work, &self.attempt_lock)?;
            self.recorder = Some(recorder.clone());
            mounted.start_flusher(self.attempt_lock.appender(), !self.work.changes.is_empty(), Box::new(recorder))
        });
        if let (None, Some(checkpointer)) = (&self.live, mounted.checkpointer(&self.attempt_lock)) {
            let listener = mounted.listen(self.attempt_lock.folder(), RUN_SOCKET);
            if let Err(error) = listener.and_then(|listener| mounted.serve_in_background(listener, checkpointer)) {
                tracing::debug!("the run takes no checkpoints: {error}");
            }
        }
        match started {
            Err(error) if !self.options.keep_if_interrupted => {
                self.notes.push(format!("a crash would have lost this run: {error}"));
                Ok(())
            }
            started => started,
        }
    }

    /// Logs the whole attempt, which must not be mounted. After a failure, the log still has an earlier state.
    pub(in crate::attempt) fn log_work(&mut self) {
        if let Err(error) = self.try_to_log_work() {
            tracing::debug!("cannot log the attempt: {error}");
        }
    }

    /// Logs the steps so far with all their changes, and that another is starting.
    pub(in crate::attempt) fn log_start_of_step(&self, id: &str, argv: &[OsString]) -> Result<()> {
        let Some(flusher) = self.mounted.as_ref().and_then(Mounted::flusher) else { return Ok(()) };
        let killed = StepRecord::new(id.into(), argv, self.try_number, Exit::Signal(libc::SIGKILL), Duration::ZERO);
        self.run_notes(Some((killed, Time::now())), self.earlier_steps).map(|notes| flusher.flush_with(notes))
    }

    /// Logs the steps so far, as soon as their changes are logged.
    pub(in crate::attempt) fn log_steps(&self) -> Result<()> {
        let Some(flusher) = self.mounted.as_ref().and_then(Mounted::flusher) else { return Ok(()) };
        self.run_notes(None, self.earlier_steps).map(|notes| flusher.note(notes))
    }

    /// Logs all that is needed to end the run later, as this process would now. Says whether that succeeded, and
    /// there are changes.
    pub(in crate::attempt) fn log_end_of_run(&mut self) -> bool {
        let (Some(mounted), Some(recorder)) = (&self.mounted, &self.recorder) else { return false };
        let (Some((layer, _)), Some(flusher)) = (mounted.of_tree(), mounted.flusher()) else { return false };
        self.work.history.periods.read_outside.extend(layer.take_externally_opened());
        self.work.label_dirs(&self.tree, &self.baseline, layer.top_changed_dirs(LABELLED_DIRS));
        let (Ok(mut notes), Ok(labels)) = (self.run_notes(None, self.earlier_steps), self.work.labels_note()) else {
            return false;
        };
        notes.notes.extend([labels]);
        flusher.note(notes);
        let log = self.attempt_lock.appender();
        mounted.log_changes() && log.has_changes() && recorder.complete(&log).is_ok()
    }

    /// Call this if the run cannot be collected or saved. What was logged of it then stays, and the next command ends it.
    pub(in crate::attempt) fn leave_for_recovery(&self, error: Error) -> Error {
        if self.options.keep_if_interrupted || !self.options.no_trash {
            self.attempt_lock.abandon_run();
        }
        if !self.attempt_lock.has_abandoned_run() {
            return error;
        }
        let remedy = error.hint().map(|hint| format!("{hint}\n")).unwrap_or_default();
        error.with_hint(format!(
            "{remedy}what the run had logged is still there: see `overlay-run status {}`",
            self.name()
        ))
    }

    /// Logs the last step and the commands that are attached: with every change so far if `at_once`, or else as soon as
    /// those are logged.
    pub(in crate::attempt) fn log_last_step(&self, at_once: bool) -> Result<()> {
        let Some(flusher) = self.mounted.as_ref().and_then(Mounted::flusher) else { return Ok(()) };
        let notes = self.run_notes(None, self.work.history.steps.len().saturating_sub(1))?;
        if at_once {
            flusher.flush_with(notes)
        } else {
            flusher.note(notes)
        }
        Ok(())
    }

    /// Logs that the changes from now on build on the present baseline, and the preconditions of those before.
    pub(in crate::attempt) fn log_baseline(&self) -> Result<()> {
        let Some(flusher) = self.mounted.as_ref().and_then(Mounted::flusher) else { return Ok(()) };
        self.recorder.iter().for_each(|recorder| recorder.restart(&self.baseline, &self.work));
        flusher.flush_with(RunNotes { notes: self.work.notes()?, unfinished: self.unfinished_run(None).encode()? });
        Ok(())
    }

    pub(in crate::attempt) fn checkpointer(&self) -> Result<Checkpointer> {
        let checkpointer = self.mounted.as_ref().and_then(|mounted| mounted.checkpointer(&self.attempt_lock));
        checkpointer.ok_or_else(|| Error::failed("cannot reach the attempt's mounts"))
    }

    /// Logs only what is new when a kept attempt is continued, so that its size does not delay the first step.
    fn log_start_of_run(&self) -> Result<()> {
        let RunNotes { notes, unfinished } = self.run_notes(None, self.work.history.steps.len())?;
        self.attempt_lock.log_notes(&notes, &unfinished)
    }

    fn try_to_log_work(&mut self) -> Result<()> {
        let unfinished = self.unfinished_run(None).encode()?;
        self.work.as_manifest(|manifest| {
            manifest.unfinished = Some(unfinished.into());
            self.attempt_lock.log(manifest)
        })
    }

    /// The log must have the steps before the one at `index`.
    fn run_notes(&self, step: Option<(StepRecord, Time)>, index: usize) -> Result<RunNotes> {
        Ok(RunNotes { notes: self.work.history_notes(index)?, unfinished: self.unfinished_run(step).encode()? })
    }

    fn unfinished_run(&self, step: Option<(StepRecord, Time)>) -> UnfinishedRun {
        let (keep_if_interrupted, steps_before) = (self.options.keep_if_interrupted, self.work.history.steps.len());
        let (uses_trash, live) = (!self.options.no_trash, self.live.clone());
        UnfinishedRun { keep_if_interrupted, uses_trash, live, baseline: self.baseline.save(), step, steps_before }
    }
}
