//! A small file in an attempt's folder, which saves listing and rollback from reading the attempt.
//!
//! It is only a cache, and is never synced. It records the size and times of the files beside it, and counts as missing
//! once those have changed. So an attempt with a summary is still as the process that wrote the summary left it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use xxhash_rust::xxh3::xxh3_64;

use crate::store::CONTENTS;
use crate::store::format::{self, Magic};
use crate::store::home::HOME;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};
use crate::sys::threads::spread;

const FILE: &str = "summary";
const MAGIC: &Magic = b"OVRUNSUM";

#[derive(Serialize, Deserialize)]
pub struct Summary {
    fingerprint: u64,
    /// The space that the attempt takes.
    pub bytes: u64,
    /// Opaque data of higher modules.
    pub note: ByteBuf,
}

impl Summary {
    /// Describes the attempt in `folder` as it is now.
    pub fn write(folder: &Path, note: Vec<u8>) -> io::Result<()> {
        Self::write_with_size(folder, disk_usage(folder)?, note)
    }

    pub(super) fn write_with_size(folder: &Path, bytes: u64, note: Vec<u8>) -> io::Result<()> {
        let summary = Self { fingerprint: fingerprint(folder)?, bytes, note: note.into() };
        // Truncating or renaming over the old file would make ext4 write the new one out at once.
        Self::remove(folder);
        format::write(File::create(folder.join(FILE))?, MAGIC, &summary)
    }

    /// Removes it, if there is one. Even one that is out of date holds a command line.
    pub fn remove(folder: &Path) {
        let _ = fs::remove_file(folder.join(FILE));
    }

    /// `None` if there is none, or if the attempt has changed since.
    pub fn read(folder: &Path) -> Option<Self> {
        Self::read_even_if_outdated(folder).filter(|summary| fingerprint(folder).ok() == Some(summary.fingerprint))
    }

    pub fn read_even_if_outdated(folder: &Path) -> Option<Self> {
        format::read(&folder.join(FILE), MAGIC).ok()?
    }
}

fn fingerprint(folder: &Path) -> io::Result<u64> {
    let mut sum = 0u64;
    for entry in fs::read_dir(folder)? {
        let (name, found) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
        if found.is_file() && name != FILE {
            let version = (name, found.len(), found.ctime(), found.ctime_nsec());
            sum = sum.wrapping_add(xxh3_64(format!("{version:?}").as_bytes()));
        }
    }
    Ok(sum)
}

/// The space that the attempt in `folder` takes. A file that several attempts share is divided among them.
pub fn disk_usage(folder: &Path) -> io::Result<u64> {
    Ok(size_of_files(folder)? + size_of_contents(folder)?)
}

/// The space that its content files and its kept home take.
pub fn size_of_contents(folder: &Path) -> io::Result<u64> {
    let size = |folder: PathBuf| match size_of_files(&folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        size => size,
    };
    [folder.join(CONTENTS), folder.join(HOME), folder.join(HOME).join(CONTENTS)].into_iter().map(size).sum()
}

pub fn size_of_files(folder: &Path) -> io::Result<u64> {
    let dir = Dir::open(folder)?;
    let share = |name: &Vec<u8>| {
        let file = Stat::at(&dir, name).ok().filter(|found| found.kind() == Kind::File);
        file.map_or(0, |file| file.blocks * 512 / u64::from(file.nlink.max(1)))
    };
    Ok(spread(&dir.list(b"")?, share).into_iter().sum())
}
