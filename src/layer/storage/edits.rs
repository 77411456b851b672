//! Edits a file that is on disk, without changing any byte that another version holds.
//!
//! A write goes in place if this version alone holds the bytes. Otherwise it goes to the same offset of the file's home,
//! if that is free, and else to the pack. So a file that is written front to back is one range of its home. A page that
//! is overwritten again and again alternates between the home and the pack.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::files::{Hold, punch};
use super::piece_map::PieceMap;
use crate::change::content::checksum::BLOCK;
use crate::change::content::ranges::{MAX_OFFSET, Piece, data_blocks};
use crate::sys::stat::Stat;

/// An overwrite splits a piece only to go on sharing at least this many bytes.
const MIN_SHARED: usize = 512;
/// Every filesystem can hold a file of this size.
const SURE_SIZE: u64 = 1 << 31;

impl PieceMap {
    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let (size, end) = (self.size(), checked_end(offset, data.len() as u64)?);
        if data.is_empty() {
            return Ok(());
        }
        let part = |range: &Range<u64>| &data[(range.start - offset) as usize..(range.end - offset) as usize];
        let mut moved = Vec::new();
        for (start, piece) in Vec::from_iter(self.pieces(offset..end)) {
            let range = start..start + piece.length;
            let Some((file, stored)) = piece.stored() else {
                join(&mut moved, range);
                continue;
            };
            match self.owns_page_at(start).then(|| self.files.writable_in_place(file, &stored)).flatten() {
                Some(file) => file.write_all_at(part(&range), stored.start)?,
                // The kernel writes whole pages, so even an append sends bytes that have not changed.
                None => match self.read(range.clone()) {
                    Ok(old) => differences(start, &old, part(&range)).for_each(|range| join(&mut moved, range)),
                    Err(_) => join(&mut moved, range),
                },
            }
        }
        join(&mut moved, size.max(offset)..end);
        let placed = moved.iter().map(|range| self.place(range.start, part(range))).collect::<io::Result<Vec<_>>>()?;
        let (Some(first), Some(last)) = (moved.first(), moved.last()) else { return Ok(()) };
        if offset > size && self.home_id() != placed.first().map(|hold| hold.file) {
            self.check_size(end)?;
        }
        let (mut pieces, mut at) = (vec![Piece::hole(offset.saturating_sub(size))], first.start);
        for (range, hold) in moved.iter().zip(&placed) {
            pieces.extend(self.pieces(at..range.start).map(|(_, piece)| piece).chain([hold.piece()]));
            at = range.end;
        }
        self.replace(first.start.min(size)..last.end.min(size), pieces);
        Ok(())
    }

    /// Stores `bytes`, which belong at `offset`, where nobody holds anything.
    fn place(&self, offset: u64, bytes: &[u8]) -> io::Result<Hold> {
        match self.home_id().and_then(|home| self.files.reserve(home, offset..offset + bytes.len() as u64)) {
            Some((hold, file)) => file.write_all_at(bytes, offset).map(|()| hold),
            None => self.files.pack(bytes),
        }
    }

    pub fn resize(&mut self, size: u64) -> io::Result<()> {
        let old = self.size();
        if size > old {
            if !self.resize_home(checked_end(size, 0)?)? {
                self.check_size(size)?;
            }
            self.replace(old..old, [Piece::hole(size - old)]);
        } else {
            self.replace(size..old, []);
            // A home that is too long only costs room, and a copy at commit.
            let _ = self.resize_home(size);
        }
        Ok(())
    }

    fn resize_home(&self, size: u64) -> io::Result<bool> {
        self.home_id().map_or(Ok(false), |home| self.files.set_length(home, size))
    }

    /// Fails if the filesystem cannot hold a file of `size` bytes. The step must learn that, not the commit.
    fn check_size(&self, size: u64) -> io::Result<()> {
        if size <= SURE_SIZE {
            return Ok(());
        }
        let (_hold, file) = self.files.new_home()?;
        file.set_len(size)
    }

    /// As `fallocate(2)`. Returns how many 512-byte blocks the file takes afterwards.
    pub fn allocate(&mut self, offset: u64, length: u64, mode: FallocateFlags) -> io::Result<u64> {
        let clears = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(clears | FallocateFlags::KEEP_SIZE).contains(mode) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let (end, is_punch) = (checked_end(offset, length)?, mode.contains(FallocateFlags::PUNCH_HOLE));
        let mut home = self.home_id().and_then(|home| self.files.writable(home));
        if let Some(home) = home.as_ref().filter(|_| !is_punch) {
            rustix::fs::fallocate(home, FallocateFlags::KEEP_SIZE, offset, length)?;
        }
        if end > self.size() && !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.resize(end)?;
        }
        let cleared = offset..end.min(self.size());
        if mode.intersects(clears) && !cleared.is_empty() {
            self.replace(cleared.clone(), [Piece::hole(cleared.end - cleared.start)]);
        }
        if mode.intersects(clears) {
            // The map has the hole already. This frees its room, and lets the home land by hard link.
            home = self
                .home_id()
                .and_then(|home| self.files.reserve(home, offset..end))
                .and_then(|(_hold, file)| punch(&file, &(offset..end)).ok().map(|()| file));
        }
        if let Some(home) = home.as_ref().filter(|_| mode.contains(FallocateFlags::ZERO_RANGE)) {
            let _ = rustix::fs::fallocate(home, FallocateFlags::KEEP_SIZE, offset, length);
        }
        let unstored = if is_punch { 0 } else { length.div_ceil(BLOCK) * (BLOCK / 512) };
        Ok(self.blocks().max(home.and_then(|home| Stat::of(&home).ok()).map_or(unstored, |found| found.blocks)))
    }

    /// How many 512-byte blocks its data takes.
    pub fn blocks(&self) -> u64 {
        let data = data_blocks(self.pieces(0..self.size()), self.size());
        data.iter().map(|range| (range.end - range.start).div_ceil(BLOCK) * (BLOCK / 512)).sum()
    }

    /// Returns the offset of the next hole from `offset` if `hole` is set, else of the next data. As on a disk, a hole
    /// is made of whole blocks.
    pub fn seek(&self, offset: u64, hole: bool) -> io::Result<u64> {
        let data = self.pieces(offset / BLOCK * BLOCK..self.size()).filter(|(_, piece)| piece.place.is_some());
        let mut at = offset;
        for (start, piece) in data {
            match start / BLOCK * BLOCK {
                start if !hole => return Ok(start.max(offset)),
                start if start > at => break,
                _ => at = (start + piece.length).next_multiple_of(BLOCK).min(self.size()),
            }
        }
        if hole { Ok(at) } else { Err(Errno::NXIO.into()) }
    }
}

fn checked_end(offset: u64, length: u64) -> io::Result<u64> {
    Ok(offset.checked_add(length).filter(|end| *end <= MAX_OFFSET).ok_or(Errno::FBIG)?)
}

/// Adds `range` to ascending `ranges`, as part of the last one if they touch.
fn join(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

/// The range in which each block of `new` differs from `old`. Both start at `start`.
fn differences(start: u64, old: &[u8], new: &[u8]) -> impl Iterator<Item = Range<u64>> {
    let blocks = old.chunks(BLOCK as usize).zip(new.chunks(BLOCK as usize)).zip((start..).step_by(BLOCK as usize));
    blocks.filter(|((old, new), _)| old != new).map(|((old, new), start)| {
        let worthwhile = |same: Option<usize>| same.filter(|same| *same >= MIN_SHARED).unwrap_or(0);
        let before = worthwhile(old.iter().zip(new).position(|(old, new)| old != new));
        let after = worthwhile(old.iter().zip(new).rev().position(|(old, new)| old != new));
        start + before as u64..start + (new.len() - after) as u64
    })
}
