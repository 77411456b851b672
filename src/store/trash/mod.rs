//! The trash: attempts that were rolled back, until they are restored or retention removes them.
//!
//! An entry is named `TIME-BYTES-NAME`, so listing the trash opens none. It is the attempt's own folder, moved here by
//! one rename. For an attempt that changed nothing it is a single file, and BYTES is `none`. BYTES ends in `t` once
//! the entry has been trimmed.
//!
//! A large run may arrive unfinished, just as it was logged. It is ended when it is first read. Its BYTES
//! ends in `e` while that is only an estimate.

mod deleter;
mod summary;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;
use serde_bytes::Bytes;

pub use self::summary::Summary;
use self::summary::{disk_usage, size_of_contents, size_of_files};
use super::format::{self, Magic};
use super::stored_runs::{Status, Which};
use super::{AttemptLock, Manifest, Name, Store, make_private};
use crate::change::Root;
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

const NOTE_MAGIC: &Magic = b"OVRUNEND";
const NO_CHANGES: &str = "none";
const TRIMMED: char = 't';
const ESTIMATED: char = 'e';
/// What an entry without changes is taken to cost.
const ONE_BLOCK: u64 = 4096;

/// An entry of the trash.
#[derive(Clone, Debug)]
pub struct Trashed {
    pub name: Name,
    /// When it was discarded.
    pub at: Time,
    /// The space that it takes.
    pub bytes: u64,
    /// Whether it is an attempt's folder. If not, it is only a note of how the attempt ended.
    pub has_changes: bool,
    /// Whether retention has already taken from it all that it can, short of removing it.
    pub is_trimmed: bool,
    /// Whether `bytes` is only an estimate, which may be far off.
    pub is_estimated: bool,
    pub path: PathBuf,
}

impl Trashed {
    fn parse(path: PathBuf) -> Option<Self> {
        let (seconds, rest) = path.file_name()?.to_str()?.split_once('.')?;
        let (nanos, rest) = rest.split_once('-')?;
        let (bytes, name) = rest.split_once('-')?;
        let (at, has_changes) =
            (Time { seconds: seconds.parse().ok()?, nanos: nanos.parse().ok()? }, bytes != NO_CHANGES);
        let (is_trimmed, is_estimated) = (bytes.ends_with(TRIMMED), has_changes && bytes.ends_with(ESTIMATED));
        let bytes = if has_changes { bytes.trim_end_matches([TRIMMED, ESTIMATED]).parse().ok()? } else { ONE_BLOCK };
        Some(Self { name: Name::new(name).ok()?, at, bytes, has_changes, is_trimmed, is_estimated, path })
    }

    /// Whether its run went to the trash unfinished, and nobody has ended it yet.
    pub fn is_unfinished(&self) -> bool {
        let status = || Dir::open(&self.path).and_then(|folder| Status::of(&folder));
        self.has_changes && status().is_ok_and(|status| status.has_only_unfinished_run())
    }

    /// The note of an entry without changes.
    pub fn note(&self) -> Result<Option<Vec<u8>>> {
        Ok(format::read::<serde_bytes::ByteBuf>(&self.path, NOTE_MAGIC)?.map(serde_bytes::ByteBuf::into_vec))
    }
}

fn entry_name(at: Time, bytes: impl std::fmt::Display, name: &Name) -> String {
    format!("{}.{:09}-{bytes}-{name}", at.seconds.max(0), at.nanos)
}

impl Store {
    fn trash_dir(&self) -> PathBuf {
        self.folder.join("trash")
    }

