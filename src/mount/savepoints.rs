//! Marks the state of all the layers of a mounted attempt, and returns to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Flusher, Mounted};
use crate::error::{Context, Result};
use crate::layer::{Layer, Mark};

/// The state of each layer at a savepoint.
#[derive(Clone, Debug)]
pub struct Marks {
    pub(super) serial: u64,
    pub(super) marks: Vec<Mark>,
}

impl Marks {
    pub(super) fn of(layers: &[Arc<Layer>]) -> Self {
        Self::new(layers.iter().map(|layer| layer.mark()).collect())
    }

    pub(super) fn new(marks: Vec<Mark>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), marks }
    }
}

impl Mounted {
    pub fn mark(&mut self) -> Marks {
        let marks = Marks::of(&self.layers);
        self.savepoints.push(marks.serial);
        marks
    }

    pub fn has(&self, marks: &Marks) -> bool {
        self.savepoints.contains(&marks.serial)
    }

    /// Discards every change made since `marks`, which must still be valid.
    pub fn return_to(&mut self, marks: &Marks) -> Result<()> {
        self.savepoints.retain(|&serial| serial <= marks.serial);
        let _held = self.flusher.as_ref().map(Flusher::hold);
        for ((layer, server), &mark) in self.layers.iter().zip(&self.servers).zip(&marks.marks) {
            let stale = layer.return_to(mark).inspect_err(|error| {
                self.contents.record_io_fault(format!("a return to a savepoint failed: {error}"), error)
            });
            server.invalidate(&stale.context(|| "cannot return to the savepoint")?);
        }
        Ok(())
    }
}
