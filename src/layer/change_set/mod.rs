//! Converts between a layer and a change set, in both directions.

pub(super) mod flush;
pub(super) mod resume;
mod slot;
pub(super) mod snapshot;
