//! Safe wrappers over system calls. This is the only module that may use `unsafe`.

pub mod copy;
pub mod dir;
pub mod remove;
pub mod stat;
pub mod xattr;
