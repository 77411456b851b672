//! The first bytes of a log, which describe its kept runs. They are the only bytes that are ever overwritten.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::disk::{Call, call};
use crate::error::Result;
use crate::store::format::{self, Magic, VERSION};
use crate::sys::copy::read_range;
use crate::sys::stat::Time;

const MAGIC: &Magic = b"OVRUNLOG";
/// How often to read a header whose checksum is wrong. A read that races with a write can see a part of each.
const READS: usize = 3;

/// The place between two frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub offset: u64,
    /// The checksum of the frame before. It seeds that of the next, so frames are valid only in their own order.
    pub checksum: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The end of the last kept run.
    pub end: Position,
    /// How many runs were kept, counting those that took no number.
    pub runs: usize,
    /// How many runs and checkpoints had a number at `end`.
    pub numbers: usize,
    pub kept_at: Time,
}

impl Header {
    pub const LENGTH: usize = 64;

    /// That of a log with no kept run.
    pub const EMPTY: Self = Self {
        end: Position { offset: Self::LENGTH as u64, checksum: 0 },
        runs: 0,
        numbers: 0,
        kept_at: Time { seconds: 0, nanos: 0 },
    };

    pub fn write(&self, file: &File) -> io::Result<()> {
        call(Call::Write, || file.write_all_at(&self.encode(), 0))
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { end, runs, numbers, kept_at } = *self;
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &kept_at.nanos.to_le_bytes()].concat();
        let words = [kept_at.seconds as u64, runs as u64, numbers as u64, end.offset, end.checksum];
        bytes.extend(words.map(u64::to_le_bytes).concat());
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        bytes
    }

    /// The inner error says that the header is damaged, or has a newer format.
    pub fn read(file: &File, path: &Path) -> io::Result<Result<Self>> {
        let read = || Ok(Self::decode(&read_range(file, 0, Self::LENGTH)?, path));
        (1..READS).try_fold(read()?, |found, _| if found.is_ok() { Ok(found) } else { read() })
    }

    fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        let word = |at: usize| bytes.get(at..).and_then(<[u8]>::first_chunk).map(|word| u64::from_le_bytes(*word));
        let (Some(second), Some(checksum), true) = (word(8), word(56), bytes.starts_with(MAGIC)) else {
            return Err(format::damaged(path, "it does not begin as a log does"));
        };
        let (version, nanos) = (second as u32, (second >> 32) as u32);
        format::check_version(path, version)?;
        let [seconds, runs, numbers, offset, last] = [16, 24, 32, 40, 48].map(|at| word(at).unwrap_or_default());
        if xxh3_64(&bytes[..56]) != checksum || nanos >= 1_000_000_000 {
            return Err(format::damaged(path, "the checksum of its header is wrong"));
        }
        let kept_at = Time { seconds: seconds as i64, nanos };
        Ok(Self { end: Position { offset, checksum: last }, runs: runs as usize, numbers: numbers as usize, kept_at })
    }
}