    /// The entries of the trash, newest first.
    pub fn trash(&self) -> Result<Vec<Trashed>> {
        let dir = self.trash_dir();
        let paths = match fs::read_dir(&dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => {
                entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
            }
        };
        let paths = paths.context(|| format!("cannot list {}", dir.display()))?;
        let mut entries = Vec::from_iter(paths.into_iter().filter_map(Trashed::parse));
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.at));
        Ok(entries)
    }

    /// As [`Self::peek_folder`], but an entry that is unfinished gives the last state that was logged.
    pub fn peek_trashed(&self, entry: &Trashed) -> Result<(Manifest, Dir)> {
        let logged = entry.is_unfinished().then(|| self.read_folder(&entry.path, Which::Latest)).transpose()?;
        logged.flatten().map_or_else(|| self.peek_folder(&entry.path), Ok)
    }

    /// Takes `entry` out of the trash, for [`Self::delete_later`]. Returns `false` if it is gone, or is being restored.
    pub fn remove_from_trash(&self, entry: &Trashed) -> io::Result<bool> {
        let lock = match File::open(&entry.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            lock => lock?,
        };
        if lock.try_lock().is_err() {
            return Ok(false);
        }
        self.delete_later(&entry.path)
    }

    /// Locks `entry`, calls `trim` with it, and measures it again. Returns `None` if it is gone or in use.
    ///
    /// It is marked as trimmed even if `trim` fails, so that a damaged entry is not read at the end of every attempt.
    pub fn trim_in_trash(&self, entry: &Trashed, trim: impl FnOnce(&mut AttemptLock) -> Result<()>) -> Option<Trashed> {
        let mut attempt_lock = self.lock_folder(&entry.path, entry.name.clone()).ok()??;
        if let Err(error) = trim(&mut attempt_lock) {
            tracing::debug!("{} may stay whole in the trash: {error}", entry.name);
        }
        Some(self.rename_by_size(entry, true))
    }

    /// Replaces the estimate of the size of `entry`. Returns `None` if it is gone or in use.
    pub fn measure_in_trash(&self, entry: &Trashed) -> Option<Trashed> {
        let _locked = self.lock_folder(&entry.path, entry.name.clone()).ok()??;
        Some(self.rename_by_size(entry, false))
    }

    fn rename_by_size(&self, entry: &Trashed, is_trimmed: bool) -> Trashed {
        let bytes = disk_usage(&entry.path).unwrap_or(entry.bytes);
        let size = format!("{bytes}{}", String::from_iter(is_trimmed.then_some(TRIMMED)));
        let path = self.trash_dir().join(entry_name(entry.at, size, &entry.name));
        let path = if fs::rename(&entry.path, &path).is_ok() { path } else { entry.path.clone() };
        Trashed { bytes, is_trimmed, is_estimated: false, path, ..entry.clone() }
    }

    /// Records how an attempt without changes ended.
    pub fn note_in_trash(&self, name: &Name, note: &[u8]) -> io::Result<()> {
        let path = self.prepare_trash()?.join(entry_name(Time::now(), NO_CHANGES, name));
        format::write(File::create_new(&path)?, NOTE_MAGIC, &Bytes::new(note))
            .inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Renames `folder`, which holds the attempt `name`, into the trash. Nothing is synced.
    fn put_in_trash(&self, folder: &Path, name: &Name, bytes: impl std::fmt::Display) -> io::Result<PathBuf> {
        let path = self.prepare_trash()?.join(entry_name(Time::now(), bytes, name));
        fs::rename(folder, &path).map(|()| path)
    }

    fn prepare_trash(&self) -> io::Result<PathBuf> {
        if let Err(error) = Root::at(&self.tree).and_then(|root| self.remember_path(&root)) {
            tracing::debug!("the trash will not follow the tree if that moves: {error}");
        }
        let dir = self.trash_dir();
        make_private(&dir).map(|()| dir)
    }
}

impl AttemptLock {
    /// Moves a kept attempt to the trash, which frees its name.
    pub fn move_to_trash(self) -> Result<()> {
        let (store, folder) = (self.store(), self.folder());
        let bytes = Summary::read(folder).map_or_else(|| disk_usage(folder), |summary| Ok(summary.bytes));
        bytes.and_then(|bytes| store.put_in_trash(folder, self.name(), bytes)).context(|| self.cannot_move())?;
        // The move stands either way, and after a power cut the attempt is whole in one place or the other.
        if let Err(error) = sync_folders([&store.folder, &store.trash_dir(), &store.attempts_dir()]) {
            tracing::warn!("cannot sync the trash: {error}");
        }
        Ok(())
    }

    /// Ends the unfinished run with `manifest`, and puts it in the trash with `note` in its summary. If the attempt has
    /// kept runs, it stays, and the trash gets an attempt that shares them. Nothing is synced.
    pub fn trash_run(&self, manifest: &Manifest, note: Vec<u8>) -> Result<()> {
        let (store, was_kept) = (self.store(), self.is_kept()?);
        let (folder, bytes) = if was_kept {
            let folder = self.save_unsynced(manifest).and_then(|()| self.share())?;
            let bytes = disk_usage(&folder).context(|| self.cannot_move())?;
            (folder, bytes)
        } else {
            // Between the save and the rename it counts as kept, so all that takes time comes before.
            let measured = store.delete_later(&self.scratch_path()).and_then(|_| size_of_contents(self.folder()));
            let contents = measured.context(|| self.cannot_move())?;
            self.save_unsynced(manifest)?;
            (self.folder().into(), contents + size_of_files(self.folder()).unwrap_or(0))
        };
        let moved = store.put_in_trash(&folder, self.name(), bytes);
        // Nobody chose to discard a run that died, and nobody would be told. So that one stays.
        if moved.is_err() && (was_kept || !self.is_recovering()) {
            let _ = store.delete_later(&folder);
        }
        self.summarise_entry(moved, bytes, note)
    }

