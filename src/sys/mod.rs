//! Safe wrappers over system calls. This is the only module that may use `unsafe`.

pub mod copy;
pub mod dir;
pub mod exec;
pub mod fork;
pub mod heap;
pub mod isolation;
pub mod linger;
pub mod mounts;
pub mod opens;
pub mod peer;
pub mod process_group;
pub mod remove;
pub mod rlimit;
pub mod signal;
pub mod stat;
pub mod stop;
pub mod threads;
pub mod title;
pub mod xattr;
