//! Reads a log, and replays it up to a mark or to its last whole batch.
//!
//! A reader takes no lock. No byte before the last mark changes, since a log that must lose any is replaced by a rename.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::frames::read_batch;
use super::header::{Header, Position};
use super::marks::Marks;
use super::state::{Record, State, Table};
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
    /// The mark that ends at this offset.
    Mark(u64),
    End,
}

pub struct Replayed {
    pub(super) state: State,
    pub marks: Marks,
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
        let (mut state, mut marks) = (State::default(), Marks::default());
        // The end of a kept run empties that table, and a replay that does not reach the last of them fails.
        let kept = if until == Until::End { self.header.end.offset } else { 0 };
        let end = self.read_records(until, &mut marks, |record, end| match record {
            Record::Set(Table::Unfinished, ..) | Record::Splice(Table::Unfinished, ..) if end as u64 <= kept => {
                Some(())
            }
            record => state.apply(record, end, &self.bytes),
        })?;
        Ok(Replayed { state, marks, end })
    }

    /// The marks that lie before any damage.
    pub fn marks(&self) -> Marks {
        let mut marks = Marks::default();
        let _ = self.read_records(Until::End, &mut marks, |_, _| Some(()));
        marks
    }

    /// Gives `apply` each record and the offset of its end. Returns the end of the last batch.
    fn read_records(
        &self,
        until: Until,
        marks: &mut Marks,
        mut apply: impl FnMut(Record, usize) -> Option<()>,
    ) -> Result<Position> {
        let mut end = Header::EMPTY.end;
        while until != Until::Mark(end.offset) {
            let Some(batch) = read_batch(&self.bytes, end) else {
                if until != Until::End || marks.kept.runs < self.header.runs {
                    let run = marks.numbered.len() + 1;
                    return Err(damaged(&self.path, format!("its run {run} is cut short or altered")));
                }
                break;
            };
            for frame in batch.frames {
                let mut records = &self.bytes[frame.clone()];
                while !records.is_empty() {
                    let record;
                    (record, records) =
                        postcard::take_from_bytes(records).map_err(|error| damaged(&self.path, error))?;
                    if let Record::Mark(at, kind, _) = &record {
                        marks.add(*at, kind.clone(), batch.end);
                    }
                    let applied = apply(record, frame.end - records.len());
                    applied.ok_or_else(|| damaged(&self.path, "a record does not fit those before it"))?;
                }
            }
            end = batch.end;
        }
        Ok(end)
    }

    /// The attempt as `replayed` has it. It has not been validated.
    pub fn decode(&self, replayed: &Replayed) -> Result<Manifest> {
        let manifest = replayed.state.decode(&self.bytes).map_err(|error| damaged(&self.path, error))?;
        Ok(Manifest { numbered: replayed.marks.numbered.clone(), ..manifest })
    }
}
