//! The sandbox's policy: what a step may see and inherit, and what may be committed from it.
//!
//! The `process` and `mount` modules enforce it. Only the proxy is served from here.

mod added_files;
mod cautions;
mod credentials;
mod environment;
pub mod gitfile;
mod history;
mod kept_options;
mod options;
mod proxy;
mod reserved;
mod symlinks;
mod visibility;

pub use self::history::SandboxHistory;
pub use self::options::Sandbox;
pub use self::proxy::{Proxy, TrafficLog};
pub use self::reserved::is_kernel_path;
pub use self::visibility::Visibility;
