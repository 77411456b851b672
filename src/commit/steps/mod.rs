//! The renames and metadata changes that a commit makes in the tree: planning them, and carrying them out.

pub mod apply;
pub mod batches;
pub mod plan;
pub mod stop;
pub mod undo_plan;
