//! Ends the runs whose process died. Each is kept or goes to the trash, as its options say, and none is committed.

use crate::attempt::history::run_ending::trash_dead_run;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::error::Result;
use crate::process::unmount_if_dead;
use crate::report::{Outcome, Reason, Verdict};
use crate::store::{AttemptLock, HomeLog};

impl Tree {
    /// Ends every run that died, and returns how many there were. One that cannot be ended is left as it is. It is then
    /// listed among the kept attempts, and opening it gives the error.
    pub(in crate::attempt) fn recover_dead_runs(&self) -> Result<usize> {
        let recover = |attempt_lock: AttemptLock| {
            let ended = self.end_dead_run(&attempt_lock).and_then(|ended| attempt_lock.release().map(|()| ended));
            ended.inspect_err(|error| tracing::debug!("{error}")).unwrap_or(false)
        };
        Ok(self.store.lock_dead_runs()?.map(recover).filter(|&ended| ended).count())
    }

    /// Takes a lock with `lock`, and first ends any run that died holding it.
    pub(in crate::attempt) fn lock_settled(&self, lock: impl Fn() -> Result<AttemptLock>) -> Result<AttemptLock> {
        loop {
            let attempt_lock = lock()?;
            if !self.end_dead_run(&attempt_lock)? {
                return Ok(attempt_lock);
            }
            attempt_lock.release()?;
        }
    }

    /// Says whether there was a run to end.
    fn end_dead_run(&self, attempt_lock: &AttemptLock) -> Result<bool> {
        self.try_to_end_dead_run(attempt_lock).map_err(|error| {
            attempt_lock.abandon_run();
            error.because(&format!("cannot recover the interrupted run of {}", attempt_lock.name()))
        })
    }

    fn try_to_end_dead_run(&self, attempt_lock: &AttemptLock) -> Result<bool> {
        let Some((manifest, died_at)) = attempt_lock.load_dead_run()? else { return Ok(false) };
        let (mut work, run) = Work::from_logged(manifest, attempt_lock.contents(), died_at)?;
        // A process that ran no step logs no options. It can only have been saving the attempt.
        let Some(run) = run else { return work.save(attempt_lock).map(|()| true) };
        if !run.keep_if_interrupted && !run.uses_trash {
            attempt_lock.drop_dead_run();
            return Ok(true);
        }
        if let Some(live) = &run.live {
            attempt_lock.take_no_number();
            let unmounted = live.mount.iter().map(|dir| unmount_if_dead(dir.as_ref()));
            let share_home = |to: &_| HomeLog::share(attempt_lock.folder(), to);
            let trashed = live.returned.iter().map(|&marked| self.trash_state(attempt_lock, marked, share_home));
            unmounted.chain(trashed).filter_map(Result::err).for_each(|error| tracing::warn!("{error}"));
        }
        let message = "interrupted: overlay-run was killed, or the machine stopped, before the run had ended";
        work.history.verdict = Verdict::failed(Reason::Interrupted, 128 + libc::SIGKILL, message.into());
        let outcome = if run.keep_if_interrupted { Outcome::Kept } else { Outcome::RolledBack };
        let mut report = work.report(attempt_lock.name().as_str(), self, outcome);
        let baseline = run.baseline(&self.layout, attempt_lock);
        // Its changes are saved even if they cannot be described.
        if let Err(error) = work.describe(self, &baseline, attempt_lock.contents(), &mut report) {
            tracing::debug!("cannot describe the interrupted run: {error}");
        }
        if run.keep_if_interrupted {
            work.save(attempt_lock)?;
        } else {
            trash_dead_run(attempt_lock, &mut work, &mut report)?;
        }
        Ok(true)
    }
}
