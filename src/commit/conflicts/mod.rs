//! Detects conflicts: paths that changed in the tree after the attempt took its base. Start at [`detect`].

pub mod attributes;
pub mod compare;
pub mod ctimes;
pub mod detect;
