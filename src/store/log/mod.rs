//! The attempt's log: one append-only file that holds every run. `docs/storage.md` gives its layout.
//!
//! The log is a header and a series of *batches*. A batch turns one state of the attempt into the next, and counts
//! whole or not at all. A *mark* ends a kept run, or records a state within a run, such as a checkpoint. Whatever follows
//! the last kept run is the *unfinished run*.
//!
//! The header names the mark of the last run that is known to be durable. A bad checksum before that mark is damage. After it, a
//! bad checksum is a torn write, and the log ends at the batch before.

mod batch;
mod delta;
pub(super) mod disk;
mod frames;
mod header;
pub(super) mod marks;
mod replay;
mod splice;
mod state;
#[cfg(test)]
mod tests;
mod writer;

pub use self::batch::Batch;
pub use self::delta::{Delta, Notes, Scope};
pub use self::header::Header;
pub use self::marks::{MarkKind, Numbered};
pub use self::replay::{Image, Until};
pub use self::writer::{LOG, Log, NEW_LOG};
