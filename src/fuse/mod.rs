//! The fuse module.
