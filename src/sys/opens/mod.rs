//! Finds out which files other processes open.

pub mod fanotify;
pub mod lease;
