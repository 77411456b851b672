//! Locks and removes an attempt's folder.
//!
//! The lock is a `flock` on the folder itself, and whoever removes a folder holds it. So a lock is valid only if the
//! folder is still at its path once the lock is taken. A folder is renamed before it is emptied, so no log
//! outlives its content files.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::store::stored_runs::Status;
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;

/// Starts the name of a folder that is being removed. No attempt's name can start so.
pub const DISCARDED: &str = ".discarded.";

/// A locked folder.
#[derive(Debug)]
pub struct LockedFolder {
    pub path: PathBuf,
    pub lock: File,
}

impl LockedFolder {
    pub fn take(path: &Path, mut retries: u32) -> io::Result<Option<Self>> {
        let lock = match rustix::fs::open(path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            lock => File::from(lock?),
        };
        while let Err(error) = lock.try_lock() {
            if retries == 0 || !matches!(error, TryLockError::WouldBlock) {
                return Err(if let TryLockError::Error(error) = error { error } else { Errno::AGAIN.into() });
            }
            retries -= 1;
            std::thread::sleep(Duration::from_millis(5));
        }
        let locked = Self { path: path.into(), lock };
        Ok(locked.is_at_its_path()?.then_some(locked))
    }

    pub fn is_at_its_path(&self) -> io::Result<bool> {
        match fs::symlink_metadata(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            found => Ok(found?.ino() == self.lock.metadata()?.ino()),
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        if !self.is_at_its_path()? {
            return Ok(());
        }
        let was_kept = Status::of(&Dir::open(&self.path)?)?.is_kept();
        let attempts = Dir::open(self.path.parent().unwrap_or(&self.path))?;
        let discarded = format!("{DISCARDED}{}", self.lock.metadata()?.ino());
        fs::rename(&self.path, self.path.with_file_name(&discarded))?;
        if was_kept {
            attempts.file(b"")?.sync_all()?;
        }
        remove_all(&attempts, discarded.as_bytes())
    }
}

impl Drop for LockedFolder {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = self.lock.unlock();
    }
}
