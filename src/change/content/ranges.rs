//! Describes a file's bytes as a list of pieces, each a hole or a range of a content file.

use std::borrow::Borrow;
use std::fs::File;
use std::io;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checksum::{self, BLOCK, damage};
use crate::change::path::RelPath;
use crate::sys::copy::{next_data, read_range};
use crate::sys::dir::is_absent;

/// No offset in a file is larger.
pub const MAX_OFFSET: u64 = i64::MAX as u64;
/// How many bytes are read at once. It is a multiple of [`BLOCK`].
const CHUNK: u64 = 128 * 1024;

/// Names a content file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FileId {
    /// The home of one file: each byte in it is at the offset that it has in that file.
    Home(u64),
    /// Holds ranges of many files.
    Pack(u64),
}

impl FileId {
    pub fn name(self) -> RelPath {
        let name = match self {
            Self::Home(number) => number.to_string(),
            Self::Pack(number) => format!("pack.{number}"),
        };
        RelPath::root().join(name.as_bytes())
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        let name = str::from_utf8(name).ok()?;
        name.strip_prefix("pack.")
            .map_or_else(|| name.parse().map(Self::Home), |rest| rest.parse().map(Self::Pack))
            .ok()
    }
}

/// A position in a content file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub file: FileId,
    pub offset: u64,
}

/// A stretch of a file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    pub length: u64,
    /// `None` for a hole.
    pub place: Option<Place>,
}

impl Piece {
    pub fn hole(length: u64) -> Self {
        Self { length, place: None }
    }

    pub fn of(file: FileId, range: Range<u64>) -> Self {
        Self { length: range.end - range.start, place: Some(Place { file, offset: range.start }) }
    }

    /// The content file and the range in it, unless this is a hole.
    pub fn stored(&self) -> Option<(FileId, Range<u64>)> {
        self.place.map(|Place { file, offset }| (file, offset..offset + self.length))
    }

    /// The part that lies in `range`, with its start, if the piece begins at `start`.
    pub fn clipped(&self, start: u64, range: &Range<u64>) -> Option<(u64, Self)> {
        let (from, to) = (start.max(range.start), (start + self.length).min(range.end));
        let moved = |place: Place| Place { offset: place.offset + (from - start), ..place };
        (from < to).then(|| (from, Self { length: to - from, place: self.place.map(moved) }))
    }

    /// Adds this piece to `list`, as part of the last one if it continues that.
    pub fn append_to(self, list: &mut Vec<Self>) {
        let continued = |last: &Self| last.place.map(|place| Place { offset: place.offset + last.length, ..place });
        match list.last_mut() {
            _ if self.length == 0 => {}
            Some(last) if continued(last) == self.place => last.length += self.length,
            _ => list.push(self),
        }
    }

    fn is_possible(&self) -> bool {
        self.length > 0 && self.place.map_or(0, |place| place.offset).saturating_add(self.length) <= MAX_OFFSET
    }
}

/// A file's bytes, in pieces.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Ranges {
    pub size: u64,
    pub checksum: u64,
    /// Every content file that it needs.
    pub files: Vec<RelPath>,
    /// Where a later write goes if it can.
    pub home: Option<FileId>,
    pub list: List,
}

/// Where the pieces are listed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum List {
    Inline(Vec<Piece>),
    /// Locates the index, which lists where each page is. A page lists pieces. Versions share their unchanged pages.
    Indexed(Piece),
}

/// A part of the list of pieces, and where that part is stored, unless it is inline.
pub type StoredPage = (Option<Piece>, Vec<Piece>);

impl List {
    /// Reads the list of a file of `size` bytes.
    pub fn pages<F: Borrow<File>>(
        &self,
        size: u64,
        open: impl Fn(FileId) -> io::Result<F>,
    ) -> io::Result<Vec<StoredPage>> {
        let pages = match self {
            Self::Inline(pieces) => vec![(None, pieces.clone())],
            Self::Indexed(index) => {
                let pages = decode::<Vec<Piece>, F>(*index, &open)?.into_iter();
                pages.map(|page| Ok((Some(page), decode(page, &open)?))).collect::<io::Result<_>>()?
            }
        };
        let mut pieces = pages.iter().flat_map(|(_, pieces)| pieces);
        let total = pieces.try_fold(0u64, |sum, piece| sum.checked_add(piece.length).filter(|_| piece.is_possible()));
        if total == Some(size) && size <= MAX_OFFSET { Ok(pages) } else { Err(damage()) }
    }
}

