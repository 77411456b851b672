//! The commit module.
