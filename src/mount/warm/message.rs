//! What a run and the warm server say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The server's socket, in the tree's folder of the state directory.
pub const SOCKET: &str = "warm.socket";
/// The first argument of a warm server. The inode number of its socket, the socket's path and the roots follow.
pub const SERVE_FLAG: &str = "--serve-warm-mount";

/// A server that cannot read a request ends. So one of another version makes way.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The client stays connected until it parks the mount again.
    Take {
        key: String,
    },
    /// It carries the mount's descriptors, and gets no reply.
    Park {
        key: String,
        idle_for: Duration,
    },
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// It carries the descriptors, of which the server keeps no copy.
    Lent,
    /// Another run has the mount.
    Busy,
    Stopping,
}
