//! Reads bytes that are stored in pieces. Whatever reads all of them also checks their checksum.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::checksum::damage;
use super::ranges::{
    FileId, Piece, absent_is_damage, checksum_of, data_blocks, pieces_of_file, read_pieces, with_starts,
};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};

/// How many content files a reader holds open. A file that many runs have added to can need more than a process may open.
const MAX_OPEN: usize = 16;

/// A list of pieces, with its content files open.
#[derive(Debug)]
pub struct Reader {
    pieces: Vec<(u64, Piece)>,
    files: Vec<(FileId, Arc<File>, Stat)>,
    /// The content directory, if some files did not fit in `files`. Those are opened for each read.
    overflow: Option<Dir>,
    size: u64,
    checksum: Option<u64>,
    is_verified: AtomicBool,
}

impl Reader {
    /// Opens the content files, and checks that each is long enough.
    pub fn new(contents: &Dir, pieces: &[Piece], checksum: Option<u64>) -> io::Result<Self> {
        let mut ends = BTreeMap::new();
        for (id, range) in pieces.iter().filter_map(Piece::stored) {
            let end = ends.entry(id).or_insert(0);
            *end = range.end.max(*end);
        }
        let (mut files, overflow) = (Vec::new(), (ends.len() > MAX_OPEN).then(|| contents.dir(b"")).transpose()?);
        for (id, end) in ends {
            let file = contents.file(&id.name()).map_err(absent_is_damage)?;
            let stat = Stat::of(&file)?;
            if stat.kind() != Kind::File || stat.size < end {
                return Err(damage());
            }
            if files.len() < MAX_OPEN {
                files.push((id, Arc::new(file), stat));
            }
        }
        let size = pieces.iter().map(|piece| piece.length).sum();
        Ok(Self {
            pieces: with_starts(0, pieces).collect(),
            files,
            overflow,
            size,
            checksum,
            is_verified: false.into(),
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn checksum(&self) -> Option<u64> {
        self.checksum
    }

    pub fn has_holes(&self) -> bool {
        self.pieces.iter().any(|(_, piece)| piece.place.is_none())
    }

    /// The blocks that are not holes.
    pub fn data(&self) -> Vec<Range<u64>> {
        data_blocks(self.pieces.iter().copied(), self.size)
    }

    /// The bytes of `range`, unchecked.
    pub fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let first = self.pieces.partition_point(|(start, piece)| start + piece.length <= range.start);
        let pieces = self.pieces[first..].iter().map_while(|(start, piece)| piece.clipped(*start, &range));
        read_pieces(pieces, |id| match self.files.binary_search_by_key(&id, |(id, ..)| *id) {
            Ok(index) => Ok(self.files[index].1.clone()),
            Err(_) => self.overflow.as_ref().ok_or_else(damage)?.file(&id.name()).map(Arc::new),
        })
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        // A sparse file can be larger than any memory.
        bytes.try_reserve_exact(self.size as usize)?;
        self.scan(|offset, part| {
            bytes.resize(offset as usize, 0);
            bytes.extend_from_slice(part);
            Ok(())
        })?;
        bytes.resize(self.size as usize, 0);
        Ok(bytes)
    }

    /// Fills the empty file `to`, keeping holes. After a failure, it may hold wrong bytes.
    pub fn copy_to(&self, to: &File) -> io::Result<()> {
        self.scan(|offset, part| to.write_all_at(part, offset))?;
        to.set_len(self.size)
    }

    pub fn verify(&self) -> io::Result<()> {
        if self.is_verified.load(Relaxed) { Ok(()) } else { self.scan(|_, _| Ok(())) }
    }

    /// Passes all data to `visit`, in order, and then fails if it did not match the checksum.
    fn scan(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let found = checksum_of(self.data(), |range| {
            let (offset, bytes) = (range.start, self.read_range(range)?);
            visit(offset, &bytes).map(|()| bytes)
        })?;
        if self.checksum.is_some_and(|expected| expected != found) {
            return Err(damage());
        }
        self.is_verified.store(true, Relaxed);
        Ok(())
    }

    /// The content file that holds exactly these bytes, with its status, if there is one. It has been verified.
    pub fn whole_file(&self) -> io::Result<Option<(FileId, &File, Stat)>> {
        let [(id @ FileId::Home(_), file, stat)] = &self.files[..] else { return Ok(None) };
        let file: &File = file;
        let is_home = |(start, piece): &(u64, Piece)| piece.place.is_none_or(|place| place.offset == *start);
        if stat.size != self.size || !self.pieces.iter().all(is_home) {
            return Ok(None);
        }
        if self.has_holes() {
            // Where this version has a hole, the file may still have the data of another version.
            let data = data_blocks(with_starts(0, &pieces_of_file(file, *id, self.size)?), self.size);
            let read = |range| read_pieces([(0, Piece::of(*id, range))], |_| Ok(file));
            return Ok((Some(checksum_of(data, read)?) == self.checksum).then_some((*id, file, *stat)));
        }
        self.verify().map(|()| Some((*id, file, *stat)))
    }
}
