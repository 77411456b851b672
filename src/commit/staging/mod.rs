//! Builds new files and directories in staging areas, from which one rename puts each into the tree.

pub mod copy_up;
pub mod stage;
pub mod staging_area;
