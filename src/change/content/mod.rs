//! Where a change set keeps the bytes of a file.

pub mod checksum;
pub mod ranges;
pub mod reader;

use std::cell::RefCell;
use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::checksum::{damage, is_damage};
use self::ranges::{FileId, List, Piece, Place, Ranges, StoredPage, chunks, data_blocks, pieces_of_file, with_starts};
use self::reader::Reader;
use super::RelPath;
use crate::sys::copy::{copy_contents, read_range, same_contents};
use crate::sys::dir::{Dir, is_absent};

/// A file's bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// Held in memory, and stored within the change set: small files, for which a file of their own costs more.
    Inline(Bytes),
    /// A whole file with no checksum, by its path within the change set's content directory.
    Stored(RelPath),
    /// A byte range of such a file, with no checksum. Only format 1 has these.
    Packed { file: RelPath, offset: u64, length: u64 },
    /// One byte range of a content file.
    Range { file: RelPath, offset: u64, length: u64, checksum: u64 },
    /// Holes, and byte ranges of content files.
    Ranges(Arc<Ranges>),
}

impl Content {
    pub fn inline(bytes: Vec<u8>) -> Self {
        Self::Inline(bytes.into())
    }

    pub fn open(&self, contents: &Dir) -> io::Result<Opened> {
        match self {
            Self::Inline(bytes) => Ok(Opened::Bytes(bytes.clone())),
            Self::Stored(path) => contents.file(path).map(Opened::File),
            Self::Packed { .. } | Self::Range { .. } | Self::Ranges(_) => {
                let pieces = Vec::from_iter(self.pages(contents)?.into_iter().flat_map(|(_, pieces)| pieces));
                Reader::new(contents, &pieces, self.checksum()).map(Opened::Pieces)
            }
        }
    }

    /// Reads the list of its pieces. Inline bytes have none.
    pub fn pages(&self, contents: &Dir) -> io::Result<Vec<StoredPage>> {
        let (id, last_opened) = (|name| FileId::named(name).ok_or_else(damage), RefCell::new(None));
        let open = |id: FileId| {
            let cached = last_opened.take().filter(|(last, _)| *last == id).map(|(_, file)| file);
            let file = cached.map_or_else(|| contents.file(&id.name()).map(Rc::new), Ok)?;
            last_opened.replace(Some((id, file.clone())));
            Ok(file)
        };
        match self {
            Self::Inline(_) | Self::Packed { length: 0, .. } => Ok(Vec::new()),
            Self::Stored(name) => {
                let file = contents.file(name).map_err(ranges::absent_is_damage)?;
                Ok(vec![(None, pieces_of_file(&file, id(name)?, file.metadata()?.len())?)])
            }
            Self::Packed { file, offset, length } | Self::Range { file, offset, length, .. } => {
                let piece = Piece { length: *length, place: Some(Place { file: id(file)?, offset: *offset }) };
                List::Inline(vec![piece]).pages(*length, open)
            }
            Self::Ranges(ranges) => ranges.list.pages(ranges.size, open),
        }
    }

    /// The [`checksum`] of its bytes, if one is stored.
    pub fn checksum(&self) -> Option<u64> {
        match self {
            Self::Inline(_) | Self::Stored(_) | Self::Packed { .. } => None,
            Self::Range { checksum, .. } => Some(*checksum),
            Self::Ranges(ranges) => Some(ranges.checksum),
        }
    }

    /// Like [`Self::open`], but fails unless there are `size` bytes.
    pub fn open_sized(&self, contents: &Dir, size: u64) -> io::Result<Opened> {
        let opened = self.open(contents)?;
        if opened.size()? == size { Ok(opened) } else { Err(damage()) }
    }

    /// Whether the stored bytes are whole, given that the change set says there are `size` of them.
    pub fn verify(&self, contents: &Dir, size: u64) -> io::Result<bool> {
        let verify = || match self.open_sized(contents, size)? {
            Opened::Pieces(reader) if self.checksum().is_some() => reader.verify().map(|()| true),
            _ => Ok(true),
        };
        verify().or_else(|error| if is_damage(&error) || is_absent(&error) { Ok(false) } else { Err(error) })
    }

