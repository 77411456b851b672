//! Describes a file that a return to a savepoint changed, so that the caller can decide whether it needs a new mtime.

use crate::change::{Authors, RelPath};
use crate::sys::stat::Stat;

/// A file whose contents a return to a savepoint changed, or that it restored.
pub struct Reverted {
    pub path: RelPath,
    pub stat: Stat,
    /// Its mtime comes from the attempt, not from the tree.
    pub is_retimed: bool,
    /// The status of the node that the discarded steps left at the path. `by` names those steps.
    pub replaced: Option<Stat>,
    pub by: Authors,
}
