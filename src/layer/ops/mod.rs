//! The filesystem operations on a layer: lookup, readdir, read and write, metadata, and changes to names.

pub(super) mod data;
mod failures;
pub(super) mod lookup;
pub(super) mod metadata;
pub(super) mod names;
pub(super) mod readdir;
pub(super) mod take_over;
