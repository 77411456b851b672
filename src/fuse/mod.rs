//! Serves a layer as a FUSE mount. It translates fuser's calls into the layer's, and keeps the kernel's caches valid.
//!
//! The cost of a run is mostly the number of round trips to the kernel. So the kernel is told to cache as much as it
//! can. Its caches are invalidated when the tree changes, or when the layer returns to a savepoint.

mod adapter;
mod busy_poll;
mod callers;
mod counts;
mod gate;
mod handover;
mod invalidate;
mod notify;
mod prefetch;
mod requests;
mod server;
#[cfg(test)]
mod tests;
mod watch;

pub use self::callers::Identity;
pub use self::counts::Counts;
pub use self::gate::Gate;
pub use self::prefetch::PrefetchGuard;
pub use self::server::{ParkedServer, SavedServer, Server};
