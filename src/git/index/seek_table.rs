//! A table of positions in an index file, one for each block of entries, so that a search reads only the blocks it
//! needs.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use super::format::{Cursor, Entry, Parsed, Split, parse, with_either_id_size};
use crate::sys::copy::read_range;

/// How many entries lie between two cursors.
const BLOCK_ENTRIES: u64 = 64;
/// No cursor is saved at a longer name. Version 4 can repeat a huge name in a few bytes, and the copies would fill
/// memory.
const LONGEST_NAME: usize = 4096;

#[derive(Debug)]
pub struct SeekTable {
    file: File,
    /// The block boundaries, from before the first entry to after the last.
    cursors: Vec<Cursor>,
    pub split: Option<Split>,
}

impl SeekTable {
    /// Makes one pass over `file`.
    pub fn of(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let (cursors, split) = with_either_id_size(|id_size| {
            let mut between = Vec::new();
            let Parsed { start, end, split } = parse(Positioned { file: &file, offset: 0 }, size, id_size, |_, at| {
                if at.passed.is_multiple_of(BLOCK_ENTRIES) && at.name.len() <= LONGEST_NAME {
                    between.push(at.clone());
                }
            })?;
            Ok((std::iter::once(start).chain(between).chain([end]).collect(), split))
        })?;
        Ok(Self { file, cursors, split })
    }

    /// The blocks, sorted by name.
    pub fn blocks(&self) -> impl Iterator<Item = Block<'_>> {
        self.cursors.array_windows().map(|[start, end]| Block { file: &self.file, start, end })
    }
}

/// The entries between two cursors.
pub struct Block<'a> {
    file: &'a File,
    start: &'a Cursor,
    end: &'a Cursor,
}

impl Block<'_> {
    pub fn last_name(&self) -> &[u8] {
        &self.end.name
    }

    /// Calls `visit` with each entry and its name.
    pub fn read(&self, mut visit: impl FnMut(&Entry, &[u8])) -> io::Result<()> {
        let bytes = read_range(self.file, self.start.offset, (self.end.offset - self.start.offset) as usize)?;
        let (mut cursor, mut unread) = (self.start.clone(), &bytes[..]);
        while cursor.passed < self.end.passed {
            visit(&cursor.advance(&mut unread)?, &cursor.name);
        }
        Ok(())
    }
}

/// Reads a file without moving the offset that its other readers share.
struct Positioned<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Positioned<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
