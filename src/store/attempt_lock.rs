//! The exclusive lock on one attempt's folder, and the reads and writes that need it.
//!
//! The lock is a `flock` on the folder itself, and whoever removes a folder holds it. So a lock is valid only if the
//! folder is still at its path once the lock is taken. A folder is renamed before it is emptied, so no log
//! outlives its content files.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::home::HomeLog;
use super::log::{MarkKind, NEW_LOG, Notes};
use super::manifest::{CONTENTS, Manifest};
use super::run_writer::{Appender, RunWriter, unwritable};
use super::stored_runs::{Status, Which};
use super::{
    LIVE_SOCKET, Name, PENDING, RUN_SOCKET, Store, Summary, make_private, no_such_number, not_kept, pending_marker,
};
use crate::change::{RelPath, Root};
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;
use crate::sys::stat::Time;
use crate::sys::xattr::{DEFAULT_ACL, has_default_acl};

const SCRATCH: &str = "scratch";
/// What a program of format 1 may have left.
const NEW_MANIFEST: &str = "manifest.new";
/// Starts the name of a folder that is being removed. No attempt's name can start so.
pub const DISCARDED: &str = ".discarded.";
/// How often to retry a held lock. Listing and sweeping hold it briefly, which must not be reported as "in use".
const LOCK_RETRIES: u32 = 20;
/// The same for the turn to end dead runs. After these ten seconds, a process goes on without it.
const RECOVERY_RETRIES: u32 = 2000;
/// The same for a large run in the trash: two minutes.
const ENDING_RETRIES: u32 = 24_000;

/// An attempt's folder, which nobody else can use until this is dropped.
#[derive(Debug)]
pub struct AttemptLock {
    store: Store,
    name: Name,
    locked: LockedFolder,
    contents: Dir,
    writer: Arc<Mutex<RunWriter>>,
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

    pub(super) fn is_committing(&self, name: &Name) -> bool {
        self.commits_dir().join(PENDING).join(pending_marker(name)).exists()
    }

    fn unwritable(&self, cause: io::Error) -> Error {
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
        let path = self.scratch_path();
        make_private(&path).map_err(|error| self.store.unwritable(error))?;
        Ok(path)
    }

    /// Where [`Self::scratch`] is, or would be made.
    pub fn scratch_path(&self) -> PathBuf {
        self.locked.path.join(SCRATCH)
    }

    /// A number above that of every content file.
    pub fn next_content_number(&self) -> Result<u64> {
        let names = self.contents.list(b"").context(|| format!("cannot read the attempt {}", self.name))?;
        let numbers = names.iter().filter_map(|name| str::from_utf8(name).ok()?.parse::<u64>().ok());
        Ok(numbers.max().unwrap_or(0).saturating_add(1))
    }

    /// Whether it has a kept run.
    pub fn is_kept(&self) -> Result<bool> {
        Ok(self.is_present()? && self.writer.lock().status()?.is_kept())
    }

    /// Whether it has gone on since the run or checkpoint `number`, or may have.
    pub fn has_gone_on_since(&self, number: usize) -> Result<bool> {
        let Status { numbers, is_unreadable, .. } = self.writer.lock().status()?;
        if numbers != number || is_unreadable {
            return Ok(numbers > number || is_unreadable);
        }
        let changes = |manifest: Option<Manifest>| manifest.map(|manifest| manifest.changes);
        Ok(changes(self.load_run(number)?) != changes(self.load()?))
    }

    /// The latest kept run; `None` if there is none.
    pub fn load(&self) -> Result<Option<Manifest>> {
        if self.is_present()? { self.writer.lock().load(&self.store.tree) } else { Ok(None) }
    }

    /// The run or checkpoint numbered `count`, from 1; `None` if there are fewer.
    pub fn load_run(&self, count: usize) -> Result<Option<Manifest>> {
        self.writer.lock().read(Which::Run(count), &self.store.tree)
    }

    /// The last state that was logged, even by the unfinished run.
    pub fn load_latest(&self) -> Result<Option<Manifest>> {
        self.writer.lock().read(Which::Latest, &self.store.tree)
    }

    /// The last whole state of a run that died, and the time of that; `None` if there is no such run. The run stays
    /// until it is saved.
    pub fn load_dead_run(&self) -> Result<Option<(Manifest, Time)>> {
        let mut writer = self.writer.lock();
        if writer.owns_run || !writer.status()?.is_unfinished {
            return Ok(None);
        }
        let _ = [LIVE_SOCKET, RUN_SOCKET].map(|socket| fs::remove_file(self.folder().join(socket)));
        writer.read_dead_run(&self.store.tree)
    }

    /// Has the release of the lock drop the run that died.
    pub fn drop_dead_run(&self) {
        self.writer.lock().owns_run = true;
    }

    /// Logs `manifest` as the state of the unfinished run, and begins that run if need be. It does not sync.
    pub fn log(&self, manifest: &Manifest) -> Result<()> {
        self.prepare_to_write(manifest)?;
        self.writer.lock().write(manifest, false)
    }

