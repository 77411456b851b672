//! The socket through which other processes reach an attempt that is running or live. `docs/live.md` has its rules.
//!
//! It lies in the attempt's folder, and admits only its owner's uid. A sandbox gets a second one, the *channel*, which
//! takes nothing but checkpoints, at a bounded rate.

mod connection;
mod listener;
mod message;
pub mod packet;
mod rate;

pub use self::connection::Connection;
pub use self::listener::{Access, ClientId, Event, Listener};
pub use self::message::{Attached, Detached, Refusal, Reply, Request, check_label};

/// The variable that gives a step the path of its own attempt's socket.
pub const SOCKET_VARIABLE: &str = "OVERLAY_RUN_SOCKET";
