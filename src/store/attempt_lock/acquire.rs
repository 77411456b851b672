//! The ways to lock an attempt: a new one, a kept one, one in the trash, or one whose run died.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::Mode;
use rustix::io::Errno;

use super::AttemptLock;
use super::folder::{DISCARDED, LockedFolder};
use crate::error::{Context, Error, Result};
use crate::store::manifest::CONTENTS;
use crate::store::run_writer::{RunWriter, unwritable};
use crate::store::stored_runs::Status;
use crate::store::{LIVE_SOCKET, Name, PENDING, Store, make_private, not_kept, pending_marker};
use crate::sys::dir::Dir;
use crate::sys::xattr::{DEFAULT_ACL, has_default_acl};

/// How often to retry a held lock. Listing and sweeping hold it briefly, which must not be reported as "in use".
const LOCK_RETRIES: u32 = 20;
/// The same for the turn to end dead runs. After these ten seconds, a process goes on without it.
const RECOVERY_RETRIES: u32 = 2000;
/// The same for a large run in the trash: two minutes.
const ENDING_RETRIES: u32 = 24_000;

impl Store {
    /// Locks the attempt `name`, making it if need be, or a new attempt with a name of our choosing.
    pub fn lock_attempt(&self, name: Option<&Name>) -> Result<AttemptLock> {
        let mut taken = 0;
        loop {
            let chosen = name.cloned().unwrap_or_else(|| Name::random(taken));
            taken += 1;
            match rustix::fs::mkdir(self.attempts_dir().join(chosen.as_str()), Mode::RWXU) {
                Err(Errno::EXIST) if name.is_none() => continue,
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(self.unwritable(error.into())),
            }
            if let Some(attempt_lock) = self.try_lock_attempt(chosen)? {
                return Ok(attempt_lock);
            }
        }
    }

    /// Locks an attempt that was kept, or whose run died.
    pub fn lock_kept_attempt(&self, name: &Name) -> Result<AttemptLock> {
        let attempt_lock = self.try_lock_attempt(name.clone())?.ok_or_else(|| not_kept(name))?;
        let is_empty = attempt_lock.writer.lock().status()?.is_empty();
        if is_empty { Err(not_kept(name)) } else { Ok(attempt_lock) }
    }

    /// Locks an attempt's folder that is not among the attempts, such as one in the trash. Dropping the lock removes
    /// nothing. Returns `None` if the folder is missing.
    pub fn lock_folder(&self, path: &Path, name: Name) -> Result<Option<AttemptLock>> {
        self.lock_folder_within(path, name, LOCK_RETRIES)
    }

    /// As [`Self::lock_folder`], but waits for any other process that is ending the run in it.
    pub fn lock_folder_patiently(&self, path: &Path, name: Name) -> Result<Option<AttemptLock>> {
        self.lock_folder_within(path, name, ENDING_RETRIES)
    }

    fn lock_folder_within(&self, path: &Path, name: Name, retries: u32) -> Result<Option<AttemptLock>> {
        let Some(locked) = self.wait_for(path, &name, retries)? else { return Ok(None) };
        let mut attempt_lock = self.with_lock(name, locked)?;
        attempt_lock.finished = true;
        Ok(Some(attempt_lock))
    }

    /// Locks, one at a time, each attempt whose run died. It leaves out any that cannot be locked.
    ///
    /// It first waits for any other process that is ending dead runs. Those would otherwise look as if they were running.
    pub fn lock_dead_runs(&self) -> Result<impl Iterator<Item = AttemptLock>> {
        let path_of = move |name: &Name| self.attempts_dir().join(name.as_str());
        let is_unfinished = move |name: &Name| {
            Dir::open(&path_of(name)).and_then(|folder| Status::of(&folder)).is_ok_and(|it| it.is_unfinished)
        };
        let names = Vec::from_iter(self.names()?.into_iter().filter(is_unfinished));
        let turn = (!names.is_empty()).then(|| LockedFolder::take(&self.attempts_dir(), RECOVERY_RETRIES));
        Ok(names.into_iter().filter_map(move |name| {
            let _turn = &turn;
            let locked =
                (!self.is_locked(&name)).then(|| LockedFolder::take(&path_of(&name), LOCK_RETRIES).ok())???;
            (is_unfinished(&name) && !self.is_committing(&name)).then(|| self.with_lock(name, locked).ok())?
        }))
    }

    /// Removes the folders of runs that died before they logged anything. Returns how many it removed.
    pub fn sweep(&self) -> Result<usize> {
        let mut swept = 0;
        for entry in self.entries()? {
            let path = self.attempts_dir().join(&entry);
            let mut sweep = || -> io::Result<()> {
                let dead =
                    || Ok::<_, io::Error>(entry.starts_with(DISCARDED) || Status::of(&Dir::open(&path)?)?.is_empty());
                if dead()?
                    && let Some(locked) = LockedFolder::take(&path, 0)?
                    && dead()?
                {
                    locked.remove()?;
                    swept += 1;
                }
                Ok(())
            };
            match sweep() {
                Err(error)
                    if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::AGAIN | Errno::NOTDIR)) => {}
                done => done.context(|| format!("cannot remove {}", path.display()))?,
            }
        }
        Ok(swept)
    }

    /// Locks the attempt's folder; `None` if it is missing, or was removed while we waited.
    fn try_lock_attempt(&self, name: Name) -> Result<Option<AttemptLock>> {
        let Some(locked) = self.wait_for(&self.attempts_dir().join(name.as_str()), &name, LOCK_RETRIES)? else {
            return Ok(None);
        };
        if self.is_committing(&name) {
            return Err(Error::failed(format!("a commit of the attempt {name} has not finished"))
                .with_hint("run `overlay-run recover`, then try again"));
        }
        self.with_lock(name, locked).map(Some)
    }

    fn wait_for(&self, path: &Path, name: &Name, retries: u32) -> Result<Option<LockedFolder>> {
        LockedFolder::take(path, retries).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock if path.join(LIVE_SOCKET).exists() => {
                Error::failed(format!("the attempt {name} is live")).with_hint(format!(
                    "`overlay-run exec {name} -- COMMAND` runs a command in it, and `overlay-run stop {name}` keeps it"
                ))
            }
            io::ErrorKind::WouldBlock => Error::failed(format!("the attempt {name} is in use by another overlay-run"))
                .with_hint("wait for that one to end, or choose another name"),
            _ => self.unwritable(error),
        })
    }

    fn with_lock(&self, name: Name, locked: LockedFolder) -> Result<AttemptLock> {
        let contents = open_contents(&locked.path.join(CONTENTS)).map_err(|error| self.unwritable(error))?;
        let folder = Dir::open(&locked.path).map_err(|error| self.unwritable(error))?;
        let writer = Arc::new(Mutex::new(RunWriter::new(folder, locked.path.clone())));
        Ok(AttemptLock { store: self.clone(), name, locked, contents, writer, finished: false })
    }

    pub(in crate::store) fn is_committing(&self, name: &Name) -> bool {
        self.commits_dir().join(PENDING).join(pending_marker(name)).exists()
    }

    pub(super) fn unwritable(&self, cause: io::Error) -> Error {
        unwritable(&self.state_dir)(cause)
    }
}

/// Opens the content directory, making it if need be. Its default ACL is removed, because content files can be
/// hard-linked into the tree and must not inherit one.
fn open_contents(path: &Path) -> io::Result<Dir> {
    make_private(path)?;
    let dir = Dir::open(path)?;
    if has_default_acl(&dir) {
        rustix::fs::removexattr(path, DEFAULT_ACL)?;
    }
    Ok(dir)
}