    /// Begins the unfinished run with these notes, and with the changes of the last kept run. It does not sync.
    pub fn log_notes(&self, notes: &Notes, unfinished: &[u8]) -> Result<()> {
        self.writer.lock().owns_run = true;
        self.appender().append(|batch| batch.set_notes(notes).and_then(|()| batch.set_unfinished(unfinished))).map(drop)
    }

    /// Returns a handle for appending to the unfinished run. It is void once a whole manifest is logged or saved.
    pub fn appender(&self) -> Appender {
        Appender::new(&self.writer)
    }

    /// Has the unfinished run take no number when it is kept.
    pub fn take_no_number(&self) {
        self.writer.lock().ends_as = MarkKind::Stop;
    }

    /// From now on, keeps room in reserve for the log, so that the run can be kept on a full disk.
    pub fn reserve_room(&self) {
        self.writer.lock().reserves = true;
    }

    /// Ends the run with `manifest`, and keeps it. Once this returns, it survives a power cut.
    pub fn save(&self, manifest: &Manifest) -> Result<()> {
        self.prepare_to_write(manifest)?;
        self.writer.lock().keep(manifest)
    }

    /// Ends the run with `manifest`, on its way to another folder. If the attempt has no kept run, this becomes one, so
    /// the whole folder can be moved. Otherwise only [`Self::share_into`] sees it, and releasing the lock drops it.
    pub fn save_unsynced(&self, manifest: &Manifest) -> Result<()> {
        self.prepare_to_write(manifest)?;
        self.writer.lock().end(manifest)
    }

    /// Makes the empty `folder` an attempt's folder with the same runs and home. It copies no contents, and does not sync.
    pub fn share_into(&self, folder: &Path) -> Result<()> {
        self.writer.lock().share_into(folder).and_then(|()| HomeLog::share(self.folder(), folder))
    }

    /// Makes durable what [`Self::save_unsynced`] or [`Self::share_into`] left in this folder.
    pub fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.locked.lock).map_err(|error| self.store.unwritable(error.into()))
    }

    /// Has the release of the lock leave the unfinished run in place, as if this process had died.
    pub fn abandon_run(&self) {
        self.writer.lock().owns_run = false;
    }

    /// Whether its run is one that [`Self::load_dead_run`] gave.
    pub(super) fn is_recovering(&self) -> bool {
        self.writer.lock().died_at.is_some()
    }

    /// Whether it has an unfinished run that releasing the lock would leave in place.
    pub fn has_abandoned_run(&self) -> bool {
        let writer = self.writer.lock();
        !writer.owns_run && writer.status().is_ok_and(|status| status.is_unfinished)
    }

    /// Whether it has no kept run, and an unfinished one that is this process's.
    pub fn has_only_own_run(&self) -> bool {
        let writer = self.writer.lock();
        writer.owns_run && writer.status().is_ok_and(|status| status.has_only_unfinished_run())
    }

    /// Returns the attempt to the run or checkpoint numbered `count`. If `replacement` is given, that is its state then.
    pub fn truncate_runs(&self, count: usize, replacement: Option<&Manifest>) -> Result<()> {
        let mut writer = self.writer.lock();
        let Status { numbers, is_unreadable, .. } = writer.status()?;
        if count > numbers && !is_unreadable {
            return Err(no_such_number(&self.name, count, numbers));
        }
        // It has the command of the last run, which may be the very thing that is to go.
        Summary::remove(self.folder());
        writer.rewind(count, replacement)
    }

    fn prepare_to_write(&self, manifest: &Manifest) -> Result<()> {
        if !self.is_present()? {
            return Err(self.store.unwritable(Errno::NOENT.into()));
        }
        // The tree may have moved already.
        let root = Root::at(&self.store.tree).ok().or_else(|| Some(manifest.changes.roots.first()?.root.clone()));
        if let Some(Err(error)) = root.map(|root| self.store.remember_path(&root)) {
            tracing::debug!("the attempt will not follow the tree if that moves: {error}");
        }
        Ok(())
    }

    fn is_present(&self) -> Result<bool> {
        self.locked.is_at_its_path().context(|| format!("cannot read the attempt {}", self.name))
    }

    /// Releases the lock. That drops the unfinished run, and removes the files that no kept run needs.
    pub fn release(mut self) -> Result<()> {
        self.clean_up_now()
    }

    /// As [`Self::release`], but holds the lock until it is dropped.
    pub fn clean_up_now(&mut self) -> Result<()> {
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
        let mut writer = self.writer.lock();
        let status = writer.status()?;
        if status.is_unfinished && !writer.owns_run {
            return Ok(());
        }
        if !status.is_kept() {
            return self.locked.remove().context(doing);
        }
        let folder = Dir::open(&self.locked.path).context(doing)?;
        [SCRATCH, NEW_LOG, NEW_MANIFEST]
            .iter()
            .try_for_each(|name| remove_all(&folder, name.as_bytes()))
            .context(doing)?;
        let (held, names) = (writer.drop_unfinished_run()?, self.contents.list(b"").context(doing)?);
        let mut unheld = names.into_iter().filter_map(RelPath::new).filter(|name| !held.contains(name));
        unheld.try_for_each(|name| remove_all(&self.contents, &name)).context(doing)
    }
}

impl Drop for AttemptLock {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abandon_run();
        }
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

    fn remove(&self) -> io::Result<()> {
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
