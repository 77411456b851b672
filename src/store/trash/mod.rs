//! The trash: attempts that were rolled back, until they are restored or retention removes them.
//!
//! An entry is named `TIME-BYTES-NAME`, so listing the trash opens none. It is the attempt's own folder, moved here by
//! one rename. For an attempt that changed nothing it is a single file, and BYTES is `none`.

mod deleter;
mod summary;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde_bytes::Bytes;

pub use self::summary::Summary;
use self::summary::disk_usage;
use super::format::{self, Magic};
use super::{AttemptLock, Name, Store, make_private};
use crate::change::Root;
use crate::error::{Context, Result};
use crate::sys::stat::Time;

const NOTE_MAGIC: &Magic = b"OVRUNEND";
const NO_CHANGES: &str = "none";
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
    pub path: PathBuf,
}

impl Trashed {
    fn parse(path: PathBuf) -> Option<Self> {
        let (seconds, rest) = path.file_name()?.to_str()?.split_once('.')?;
        let (nanos, rest) = rest.split_once('-')?;
        let (bytes, name) = rest.split_once('-')?;
        let (at, has_changes) =
            (Time { seconds: seconds.parse().ok()?, nanos: nanos.parse().ok()? }, bytes != NO_CHANGES);
        let bytes = if has_changes { bytes.parse().ok()? } else { ONE_BLOCK };
        Some(Self { name: Name::new(name).ok()?, at, bytes, has_changes, path })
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

    /// Measures `entry` again, after a part of it was removed.
    pub fn resize_in_trash(&self, entry: &Trashed) -> io::Result<Trashed> {
        let bytes = disk_usage(&entry.path)?;
        let path = self.trash_dir().join(entry_name(entry.at, bytes, &entry.name));
        fs::rename(&entry.path, &path).map(|()| Trashed { bytes, path, ..entry.clone() })
    }

    /// Records how an attempt without changes ended.
    pub fn note_in_trash(&self, name: &Name, note: &[u8]) -> io::Result<()> {
        let path = self.prepare_trash()?.join(entry_name(Time::now(), NO_CHANGES, name));
        format::write(File::create_new(&path)?, NOTE_MAGIC, &Bytes::new(note))
            .inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Renames `folder`, which holds the attempt `name`, into the trash. Nothing is synced.
    fn put_in_trash(&self, folder: &Path, name: &Name) -> io::Result<()> {
        let bytes = Summary::read(folder).map_or_else(|| disk_usage(folder), |summary| Ok(summary.bytes))?;
        fs::rename(folder, self.prepare_trash()?.join(entry_name(Time::now(), bytes, name)))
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
    /// Moves the attempt to the trash, which frees its name. Nothing is synced. Only drop the lock afterwards.
    pub fn move_to_trash(&self) -> Result<()> {
        let moved = self.store().put_in_trash(self.folder(), self.name());
        moved.context(|| format!("cannot move the attempt {} to the trash", self.name()))
    }
}
