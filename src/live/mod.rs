//! Live attempts: the server that holds one mounted, and the clients that start it and run commands in it.
//!
//! ```text
//! a client ───── socket ───▶ the server     FUSE threads, the log, the socket
//! └─ launcher ◀─ descriptors ─┤
//!    └─ supervisor            ├─ mount holder
//!       └─ the command        └─ init        in a sandbox, one for all commands
//! ```

mod client;
mod daemon;
mod server;
mod start;
mod startup;

pub use self::client::{ExecOptions, Executed, LiveAttempt};
pub use self::daemon::serve_if_requested;
pub use self::start::StartOptions;
