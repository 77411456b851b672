//! The exclusive lock on one attempt's folder, and the reads and writes that need it.

mod acquire;
mod folder;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;

pub use self::folder::DISCARDED;
use self::folder::LockedFolder;
use super::home::HomeLog;
use super::log::{MarkKind, NEW_LOG, Notes};
use super::manifest::Manifest;
use super::run_writer::{Appender, RunWriter};
use super::stored_runs::{Status, Which};
use super::{LIVE_SOCKET, Name, RUN_SOCKET, Store, Summary, make_private, no_such_number};
use crate::change::{RelPath, Root};
use crate::error::{Context, Result};
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;
use crate::sys::stat::Time;

const SCRATCH: &str = "scratch";
/// What a program of format 1 may have left.
const NEW_MANIFEST: &str = "manifest.new";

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
