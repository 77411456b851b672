//! Converts between a layer and a change set, in both directions.

pub(super) mod resume;
pub(super) mod snapshot;
