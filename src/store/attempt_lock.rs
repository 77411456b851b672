//! The exclusive lock on one attempt's folder, and the reads and writes that need it.
//!
//! The lock is a `flock` on the folder itself, and whoever removes a folder holds it. So a lock is valid only if the
//! folder is still at its path once the lock is taken. A folder is renamed before it is emptied, so no manifest
//! outlives its content files.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::manifest::{self, CONTENTS, Manifest, run_file, runs, stored_contents};
use super::{FEW_FILES, Name, PENDING, Store, format, make_private, not_kept, pending_marker};
use crate::change::Root;
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;
use crate::sys::xattr::{DEFAULT_ACL, has_default_acl};

const SCRATCH: &str = "scratch";
const NEW_MANIFEST: &str = "manifest.new";
/// Starts the name of a folder that is being removed. No attempt's name can start so.
pub const DISCARDED: &str = ".discarded.";
/// How often to retry a held lock. Listing and sweeping hold it briefly, which must not be reported as "in use".
const LOCK_RETRIES: u32 = 20;

/// An attempt's folder, which nobody else can use until this is dropped.
#[derive(Debug)]
pub struct AttemptLock {
    store: Store,
    name: Name,
    locked: LockedFolder,
    contents: Dir,
    finished: bool,
}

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

    /// Locks an attempt that was kept.
    pub fn lock_kept_attempt(&self, name: &Name) -> Result<AttemptLock> {
        let attempt_lock = self.try_lock_attempt(name.clone())?.ok_or_else(|| not_kept(name))?;
        let kept = !attempt_lock.locked.runs().context(|| format!("cannot read the attempt {name}"))?.is_empty();
        if kept { Ok(attempt_lock) } else { Err(not_kept(name)) }
    }

    /// Removes the folders of runs that died without keeping anything. Returns how many it removed.
    pub fn sweep(&self) -> Result<usize> {
        let mut swept = 0;
        for entry in self.entries()? {
            let path = self.attempts_dir().join(&entry);
            let mut sweep = || -> io::Result<()> {
                let dead = || Ok::<_, io::Error>(entry.starts_with(DISCARDED) || runs(&Dir::open(&path)?)?.is_empty());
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
        let locked = match LockedFolder::take(&self.attempts_dir().join(name.as_str()), LOCK_RETRIES) {
            Ok(Some(locked)) => locked,
            Ok(None) => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(Error::failed(format!("the attempt {name} is in use by another overlay-run"))
                    .with_hint("wait for that one to end, or choose another name"));
            }
            Err(error) => return Err(self.unwritable(error)),
        };
        if self.is_committing(&name) {
            return Err(Error::failed(format!("a commit of the attempt {name} has not finished"))
                .with_hint("run `overlay-run recover`, then try again"));
        }
        let contents = open_contents(&locked.path.join(CONTENTS)).map_err(|error| self.unwritable(error))?;
        Ok(Some(AttemptLock { store: self.clone(), name, locked, contents, finished: false }))
    }

    fn is_committing(&self, name: &Name) -> bool {
        self.commits_dir().join(PENDING).join(pending_marker(name)).exists()
    }

    fn unwritable(&self, cause: io::Error) -> Error {
        Error::failed(format!("cannot write to the state directory {}: {cause}", self.state_dir.display()))
            .with_hint("free some space with `overlay-run gc`, or set OVERLAY_RUN_STATE_DIR to another directory")
            .with_source(cause)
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

impl AttemptLock {
    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The attempt's folder.
    pub fn folder(&self) -> &Path {
        &self.locked.path
    }

    /// The directory of content files, which are named by decimal numbers.
    pub fn contents(&self) -> &Dir {
        &self.contents
    }

    /// A private folder for logs and the like. It is removed when the lock is released.
    pub fn scratch(&self) -> Result<PathBuf> {
        let path = self.locked.path.join(SCRATCH);
        make_private(&path).map_err(|error| self.store.unwritable(error))?;
        Ok(path)
    }

    /// A number above that of every content file.
    pub fn next_content_number(&self) -> Result<u64> {
        let names = self.contents.list(b"").context(|| format!("cannot read the attempt {}", self.name))?;
        let numbers = names.iter().filter_map(|name| str::from_utf8(name).ok()?.parse::<u64>().ok());
        Ok(numbers.max().unwrap_or(0).saturating_add(1))
    }

    /// The latest run; `None` if the attempt has not been kept.
    pub fn load(&self) -> Result<Option<Manifest>> {
        let present = self.locked.is_at_its_path().context(|| format!("cannot read the attempt {}", self.name))?;
        if present { manifest::latest(&self.locked.path, &self.store.tree) } else { Ok(None) }
    }

    /// Adds a run. Once this returns, it survives a power cut.
    pub fn save(&self, manifest: &Manifest) -> Result<()> {
        // The tree may have moved already.
        let root = Root::at(&self.store.tree).ok().or_else(|| Some(manifest.changes.roots.first()?.root.clone()));
        if let Some(Err(error)) = root.map(|root| self.store.remember_path(&root)) {
            tracing::debug!("the attempt will not follow the tree if that moves: {error}");
        }
        self.write(manifest, None).map_err(|error| self.store.unwritable(error))
    }

    /// The `count`th run, counting from 1; `None` if there are fewer.
    pub fn load_run(&self, count: usize) -> Result<Option<Manifest>> {
        self.number_of(count)?.map_or(Ok(None), |run| manifest::read(&self.locked.path, run, &self.store.tree))
    }

    /// Puts `manifest` in the place of the `count`th run, in one step.
    pub fn replace_run(&self, count: usize, manifest: &Manifest) -> Result<()> {
        self.write(manifest, self.number_of(count)?).map_err(|error| self.store.unwritable(error))
    }

    fn number_of(&self, count: usize) -> Result<Option<u64>> {
        let runs = self.locked.runs().context(|| format!("cannot read the attempt {}", self.name))?;
        Ok(count.checked_sub(1).and_then(|index| runs.get(index).copied()))
    }

    /// Writes the run with this number, or else a new last one.
    fn write(&self, manifest: &Manifest, run: Option<u64>) -> io::Result<()> {
        let LockedFolder { path, lock } = &self.locked;
        if !self.locked.is_at_its_path()? {
            return Err(Errno::NOENT.into());
        }
        let file = File::from(
            Dir::open(path)?.open_with(NEW_MANIFEST.as_bytes(), OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?,
        );
        format::write(&file, Manifest::MAGIC, manifest)?;
        let stored: Vec<_> = stored_contents(&manifest.changes).take(FEW_FILES + 1).collect();
        if stored.len() > FEW_FILES {
            rustix::fs::syncfs(&file)?;
        } else if !stored.is_empty() {
            stored.iter().try_for_each(|content| self.contents.file(content)?.sync_all())?;
            self.contents.file(b"")?.sync_all()?;
        }
        file.sync_all()?;
        let last = self.locked.runs()?.last().copied();
        fs::rename(path.join(NEW_MANIFEST), path.join(run_file(run.unwrap_or(last.unwrap_or(0).saturating_add(1)))))?;
        lock.sync_all()?;
        if last.is_none() {
            // Taking the lock synced nothing, and the parent folders may be new as well.
            path.ancestors().skip(1).take(3).try_for_each(|above| File::open(above)?.sync_all())?;
        }
        Ok(())
    }

    /// Returns the attempt to the end of its `count`th run.
    pub fn truncate_runs(&self, count: usize) -> Result<()> {
        let runs = self.locked.runs().context(|| format!("cannot read the attempt {}", self.name))?;
        let Some(later) = runs.get(count..) else {
            return Err(Error::usage(format!("the attempt {} has no run {count}", self.name))
                .with_hint(format!("its last is run {}", runs.len())));
        };
        // Latest first, so that a crash leaves the end of some run.
        let removed = later.iter().rev().try_for_each(|&run| fs::remove_file(self.locked.path.join(run_file(run))));
        removed.and_then(|()| self.locked.lock.sync_all()).map_err(|error| self.store.unwritable(error))
    }

    /// Releases the lock, and removes the files that no manifest refers to.
    pub fn release(mut self) -> Result<()> {
        self.finished = true;
        self.clean_up()
    }

    /// Removes the attempt.
    pub fn discard(mut self) -> Result<()> {
        self.finished = true;
        self.locked.remove().context(|| format!("cannot remove the attempt {}", self.name))
    }

    fn clean_up(&self) -> Result<()> {
        let doing = || format!("cannot clean up after the attempt {}", self.name);
        if !self.locked.is_at_its_path().context(doing)? || self.store.is_committing(&self.name) {
            return Ok(());
        }
        let runs = self.locked.runs().context(doing)?;
        if runs.is_empty() {
            return self.locked.remove().context(doing);
        }
        let folder = Dir::open(&self.locked.path).context(doing)?;
        [SCRATCH, NEW_MANIFEST].iter().try_for_each(|name| remove_all(&folder, name.as_bytes())).context(doing)?;
        let mut unreferenced: HashSet<_> = self.contents.list(b"").context(doing)?.into_iter().collect();
        for &run in runs.iter().rev() {
            if unreferenced.is_empty() {
                break;
            }
            let manifest = manifest::read(&self.locked.path, run, &self.store.tree)?.unwrap_or_default();
            for content in stored_contents(&manifest.changes) {
                unreferenced.remove(&content[..]);
            }
        }
        unreferenced.iter().try_for_each(|name| remove_all(&self.contents, name)).context(doing)
    }
}

impl Drop for AttemptLock {
    fn drop(&mut self) {
        if !self.finished
            && let Err(error) = self.clean_up()
        {
            tracing::debug!(%error, "left for a later sweep");
        }
    }
}

/// A locked folder.
#[derive(Debug)]
struct LockedFolder {
    path: PathBuf,
    lock: File,
}

impl LockedFolder {
    fn take(path: &Path, mut retries: u32) -> io::Result<Option<Self>> {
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

    fn is_at_its_path(&self) -> io::Result<bool> {
        match fs::symlink_metadata(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            found => Ok(found?.ino() == self.lock.metadata()?.ino()),
        }
    }

    fn runs(&self) -> io::Result<Vec<u64>> {
        if self.is_at_its_path()? { runs(&Dir::open(&self.path)?) } else { Ok(Vec::new()) }
    }

    fn remove(&self) -> io::Result<()> {
        if !self.is_at_its_path()? {
            return Ok(());
        }
        let was_kept = !self.runs()?.is_empty();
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
