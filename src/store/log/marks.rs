//! The marks of a log: the positions that are kept, that have a number, or that something else may still read.

use serde::{Deserialize, Serialize};

use super::header::{Header, Position};
use crate::sys::stat::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MarkKind {
    /// The end of a kept run. It takes the next number.
    Run,
    /// As `Run`, but takes no number. It ends the time for which an attempt was live.
    Stop,
    /// A state within a run, with its label. It takes the next number.
    Checkpoint(Option<String>),
    /// A state within a run that a fork or the trash may share.
    Snapshot,
    /// Withdraws the numbers after this one.
    Return(usize),
}

impl MarkKind {
    /// Whether it ends the unfinished run.
    pub fn is_kept(&self) -> bool {
        matches!(self, Self::Run | Self::Stop)
    }
}

/// A run or a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Numbered {
    pub at: Time,
    pub kind: MarkKind,
    /// The offsets at which the mark before it ends, and at which it does.
    pub(in crate::store) span: (u64, u64),
}

pub struct Marks {
    /// Describes the kept runs.
    pub kept: Header,
    /// The end of the last mark of any kind. No byte before it ever changes.
    pub end: Position,
    /// In the order of their numbers, which start at 1.
    pub numbered: Vec<Numbered>,
}

impl Default for Marks {
    fn default() -> Self {
        Self { kept: Header::EMPTY, end: Header::EMPTY.end, numbered: Vec::new() }
    }
}

impl Marks {
    /// Adds a mark whose batch ends at `end`.
    pub fn add(&mut self, at: Time, kind: MarkKind, end: Position) {
        let (is_kept, span) = (kind.is_kept(), (self.end.offset, end.offset));
        match kind {
            MarkKind::Run | MarkKind::Checkpoint(_) => self.numbered.push(Numbered { at, kind, span }),
            MarkKind::Return(number) => self.numbered.truncate(number),
            MarkKind::Stop | MarkKind::Snapshot => {}
        }
        if is_kept {
            self.kept = Header { end, runs: self.kept.runs + 1, numbers: self.numbered.len(), kept_at: at };
        }
        self.end = end;
    }

    pub fn get(&self, number: usize) -> Option<&Numbered> {
        self.numbered.get(number.checked_sub(1)?)
    }
}
