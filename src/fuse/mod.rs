//! Shows a layer as a mount: a thin adapter from fuser's calls to the layer's, and the upkeep of the kernel's caches.
//!
//! Speed is the number of round trips, so the kernel is told to cache all that it can and is corrected when the tree or
//! a savepoint makes that wrong.

mod adapter;
mod busy_poll;
mod callers;
mod counts;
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
pub use self::server::Server;
