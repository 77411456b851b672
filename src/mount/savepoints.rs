//! Takes the savepoints of a mounted attempt, and returns to them.

use super::{Flusher, Marks, Mounted};
use crate::error::{Context, Result};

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
