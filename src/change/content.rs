//! Where a change set keeps the bytes of a file.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::RelPath;
use crate::sys::copy::{copy_contents, read_range, same_contents};
use crate::sys::dir::{Dir, is_absent};

/// A file's bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// Held in memory, and stored within the change set: small files, for which a file of their own costs more.
    Inline(Bytes),
    /// A file, by its path within the change set's content directory.
    Stored(RelPath),
    /// A byte range of such a file, into which many contents are packed.
    Packed { file: RelPath, offset: u64, length: u64 },
}

impl Content {
    pub fn inline(bytes: Vec<u8>) -> Self {
        Self::Inline(Bytes(Arc::new(bytes.into())))
    }

    pub fn open(&self, contents: &Dir) -> io::Result<Opened> {
        match self {
            Self::Inline(bytes) => Ok(Opened::Bytes(bytes.clone())),
            Self::Stored(path) => contents.file(path).map(Opened::File),
            Self::Packed { file, offset, length } => {
                let file = contents.file(file)?;
                if offset.checked_add(*length).is_none_or(|end| file.metadata().is_ok_and(|found| found.len() < end)) {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Vec::<u8>::new().try_reserve_exact(*length as usize)?;
                Self::inline(read_range(&file, *offset, *length as usize)?).open(contents)
            }
        }
    }

    /// Whether the stored bytes are whole, given that the change set says there are `size` of them.
    #[allow(dead_code)]
    pub fn verify(&self, contents: &Dir, size: u64) -> io::Result<bool> {
        match self.open(contents).and_then(|opened| opened.size()) {
            Err(error) if is_absent(&error) || error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            found => Ok(found? == size),
        }
    }

    /// The content files that it needs.
    #[allow(dead_code)]
    pub fn files(&self) -> &[RelPath] {
        self.file().map_or(&[], std::slice::from_ref)
    }

    /// The content file that it needs.
    pub fn file(&self) -> Option<&RelPath> {
        match self {
            Self::Inline(_) => None,
            Self::Stored(file) | Self::Packed { file, .. } => Some(file),
        }
    }
}

/// Shared bytes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Bytes(pub Arc<serde_bytes::ByteBuf>);

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "\"{}\" ({} bytes)", self[..self.len().min(40)].escape_ascii(), self.len())
    }
}

/// Bytes that are ready to be read, wherever they are.
#[derive(Debug)]
pub enum Opened {
    Bytes(Bytes),
    File(File),
}

impl Opened {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.len() as u64),
            Self::File(file) => Ok(file.metadata()?.len()),
        }
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.to_vec()),
            Self::File(file) => {
                let size = self.size()? as usize;
                // A sparse file can be larger than any memory.
                Vec::<u8>::new().try_reserve_exact(size)?;
                read_range(file, 0, size)
            }
        }
    }

    /// Fills the empty file `to`, keeping holes.
    pub fn copy_to(&self, to: &File) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => to.write_all_at(bytes, 0),
            Self::File(file) => copy_contents(file, to, self.size()?),
        }
    }

    pub fn same_as(&self, other: &Self) -> io::Result<bool> {
        match (self, other) {
            (Self::File(one), Self::File(other)) => same_contents(one, other),
            (Self::Bytes(one), Self::Bytes(other)) => Ok(one == other),
            (Self::Bytes(bytes), file) | (file, Self::Bytes(bytes)) => {
                Ok(file.size()? == bytes.len() as u64 && file.read()? == **bytes)
            }
        }
    }
}

/// A fast hash of contents. It is not cryptographic, so a match can be forged.
pub fn digest(bytes: &[u8]) -> u128 {
    xxhash_rust::xxh3::xxh3_128(bytes)
}
