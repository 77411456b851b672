//! Savepoints: records how to undo each change, and returns the layer to an earlier state.

pub(super) mod reverted;
