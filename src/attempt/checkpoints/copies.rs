//! Makes attempts that share an earlier state of another: forks, and the trash's entries for what a return discarded.

use std::path::Path;

use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::error::{Context, Error, Result};
use crate::report::Outcome;
use crate::socket::Request;
use crate::store::{AttemptLock, HomeLog, Manifest, Marked, Name, no_such_number};
use crate::sys::stat::Time;

/// How to fork an attempt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ForkOptions {
    /// Begin as the attempt was at this run or checkpoint, counting from 1. By default, as it is now.
    pub at: Option<usize>,
}

impl Tree {
    /// Makes the kept attempt `new` from the attempt `name`, which may be kept, running or live. The two share their
    /// contents, and either can then be changed, committed or discarded.
    pub fn fork(&self, name: &str, new: &str, options: &ForkOptions) -> Result<()> {
        let (name, new) = (Name::new(name)?, Name::new(new)?);
        self.recover()?;
        let taken =
            || Error::failed(format!("this tree already has an attempt named {new}")).with_hint("choose another name");
        if name == new || self.store.is_locked(&new) {
            return Err(taken());
        }
        let fork = self.lock_settled(|| self.store.lock_attempt(Some(&new)))?;
        if fork.is_kept()? {
            return Err(taken());
        }
        let made = self.share(&name, options.at, &fork).and_then(|()| self.end_copy(&fork));
        let ended = if made.is_ok() { fork.release() } else { fork.discard() };
        made.and(ended)
    }

    fn share(&self, name: &Name, at: Option<usize>, fork: &AttemptLock) -> Result<()> {
        if let Some(mut server) = self.connect(name)? {
            return server.ask(&Request::Fork { new: fork.name().to_string(), at }).map(drop);
        }
        let source = self.lock_settled(|| self.store.lock_kept_attempt(name))?;
        let log = source.appender();
        let marked = log.find(at)?.map_err(|last| no_such_number(name, at.unwrap_or(0), last))?;
        log.share(marked, fork.folder())?;
        HomeLog::share(source.folder(), fork.folder()).and_then(|()| source.release())
    }

    /// Puts the state `marked` of the attempt in the trash. `share_home` gives a folder the attempt's kept home.
    pub(in crate::attempt) fn trash_state(
        &self,
        attempt_lock: &AttemptLock,
        marked: Marked,
        share_home: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let failed = || format!("cannot put an earlier state of {} in the trash", attempt_lock.name());
        let folder = tempfile::tempdir_in(attempt_lock.scratch()?).context(failed)?;
        attempt_lock.appender().share(marked, folder.path()).and_then(|()| share_home(folder.path()))?;
        let copy = self.store.lock_folder(folder.path(), attempt_lock.name().clone())?;
        let copy = copy.ok_or_else(|| Error::failed(failed()))?;
        self.end_copy(&copy).and_then(|()| copy.move_to_trash())
    }

    /// Makes a shared log that of a kept attempt, durably.
    fn end_copy(&self, copy: &AttemptLock) -> Result<()> {
        let Some((manifest, _)) = copy.load_dead_run()? else { return copy.sync() };
        copy.take_no_number();
        self.as_if_kept(manifest, copy)?.0.save(copy)
    }

    /// Completes a logged state with what keeping the attempt then would have recorded. Says whether it needed that.
    pub(in crate::attempt) fn as_if_kept(
        &self,
        manifest: Manifest,
        attempt_lock: &AttemptLock,
    ) -> Result<(Work, bool)> {
        let (mut work, run) = Work::from_logged(manifest, attempt_lock.contents(), Time::now())?;
        let Some(run) = run else { return Ok((work, false)) };
        let mut report = work.report(attempt_lock.name().as_str(), self, Outcome::Kept);
        work.describe(self, &run.baseline(&self.layout, attempt_lock), attempt_lock.contents(), &mut report)?;
        Ok((work, true))
    }
}
