//! Moves kept attempts to the trash, and brings discarded ones back.

use std::path::PathBuf;

use super::reference::Reference;
use super::stored_report::StoredReport;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::attempt::{StopOptions, covered};
use crate::error::{Error, Result};
use crate::socket::Request;
use crate::store::{AttemptLock, Name};

/// How to roll back a kept attempt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RollbackOptions {
    /// Return it to this run or checkpoint, counting from 1. The trash gets it as it is now. If it is live, it stays so.
    pub to: Option<usize>,
    /// Take only the changes at these paths out of it, and those that cannot stand without them. The trash gets it as it
    /// is now. They are as for [`crate::CommitOptions::paths`].
    pub paths: Vec<PathBuf>,
    /// Discard it even if it is damaged, or was kept by a newer overlay-run.
    pub force: bool,
    /// Delete it at once instead of moving it to the trash.
    pub no_trash: bool,
    /// If it is live, end the commands that are attached. By default they make this fail.
    pub stop: bool,
}

/// What [`Tree::roll_back`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RolledBack {
    /// Whether something went to the trash.
    pub in_trash: bool,
    /// If paths were given, those of the changes that were taken out.
    pub paths: Vec<PathBuf>,
    /// What else the user should know.
    pub warnings: Vec<String>,
}

/// How to restore a discarded attempt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RestoreOptions {
    /// Keep it under this name instead of its own.
    pub new_name: Option<String>,
}

impl Tree {
    /// Moves the kept attempt `name`, or its later runs, to the trash. Moving all of it takes the same time whatever
    /// its size. A live attempt is stopped first.
    pub fn roll_back(&self, name: &str, options: &RollbackOptions) -> Result<RolledBack> {
        let name = Name::new(name)?;
        self.recover()?;
        if options.to == Some(0) {
            return Err(Error::usage("runs and checkpoints are counted from 1")
                .with_hint("discard the attempt to be rid of them all"));
        }
        if options.to.is_some() && !options.paths.is_empty() {
            return Err(Error::usage("a return to an earlier run takes no paths").with_hint("give one or the other"));
        }
        let outside_build = self.warn_of_outside_build(&name);
        if let Some(to) = options.to
            && let Some(mut server) = self.connect_to_live(&name)?
        {
            server.ask(&Request::Return { to, stop: options.stop, no_trash: options.no_trash })?;
            return Ok(RolledBack {
                in_trash: !options.no_trash,
                paths: Vec::new(),
                warnings: Vec::from_iter(outside_build),
            });
        }
        let mut warnings =
            self.stop(name.as_str(), &StopOptions { unless_attached: !options.stop })?.unwrap_or_default();
        warnings.extend(outside_build);
        if !options.paths.is_empty() {
            let (paths, more) = self.take_out(name.as_str(), &options.paths, !options.no_trash)?;
            return Ok(RolledBack { in_trash: !options.no_trash, paths, warnings: [warnings, more].concat() });
        }
        let (attempt_lock, mut in_trash) = (self.store.lock_kept_attempt(&name)?, !options.no_trash);
        let or_delete = |error: Error| error.with_hint("the attempt is as it was; --no-trash deletes it instead");
        if let Some(run) = options.to {
            in_trash &= attempt_lock.has_gone_on_since(run)?;
            if in_trash {
                attempt_lock.copy_to_trash().map_err(or_delete)?;
            }
            self.rewind_locked(attempt_lock, run)?;
        } else {
            if !options.force {
                check_is_readable(&attempt_lock)?;
            }
            if in_trash { attempt_lock.move_to_trash().map_err(or_delete)? } else { attempt_lock.discard()? }
        }
        warnings.extend(self.prune());
        Ok(RolledBack { in_trash, paths: Vec::new(), warnings })
    }

    /// It reads the attempt only if there is something to warn of.
    fn warn_of_outside_build(&self, name: &Name) -> Option<String> {
        covered::warn_of_outside_build(&self.layout.roots, &self.start)?;
        let work = Work::from_manifest(self.store.peek_running(name).ok()?.0).ok()?;
        let roots = Vec::from_iter(work.changes.roots.iter().map(|changes| changes.root.path().into()));
        covered::warn_of_outside_build(&roots, &self.start).filter(|_| work.history.sandbox.is_none())
    }

    /// Returns the kept attempt `name` to the end of its `run`th run, counting from 1. The trash gets it as it is now.
    pub fn rewind(&self, name: &str, run: usize) -> Result<()> {
        self.roll_back(name, &RollbackOptions { to: Some(run), ..RollbackOptions::default() }).map(drop)
    }

    /// Makes a discarded attempt kept again, and returns its name. `reference` is `NAME` for the latest of that name
    /// that changed something, or `NAME~N` as [`Self::history`] gives it.
    pub fn restore(&self, reference: &str, options: &RestoreOptions) -> Result<String> {
        let new_name = options.new_name.as_deref().map(Name::new).transpose()?;
        let entries = match Reference::parse(reference)? {
            Reference::Name(name) => self.trashed(&name)?,
            Reference::Trashed(name, newer) => self.trashed(&name)?.into_iter().skip(newer).take(1).collect(),
            Reference::Commit(_) => {
                return Err(Error::usage(format!(
                    "{reference} is a commit, and only a discarded attempt can be restored"
                ))
                .with_hint(format!("`overlay-run undo {reference}` reverses it")));
            }
        };
        let Some(entry) = entries.iter().find(|entry| entry.has_changes) else {
            let message = match entries.is_empty() {
                true => format!("this tree's trash has no attempt named {reference}"),
                false => format!("{reference} changed nothing, so there is nothing to restore"),
            };
            return Err(Error::failed(message).with_hint("`overlay-run log --all` shows the attempts that have ended"));
        };
        self.recover()?;
        let name = new_name.unwrap_or_else(|| entry.name.clone());
        self.finish_trashed(entry)?;
        self.store.restore(entry, &name)?;
        Ok(name.to_string())
    }
}

/// Fails if the attempt is damaged or too new. One whose summary is current has not changed since we wrote it.
fn check_is_readable(attempt_lock: &AttemptLock) -> Result<()> {
    if StoredReport::in_folder(attempt_lock.folder()).is_none() {
        attempt_lock.load()?.map(Work::from_manifest).transpose()?;
    }
    Ok(())
}
