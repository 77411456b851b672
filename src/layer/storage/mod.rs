//! Stores the bytes that an attempt writes, in memory or in files, within the attempt's limits.
//!
//! A *version* is a file's bytes at one moment. It is a list of *pieces*, each a hole or a range of a content file.
//!
//! A *home* is a content file that belongs to one file, and has each byte at its own offset. So it can land by hard
//! link. A *pack* is a content file that takes every other range.

mod bases;
pub(super) mod blob;
pub(super) mod contents;
mod delta;
pub(super) mod descriptors;
mod edits;
pub(super) mod faults;
mod files;
mod holders;
mod piece_map;
pub(super) mod quota;
#[cfg(test)]
mod tests;
pub(super) mod usage;
pub(super) mod version;
pub(super) mod write_behind;