fn decode<T: DeserializeOwned, F: Borrow<File>>(at: Piece, open: impl Fn(FileId) -> io::Result<F>) -> io::Result<T> {
    let (file, range) = at.is_possible().then(|| at.stored()).flatten().ok_or_else(damage)?;
    // The length may be the damaged part, and must not decide how much memory is taken.
    if open(file).map_err(absent_is_damage)?.borrow().metadata()?.len() < range.end {
        return Err(damage());
    }
    postcard::from_bytes(&read_pieces([(0, at)], open)?).map_err(|_| damage())
}

pub fn absent_is_damage(error: io::Error) -> io::Error {
    if is_absent(&error) { damage() } else { error }
}

/// Pairs each of `pieces` with its start, if the first starts at `start`.
pub fn with_starts(start: u64, pieces: &[Piece]) -> impl Iterator<Item = (u64, Piece)> {
    pieces.iter().scan(start, |next, piece| Some((std::mem::replace(next, *next + piece.length), *piece)))
}

/// The data and the holes of the first `size` bytes of `file`, whose name is `id`.
pub fn pieces_of_file(file: &File, id: FileId, size: u64) -> io::Result<Vec<Piece>> {
    let (mut pieces, mut offset) = (Vec::new(), 0);
    while let Some((start, end)) = next_data(file, offset, size)? {
        Piece::hole(start - offset).append_to(&mut pieces);
        Piece::of(id, start..end).append_to(&mut pieces);
        offset = end;
    }
    Piece::hole(size - offset).append_to(&mut pieces);
    Ok(pieces)
}

/// The bytes of consecutive `pieces`.
pub fn read_pieces<F: Borrow<File>>(
    pieces: impl IntoIterator<Item = (u64, Piece)>,
    open: impl Fn(FileId) -> io::Result<F>,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (_, Piece { length, place }) in pieces {
        let length = length as usize;
        let Some(Place { file, offset }) = place else {
            bytes.resize(bytes.len() + length, 0);
            continue;
        };
        let part = read_range(open(file).map_err(absent_is_damage)?.borrow(), offset, length)?;
        match (part.len() == length, bytes.is_empty()) {
            (false, _) => return Err(damage()),
            (true, true) => bytes = part,
            (true, false) => bytes.extend(part),
        }
    }
    Ok(bytes)
}

/// Widens ascending `ranges` to whole blocks of a file of `size` bytes, and joins those that then touch.
pub fn whole_blocks(ranges: impl IntoIterator<Item = Range<u64>>, size: u64) -> Vec<Range<u64>> {
    let mut blocks: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        let (start, end) = (range.start / BLOCK * BLOCK, range.end.next_multiple_of(BLOCK).min(size));
        match blocks.last_mut() {
            Some(last) if last.end >= start => last.end = last.end.max(end),
            _ => blocks.extend((start < end).then_some(start..end)),
        }
    }
    blocks
}

/// The blocks in which `pieces` have data.
pub fn data_blocks(pieces: impl IntoIterator<Item = (u64, Piece)>, size: u64) -> Vec<Range<u64>> {
    let data = pieces.into_iter().filter(|(_, piece)| piece.place.is_some());
    whole_blocks(data.map(|(start, piece)| start..start + piece.length), size)
}

/// Cuts `ranges` into lengths that are fit to be read at once.
pub fn chunks(ranges: impl IntoIterator<Item = Range<u64>>) -> impl Iterator<Item = Range<u64>> {
    let cut =
        |Range { start, end }: Range<u64>| (start..end).step_by(CHUNK as usize).map(move |at| at..end.min(at + CHUNK));
    ranges.into_iter().flat_map(cut)
}

/// What `blocks` add to a checksum. `read` returns the bytes of a range.
pub fn checksum_of(
    blocks: Vec<Range<u64>>,
    mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
) -> io::Result<u64> {
    chunks(blocks).try_fold(0u64, |sum, range| Ok(sum.wrapping_add(checksum::of_blocks(range.start, &read(range)?))))
}
