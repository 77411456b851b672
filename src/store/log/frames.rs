//! Frames: the checksummed pieces that a batch is written in. A large batch has several, so that it is never in memory
//! whole. No record spans two frames.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::disk::{Call, call};
use super::header::Position;

/// The length of the records in 32 bits, the kind of frame in 8, and the checksum in 64.
const PREFIX: usize = 13;
/// The kinds of frame.
const CONTINUES: u8 = 1;
const ENDS_BATCH: u8 = 2;
/// A frame is written once it has this many bytes.
const FULL: usize = 256 * 1024;

fn checksum(before: Position, kind: u8, records: &[u8]) -> u64 {
    xxh3_64_with_seed(records, before.checksum ^ u64::from(kind))
}

/// A batch whose frames are all whole.
pub struct WholeBatch {
    /// Where the records of each frame lie in the log.
    pub frames: Vec<Range<usize>>,
    pub end: Position,
}

/// The batch that begins `at`; `None` if it is missing, cut short or has a wrong checksum.
pub fn read_batch(log: &[u8], mut at: Position) -> Option<WholeBatch> {
    let mut frames = Vec::new();
    loop {
        let (length, rest) = log.get(at.offset as usize..)?.split_first_chunk()?;
        let (&kind, rest) = rest.split_first()?;
        let (stored, rest) = rest.split_first_chunk()?;
        let records = rest.get(..u32::from_le_bytes(*length) as usize)?;
        let checksum = Some(checksum(at, kind, records)).filter(|sum| *sum == u64::from_le_bytes(*stored))?;
        let start = at.offset as usize + PREFIX;
        frames.push(start..start + records.len());
        at = Position { offset: (start + records.len()) as u64, checksum };
        match kind {
            CONTINUES => {}
            ENDS_BATCH => return Some(WholeBatch { frames, end: at }),
            _ => return None,
        }
    }
}

/// Writes one batch.
pub struct FrameWriter<'a> {
    file: &'a File,
    /// Where `frame` will go.
    at: Position,
    frame: Vec<u8>,
}

impl<'a> FrameWriter<'a> {
    pub fn new(file: &'a File, at: Position) -> Self {
        Self { file, at, frame: vec![0; PREFIX] }
    }

    /// Adds a record, and returns where it lies in the log.
    pub fn add(&mut self, record: &impl Serialize) -> io::Result<Range<u64>> {
        if self.frame.len() >= FULL {
            self.write(CONTINUES)?;
        }
        let start = self.at.offset + self.frame.len() as u64;
        postcard::to_io(record, &mut self.frame).map_err(io::Error::other)?;
        Ok(start..self.at.offset + self.frame.len() as u64)
    }

    /// Ends the batch, and returns the new end of the log. A batch with no record is not written.
    pub fn finish(mut self) -> io::Result<Position> {
        if self.frame.len() > PREFIX {
            self.write(ENDS_BATCH)?;
        }
        Ok(self.at)
    }

    fn write(&mut self, kind: u8) -> io::Result<()> {
        let (prefix, records) = self.frame.split_at_mut(PREFIX);
        let length = u32::try_from(records.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
        let checksum = checksum(self.at, kind, records);
        prefix.copy_from_slice(&[&length.to_le_bytes()[..], &[kind], &checksum.to_le_bytes()].concat());
        call(Call::Write, || self.file.write_all_at(&self.frame, self.at.offset))?;
        self.at = Position { offset: self.at.offset + self.frame.len() as u64, checksum };
        self.frame.truncate(PREFIX);
        Ok(())
    }
}
