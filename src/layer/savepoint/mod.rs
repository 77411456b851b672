//! Savepoints: records how to undo each change, and returns the layer to an earlier state.

pub(super) mod restore;
pub(super) mod reverted;
pub(super) mod reverted_file;
pub(super) mod undo_log;
