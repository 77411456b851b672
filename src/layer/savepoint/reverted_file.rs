//! Describes a file that a return to a savepoint changed, so that the caller can decide whether it needs a new mtime.

use crate::change::{Authors, RelPath};
use crate::sys::stat::Stat;

/// A file whose bytes a return to a savepoint changed, or brought back.
pub struct Reverted {
    pub path: RelPath,
    pub stat: Stat,
    /// Its mtime is the attempt's, and not the tree's.
    pub is_retimed: bool,
    /// What the discarded steps left at the path, and who they were.
    pub replaced: Option<Stat>,
    pub by: Authors,
}