    /// The content files that it needs.
    pub fn files(&self) -> &[RelPath] {
        match self {
            Self::Inline(_) => &[],
            Self::Stored(file) | Self::Packed { file, .. } | Self::Range { file, .. } => std::slice::from_ref(file),
            Self::Ranges(ranges) => &ranges.files,
        }
    }

    /// The content file that has these bytes and no others, if there is one. The checksum is not checked.
    pub fn whole_file(&self, contents: &Dir) -> Option<&RelPath> {
        match self {
            Self::Stored(file) => Some(file),
            Self::Range { file, offset: 0, length, .. } => (contents.stat(file).ok()??.size == *length).then_some(file),
            _ => None,
        }
    }
}

/// Shared bytes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Bytes(pub Arc<serde_bytes::ByteBuf>);

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes.into()))
    }
}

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
    Pieces(Reader),
}

impl Opened {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.len() as u64),
            Self::File(file) => Ok(file.metadata()?.len()),
            Self::Pieces(reader) => Ok(reader.size()),
        }
    }

    /// All the bytes. Fails if they do not match their checksum.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.to_vec()),
            Self::File(file) => {
                let size = self.size()? as usize;
                // A sparse file can be larger than any memory.
                Vec::<u8>::new().try_reserve_exact(size)?;
                read_range(file, 0, size)
            }
            Self::Pieces(reader) => reader.read(),
        }
    }

    /// Up to `length` bytes at `offset`; fewer only at the end. The checksum is not checked.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => {
                let rest = bytes.get(offset as usize..).unwrap_or_default();
                Ok(rest[..rest.len().min(length)].to_vec())
            }
            Self::File(file) => read_range(file, offset, length),
            Self::Pieces(reader) => reader.read_range(offset..offset.saturating_add(length as u64)),
        }
    }

    /// Fills the empty file `to`, keeping holes. Fails if the bytes do not match their checksum.
    pub fn copy_to(&self, to: &File) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => to.write_all_at(bytes, 0),
            Self::File(file) => copy_contents(file, to, self.size()?),
            Self::Pieces(reader) => reader.copy_to(to),
        }
    }

    /// Whether both have the same bytes. Stretches that are holes in both are not read. Damaged bytes equal nothing: an
    /// edit that a power cut undid must not pass for no edit.
    pub fn same_as(&self, other: &Self) -> io::Result<bool> {
        match (self, other) {
            (Self::File(one), Self::File(other)) => return same_contents(one, other),
            (Self::Bytes(one), Self::Bytes(other)) => return Ok(one == other),
            _ => {}
        }
        let size = self.size()?;
        if other.size()? != size {
            return Ok(false);
        }
        let mut data = [self.data(size)?, other.data(size)?].concat();
        data.sort_by_key(|range| range.start);
        let mut sum = 0u64;
        for Range { start, end } in chunks(ranges::whole_blocks(data, size)) {
            let bytes = self.read_at(start, (end - start) as usize)?;
            if bytes != other.read_at(start, (end - start) as usize)? {
                return Ok(false);
            }
            sum = sum.wrapping_add(checksum::of_blocks(start, &bytes));
        }
        Ok([self, other].into_iter().filter_map(Self::checksum).all(|expected| expected == sum))
    }

    fn checksum(&self) -> Option<u64> {
        if let Self::Pieces(reader) = self { reader.checksum() } else { None }
    }

    /// The ranges that are not holes.
    fn data(&self, size: u64) -> io::Result<Vec<Range<u64>>> {
        Ok(match self {
            Self::Bytes(_) => Vec::from_iter(std::iter::once(0..size)),
            Self::File(file) => data_blocks(with_starts(0, &pieces_of_file(file, FileId::Home(0), size)?), size),
            Self::Pieces(reader) => reader.data(),
        })
    }
}

/// A fast hash of contents. It is not cryptographic, so a match can be forged.
pub fn digest(bytes: &[u8]) -> u128 {
    xxhash_rust::xxh3::xxh3_128(bytes)
}