    /// Moves an attempt that has only an unfinished run to the trash, as it is. Its content files take about `contents`
    /// bytes. Of its scratch folder, only `needed` goes with it. Nothing is synced.
    pub fn trash_unfinished_run(&self, contents: u64, needed: &str, note: Vec<u8>) -> Result<()> {
        let (store, scratch) = (self.store(), self.scratch_path());
        for entry in fs::read_dir(&scratch).into_iter().flatten().flatten().filter(|entry| entry.file_name() != needed)
        {
            store.delete_later(&entry.path()).context(|| self.cannot_move())?;
        }
        let bytes =
            [self.folder(), &scratch].into_iter().filter_map(|dir| size_of_files(dir).ok()).sum::<u64>() + contents;
        let moved = store.put_in_trash(self.folder(), self.name(), format!("{bytes}{ESTIMATED}"));
        self.summarise_entry(moved, bytes, note)
    }

    /// Fails if the attempt was not `moved` to the trash. An entry without a summary is only slower to list.
    fn summarise_entry(&self, moved: io::Result<PathBuf>, bytes: u64, note: Vec<u8>) -> Result<()> {
        if let Err(error) = Summary::write_with_size(&moved.context(|| self.cannot_move())?, bytes, note) {
            tracing::debug!("the trash's entry has no summary: {error}");
        }
        Ok(())
    }

    /// Puts an attempt with the same runs in the trash, and syncs it.
    pub fn copy_to_trash(&self) -> Result<()> {
        let folder = self.share()?;
        let copied = disk_usage(&folder).and_then(|bytes| self.store().put_in_trash(&folder, self.name(), bytes));
        copied.context(|| self.cannot_move()).and_then(|_| self.sync())
    }

    /// Makes an attempt with the same runs. It is in the scratch folder, so a crash leaves nothing to clean up.
    fn share(&self) -> Result<PathBuf> {
        let scratch = self.scratch()?;
        let folder = tempfile::tempdir_in(&scratch).context(|| self.cannot_move())?.keep();
        self.share_into(&folder).map(|()| folder)
    }

    fn cannot_move(&self) -> String {
        format!("cannot move the attempt {} to the trash", self.name())
    }
}

impl Store {
    /// Makes `entry` the kept attempt `name`. It is synced before it is renamed, so a kept attempt is always durable.
    pub fn restore(&self, entry: &Trashed, name: &Name) -> Result<()> {
        let gone = || {
            Error::failed(format!("{} has just left the trash", entry.name))
                .with_hint("`overlay-run log --all` shows what is there")
        };
        let taken = || {
            Error::failed(format!("this tree already has an attempt named {name}"))
                .with_hint("give the restored one another name with `--as NEW`")
        };
        let attempt_lock = self.lock_folder(&entry.path, entry.name.clone())?.ok_or_else(gone)?;
        let to = self.attempts_dir().join(name.as_str());
        // A run that died before it logged anything does not hold on to its name.
        self.sweep()?;
        if to.exists() || self.is_committing(name) {
            return Err(taken());
        }
        self.peek_folder(&entry.path)?;
        attempt_lock.sync()?;
        let renamed = match rustix::fs::renameat_with(CWD, &entry.path, CWD, &to, RenameFlags::NOREPLACE) {
            Err(Errno::INVAL | Errno::NOSYS) => rustix::fs::rename(&entry.path, &to),
            renamed => renamed,
        };
        match renamed {
            Err(Errno::EXIST | Errno::NOTEMPTY) => return Err(taken()),
            renamed => renamed.context(|| format!("cannot restore {}", entry.name))?,
        }
        let synced = sync_folders([&self.attempts_dir(), &self.trash_dir()]);
        synced.context(|| format!("{name} is kept again, but that may not survive a power cut"))
    }
}

fn sync_folders<const N: usize>(folders: [&Path; N]) -> io::Result<()> {
    folders.into_iter().try_for_each(|folder| File::open(folder)?.sync_all())
}
