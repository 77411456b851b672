//! Reads a log, and replays it up to a mark or to its last whole batch.
//!
//! A reader takes no lock. No byte before the last mark changes, since a log that must lose any is replaced by a rename.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::frames::read_batch;
use super::header::{Header, Position};
use super::state::{Record, State};
use crate::error::{Context, Result};
use crate::store::format::damaged;
use crate::store::manifest::Manifest;
use crate::sys::copy::read_range;

/// The bytes of a log.
pub struct Image {
    pub(super) bytes: Vec<u8>,
    pub header: Header,
    path: PathBuf,
}

/// How far to replay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// The end of this kept run, counting from 1.
    Run(usize),
    End,
}

pub struct Replayed {
    pub(super) state: State,
    /// The header that describes the marks so far.
    pub(super) kept: Header,
    pub(super) end: Position,
}

impl Image {
    pub fn read(file: &File, path: &Path) -> Result<Self> {
        let reading = || format!("cannot read {}", path.display());
        // The header comes first, so that the bytes include all that it names.
        let header = Header::read(file, path).context(reading)??;
        let length = file.metadata().context(reading)?.len() as usize;
        Vec::<u8>::new().try_reserve_exact(length).context(reading)?;
        Ok(Self { bytes: read_range(file, 0, length).context(reading)?, header, path: path.into() })
    }

    /// A log with no batch.
    pub fn empty() -> Self {
        Self { bytes: Header::EMPTY.encode(), header: Header::EMPTY, path: PathBuf::new() }
    }

    pub fn replay(&self, until: Until) -> Result<Replayed> {
        let (mut state, mut kept, mut end) = (State::default(), Header::EMPTY, Header::EMPTY.end);
        while until != Until::Run(kept.runs) {
            let Some(batch) = read_batch(&self.bytes, end) else {
                if until != Until::End || kept.runs < self.header.runs {
                    return Err(damaged(&self.path, format!("its run {} is cut short or altered", kept.runs + 1)));
                }
                break;
            };
            for frame in batch.frames {
                let mut records = &self.bytes[frame.clone()];
                while !records.is_empty() {
                    let record;
                    (record, records) =
                        postcard::take_from_bytes(records).map_err(|error| damaged(&self.path, error))?;
                    if let Record::Mark(kept_at, _) = record {
                        kept = Header { end: batch.end, runs: kept.runs + 1, kept_at };
                    }
                    let applied = state.apply(record, frame.end - records.len(), &self.bytes);
                    applied.ok_or_else(|| damaged(&self.path, "a record does not fit those before it"))?;
                }
            }
            end = batch.end;
        }
        Ok(Replayed { state, kept, end })
    }

    /// The attempt as `replayed` has it. It has not been validated.
    pub fn decode(&self, replayed: &Replayed) -> Result<Manifest> {
        replayed.state.decode(&self.bytes).map_err(|error| damaged(&self.path, error))
    }
}
