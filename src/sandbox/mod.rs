//! What a sandboxed attempt may reach.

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
