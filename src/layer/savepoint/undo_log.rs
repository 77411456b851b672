//! The undo log. It makes the cost of a return to a savepoint depend only on what changed since.

use std::sync::Arc;

use crate::layer::node::{Entry, Id, Name, Node, OwnedState};
use crate::sys::stat::Stat;

/// How to undo one change.
pub enum Undo {
    Made(Id),
    TookOver(Arc<Node>),
    Changed { node: Arc<Node>, stat: Stat, own: Box<OwnedState> },
    Entry { dir: Arc<Node>, name: Name, was: Option<Entry> },
}

/// Holds `None`, and records nothing, until the first savepoint.
#[derive(Default)]
pub struct UndoLog(Option<Vec<Undo>>);

impl UndoLog {
    pub fn record(&mut self, undo: impl FnOnce() -> Undo) {
        if let Some(log) = &mut self.0 {
            log.push(undo());
        }
    }

    /// Starts recording if necessary, and returns the current position in the log.
    pub fn mark(&mut self) -> usize {
        self.0.get_or_insert_default().len()
    }

    pub fn since(&self, position: usize) -> &[Undo] {
        self.0.as_ref().and_then(|log| log.get(position..)).unwrap_or_default()
    }

    /// Removes the latest record, unless the log is already back at `position`.
    pub fn pop_after(&mut self, position: usize) -> Option<Undo> {
        self.0.as_mut().filter(|log| log.len() > position).and_then(Vec::pop)
    }
}
