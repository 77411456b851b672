//! What every integration test stands on.
//!
//! A test wraps its body in [`each_user`], fills the [`Scratch`] tree with a shell script, runs the binary, and
//! compares [`Snapshot`]s. Nothing here sleeps, and everything that waits has a deadline.

pub mod git;
pub mod hosts;
pub mod manual;
pub mod needs;
pub mod network;
pub mod pty;
mod running;
mod scratch;
mod snapshot;
mod users;

pub use running::{Outcome, Run, Running};
pub use scratch::Scratch;
pub use snapshot::Snapshot;
pub use users::{each_user, is_root};
