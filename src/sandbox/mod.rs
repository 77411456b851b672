//! The sandbox's policy: what a step may see and inherit, and what may be committed from it.
//!
//! The `process` and `mount` modules enforce it.

mod cautions;
mod credentials;
mod environment;
pub mod gitfile;
mod history;
mod options;
mod reserved;
mod visibility;

pub use self::history::SandboxHistory;
pub use self::options::Sandbox;
pub use self::visibility::Visibility;
