//! Run commands in a copy-on-write overlay of a working tree, then commit, keep or roll back what they wrote.

mod change;
mod commit;
mod error;
mod fuse;
mod git;
mod layer;
mod process;
mod store;
#[allow(unsafe_code)]
mod sys;

pub use error::{Error, ErrorKind, Result};
